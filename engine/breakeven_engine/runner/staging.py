"""A plan as one array of int32, so that a step needs one copy to the device."""

import math
from collections.abc import Mapping
from typing import NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from breakeven_engine.kernels.inputs import (
    MOST_SHARED_PARTS,
    SHARED_QUERIES,
    TILE,
    BatchShape,
    Geometry,
    HostChunk,
    Memory,
)
from breakeven_engine.sequence import Plan, Sequence

Ints = NDArray[np.int32]
Flat = TypeVar("Flat", Ints, Tensor)


class Reading(NamedTuple):
    """One pass over shared keys, for several decodes."""

    readers: list[int]
    first_key: int
    end_key: int
    part: int


def _padded(shape: tuple[int, ...]) -> int:
    """Triton compiles a kernel anew for a pointer that is not 16-byte aligned."""
    return -(-math.prod(shape) // 4) * 4


def staged_size(shape: BatchShape) -> int:
    return sum(map(_padded, shape.table_shapes()))


def tables_in(flat: Flat, shape: BatchShape) -> list[Flat]:
    tables, start = [], 0
    for table in shape.table_shapes():
        tables.append(flat[start : start + math.prod(table)].reshape(table))
        start += _padded(table)
    return tables


def host_chunks(flat: Ints, shape: BatchShape) -> list[HostChunk]:
    return [HostChunk(*row[:4]) for row in tables_in(flat, shape)[4].tolist()]


def shared_readings(plan: Plan, geometry: Geometry, programs: int) -> list[Reading]:
    """Cuts the plan's shared prefixes into about enough pieces to occupy `programs` programs."""
    at_once = max(SHARED_QUERIES // (geometry.heads // geometry.kv_heads), 1)
    if not programs:  # a CPU takes each group whole
        at_once = len(plan.decodes)
    teams = [
        (group.members[first : first + at_once], group.tokens)
        for group in plan.shared
        for first in range(0, len(group.members), at_once)
    ]
    even_share = sum(tokens for _, tokens in teams) * geometry.kv_heads // max(programs, 1)
    readings = []
    for readers, tokens in teams:
        span = -(-max(even_share, -(-tokens // MOST_SHARED_PARTS), 256) // 64) * 64
        for part, first in enumerate(range(0, tokens, span)):
            readings.append(Reading(readers, first, min(first + span, tokens), part))
    return readings


def stage(
    plan: Plan,
    shared: list[Reading],
    shape: BatchShape,
    block_size: int,
    last_samples: Mapping[Sequence, int],
) -> Ints:
    """Fills the tables that `Batch` describes, padded to `shape`."""
    flat = np.zeros(staged_size(shape), np.int32)
    token_ids, positions, kv_slots, decodes, prefills, saves, tiles, readings, readers = tables_in(
        flat, shape
    )
    kv_slots[:] = tiles[:] = -1

    first = len(plan.decodes)
    if first:
        values: list[int] = []
        for chunk in plan.decodes:
            sequence, position = chunk.sequence, chunk.start
            known = position < len(sequence.tokens)
            token = sequence.tokens[position] if known else ~last_samples[sequence]
            kv_slot = sequence.pages[position // block_size] * block_size + position % block_size
            values += token, position, kv_slot
            values += sequence.row, chunk.end, chunk.source_slot, sequence.slot
        columns = np.array(values, np.int32).reshape(first, -1)
        token_ids[:first], positions[:first], kv_slots[:first] = columns[:, :3].T
        decodes[:first, :4] = columns[:, 3:]

    listed = 0
    for index, (members, first_key, end_key, part) in enumerate(shared):
        if not part:
            readers[listed : listed + len(members)] = members
            listed += len(members)
        row = plan.decodes[members[0]].sequence.row
        readings[index] = row, first_key, end_key, listed - len(members), len(members), part
        if index + 1 == len(shared) or not shared[index + 1].part:
            decodes[members, 4:] = end_key, part + 1

    by_length = []
    for index, chunk in enumerate(plan.prefills):
        sequence, start, count = chunk.sequence, chunk.start, chunk.end - chunk.start
        tokens = slice(first, first + count)
        token_ids[tokens] = sequence.tokens[start : chunk.end]
        positions[tokens] = places = np.arange(start, chunk.end)
        pages = np.array(sequence.pages[start // block_size : (chunk.end - 1) // block_size + 1])
        slots = pages[places // block_size - start // block_size] * block_size + places % block_size
        kv_slots[tokens] = np.where(places < sequence.shared_tokens, -1, slots)
        states = [*(chunk.saves or ()), (chunk.end, sequence.slot)]
        saves[index, : len(states)] = [(position - start, slot) for position, slot in states]
        prefills[index] = sequence.row, first, count, start, chunk.source_slot, len(states)
        by_length += [(start + offset, index, offset) for offset in range(0, count, TILE)]
        first += count
    if by_length:  # the tiles with most keys to read start first
        tiles[: len(by_length)] = [tile[1:] for tile in sorted(by_length, reverse=True)]
    return flat


def table_updates(plan: Plan, memory: Memory) -> Ints | None:
    """[2, n]: the places in `memory.tables` that this plan changes, and their pages."""
    places: list[int] = []
    pages: list[int] = []
    row_pages = memory.page_table.shape[1]
    for chunk in (*plan.decodes, *plan.prefills):
        sequence = chunk.sequence
        if sequence.uploaded_pages < len(sequence.pages):
            row = sequence.row * row_pages
            places += range(row + sequence.uploaded_pages, row + len(sequence.pages))
            pages += sequence.pages[sequence.uploaded_pages :]
            sequence.uploaded_pages = len(sequence.pages)
    for slot, slot_pages in plan.new_slots.items():
        start = memory.slot_table_start + slot * len(slot_pages)
        places += range(start, start + len(slot_pages))
        pages += slot_pages
    return np.array((places, pages), np.int32) if places else None
