"""Fused operations on each token by itself."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from breakeven_engine.kernels.gpu.tiles import padded, silu

_SPAN = 2048


def _warps(block: int) -> int:
    return min(max(block // 256, 1), 8)


@triton.jit
def _add_norm(
    update: tl.tensor,
    residual: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    eps: float,
    scale: float,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    channel = tl.arange(0, BLOCK)
    live = channel < WIDTH
    place = tl.program_id(0).to(tl.int64) * WIDTH + channel
    gain = tl.load(weight + channel, live)
    x = tl.load(residual + place, live, 0.0)
    if update is not None:
        x = (x.to(tl.float32) + tl.load(update + place, live, 0.0) * scale).to(x.dtype)
        tl.store(residual + place, x, live)
    x = x.to(tl.float32)
    tl.store(out + place, x * tl.rsqrt(tl.sum(x * x) / WIDTH + eps) * gain, live)


def add_norm(
    update: Tensor | None, residual: Tensor, weight: Tensor, eps: float, scale: float
) -> Tensor:
    tokens, width = residual.shape
    out, block = torch.empty_like(residual), padded(width)
    _add_norm[(tokens,)](
        update, residual, weight, out, eps, float(scale), width, block, num_warps=_warps(block)
    )
    return out


@triton.jit
def _gated_norm(
    xs: tl.tensor,
    gates: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    eps: float,
    GATE_STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    GROUP: tl.constexpr,
    BLOCK: tl.constexpr,
    GROUPS: tl.constexpr,
    GATE_FIRST: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    group = tl.program_id(1) * GROUPS + tl.arange(0, GROUPS)[:, None]
    channel = group * GROUP + tl.arange(0, BLOCK)[None, :]
    live = (tl.arange(0, BLOCK)[None, :] < GROUP) & (group < WIDTH // GROUP)
    gain = tl.load(weight + channel, live)
    x = tl.load(xs + token * WIDTH + channel, live, 0.0).to(tl.float32)
    gate = silu(tl.load(gates + token * GATE_STRIDE + channel, live, 0.0).to(tl.float32))
    if GATE_FIRST:
        x *= gate
    x *= tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / GROUP + eps) * gain
    if not GATE_FIRST:
        x *= gate
    tl.store(out + token * WIDTH + channel, x, live)


def gated_norm(
    x: Tensor, gate: Tensor, weight: Tensor, group: int, eps: float, gate_first: bool
) -> Tensor:
    tokens, width = x.shape
    out, block = torch.empty_like(x), padded(group)
    groups = max(1024 // block, 1)
    _gated_norm[tokens, triton.cdiv(width // group, groups)](
        *(x, gate, weight, out, eps, gate.stride(0), width, group, block, groups, gate_first),
        num_warps=_warps(block * groups),
    )
    return out


@triton.jit
def _activate(
    xs: tl.tensor, out: tl.tensor, WIDTH: tl.constexpr, GATED: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    token = tl.program_id(0).to(tl.int64)
    channel = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    live = channel < WIDTH
    if GATED:
        gate = tl.load(xs + token * 2 * WIDTH + channel, live).to(tl.float32)
        y = silu(gate) * tl.load(xs + token * 2 * WIDTH + WIDTH + channel, live)
    else:
        y = tl.maximum(tl.load(xs + token * WIDTH + channel, live).to(tl.float32), 0.0)
        y *= y
    tl.store(out + token * WIDTH + channel, y, live)


def activate(x: Tensor, gated: bool) -> Tensor:
    tokens, width = x.shape[0], x.shape[1] // (1 + gated)
    out = x.new_empty(tokens, width) if gated else x
    _activate[tokens, triton.cdiv(width, _SPAN)](x, out, width, gated, _SPAN, num_warps=8)
    return out
