"""Finds out what a compile read, in the same way whichever method did it."""

import functools
import os
import re
from collections.abc import Iterator
from typing import NamedTuple

from buildkit.base import files
from buildkit.shim import depfile, inputs
from buildkit.shim.command import absolute
from buildkit.shim.receipt import MethodName, Part
from buildkit.shim.task import Compiled, Task
from buildkit.shim.toolchain import PASS_OUTPUTS, Job, listing_to, without

STRING = re.compile(rb'"((?:[^"\\\n]|\\.)*)"')
# Adjacent literals are one, even across the preprocessor's line markers.
STRINGS = re.compile(rb'(?:"(?:[^"\\\n]|\\.)*"\s*)+')
LINE_MARKER = re.compile(rb"^#.*$", re.MULTILINE)
DIRECTIVE = re.compile(rb'\.inc(?:bin\b\s*(?:"([^"\\%\n]+)")?|lude\s+"([^"\\%\n]+)?)')


class Recorded(NamedTuple):
    """A compile, with all that it read."""

    method: MethodName
    stderr: bytes
    inputs: inputs.Reads
    notes: list[str]
    # Why `inputs` may lack a file. Such an object must be neither cached nor skipped.
    incomplete: str = ""
    # Whether it read files past the preprocessor, which the accelerator's caches know nothing of.
    has_hidden_inputs: bool = False
    cached: bool = False
    part: Part | None = None


def record(task: Task, compiled: Compiled) -> Recorded:
    """Finds a compile's inputs. A pass for which the method has no list is preprocessed once more, to get one."""
    command = task.command
    unlisted = [job for job in task.toolchain.passes if job not in compiled.listed_passes]
    lists = task.processes.together([functools.partial(_preprocess, task, job) for job in unlisted])
    listed = {command.source}.union(compiled.listed or (), *lists)
    found = inputs.scan(command, listed, task.toolchain.folders, compiled.scanned.reads)
    is_silent = compiled.listed is None and not unlisted and not command.source.endswith(".s")
    incomplete = f"{(command.via or [command.compiler])[0]} wrote no depfile" if is_silent else ""
    embedded, not_there, unknown = _embedded_files(task, list(found.reads))
    found.reads |= compiled.scanned.reads
    found.absent |= compiled.scanned.absent
    more = {path: inputs.digest(path) for path in (*embedded, *task.declared) if path not in found.reads}
    found.reads |= more
    found.absent |= not_there
    has_hidden = bool(embedded or unknown or more)
    incomplete = incomplete or unknown
    return Recorded(
        compiled.method, compiled.stderr, found, compiled.notes, incomplete, has_hidden, part=compiled.part
    )


def _preprocess(task: Task, job: Job) -> list[str]:
    listing = task.new_temporary(".d")
    task.run([*without(job, PASS_OUTPUTS), "-Eonly", "-w", *listing_to(listing)])
    return depfile.read(listing)


def _embedded_files(task: Task, read: list[str]) -> tuple[set[str], set[str], str]:
    """The files that `.incbin` and `.include` read, those looked for in vain, and why there may be more.

    No compiler lists them. Macros often spell the name, so the preprocessor's output counts.
    """
    command, found, absent, unknown = task.command, set[str](), set[str](), ""
    if not (inputs.may_embed(read) or inputs.EMBEDS.search(os.fsencode(" ".join(command.flags)))):
        return found, absent, unknown
    given = re.findall(r"[,\0]-I[,\0]?([^,\0]+)", "\0".join(["", *command.flags]))
    folders = [command.cwd, *map(command.absolute, given), *task.toolchain.folders]
    texts = [STRINGS.sub(_as_assembly, LINE_MARKER.sub(b"", text)) for text in _preprocessed(task)]
    for text in texts:
        for binary, source in DIRECTIVE.findall(text):
            if not (binary or source):
                unknown = f"{os.path.basename(command.source)} embeds a file whose name is not spelled out"
                continue
            for path in {absolute(os.fsdecode(binary or source), folder) for folder in folders}:
                if not os.path.lexists(path):
                    absent.add(path)
                elif os.path.isfile(path) and path not in found:
                    found.add(path)
                    texts += [files.read(path)] if source else []
    return found, absent, unknown


def _preprocessed(task: Task) -> Iterator[bytes]:
    command = task.command
    if command.source.endswith(".s"):
        yield files.read(command.source)
        return
    whole = [command.compiler, *command.flags, command.source]
    for job in [without(job, PASS_OUTPUTS) for job in task.toolchain.passes] or [whole]:
        output = task.new_temporary(".i")
        task.run([*job, "-E", "-w", "-o", output])
        yield files.read(output)


def _as_assembly(literals: re.Match[bytes]) -> bytes:
    joined = b"".join(STRING.findall(literals[0]))
    if not inputs.EMBEDS.search(joined):
        return literals[0]
    return re.sub(rb"\\(.)", lambda escape: b" " if escape[1] in b"nt" else escape[1], joined) + b"\n"
