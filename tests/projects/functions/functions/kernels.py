import triton
import triton.language as tl

from functions import settings

BLOCK_M = 32


@triton.jit
def doubled(x):
    return x * 2


@triton.jit
def shift_kernel(out, x, count, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, doubled(tl.load(x + at, at < count)) + settings.OFFSET, at < count)


def shift(x):
    out = x.new_empty(x.shape)
    shift_kernel[(triton.cdiv(x.numel(), BLOCK_M),)](out, x, x.numel(), BLOCK=BLOCK_M)
    return out
