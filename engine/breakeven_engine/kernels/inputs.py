"""What kernels read besides activations: the pool's layout, and the step's tables."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from breakeven_engine.sequence import MAX_SAVES

# Prefill kernels take a chunk's tokens in tiles of this many.
TILE = 128
# A reading of shared keys serves this many query heads, and is cut into at most this many parts.
SHARED_QUERIES = 64
MOST_SHARED_PARTS = 32
# The convolution sees a token and the three before it.
CONV_HISTORY = 3
# Keys and values are stored unscaled, and saturate here.
FP8_MAX = 448.0


@dataclass(frozen=True)
class Geometry:
    """A page is [kv_layers, 2, block_size, kv_heads, head_dim], or rows of fp32 state."""

    block_size: int
    kv_layers: int
    heads: int
    kv_heads: int
    head_dim: int
    dtype: torch.dtype
    state_rows: int
    state_row_floats: int

    @property
    def layer_elements(self) -> int:
        return 2 * self.block_size * self.kv_heads * self.head_dim

    @property
    def page_elements(self) -> int:
        return self.kv_layers * self.layer_elements

    @property
    def page_bytes(self) -> int:
        return self.page_elements * self.dtype.itemsize

    @property
    def rows_per_page(self) -> int:
        return self.page_bytes // (4 * self.state_row_floats)

    @property
    def state_pages(self) -> int:
        return -(-self.state_rows // self.rows_per_page)


class Memory:
    """The pool, and the tables that say which pages each sequence and each state slot has."""

    def __init__(
        self, geometry: Geometry, pages: int, rows: int, row_pages: int, device: torch.device
    ) -> None:
        self.geometry = geometry
        self.kv = torch.empty(pages * geometry.page_elements, dtype=geometry.dtype, device=device)
        self.layer_rows = [
            self.kv[layer * geometry.layer_elements :].view(-1, geometry.head_dim)
            for layer in range(geometry.kv_layers)
        ]
        self.states = self.kv.view(torch.float32).view(-1, geometry.state_row_floats)
        slots = max(pages // geometry.state_pages, 1) if geometry.state_pages else 0
        # One tensor, so that one scatter updates both.
        self.slot_table_start = -(-rows * row_pages // 4) * 4  # keeps 16-byte alignment
        size = self.slot_table_start + slots * geometry.state_pages
        self.tables = torch.zeros(size, dtype=torch.int32, device=device)
        self.page_table = self.tables[: rows * row_pages].view(rows, row_pages)
        self.slot_table = self.tables[self.slot_table_start :].view(slots, geometry.state_pages)


class BatchShape(NamedTuple):
    """Room, not use: a CUDA graph serves every batch that fits its shape."""

    tokens: int
    decodes: int
    prefills: int
    readings: int = 0

    def table_shapes(self) -> list[tuple[int, ...]]:
        """Of `Batch`'s tables, in the order of its fields."""
        tiles = self.tokens // TILE + self.prefills if self.prefills else 0
        return [
            (self.tokens,),
            (self.tokens,),
            (self.tokens,),
            (self.decodes, 6),
            (self.prefills, 6),
            (self.prefills, MAX_SAVES, 2),
            (tiles, 2),
            (self.readings, 6),
            (self.decodes if self.readings else 0,),
        ]


class HostChunk(NamedTuple):
    row: int
    first_token: int
    tokens: int
    first_position: int


@dataclass
class Batch:
    """One step as int32 tables. Decode `i` is token `i`; the prefills' tokens follow."""

    memory: Memory
    token_ids: Tensor
    """A negative id is the complement of an index into the last step's samples."""
    positions: Tensor
    kv_slots: Tensor
    """page × block size + offset, or −1 to write nothing."""
    decodes: Tensor
    """(page table row, length, source slot, target slot, shared keys, parts of those). Length 0 is
    padding."""
    prefills: Tensor
    """(page table row, first token, tokens, first position, source slot, saves). 0 tokens is
    padding, and source slot −1 is the zero state."""
    saves: Tensor
    """Per prefill, (tokens consumed, slot) in order. The last is at the chunk's end."""
    tiles: Tensor
    """(prefill, offset in its chunk). Prefill −1 is padding."""
    readings: Tensor
    """Of shared keys: (page table row, first key, end key, first reader, readers, part). No
    readers is padding."""
    readers: Tensor
    """The decodes that each reading serves."""
    chunks: list[HostChunk] | None = field(default=None, init=False)
    """The prefills as the host knows them. None in a CUDA graph, which must not depend on it."""
    memo: dict[Any, Any] = field(default_factory=dict, init=False)
    """Whatever one layer works out that the others can use."""


class HeadNorms(NamedTuple):
    query: Tensor
    key: Tensor
    eps: float


class Recurrence(NamedTuple):
    """A layer's rule `S ← exp(step × decay) S + u kᵀ`, `y = S q`, with `S` as [value, key].

    `step` is `softplus(dt + step_bias)` within `step_limits`. In Mamba-2, `u = step × v` and
    `y` gains `skip × v`. In the gated delta rule, `u = beta × (v − S k)` on unit-length q and k.
    """

    decay: Tensor
    step_bias: Tensor
    skip: Tensor | None
    step_limits: tuple[float, float]
    first_row: int
    """Where the layer's [heads × value, key] state begins in a slot."""
