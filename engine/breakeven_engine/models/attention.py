"""Grouped-query attention over the paged cache."""

from torch import Tensor
from transformers import PreTrainedConfig

from breakeven_engine.kernels.inputs import Batch, HeadNorms
from breakeven_engine.models.decoder import Decoder


def head_dim_of(config: PreTrainedConfig) -> int:
    return int(getattr(config, "head_dim", 0) or config.hidden_size // config.num_attention_heads)


class Attention:
    def __init__(
        self,
        model: Decoder,
        name: str,
        *,
        qkv_bias: bool = False,
        head_norms: bool = False,
        output_gate: bool = False,
        window: int | None = None,
        scale: float | None = None,
    ) -> None:
        config, weights = model.config, model.weights
        dim = self._dim = head_dim_of(config)
        self._heads, kv_heads = config.num_attention_heads, config.num_key_value_heads
        # With a gate, each query head is followed by that head's gate.
        self._sizes = [self._heads * dim * (1 + output_gate), kv_heads * dim, kv_heads * dim]
        bias = getattr(config, "attention_bias", False)
        parts = dict(zip((f"{name}.{part}_proj" for part in "qkv"), self._sizes, strict=True))
        self._qkv = weights.linear(model.hidden_size, parts, bias or qkv_bias)
        self._out = weights.linear(self._heads * dim, {f"{name}.o_proj": model.hidden_size}, bias)
        self._norms = None
        if head_norms:
            query, key = (model.norm_weight(f"{name}.{part}_norm", dim) for part in "qk")
            self._norms = HeadNorms(query, key, model.eps)
        self._gated = output_gate
        self._window = window or 0
        self._scale = float(dim**-0.5 if scale is None else scale)
        self._rotary = model.rotary
        self._kernels = weights.kernels
        self._layer = model.needs.claim_kv(self._heads, kv_heads, dim, bool(window))

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        tokens, dim = x.shape[0], self._dim
        q, k, v = self._qkv(x).split_with_sizes(self._sizes, dim=1)
        q, k, v = q.view(tokens, self._heads, -1), k.view(tokens, -1, dim), v.view(tokens, -1, dim)
        rotation = self._rotary(batch) if self._rotary else None
        queries = self._kernels.rotate_and_store(
            q[..., :dim] if self._gated else q, k, v, self._norms, rotation, batch, self._layer
        )
        out = self._kernels.attend(queries, batch, self._layer, self._scale, self._window)
        if self._gated:
            out *= q[..., dim:].sigmoid()
        return self._out(out.view(tokens, -1))
