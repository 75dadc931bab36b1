"""Tries the methods from the fastest down, each only once it has passed its self-test."""

from buildkit.accelerate import clang, flags, nvcc
from buildkit.accelerate.kernel_groups import method as kernel_groups
from buildkit.shim import plain, self_test
from buildkit.shim.task import MISREAD, Compiled, Declined, Method, Task

# With each, what the user is told if it declines. In all of them, the compiler reads the whole source.
# A build offers them only the sources that `Task.may_be_accelerated` names.
METHODS: list[tuple[Method, str]] = [
    (kernel_groups, "not split into kernels"),
    (clang, "compiled plainly"),
    (nvcc, "compiled plainly"),
]


def compile(task: Task) -> Compiled:
    methods = METHODS
    if task.is_draft:
        from buildkit.accelerate.draft import methods as draft  # A build loads none of the shortcuts.

        methods = [*draft.METHODS, *METHODS]
    notes: dict[str, str] = {}
    for method, otherwise in methods:
        try:
            if method.takes(task):
                flags.require_known(task)
                self_test.require_same_code(task, method)
                compiled = method.compile(task)
                task.cache.tidy()
                break
        except (Declined, OSError, *MISREAD) as reason:
            notes[str(reason)] = f"{otherwise}: {reason}"
            task.processes.resume()
    else:
        compiled = plain.compile(task)
    compiled.notes.extend(notes.values())
    return compiled
