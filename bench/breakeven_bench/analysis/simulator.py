"""Engines behind the router's own index and placement, on a virtual clock.

An engine here is a shadow cache, a prefill queue and a decode batch, moved a request at a time.
That is enough to know who is busy and what is cached where, but not to predict latency.
"""

import heapq
import math
import sys
from itertools import count

import numpy as np

from breakeven_bench.analysis.deployment import MOST_RUNNING, Deployment
from breakeven_bench.traces import TraceRequest
from breakeven_core.fleet import Booking, Fleet, Job, Replica
from breakeven_core.protocol import CacheEvent, EngineCounters, EngineLoad, EngineState
from breakeven_core.shadow import KEY, Hit, ShadowCache

_RECENT_SECONDS = 60
_MOST_PREFILL_SHARE = 0.8
_BATCH_MEMORY = 0.99


def hit_in(cache: ShadowCache, request: TraceRequest) -> Hit:
    """Looks the request up, then stores it."""
    # A sampled cache cannot say whether a prompt's last, partial block hit.
    asked = request.keyed_tokens if cache.stride == 1 else request.prompt_tokens
    hit = cache.serve(request.keys.tobytes(), asked, request.resume_points)
    most = max(request.prompt_tokens - 1, 0)
    return Hit(most, most**2) if hit.tokens > most else hit


class _Engine:
    def __init__(self, name: str, deployment: Deployment) -> None:
        layout, self._cost = deployment.layout(deployment.cache_tokens), deployment.cost
        self.replica = Replica(name)
        self._cache = ShadowCache(layout, max_bytes=sys.maxsize)  # the index needs every key
        self._cache.journal = self._note_change
        self._stored: set[int] = set()
        self._removed: set[int] = set()
        self.running = self.context_tokens = 0
        self._cache_tokens = deployment.cache_tokens
        self._prefill_ends = self._recent_prefill = self._last_arrival = 0.0
        self._sequence = count()
        self._state = EngineState(
            name, True, True, 0, layout, self._cost, EngineLoad(), EngineCounters()
        )
        self.replica.apply(CacheEvent(next(self._sequence), self._state, snapshot=True), 0)

    def start(self, request: TraceRequest) -> tuple[Hit, float, float]:
        """Its hit, the batch that it decodes in, and when it ends."""
        now, cost = request.time, self._cost
        hit = hit_in(self._cache, request)
        prefill = cost.prefill(hit.tokens, request.prompt_tokens)
        self._prefill_ends = max(now, self._prefill_ends) + prefill
        self._recent_prefill *= math.exp((self._last_arrival - now) / _RECENT_SECONDS)
        self._recent_prefill += prefill
        self._last_arrival = now
        self.running += 1
        self.context_tokens += request.prompt_tokens

        # Requests whose KV does not fit take turns, and prefill takes its share of the steps.
        turns = max(1, self.context_tokens / self._cache_tokens)
        step = cost.step * turns + cost.decode_token * self.running
        step += cost.decode_pair * self.context_tokens
        step /= 1 - min(self._recent_prefill / _RECENT_SECONDS, _MOST_PREFILL_SHARE)

        load = self._state.load
        load.running, load.context_tokens = self.running, self.context_tokens
        load.prefill_seconds = self._prefill_ends - now
        stored, removed = list(self._stored - self._removed), list(self._removed)
        self._stored, self._removed = set(), set()
        event = CacheEvent(next(self._sequence), self._state, stored=stored, removed=removed)
        self.replica.apply(event, now)
        return hit, max(1, self.running / turns), self._prefill_ends + step * request.output_tokens

    def _note_change(self, keys: bytes, stored: bool) -> None:
        (self._stored if stored else self._removed).update(np.frombuffer(keys, KEY).tolist())


class Simulator:
    """One number of replicas, routed by Breakeven and, for comparison, by round robin."""

    def __init__(self, deployment: Deployment, replicas: int) -> None:
        self.replicas = replicas
        self.hit_tokens = self.round_robin_hit_tokens = 0.0
        self.work_seconds = 0.0
        self._deployment = deployment
        self._fleet = Fleet()
        self._engines = {str(n): _Engine(str(n), deployment) for n in range(replicas)}
        self._books = [engine.replica for engine in self._engines.values()]
        layout = deployment.layout(deployment.cache_tokens)
        self._round_robin = [ShadowCache(layout) for _ in range(replicas)]
        self._open: list[tuple[float, int, Booking, TraceRequest]] = []
        self._served = 0
        self._decode_tokens = self._decode_steps = 0.0

    @property
    def batch(self) -> float:
        """The recent mean decode batch."""
        return self._decode_tokens / self._decode_steps if self._decode_steps else 1

    def serve(self, request: TraceRequest, keys: list[int]) -> Hit:
        self._finish_until(request.time)
        job = Job(request.keyed_tokens, lambda _: keys, request.resume_points)
        booking = self._fleet.book(job, self._books, request.time)
        hit, batch, ends = self._engines[booking.replica.name].start(request)
        self._served += 1
        heapq.heappush(self._open, (ends, self._served, booking, request))

        self.hit_tokens += hit.tokens
        if self.replicas == 1:
            self.round_robin_hit_tokens += hit.tokens
        else:
            cache = self._round_robin[self._served % self.replicas]
            self.round_robin_hit_tokens += hit_in(cache, request).tokens
        self.work_seconds += self._deployment.seconds_at_full_load(request, hit.tokens)
        self._decode_tokens = self._decode_tokens * _BATCH_MEMORY + request.output_tokens
        self._decode_steps = self._decode_steps * _BATCH_MEMORY + request.output_tokens / batch
        return hit

    def _finish_until(self, now: float) -> None:
        """An overloaded fleet sheds its excess, or its queue would grow with the trace."""
        while self._open and (
            self._open[0][0] <= now or len(self._open) >= MOST_RUNNING * self.replicas
        ):
            *_, booking, request = heapq.heappop(self._open)
            engine = self._engines[booking.replica.name]
            engine.running -= 1
            engine.context_tokens -= request.prompt_tokens
            self._fleet.finish(booking, (), request.output_tokens)
