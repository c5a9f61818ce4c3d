"""Flash attention over pages. Decodes split their keys across programs, and merge the parts."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from breakeven_engine.kernels.gpu.tiles import dot, padded
from breakeven_engine.kernels.inputs import MOST_SHARED_PARTS, SHARED_QUERIES, TILE, Batch

# Enough programs to fill a large GPU a few times over.
_DECODE_PROGRAMS = 1024
_MOST_SPLITS = 64
_LEAST_SPLIT_KEYS = tl.constexpr(128)
# Scores start here and not at −∞, so that a row with no visible key yet gives no NaN.
_LOWEST = tl.constexpr(-1e30)


@triton.jit
def _absorb(
    out: tl.tensor,
    peak: tl.tensor,
    mass: tl.tensor,
    q: tl.tensor,
    positions: tl.tensor,
    keys: tl.tensor,
    pages: tl.tensor,
    first: tl.tensor,
    end: tl.tensor,
    scale: float,
    MASKED: tl.constexpr,
    WINDOW: tl.constexpr,
    DIM: tl.constexpr,
    TOKEN: tl.constexpr,
    PAGE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Takes keys `first` to `end` into a running softmax. Unmasked, every query sees them all."""
    channel = tl.arange(0, q.shape[1])[None, :]
    for start in range(first, end, BLOCK_N):
        key = start + tl.arange(0, BLOCK_N)
        # What lies past the end may be NaN, which no mask on the scores would hide.
        read = tl.minimum(key, end - 1) if MASKED else key
        page = tl.load(pages + read // BLOCK_SIZE).to(tl.int64)
        place = keys + (page * PAGE + read % BLOCK_SIZE * TOKEN)[:, None] + channel
        k = tl.load(place, channel < DIM, 0.0).to(q.dtype)
        v = tl.load(place + BLOCK_SIZE * TOKEN, channel < DIM, 0.0).to(q.dtype)
        scores = dot(q, tl.trans(k)) * scale
        if MASKED:
            visible = key[None, :] < end
            if positions is not None:
                visible &= key[None, :] <= positions[:, None]
            if WINDOW:
                visible &= key[None, :] > positions[:, None] - WINDOW
            scores = tl.where(visible, scores, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights = tl.exp2(scores - new_peak[:, None])
        fade = tl.exp2(peak - new_peak)
        mass = mass * fade + tl.sum(weights, 1)
        out = tl.dot(weights.to(v.dtype), v, out * fade[:, None], input_precision="ieee")
        peak = new_peak
    return out, peak, mass


@triton.jit(do_not_specialize=["row_pages"])
def _prefill(
    queries: tl.tensor,
    outs: tl.tensor,
    cache: tl.tensor,
    page_table: tl.tensor,
    prefills: tl.tensor,
    tiles: tl.tensor,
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
    head, tile = tl.program_id(0), tiles + 2 * tl.program_id(1)
    index = tl.load(tile)
    if index < 0:
        return
    row = prefills + 6 * index
    offset = tl.load(tile + 1) + tl.program_id(2) * BLOCK_M
    count, start = tl.load(row + 2), tl.load(row + 3)
    if offset >= count:
        return
    token = offset + tl.arange(0, BLOCK_M)
    channel = tl.arange(0, BLOCK_D)[None, :]
    place = ((tl.load(row + 1) + token).to(tl.int64)[:, None] * HEADS + head) * DIM + channel
    live = (token[:, None] < count) & (channel < DIM)
    q = tl.load(queries + place, live, 0.0)
    keys = cache + head // (HEADS // KV_HEADS) * DIM
    pages = page_table + tl.load(row).to(tl.int64) * row_pages

    out = tl.zeros((BLOCK_M, BLOCK_D), tl.float32)
    peak, mass = tl.full((BLOCK_M,), _LOWEST, tl.float32), tl.zeros((BLOCK_M,), tl.float32)
    if WINDOW:
        masked_from = tl.maximum(start + offset - WINDOW + 1, 0)
    else:
        masked_from = (start + offset) // BLOCK_N * BLOCK_N
        out, peak, mass = _absorb(
            out, peak, mass, q, start + token, keys, pages, 0, masked_from, scale,
            False, WINDOW, DIM, KV_HEADS * DIM, PAGE, BLOCK_SIZE, BLOCK_N,
        )  # fmt: skip
    end = start + tl.minimum(offset + BLOCK_M, count)
    out, peak, mass = _absorb(
        out, peak, mass, q, start + token, keys, pages, masked_from, end, scale,
        True, WINDOW, DIM, KV_HEADS * DIM, PAGE, BLOCK_SIZE, BLOCK_N,
    )  # fmt: skip
    tl.store(outs + place, out / tl.maximum(mass, 1.0)[:, None], live)


@triton.jit
def _own_keys(
    row: tl.tensor, splits: tl.tensor, WINDOW: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Where the keys that a decode reads alone begin and end, and how many go in each split."""
    end = tl.load(row + 1)
    first = tl.maximum(end - WINDOW, 0) if WINDOW else tl.load(row + 4)
    return first, end, tl.maximum(tl.cdiv(end - first, splits * 64) * 64, _LEAST_SPLIT_KEYS)


@triton.jit(do_not_specialize=["room", "row_pages"])
def _decode(
    queries: tl.tensor,
    parts: tl.tensor,
    log_masses: tl.tensor,
    cache: tl.tensor,
    page_table: tl.tensor,
    table: tl.tensor,
    readers: tl.tensor,
    room: int,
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
    """One part of the result: a split of one decode's own keys or, with `readers`, a reading."""
    GROUP: tl.constexpr = HEADS // KV_HEADS
    kv_head, row, query = tl.program_id(0), table + 6 * tl.program_id(1), tl.arange(0, BLOCK_M)
    if readers is None:
        first, end, span = _own_keys(row, tl.num_programs(2), WINDOW)
        first += tl.program_id(2) * span
        end = tl.minimum(first + span, end)
        token, real, part = tl.program_id(1), query < GROUP, tl.load(row + 5) + tl.program_id(2)
    else:
        first, end, part = tl.load(row + 1), tl.load(row + 2), tl.load(row + 5)
        real = query < tl.load(row + 4) * GROUP
        token = tl.load(readers + tl.load(row + 3) + query // GROUP, real, 0)
    if first >= end:
        return
    head = token * HEADS + kv_head * GROUP + query % GROUP
    channel = tl.arange(0, BLOCK_D)[None, :]
    live = real[:, None] & (channel < DIM)
    q = tl.load(queries + head[:, None] * DIM + channel, live, 0.0)
    keys, pages = cache + kv_head * DIM, page_table + tl.load(row).to(tl.int64) * row_pages
    out = tl.zeros((BLOCK_M, BLOCK_D), tl.float32)
    peak, mass = tl.full((BLOCK_M,), _LOWEST, tl.float32), tl.zeros((BLOCK_M,), tl.float32)
    out, peak, mass = _absorb(
        out, peak, mass, q, None, keys, pages, first, end, scale,
        True, 0, DIM, KV_HEADS * DIM, PAGE, BLOCK_SIZE, BLOCK_N,
    )  # fmt: skip
    place = head.to(tl.int64) * room + part
    tl.store(parts + place[:, None] * DIM + channel, out / mass[:, None], live)
    tl.store(log_masses + place, peak + tl.log2(mass), real)


@triton.jit(do_not_specialize=["splits", "room"])
def _merge(
    parts: tl.tensor,
    log_masses: tl.tensor,
    outs: tl.tensor,
    decodes: tl.tensor,
    splits: int,
    room: int,
    WINDOW: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_S: tl.constexpr,
) -> None:
    row = decodes + 6 * tl.program_id(1)
    first, end, span = _own_keys(row, splits, WINDOW)
    if end == 0:
        return
    count = tl.load(row + 5) + tl.cdiv(end - first, span)
    head = tl.program_id(1).to(tl.int64) * tl.num_programs(0) + tl.program_id(0)
    channel = tl.arange(0, BLOCK_D)
    out, peak, mass = tl.zeros((BLOCK_D,), tl.float32), tl.full((), _LOWEST, tl.float32), 0.0
    for start in range(0, count, BLOCK_S):
        part = start + tl.arange(0, BLOCK_S)
        place = head * room + part
        log_mass = tl.load(log_masses + place, part < count, float("-inf"))
        live = (part[:, None] < count) & (channel[None, :] < DIM)
        values = tl.load(parts + place[:, None] * DIM + channel[None, :], live, 0.0)
        new_peak = tl.maximum(peak, tl.max(log_mass))
        weights, fade = tl.exp2(log_mass - new_peak), tl.exp2(peak - new_peak)
        out = out * fade + tl.sum(values * weights[:, None], 0)
        peak, mass = new_peak, mass * fade + tl.sum(weights)
    tl.store(outs + head * DIM + channel, out / mass, channel < DIM)


def attend(q: Tensor, batch: Batch, layer: int, scale: float, window: int) -> Tensor:
    _, heads, dim = q.shape
    memory, geometry = batch.memory, batch.memory.geometry
    out, scale = torch.empty_like(q), scale * math.log2(math.e)
    paging = memory.kv[layer * geometry.layer_elements :], memory.page_table
    # Wider rows get smaller tiles, to fit shared memory on every GPU.
    roomy = padded(dim) * q.itemsize <= 256
    constants = (
        *(scale, memory.page_table.shape[1], heads, geometry.kv_heads, window, dim),
        *(geometry.page_elements, geometry.block_size, padded(dim), 64 if roomy else 32),
    )
    stages = 3 if roomy else 2
    if tiles := batch.tiles.shape[0]:
        tokens = 64
        _prefill[heads, tiles, TILE // tokens](
            *(q, out, *paging, batch.prefills, batch.tiles, *constants, tokens),
            num_stages=stages,
        )
    if rows := batch.decodes.shape[0]:
        readings, group = batch.readings.shape[0], heads // geometry.kv_heads
        splits = min(max(_DECODE_PROGRAMS // (rows * geometry.kv_heads), 4), _MOST_SPLITS)
        room = splits + MOST_SHARED_PARTS * bool(readings)
        parts = q.new_empty((rows, heads, room, dim), dtype=torch.float32)
        log_masses = q.new_empty((rows, heads, room), dtype=torch.float32)
        tensors = q, parts, log_masses, *paging
        if readings:
            _decode[geometry.kv_heads, readings](
                *(*tensors, batch.readings, batch.readers, room, *constants),
                padded(max(SHARED_QUERIES, group)),
                num_stages=stages,
            )
        _decode[geometry.kv_heads, rows, splits](
            *tensors, batch.decodes, None, room, *constants, padded(group), num_stages=stages
        )
        few = splits <= 16  # then there are many rows, and small programs serve them best
        _merge[heads, rows](
            *(parts, log_masses, out, batch.decodes, splits, room, window, dim, padded(dim)),
            8 if few else _MOST_SPLITS,
            num_warps=1 if few else 4,
        )
    return out
