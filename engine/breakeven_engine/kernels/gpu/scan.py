"""The state scan of Mamba-2 and the gated delta rule, as `Recurrence` defines it.

A program keeps a slice of one head's state in registers for a whole prompt and takes the tokens a
chunk at a time, as matrix products. Exporting a checkpoint is then one more store on the way.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from breakeven_engine.kernels.gpu.tiles import dot, has_large_shared_memory, padded, state_rows
from breakeven_engine.kernels.inputs import TILE, Batch, Recurrence
from breakeven_engine.sequence import MAX_SAVES


@triton.jit
def _step_size(dt: tl.tensor, bias: tl.tensor, low: float, high: float) -> tl.tensor:
    x = dt.to(tl.float32) + bias
    softplus = tl.maximum(x, 0.0) + tl.log(1.0 + tl.exp(-tl.abs(x)))
    return tl.minimum(tl.maximum(softplus, low), high)


@triton.jit
def _unit(x: tl.tensor, scale: tl.tensor) -> tl.tensor:
    x = x.to(tl.float32)
    return x * (tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) + 1e-6) * scale)


@triton.jit
def _invert(lower: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    """(I + lower)⁻¹ for a strictly lower triangle, by doubling the blocks that are solved."""
    i, j = tl.arange(0, lower.shape[0])[:, None], tl.arange(0, lower.shape[0])[None, :]
    inverse = tl.where(i == j, 1.0, tl.where(i // 2 == j // 2, -lower, 0.0))
    for level in tl.static_range(1, 6):
        if (1 << level) < lower.shape[0]:
            coupling = tl.where(((i ^ j) >> level) == 1, lower, 0.0)
            through = tl.dot(inverse, coupling, input_precision=PRECISION)
            inverse -= tl.dot(through, inverse, input_precision=PRECISION)
    return inverse


@triton.jit(do_not_specialize=["first_row"])
def _decode(
    qs: tl.tensor,
    ks: tl.tensor,
    vs: tl.tensor,
    dts: tl.tensor,
    betas: tl.tensor,
    outs: tl.tensor,
    decays: tl.tensor,
    step_biases: tl.tensor,
    skips: tl.tensor,
    low: float,
    high: float,
    first_row: int,
    states: tl.tensor,
    slot_table: tl.tensor,
    decodes: tl.tensor,
    STRIDE: tl.constexpr,
    DT_STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    GROUPS: tl.constexpr,
    VALUE: tl.constexpr,
    PAGES: tl.constexpr,
    PAGE_ROWS: tl.constexpr,
    KEY: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_V: tl.constexpr,
) -> None:
    head, token = tl.program_id(1), tl.program_id(2)
    row = decodes + 6 * token
    length, source, target = tl.load(row + 1), tl.load(row + 2), tl.load(row + 3)
    if length == 0:
        return
    value = tl.program_id(0) * BLOCK_V + tl.arange(0, BLOCK_V)[:, None]
    key = tl.arange(0, BLOCK_K)[None, :]
    rows, live = first_row + head * VALUE + value, (value < VALUE) & (key < KEY)
    old = state_rows(slot_table, source, rows, value < VALUE, PAGES, PAGE_ROWS, KEY)
    new = state_rows(slot_table, target, rows, value < VALUE, PAGES, PAGE_ROWS, KEY)
    shared = token * STRIDE + head // (HEADS // GROUPS) * KEY + key
    q = tl.load(qs + shared, key < KEY, 0.0).to(tl.float32)
    k = tl.load(ks + shared, key < KEY, 0.0).to(tl.float32)
    v = tl.load(vs + token * STRIDE + head * VALUE + value, value < VALUE, 0.0).to(tl.float32)
    step = _step_size(
        tl.load(dts + token * DT_STRIDE + head), tl.load(step_biases + head), low, high
    )

    state = tl.load(states + old + key, live, 0.0) * tl.exp(step * tl.load(decays + head))
    if betas is None:
        u = step * v
    else:
        q, k = _unit(q, KEY**-0.5), _unit(k, 1.0)
        beta = tl.sigmoid(tl.load(betas + token * DT_STRIDE + head).to(tl.float32))
        u = beta * (v - tl.sum(state * k, 1, keep_dims=True))
    state += u * k
    tl.store(states + new + key, state, live)
    y = tl.sum(state * q, 1, keep_dims=True)
    if skips is not None:
        y += tl.load(skips + head) * v
    tl.store(outs + (token * HEADS + head) * VALUE + value, y, value < VALUE)


@triton.jit(do_not_specialize=["tokens"])
def _gate(
    dts: tl.tensor,
    decays: tl.tensor,
    step_biases: tl.tensor,
    low: float,
    high: float,
    gates: tl.tensor,
    tokens: int,
    prefills: tl.tensor,
    tiles: tl.tensor,
    DT_STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    CHUNK: tl.constexpr,
    BLOCK_H: tl.constexpr,
) -> None:
    """Fills [heads, 2, tokens]: each step, and log₂ of the decay since its chunk began.

    Doing this for all chunks at once halves the time of the scan, whose chunks must take turns.
    """
    index = tl.load(tiles + 2 * tl.program_id(0))
    if index < 0:
        return
    first, count = tl.load(prefills + 6 * index + 1), tl.load(prefills + 6 * index + 2)
    offset = tl.load(tiles + 2 * tl.program_id(0) + 1) + tl.program_id(1) * CHUNK
    token = offset + tl.arange(0, CHUNK)[:, None]
    head = tl.program_id(2) * BLOCK_H + tl.arange(0, BLOCK_H)[None, :]
    live = (token < count) & (head < HEADS)
    dt = tl.load(dts + (first + token).to(tl.int64) * DT_STRIDE + head, live, 0.0)
    step = _step_size(dt, tl.load(step_biases + head, head < HEADS, 0.0), low, high)
    total = tl.cumsum(step * tl.load(decays + head, head < HEADS, 0.0), 0) * 1.4426950408889634
    tl.store(gates + 2 * head * tokens + first + token, step, live)
    tl.store(gates + (2 * head + 1) * tokens + first + token, total, live)


@triton.jit(do_not_specialize=["first_row", "tokens"])
def _prefill(
    qs: tl.tensor,
    ks: tl.tensor,
    vs: tl.tensor,
    betas: tl.tensor,
    outs: tl.tensor,
    skips: tl.tensor,
    gates: tl.tensor,
    tokens: int,
    first_row: int,
    states: tl.tensor,
    slot_table: tl.tensor,
    prefills: tl.tensor,
    saves: tl.tensor,
    STRIDE: tl.constexpr,
    DT_STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    GROUPS: tl.constexpr,
    VALUE: tl.constexpr,
    PAGES: tl.constexpr,
    PAGE_ROWS: tl.constexpr,
    KEY: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_V: tl.constexpr,
    CHUNK: tl.constexpr,
    MAX_SAVES: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    head, index = tl.program_id(1), tl.program_id(2)
    row = prefills + 6 * index
    first, source = tl.load(row + 1).to(tl.int64), tl.load(row + 4)
    if tl.load(row + 2) == 0:
        return
    value = tl.program_id(0) * BLOCK_V + tl.arange(0, BLOCK_V)[None, :]
    key, within = tl.arange(0, BLOCK_K), tl.arange(0, CHUNK)
    # The state is held as [key, value], the way round that the products below want it.
    rows, live = first_row + head * VALUE + value, (value < VALUE) & (key[:, None] < KEY)
    old = state_rows(
        slot_table, source, rows, (value < VALUE) & (source >= 0), PAGES, PAGE_ROWS, KEY
    )
    state = tl.load(states + old + key[:, None], live & (source >= 0), 0.0)
    steps = gates + 2 * head * tokens + first
    totals = steps + tokens
    shared = first * STRIDE + head // (HEADS // GROUPS) * KEY + key[None, :]
    vs += first * STRIDE + head * VALUE + value
    outs += (first * HEADS + head) * VALUE + value
    causal = within[:, None] >= within[None, :]

    done = 0
    for number in range(tl.load(row + 5)):
        save = saves + 2 * (index * MAX_SAVES + number)
        end = tl.load(save)
        # A chunk with a save inside it is visited twice, once for each side of the save.
        begin = tl.where(done < end, done // CHUNK * CHUNK, end)
        before = tl.load(totals + done - 1, done % CHUNK > 0, 0.0)
        for start in range(begin, end, CHUNK):
            token = start + within
            active = (token >= done) & (token < end)
            real, offset = active[:, None], token[:, None].to(tl.int64) * STRIDE
            q = tl.load(qs + shared + offset, real & (key[None, :] < KEY), 0.0)
            k = tl.load(ks + shared + offset, real & (key[None, :] < KEY), 0.0)
            v = tl.load(vs + offset, real & (value < VALUE), 0.0)
            total = tl.load(totals + token, active, 0.0)
            last = tl.load(totals + tl.minimum(start + CHUNK, end) - 1)
            base = tl.where(start == begin, before, 0.0)
            kept = tl.exp2(tl.minimum(total - base, 0.0))[:, None]
            fade = tl.where(causal, tl.exp2(tl.minimum(total[:, None] - total[None, :], 0.0)), 0.0)
            lasting = tl.exp2(tl.minimum(last - total, 0.0))
            carried = state.to(v.dtype)
            if betas is None:
                step = tl.load(steps + token, active, 0.0)
                u, fade, lasting = v, fade * step[None, :], lasting * step
            else:
                q, k = _unit(q, KEY**-0.5).to(v.dtype), _unit(k, 1.0).to(v.dtype)
                beta = tl.load(betas + (first + token) * DT_STRIDE + head, active, 0.0)
                beta = tl.sigmoid(beta.to(tl.float32))[:, None]
                earlier = within[:, None] > within[None, :]
                overlap = tl.where(earlier, beta * dot(k, tl.trans(k)) * fade, 0.0)
                surprise = beta * (v - kept * dot(k, carried))
                u = tl.dot(_invert(overlap, PRECISION), surprise, input_precision=PRECISION)
            reach = (dot(q, tl.trans(k)) * fade).to(v.dtype)
            y = tl.dot(reach, u.to(v.dtype), kept * dot(q, carried), input_precision="ieee")
            if skips is not None:
                y += tl.load(skips + head) * v
            place = outs + token[:, None].to(tl.int64) * (HEADS * VALUE)
            tl.store(place, y, real & (value < VALUE))
            u = (u * lasting[:, None]).to(v.dtype)
            state = tl.dot(tl.trans(k), u, state * tl.exp2(last - base), input_precision="ieee")
        new = state_rows(slot_table, tl.load(save + 1), rows, value < VALUE, PAGES, PAGE_ROWS, KEY)
        tl.store(states + new + key[:, None], state, live)
        done = end


def scan(
    q: Tensor, k: Tensor, v: Tensor, dt: Tensor, beta: Tensor | None, rule: Recurrence, batch: Batch
) -> Tensor:
    """`q`, `k` and `v` are slices of one tensor, and so are `dt` and `beta`."""
    (tokens, heads, width), (_, groups, keys) = v.shape, k.shape
    memory, geometry, out = batch.memory, batch.memory.geometry, v.new_empty(v.shape)
    stepping = rule.decay, rule.step_bias
    slots = rule.first_row, memory.states, memory.slot_table
    constants = (
        *(v.stride(0), dt.stride(0), heads, groups, width),
        *(geometry.state_pages, geometry.rows_per_page, keys, padded(keys)),
    )
    if rows := batch.decodes.shape[0]:
        _decode[triton.cdiv(width, 16), heads, rows](
            *(q, k, v, dt, beta, out, *stepping, rule.skip, *rule.step_limits, *slots),
            *(batch.decodes, *constants, 16),
        )
    if prompts := batch.prefills.shape[0]:
        exact = v.itemsize == 4
        # Only Mamba-2's usual shape takes the large tiles. The others would spill, and Triton 3.6
        # miscompiles the delta rule at 64 tokens and 16 keys.
        large = beta is None and keys == 128 and not exact and has_large_shared_memory(v.device)
        chunk = 64 if large else 32
        # Narrow slices repeat the q·k products, but give a model with few heads enough programs.
        block = 64 if large and heads * width > 4096 else min(padded(width), 32)
        gates = v.new_empty((heads, 2, tokens), dtype=torch.float32)
        _gate[batch.tiles.shape[0], TILE // chunk, triton.cdiv(heads, 32)](
            *(dt, *stepping, *rule.step_limits, gates, tokens, batch.prefills, batch.tiles),
            *(dt.stride(0), heads, chunk, 32),
        )
        _prefill[triton.cdiv(width, block), heads, prompts](
            *(q, k, v, beta, out, rule.skip, gates, tokens, *slots, batch.prefills, batch.saves),
            *(*constants, block, chunk, MAX_SAVES, "ieee" if exact else "tf32"),
            num_stages=3 if large else 2,
        )
    return out
