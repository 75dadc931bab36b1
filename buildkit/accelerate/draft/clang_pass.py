"""One of clang's passes, run on a header that holds the source's libraries with their templates instantiated."""

import functools
import os
import re
import time

from buildkit.accelerate import diagnostics
from buildkit.accelerate.clang_passes import Pass
from buildkit.accelerate.draft import bitstream, headers, instances, opening
from buildkit.accelerate.draft.headers import Header
from buildkit.accelerate.draft.late_libraries import LateLibraries
from buildkit.accelerate.draft.opening import Opening, Remainder
from buildkit.base import digests, files
from buildkit.shim import depfile, receipt
from buildkit.shim.processes import KILLED, JobResult, Reader
from buildkit.shim.task import Declined, Failed, Task
from buildkit.shim.toolchain import Job, listing_to, without

# Shared memory, indented as in a function. There it is static anyway, but the attribute needs that spelled out.
DECLARATION = re.compile(rb"^([ \t]+)__shared__\b", re.MULTILINE)
# Stands for `__shared__`, and has its length, so that every column stays.
MARKED = b"__SHARED__"
# Says that a variable has no initial value. Clang refuses it for some types, and names it when it does.
ATTRIBUTE = b"loader_uninitialized"
OPTIONS = ["-D", f"{MARKED.decode()}=static __shared__ __attribute__(({ATTRIBUTE.decode()}))"]

# What the body of an instance that is left out calls, with its name.
LEFT_OUT = b"buildkit_left_out"
DEFINE_LEFT_OUT = b'extern "C" inline __attribute__((device)) void %s(const char*) {}\n' % LEFT_OUT

MODULES_ON = re.compile(r"-std=(c|gnu)\+\+2\w")
# What names the source or its object, and would keep sources from sharing a header.
OF_THE_SOURCE = ("-cuid=", "-object-file-name=", "-dwarf-debug-flags", "-record-command-line")
# Without timestamps, a header that was touched is still known to be included already.
PRECOMPILE = ["-fpch-instantiate-templates", "-emit-pch", "-fno-pch-timestamp"]
FIRST_PART, SECOND_TEXT = ".first", ".second"
# Clang leaves virtual members for later, but instantiates those of a header below along with any template.
ANY_TEMPLATE = b"""template <class> void buildkit_virtual_members() {}
inline void buildkit_use_virtual_members() { buildkit_virtual_members<int>(); }
"""
# Each HIP pass would load all these functions, for messages that the header does not hold.
TO_CHECK_AT_THE_END = b"DECLS_TO_CHECK_FOR_DEFERRED_DIAGS"
INCLUDED = b"In file included from "
# How clang words a message about IR. Without debug info, it knows no place.
ABOUT_IR = re.compile(rb"^.*?(warning|remark): (?:<unknown>:0:0: |(\S+:\d+:\d+): )?(.*)\n", re.MULTILINE)


class DraftPass(Pass):
    def __init__(self, task: Task, job: Job, start: Opening, late: LateLibraries) -> None:
        super().__init__(task, job)
        self._opening, self._late = start, late
        # If kernels' bodies are to be guarded, the declarations that say which instances are wanted.
        self.guard = b""
        # A header holds absolute paths. This gives __builtin_FILE the relative ones of a plain compile.
        self._for_header = [*self.options, f"-fmacro-prefix-map={os.getcwd()}/="]
        if any(map(MODULES_ON.fullmatch, self.options)):
            # With modules on, clang takes a __host__ and a __device__ overload in a header for one function.
            self._for_header.append("-fno-cxx-modules")

    def header(self) -> tuple[Header, Opening]:
        """Makes the header, unless the last one still holds. Returns it with the opening that it stands for."""
        start = self._late.opening_for(self.options, self.job[-3:-1])
        if start != self._opening:
            try:
                return self._header_of(start), start
            except Declined:
                self._late.give_up(self.options)
        return self._header_of(self._opening), self._opening

    def _header_of(self, start: Opening) -> Header:
        options = without(self._for_header, {"-main-file-name": 1})
        options = [word for word in options if not word.startswith(OF_THE_SOURCE)] + self.job[-3:-1]
        finish = functools.partial(self._finish_header, options)
        recipe = headers.Recipe([*options, *PRECOMPILE], listing_to, finish, (FIRST_PART, SECOND_TEXT))
        return headers.get(self.task, start.text, recipe)

    def emit(self, output: str, *action: str, read: Reader | None = None) -> None:
        header, start = self.header()
        listing = self.task.new_temporary(".d")
        done, rest = self._run_on(header, [*action, *listing_to(listing), "-o", output], read)
        stderr = _relocated(os.fsencode(header.stderr) + done.stderr, header.path, start)
        if done.code:
            raise self._judged(done._replace(stderr=stderr))
        self.stderr, self.scanned = stderr, header.scanned()
        self.listed = [*header.listed, *self._own_files(depfile.read(listing), header, rest)]

    def accepts(self, messages: bytes) -> bool:
        """Accepts any code: a draft shows the back end's warnings, and only the build makes errors of them."""
        silenced = [os.fsencode(f"[-W{word[5:]}") for word in self.options if word.startswith("-Wno-")]
        for kind, place, text in ABOUT_IR.findall(diagnostics.COLOUR.sub(b"", messages)):
            if not any(option in text for option in silenced):
                self.stderr += b"%s: %s: %s\n" % (place or os.fsencode(self.job[-1]), kind, text)
        return True

    def _run_on(self, header: Header, action: Job, read: Reader | None) -> tuple[JobResult, Remainder]:
        """Compiles what follows the opening, with its shared memory marked unless clang has refused that today."""
        task, start = self.task, self._opening
        refused = digests.of_values("unmarked", task.command.absolute(self.job[-1]), time.time() // 86400)
        is_marked = "-fcuda-is-device" in self.options and not task.cache.fact(refused)
        while True:
            edit = functools.partial(self._edited, is_marked=is_marked)
            rest = opening.write_remainder(task, start, edit, self._late.with_kernels)
            remaps = [word for pair in rest.remapped.items() for word in ("-remap-file", ";".join(pair))]
            options = [*self._for_header, "-include-pch", header.path + headers.SUFFIX, *remaps]
            if self.guard:
                rest.steps.append(task.new_temporary(".h"))
                files.write(rest.steps[-1], b"#pragma clang system_header\n" + DEFINE_LEFT_OUT + self.guard)
                options += ["-include", rest.steps[-1], "-Wno-unneeded-internal-declaration"]
            done = self.run([*options, *OPTIONS], action, read, is_public=False)
            if not (is_marked and ATTRIBUTE in done.stderr):
                return done._replace(
                    stderr=instances.unguarded(done.stderr.replace(MARKED, b"__shared__"))
                ), rest
            task.cache.set_fact(refused, True)
            is_marked = False

    def _edited(self, text: bytes, *, is_marked: bool) -> bytes:
        if self.guard:
            text = instances.guarded(text, b"::%s(__PRETTY_FUNCTION__);" % LEFT_OUT)
        return _mark_shared_memory(text) if is_marked else text

    def _judged(self, done: JobResult) -> Failed | Declined:
        """Tells the source's error from one that the header caused, by parsing the whole source up to its first."""
        if done.code == KILLED:
            return Failed(*done)
        # It is nearly always the source's error, so the user sees it meanwhile.
        early = self.task.temporary(receipt.PUBLIC_LOG + "draft")
        files.write(early, b"" if self.task.is_sample else done.stderr)
        plain = self.run(self.options, ["-fsyntax-only", "-Wfatal-errors"], is_public=False)
        files.remove(early)
        ours, theirs = (_first_error(each.stderr) for each in (done, plain))
        if ours and ours == theirs:
            return Failed(done.code, os.fsencode(self.task.toolchain.remarks) + done.stderr)
        return Declined(f"{os.path.basename(self.job[-1])} does not compile on one")

    def _finish_header(self, options: Job, path: str) -> bool:
        """Puts a second header on top, for the virtual members. Returns whether that compiled."""
        os.rename(path + headers.SUFFIX, path + FIRST_PART)
        files.write(path + SECOND_TEXT, ANY_TEMPLATE)
        second = ["-include-pch", path + FIRST_PART, path + SECOND_TEXT, "-o", path + headers.SUFFIX]
        if self.task.processes.run([*options, *PRECOMPILE, *second]).code:
            return False
        for part in (FIRST_PART, headers.SUFFIX):
            bitstream.hide(path + part, TO_CHECK_AT_THE_END)
        return True

    def _own_files(self, listed: list[str], header: Header, rest: Remainder) -> set[str]:
        """The files that the pass read beyond the header. Declines unless they show that it went on from its end."""
        absolute = self.task.command.absolute
        beyond = set(listed).difference(header.listed)
        own = set(map(absolute, beyond)).difference(header.listed, header.digests)
        if not own.issuperset(map(absolute, [*self._opening.contents, *rest.steps])):
            raise Declined("the compiler found other headers than buildkit did")
        return own.difference(map(absolute, [*rest.remapped.values(), *rest.steps]))


def _mark_shared_memory(source: bytes) -> bytes:
    """Tells clang that shared memory has no initial value, which is always so.

    Under C++20, clang otherwise works out one for each element of each array in each instance of a kernel,
    and then drops it. For arrays of a half type that is most of a front end's time.
    """
    has_raw_string = b'R"' in source  # It could hold such a line as text.
    return source if has_raw_string else DECLARATION.sub(rb"\1" + MARKED, source)


def _first_error(stderr: bytes) -> bytes | None:
    found = diagnostics.ERROR_LINE.search(diagnostics.COLOUR.sub(b"", stderr))
    return found and found[0].replace(b": fatal error: ", b": error: ")


def _relocated(stderr: bytes, path: str, start: Opening) -> bytes:
    """Puts the lines of the source and its headers in place of the opening's."""

    def chain(places: tuple[opening.Place, ...]) -> bytes:
        return b"".join(INCLUDED + os.fsencode(f"{path}:{line}:\n") for path, line in places)

    def position(match: re.Match[bytes]) -> bytes:
        *outer, (path, line) = start.origin(int(match[2]))
        return chain(tuple(outer)) + match[1] + os.fsencode(f"{path}:{line}:")

    ours = re.escape(os.fsencode(path)) + rb":(\d+):"
    # Clang counts the precompiled header as included from the top of the source.
    top = rb"(?:%s[^\n]*\n)*?" % INCLUDED
    stderr = re.sub(top + INCLUDED + ours + b"\n", lambda at: chain(start.origin(int(at[1]))), stderr)
    stderr = re.sub(top + rb"((?:\x1b\[\d*m)*)" + ours, position, stderr)
    return stderr.replace(os.fsencode(os.getcwd() + "/"), b"")
