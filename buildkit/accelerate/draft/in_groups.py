"""Drafts a HIP source on its precompiled opening, and its device code as groups of kernels."""

from buildkit.accelerate.draft import clang
from buildkit.accelerate.kernel_groups import method
from buildkit.shim.task import Compiled, Task


def takes(task: Task) -> bool:
    return method.can_split(task) and clang.takes(task)


def compile(task: Task) -> Compiled:
    return clang.compile_hip(task, method.device_code)
