"""Paged attention by gathering keys and values. The indices are worked out once per step."""

from collections.abc import Callable
from itertools import groupby
from typing import NamedTuple

import torch
from torch import Tensor

from breakeven_engine.kernels.cpu.pointwise import normalized
from breakeven_engine.kernels.cpu.products import causal, unmasked
from breakeven_engine.kernels.inputs import FP8_MAX, Batch, HeadNorms

# Bounds the memory of one gather, and keeps it near the size of the processor's cache.
_GATHER_TOKENS = 16384
# With fewer pairs of query and key, one call to flash attention beats several matrix products.
_LEAST_PRODUCT_PAIRS = 50_000

_flash: Callable[..., tuple[Tensor, Tensor]] = (
    torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default
)


class _Group(NamedTuple):
    """One prefill chunk, decodes of about one length, or the readers of shared keys."""

    tokens: Tensor | slice
    rows: Tensor
    """In a layer's rows, as [sequences, keys and values, KV heads, keys] made flat."""
    sequences: int
    mask: Tensor | None
    by_products: bool = False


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
    heads, kv_heads = q.shape[1], k.shape[1]
    qkv = torch.cat((q, k, v), dim=1)
    both = qkv[:, :-kv_heads]
    if norms or rotation is not None:
        exact = both.float()
        if norms:
            exact = normalized(exact, norms.eps)
            exact[:, :heads] *= norms.query
            exact[:, heads:] *= norms.key
        both.copy_(exact if rotation is None else _rotated(exact, rotation, batch))

    if "stores" not in batch.memo:
        stored = (batch.kv_slots >= 0).nonzero()[:, 0]
        slots = batch.kv_slots[stored].long()
        size = batch.memory.geometry.block_size
        rows = _head_rows(batch, _kv_rows(batch, slots // size, slots % size)[:, None])
        batch.memo["stores"] = (
            None if len(stored) == len(batch.kv_slots) else stored,
            rows.flatten(),
        )
    stored, rows = batch.memo["stores"]
    queries, new = qkv.split_with_sizes((heads, 2 * kv_heads), dim=1)
    _store(
        batch.memory.layer_rows[layer], rows, (new if stored is None else new[stored]).flatten(0, 1)
    )
    return queries


def _rotated(x: Tensor, rotation: Tensor, batch: Batch) -> Tensor:
    """May overwrite `x`."""
    half = rotation.shape[-1]
    if "turn" not in batch.memo:
        cos, sin = rotation.split(1, dim=1)
        batch.memo["turn"] = torch.cat((cos, cos), -1), torch.cat((-sin, sin), -1)
    cos, sin = batch.memo["turn"]
    turning = x if 2 * half == x.shape[-1] else x[..., : 2 * half]
    partners = turning.roll(half, -1)
    turning.mul_(cos).addcmul_(partners, sin)
    return x


def attend(q: Tensor, batch: Batch, layer: int, scale: float, window: int) -> Tensor:
    """Causal attention over the cache. A `window` above 0 limits how many keys a query sees."""
    if ("groups", window) not in batch.memo:
        groups = _prefill_groups(batch, window), _decode_groups(batch, window), _readings(batch)
        batch.memo["groups", window] = groups
    prefills, decodes, readings = batch.memo["groups", window]
    cache, kv_heads = batch.memory.layer_rows[layer], batch.memory.geometry.kv_heads

    def gather(group: _Group) -> tuple[Tensor, Tensor]:
        """Keys and values, as [sequences, KV heads, keys, dim]."""
        found = cache.index_select(0, group.rows)
        found = found if found.dtype == q.dtype else found.to(q.dtype)
        keys, values = found.view(group.sequences, 2, kv_heads, -1, q.shape[2]).unbind(1)
        return keys, values

    # In a decode, the query heads that share a KV head stand in for query positions.
    grouped = q.unflatten(1, (kv_heads, -1))
    if not (prefills or readings) and decodes and decodes[0].sequences == len(q):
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
        part, log_mass = unmasked(grouped[group.tokens], *gather(group), scale)
        so_far = log_masses[group.tokens]
        share = (log_mass - so_far).sigmoid_()[..., None]
        out[group.tokens] = out[group.tokens].float().lerp_(part, share).to(q.dtype)
        log_masses[group.tokens] = so_far.logaddexp(log_mass)
    out = out.view(q.shape)
    for group in prefills:
        if group.by_products:
            out[group.tokens] = causal(grouped[group.tokens], *gather(group), scale).flatten(1, 2)
            continue
        queries, mask = q[None, group.tokens].transpose(1, 2), group.mask
        attended, _ = _flash(
            queries, *gather(group), is_causal=mask is None, attn_mask=mask, scale=scale
        )
        out[group.tokens] = attended[0].transpose(0, 1)
    return out


def _store(cache: Tensor, rows: Tensor, new: Tensor) -> None:
    if cache.dtype != new.dtype:  # fp8, which torch cannot index
        cache = cache.view(torch.uint8)
        new = new.clamp(-FP8_MAX, FP8_MAX).to(torch.float8_e4m3fn).view(torch.uint8)
    cache.index_copy_(0, rows, new)


def _kv_rows(batch: Batch, pages: Tensor, offsets: Tensor) -> Tensor:
    geometry = batch.memory.geometry
    return pages.long() * (2 * geometry.kv_layers * geometry.block_size) + offsets


def _gather_rows(batch: Batch, table_rows: Tensor, positions: Tensor) -> Tensor:
    size = batch.memory.geometry.block_size
    pages = batch.memory.page_table[table_rows[:, None], positions // size]
    return _head_rows(batch, _kv_rows(batch, pages, positions % size)).flatten()


def _head_rows(batch: Batch, token_rows: Tensor) -> Tensor:
    """[sequences, keys] → [sequences, keys and values, KV heads, keys]."""
    size, heads = batch.memory.geometry.block_size, batch.memory.geometry.kv_heads
    offsets = torch.tensor([0, size * heads])[:, None] + torch.arange(heads)
    return token_rows[:, None, None] * heads + offsets[..., None]


def _selection(indices: Tensor) -> Tensor | slice:
    """A slice where that does, which needs no copy."""
    first, count = int(indices[0]), len(indices)
    whole = torch.equal(indices, torch.arange(first, first + count))
    return slice(first, first + count) if whole else indices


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
            groups.append(_Group(_selection(tokens), rows, len(tokens), mask))
    return groups


def _prefill_groups(batch: Batch, window: int) -> list[_Group]:
    groups = []
    for table_row, first, count, start, *_ in batch.prefills.tolist():
        if count:
            keys = torch.arange(max(start - window + 1, 0) if window else 0, start + count)
            mask = None
            by_products = not window and count * (start + count / 4) > _LEAST_PRODUCT_PAIRS
            if (start or window) and not by_products:
                queries = torch.arange(start, start + count)[:, None]
                visible = keys <= queries
                mask = _bias(visible & (keys > queries - window) if window else visible)
            rows = _gather_rows(batch, torch.tensor([table_row]), keys[None])
            groups.append(_Group(slice(first, first + count), rows, 1, mask, by_products))
    return groups


def _readings(batch: Batch) -> list[_Group]:
    return [
        _Group(
            _selection(batch.readers[first_reader : first_reader + readers].long()),
            _gather_rows(batch, torch.tensor([table_row]), torch.arange(first, end)[None]),
            1,
            None,
        )
        for table_row, first, end, first_reader, readers, _ in batch.readings.tolist()
        if readers
    ]
