"""Building blocks that the kernels share."""

from typing import Any

import triton
import triton.language as tl

# A kernel's tensor argument is a pointer, and what it loads is a block of values.
Pointer = Block = Any


def padded(size: int) -> int:
    """The block size that holds `size` values: a power of two, and enough for a matrix product."""
    return max(1 << (size - 1).bit_length(), 16)


@triton.jit
def dot(a: Block, b: Block) -> Block:
    """Half-precision inputs use the tensor cores; float32 stays exact."""
    return tl.dot(a, b, input_precision="ieee")


@triton.jit
def silu(x: Block) -> Block:
    return x * tl.sigmoid(x)


@triton.jit
def state_rows(
    slot_table: Pointer,
    slot: Block,
    rows: Block,
    live: Block,
    PAGES: tl.constexpr,
    PAGE_ROWS: tl.constexpr,
    FLOATS: tl.constexpr,
) -> Block:
    """Where the given rows of a state slot begin in the pool, in floats."""
    page = tl.load(slot_table + slot * PAGES + rows // PAGE_ROWS, mask=live, other=0)
    return (page.to(tl.int64) * PAGE_ROWS + rows % PAGE_ROWS) * FLOATS
