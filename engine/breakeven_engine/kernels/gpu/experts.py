"""A mixture of experts as two grouped matrix products, with no wait for the host."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from breakeven_engine.kernels.gpu.pointwise import activate
from breakeven_engine.kernels.gpu.tiles import padded


@triton.jit
def _grouped_product(
    xs: tl.tensor,
    weights: tl.tensor,
    outs: tl.tensor,
    shares: tl.tensor,
    order: tl.tensor,
    bounds: tl.tensor,
    REPEATS: tl.constexpr,
    EXPERTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    BLOCK_E: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """Expert `e` serves the choices `order[bounds[e]:bounds[e + 1]]`, in tiles of `BLOCK_M`."""
    every = tl.arange(0, BLOCK_E)
    starts = tl.load(bounds + every, every < EXPERTS, 0)
    tiles = tl.cdiv(tl.load(bounds + every + 1, every < EXPERTS, 0) - starts, BLOCK_M)
    passed = tl.cumsum(tiles, 0) <= tl.program_id(1)
    expert = tl.sum(passed.to(tl.int32))
    if expert >= EXPERTS:
        return
    tile = tl.program_id(1) - tl.sum(tl.where(passed, tiles, 0))
    rank = tl.load(bounds + expert) + tile * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    real = rank < tl.load(bounds + expert + 1)
    choice = tl.load(order + rank, real, 0)
    output = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    xs += choice // REPEATS * INPUTS
    weights += (expert.to(tl.int64) * OUTPUTS + output) * INPUTS
    total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for start in range(0, INPUTS, BLOCK_K):
        inner = start + tl.arange(0, BLOCK_K)
        x = tl.load(xs + inner[None, :], real & (inner[None, :] < INPUTS), 0.0)
        w = tl.load(weights + inner[:, None], (output < OUTPUTS) & (inner[:, None] < INPUTS), 0.0)
        total = tl.dot(x, w, total, input_precision="ieee")
    if shares is not None:
        total *= tl.load(shares + choice, real, 0.0)
    tl.store(outs + choice * OUTPUTS + output, total, real & (output < OUTPUTS))


def mix_experts(
    x: Tensor, up: Tensor, down: Tensor, chosen: Tensor, shares: Tensor, gated: bool
) -> Tensor:
    experts, choices = up.shape[0], chosen.numel()
    ranked, order = chosen.view(-1).sort()
    bounds = torch.searchsorted(ranked, torch.arange(experts + 1, device=x.device), out_int32=True)
    block_m, block_n = (16, 64) if choices <= 16 * experts else (64, 128)
    tiles = choices // block_m + min(experts, choices)

    def product(rows: Tensor, weights: Tensor, scales: Tensor | None) -> Tensor:
        _, outputs, inputs = weights.shape
        out = x.new_empty(choices, outputs)
        _grouped_product[triton.cdiv(outputs, block_n), tiles](
            *(rows, weights, out, scales, order, bounds, choices // rows.shape[0]),
            *(experts, outputs, inputs, padded(experts), block_m, block_n),
            16384 // (block_n * x.itemsize),
        )
        return out

    out = product(activate(product(x, up, None), gated), down, shares)
    return out.view(*chosen.shape, -1).sum(1)
