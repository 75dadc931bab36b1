"""The shortcuts that only a draft may take: precompiled headers, and leaving out kernel instances.

Such a header is not the compiler's whole state, so the object may be another program than the plain
compiler's. It is never stale: a header counts only while the content of all that went into it is the same.
"""

import contextlib

from buildkit.accelerate import flags
from buildkit.accelerate.draft import clang, gcc, in_groups, nvcc
from buildkit.shim import self_test
from buildkit.shim.task import MISREAD, Declined, Method, Task

# With each, what the user is told if it declines.
METHODS: list[tuple[Method, str]] = [
    (in_groups, "not split into kernels"),
    (clang, "drafted with no precompiled header"),
    (gcc, "drafted with no precompiled header"),
    (nvcc, "all instances are compiled"),
]


def precompile(task: Task) -> None:
    """Does what a draft of the source would have to wait for: the self-tests, its headers, and nvcc's host code."""
    with contextlib.suppress(Declined, *MISREAD):  # The draft will say why.
        flags.require_known(task)
        for compiler in (clang, gcc, nvcc):
            if compiler.takes(task):
                compiler.precompile(task)
        if fastest := next((method for method, _ in METHODS if method.takes(task)), None):
            self_test.require_same_code(task, fastest)
