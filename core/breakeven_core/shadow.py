"""The shadow cache: what a model's engines would hit, whether or not they are caching.

It is one LRU cache with the capacity of the whole fleet, and holds block keys in place of KV. Keys
are chained, so a prompt's blocks are stored as a few *runs*, at eight bytes a block. That is exact
until it outgrows its memory. It then keeps only the keys below a threshold (SHARDS, FAST '15), and
scales the sampled *misses* against the exact total, because a few hot blocks decide the hits.
"""

from collections import OrderedDict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from breakeven_core.hashing import checkpoint_key
from breakeven_core.protocol import CacheLayout
from breakeven_core.reuse import planned_checkpoints, resumable_blocks, reusable_blocks

Keys: TypeAlias = NDArray[np.uint64]

MAX_BYTES = 32 << 20
_KEY = np.dtype("<u8")
_ENTRY_BYTES = 360  # an entry, and its places in two tables


class Hit(NamedTuple):
    """A request's hit. Once blocks are sampled, only sums over many requests are meaningful."""

    tokens: float
    squares: float
    """Stands in for `tokens ** 2`, which prices attention, and which sampling would bias."""
    variance: float = 0
    """Of `tokens`, from sampling."""


@dataclass(slots=True, eq=False)
class _Entry:
    """A run of consecutive sampled blocks, or a checkpoint if it has no keys."""

    first: int
    keys: bytes = b""


class ShadowCache:
    """`layout.capacity_blocks` is the total of all engines, and may change with `resize`."""

    def __init__(self, layout: CacheLayout, max_bytes: int = MAX_BYTES) -> None:
        self._block_size = layout.block_size
        self._checkpoint_blocks = layout.checkpoint_blocks
        self._capacity = layout.capacity_blocks
        self._max_bytes = max_bytes
        self._by_first: dict[int, _Entry] = {}
        self._by_age: OrderedDict[_Entry, None] = OrderedDict()
        self._sampled_blocks = 0
        self._checkpoints = 0
        self.stride = 1
        """One block in this many is kept."""
        self.turnover = 0.0
        """How many times its capacity has been written to it."""

    @property
    def used_blocks(self) -> int:
        return self._sampled_blocks * self.stride + self._checkpoints * self._checkpoint_blocks

    @property
    def memory_bytes(self) -> int:
        return self._sampled_blocks * _KEY.itemsize + len(self._by_age) * _ENTRY_BYTES

    def resize(self, capacity_blocks: int) -> None:
        self._capacity = capacity_blocks
        self._evict()

    def serve(self, keys: bytes, prompt_tokens: int, resume_points: Iterable[int] = ()) -> Hit:
        """Looks a request up, then stores it. `keys` are those of a `ServedRequest`."""
        blocks = np.frombuffer(keys, _KEY)
        reusable = max(0, min(reusable_blocks(prompt_tokens, self._block_size), len(blocks)))
        places = np.flatnonzero(self._in_sample(blocks))
        used_before = self.used_blocks
        path, found = self._store(blocks[places])
        missed = places[found:][places[found:] < reusable]
        if self._checkpoint_blocks:
            # The blocks between the last sampled hit and the first sampled miss may be cached.
            at_least = min(int(places[found - 1]) + 1, reusable) if found else 0
            at_most = int(missed[0]) if len(missed) else reusable
            hit = self._resume(blocks.tolist(), prompt_tokens, resume_points, at_least, at_most)
        else:
            hit = self._scale_misses(missed, reusable)
        for entry in reversed(path):  # so that a leaf is older than its parents
            self._by_age.move_to_end(entry)
        self.turnover += (self.used_blocks - used_before) / max(self._capacity, 1)
        self._evict()
        while self.memory_bytes > self._max_bytes:
            self._shrink()
        return hit

    def _in_sample(self, keys: Keys) -> NDArray[np.bool_]:
        return keys <= np.uint64((1 << 64) // self.stride - 1)

    def _store(self, keys: Keys) -> tuple[list[_Entry], int]:
        """The runs that now hold `keys`, and how many of the keys were there before."""
        path, found = [], 0
        while found < len(keys) and (run := self._by_first.get(int(keys[found]))):
            held = np.frombuffer(run.keys, _KEY)
            wanted = keys[found : found + len(held)]
            shared = int(np.count_nonzero(held[: len(wanted)] == wanted))
            if shared < len(held):
                # The tail keeps the run's age, and the head is about to be touched.
                run.first, run.keys = int(held[shared]), held[shared:].tobytes()
                self._by_first[run.first] = run
                run = self._add(int(held[0]), held[:shared].tobytes())
            path.append(run)
            found += shared
        if found < len(keys):
            path.append(self._add(int(keys[found]), keys[found:].tobytes()))
            self._sampled_blocks += len(keys) - found
        return path, found

    def _add(self, first: int, keys: bytes = b"") -> _Entry:
        entry = self._by_first[first] = _Entry(first, keys)
        self._by_age[entry] = None
        return entry

    def _scale_misses(self, missed: NDArray[np.intp], reusable: int) -> Hit:
        size, stride = self._block_size, self.stride
        blocks = reusable - stride * len(missed)
        squares = reusable**2 - stride * (2 * int(missed.sum()) + len(missed))
        return Hit(blocks * size, squares * size**2, len(missed) * stride * (stride - 1) * size**2)

    def _resume(
        self, keys: list[int], prompt_tokens: int, points: Iterable[int], matched: int, limit: int
    ) -> Hit:
        """Checkpoints are never sampled: there are few, and each decides a whole hit."""
        resumed = resumable_blocks(keys, limit, self._by_first)
        planned = planned_checkpoints(prompt_tokens, points, self._block_size, matched, resumed)
        for place in (resumed, *planned, len(keys)):
            if 0 < place <= len(keys):
                key = checkpoint_key(keys[place - 1])
                if key not in self._by_first:
                    self._add(key)
                    self._checkpoints += 1
                self._by_age.move_to_end(self._by_first[key])
        tokens = resumed * self._block_size
        return Hit(tokens, tokens**2)

    def _evict(self) -> None:
        while (excess := self.used_blocks - self._capacity) > 0:
            oldest = next(iter(self._by_age))
            blocks = -(-excess // self.stride)
            if blocks * _KEY.itemsize < len(oldest.keys):
                oldest.keys = oldest.keys[: -blocks * _KEY.itemsize]
                self._sampled_blocks -= blocks
            else:
                self._remove(oldest)

    def _remove(self, entry: _Entry) -> None:
        del self._by_age[entry]
        self._by_first.pop(entry.first, None)
        self._sampled_blocks -= len(entry.keys) // _KEY.itemsize
        self._checkpoints -= not entry.keys

    def _shrink(self) -> None:
        """Halves the sample, unless it is checkpoints that fill the memory."""
        if self._checkpoints * _ENTRY_BYTES > self._max_bytes // 2:
            self._remove(next(iter(self._by_age)))
            return
        self.stride *= 2
        for run in [entry for entry in self._by_age if entry.keys]:
            held = np.frombuffer(run.keys, _KEY)
            kept = held[self._in_sample(held)]
            if len(kept):
                self._by_first.pop(run.first, None)
                run.first, run.keys = int(kept[0]), kept.tobytes()
                self._by_first[run.first] = run
                self._sampled_blocks -= len(held) - len(kept)
            else:
                self._remove(run)
