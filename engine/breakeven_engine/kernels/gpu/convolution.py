"""The causal convolution of width 4. A program owns one state row's worth of channels."""

import triton
import triton.language as tl
from torch import Tensor

from breakeven_engine.kernels.gpu.tiles import padded, silu, state_rows
from breakeven_engine.kernels.inputs import TILE, Batch
from breakeven_engine.sequence import MAX_SAVES


@triton.jit
def _history(
    states: tl.tensor,
    slot_table: tl.tensor,
    slot: tl.tensor,
    first_row: tl.tensor,
    age: tl.tensor,
    live: tl.tensor,
    PAGES: tl.constexpr,
    PAGE_ROWS: tl.constexpr,
    FLOATS: tl.constexpr,
) -> tl.tensor:
    """This program's row of the saved inputs, where age 0 is the oldest of the three."""
    rows = first_row + age * tl.num_programs(0) + tl.program_id(0)
    return states + state_rows(slot_table, slot, rows, live, PAGES, PAGE_ROWS, FLOATS)


@triton.jit
def _inputs(
    xs: tl.tensor,
    token: tl.tensor,
    live: tl.tensor,
    states: tl.tensor,
    slot_table: tl.tensor,
    source: tl.tensor,
    first_row: tl.tensor,
    STRIDE: tl.constexpr,
    PAGES: tl.constexpr,
    PAGE_ROWS: tl.constexpr,
    FLOATS: tl.constexpr,
) -> tl.tensor:
    """The inputs at a chunk's `token`s, of which the negative ones come from the saved state."""
    saved = (token < 0) & (source >= 0)
    old = _history(
        states, slot_table, source, first_row, token + 3, saved, PAGES, PAGE_ROWS, FLOATS
    )
    before = tl.load(old + tl.arange(0, live.shape[1])[None, :], live & saved, 0.0)
    return before + tl.load(xs + token.to(tl.int64) * STRIDE, live & (token >= 0), 0.0)


@triton.jit(do_not_specialize=["first_row"])
def _decode(
    xs: tl.tensor,
    outs: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    states: tl.tensor,
    slot_table: tl.tensor,
    first_row: int,
    decodes: tl.tensor,
    STRIDE: tl.constexpr,
    CHANNELS: tl.constexpr,
    PAGES: tl.constexpr,
    PAGE_ROWS: tl.constexpr,
    FLOATS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token = tl.program_id(1)
    row = decodes + 6 * token
    length, source, target = tl.load(row + 1), tl.load(row + 2), tl.load(row + 3)
    if length == 0:
        return
    lane, tap = tl.arange(0, BLOCK)[None, :], tl.arange(0, 4)[:, None]
    channel = tl.program_id(0) * FLOATS + lane
    live = (lane < FLOATS) & (channel < CHANNELS)
    old = _history(states, slot_table, source, first_row, tap, tap < 3, PAGES, PAGE_ROWS, FLOATS)
    new = _history(
        states, slot_table, target, first_row, tap - 1, tap > 0, PAGES, PAGE_ROWS, FLOATS
    )
    x = tl.load(xs + token * STRIDE + channel, live, 0.0).to(tl.float32)
    window = tl.where(tap < 3, tl.load(old + lane, live & (tap < 3), 0.0), x)
    total = tl.sum(window * tl.load(weight + tap * CHANNELS + channel, live), 0, keep_dims=True)
    tl.store(outs + token * CHANNELS + channel, silu(total + tl.load(bias + channel, live)), live)
    tl.debug_barrier()  # the target is usually the source
    tl.store(new + lane, window, live & (tap > 0))


@triton.jit(do_not_specialize=["first_row"])
def _prefill(
    xs: tl.tensor,
    outs: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    states: tl.tensor,
    slot_table: tl.tensor,
    first_row: int,
    prefills: tl.tensor,
    saves: tl.tensor,
    tiles: tl.tensor,
    STRIDE: tl.constexpr,
    CHANNELS: tl.constexpr,
    PAGES: tl.constexpr,
    PAGE_ROWS: tl.constexpr,
    FLOATS: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCK_T: tl.constexpr,
    MAX_SAVES: tl.constexpr,
) -> None:
    index = tl.load(tiles + 2 * tl.program_id(1))
    if index < 0:
        return
    row = prefills + 6 * index
    offset = tl.load(tiles + 2 * tl.program_id(1) + 1) + tl.program_id(2) * BLOCK_T
    first, count = tl.load(row + 1).to(tl.int64), tl.load(row + 2)
    if offset >= count:
        return
    lane, token = tl.arange(0, BLOCK)[None, :], offset + tl.arange(0, BLOCK_T)[:, None]
    channel = tl.program_id(0) * FLOATS + lane
    live = (lane < FLOATS) & (channel < CHANNELS)
    xs += first * STRIDE + channel
    outs += first * CHANNELS + channel
    inner = live & (token >= 3) & (token < count)
    total = tl.load(bias + channel, live)
    for tap in tl.static_range(4):
        x = tl.load(xs + (token + (tap - 3)).to(tl.int64) * STRIDE, inner, 0.0)
        total += x * tl.load(weight + tap * CHANNELS + channel, live)
    tl.store(outs + token.to(tl.int64) * CHANNELS, silu(total), inner)
    if offset > 0:
        return

    # Only the first three tokens need the old state, so this program alone can safely replace it.
    source, age = tl.load(row + 4), tl.arange(0, 4)[:, None]
    edge = tl.load(bias + channel, live)
    for tap in tl.static_range(4):
        inputs = _inputs(
            xs, age + (tap - 3), live & (age < count), states, slot_table, source, first_row,
            STRIDE, PAGES, PAGE_ROWS, FLOATS,
        )  # fmt: skip
        edge += inputs * tl.load(weight + tap * CHANNELS + channel, live)
    tl.store(outs + age * CHANNELS, silu(edge), live & (age < 3) & (age < count))
    for number in range(tl.load(row + 5)):
        save = saves + 2 * (index * MAX_SAVES + number)
        window = _inputs(
            xs, tl.load(save) + age - 3, live & (age < 3), states, slot_table, source, first_row,
            STRIDE, PAGES, PAGE_ROWS, FLOATS,
        )  # fmt: skip
        target = tl.load(save + 1)
        new = _history(
            states, slot_table, target, first_row, age, age < 3, PAGES, PAGE_ROWS, FLOATS
        )
        tl.debug_barrier()
        tl.store(new + lane, window, live & (age < 3))


def convolve(x: Tensor, weight: Tensor, bias: Tensor, batch: Batch, first_row: int) -> Tensor:
    memory, geometry = batch.memory, batch.memory.geometry
    out, channels, floats = x.new_empty(x.shape), x.shape[1], geometry.state_row_floats
    tensors = x, out, weight, bias, memory.states, memory.slot_table, first_row
    paging = geometry.state_pages, geometry.rows_per_page, floats
    constants = x.stride(0), channels, *paging, padded(floats)
    programs = triton.cdiv(channels, floats)
    if rows := batch.decodes.shape[0]:
        _decode[programs, rows](*tensors, batch.decodes, *constants, num_warps=1)
    if tiles := batch.tiles.shape[0]:
        tables, tokens = (batch.prefills, batch.saves, batch.tiles), 8
        _prefill[programs, tiles, TILE // tokens](
            *tensors, *tables, *constants, tokens, MAX_SAVES, num_warps=2
        )
    return out
