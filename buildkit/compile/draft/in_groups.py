"""Drafts a HIP source on its precompiled opening, and its device code as groups of kernels."""

from buildkit.compile.draft import clang
from buildkit.compile.methods import kernel_groups
from buildkit.compile.methods.api import Made, Task


def takes(task: Task) -> bool:
    return kernel_groups.can_split(task) and clang.takes(task)


def compile(task: Task) -> Made:
    return clang.compile_hip(task, kernel_groups.device_code)
