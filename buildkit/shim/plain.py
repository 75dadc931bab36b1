"""The compiler's own driver does the compile."""

import os

from buildkit.base import files
from buildkit.shim import depfile
from buildkit.shim.task import Compiled, Task


def compile(task: Task) -> Compiled:
    command, toolchain = task.command, task.toolchain
    files.remove(command.depfile)
    argv = [*command.via, *command.argv(toolchain.extra, command.depfile)]
    stderr = task.run(argv, public=not task.is_sample)
    if not os.path.exists(command.depfile):
        return Compiled("plain", stderr, None, [])
    # Those of clang's passes that write the depfile at all overwrite it in turn.
    writers = [job for job in toolchain.passes if "-dependency-file" in job]
    return Compiled("plain", stderr, depfile.read(command.depfile), writers[-1:])
