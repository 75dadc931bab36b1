import triton.language as tl

OFFSET = tl.constexpr(1.0)
UNUSED = 1
