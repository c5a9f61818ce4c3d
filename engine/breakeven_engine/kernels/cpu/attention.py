"""Paged attention by gathering keys and values. The indices are worked out once per step."""

from collections.abc import Callable
from itertools import groupby
from typing import NamedTuple

import torch
from torch import Tensor

from breakeven_engine.kernels.cpu.pointwise import normalized
from breakeven_engine.kernels.inputs import FP8_MAX, Batch, HeadNorms

# Bounds the memory of one gather, and keeps it near the size of the processor's cache.
_GATHER_TOKENS = 16384

_flash: Callable[..., tuple[Tensor, Tensor]] = (
    torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default
)


class _Group(NamedTuple):
    """One prefill chunk, decodes of about one length, or the readers of shared keys."""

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
    _store(keys, rows, both[stored, heads:])
    _store(values, rows, v[stored])
    return both[:, :heads]


def attend(q: Tensor, batch: Batch, layer: int, scale: float, window: int) -> Tensor:
    """Causal attention over the cache. A `window` above 0 limits how many keys a query sees."""
    if ("groups", window) not in batch.memo:
        groups = _prefill_groups(batch, window), _decode_groups(batch, window), _readings(batch)
        batch.memo["groups", window] = groups
    prefills, decodes, readings = batch.memo["groups", window]
    caches, kv_heads = _layer_rows(batch, layer), batch.memory.geometry.kv_heads
    out = torch.empty(q.shape, dtype=q.dtype)

    def flash(queries: Tensor, group: _Group, causal: bool = False) -> tuple[Tensor, Tensor]:
        """Returns the log of each query's softmax mass as well."""
        rows, mask = group.kv_rows, group.mask
        k, v = (
            cache.index_select(0, rows.view(-1))
            .to(q.dtype)
            .unflatten(0, rows.shape)
            .transpose(1, 2)
            for cache in caches
        )
        bias = None if mask is None else mask.to(q.dtype)
        return _flash(queries, k, v, is_causal=causal, attn_mask=bias, scale=scale)

    for group in prefills:
        queries = q[None, group.tokens].transpose(1, 2)
        out[group.tokens] = flash(queries, group, group.mask is None)[0][0].transpose(0, 1)

    # In a decode, the query heads that share a KV head stand in for query positions.
    q, grouped = q.unflatten(1, (kv_heads, -1)), out.unflatten(1, (kv_heads, -1))
    log_masses = torch.empty(q.shape[:-1])
    for group in decodes:
        grouped[group.tokens], log_masses[group.tokens] = flash(q[group.tokens], group)
    for group in readings:
        queries = q[group.tokens].transpose(0, 1)
        part, log_mass = (
            result[0].unflatten(1, queries.shape[1:3]).transpose(0, 1)
            for result in flash(queries.flatten(1, 2)[None], group)
        )
        so_far = log_masses[group.tokens]
        share = (log_mass - so_far).sigmoid_()[..., None]
        grouped[group.tokens] = grouped[group.tokens].float().lerp_(part.float(), share).to(q.dtype)
        log_masses[group.tokens] = so_far.logaddexp(log_mass)
    return out


def _store(cache: Tensor, rows: Tensor, new: Tensor) -> None:
    if cache.dtype != new.dtype:  # fp8, which torch cannot index
        cache = cache.view(torch.uint8)
        new = new.clamp(-FP8_MAX, FP8_MAX).to(torch.float8_e4m3fn).view(torch.uint8)
    cache.index_copy_(0, rows, new)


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


def _bias(visible: Tensor) -> Tensor:
    return torch.where(visible, 0, -torch.inf)


def _decode_groups(batch: Batch, window: int) -> list[_Group]:
    ends = batch.decodes[:, 1].long()
    spans = ends.clamp(max=window) if window else ends - batch.decodes[:, 4]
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
            mask = None if visible.all() else _bias(visible)[:, None, None]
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
                mask = _bias(visible & (keys > queries - window) if window else visible)
            rows = _gather_rows(batch, torch.tensor([table_row]), keys[None])
            groups.append(_Group(slice(first, first + count), rows, mask))
    return groups


def _readings(batch: Batch) -> list[_Group]:
    return [
        _Group(
            batch.readers[first_reader : first_reader + readers].long(),
            _gather_rows(batch, torch.tensor([table_row]), torch.arange(first, end)[None]),
            None,
        )
        for table_row, first, end, first_reader, readers, _ in batch.readings.tolist()
        if readers
    ]
