"""Compiles a C++ source with GCC on top of its precompiled opening.

GCC cannot skip the opening in the source itself, so the libraries are included a second time.
That is harmless if the preprocessor then gives the same text as without the header, which is checked.
"""

import contextlib
import dataclasses
import os
import time

from buildkit.base import digests, files
from buildkit.compile import depfile, diagnostics, inputs
from buildkit.compile.methods import plain
from buildkit.compile.methods.api import Declined, Made, Task
from buildkit.compile.methods.gcc import messages
from buildkit.compile.methods.precompiled import headers, opening
from buildkit.compile.methods.precompiled.opening import Opening
from buildkit.compile.toolchain import Job

WORTH_PRECOMPILING = 8 << 20  # Bytes of headers: more than the standard library, less than torch.


class _Outdated(Exception):
    """The header that a compile was started on."""


def takes(task: Task) -> bool:
    command, toolchain = task.command, task.toolchain
    if toolchain.family != "gcc" or toolchain.language != "c++":
        return False
    if {"-include", "-imacros"}.intersection(command.flags):  # GCC loads a header only ahead of all else.
        return False
    text = _opening(task).text
    if headers.last_made(task, text, _recipe(task)):
        return True
    return inputs.weigh(text, command.cwd, toolchain.folders, WORTH_PRECOMPILING) >= WORTH_PRECOMPILING


def compile(task: Task) -> Made:
    """GCC takes longer to write a header than to compile, so that is left for after the build."""
    header = headers.last_made(task, _opening(task).text, _recipe(task))
    if not header or header.obstacle or not os.path.exists(header.path + headers.SUFFIX):
        header = precompile(task, make=task.is_sample)
    if header:
        with contextlib.suppress(_Outdated):
            return _compile_on(task, header)
        task.processes.resume()
    return dataclasses.replace(plain.compile(task), wants_header=True)


def _compile_on(task: Task, header: headers.Header) -> Made:
    """The checks run beside the compile."""
    command, base = task.command, _compiler(task)
    name, with_header = os.path.basename(command.source), [*base, "-include", header.path]
    if header.obstacle:
        raise Declined(f"the libraries that {name} includes cannot be precompiled: {header.obstacle}")
    # Finding this out costs a whole compile, so it is remembered for the day.
    refused = digests.of_values("refused", header.path, command.source, time.time() // 86400)
    forgetful = Declined(f"-Werror meets a warning that a library of {name} has switched off")
    if task.cache.fact(refused) and _is_valid(task, header):
        raise forgetful
    listed: list[str] = []

    def check() -> None:
        if not _is_valid(task, header):
            raise _Outdated
        expected, listed[:] = _preprocess(task, base)
        if _preprocess(task, with_header)[0] != expected:
            raise Declined(f"{name} reads differently when its libraries have been included before")
        inputs.read_ahead(command, listed)

    argv = [*with_header, "-Winvalid-pch", "-o", command.output, "-c", command.source]
    done, _ = task.processes.together([lambda: task.processes.run(argv, public=not task.is_sample), check])
    assert done
    if done.code and b"[-Werror" in diagnostics.COLOUR.sub(b"", done.stderr):
        if messages.has_silenced(done.stderr, header):
            task.cache.set_fact(refused, True)
            raise forgetful
        raise Declined("a precompiled header may have turned a warning into an error")
    stderr = os.fsencode(header.stderr) + messages.without_silenced(done.stderr, header)
    stderr = messages.relocated(stderr, header, _opening(task))
    return Made("exact", diagnostics.check(task, done._replace(stderr=stderr)), listed, [])


def precompile(task: Task, *, make: bool = True) -> headers.Header | None:
    return headers.get(task, _opening(task).text, _recipe(task), make=make)


def _is_valid(task: Task, header: headers.Header) -> bool:
    found = precompile(task, make=False)
    return found is not None and found.path == header.path


def _recipe(task: Task) -> headers.Recipe:
    base = _compiler(task)
    return headers.Recipe(
        lambda listing: [*base, "-E", "-w", "-MD", "-MF", listing, "-x", "c++"],
        [*base, "-c", "-x", "c++-header"],
    )


def _compiler(task: Task) -> Job:
    return [task.command.compiler, *task.toolchain.extra, *task.command.flags]


def _opening(task: Task) -> Opening:
    """Without the guards of the project's headers, which the source has to enter still."""
    found = opening.find(task)
    return found._replace(steps=[step for step in found.steps if step.kind in ("library", "macros")])


def _preprocess(task: Task, argv: Job) -> tuple[str, list[str]]:
    """A digest of the lines that the compiler would parse, and the files that they came from."""
    stem = task.new_temporary()
    done = task.processes.run(
        [*argv, "-E", "-P", "-w", "-MD", "-MF", stem + ".d", "-o", stem, task.command.source]
    )
    if done.code:
        raise Declined("the source could not be preprocessed")
    lines = filter(None, map(bytes.strip, files.read(stem).split(b"\n")))
    return digests.of_bytes(b"\n".join(lines)), depfile.read(stem + ".d")
