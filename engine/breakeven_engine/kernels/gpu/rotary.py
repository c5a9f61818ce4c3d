"""Head norms, the rotary embedding and the write to the cache, in one pass."""

import triton
import triton.language as tl
from torch import Tensor

from breakeven_engine.kernels.gpu.tiles import padded
from breakeven_engine.kernels.inputs import FP8_MAX, Batch, HeadNorms

_FP8_MAX = tl.constexpr(FP8_MAX)


@triton.jit
def _rotated(
    heads: tl.tensor,
    gain: tl.tensor,
    rotation: tl.tensor,
    channel: tl.tensor,
    live: tl.tensor,
    eps: float,
    DIM: tl.constexpr,
    HALF: tl.constexpr,
) -> tl.tensor:
    x = tl.load(heads + channel, live, 0.0).to(tl.float32)
    if gain is not None:
        shrink = tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / DIM + eps)
        x *= shrink * tl.load(gain + channel, channel < DIM, 0.0)
    if rotation is not None:
        turns = channel < 2 * HALF
        other = (channel + HALF) % (2 * HALF)
        partner = tl.load(heads + other, live & turns, 0.0).to(tl.float32)
        if gain is not None:
            partner *= shrink * tl.load(gain + other, turns, 0.0)
        angle = rotation + tl.program_id(0).to(tl.int64) * 2 * HALF + channel % HALF
        cos, sin = tl.load(angle, turns, 1.0), tl.load(angle + HALF, turns, 0.0)
        x = x * cos + partner * tl.where(channel < HALF, -sin, sin)
    return x


@triton.jit
def _storable(x: tl.tensor, cache: tl.tensor) -> tl.tensor:
    if cache.dtype.element_ty.is_fp8():
        x = tl.clamp(x.to(tl.float32), -_FP8_MAX, _FP8_MAX)
    return x


@triton.jit
def _rotate_and_store(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    out: tl.tensor,
    q_gain: tl.tensor,
    k_gain: tl.tensor,
    rotation: tl.tensor,
    kv_slots: tl.tensor,
    cache: tl.tensor,
    eps: float,
    Q_STRIDE: tl.constexpr,
    Q_HEAD_STRIDE: tl.constexpr,
    KV_STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    HALF: tl.constexpr,
    PAGE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    BLOCK_H: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    channel = tl.arange(0, BLOCK_D)[None, :]
    head = tl.program_id(1) * BLOCK_H + tl.arange(0, BLOCK_H)[:, None]
    live = (head < HEADS) & (channel < DIM)
    queries = q + token * Q_STRIDE + head * Q_HEAD_STRIDE
    x = _rotated(queries, q_gain, rotation, channel, live, eps, DIM, HALF)
    tl.store(out + (token * HEADS + head) * DIM + channel, x, live)

    slot = tl.load(kv_slots + token).to(tl.int64)
    if (slot >= 0) & (tl.program_id(1) * BLOCK_H < KV_HEADS):
        live = (head < KV_HEADS) & (channel < DIM)
        source = token * KV_STRIDE + head * DIM
        place = cache + slot // BLOCK_SIZE * PAGE + (slot % BLOCK_SIZE * KV_HEADS + head) * DIM
        x = _rotated(k + source, k_gain, rotation, channel, live, eps, DIM, HALF)
        tl.store(place + channel, _storable(x.to(out.dtype.element_ty), cache), live)
        values = tl.load(v + source + channel, live)
        tl.store(place + BLOCK_SIZE * KV_HEADS * DIM + channel, _storable(values, cache), live)


def rotate_and_store(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    norms: HeadNorms | None,
    rotation: Tensor | None,
    batch: Batch,
    layer: int,
) -> Tensor:
    tokens, heads, dim = q.shape
    geometry, out, heads_at_once = batch.memory.geometry, q.new_empty(q.shape), 8
    q_gain, k_gain, eps = norms or (None, None, 0.0)
    cache = batch.memory.kv[layer * geometry.layer_elements :]
    _rotate_and_store[tokens, triton.cdiv(heads, heads_at_once)](
        *(q, k, v, out, q_gain, k_gain, rotation, batch.kv_slots, cache, eps),
        *(q.stride(0), q.stride(1), k.stride(0), heads, geometry.kv_heads, dim),
        0 if rotation is None else rotation.shape[-1],
        *(geometry.page_elements, geometry.block_size, heads_at_once, padded(dim)),
    )
    return out
