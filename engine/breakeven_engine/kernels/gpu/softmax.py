"""The running softmax over paged keys, which prefill and decode attention share."""

import triton
import triton.language as tl

from breakeven_engine.kernels.gpu.tiles import dot

# Scores start here and not at −∞, so that a row with no visible key yet gives no NaN.
LOWEST = tl.constexpr(-1e30)


@triton.jit
def absorb(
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


@triton.jit
def joined(
    out: tl.tensor, log_mass: tl.tensor, more: tl.tensor, more_log_mass: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Attention over two sets of keys, from that over each. Logs are in base 2."""
    peak = tl.maximum(log_mass, more_log_mass)
    old, new = tl.exp2(log_mass - peak), tl.exp2(more_log_mass - peak)
    return out + (more - out) * (new / (old + new))[:, None], peak + tl.log2(old + new)
