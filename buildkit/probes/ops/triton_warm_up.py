"""Has Triton do what it does once in a process: hash itself, compile its driver's module, and start LLVM."""

from typing import Any

import torch
import triton
import triton.language as tl


@triton.jit  # type: ignore[untyped-decorator]
def _store(out):  # type: ignore[no-untyped-def]
    tl.store(out, 1.0)


def run(device: Any) -> None:
    _store[(1,)](torch.empty(1, device=device))
