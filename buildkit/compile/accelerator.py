"""Tries the methods from the fastest down, each only once it has passed its self-test."""

from dataclasses import replace

from buildkit.compile import self_test
from buildkit.compile.methods import clang, flags, gcc, kernel_groups, nvcc, plain
from buildkit.compile.methods.api import MISREAD, Declined, Made, Method, Task

# With each, what the user is told if it declines.
METHODS: list[tuple[Method, str]] = [
    (kernel_groups, "not split into kernels"),
    (clang, "compiled plainly"),
    (gcc, "compiled plainly"),
    (nvcc, "compiled plainly"),
]


def compile(task: Task) -> Made:
    notes: dict[str, str] = {}
    for method, otherwise in METHODS:
        try:
            if method.takes(task):
                flags.require_known(task)
                made = method.compile(_proven(task, method))
                task.cache.tidy()
                break
        except (Declined, OSError, *MISREAD) as reason:
            notes[str(reason)] = f"{otherwise}: {reason}"
            task.processes.resume()
    else:
        made = plain.compile(task)
    made.notes.extend(notes.values())
    return made


def precompile(task: Task) -> None:
    """Does what the source's next compile would have to wait for: the self-tests, and its headers."""
    flags.require_known(task)
    for method in (clang, gcc):
        if method.takes(task):
            method.precompile(_proven(task, method))
    if kernel_groups.takes(task):
        self_test.require_same_code(task, kernel_groups)


def _proven(task: Task, method: Method) -> Task:
    """In `kernels`, clang instantiates templates ahead. A toolchain that fails with that may pass without."""
    try:
        self_test.require_same_code(task, method)
    except Declined:
        if method is not clang or task.settings.accelerate == "exact":
            raise
        return _proven(replace(task, settings=replace(task.settings, accelerate="exact")), method)
    return task
