"""Linear layers. For one token, a plain pass over the weights beats cuBLAS by 5 to 30%."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from breakeven_engine.kernels.cpu.linear import Linear
from breakeven_engine.kernels.gpu.tiles import padded

_ROWS = 2


@triton.jit
def _times_vector(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    weight += row[:, None].to(tl.int64) * INPUTS
    total = tl.zeros((ROWS, BLOCK), tl.float32)
    for start in range(0, INPUTS, BLOCK):
        column = start + tl.arange(0, BLOCK)[None, :]
        live = (row[:, None] < OUTPUTS) & (column < INPUTS)
        w = tl.load(weight + column, live, 0.0, eviction_policy="evict_first")
        total += w.to(tl.float32) * tl.load(x + column, column < INPUTS, 0.0).to(tl.float32)
    y = tl.sum(total, 1)
    if bias is not None:
        y += tl.load(bias + row, row < OUTPUTS)
    tl.store(out + row, y, row < OUTPUTS)


def prepare_linear(weight: Tensor, bias: Tensor | None) -> Linear:
    outputs, inputs = weight.shape
    block = min(padded(inputs), 2048)
    rows = _ROWS * 2048 // block

    def linear(x: Tensor) -> Tensor:
        if x.shape[0] > 1:
            return torch.nn.functional.linear(x, weight, bias)
        out = x.new_empty(1, outputs)
        _times_vector[(triton.cdiv(outputs, rows),)](
            x, weight, bias, out, outputs, inputs, rows, block
        )
        return out

    return linear
