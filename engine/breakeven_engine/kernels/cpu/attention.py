"""Paged attention by gathering keys and values. The indices are worked out once per step."""

import math
from collections.abc import Callable
from itertools import groupby
from typing import NamedTuple

import torch
from torch import Tensor

from breakeven_engine.kernels.cpu.linear import multiply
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
        if "turn" not in batch.memo:
            cos, sin = rotation.split(1, dim=1)
            batch.memo["turn"] = torch.cat((cos, cos), -1), torch.cat((-sin, sin), -1)
        cos, sin = batch.memo["turn"]
        turning = both[..., : 2 * half]
        partners = turning.roll(half, -1)
        turning.mul_(cos).addcmul_(partners, sin)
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

    def gather(group: _Group) -> list[Tensor]:
        """Keys and values, as [sequences, KV heads, keys, dim]."""
        rows = group.kv_rows
        parts = (cache.index_select(0, rows.view(-1)) for cache in caches)
        return [part.to(q.dtype).view(*rows.shape, kv_heads, -1).transpose(1, 2) for part in parts]

    # In a decode, the query heads that share a KV head stand in for query positions.
    grouped = q.unflatten(1, (kv_heads, -1))
    if not (prefills or readings) and len(decodes[0].kv_rows if decodes else ()) == len(q):
        return _flash(grouped, *gather(decodes[0]), attn_mask=decodes[0].mask, scale=scale)[
            0
        ].reshape(q.shape)
    out = torch.empty(grouped.shape, dtype=q.dtype)
    log_masses = torch.empty(grouped.shape[:-1])
    for group in decodes:
        out[group.tokens], log_masses[group.tokens] = _flash(
            grouped[group.tokens], *gather(group), attn_mask=group.mask, scale=scale
        )
    for group in readings:
        part, log_mass = _read_shared(grouped[group.tokens].float() * scale, *gather(group))
        so_far = log_masses[group.tokens]
        share = (log_mass - so_far).sigmoid_()[..., None]
        out[group.tokens] = out[group.tokens].float().lerp_(part, share).to(q.dtype)
        log_masses[group.tokens] = so_far.logaddexp(log_mass)
    out = out.view(q.shape)
    for group in prefills:
        queries, mask = q[None, group.tokens].transpose(1, 2), group.mask
        attended, _ = _flash(
            queries, *gather(group), is_causal=mask is None, attn_mask=mask, scale=scale
        )
        out[group.tokens] = attended[0].transpose(0, 1)
    return out


def _read_shared(q: Tensor, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
    """All readers as one matrix per KV head, which beats flash attention's small blocks.

    Returns the log of each query's softmax mass as well.
    """
    by_head = (q * math.log2(math.e)).transpose(0, 1).flatten(1, 2)  # exp2 is four times as fast
    keys = keys[0].to(torch.float32, memory_format=torch.contiguous_format)
    scores = torch.stack(list(map(multiply, by_head, keys)))
    peaks = scores.amax(-1, keepdim=True)
    masses = scores.sub_(peaks).exp2_().sum(-1, keepdim=True)
    out = (scores.to(values.dtype) @ values[0]) / masses
    out, log_masses = (
        x.unflatten(1, (len(q), -1)).transpose(0, 1)
        for x in (out, peaks * math.log(2) + masses.log())
    )
    return out, log_masses[..., 0]


def _store(cache: Tensor, rows: Tensor, new: Tensor) -> None:
    if cache.dtype != new.dtype:  # fp8, which torch cannot index
        cache = cache.view(torch.uint8)
        new = new.clamp(-FP8_MAX, FP8_MAX).to(torch.float8_e4m3fn).view(torch.uint8)
    cache.index_copy_(0, rows, new)


def _layer_rows(batch: Batch, layer: int) -> tuple[Tensor, Tensor]:
    """Views of the pool in which `_kv_rows` finds the layer's keys and values."""
    size, rows = batch.memory.geometry.block_size, batch.memory.token_rows
    return rows[2 * layer * size :], rows[(2 * layer + 1) * size :]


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
        for tokens in torch.tensor(sorted(alike)).split(max(_GATHER_TOKENS >> bits, 1)):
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
