"""The recurrent mixers: Mamba-2 and the gated delta net."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from breakeven_core.errors import ModelError
from breakeven_engine.kernels.inputs import CONV_HISTORY, Batch, Recurrence
from breakeven_engine.models.decoder import Decoder


class RecurrentShape(NamedTuple):
    heads: int
    value_dim: int
    groups: int
    """Heads in a group share their query and key."""
    key_dim: int
    conv_width: int

    @property
    def values(self) -> int:
        return self.heads * self.value_dim

    @property
    def keys(self) -> int:
        return self.groups * self.key_dim

    @property
    def channels(self) -> int:
        return self.values + 2 * self.keys


class _Convolution:
    def __init__(self, model: Decoder, name: str, shape: RecurrentShape, bias: bool) -> None:
        weights, channels, missing = (
            model.weights,
            shape.channels,
            CONV_HISTORY + 1 - shape.conv_width,
        )
        if missing < 0:
            raise ModelError(f"a convolution of width {shape.conv_width} is not supported; 4 is")
        taps = weights.floats(f"{name}.conv1d.weight", channels, 1, shape.conv_width)
        self._weight = torch.nn.functional.pad(taps[:, 0], (missing, 0)).T.contiguous()
        self._bias = (
            weights.floats(f"{name}.conv1d.bias", channels) if bias else taps.new_zeros(channels)
        )
        rows = CONV_HISTORY * -(-channels // shape.key_dim)
        self._first_row = model.needs.claim_state(rows, shape.key_dim)
        self._kernels = weights.kernels

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        return self._kernels.convolve(x, self._weight, self._bias, batch, self._first_row)


def _recurrence(
    model: Decoder,
    name: str,
    shape: RecurrentShape,
    skip: Tensor | None = None,
    limits: tuple[float, float] | None = None,
) -> Recurrence:
    low, high = limits or (0, math.inf)
    return Recurrence(
        decay=-model.weights.floats(f"{name}.A_log", shape.heads).exp(),
        step_bias=model.weights.floats(f"{name}.dt_bias", shape.heads),
        skip=skip,
        step_limits=(float(low), float(high)),
        first_row=model.needs.claim_state(shape.values, shape.key_dim),
    )


class Mamba2:
    def __init__(
        self, model: Decoder, name: str, shape: RecurrentShape, *, bias: bool, conv_bias: bool
    ) -> None:
        weights, hidden = model.weights, model.hidden_size
        self._sizes = [shape.values, shape.channels, shape.heads]
        self._in = weights.linear(hidden, {f"{name}.in_proj": sum(self._sizes)}, bias)
        self._conv = _Convolution(model, name, shape, conv_bias)
        skip = weights.floats(f"{name}.D", shape.heads)
        self._rule = _recurrence(model, name, shape, skip, model.config.time_step_limit)
        self._norm = weights.floats(f"{name}.norm.weight", shape.values)
        self._out = weights.linear(shape.values, {f"{name}.out_proj": hidden}, bias)
        self._shape, self._eps, self._kernels = shape, model.eps, weights.kernels

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        shape, tokens = self._shape, x.shape[0]
        gate, mixed, dt = self._in(x).split_with_sizes(self._sizes, dim=1)
        v, k, q = self._conv(mixed, batch).split_with_sizes([shape.values, *[shape.keys] * 2], 1)
        q, k = q.view(tokens, shape.groups, -1), k.view(tokens, shape.groups, -1)
        y = self._kernels.scan(q, k, v.view(tokens, shape.heads, -1), dt, None, self._rule, batch)
        group = shape.values // shape.groups
        y = self._kernels.gated_norm(y.view(tokens, -1), gate, self._norm, group, self._eps, True)
        return self._out(y)


class GatedDeltaNet:
    def __init__(self, model: Decoder, name: str, shape: RecurrentShape) -> None:
        weights, hidden = model.weights, model.hidden_size
        parts = {"qkv": shape.channels, "z": shape.values, "b": shape.heads, "a": shape.heads}
        self._sizes = list(parts.values())
        self._in = weights.linear(hidden, {f"{name}.in_proj_{p}": n for p, n in parts.items()})
        self._conv = _Convolution(model, name, shape, bias=False)
        self._rule = _recurrence(model, name, shape)
        self._norm = weights.floats(f"{name}.norm.weight", shape.value_dim).repeat(shape.heads)
        self._out = weights.linear(shape.values, {f"{name}.out_proj": hidden})
        self._shape, self._eps, self._kernels = shape, model.eps, weights.kernels

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        shape, tokens = self._shape, x.shape[0]
        mixed, gate, beta, dt = self._in(x).split_with_sizes(self._sizes, dim=1)
        q, k, v = self._conv(mixed, batch).split_with_sizes([*[shape.keys] * 2, shape.values], 1)
        q, k = q.view(tokens, shape.groups, -1), k.view(tokens, shape.groups, -1)
        y = self._kernels.scan(q, k, v.view(tokens, shape.heads, -1), dt, beta, self._rule, batch)
        group = shape.value_dim
        y = self._kernels.gated_norm(y.view(tokens, -1), gate, self._norm, group, self._eps, False)
        return self._out(y)
