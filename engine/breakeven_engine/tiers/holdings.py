"""What an engine believes a store to hold, for routers and to spare the store repeated questions.

It may be wrong, since a store evicts unasked. Lookups always go to the store itself.
"""

from collections import OrderedDict
from collections.abc import Iterable
from time import monotonic

from breakeven_core.hashing import checkpoint_key
from breakeven_core.protocol import CacheLayout, TierState
from breakeven_engine.tiers.store import Room
from breakeven_engine.tiers.tier import Name, key_of

# A hot prefix is marked as used in the store at most this often.
FRESH_SECONDS = 10.0
# About 150 MiB. A larger store still hits, but routers hear only of its newest entries.
_MOST_KEYS = 1 << 20


class Holdings:
    def __init__(self, layout: CacheLayout, state: TierState, changes: dict[int, bool]) -> None:
        self._layout, self._state, self._changes = layout, state, changes
        self._fresh_until = OrderedDict[int, float]()
        self._pages = 0

    def keys(self) -> list[int]:
        return list(self._fresh_until)

    def resize(self, room: Room) -> None:
        self._state.used_blocks = room.used_bytes // self._layout.block_bytes
        self._state.capacity_blocks = room.total_bytes // self._layout.block_bytes

    def listed(self, keys: list[int]) -> None:
        self._add(keys[-_MOST_KEYS:], 0)

    def confirm(self, names: list[Name]) -> None:
        self._add(map(key_of, reversed(names)), monotonic() + FRESH_SECONDS)

    def forget(self, names: Iterable[Name]) -> None:
        """A block takes its checkpoint with it."""
        keys = list(map(key_of, names))
        for key in self._fresh_until.keys() & [*keys, *map(checkpoint_key, keys)]:
            self._remove(key)

    def stale_among(self, names: list[Name]) -> list[Name]:
        now, fresh_until = monotonic(), self._fresh_until
        return [name for name in names if fresh_until.get(key_of(name), 0) < now]

    def _add(self, keys: Iterable[int], fresh_until: float) -> None:
        held = self._fresh_until
        for key in keys:
            if held.pop(key, None) is None:
                self._changes[key] = True
                self._pages += self._size(key)
            held[key] = fresh_until
        while self._pages > self._state.capacity_blocks or len(held) > _MOST_KEYS:
            self._remove(next(iter(held)))

    def _remove(self, key: int) -> None:
        del self._fresh_until[key]
        self._changes[key] = False
        self._pages -= self._size(key)

    def _size(self, key: int) -> int:
        return self._layout.checkpoint_blocks if key & 1 else 1
