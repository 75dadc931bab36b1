"""Finds out what a compile read, in the same way whichever method did it."""

import functools
from typing import NamedTuple

from buildkit.compile import depfile, embedded, inputs
from buildkit.compile.methods.api import Failed, Made, Task
from buildkit.compile.receipt import MethodName
from buildkit.compile.toolchain import PASS_OUTPUTS, Job, listing_to, without


class Recorded(NamedTuple):
    method: MethodName
    stderr: bytes
    inputs: inputs.Reads
    notes: list[str]
    # Why `inputs` may lack a file. Such an object must be neither cached nor skipped.
    incomplete: str = ""
    # Whether it read files past the preprocessor, which the accelerator's caches know nothing of.
    has_hidden_inputs: bool = False


def record(task: Task, made: Made) -> Recorded:
    """A pass for which the method has no list is preprocessed once more, to get one."""
    command = task.command
    unlisted = [job for job in task.toolchain.passes if job not in made.listed_passes]
    lists = task.processes.together([functools.partial(_preprocess, task, job) for job in unlisted])
    listed = {command.source}.union(made.listed or (), *lists)
    found = inputs.scan(command, listed, task.toolchain.folders, made.scanned.reads)
    is_silent = made.listed is None and not unlisted and not command.source.endswith(".s")
    incomplete = f"{(command.via or [command.compiler])[0]} wrote no depfile" if is_silent else ""
    hidden = embedded.find(task, list(found.reads))
    found.reads |= made.scanned.reads
    found.absent |= made.scanned.absent
    more = {path: inputs.digest(path) for path in (*hidden.paths, *task.declared) if path not in found.reads}
    found.reads |= more
    found.absent |= hidden.absent
    has_hidden = bool(hidden.paths or hidden.unknown or more)
    incomplete = incomplete or hidden.unknown
    return Recorded(made.method, made.stderr, found, made.notes, incomplete, has_hidden)


def _preprocess(task: Task, job: Job) -> list[str]:
    listing = task.new_temporary(".d")
    done = task.processes.run([*without(job, PASS_OUTPUTS), "-Eonly", "-w", *listing_to(listing)])
    if done.code:
        raise Failed(*done)
    return depfile.read(listing)
