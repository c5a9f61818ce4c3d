"""Flash attention over pages. Decodes split their keys across programs, and merge the parts."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from breakeven_engine.kernels.gpu.tiles import dot, padded
from breakeven_engine.kernels.inputs import TILE, Batch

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
        k = tl.load(place, channel < DIM, 0.0)
        v = tl.load(place + BLOCK_SIZE * TOKEN, channel < DIM, 0.0)
        scores = dot(q, tl.trans(k)) * scale
        if MASKED:
            visible = (key[None, :] <= positions[:, None]) & (key[None, :] < end)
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


@triton.jit
def _prefill(
    queries: tl.tensor,
    outs: tl.tensor,
    cache: tl.tensor,
    page_table: tl.tensor,
    prefills: tl.tensor,
    tiles: tl.tensor,
    scale: float,
    ROW_PAGES: tl.constexpr,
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
    pages = page_table + tl.load(row).to(tl.int64) * ROW_PAGES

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
def _split(
    length: tl.tensor, splits: tl.tensor, WINDOW: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The first key that a decode sees, and how many keys each of its programs takes."""
    first = tl.maximum(length - WINDOW, 0) if WINDOW else 0
    return first, tl.maximum(tl.cdiv(length - first, splits * 64) * 64, _LEAST_SPLIT_KEYS)


@triton.jit
def _decode(
    queries: tl.tensor,
    parts: tl.tensor,
    log_masses: tl.tensor,
    cache: tl.tensor,
    page_table: tl.tensor,
    decodes: tl.tensor,
    scale: float,
    ROW_PAGES: tl.constexpr,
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
    kv_head, token, split = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    length = tl.load(decodes + 4 * token + 1)
    first, span = _split(length, tl.num_programs(2), WINDOW)
    first += split * span
    if first >= length:
        return
    member = tl.arange(0, BLOCK_M)
    head = token * HEADS + kv_head * (HEADS // KV_HEADS) + member
    channel = tl.arange(0, BLOCK_D)[None, :]
    live = (member[:, None] < HEADS // KV_HEADS) & (channel < DIM)
    q = tl.load(queries + head[:, None] * DIM + channel, live, 0.0)
    pages = page_table + tl.load(decodes + 4 * token).to(tl.int64) * ROW_PAGES
    out = tl.zeros((BLOCK_M, BLOCK_D), tl.float32)
    peak, mass = tl.full((BLOCK_M,), _LOWEST, tl.float32), tl.zeros((BLOCK_M,), tl.float32)
    positions, end = tl.full((BLOCK_M,), -1, tl.int32) + length, tl.minimum(first + span, length)
    out, peak, mass = _absorb(
        out, peak, mass, q, positions, cache + kv_head * DIM, pages, first, end, scale,
        True, 0, DIM, KV_HEADS * DIM, PAGE, BLOCK_SIZE, BLOCK_N,
    )  # fmt: skip
    part = head * tl.num_programs(2) + split
    tl.store(parts + part[:, None] * DIM + channel, out / mass[:, None], live)
    tl.store(log_masses + part, peak + tl.log2(mass), member < HEADS // KV_HEADS)


@triton.jit(do_not_specialize=["splits"])
def _merge(
    parts: tl.tensor,
    log_masses: tl.tensor,
    outs: tl.tensor,
    decodes: tl.tensor,
    splits: int,
    WINDOW: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_S: tl.constexpr,
) -> None:
    token = tl.program_id(1)
    length = tl.load(decodes + 4 * token + 1)
    if length == 0:
        return
    first, span = _split(length, splits, WINDOW)
    head = token * tl.num_programs(0) + tl.program_id(0)
    split, channel = tl.arange(0, BLOCK_S), tl.arange(0, BLOCK_D)
    used = first + split * span < length
    part = head * splits + split
    log_mass = tl.load(log_masses + part, used, float("-inf"))
    weights = tl.exp2(log_mass - tl.max(log_mass))
    live = used[:, None] & (channel[None, :] < DIM)
    values = tl.load(parts + part[:, None] * DIM + channel[None, :], live, 0.0)
    out = tl.sum(values * weights[:, None], 0) / tl.sum(weights)
    tl.store(outs + head * DIM + channel, out, channel < DIM)


def attend(q: Tensor, batch: Batch, layer: int, scale: float, window: int) -> Tensor:
    _, heads, dim = q.shape
    memory, geometry = batch.memory, batch.memory.geometry
    out, scale = torch.empty_like(q), scale * math.log2(math.e)
    paging = memory.kv[layer * geometry.layer_elements :], memory.page_table
    # Wider rows get smaller tiles, to fit shared memory on every GPU.
    roomy = padded(dim) * q.itemsize <= 256
    constants = (
        *(memory.page_table.shape[1], heads, geometry.kv_heads, window, dim),
        *(geometry.page_elements, geometry.block_size, padded(dim), 64 if roomy else 32),
    )
    stages = 3 if roomy else 2
    if tiles := batch.tiles.shape[0]:
        tokens = TILE if roomy else TILE // 2
        _prefill[heads, tiles, TILE // tokens](
            *(q, out, *paging, batch.prefills, batch.tiles, scale, *constants, tokens),
            num_warps=8 if roomy else 4,
            num_stages=stages,
        )
    if rows := batch.decodes.shape[0]:
        splits = min(max(_DECODE_PROGRAMS // (rows * geometry.kv_heads), 4), _MOST_SPLITS)
        parts = q.new_empty((rows, heads, splits, dim), dtype=torch.float32)
        log_masses = q.new_empty((rows, heads, splits), dtype=torch.float32)
        _decode[geometry.kv_heads, rows, splits](
            *(q, parts, log_masses, *paging, batch.decodes, scale, *constants),
            padded(heads // geometry.kv_heads),
            num_stages=stages,
        )
        _merge[heads, rows](
            *(parts, log_masses, out, batch.decodes, splits, window, dim, padded(dim)),
            16 if splits <= 16 else _MOST_SPLITS,
            num_warps=2 if splits <= 16 else 4,
        )
    return out
