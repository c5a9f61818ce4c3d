"""Operations on each token by itself. Norm weights are fp32."""

import functools

import torch
from torch import Tensor
from torch.nn.functional import relu, silu

_scalar = functools.cache(torch.tensor)


def normalized(x: Tensor, eps: float) -> Tensor:
    x = x.float()
    length = torch.linalg.vector_norm(x, dim=-1, keepdim=True)
    return x * torch.addcmul(_scalar(eps), length, length, value=1 / x.shape[-1]).rsqrt_()


def add_norm(
    update: Tensor | None, residual: Tensor, weight: Tensor, eps: float, scale: float
) -> Tensor:
    """Adds `scale × update` to `residual` in place, and returns the RMS norm of the sum."""
    if update is not None:
        residual.add_(update, alpha=scale)
    return normalized(residual, eps).mul_(weight).to(residual.dtype)


def gated_norm(
    x: Tensor, gate: Tensor, weight: Tensor, group: int, eps: float, gate_first: bool
) -> Tensor:
    """RMS norm over each `group` channels, with `silu(gate)` applied before or after it."""
    gate = silu(gate.float())
    grouped = (x * gate if gate_first else x).unflatten(-1, (-1, group))
    out = normalized(grouped, eps).flatten(-2) * weight
    return (out if gate_first else out * gate).to(x.dtype)


def activate(x: Tensor, gated: bool) -> Tensor:
    """`silu(a) × b` on the two halves of `x`, or else its squared ReLU. May overwrite `x`."""
    if not gated:
        return relu(x, inplace=True).square_()
    gate, up = x.chunk(2, dim=-1)
    return silu(gate).mul_(up)
