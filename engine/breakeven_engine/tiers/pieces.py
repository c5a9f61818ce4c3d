"""Entries travel to and from a store in pieces: a run of blocks, or one checkpoint."""

from collections.abc import Iterable, Sequence
from itertools import islice, repeat, takewhile

from breakeven_core.protocol import CacheLayout
from breakeven_engine.tiers.store import Addresses, Entry
from breakeven_engine.tiers.tier import Buffer, Mover, Name, is_state

_PIECE_BYTES = 2 << 20
_MOST_BLOCKS = 256


class Pieces:
    def __init__(self, layout: CacheLayout, mover: Mover, addresses: Addresses) -> None:
        self.addresses = addresses
        self._layout, self._mover = layout, mover
        self._blocks = min(max(_PIECE_BYTES // layout.block_bytes, 1), _MOST_BLOCKS)

    def first(self, names: Sequence[Name], start: int = 0) -> list[Name]:
        blocks = takewhile(lambda name: not is_state(name), islice(names, start, None))
        return list(islice(blocks, self._blocks)) or [names[start]]

    def stage(
        self, names: list[Name], stamps: Iterable[int] | None = None
    ) -> tuple[Buffer, list[Entry]]:
        """Host memory for a piece, and each entry's part of it."""
        width = self._layout.checkpoint_blocks if is_state(names[0]) else 1
        buffer = self._mover.buffer(width * len(names))
        parts = buffer.reshape(len(names), -1)
        return buffer, list(map(Entry, map(self.addresses.of, names), parts, stamps or repeat(0)))
