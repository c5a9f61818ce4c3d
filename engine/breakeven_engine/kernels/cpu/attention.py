"""Paged attention by gathering keys and values. The indices are worked out once per step."""

from itertools import groupby
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from breakeven_engine.kernels.cpu.pointwise import normalized
from breakeven_engine.kernels.inputs import Batch, HeadNorms

# Bounds the memory of one gather, and keeps it near the size of the processor's cache.
_GATHER_TOKENS = 16384


class _Group(NamedTuple):
    """Decodes of about one length, or one prefill chunk."""

    tokens: Tensor | slice
    kv_rows: Tensor
    mask: Tensor | None


def rotate_and_store(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    norms: HeadNorms | None,
    rotation: Tensor | None,
    batch: Batch,
    layer: int,
) -> Tensor:
    """Norms and rotates [tokens, heads, dim] `q` and `k`, caches `k` and `v`, and returns `q`.

    `rotation` is [tokens, 2, n]: cosines and sines for the first 2n channels of each head.
    """
    both = torch.cat((q, k), dim=1).float()
    heads = q.shape[1]
    if norms:
        both = normalized(both, norms.eps)
        both[:, :heads] *= norms.query
        both[:, heads:] *= norms.key
    if rotation is not None:
        half = rotation.shape[-1]
        cos, sin = rotation[:, :1], rotation[:, 1:]
        a, b = both[..., :half], both[..., half : 2 * half]
        both[..., : 2 * half] = torch.cat((a * cos - b * sin, b * cos + a * sin), dim=-1)
    both = both.to(q.dtype)

    if "stores" not in batch.memo:
        stored = (batch.kv_slots >= 0).nonzero()[:, 0]
        slots = batch.kv_slots[stored].long()
        size = batch.memory.geometry.block_size
        everything = len(stored) == len(batch.kv_slots)
        rows = _kv_rows(batch, slots // size, slots % size)
        batch.memo["stores"] = slice(None) if everything else stored, rows
    stored, rows = batch.memo["stores"]
    keys, values = _layer_rows(batch, layer)
    keys.index_copy_(0, rows, both[stored, heads:])
    values.index_copy_(0, rows, v[stored])
    return both[:, :heads]


def attend(q: Tensor, batch: Batch, layer: int, scale: float, window: int) -> Tensor:
    """Causal attention over the cache. A `window` above 0 limits how many keys a query sees."""
    if ("groups", window) not in batch.memo:
        batch.memo["groups", window] = [
            *_decode_groups(batch, window),
            *_prefill_groups(batch, window),
        ]
    keys, values = _layer_rows(batch, layer)
    out = torch.empty(q.shape, dtype=q.dtype)
    for tokens, rows, mask in batch.memo["groups", window]:
        k, v = (
            part.index_select(0, rows.view(-1)).unflatten(0, rows.shape).transpose(1, 2)
            for part in (keys, values)
        )
        if isinstance(tokens, slice):
            queries = q[None, tokens].transpose(1, 2)
            out[tokens] = scaled_dot_product_attention(
                queries, k, v, mask, is_causal=mask is None, scale=scale, enable_gqa=True
            )[0].transpose(0, 1)
        else:  # the query heads that share a KV head stand in for query positions
            queries = q[tokens].unflatten(1, (k.shape[1], -1))
            out[tokens] = scaled_dot_product_attention(queries, k, v, mask, scale=scale).flatten(
                1, 2
            )
    return out


def _layer_rows(batch: Batch, layer: int) -> tuple[Tensor, Tensor]:
    geometry = batch.memory.geometry
    rows = batch.memory.kv.view(-1, geometry.kv_heads, geometry.head_dim)
    return rows[2 * layer * geometry.block_size :], rows[(2 * layer + 1) * geometry.block_size :]


def _kv_rows(batch: Batch, pages: Tensor, offsets: Tensor) -> Tensor:
    geometry = batch.memory.geometry
    return pages.long() * (2 * geometry.kv_layers * geometry.block_size) + offsets


def _gather_rows(batch: Batch, table_rows: Tensor, positions: Tensor) -> Tensor:
    size = batch.memory.geometry.block_size
    pages = batch.memory.page_table[table_rows[:, None], positions // size]
    return _kv_rows(batch, pages, positions % size)


def _bias(visible: Tensor, batch: Batch) -> Tensor:
    return torch.where(visible, 0, -torch.inf).to(batch.memory.geometry.dtype)


def _decode_groups(batch: Batch, window: int) -> list[_Group]:
    ends = batch.decodes[:, 1].long()
    spans = ends.clamp(max=window) if window else ends
    sizes = spans.tolist()
    live = sorted((i for i, size in enumerate(sizes) if size), key=sizes.__getitem__)
    groups = []
    for bits, alike in groupby(live, key=lambda i: max(sizes[i].bit_length(), 8)):
        for tokens in torch.tensor(list(alike)).split(max(_GATHER_TOKENS >> bits, 1)):
            end, span = ends[tokens, None], spans[tokens, None]
            positions = end - span + torch.arange(int(span.max()))
            # Padding rereads the last key: what lies beyond it may be NaN, which no mask hides.
            rows = _gather_rows(batch, batch.decodes[tokens, 0], positions.minimum(end - 1))
            visible = positions < end
            mask = None if visible.all() else _bias(visible, batch)[:, None, None]
            groups.append(_Group(tokens, rows, mask))
    return groups


def _prefill_groups(batch: Batch, window: int) -> list[_Group]:
    groups = []
    for table_row, first, count, start, *_ in batch.prefills.tolist():
        if count:
            keys = torch.arange(max(start - window + 1, 0) if window else 0, start + count)
            mask = None
            if start or window:
                queries = torch.arange(start, start + count)[:, None]
                visible = keys <= queries
                mask = _bias(visible & (keys > queries - window) if window else visible, batch)
            rows = _gather_rows(batch, torch.tensor([table_row]), keys[None])
            groups.append(_Group(slice(first, first + count), rows, mask))
    return groups
