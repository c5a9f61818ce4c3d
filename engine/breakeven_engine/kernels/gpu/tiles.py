"""Building blocks that the kernels share."""

from functools import cache
from typing import Any

import torch
import triton
import triton.language as tl


def padded(size: int) -> int:
    """The block size that holds `size` values: a power of two, and enough for a matrix product."""
    return max(1 << (size - 1).bit_length(), 16)


@cache
def has_large_shared_memory(device: torch.device) -> bool:
    """Data-centre GPUs do, and other GPUs have about 100 KiB. The interpreter has no limit."""
    if device.type != "cuda":
        return True
    properties: Any = torch.cuda.get_device_properties(device)  # torch's stub lacks this field
    return bool(properties.shared_memory_per_block_optin > 160 << 10)


@triton.jit
def dot(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """Half-precision inputs use the tensor cores; float32 stays exact."""
    return tl.dot(a, b, input_precision="ieee")


@triton.jit
def silu(x: tl.tensor) -> tl.tensor:
    return x * tl.sigmoid(x)


@triton.jit
def state_rows(
    slot_table: tl.tensor,
    slot: tl.tensor,
    rows: tl.tensor,
    live: tl.tensor,
    PAGES: tl.constexpr,
    PAGE_ROWS: tl.constexpr,
    FLOATS: tl.constexpr,
) -> tl.tensor:
    """Where the given rows of a state slot begin in the pool, in floats."""
    page = tl.load(slot_table + slot * PAGES + rows // PAGE_ROWS, mask=live, other=0)
    return (page.to(tl.int64) * PAGE_ROWS + rows % PAGE_ROWS) * FLOATS
