"""The state scan of Mamba-2 and the gated delta rule, as `Recurrence` defines it.

A program keeps a slice of one head's state in registers for a whole prompt and takes the tokens a
chunk at a time, as matrix products. Exporting a checkpoint is then one more store on the way.
"""

import triton
import triton.language as tl
from torch import Tensor

from breakeven_engine.kernels.gpu.tiles import dot, padded, state_rows
from breakeven_engine.kernels.inputs import Batch, Recurrence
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


@triton.jit(do_not_specialize=["first_row"])
def _prefill(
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
    decay, step_bias = tl.load(decays + head), tl.load(step_biases + head)
    shared = first * STRIDE + head // (HEADS // GROUPS) * KEY + key[None, :]
    vs += first * STRIDE + head * VALUE + value
    outs += (first * HEADS + head) * VALUE + value
    causal = within[:, None] >= within[None, :]

    done = 0
    for number in range(tl.load(row + 5)):
        save = saves + 2 * (index * MAX_SAVES + number)
        end = tl.load(save)
        for start in range(done, end, CHUNK):
            token = start + within
            real, offset = token[:, None] < end, token[:, None].to(tl.int64) * STRIDE
            q = tl.load(qs + shared + offset, real & (key[None, :] < KEY), 0.0)
            k = tl.load(ks + shared + offset, real & (key[None, :] < KEY), 0.0)
            v = tl.load(vs + offset, real & (value < VALUE), 0.0)
            gates = (first + token) * DT_STRIDE + head
            dt = tl.load(dts + gates, token < end, 0.0)
            step = tl.where(token < end, _step_size(dt, step_bias, low, high), 0.0)
            total, last = tl.cumsum(step * decay, 0), tl.sum(step * decay, 0)
            fade = tl.where(causal, tl.exp(tl.minimum(total[:, None] - total[None, :], 0.0)), 0.0)
            carried = state.to(v.dtype)
            if betas is None:
                u = v * step[:, None]
            else:
                q, k = _unit(q, KEY**-0.5).to(v.dtype), _unit(k, 1.0).to(v.dtype)
                beta = tl.sigmoid(tl.load(betas + gates, token < end, 0.0).to(tl.float32))[:, None]
                surprise = beta * (v - tl.exp(total)[:, None] * dot(k, carried))
                earlier = within[:, None] > within[None, :]
                overlap = tl.where(earlier, beta * dot(k, tl.trans(k)) * fade, 0.0)
                u = tl.dot(_invert(overlap, PRECISION), surprise, input_precision=PRECISION)
            y = tl.exp(total)[:, None] * dot(q, carried)
            y += dot((dot(q, tl.trans(k)) * fade).to(v.dtype), u.to(v.dtype))
            if skips is not None:
                y += tl.load(skips + head) * v
            tl.store(
                outs + token[:, None].to(tl.int64) * (HEADS * VALUE), y, real & (value < VALUE)
            )
            lasting = (u * tl.exp(last - total)[:, None]).to(v.dtype)
            state = tl.dot(tl.trans(k), lasting, state * tl.exp(last), input_precision="ieee")
        new = state_rows(slot_table, tl.load(save + 1), rows, value < VALUE, PAGES, PAGE_ROWS, KEY)
        tl.store(states + new + key[:, None], state, live)
        done = end


def scan(
    q: Tensor, k: Tensor, v: Tensor, dt: Tensor, beta: Tensor | None, rule: Recurrence, batch: Batch
) -> Tensor:
    """`q`, `k` and `v` are slices of one tensor, and so are `dt` and `beta`."""
    (_, heads, width), (_, groups, keys) = v.shape, k.shape
    memory, geometry, out = batch.memory, batch.memory.geometry, v.new_empty(v.shape)
    tensors = (
        *(q, k, v, dt, beta, out, rule.decay, rule.step_bias, rule.skip, *rule.step_limits),
        *(rule.first_row, memory.states, memory.slot_table),
    )
    constants = (
        *(v.stride(0), dt.stride(0), heads, groups, width),
        *(geometry.state_pages, geometry.rows_per_page, keys, padded(keys)),
    )
    if rows := batch.decodes.shape[0]:
        block = 16
        _decode[triton.cdiv(width, block), heads, rows](*tensors, batch.decodes, *constants, block)
    if prompts := batch.prefills.shape[0]:
        exact = v.itemsize == 4
        # Narrow slices repeat the q·k products, but give a model with few heads enough programs.
        block = min(padded(width), 32 if heads * width <= 4096 or exact else 64)
        _prefill[triton.cdiv(width, block), heads, prompts](
            *(*tensors, batch.prefills, batch.saves, *constants, block),
            *(32 if exact else 64, MAX_SAVES, "ieee" if exact else "tf32"),
            num_stages=2,
        )
    return out
