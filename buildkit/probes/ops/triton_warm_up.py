"""Importing it has Triton do what it does once in a process: hash itself, compile its driver, and start LLVM."""

import torch
import triton
import triton.language as tl


@triton.jit  # type: ignore[untyped-decorator]
def _store(out):  # type: ignore[no-untyped-def]
    tl.store(out, 1.0)


_store[(1,)](torch.empty(1, device=triton.runtime.driver.active.get_active_torch_device()))
