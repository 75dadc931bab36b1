"""Drafts a CUDA source with only the wanted kernel instances, and reuses host code that an edit cannot reach."""

import contextlib
import dataclasses
import json
import os
import re
from collections.abc import Callable

from buildkit.accelerate import nvcc, parts
from buildkit.accelerate.draft import cpp_text, instances, parking, preprocessing
from buildkit.accelerate.draft.nvcc_host import HostSource
from buildkit.accelerate.draft.preprocessing import Text
from buildkit.base import digests, files
from buildkit.shim import version
from buildkit.shim.processes import KILLED
from buildkit.shim.task import Compiled, Declined, Failed, Task

_ENTRY = re.compile(rb"(\.entry ([\w$]+)\([^{;]*\n\{\n)(.*?\n)(?=\}\n)", re.DOTALL)
_ARRAY = re.compile(rb"^\.global \.align 1 \.b8 ([\w$]+)\[\d+\] = \{([\d, ]+)\};\n", re.MULTILINE)
_ADDRESS = re.compile(rb"mov\.[bu]64\s+%rd\d+, ([\w$]+);")
# Room to grow: a later fat binary that fits in this one's place needs no link.
_FAT_BINARY_STEP = 128 << 10


def takes(task: Task) -> bool:
    return task.settings.instances is not None and nvcc.takes(task)


def compile(task: Task) -> Compiled:
    if task.is_sample:
        return nvcc.compile(task)
    steps = _DraftSteps(task)
    try:
        compiled = nvcc.compile_with(task, steps)
    except Failed as failure:
        if failure.code == KILLED:
            raise
        # The source's own text decides whose error that is.
        raise Declined("it does not compile without them") from None
    finally:
        if steps.host_source:
            steps.host_source.finish_the_guess()
    part = instances.part_of(steps.outcomes, has_host=steps.has_host)._replace(line_lags=steps.line_lags)
    for text in steps.texts.values():
        scanned = text.opening.scanned() if text.opening else compiled.scanned
        compiled.scanned.reads |= scanned.reads
        compiled.scanned.absent |= scanned.absent
    return dataclasses.replace(compiled, method="draft", part=part)


def precompile(task: Task) -> None:
    """Drafts a source that holds a launched kernel, and keeps only what the next draft of it will reuse."""
    built = files.read(task.command.output)
    if any(os.fsencode(symbol) in built for symbol in task.settings.launched):
        elsewhere = dataclasses.replace(task.command, output=task.temporary("ahead.o"))
        steps = _DraftSteps(dataclasses.replace(task, command=elsewhere), is_ahead=True)
        with contextlib.suppress(Failed):
            nvcc.compile_with(steps.task, steps)


class _DraftSteps(nvcc.Steps):
    fat_binary_step = _FAT_BINARY_STEP

    def __init__(self, task: Task, *, is_ahead: bool = False) -> None:
        super().__init__(task)
        self._is_ahead = is_ahead
        self.has_host = task.settings.needs_host
        # By the path at which nvcc would have it.
        self.texts: dict[str, Text] = {}
        self.outcomes: list[instances.Outcome] = []
        self.line_lags: list[int] = []
        self.host_source: HostSource | None = None
        # By their names, the files that cicc has written for the host to include; and that of the fat binary's.
        self._stubs: dict[str, bytes] = {}
        self._fat_binary_name = ""

    def preprocess(self, step: nvcc.Step, reader: nvcc.Step) -> tuple[bytes, list[str]]:
        text = self.texts[step.argv[-1]] = preprocessing.run(
            self.task, step, is_for_host=reader.kind != "cicc"
        )
        return os.fsencode(text.opening.stderr if text.opening else ""), text.listed

    def run_front_end(self, given: nvcc.FrontEnd) -> bytes:
        text = self.texts[given.reads[0]]
        if given.step.kind == "cicc":
            return self._generate_wanted(given, text)
        self._split_host(given, text)
        assert self.host_source
        if self._is_ahead:  # Now, while cicc runs.
            self.host_source.precompile()
        elif self.has_host and self.task.settings.parking:
            self.host_source.start_on_a_guess()
        return b""

    def expect_host(self, compiler: nvcc.Step, source: str) -> None:
        self.host_source = HostSource(self.task, compiler, source)

    def host_assembly(self, frame: bytes) -> tuple[bytes, bytes]:
        assert self.host_source
        return self.host_source.assembly(self._stubs | {self._fat_binary_name: frame})

    def _split_host(self, cudafe: nvcc.FrontEnd, text: Text) -> None:
        """Runs cudafe++, unless only code for the device has changed, and with it the numbers of lines."""
        # Much is unused without the kernels' bodies. cicc has the warnings.
        quiet = cudafe._replace(
            step=cudafe.step._replace(argv=[cudafe.step.argv[0], "-w", *cudafe.step.argv[1:]])
        )
        rest, opening = instances.without_bodies(text.rest), text.identity(device=False)
        numbers, lines = lines_of(instances.without_device_code(text.unnumbered))

        front_end = self._front_end(quiet, text, b"")

        def run() -> bytes:
            front_end(rest)
            return json.dumps(numbers).encode()

        then = json.loads(self._unless_known(quiet, [opening, digests.of_bytes(lines or rest)], run))
        self.line_lags = sorted({old - new for old, new in zip(then, numbers, strict=True)})

    def _generate_wanted(self, cicc: nvcc.FrontEnd, text: Text) -> bytes:
        """Runs cicc on the text with its kernels' bodies guarded, and returns its messages."""
        rest, messages = instances.guarded_for_nvcc(text.rest), list[bytes]()

        def front_end(declarations: bytes) -> instances.Outcome:
            read = [text.identity(device=True), digests.of_bytes(declarations + rest)]
            run = self._front_end(cicc, text, declarations)
            messages.append(self._unless_known(cicc, read, lambda: run(rest)))
            return _emptied(cicc.step.value("-o"))

        wanted = set(self.task.settings.instances or ())
        self.outcomes.append(instances.compile_wanted(self.task, cicc.step.value("-arch"), wanted, front_end))
        stub = cicc.step.value("--stub_file_name")
        self._stubs[os.path.basename(stub)] = files.read(stub)
        self._fat_binary_name = cicc.step.value("--include_file_name")
        return instances.unguarded(messages[-1])

    def _unless_known(self, given: nvcc.FrontEnd, read: list[str], run: parts.Make) -> bytes:
        others = list(map(digests.of_file, given.reads[1:]))
        return given.step.unless_known(self.task, [version.draft_digest(), *read, *others], given.writes, run)

    def _front_end(self, given: nvcc.FrontEnd, text: Text, declarations: bytes) -> Callable[[bytes], bytes]:
        """The function that runs a front end on what follows the opening, and returns its messages."""
        task, is_device = self.task, given.step.kind == "cicc"
        identity = digests.of_values(text.identity(device=is_device), declarations.hex())
        may_park = text.opening and task.settings.parking

        def opening() -> bytes:
            name = b'# 1 "%s"\n' % os.fsencode(task.command.source)
            return name + declarations + text.opening_for(device=is_device)

        def run(rest: bytes) -> bytes:
            messages = parking.run(task, given, identity, opening, rest) if may_park else None
            if messages is None:
                files.write(given.reads[0], opening() + b"\n" + rest)
                return given.step.run(task)
            return messages

        if may_park and self._is_ahead:  # Its result may be in the cache, and the next edit's is not.
            parking.prepare(task, given, identity, opening)
        return run


def lines_of(preprocessed: bytes) -> tuple[list[int], bytes]:
    """The lines that are not blank: the number of each in its source, and all of their text."""
    numbers, lines, number = [], [], 1
    for line in preprocessed.split(b"\n"):
        if marker := cpp_text.MARKER.match(line):
            number = int(marker[1])
            continue
        if line.strip():
            numbers.append(number)
            lines.append(line)
        number += 1
    # In these, a blank line is data.
    raw_strings = (found[0] for found in re.finditer(cpp_text.RAW_STRING, preprocessed))
    return numbers, b"\n".join([*lines, *raw_strings])


def _emptied(path: str) -> instances.Outcome:
    """Reads the names of the instances that were left out of a file of PTX, and takes the names out of it."""
    text, outcome, names = files.read(path), instances.Outcome([], {}), set[bytes]()
    arrays = dict(_ARRAY.findall(text))

    def entry(found: re.Match[bytes]) -> bytes:
        heading, symbol, body = found.groups()
        if b"// buildkit left out" not in body:
            outcome.compiled.append(symbol.decode())
            return found[0]
        (name,) = _ADDRESS.findall(body)
        names.add(name)
        outcome.left_out[symbol.decode()] = bytes(map(int, arrays[name].split(b","))).rstrip(b"\0").decode()
        return heading + b"\tret;\n"

    text = _ENTRY.sub(entry, text)
    files.write(path, _ARRAY.sub(lambda array: b"" if array[1] in names else array[0], text))
    return outcome
