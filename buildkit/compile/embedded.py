"""The files that the assembler reads for `.incbin` and `.include`, which no compiler lists."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from buildkit.base import files
from buildkit.compile import inputs
from buildkit.compile.methods.api import Failed, Task
from buildkit.compile.paths import absolute
from buildkit.compile.toolchain import PASS_OUTPUTS, without

STRING = re.compile(rb'"((?:[^"\\\n]|\\.)*)"')
# Adjacent literals are one, even across the preprocessor's line markers.
STRINGS = re.compile(rb'(?:"(?:[^"\\\n]|\\.)*"\s*)+')
LINE_MARKER = re.compile(rb"^#.*$", re.MULTILINE)
DIRECTIVE = re.compile(rb'\.inc(?:bin\b\s*(?:"([^"\\%\n]+)")?|lude\s+"([^"\\%\n]+)?)')


@dataclass
class Embedded:
    paths: set[str] = field(default_factory=set)
    absent: set[str] = field(default_factory=set)
    # Why there may be more.
    unknown: str = ""


def find(task: Task, read: list[str]) -> Embedded:
    """`read` is what the preprocessor read. Macros often spell the name, so its output is what counts."""
    command, found = task.command, Embedded()
    if not (inputs.may_embed(read) or inputs.EMBEDS.search(os.fsencode(" ".join(command.flags)))):
        return found
    given = re.findall(r"[,\0]-I[,\0]?([^,\0]+)", "\0".join(["", *command.flags]))
    folders = [command.cwd, *map(command.absolute, given), *task.toolchain.folders]
    texts = [STRINGS.sub(_as_assembly, LINE_MARKER.sub(b"", text)) for text in _preprocessed(task)]
    for text in texts:
        for binary, source in DIRECTIVE.findall(text):
            if not (binary or source):
                found.unknown = (
                    f"{os.path.basename(command.source)} embeds a file whose name is not spelled out"
                )
                continue
            for path in {absolute(os.fsdecode(binary or source), folder) for folder in folders}:
                if not os.path.lexists(path):
                    found.absent.add(path)
                elif os.path.isfile(path) and path not in found.paths:
                    found.paths.add(path)
                    texts += [files.read(path)] if source else []
    return found


def _preprocessed(task: Task) -> Iterator[bytes]:
    command = task.command
    if command.source.endswith(".s"):
        yield files.read(command.source)
        return
    whole = [command.compiler, *command.flags, command.source]
    for job in [without(job, PASS_OUTPUTS) for job in task.toolchain.passes] or [whole]:
        done = task.processes.run([*job, "-E", "-w", "-o", output := task.new_temporary(".i")])
        if done.code:
            raise Failed(*done)
        yield files.read(output)


def _as_assembly(literals: re.Match[bytes]) -> bytes:
    joined = b"".join(STRING.findall(literals[0]))
    if not inputs.EMBEDS.search(joined):
        return literals[0]
    return re.sub(rb"\\(.)", lambda escape: b" " if escape[1] in b"nt" else escape[1], joined) + b"\n"
