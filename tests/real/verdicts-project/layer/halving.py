"""A Triton kernel beside the ops."""

import triton
import triton.language as tl


@triton.jit
def halve(values):
    places = values + tl.arange(0, 32)
    tl.store(places, tl.load(places) * 0.5)
