"""One of clang's -cc1 passes over the source, replayed on top of its precompiled opening."""

import itertools
import os
import re
import threading

from buildkit.base import digests, files
from buildkit.compile import depfile, diagnostics, inputs
from buildkit.compile.methods.api import Declined, Task
from buildkit.compile.methods.clang import remainder
from buildkit.compile.methods.clang.header_choice import HeaderChoice
from buildkit.compile.methods.clang.remainder import Remainder
from buildkit.compile.methods.precompiled import headers, opening, pragmas
from buildkit.compile.methods.precompiled.opening import Opening
from buildkit.compile.paths import is_inside
from buildkit.compile.processes import JobResult, Reader
from buildkit.compile.toolchain import PASS_OUTPUTS, Job, listing_to, value, without

WORTH_PRECOMPILING = 1 << 20  # Bytes of headers.
MODULES_ON = re.compile(r"-std=(c|gnu)\+\+2\w")
OF_MESSAGES = re.compile(r"-W|-w$|-pedantic|-fcolor-diagnostics")
EMBED = re.compile(rb"(#|%:)\s*embed\b")
# What names the source or its object, and would keep sources from sharing a header.
OF_THE_SOURCE = ("-cuid=", "-object-file-name=", "-dwarf-debug-flags", "-record-command-line")


class Pass:
    def __init__(self, task: Task, job: Job, start: Opening | None) -> None:
        self.task, self.job, self._opening = task, job, start
        self.action = [word for word in job if word in ("-emit-obj", "-emit-llvm-bc", "-emit-llvm-uselists")]
        self.output = value(job, "-o")
        embedding = "-fembed-offload-object="
        self.options = [word for word in without(job[:-3], PASS_OUTPUTS) if not word.startswith(embedding)]
        self.stderr = b""
        self.listed: list[str] = []
        self.front_end_done = threading.Event()
        self.choice = start and HeaderChoice(
            task, start, self._of_any_source(), job[-3:-1], self._parse_to_end, self._preprocessed
        )

    def emit(self, output: str, *action: str, read: Reader | None = None) -> None:
        """Compiles the source. The messages of the latest call stand for the pass."""
        task, start, listing = self.task, self._opening, self.task.new_temporary(".d")

        def run(options: Job) -> JobResult:
            if "-disable-llvm-passes" in action:  # It frees memory for a back end that will not run.
                options = without(options, {"-clear-ast-before-backend": 0})
            argv = [*options, *action, *listing_to(listing), "-o", output, *self.job[-3:]]
            return task.processes.run(argv, read=read, public=not task.is_sample)

        if not (start and (header := self.header())):
            self.stderr, self.listed = diagnostics.check(task, run(self.options)), depfile.read(listing)
            return
        rest = remainder.write(task, start)
        done = run([*self._on(header), *_remapping(rest.remapped)])
        stderr = _relocate(os.fsencode(header.stderr) + done.stderr, header.path, start)
        self.stderr = diagnostics.check(task, done._replace(stderr=stderr))
        if self.choice:
            self.choice.require_checked()
        self.listed = [*header.listed, *self._own_files(depfile.read(listing), header, start, rest)]
        if not read and any(word.startswith("-debug-info-kind=") for word in self.options):
            remainder.restore_checksums(output, start, rest)

    def preprocess(self, texts: dict[str, bytes], *action: str) -> set[str] | None:
        """With `texts` in place of those files. Returns the files that it read, or None if it failed."""
        task, listing, remapped = self.task, self.task.new_temporary(".d"), self._written(texts)
        argv = [*self.options, *_remapping(remapped), *action, "-w", *listing_to(listing), *self.job[-3:]]
        if task.processes.run(argv).code:
            return None
        absolute = task.command.absolute
        return set(map(absolute, depfile.read(listing))).difference(map(absolute, remapped.values()))

    def parse(self, texts: dict[str, bytes], *action: str) -> bytes:
        """With `texts`, which open as those files do, in their place. Returns the messages."""
        return self.task.processes.run([*self._reading(self.header(), texts), *action, *self.job[-3:]]).stderr

    def _parse_to_end(self, header: headers.Header, ending: bytes, action: list[str], read: Reader) -> bytes:
        assert self._opening
        command = self.task.command
        texts = {command.absolute(command.source): self._opening.contents[command.source] + ending}
        options = [word for word in self._reading(header, texts) if not OF_MESSAGES.match(word)]
        return self.task.processes.run([*options, *action, *self.job[-3:]], read=read).stderr

    def _preprocessed(self) -> bytes:
        """Empty if that fails."""
        output = self.task.new_temporary()
        return b"" if self.preprocess({}, "-E", "-P", "-o", output) is None else files.read(output)

    def _reading(self, header: headers.Header | None, texts: dict[str, bytes]) -> Job:
        start, options, remapped = self._opening, self.options, {}
        if start and header:
            absolute = self.task.command.absolute
            contents = {path: texts.get(absolute(path), text) for path, text in start.contents.items()}
            options = self._on(header)
            remapped = remainder.write(self.task, start._replace(contents=contents)).remapped
            texts = {path: text for path, text in texts.items() if path not in map(absolute, remapped)}
        return [*options, *_remapping(remapped | self._written(texts))]

    def _written(self, texts: dict[str, bytes]) -> dict[str, str]:
        paths = {path: self.task.new_temporary() for path in texts}
        for path, text in texts.items():
            files.write(paths[path], text)
        return paths

    def _on(self, header: headers.Header) -> Job:
        return [*self._with_header(), "-include-pch", header.path + headers.SUFFIX]

    def _own_files(
        self, listed: list[str], header: headers.Header, start: Opening, rest: Remainder
    ) -> set[str]:
        """Those that the pass read beyond the header. They must show that it took up where the header ends."""
        absolute = self.task.command.absolute
        own = set(map(absolute, listed)).difference(header.listed, header.digests)
        if not own.issuperset(map(absolute, [*start.contents, *rest.steps])):
            raise Declined("the compiler found other headers than buildkit did")
        own.difference_update(map(absolute, [*rest.remapped.values(), *rest.steps]))
        for path in (path for path in own if is_inside(path, self.task.command.work_dir)):
            if EMBED.search(files.read(path)):  # It could name a file that is remapped.
                raise Declined(f"{os.path.basename(path)} uses #embed")
        for path in own if header.pushed_macros else ():  # Clang's precompiled headers forget those.
            if names := pragmas.unpushed(files.read(path)).intersection(header.pushed_macros):
                raise Declined(f"{os.path.basename(path)} pops {min(names)}, which a library has pushed")
        return own

    def _with_header(self) -> Job:
        # A header holds absolute paths. This gives __builtin_FILE the relative ones of a plain compile.
        options = [*self.options, f"-fmacro-prefix-map={os.getcwd()}/="]
        if any(MODULES_ON.fullmatch(word) for word in options):
            # With modules on, clang takes a __host__ and a __device__ overload in a header for one function.
            options.append("-fno-cxx-modules")
        return options

    def _of_any_source(self) -> Job:
        options = without(self._with_header(), {"-main-file-name": 1})
        return [word for word in options if not word.startswith(OF_THE_SOURCE)]

    def identity(self) -> str:
        """The same for the passes of all sources that open alike and have the same flags."""
        text = self._opening.text.hex() if self._opening else ""
        return digests.of_values(self.task.toolchain.digest(), self._of_any_source(), text)

    def header(self) -> headers.Header | None:
        return self.choice.header() if self.choice else None


def worthwhile_opening(task: Task, job: Job) -> Opening | None:
    start = opening.find(task)
    forced = (f'#include "{name}"\n' for option, name in itertools.pairwise(job) if option == "-include")
    text = os.fsencode("".join(forced)) + start.text
    weight = inputs.weigh(text, task.command.cwd, task.toolchain.folders, WORTH_PRECOMPILING)
    return start if weight >= WORTH_PRECOMPILING or (task.is_sample and text) else None


def _remapping(remapped: dict[str, str]) -> list[str]:
    return [word for pair in remapped.items() for word in ("-remap-file", ";".join(pair))]


def _relocate(stderr: bytes, path: str, start: Opening) -> bytes:
    """Puts the lines of the source and its headers in place of the opening's."""

    def chain(places: tuple[opening.Place, ...]) -> bytes:
        return b"".join(diagnostics.INCLUDED + os.fsencode(f"{path}:{line}:\n") for path, line in places)

    def position(match: re.Match[bytes]) -> bytes:
        *outer, (path, line) = start.origin(int(match[2]))
        return chain(tuple(outer)) + match[1] + os.fsencode(f"{path}:{line}:")

    ours = re.escape(os.fsencode(path)) + rb":(\d+):"
    # Clang counts the precompiled header as included from the top of the source.
    top = rb"(?:%s[^\n]*\n)*?" % diagnostics.INCLUDED
    stderr = re.sub(
        top + diagnostics.INCLUDED + ours + b"\n", lambda at: chain(start.origin(int(at[1]))), stderr
    )
    return re.sub(top + rb"((?:\x1b\[\d*m)*)" + ours, position, stderr)
