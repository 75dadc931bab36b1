"""Drafts a HIP or C++ source with clang, on its precompiled opening."""

import dataclasses
import itertools
import os
from collections.abc import Callable

from buildkit.accelerate import clang
from buildkit.accelerate.clang_passes import Pass
from buildkit.accelerate.draft import headers, opening
from buildkit.accelerate.draft.clang_pass import DraftPass
from buildkit.accelerate.draft.late_libraries import LateLibraries
from buildkit.shim.task import Compiled, Declined, Failed, Task

WORTH_PRECOMPILING = 1 << 20  # Bytes of headers.


def takes(task: Task) -> bool:
    toolchain = task.toolchain
    if toolchain.family != "clang" or toolchain.language not in ("hip", "c++"):
        return False
    words = itertools.pairwise(toolchain.passes[-1])
    forced = "".join(f'#include "{name}"\n' for option, name in words if option == "-include")
    return headers.is_worthwhile(task, os.fsencode(forced) + opening.find(task).text, WORTH_PRECOMPILING)


def compile(task: Task) -> Compiled:
    if task.toolchain.language == "hip":
        return compile_hip(passes(task), clang.device_code)
    job, *others = task.toolchain.jobs
    if others or not clang.is_replayable(job):
        raise Declined(clang.UNKNOWN)
    (step,) = passes(task)
    step.emit(step.output, *step.action)
    return clang.result_of([step], "draft")


def compile_hip(steps: list[DraftPass], compile_device: Callable[[Pass], list[str]]) -> Compiled:
    try:
        compiled = clang.compile_hip(steps, compile_device)
    except Failed as failure:
        if b"amdgcn-link command failed" in failure.stderr:  # The header may have lost what is undefined.
            raise Declined("it does not link on one") from None
        raise
    return dataclasses.replace(compiled, method="draft")


def precompile(task: Task) -> None:
    task.processes.together([step.header for step in passes(task)])


def passes(task: Task) -> list[DraftPass]:
    start = opening.find(task)
    late = LateLibraries(task, start)
    return [DraftPass(task, job, start, late) for job in task.toolchain.passes]
