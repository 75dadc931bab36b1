"""The compiler's own driver does the compile; we only learn what each of its passes read."""

import os
import re

from buildkit.compile import depfile, files, inputs
from buildkit.compile.task import Failed, Made, Task
from buildkit.compile.toolchain import Job, without


def compile(task: Task) -> Made:
    command, toolchain = task.command, task.toolchain
    # Clang's passes overwrite one depfile in turn, but they all append to this log.
    log = task.temporary("headers.log")
    passes = [job for job in toolchain.jobs if "-cc1" in job and "-dependency-file" in job]
    variables = {"CC_PRINT_HEADERS": "1", "CC_PRINT_HEADERS_FILE": log} if len(passes) > 1 else {}
    files.remove(log)
    files.remove(command.depfile)
    argv = [*command.via, *command.argv(toolchain.extra, command.depfile)]
    done = task.processes.run(argv, variables, public=not task.eager)
    if done.code:
        raise Failed(*done)

    listed = [command.source]
    if os.path.exists(command.depfile):  # An assembler writes none.
        listed += depfile.read(command.depfile)
    if os.path.exists(log) and not command.via:
        lines = set(os.fsdecode(files.read(log)).split("\n"))
        # A line marker can name a file that does not exist.
        listed += filter(os.path.isfile, (re.sub(r"\\(.)", r"\1", line) for line in lines))
    elif variables:  # The project's launcher may have compiled elsewhere, or not at all.
        for job in passes:
            listed += _preprocess(task, job)
    return Made("plain", done.stderr, inputs.scan(command, listed, toolchain.folders))


def _preprocess(task: Task, job: Job) -> list[str]:
    listing = task.temporary("pass.d")
    job = without(job, {"-o": 1, "-dependency-file": 1, "-fcuda-include-gpubinary": 1})
    done = task.processes.run([*job, "-Eonly", "-w", "-dependency-file", listing])
    if done.code:
        raise Failed(*done)
    return depfile.read(listing)
