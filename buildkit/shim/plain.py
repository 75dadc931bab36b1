"""The compiler's own driver does the compile."""

import os

from buildkit.base import files
from buildkit.shim import depfile
from buildkit.shim.task import Failed, Made, Task


def takes(task: Task) -> bool:
    return True


def compile(task: Task) -> Made:
    command, toolchain = task.command, task.toolchain
    files.remove(command.depfile)
    argv = [*command.via, *command.argv(toolchain.extra, command.depfile)]
    done = task.processes.run(argv, public=not task.is_sample)
    if done.code:
        raise Failed(*done)
    if not os.path.exists(command.depfile):
        return Made("plain", done.stderr, None, [])
    # Those of clang's passes that write the depfile at all overwrite it in turn.
    writers = [job for job in toolchain.passes if "-dependency-file" in job]
    return Made("plain", done.stderr, depfile.read(command.depfile), writers[-1:])
