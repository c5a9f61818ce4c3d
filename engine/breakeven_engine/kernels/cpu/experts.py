"""A mixture of experts, one expert at a time."""

import torch
from torch import Tensor

from breakeven_engine.kernels.cpu.pointwise import activate


def mix_experts(
    x: Tensor, up: Tensor, down: Tensor, chosen: Tensor, shares: Tensor, gated: bool
) -> Tensor:
    """`up` and `down` are [experts, out, in]; `chosen` and `shares` are [tokens, top k]."""
    out = torch.zeros(x.shape, dtype=torch.float32)
    for expert in chosen.unique().tolist():
        tokens, places = (chosen == expert).nonzero(as_tuple=True)
        y = activate(x[tokens] @ up[expert].T, gated) @ down[expert].T
        out.index_add_(0, tokens, y.float() * shares[tokens, places, None])
    return out.to(x.dtype)
