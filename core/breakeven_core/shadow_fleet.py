"""A shadow cache for each engine, with requests placed on them as the router would with caching on.

One pooled cache would read high. The router gives up small hits to balance load, and a popular
prefix takes memory on every engine.
"""

import heapq
from dataclasses import dataclass, field

import numpy as np
from msgspec.structs import replace

from breakeven_core.cost import CostModel, StepShape
from breakeven_core.placement import Candidate, Placer, branch_point, level_turnovers
from breakeven_core.protocol import CacheLayout, ServedRequest
from breakeven_core.reuse import reusable_blocks
from breakeven_core.shadow import KEY, MAX_BYTES, Hit, ShadowCache

_LEAST_BYTES_EACH = 256 << 10
_MOST_OPEN_REQUESTS = 4096


@dataclass(slots=True)
class _Engine:
    cache: ShadowCache
    open: list[tuple[float, int, int]] = field(default_factory=list)
    """A heap of each request's end, prompt tokens and output tokens."""
    context_tokens: int = 0
    output_tokens: int = 0
    prefill_ends: float = 0
    prefill_seconds: float = 0
    turnover: float = 0

    def decode_time(self, now: float) -> float:
        """Replies stand still during a prefill, so they are timed on a clock that does too."""
        return max(now, self.prefill_ends) - self.prefill_seconds

    def advance(self, now: float) -> None:
        now = self.decode_time(now)
        while self.open and (self.open[0][0] <= now or len(self.open) > _MOST_OPEN_REQUESTS):
            _, prompt_tokens, output_tokens = heapq.heappop(self.open)
            self.context_tokens -= prompt_tokens
            self.output_tokens -= output_tokens


class ShadowFleet:
    """`layout` has the capacity of all engines together."""

    def __init__(self, layout: CacheLayout, engines: int = 1) -> None:
        self.turnover = 0.0
        """How many times its capacity has been written to it."""
        self._layout = layout
        self._engines: list[_Engine] = []
        self._placer = Placer()
        self.resize(layout.capacity_blocks, engines)

    @property
    def memory_bytes(self) -> int:
        return sum(engine.cache.memory_bytes for engine in self._engines)

    def resize(self, capacity_blocks: int, engines: int) -> None:
        self._layout = replace(self._layout, capacity_blocks=capacity_blocks // engines)
        del self._engines[engines:]
        while len(self._engines) < engines:
            self._engines.append(_Engine(ShadowCache(self._layout)))
        for engine in self._engines:
            engine.cache.max_bytes = max(MAX_BYTES // engines, _LEAST_BYTES_EACH)

    def serve(self, request: ServedRequest, now: float, cost: CostModel) -> Hit:
        """Requests are heard of when they end. Here they start then, which only shifts the load."""
        layout = self._layout
        engine, cached_tokens = self._place(request, now, cost)
        prefill = cost.prefill(cached_tokens, request.prompt_tokens)
        engine.prefill_ends = max(engine.prefill_ends, now) + prefill
        engine.prefill_seconds += prefill
        engine.context_tokens += request.prompt_tokens
        batch = StepShape(decode_tokens=len(engine.open) + 1, decode_pairs=engine.context_tokens)
        # Caching makes no reply slower than it really was, whatever the cost model says.
        real = max(request.seconds - request.first_token_seconds, 0)
        start = engine.decode_time(now)
        end = start + min(cost.seconds(batch) * request.output_tokens, real)
        heapq.heappush(engine.open, (end, request.prompt_tokens, request.output_tokens))
        engine.output_tokens += request.output_tokens

        # Replies are stored whole here, while those that are running are on average half written.
        # A running request of a hybrid model holds a state, beside those that it leaves behind.
        cache, unwritten = engine.cache, engine.output_tokens // (2 * layout.block_size)
        states = len(engine.open) * layout.checkpoint_blocks
        cache.resize(layout.capacity_blocks + unwritten - states)
        written = cache.written_blocks
        hit = cache.serve(request.keys, request.prompt_tokens, request.resume_points, (start, end))
        filled = (cache.written_blocks - written) / max(layout.capacity_blocks, 1)
        engine.turnover += filled
        self.turnover += filled / len(self._engines)
        return hit

    def _place(self, request: ServedRequest, now: float, cost: CostModel) -> tuple[_Engine, int]:
        size = self._layout.block_size
        blocks = np.frombuffer(request.keys, KEY)[: reusable_blocks(request.prompt_tokens, size)]
        cached = [engine.cache.peek(blocks) for engine in self._engines]
        last_cached, first_new = branch_point(blocks, max(cached))
        level_turnovers(self._engines)
        candidates = []
        for number, (engine, hit) in enumerate(zip(self._engines, cached, strict=True)):
            engine.advance(now)
            queue, lot = max(engine.prefill_ends - now, 0), hash((number, first_new))
            candidates.append(
                Candidate(
                    hit * size, len(engine.open), engine.context_tokens, queue, lot, engine.turnover
                )
            )
        best = self._placer.place(candidates, request.prompt_tokens, None, last_cached, cost)
        self._placer.finished(request.output_tokens)
        return self._engines[best], candidates[best].cached_tokens
