"""The shadow cache: what an engine would hit, whether or not it is caching.

It has the engine's capacity and order of eviction, and holds block keys in place of KV. Keys are
chained, so a prompt's blocks are stored as a few *runs*, at eight bytes a block. That is exact
until it outgrows its memory. It then keeps only the keys below a threshold (SHARDS, FAST '15), and
scales the sampled *misses* against the exact total, because a few hot blocks decide the hits.
"""

import heapq
import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from breakeven_core.eviction import LOWEST_RANK, EvictionOrder, density_rank, path_rank
from breakeven_core.hashing import checkpoint_key
from breakeven_core.index import Match
from breakeven_core.protocol import CacheLayout
from breakeven_core.recurrence import Recurrence
from breakeven_core.reuse import planned_checkpoints, resumable_blocks, reusable_blocks

Keys: TypeAlias = NDArray[np.uint64]

MAX_BYTES = 32 << 20
KEY = np.dtype("<u8")
_ENTRY_BYTES = 520  # an entry, and its places in three tables


class Hit(NamedTuple):
    """A request's hit. Once blocks are sampled, only sums over many requests are meaningful."""

    tokens: float
    squares: float
    """Stands in for `tokens ** 2`, which prices attention, and which sampling would bias."""
    variance: float = 0
    """Of `tokens`, from sampling."""
    shared_tokens: float = 0
    """How many of its tokens an earlier request is reading too, averaged over its decode."""
    read_seconds: float = 0
    """To bring it up from the tiers below the device."""


@dataclass(slots=True, eq=False)
class _Entry:
    """A run of consecutive sampled blocks, or a checkpoint if it has no keys."""

    number: int
    first: int
    keys: bytes = b""
    rank: int = LOWEST_RANK
    queued: bool = False
    read_until: float = -math.inf
    depth: int = 0
    blocks_rank: int = LOWEST_RANK
    """Of the blocks that a checkpoint ends. An engine gives it up with them, at the latest."""
    below: "_Entry | None" = None
    """The next checkpoint towards the prompt's start."""


class ShadowCache:
    def __init__(self, layout: CacheLayout, max_bytes: int = MAX_BYTES) -> None:
        self.max_bytes = max_bytes
        self.stride = 1
        """One block in this many is kept."""
        self.written_blocks = self.written_keys = 0
        self.journal: Callable[[bytes, bool], None] = lambda keys, stored: None
        """Hears of the keys that are stored (True) and evicted (False), until it samples."""
        self._block_size = layout.block_size
        self._checkpoint_blocks = layout.checkpoint_blocks
        self._capacity = layout.capacity_blocks
        self._by_first: dict[int, _Entry] = {}
        self._by_number: dict[int, _Entry] = {}
        self._numbers = itertools.count()
        self._order = EvictionOrder()
        self._recurrence = None if layout.plain_lru else Recurrence(max_bytes // 4)
        self._half_evicted: _Entry | None = None
        self._held: list[tuple[float, int, _Entry]] = []
        self._queued = 0
        self._sampled_blocks = 0
        self._checkpoints = 0

    @property
    def used_blocks(self) -> int:
        return self._sampled_blocks * self.stride + self._checkpoints * self._checkpoint_blocks

    @property
    def memory_bytes(self) -> int:
        return self._sampled_blocks * KEY.itemsize + len(self._by_number) * _ENTRY_BYTES

    def resize(self, capacity_blocks: int) -> None:
        """What no longer fits is evicted after the next lookup, as an engine makes room then."""
        self._capacity = max(capacity_blocks, 0)

    def peek(self, blocks: Keys) -> Match:
        """How many of these blocks are cached. It changes nothing."""
        if self.stride == 1:
            matched = limit = sum(shared for _, shared in self._walk(blocks))
        else:
            places = self._sample(blocks)
            found = sum(shared for _, shared in self._walk(blocks[places]))
            matched, limit = _bounds(places, found, len(blocks))
        if self._checkpoint_blocks and limit:
            return Match(matched, resumable_blocks(blocks[:limit].tolist(), limit, self._by_first))
        return Match(matched, matched)

    def serve(
        self,
        keys: bytes,
        prompt_tokens: int,
        resume_points: Iterable[int] = (),
        decoding: tuple[float, float] = (0, 0),
    ) -> Hit:
        """Looks a request up, then stores it. `decoding` is when its reply starts and ends."""
        start, end = decoding
        self._release(start)
        blocks = np.frombuffer(keys, KEY)
        reusable = max(0, min(reusable_blocks(prompt_tokens, self._block_size), len(blocks)))
        places, used_before = self._sample(blocks), self.used_blocks
        checkpoints = self._checkpoints
        rank = self._rank(blocks)
        path, found = self._store(blocks[places])
        if self._checkpoint_blocks:
            bounds = _bounds(places, found, reusable)
            hit = self._resume(blocks.tolist(), prompt_tokens, resume_points, *bounds, rank)
            if len(blocks):  # the reply's last state is written while it runs
                self._hold(self._by_first[checkpoint_key(int(blocks[-1]))], end)
        else:
            hit = self._scale_misses(places[found:][places[found:] < reusable], reusable)
        shared = _shared_blocks(path, start, end) * self.stride * self._block_size
        for run in reversed(path):  # so that a leaf goes before its parents
            self._hold(run, end)
            run.rank = min(run.rank, rank)
        self._release(start)
        self.written_blocks += self.used_blocks - used_before
        self.written_keys += (len(places) - found) * self.stride + self._checkpoints - checkpoints
        self._evict()
        while self.memory_bytes > self.max_bytes:
            self._shrink()
        return hit._replace(shared_tokens=shared) if shared else hit

    def _rank(self, blocks: Keys) -> int:
        if not self._recurrence:
            return 0
        self._recurrence.max_bytes = self.max_bytes // 4
        room = self._capacity - self._checkpoints * self._checkpoint_blocks
        return path_rank(self._recurrence, len(blocks), blocks.item, room, self._checkpoint_blocks)

    def _sample(self, keys: Keys) -> NDArray[np.intp]:
        return np.flatnonzero(keys <= np.uint64((1 << 64) // self.stride - 1))

    def _walk(self, keys: Keys) -> Iterator[tuple[_Entry, int]]:
        """The runs along `keys`, and how many of its keys each shares with them."""
        found = 0
        while found < len(keys) and (run := self._by_first.get(int(keys[found]))):
            shared = len(run.keys) // KEY.itemsize
            wanted = keys[found : found + shared]
            if wanted.tobytes() != run.keys:
                shared = int(np.count_nonzero(np.frombuffer(run.keys, KEY, len(wanted)) == wanted))
            yield run, shared
            found += shared

    def _store(self, keys: Keys) -> tuple[list[_Entry], int]:
        """The runs that now hold `keys`, and how many of the keys were there before."""
        path, found = [], 0
        for run, shared in self._walk(keys):
            found += shared
            if (cut := shared * KEY.itemsize) < len(run.keys):
                # The tail keeps the run's place in the queue, and the head is about to be touched.
                head = self._add(run.first, run.keys[:cut])
                head.rank, head.read_until = run.rank, run.read_until
                self._rekey(run, np.frombuffer(run.keys, KEY)[shared:])
                run = head
            path.append(run)
        if found < len(keys):
            path.append(self._add(int(keys[found]), keys[found:].tobytes()))
            self._sampled_blocks += len(keys) - found
            self.journal(path[-1].keys, True)
        return path, found

    def _add(self, first: int, keys: bytes = b"") -> _Entry:
        entry = _Entry(next(self._numbers), first, keys)
        self._by_first[first] = self._by_number[entry.number] = entry
        return entry

    def _rekey(self, run: _Entry, keys: Keys) -> None:
        run.first, run.keys = int(keys[0]), keys.tobytes()
        self._by_first[run.first] = run

    def _hold(self, entry: _Entry, until: float) -> None:
        """What a running request reads cannot be evicted, and ages only from its end."""
        self._unqueue(entry)
        entry.read_until = max(entry.read_until, until)
        heapq.heappush(self._held, (entry.read_until, next(self._numbers), entry))

    def _release(self, now: float) -> None:
        while self._held and self._held[0][0] <= now:
            until, _, entry = heapq.heappop(self._held)
            if until == entry.read_until and entry.number in self._by_number:
                self._queue(entry, entry.rank)

    def _scale_misses(self, missed: NDArray[np.intp], reusable: int) -> Hit:
        size, stride = self._block_size, self.stride
        blocks = reusable - stride * len(missed)
        squares = reusable**2 - stride * (2 * int(missed.sum()) + len(missed))
        return Hit(blocks * size, squares * size**2, len(missed) * stride * (stride - 1) * size**2)

    def _resume(
        self,
        keys: list[int],
        prompt_tokens: int,
        points: Iterable[int],
        matched: int,
        limit: int,
        rank: int,
    ) -> Hit:
        """Checkpoints are never sampled: there are few, and each decides a whole hit."""
        resumed = resumable_blocks(keys, limit, self._by_first)
        planned = planned_checkpoints(prompt_tokens, points, self._block_size, matched, resumed)
        below = None
        for place in filter(range(1, len(keys) + 1).__contains__, (resumed, *planned, len(keys))):
            key = checkpoint_key(keys[place - 1])
            if not (checkpoint := self._by_first.get(key)):
                checkpoint = self._add(key)
                checkpoint.depth, checkpoint.below = place, below
                self._checkpoints += 1
                self.journal(key.to_bytes(KEY.itemsize, "little"), True)
            checkpoint.blocks_rank = min(checkpoint.blocks_rank, rank)
            self._queue(below := checkpoint, self._worth(checkpoint))
        tokens = resumed * self._block_size
        return Hit(tokens, tokens**2)

    def _worth(self, checkpoint: _Entry) -> int:
        while (below := checkpoint.below) and below.number not in self._by_number:
            checkpoint.below = below.below
        saved = checkpoint.depth - (below.depth if below else 0)
        own = density_rank(saved, self._checkpoint_blocks) if self._recurrence else 0
        return max(own, checkpoint.blocks_rank)

    def _queue(self, entry: _Entry, rank: int, since: int | None = None) -> None:
        self._unqueue(entry)
        entry.rank, entry.queued = rank, True
        self._queued += 1
        self._order.add([entry.number], rank, since)

    def _unqueue(self, entry: _Entry) -> None:
        if entry.queued:
            self._order.remove(entry.number, entry.rank)
            entry.queued = False
            self._queued -= 1
        if entry is self._half_evicted:
            self._half_evicted = None

    def _next_to_go(self) -> _Entry:
        while not self._half_evicted:
            if not self._queued:  # more is running than fits, so the engine would make some wait
                self._release(self._held[0][0])
                continue
            (number,), since = self._order.pop(1)
            entry = self._by_number[number]
            entry.queued = False
            self._queued -= 1
            if not entry.keys and (rank := self._worth(entry)) < entry.rank:
                self._queue(entry, rank, since)  # those below it have gone, so it now saves more
            else:
                self._half_evicted = entry
        return self._half_evicted

    def _evict(self) -> None:
        while (excess := self.used_blocks - self._capacity) > 0:
            entry, blocks = self._next_to_go(), -(-excess // self.stride)
            if blocks * KEY.itemsize < len(entry.keys):
                self.journal(entry.keys[-blocks * KEY.itemsize :], False)
                entry.keys = entry.keys[: -blocks * KEY.itemsize]
                self._sampled_blocks -= blocks
            else:
                self._remove(entry)

    def _remove(self, entry: _Entry) -> None:
        self._unqueue(entry)
        del self._by_number[entry.number]
        self._by_first.pop(entry.first, None)
        self._sampled_blocks -= len(entry.keys) // KEY.itemsize
        self._checkpoints -= not entry.keys
        self.journal(entry.keys or entry.first.to_bytes(KEY.itemsize, "little"), False)

    def _shrink(self) -> None:
        """Halves the sample, unless it is checkpoints that fill the memory."""
        if self._checkpoints * _ENTRY_BYTES > self.max_bytes // 2:
            self._remove(self._next_to_go())
            return
        self.stride *= 2
        for run in [entry for entry in self._by_number.values() if entry.keys]:
            held = np.frombuffer(run.keys, KEY)
            if len(kept := held[self._sample(held)]):
                self._by_first.pop(run.first, None)
                self._rekey(run, kept)
                self._sampled_blocks -= len(held) - len(kept)
            else:
                self._remove(run)


def _shared_blocks(path: list[_Entry], start: float, end: float) -> float:
    if end <= start:
        return 0
    overlaps = (len(run.keys) * max(min(run.read_until, end) - start, 0) for run in path)
    return sum(overlaps) / KEY.itemsize / (end - start)


def _bounds(places: NDArray[np.intp], found: int, most: int) -> tuple[int, int]:
    """The blocks between the last sampled hit and the first sampled miss may be cached."""
    at_least = int(places[found - 1]) + 1 if found else 0
    at_most = int(places[found]) if found < len(places) else most
    return min(at_least, most), min(at_most, most)
