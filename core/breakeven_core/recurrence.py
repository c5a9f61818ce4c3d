"""Learns how much sooner a cache should give up a prompt that it has seen only once.

A prompt *repeats* if about its first half has been seen before, cached or not: a later turn, or
another question on one document. Whether those come back more often than new prompts depends on
the traffic, so both kinds' returns are counted by age. That gives the hits of any two lifetimes
that fill the cache (Che's approximation), and the best pair is used. Time is counted in requests.
"""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from math import log2

import numpy as np

# A new prompt stays at least 1/16 as long as one that repeats, so it has time for its first hit.
MOST_HANDICAP = 4
# Only the blocks at these depths are remembered, and of each prompt only the deepest few.
_LANDMARKS = sorted({round(2 ** (step / 2)) for step in range(64)})
_LANDMARKS_EACH = 6
_LANDMARK_BYTES = 110
_AGE_STEPS = 4
"""Buckets for each doubling of age."""
_AGES = 2 ** (np.arange(1, 24 * _AGE_STEPS + 1) / _AGE_STEPS)
_WIDTHS = np.diff(_AGES, prepend=0)
_REVIEW_REQUESTS = 32
_LEAST_MEMORY_REQUESTS = 1000
_MEMORY_LIFETIMES = 8
# Of all blocks. A smaller predicted gain is within the model's error, and LRU stays.
_LEAST_GAIN = 0.002


class Recurrence:
    """Each request takes O(1) time."""

    def __init__(self, max_bytes: int = 8 << 20) -> None:
        self.max_bytes = max_bytes
        self.handicap = 0
        """A new prompt's lifetime is halved this many times."""
        self._now = 0
        self._requests = 0.0
        # Two generations of landmark → twice the time of its last use, plus 1 if it repeated.
        self._seen: dict[int, int] = {}
        self._seen_earlier: dict[int, int] = {}
        # Blocks, for new prompts and for those that repeat.
        self._stored = np.zeros(2)
        self._returned = np.zeros((2, len(_AGES)))

    def observe(self, blocks: int, key_at: Callable[[int], int], rooms: Sequence[int]) -> int:
        """A prompt's handicap. `key_at` takes a block's position.

        It is chosen for the mean hits of caches that hold each of `rooms` idle blocks.
        """
        if not blocks:
            return 0
        self._now += 1
        self._requests += 1
        last = bisect_right(_LANDMARKS, blocks)
        depths = _LANDMARKS[max(last - _LANDMARKS_EACH, 0) : last]
        keys = [key_at(depth - 1) for depth in depths]
        uses = [self._seen.get(key) or self._seen_earlier.get(key, 0) for key in keys]
        repeats = any(use and 2 * depth >= blocks for depth, use in zip(depths, uses, strict=True))
        for key, use, start, end in zip(keys, uses, depths, [*depths[1:], blocks + 1], strict=True):
            if use:
                age = min(int(_AGE_STEPS * log2(self._now - (use >> 1) or 1)), len(_AGES) - 1)
                self._returned[use & 1, age] += end - start
            kind = repeats | use & 1
            self._stored[kind] += end - start
            self._seen[key] = self._now << 1 | kind
        if 2 * len(self._seen) * _LANDMARK_BYTES > self.max_bytes:
            self._seen, self._seen_earlier = {}, self._seen
        if self._now % _REVIEW_REQUESTS == 0:
            self._review(rooms)
        return 0 if repeats else self.handicap

    def _review(self, rooms: Sequence[int]) -> None:
        hits = self._returned.cumsum(axis=1)
        held = (np.maximum(self._stored[:, None] - hits, 0) * _WIDTHS).cumsum(axis=1)
        lifetimes, gains = [], []
        for handicap in range(MOST_HANDICAP + 1):
            sooner = _AGES / 2**handicap
            filled = (np.interp(sooner, _AGES, held[0]) + held[1]) / self._requests
            lifetimes.append(np.interp(max(rooms), filled, _AGES))
            both = np.interp(sooner, _AGES, hits[0]) + hits[1]
            gains.append(np.interp(rooms, filled, both).mean())
        gains[0] += _LEAST_GAIN * self._stored.sum()
        self.handicap = int(np.argmax(gains))
        memory = max(_MEMORY_LIFETIMES * lifetimes[0], _LEAST_MEMORY_REQUESTS)
        keep = 1 - _REVIEW_REQUESTS / memory
        self._requests *= keep
        self._stored *= keep
        self._returned *= keep
