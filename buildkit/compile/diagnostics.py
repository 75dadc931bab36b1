"""Makes the messages of a compile done in parts read as those of a plain one."""

import os
import re

from buildkit.compile import scratch
from buildkit.compile.methods.api import Declined, Failed, Task
from buildkit.compile.processes import KILLED, JobResult

SUMMARY = re.compile(
    rb"^(?:(\d+) warnings?)?(?: and )?(?:(\d+) errors?)? generated( when compiling for \S+)?\.\n",
    re.MULTILINE,
)
COLOUR = re.compile(rb"\x1b\[[\d;]*[mK]")
INCLUDED = b"In file included from "
LOCATED_ERROR = re.compile(rb":\d+:\d+: .*error: ")
# Not a warning, or a quoted line of source, that has the word in it.
ERROR_LINE = re.compile(rb"^([^\s:][^:\n]*:\d+:\d+: (?:fatal )?error: .*)\n", re.MULTILINE)
# Ways in which a precompiled header, rather than the source, can be at fault.
SUSPECT = re.compile(
    rb"precompiled|PCH|AST file|internal compiler error|pragma (?:visibility )?pop|cannot open file"
    rb"|in different modules|buildkit misjudged"
)


def merge(stderr: bytes) -> bytes:
    """One summary for all parts of a pass, and paths as they were given: headers store absolute ones."""
    summaries = SUMMARY.findall(stderr)
    text = SUMMARY.sub(b"", stderr).replace(os.fsencode(os.getcwd() + "/"), b"")
    if not summaries:
        return text
    counts = []
    for column, noun in enumerate((b"warning", b"error")):
        if count := sum(int(summary[column] or 0) for summary in summaries):
            counts.append(b"%d %s%s" % (count, noun, b"s" * (count > 1)))
    return b"%s%s generated%s.\n" % (text, b" and ".join(counts), summaries[-1][2])


def first_errors(folder: str) -> list[str]:
    """One line for each compiler that has met an error and is still running. `folder` holds the shim."""
    found = []
    for stderr in scratch.messages(folder):
        error = b"error: " in stderr and ERROR_LINE.search(COLOUR.sub(b"", stderr))
        if error and not SUSPECT.search(stderr):
            found.append(error[1].decode(errors="replace"))
    return found


def check(task: Task, done: JobResult) -> bytes:
    """The messages of a pass that worked. Only an error that is surely the source's fails the compile."""
    if SUSPECT.search(done.stderr) or os.fsencode(task.cache.folder_of("headers")) in done.stderr:
        raise Declined("the compiler had trouble with a precompiled header")
    stderr = merge(done.stderr)
    if done.code == KILLED or (done.code == 1 and LOCATED_ERROR.search(stderr)):
        raise Failed(done.code, os.fsencode(task.toolchain.remarks) + stderr)
    if done.code:
        raise Declined(f"a replayed compiler job exited with {done.code}")
    return stderr
