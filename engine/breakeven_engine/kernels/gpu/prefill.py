"""Causal attention for prompts, in tiles of queries.

Two kinds of step take their keys in parts, which are joined afterwards. A short step on a long
context splits them across programs, or most of the GPU would idle. A long step leaves whole runs of
earlier keys to cuDNN.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from breakeven_engine.kernels.gpu import far_keys
from breakeven_engine.kernels.gpu.softmax import LOWEST, absorb, joined
from breakeven_engine.kernels.gpu.tiles import padded
from breakeven_engine.kernels.inputs import TILE, Batch

_QUERIES = 64
_SHORT_STEP_TOKENS = 256
_SPLITS = 8
_LEAST_SPLIT_KEYS = tl.constexpr(256)


@triton.jit
def _splits_used(start: tl.tensor, splits: tl.tensor) -> tl.tensor:
    return tl.maximum(tl.minimum(start // _LEAST_SPLIT_KEYS, splits), 1)


@triton.jit(do_not_specialize=["tokens", "splits", "far_run", "far_tokens", "row_pages"])
def _prefill(
    queries: tl.tensor,
    outs: tl.tensor,
    log_masses: tl.tensor,
    prefills: tl.tensor,
    tiles: tl.tensor,
    tokens: int,
    splits: int,
    far_run: int,
    far_tokens: int,
    cache: tl.tensor,
    page_table: tl.tensor,
    scale: float,
    row_pages: int,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    WINDOW: tl.constexpr,
    DIM: tl.constexpr,
    PAGE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_M: tl.constexpr,
) -> None:
    """With `log_masses`, `outs` are parts. Part 0 has the last keys, and the only masked ones."""
    head, tile = tl.program_id(0), tiles + 2 * tl.program_id(1)
    index = tl.load(tile)
    if index < 0:
        return
    row, part = prefills + 6 * index, tl.program_id(2) % splits
    offset = tl.load(tile + 1) + tl.program_id(2) // splits * BLOCK_M
    count, start = tl.load(row + 2), tl.load(row + 3)
    used = _splits_used(start, splits)
    if offset >= count or part >= used:
        return
    token = offset + tl.arange(0, BLOCK_M)
    channel = tl.arange(0, BLOCK_D)[None, :]
    place = (tl.load(row + 1) + token).to(tl.int64) * HEADS + head
    live = (token[:, None] < count) & (channel < DIM)
    q = tl.load(queries + place[:, None] * DIM + channel, live, 0.0)
    keys = cache + head // (HEADS // KV_HEADS) * DIM
    pages = page_table + tl.load(row).to(tl.int64) * row_pages

    out = tl.zeros((BLOCK_M, BLOCK_D), tl.float32)
    peak, mass = tl.full((BLOCK_M,), LOWEST, tl.float32), tl.zeros((BLOCK_M,), tl.float32)
    end = start + tl.minimum(offset + BLOCK_M, count)
    if WINDOW:
        masked_from = tl.maximum(start + offset - WINDOW + 1, 0)
    else:
        first, masked_from = 0, (start + offset) // BLOCK_N * BLOCK_N
        if log_masses is not None:
            span = start // used // BLOCK_N * BLOCK_N
            first = (used - 1 - part) * span
            first = tl.where(count >= far_tokens, start // far_run * far_run, first)
            first = tl.multiple_of(first, BLOCK_N)
            masked_from = tl.where(part > 0, first + span, masked_from)
            end = tl.where(part > 0, masked_from, end)
        out, peak, mass = absorb(
            out, peak, mass, q, start + token, keys, pages, first, masked_from, scale,
            False, WINDOW, DIM, KV_HEADS * DIM, PAGE, BLOCK_SIZE, BLOCK_N,
        )  # fmt: skip
    out, peak, mass = absorb(
        out, peak, mass, q, start + token, keys, pages, masked_from, end, scale,
        True, WINDOW, DIM, KV_HEADS * DIM, PAGE, BLOCK_SIZE, BLOCK_N,
    )  # fmt: skip
    mass = tl.maximum(mass, 1.0)
    if log_masses is not None:
        place += part * tokens * HEADS
        tl.store(log_masses + place, peak + tl.log2(mass), token < count)
    tl.store(outs + place[:, None] * DIM + channel, out / mass[:, None], live)


@triton.jit(do_not_specialize=["tokens", "splits"])
def _join(
    parts: tl.tensor,
    log_masses: tl.tensor,
    outs: tl.tensor,
    prefills: tl.tensor,
    tiles: tl.tensor,
    tokens: int,
    splits: int,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_M: tl.constexpr,
) -> None:
    tile = tiles + 2 * tl.program_id(1)
    index = tl.load(tile)
    if index < 0:
        return
    row = prefills + 6 * index
    token = tl.load(tile + 1) + tl.program_id(2) * BLOCK_M + tl.arange(0, BLOCK_M)
    real, channel = token < tl.load(row + 2), tl.arange(0, BLOCK_D)[None, :]
    live = real[:, None] & (channel < DIM)
    place = (tl.load(row + 1) + token).to(tl.int64) * HEADS + tl.program_id(0)
    out, log_mass = (
        tl.zeros((BLOCK_M, BLOCK_D), tl.float32),
        tl.full((BLOCK_M,), LOWEST, tl.float32),
    )
    for part in range(_splits_used(tl.load(row + 3), splits)):
        source = place + part * tokens * HEADS
        more = tl.load(parts + source[:, None] * DIM + channel, live, 0.0)
        out, log_mass = joined(out, log_mass, more, tl.load(log_masses + source, real, 0.0))
    tl.store(outs + place[:, None] * DIM + channel, out, live)


def attend_prefills(
    q: Tensor,
    out: Tensor,
    batch: Batch,
    layer: int,
    scale: float,
    window: int,
    paging: tuple[object, ...],
    stages: int,
) -> None:
    """`scale` is for scores in base 2."""
    (tokens, heads, dim), tables = q.shape, (batch.prefills, batch.tiles)
    far = [] if window else far_keys.chunks_with_far_keys(q, batch, scale)
    splits = _SPLITS if tokens <= _SHORT_STEP_TOKENS and not (window or far) else 1
    parts, log_masses = out, None
    if far or splits > 1:
        parts = q.new_empty((splits, *q.shape), dtype=torch.float32)
        log_masses = parts.new_empty(parts.shape[:-1])
    far_tokens = far_keys.LEAST_TOKENS if far else tokens + 1
    _prefill[heads, len(batch.tiles), TILE // _QUERIES * splits](
        *(q, parts, log_masses, *tables, tokens, splits, far_keys.RUN, far_tokens),
        *(*paging, _QUERIES),
        num_stages=stages,
    )
    if log_masses is not None:
        for chunk in far:
            far_keys.absorb_far_keys(q, parts, log_masses, batch.memory, chunk, layer, scale)
        _join[heads, len(batch.tiles), TILE // 32](
            parts, log_masses, out, *tables, tokens, splits, heads, dim, padded(dim), 32
        )
