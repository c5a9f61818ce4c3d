"""What every family is: an embedding, a stack of pre-norm residual layers, and a head."""

from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import count

import torch
from torch import Tensor
from transformers import PreTrainedConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from breakeven_core.errors import ModelError
from breakeven_engine.kernels.inputs import Batch, Geometry
from breakeven_engine.models.weights import Weights

Layer = Callable[[Tensor, Batch], Tensor]
"""A mixer or a feed-forward, on [tokens, hidden]."""


@dataclass
class MemoryNeeds:
    """Layers claim their place in a page, or in a state slot, as they are built."""

    kv_layers: int = 0
    heads: int = 1
    kv_heads: int = 1
    windowed: bool = False
    head_dim: int = 64
    state_rows: int = 0
    state_row_floats: int = 1

    def claim_kv(self, heads: int, kv_heads: int, head_dim: int, windowed: bool) -> int:
        self.heads, self.kv_heads, self.head_dim = heads, kv_heads, head_dim
        self.windowed |= windowed
        self.kv_layers += 1
        return self.kv_layers - 1

    def claim_state(self, rows: int, row_floats: int) -> int:
        self.state_row_floats = row_floats
        self.state_rows += rows
        return self.state_rows - rows

    def geometry(self, block_size: int, dtype: torch.dtype) -> Geometry:
        """A page grows by unused layers in the rare case that state rows do not divide it."""
        shape = self.heads, self.kv_heads, self.head_dim, dtype
        states = self.state_rows, self.state_row_floats
        options = (
            Geometry(block_size, layers, *shape, *states) for layers in count(self.kv_layers or 1)
        )
        return next(g for g in options if g.page_bytes % (4 * self.state_row_floats) == 0)


class Rotary:
    def __init__(self, config: PreTrainedConfig, head_dim: int, device: torch.device) -> None:
        parameters = config.rope_parameters
        kind = parameters.get("rope_type", "default")
        self.max_positions: int = config.max_position_embeddings
        if kind == "default":
            width = int(head_dim * parameters.get("partial_rotary_factor", 1))
            frequencies = 1 / parameters["rope_theta"] ** (torch.arange(0, width, 2) / width)
            self._scale = 1.0
        elif kind in ("linear", "llama3", "yarn", "dynamic"):
            frequencies, self._scale = ROPE_INIT_FUNCTIONS[kind](config)
        else:
            raise ModelError(f"rotary embeddings of type {kind!r} are not supported")
        if kind == "yarn":
            trained = parameters.get("original_max_position_embeddings") or self.max_positions
            self.max_positions = max(self.max_positions, int(trained * (parameters["factor"] or 1)))
        self._frequencies = frequencies.to(device)

    def __call__(self, batch: Batch) -> Tensor:
        """[tokens, 2, n] cosines and sines."""
        if "rotation" not in batch.memo:
            angles = batch.positions[:, None] * self._frequencies
            batch.memo["rotation"] = torch.stack((angles.cos(), angles.sin()), 1) * self._scale
        rotation: Tensor = batch.memo["rotation"]
        return rotation


@dataclass
class Decoder:
    """A family's file makes one of these, adds its layers in order, and finishes it."""

    config: PreTrainedConfig
    weights: Weights
    eps: float
    rotary: Rotary | None
    norm_offset: float = 0
    """Added to every stored norm weight."""
    embedding_scale: float = 1
    residual_scale: float = 1
    logit_scale: float = 1
    needs: MemoryNeeds = field(default_factory=MemoryNeeds)
    _layers: list[tuple[Tensor, Layer]] = field(default_factory=list)

    @property
    def hidden_size(self) -> int:
        return int(self.config.hidden_size)

    @property
    def vocab_size(self) -> int:
        return int(self.config.vocab_size)

    @property
    def max_positions(self) -> int:
        return int(
            self.rotary.max_positions if self.rotary else self.config.max_position_embeddings
        )

    def norm_weight(self, name: str, size: int) -> Tensor:
        return self.weights.floats(f"{name}.weight", size) + self.norm_offset

    def add(self, norm: str, layer: Layer) -> None:
        self._layers.append((self.norm_weight(norm, self.hidden_size), layer))

    def finish(self, embedding: str = "embed_tokens", norm: str = "norm") -> "Decoder":
        shape = self.vocab_size, self.hidden_size
        self._embedding = head = self.weights.tensor(f"{embedding}.weight", *shape)
        if not self.config.tie_word_embeddings:
            head = self.weights.tensor("lm_head.weight", *shape)
        self._head = self.weights.kernels.prepare_linear(head, None)
        self._final_norm = self.norm_weight(norm, self.hidden_size)
        return self

    def forward(self, token_ids: Tensor, batch: Batch) -> Tensor:
        add_norm = self.weights.kernels.add_norm
        residual = self._embedding.index_select(0, token_ids)
        if self.embedding_scale != 1:
            residual *= self.embedding_scale
        update = None
        for norm, layer in self._layers:
            update = layer(add_norm(update, residual, norm, self.eps, self.residual_scale), batch)
        return add_norm(update, residual, self._final_norm, self.eps, self.residual_scale)

    def logits(self, hidden: Tensor) -> Tensor:
        logits = self._head(hidden)
        return logits if self.logit_scale == 1 else logits.float() * self.logit_scale
