"""Flash attention over pages. Decodes split their keys across programs, and merge the parts."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from breakeven_engine.kernels.gpu.prefill import attend_prefills
from breakeven_engine.kernels.gpu.softmax import LOWEST, absorb
from breakeven_engine.kernels.gpu.tiles import padded
from breakeven_engine.kernels.inputs import MOST_SHARED_PARTS, SHARED_QUERIES, Batch

# Enough programs to fill a large GPU a few times over.
_DECODE_PROGRAMS = 1024
_MOST_SPLITS = 64
_LEAST_SPLIT_KEYS = tl.constexpr(128)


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
    peak, mass = tl.full((BLOCK_M,), LOWEST, tl.float32), tl.zeros((BLOCK_M,), tl.float32)
    out, peak, mass = absorb(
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
    out, peak, mass = tl.zeros((BLOCK_D,), tl.float32), tl.full((), LOWEST, tl.float32), 0.0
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
    if batch.tiles.shape[0]:
        attend_prefills(q, out, batch, layer, scale, window, (*paging, *constants), stages)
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
