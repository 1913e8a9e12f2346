"""A kernel, in a file of its own because Triton reads its source."""

import triton
import triton.language as tl


@triton.jit
def double(values, block: tl.constexpr):
    at = values + tl.arange(0, block)
    tl.store(at, tl.load(at) * 2)
