"""Feed-forward layers: the MLP and the mixture of experts."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from breakeven_core.errors import ModelError
from breakeven_engine.kernels.inputs import Batch
from breakeven_engine.models.decoder import Decoder, Layer
from breakeven_engine.models.weights import Weights

GATED = ("gate_proj", "up_proj")
PLAIN = ("up_proj",)

Router = Callable[[Tensor], tuple[Tensor, Tensor]]
"""Tokens → the experts that each one chose, and their shares as fp32."""


def require_activation(name: str, expected: str) -> None:
    if name != expected:
        raise ModelError(f"the activation {name!r} is not supported here; {expected!r} is")


class MLP:
    """With `gated`, SiLU of the first half of `up` times the second. Otherwise squared ReLU."""

    def __init__(
        self,
        model: Decoder,
        name: str,
        size: int,
        *,
        up: Sequence[str] = GATED,
        down: str = "down_proj",
        gated: bool = True,
        bias: bool = False,
    ) -> None:
        parts = {f"{name}.{part}": size * (1 + gated) // len(up) for part in up}
        self._up = model.weights.linear(model.hidden_size, parts, bias)
        self._down = model.weights.linear(size, {f"{name}.{down}": model.hidden_size}, bias)
        self._gated, self._kernels = gated, model.weights.kernels

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        return self._down(self._kernels.activate(self._up(x), self._gated))


def softmax_router(model: Decoder, name: str, experts: int, renormalize: bool = True) -> Router:
    gate = model.weights.linear(model.hidden_size, {name: experts})
    top_k = model.config.num_experts_per_tok

    def route(x: Tensor) -> tuple[Tensor, Tensor]:
        logits = gate(x).float()
        top, chosen = logits.topk(top_k)
        return chosen, top.softmax(-1) if renormalize else logits.softmax(-1).gather(1, chosen)

    return route


def expert_weights(
    weights: Weights, name: str, parts: Sequence[str], experts: int, outputs: int, inputs: int
) -> Tensor:
    """[experts, parts × outputs, inputs], whether the checkpoint has them stacked or one by one."""
    stacked = f"{name}.{'_'.join(part.removesuffix('_proj') for part in parts)}_proj"
    if stacked in weights:
        return weights.tensor(stacked, experts, len(parts) * outputs, inputs)
    names = [f"{name}.{expert}.{part}.weight" for expert in range(experts) for part in parts]
    joined = torch.cat([weights.tensor(each, outputs, inputs) for each in names])
    return joined.view(experts, -1, inputs)


class Experts:
    """`shared` is an MLP that every token also goes through."""

    def __init__(
        self, model: Decoder, route: Router, up: Tensor, down: Tensor, shared: Layer | None = None
    ) -> None:
        self._route, self._up, self._down, self._shared = route, up, down, shared
        self._gated = up.shape[1] == 2 * down.shape[2]
        self._kernels = model.weights.kernels

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        out = self._kernels.mix_experts(x, self._up, self._down, *self._route(x), self._gated)
        return out.add_(self._shared(x, batch)) if self._shared else out
