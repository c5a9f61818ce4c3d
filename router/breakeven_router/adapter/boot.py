"""One life of a vLLM server, as an engine: its caches, its open requests and its state. Pure.

Routers see one engine that holds what any rank holds. Here the router's own placement then picks
the data-parallel rank, each of which has a cache of its own.
"""

import math
import secrets
from dataclasses import dataclass

import msgspec

from breakeven_core.fleet import Booking, Fleet, Job, Replica
from breakeven_core.protocol import (
    CacheEvent,
    CacheLayout,
    EngineCounters,
    EngineLoad,
    EngineState,
)
from breakeven_router.adapter.events import Batch
from breakeven_router.adapter.mirror import HeldKeys, Mirror
from breakeven_router.adapter.pricing import Pricing
from breakeven_router.adapter.readings import Reading

# vLLM gives no snapshot. So after events were lost, requests ask it to report the blocks that they
# hit, until nothing has been found missing for this long.
_RELEARN_SECONDS = 600
_QUEUE_SECONDS = 120  # the longest that such a request is taken to wait for its turn


@dataclass(frozen=True, slots=True)
class Description:
    """What does not change while vLLM runs."""

    layout: CacheLayout
    """Of one rank."""
    caching: bool
    max_model_len: int
    name: str
    lora_names: list[str]
    device: str


class _Rank:
    def __init__(self, number: int, layout: CacheLayout) -> None:
        self.mirror = Mirror(layout)
        self.replica = Replica(str(number))
        self.next_batch = 0
        self.told = 0
        self.context_tokens = 0
        self.prefill_ends = self.busy_since = 0.0

    def load(self, now: float) -> EngineLoad:
        running = self.replica.open_requests
        prefill = max(self.prefill_ends - now, 0) if running else 0
        return EngineLoad(running, 0, prefill, self.context_tokens)


class Boot:
    def __init__(self, description: Description, reading: Reading, now: float) -> None:
        self.description = description
        self.pricing = Pricing()
        self.held = HeldKeys()
        self._id = secrets.token_hex(8)
        self._ranks = [_Rank(number, description.layout) for number in range(reading.ranks)]
        self._fleet = Fleet()
        self._figures = reading.figures
        self._busy_seconds = self._working_seconds = 0.0
        self._read_at = now
        self._relearn_until = -math.inf
        if reading.figures.prompt_tokens:  # it has been serving without us
            self._lose_track(now)
        for rank in self._ranks:
            self._tell(rank, now)

    def relearning(self, now: float) -> bool:
        return now < self._relearn_until

    def read(self, reading: Reading, now: float, *, idle: bool) -> None:
        """`idle`: no request was open while vLLM was read."""
        if reading.figures != self._figures:  # unlike a heartbeat, this shows that it works
            self._working_seconds += now - self._read_at
        self._figures, self._read_at = reading.figures, now
        busy = (now - rank.busy_since for rank in self._ranks if rank.replica.open_requests)
        self.pricing.read(reading.figures, self._busy_seconds + sum(busy), idle=idle)

    def apply(self, number: int, batch: Batch, now: float) -> bool:
        """False if batches were lost before this one. The rank's cache is then learnt again."""
        rank = self._ranks[number]
        if not (in_step := batch.sequence == rank.next_batch):
            rank.mirror.clear()
            self._lose_track(now)
        rank.next_batch = batch.sequence + 1
        repeats = now < self._relearn_until + _QUEUE_SECONDS
        if rank.mirror.apply(batch.events, repeats=repeats):
            self._lose_track(now)
        self._tell(rank, now)
        return in_step

    def book(self, job: Job, now: float) -> tuple[int, Booking]:
        """Picks a rank. End the booking with `release`."""
        booking = self._fleet.book(job, [rank.replica for rank in self._ranks], now)
        rank = self._ranks[number := int(booking.replica.name)]
        if rank.replica.open_requests == 1:
            rank.busy_since = rank.prefill_ends = now
        prefill = self.pricing.cost.prefill(booking.predicted_tokens, job.prompt_tokens)
        rank.prefill_ends = max(rank.prefill_ends, now) + prefill
        rank.context_tokens += job.prompt_tokens
        return number, booking

    def release(self, booking: Booking, now: float) -> None:
        rank = self._ranks[int(booking.replica.name)]
        self._fleet.cancel(booking)  # vLLM has published the blocks, so no promise need stand
        rank.context_tokens -= booking.job.prompt_tokens
        if not rank.replica.open_requests:
            self._busy_seconds += now - rank.busy_since

    def state(self, now: float) -> EngineState:
        """The load is the adapter's own count, which is never stale."""
        loads, figures = [rank.load(now) for rank in self._ranks], self._figures
        requests, layout = sum(load.running for load in loads), self.description.layout
        waiting = min(int(figures.waiting), requests)
        load = EngineLoad(
            running=requests - waiting,
            waiting=waiting,
            prefill_seconds=min(load.prefill_seconds for load in loads),
            context_tokens=sum(load.context_tokens for load in loads),
            used_blocks=int(figures.usage * layout.capacity_blocks),
        )
        capacity = layout.capacity_blocks * len(loads)
        together = msgspec.structs.replace(layout, capacity_blocks=capacity)
        return msgspec.structs.replace(self._state(load), layout=together, ranks=len(loads))

    def _state(self, load: EngineLoad) -> EngineState:
        facts, figures = self.description, self._figures
        counters = EngineCounters(
            prompt_tokens=int(figures.prompt_tokens),
            cached_tokens=int(figures.cached_tokens),
            output_tokens=int(figures.output_tokens),
            preemptions=int(figures.preemptions),
            step_seconds=self._working_seconds,
            decode_steps=int(figures.steps),
            decode_tokens=int(figures.output_tokens),
        )
        return EngineState(
            boot_id=self._id,
            caching=facts.caching,
            toggles_live=False,
            max_model_len=facts.max_model_len,
            layout=facts.layout,
            cost=self.pricing.cost,
            load=load,
            counters=counters,
            device=facts.device,
            is_vllm=True,
            lora_names=facts.lora_names,
        )

    def _tell(self, rank: _Rank, now: float) -> None:
        stored, removed = rank.mirror.held.take_changes()
        self.held.add(stored)
        self.held.remove(removed)
        event = CacheEvent(rank.told, self._state(rank.load(now)), not rank.told, stored, removed)
        rank.replica.apply(event, now)
        rank.told += 1

    def _lose_track(self, now: float) -> None:
        if self.description.caching:
            self._relearn_until = now + _RELEARN_SECONDS
