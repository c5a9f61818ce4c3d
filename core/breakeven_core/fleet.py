"""A router's books on one model's engines: what each has cached, and what it has been given.

There is no I/O and no clock here, so the simulator runs the same code as the router.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from zlib import crc32

from breakeven_core.cost import CostModel
from breakeven_core.hashing import checkpoint_key
from breakeven_core.index import EngineIndex, Match, Store, leading_run
from breakeven_core.placement import Candidate, Placer, branch_point, level_turnovers, mean_cost
from breakeven_core.protocol import CacheEvent, CacheLayout, EngineState
from breakeven_core.restoring import Restore, cheapest_restore
from breakeven_core.reuse import planned_checkpoints, reusable_blocks

_REPRICE_SECONDS = 1.0
# How long after the last sign of another router an engine is still taken to be shared.
_SHARED_SECONDS = 60.0


@dataclass(frozen=True, slots=True)
class Job:
    """A request, as placement sees it. One that could not be tokenized has no tokens."""

    prompt_tokens: int
    keys: Callable[[CacheLayout], Sequence[int]]
    """The keys of its whole blocks, as an engine with that layout hashes them."""
    resume_points: tuple[int, ...] = ()
    max_output_tokens: int | None = None


class Replica:
    """One engine. Its load is this router's own requests, plus what it reports beyond those."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.index = EngineIndex()
        self.open_requests = 0
        self.turnover = 0.0
        self._seed = crc32(name.encode())
        self._open_tokens = 0
        self._recent_peak = self._earlier_peak = 0
        self._shared_until = -math.inf
        self._other_requests = 0
        self._other_tokens = 0.0
        self._prefill_ends = 0.0
        self._unreported: list[float] = []
        """The prefill of each of our open requests that no report has covered, oldest first."""

    @property
    def state(self) -> EngineState:
        assert self.index.state is not None, "a replica is used only after its first snapshot"
        return self.index.state

    @property
    def queued_requests(self) -> int:
        """Those that were waiting at its last report, and those that it has been sent since."""
        return self.state.load.waiting + len(self._unreported)

    def apply(self, event: CacheEvent, now: float) -> bool:
        """False if events were missed, as for `EngineIndex.apply`."""
        if not self.index.apply(event):
            return False
        written = len(event.stored) / max(event.state.layout.capacity_blocks, 1)
        self.turnover = max(self.turnover, written) if event.snapshot else self.turnover + written
        load = event.state.load
        # The report is a little old, so it may count requests of ours that have ended since. A lone
        # router allows for all that it may have had. Beside others, that would hide theirs.
        reported, ours = load.running + load.waiting, max(self._recent_peak, self._earlier_peak)
        self._earlier_peak, self._recent_peak = self._recent_peak, self.open_requests
        if reported > ours:
            self._shared_until = now + _SHARED_SECONDS
        shared = now < self._shared_until
        self._other_requests = max(0, reported - self.open_requests) if shared else 0
        self._other_tokens = self._other_requests * load.context_tokens / max(1, load.running)
        # An engine takes in requests between steps, so a report misses those sent during the last.
        self._keep_unreported(self.open_requests - reported)
        self._prefill_ends = now + load.prefill_seconds + sum(self._unreported)
        return True

    def candidate(self, hit: Restore, prompt_mark: int, now: float) -> Candidate:
        requests = self.open_requests + self._other_requests
        return Candidate(
            hit.match.resumed * self.state.layout.block_size,
            requests,
            self._open_tokens + self._other_tokens,
            max(0.0, self._prefill_ends - now) if requests else 0.0,
            hash((self._seed, prompt_mark)),
            self.turnover,
            hit.read_seconds,
        )

    def take(self, prompt_tokens: int, prefill_seconds: float, now: float) -> None:
        busy = self.open_requests or self._other_requests
        self._prefill_ends = (max(now, self._prefill_ends) if busy else now) + prefill_seconds
        self._unreported.append(prefill_seconds)
        self.open_requests += 1
        self._open_tokens += prompt_tokens
        self._recent_peak = max(self._recent_peak, self.open_requests)

    def release(self, prompt_tokens: int) -> None:
        self.open_requests -= 1
        self._open_tokens -= prompt_tokens
        self._keep_unreported(self.open_requests)

    def _keep_unreported(self, most: int) -> None:
        del self._unreported[: max(0, len(self._unreported) - most)]


@dataclass(slots=True)
class Booking:
    """A request's place on an engine. End it with `Fleet.finish` or `Fleet.cancel`."""

    job: Job
    replica: Replica
    layout: CacheLayout
    predicted_tokens: int
    confirmed_tokens: int
    """The part of the predicted hit that the engine's own events vouch for, on its device."""
    promised: list[int]
    open: bool = True


class Fleet:
    def __init__(self) -> None:
        self._placer = Placer()
        self._cost: CostModel | None = None
        self._priced_at = 0.0

    def book(self, job: Job, replicas: Sequence[Replica], now: float) -> Booking:
        """Picks one of `replicas`, and counts the request's load and blocks there at once."""
        cost, store = self._prices(replicas, now), _shared_store(job, replicas)
        hits = [_restore(job, replica, store, cost) for replica in replicas]
        matches = [hit.match for hit in hits]
        deepest = max(matches)
        keys = job.keys(replicas[matches.index(deepest)].state.layout)
        last_cached, first_new = branch_point(keys, deepest.matched)
        level_turnovers(replicas)
        candidates = [
            replica.candidate(hit, first_new, now)
            for replica, hit in zip(replicas, hits, strict=True)
        ]
        lengths = job.prompt_tokens, job.max_output_tokens
        best = self._placer.place(candidates, *lengths, last_cached, cost)

        replica, predicted = replicas[best], candidates[best].cached_tokens
        layout = replica.state.layout
        confirmed = _match(job, replica, promised=False)
        promised = []
        if replica.state.caching:
            keys = job.keys(layout)
            promised = [*keys[confirmed.matched :], *_checkpoints(job, layout, matches[best])]
        replica.index.promise(promised)
        replica.take(
            job.prompt_tokens, candidates[best].prefill_seconds(job.prompt_tokens, cost), now
        )
        confirmed_tokens = confirmed.resumed * layout.block_size
        return Booking(job, replica, layout, predicted, confirmed_tokens, promised)

    def finish(self, booking: Booking, keys: Sequence[int], output_tokens: int) -> None:
        """`keys` are those of the prompt and its reply together."""
        self._placer.finished(output_tokens)
        replica, layout = booking.replica, booking.layout
        replica.release(booking.job.prompt_tokens)
        booking.open = False
        reply = []
        if keys and replica.state.caching:
            reply = list(keys[booking.job.prompt_tokens // layout.block_size :])
            if layout.checkpoint_blocks:
                reply.append(checkpoint_key(keys[-1]))
        replica.index.promise(reply)
        replica.index.hand_over(reply)
        replica.index.hand_over(booking.promised)

    def cancel(self, booking: Booking) -> None:
        """Does nothing to a booking that has ended."""
        if booking.open:
            booking.open = False
            booking.replica.release(booking.job.prompt_tokens)
            booking.replica.index.withdraw(booking.promised)

    def _prices(self, replicas: Sequence[Replica], now: float) -> CostModel:
        if self._cost is None or now - self._priced_at > _REPRICE_SECONDS:
            self._cost = mean_cost([replica.state.cost for replica in replicas])
            self._priced_at = now
        return self._cost


def _match(job: Job, replica: Replica, *, promised: bool = True) -> Match:
    state = replica.state
    if not job.prompt_tokens or not state.caching:
        return Match()
    blocks = reusable_blocks(job.prompt_tokens, state.layout.block_size)
    return replica.index.match(job.keys(state.layout), blocks, promised=promised)


def _restore(job: Job, replica: Replica, store: Store, cost: CostModel) -> Restore:
    device, state = _match(job, replica), replica.state
    if not (state.tiers and state.caching and job.prompt_tokens):
        return Restore(device)
    blocks = reusable_blocks(job.prompt_tokens, state.layout.block_size)
    below = replica.index.match_below(job.keys(state.layout), blocks, device, store)
    return cheapest_restore(device, below, state.layout, cost)


def _shared_store(job: Job, replicas: Sequence[Replica]) -> Store:
    """All engines read one store. The one that has seen most of the prompt there knows best."""
    best = Store()
    for replica in replicas:
        if job.prompt_tokens and (store := replica.index.store):
            layout = replica.state.layout
            blocks = reusable_blocks(job.prompt_tokens, layout.block_size)
            if (reach := leading_run(job.keys(layout), best.reach, blocks, store)) > best.reach:
                best = Store(store, reach)
    return best


def _checkpoints(job: Job, layout: CacheLayout, match: Match) -> list[int]:
    if not layout.checkpoint_blocks:
        return []
    keys = job.keys(layout)
    places = planned_checkpoints(job.prompt_tokens, job.resume_points, layout.block_size, *match)
    return [checkpoint_key(keys[place - 1]) for place in places]
