"""Sampling as an argmax: cut the tail off the logits, and add noise."""

import numpy as np
import torch
from torch import Tensor


def floors(logits: Tensor, temperatures: Tensor, top_p: Tensor, top_k: Tensor) -> Tensor:
    """The lowest logit of each row that survives top-k and then top-p; −∞ if neither cuts."""
    vocab, out = logits.shape[1], torch.full_like(temperatures, -torch.inf)
    rows = ((top_p < 1) | (top_k < vocab)).nonzero()[:, 0]
    # numpy's sort is vectorised, and many times as fast as torch's.
    ranked = torch.from_numpy(np.sort(logits[rows].float().neg().numpy())).neg_()
    kth = ranked.gather(1, top_k[rows, None].long() - 1)
    weights = ((ranked - ranked[:, :1]) / temperatures[rows, None]).exp_().mul_(ranked >= kth)
    reached = weights.cumsum_(-1)
    last = torch.searchsorted(reached, reached[:, -1:] * top_p[rows, None]).clamp_(max=vocab - 1)
    out[rows] = torch.where(top_p[rows, None] < 1, ranked.gather(1, last), kth)[:, 0]
    return out


def perturb(logits: Tensor, temperatures: Tensor, floors: Tensor, seeds: Tensor) -> Tensor:
    """Scores whose argmax is a sample, leaving out logits below the floor.

    The Gumbel noise is a hash of seed and token, so a seeded request gets the same noise in any
    batch and on any device.
    """
    tokens = torch.arange(logits.shape[1], dtype=torch.int32, device=logits.device)
    bits = _mix(_mix(tokens) ^ seeds[:, None])
    uniform = ((bits & 0x7FFFFF) + 0.5) / (1 << 23)
    scores = logits - temperatures[:, None] * uniform.log_().neg_().log_()
    return scores.masked_fill_(logits < floors[:, None], -torch.inf)


def _mix(x: Tensor) -> Tensor:
    """Scrambles int32s. The masks make the shifts logical."""
    x = (x ^ ((x >> 16) & 0xFFFF)) * 0x21F0AAAD
    x = (x ^ ((x >> 15) & 0x1FFFF)) * 0x735A2D97
    return x ^ ((x >> 15) & 0x1FFFF)
