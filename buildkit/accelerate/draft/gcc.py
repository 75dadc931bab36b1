"""Drafts a C++ source with GCC, on its precompiled opening.

GCC cannot skip the opening in the source itself, so the libraries are included a second time, and
their include guards do the skipping.
"""

import contextlib
import os
import re
import threading
import time
from collections.abc import Iterator

from buildkit.accelerate.diagnostics import COLOUR
from buildkit.accelerate.draft import headers, opening
from buildkit.accelerate.draft.headers import Header
from buildkit.accelerate.draft.opening import Opening
from buildkit.base import digests, files
from buildkit.shim import depfile, plain
from buildkit.shim.processes import KILLED
from buildkit.shim.task import Compiled, Declined, Failed, Task
from buildkit.shim.toolchain import Job

MESSAGE = re.compile(rb"\S.*?: (?:warning|error): ")
WITH_OPTION = re.compile(rb"(.*?):\d+:\d+: (?:warning|error): .*\[-W(?:error=)?([\w+-]+)[=\d]*\]$")
QUOTE_OR_NOTE = re.compile(rb" *[\d+]* \|( |$)|.*?: note: ")
CHAIN = b",\n                 from "

WORTH_PRECOMPILING = 8 << 20  # Bytes of headers: more than the standard library, less than torch.
WAITED_SHARE = 0.1  # Of a compile's time: how much longer a source's first draft waits for its header.


class _TooLate(Exception):
    """Raised to stop making a header that the draft will not wait for."""


def takes(task: Task) -> bool:
    if task.toolchain.family != "gcc" or task.toolchain.language != "c++":
        return False
    # GCC loads a header only ahead of all else.
    if {"-include", "-imacros"}.intersection(task.command.flags):
        return False
    return headers.is_worthwhile(task, _opening(task).text, WORTH_PRECOMPILING)


def compile(task: Task) -> Compiled:
    header = headers.find(task, _opening(task).text, _recipe(task))
    if header or task.is_sample:
        return _compile_on(task, header or precompile(task))
    return _compile_beside_the_header(task)


def precompile(task: Task) -> Header:
    return headers.get(task, _opening(task).text, _recipe(task))


def _compile_beside_the_header(task: Task) -> Compiled:
    """Compiles plainly, and makes the header on an idle core: that may take GCC twice as long as the compile.

    A source's first draft of the day gives the header up if it is late. A later one waits for it.
    """
    key = digests.of_values("went without", task.command.absolute(task.command.source), time.time() // 86400)
    is_worth_waiting = task.cache.fact(key)
    task.cache.set_fact(key, True)
    has_begun, is_settled, results = threading.Event(), threading.Event(), list[Compiled]()

    def compile_plainly() -> None:
        try:
            with task.processes.core():
                has_begun.set()
                start = time.monotonic()
                results.append(plain.compile(task))
        finally:
            has_begun.set()
        if not (is_worth_waiting or is_settled.wait((time.monotonic() - start) * WAITED_SHARE)):
            raise _TooLate

    def make_header() -> None:
        has_begun.wait()
        with task.processes.core(unless=lambda: True) as is_idle, contextlib.suppress(Declined):
            if is_idle:
                precompile(task)
        is_settled.set()

    with contextlib.suppress(_TooLate):
        task.processes.together([compile_plainly, make_header])
    task.processes.resume()
    return results[0]


def _compile_on(task: Task, header: Header) -> Compiled:
    command, listing = task.command, task.new_temporary(".d")
    argv = [*_compiler(task), "-include", header.path, "-Winvalid-pch", "-MD", "-MF", listing]
    argv += ["-o", command.output, "-c", command.source]
    done = task.processes.run(argv, public=not task.is_sample)
    if done.code == KILLED:
        raise Failed(*done)
    if done.code or b"[-Winvalid-pch]" in done.stderr:
        raise Declined(f"{os.path.basename(command.source)} does not compile on one")
    # A precompiled header forgets `#pragma GCC diagnostic`, so drop the warnings that one silences.
    shown = b"".join(text for text, line in _messages(done.stderr) if not _is_silenced(line, header))
    stderr = _relocated(os.fsencode(header.stderr) + shown, header, _opening(task))
    own = set(map(command.absolute, depfile.read(listing))).difference(header.digests)
    return Compiled("draft", stderr, [*header.listed, *own], [], scanned=header.scanned())


def _recipe(task: Task) -> headers.Recipe:
    return headers.Recipe([*_compiler(task), "-c", "-x", "c++-header"])


def _compiler(task: Task) -> Job:
    return [task.command.compiler, *task.toolchain.extra, *task.command.flags]


def _opening(task: Task) -> Opening:
    return opening.find(task).without_guards()


def _relocated(stderr: bytes, header: Header, start: Opening) -> bytes:
    """Puts back who included a library, which a precompiled header forgets."""

    def includers(place: re.Match[bytes]) -> bytes:
        places = reversed(start.origin(int(place[1])))
        return CHAIN.join(os.fsencode(f"{path}:{line}") for path, line in places)

    colour = b"(?:%s)*" % COLOUR.pattern
    stderr = re.sub(CHAIN + colour + b"<command-line>" + colour, b"", stderr)
    return re.sub(re.escape(os.fsencode(header.path)) + rb":(\d+)", includers, stderr)


def _is_silenced(line: bytes, header: Header) -> bool:
    """Whether the library that a warning is about has its name in quotes, as it does to switch it off."""
    found = WITH_OPTION.match(line)
    path = os.path.abspath(os.fsdecode(found[1])) if found else ""
    return bool(found and path in header.listed and b'"-W%s"' % found[2] in files.read(path))


def _messages(stderr: bytes) -> Iterator[tuple[bytes, bytes]]:
    """Each warning or error with its context and its notes, and its own line without colours."""
    text, own, context = b"", b"", b""
    for line in stderr.splitlines(keepends=True):
        plain = COLOUR.sub(b"", line).rstrip()
        if QUOTE_OR_NOTE.match(plain):
            text, context = text + context + line, b""
        elif MESSAGE.match(plain):
            yield text, own
            text, own, context = context + line, plain, b""
        else:
            context += line
    yield text, own
    yield context, b""
