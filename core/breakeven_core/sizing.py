"""Advice on size: what more host cache would hit, from shadow caches of a few larger sizes.

The advice is stored in a resource's status, so it moves only when it has become clearly wrong.
"""

import math
from collections.abc import Sequence

import numpy as np
from msgspec.structs import replace

from breakeven_core.protocol import CacheLayout, ServedRequest, TierState
from breakeven_core.settings import Schema
from breakeven_core.shadow import ShadowCache

_SIZES = 4
_BYTES_EACH = 4 << 20
_HYBRID_BYTES_EACH = 16 << 20  # checkpoints cannot be sampled
_MEMORY_REQUESTS = 4000
_REVIEW_REQUESTS = 200
# Shares of all prompt tokens.
_GAIN_TO_ADVISE, _GAIN_TO_KEEP = 0.05, 0.03
_DRIFT_TO_RESTATE = 0.04
# The advised size is the smallest that gets this share of the largest one's gain.
_ENOUGH, _TOO_LITTLE, _PLENTY = 0.75, 0.6, 0.9


class SizeAdvice(Schema):
    """A larger host cache that would clearly raise the hit rate."""

    host_cache_size: str
    """What to set `engine.hostCacheSize` to. Each engine takes that much memory."""
    hit_rate: float
    """The hit rate that recent traffic would have had with it."""
    current_hit_rate: float
    """The hit rate that the same traffic has with the present caches."""
    message: str
    """The same in words."""


class SizeAdvisor:
    def __init__(self, advice: SizeAdvice | None = None) -> None:
        self.advice = advice
        """It changes only with traffic, or with the caches' sizes."""
        self._unsized: CacheLayout | None = None
        self._sizes: dict[str, int] = {}
        self._caches: list[ShadowCache] = []
        """As large as the fleet's, then one for each of `_sizes`."""
        self._requests = 0
        self._tokens = np.zeros(_SIZES + 3)
        """Asked for, hit by the fleet, and hit in each of `_caches`."""

    def model(
        self, layout: CacheLayout, engines: int, tiers: Sequence[TierState], pooled: CacheLayout
    ) -> None:
        """`layout` is of all devices together. `pooled` counts their `tiers` too."""
        if not layout.block_bytes or layout.plain_lru:  # only our engine has a host tier
            self._sizes, self._caches, self.advice = {}, [], None
            return
        host = sum(tier.capacity_blocks for tier in tiers if tier.name == "host")
        # The first size adds at least half to what an engine holds in memory now.
        wanted = (layout.capacity_blocks / engines / 2 + 1.5 * host) * layout.block_bytes
        first = math.ceil(math.log2(max(wanted, 1 << 20)))
        sizes = {_quantity(1 << power): 1 << power for power in range(first, first + _SIZES)}
        unsized = replace(pooled, capacity_blocks=0)
        if (sizes, unsized) != (self._sizes, self._unsized):
            room = _HYBRID_BYTES_EACH if layout.checkpoint_blocks else _BYTES_EACH
            layouts = pooled, *[replace(pooled, plain_lru=True)] * _SIZES
            self._caches = [ShadowCache(each, room) for each in layouts]
            self._requests, self._tokens = 0, np.zeros_like(self._tokens)
            if self._sizes or (self.advice and self.advice.host_cache_size not in sizes):
                self.advice = None
            self._sizes, self._unsized = sizes, unsized
        self._caches[0].resize(pooled.capacity_blocks)
        for cache, size in zip(self._caches[1:], sizes.values(), strict=True):
            cache.resize(layout.capacity_blocks + engines * size // layout.block_bytes)

    def serve(self, request: ServedRequest, hit_tokens: float) -> None:
        """`hit_tokens` is its hit in the shadow fleet."""
        if not self._caches:
            return
        prompt = request.keys, request.prompt_tokens, request.resume_points
        hits = (cache.serve(*prompt).tokens for cache in self._caches)
        self._tokens += (request.prompt_tokens, hit_tokens, *hits)
        self._requests += 1
        if self._requests % _REVIEW_REQUESTS == 0:
            self.advice = self._review()
            self._tokens *= 1 - _REVIEW_REQUESTS / _MEMORY_REQUESTS

    def _review(self) -> SizeAdvice | None:
        current, pooled, *larger = (self._tokens[1:] / max(self._tokens[0], 1)).tolist()
        gains = {size: rate - pooled for size, rate in zip(self._sizes, larger, strict=True)}
        most, old = max(gains.values()), self.advice
        if most < (_GAIN_TO_KEEP if old else _GAIN_TO_ADVISE):
            # After a restart the larger caches hold no more than the others until they have filled.
            filling = self._caches[-1].written_blocks < 2 * self._caches[0].used_blocks
            return old if filling and self._requests < _MEMORY_REQUESTS else None

        def smallest(share: float) -> str:
            return next(size for size, gain in gains.items() if gain >= share * most)

        sizes, size = list(gains), smallest(_ENOUGH)
        fair = sizes[sizes.index(smallest(_TOO_LITTLE)) : sizes.index(smallest(_PLENTY)) + 1]
        if old and old.host_cache_size in fair:
            drifts = (
                old.current_hit_rate - current,
                old.hit_rate - current - gains[old.host_cache_size],
            )
            if max(map(abs, drifts)) < _DRIFT_TO_RESTATE:
                return old
        before, after = (
            round(min(max(rate, 0), 1), 2) for rate in (current, current + gains[size])
        )
        return SizeAdvice(
            host_cache_size=size,
            hit_rate=after,
            current_hit_rate=before,
            message=f"{size} of host cache would raise hits from {before:.0%} to {after:.0%}",
        )


def _quantity(size: int) -> str:
    return f"{size >> 30}Gi" if size >= 1 << 30 else f"{size >> 20}Mi"
