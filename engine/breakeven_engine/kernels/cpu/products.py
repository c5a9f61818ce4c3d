"""Attention of many queries on one run of keys, as large matrix products.

That is up to twice as fast as torch's flash attention, whose blocks are small. Queries are
[tokens, KV heads, heads of each, dim], and keys and values [1, KV heads, keys, dim]. Scores are in
base 2, since exp2 is four times as fast as exp.
"""

import functools
import math

import torch
from torch import Tensor

from breakeven_engine.kernels.cpu.linear import multiply

_MOST_TOKENS = 128
# Keeps the scores of one product near the size of the processor's cache.
_MOST_SCORES = 1 << 21
# Above this, bfloat16 rounds a peak so coarsely that the scores below it lose their precision.
_MOST_ROUGH_PEAK = 256
_LOG2_E = math.log2(math.e)


def causal(q: Tensor, keys: Tensor, values: Tensor, scale: float) -> Tensor:
    """The queries are those of the last keys."""
    tokens, _, heads, _ = q.shape
    start = keys.shape[2] - tokens
    tile = min(max(_MOST_SCORES // (heads * keys.shape[2]), 32), _MOST_TOKENS)
    out = torch.empty(q.shape, dtype=q.dtype)
    scaled = _by_head(q.float() * (scale * _LOG2_E))
    by_head = zip(scaled, keys[0], _summable(values[0]), strict=True)
    for head, (queries, k, v) in enumerate(by_head):
        k = k.float()
        for first in range(0, tokens, tile):
            count = min(tile, tokens - first)
            end = start + first + count
            scores = multiply(queries[first * heads : (first + count) * heads], k[:end])
            scores.view(count, heads, end)[..., -count:].add_(_future()[:count, :, :count])
            weights = scores.sub_(scores.amax(-1, keepdim=True)).exp2_()
            attended = (weights.to(v.dtype) @ v[:end]) / weights.sum(-1, keepdim=True)
            out[first : first + count, head] = attended.view(count, heads, -1)
    return out


def unmasked(q: Tensor, keys: Tensor, values: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    """Returns the log of each query's softmax mass as well."""
    queries, values, scale = _by_head(q), _summable(values[0]), scale * _LOG2_E
    peaks = (queries @ keys[0].mT).amax(-1, keepdim=True) if q.dtype == torch.bfloat16 else None
    if peaks is not None and peaks.mul_(scale).abs().max() < _MOST_ROUGH_PEAK:
        # The second product subtracts the peak before it rounds, so the scores that matter are
        # near zero and keep their precision. That is faster than one product in float32.
        scores = torch.baddbmm(peaks, queries, keys[0].mT, beta=-1, alpha=scale)
    else:
        scores = torch.stack(list(map(multiply, queries.float() * scale, keys[0].float())))
        scores.sub_(peaks := scores.amax(-1, keepdim=True))
    masses = scores.exp2_().sum(-1, keepdim=True, dtype=torch.float32)
    out = (scores.to(values.dtype) @ values) / masses
    log_masses = masses.log_().add_(peaks, alpha=1 / _LOG2_E)
    out, log_masses = (x.unflatten(1, (len(q), -1)).transpose(0, 1) for x in (out, log_masses))
    return out, log_masses[..., 0]


def _summable(values: Tensor) -> Tensor:
    """A sum over thousands of keys, before it is divided by their mass, overflows float16."""
    return values.float() if values.dtype == torch.float16 else values


def _by_head(q: Tensor) -> Tensor:
    return q.transpose(0, 1).flatten(1, 2)


@functools.cache
def _future() -> Tensor:
    return torch.full((_MOST_TOKENS, _MOST_TOKENS), -torch.inf).triu_(1)[:, None]
