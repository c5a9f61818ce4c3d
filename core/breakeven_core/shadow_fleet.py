"""A shadow cache for each engine, with requests placed on them as the router would with caching on.

One pooled cache would read high. The router gives up small hits to balance load, and a popular
prefix takes memory on every engine. Each tier is one more cache, which sees the same requests.
"""

import heapq
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from msgspec.structs import replace

from breakeven_core.cost import CostModel, StepShape
from breakeven_core.placement import Candidate, Placer, branch_point, level_turnovers
from breakeven_core.protocol import CacheLayout, ServedRequest, TierName, TierState
from breakeven_core.restoring import Restore, cheapest_restore, tier_capacities
from breakeven_core.reuse import reusable_blocks
from breakeven_core.shadow import KEY, MAX_BYTES, Hit, Keys, ShadowCache

_LEAST_BYTES_EACH = 256 << 10
_MOST_OPEN_REQUESTS = 4096


@dataclass(slots=True)
class _Open:
    """Requests that have yet to end, and their sums."""

    heap: list[tuple[float, int, int, int]] = field(default_factory=list)
    prompt_tokens: int = 0
    output_tokens: int = 0
    written_blocks: int = 0

    def add(self, end: float, request: ServedRequest, written: int) -> None:
        heapq.heappush(self.heap, (end, request.prompt_tokens, request.output_tokens, written))
        self.prompt_tokens += request.prompt_tokens
        self.output_tokens += request.output_tokens
        self.written_blocks += written

    def advance(self, now: float) -> None:
        while self.heap and (self.heap[0][0] <= now or len(self.heap) > _MOST_OPEN_REQUESTS):
            _, prompt_tokens, output_tokens, written = heapq.heappop(self.heap)
            self.prompt_tokens -= prompt_tokens
            self.output_tokens -= output_tokens
            self.written_blocks -= written


@dataclass(slots=True)
class _Engine:
    cache: ShadowCache
    below: dict[TierName, ShadowCache] = field(default_factory=dict)
    open: _Open = field(default_factory=_Open)
    """As they would be with caching on."""
    really_open: _Open = field(default_factory=_Open)
    prefill_ends: float = 0
    prefill_seconds: float = 0
    turnover: float = 0

    def decode_time(self, now: float) -> float:
        """Replies stand still during a prefill, so they are timed on a clock that does too."""
        return max(now, self.prefill_ends) - self.prefill_seconds

    def capacity(self, layout: CacheLayout, request: ServedRequest) -> int:
        """What the cache may hold once `request` has been stored in it."""
        # Replies are stored whole here, while those that are running are on average half written.
        unwritten = (self.open.output_tokens + request.output_tokens) // (2 * layout.block_size)
        # A running request of a hybrid model holds a state, beside those that it leaves behind.
        states = (len(self.open.heap) + 1) * layout.checkpoint_blocks
        # With caching off replies take longer, so next turns come later than they would with it
        # on. What is written in that extra time would not have evicted anything before them.
        delay = max(self.really_open.written_blocks - self.open.written_blocks, 0)
        return layout.capacity_blocks + unwritten - states + min(delay, layout.capacity_blocks // 4)


class ShadowFleet:
    """`layout` has the capacity of all engines together."""

    def __init__(self, layout: CacheLayout, engines: int = 1) -> None:
        self.turnover = 0.0
        """How many times its capacity has been written to it."""
        self.routers = 1
        """Each learns from only its own share of the requests."""
        self._layout = layout
        self._engines: list[_Engine] = []
        self._placers: defaultdict[int, Placer] = defaultdict(Placer)
        self._tiers: Sequence[TierState] = ()
        self._turn = 0
        self.resize(layout.capacity_blocks, engines)

    @property
    def memory_bytes(self) -> int:
        caches = {
            each for engine in self._engines for each in (engine.cache, *engine.below.values())
        }
        return sum(cache.memory_bytes for cache in caches)

    def resize(self, capacity_blocks: int, engines: int, tiers: Sequence[TierState] = ()) -> None:
        """`tiers` are one engine's."""
        self._layout = replace(self._layout, capacity_blocks=capacity_blocks // engines)
        del self._engines[engines:]
        while len(self._engines) < engines:
            self._engines.append(_Engine(ShadowCache(self._layout)))
        self._tiers = tiers
        max_bytes = max(MAX_BYTES // engines, _LEAST_BYTES_EACH)
        by_age = replace(self._layout, plain_lru=True)
        capacities = tier_capacities(self._layout.capacity_blocks, tiers)
        store = self._engines[0].below.get("shared") or ShadowCache(by_age)
        for engine in self._engines:
            engine.cache.max_bytes = max_bytes
            kept, engine.below = engine.below | {"shared": store}, {}
            for tier, capacity in zip(tiers, capacities, strict=True):
                cache = engine.below[tier.name] = kept.get(tier.name) or ShadowCache(by_age)
                cache.max_bytes = MAX_BYTES if cache is store else max_bytes
                cache.resize(capacity)

    def serve(self, request: ServedRequest, now: float, cost: CostModel) -> Hit:
        """Requests are heard of when they end. Here they start then, which only shifts the load."""
        layout = self._layout
        engine, restore, prefill = self._place(request, now, cost)
        engine.prefill_ends = max(engine.prefill_ends, now) + prefill
        engine.prefill_seconds += prefill
        context = engine.open.prompt_tokens + request.prompt_tokens
        batch = StepShape(decode_tokens=len(engine.open.heap) + 1, decode_pairs=context)
        # Caching makes no reply slower than it really was, whatever the cost model says.
        real = max(request.seconds - request.first_token_seconds, 0)
        start = engine.decode_time(now)
        end = start + min(cost.seconds(batch) * request.output_tokens, real)

        cache = engine.cache
        blocks_before, keys_before = cache.written_blocks, cache.written_keys
        cache.resize(engine.capacity(layout, request))
        prompt = request.keys, request.prompt_tokens, request.resume_points
        hit = cache.serve(*prompt, (start, end))
        below = [tier.serve(*prompt) for tier in engine.below.values()]
        if restore.level:
            hit = below[restore.level - 1]._replace(
                shared_tokens=hit.shared_tokens, read_seconds=restore.read_seconds
            )
        written = cache.written_blocks - blocks_before
        engine.open.add(end, request, written)
        engine.really_open.add(now + request.seconds, request, written)
        capacity = max(layout.capacity_blocks, 1)
        engine.turnover += (cache.written_keys - keys_before) / capacity  # as a router counts it
        self.turnover += (
            written / max([capacity, *tier_capacities(capacity, self._tiers)]) / len(self._engines)
        )
        return hit

    def _place(
        self, request: ServedRequest, now: float, cost: CostModel
    ) -> tuple[_Engine, Restore, float]:
        """The engine, its hit, and the seconds of prefill and reading that are left."""
        size = self._layout.block_size
        blocks = np.frombuffer(request.keys, KEY)[: reusable_blocks(request.prompt_tokens, size)]
        cached = self._restores(blocks, cost)
        last_cached, first_new = branch_point(blocks, max(cached).match.matched)
        level_turnovers(self._engines)
        candidates = []
        for number, (engine, hit) in enumerate(zip(self._engines, cached, strict=True)):
            engine.open.advance(engine.decode_time(now))
            engine.really_open.advance(now)
            load = len(engine.open.heap), engine.open.prompt_tokens
            queue, lot = max(engine.prefill_ends - now, 0), hash((number, first_new))
            candidates.append(
                Candidate(
                    hit.match.resumed * size, *load, queue, lot, engine.turnover, hit.read_seconds
                )
            )
        self._turn = (self._turn + 1) % self.routers
        placer = self._placers[self._turn]
        best = placer.place(candidates, request.prompt_tokens, None, last_cached, cost)
        placer.finished(request.output_tokens)
        prefill = candidates[best].prefill_seconds(request.prompt_tokens, cost)
        return self._engines[best], cached[best], prefill

    def _restores(self, blocks: Keys, cost: CostModel) -> list[Restore]:
        tiers = {cache for engine in self._engines for cache in engine.below.values()}
        matches = {cache: cache.peek(blocks) for cache in tiers}
        return [
            cheapest_restore(
                engine.cache.peek(blocks),
                zip(self._tiers, map(matches.__getitem__, engine.below.values()), strict=True),
                self._layout,
                cost,
            )
            for engine in self._engines
        ]
