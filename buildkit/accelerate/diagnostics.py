"""Reads what compilers say: which failures are the source's own, and the errors of those still running."""

import os
import re

from buildkit.shim import receipt
from buildkit.shim.processes import KILLED, JobResult
from buildkit.shim.task import Declined, Failed, Task

COLOUR = re.compile(rb"\x1b\[[\d;]*[mK]")
LOCATED_ERROR = re.compile(rb":\d+:\d+: .*error: ")
# Not a warning, or a quoted line of source, that has the word in it.
ERROR_LINE = re.compile(rb"^[^\s:][^:\n]*:\d+:\d+: (?:fatal )?error: .*\n", re.MULTILINE)
# With the lines of source that it quotes.
ERROR = re.compile(ERROR_LINE.pattern + rb"(?: *[\d+]* \|.*\n)*", re.MULTILINE)


def first_errors(folder: str) -> list[str]:
    """The first error of each compiler that has met one and is still running. `folder` holds the shim."""
    failing = (COLOUR.sub(b"", stderr) for stderr in receipt.messages(folder) if b"error: " in stderr)
    return [error[0].decode(errors="replace") for error in map(ERROR.search, failing) if error]


def check(task: Task, done: JobResult) -> bytes:
    """The messages of a job that worked. Only an error that has a place in the source fails the compile."""
    if done.code == KILLED or (done.code == 1 and LOCATED_ERROR.search(done.stderr)):
        raise Failed(done.code, os.fsencode(task.toolchain.remarks) + done.stderr)
    if done.code:
        raise Declined(f"a replayed compiler job exited with {done.code}")
    return done.stderr
