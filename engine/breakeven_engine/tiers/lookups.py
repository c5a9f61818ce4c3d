"""Asks a store what it has of a prompt. A request waits for the answer only if that is quick."""

from collections import deque
from concurrent.futures import wait
from dataclasses import dataclass
from functools import partial
from time import perf_counter
from typing import NamedTuple

from breakeven_core.protocol import TierState
from breakeven_engine.tiers import calls
from breakeven_engine.tiers.store import Addresses, Store
from breakeven_engine.tiers.tier import Offer, Want, state_name

# A lookup may take this long, or a tenth of the prefill that it could save.
_LOOKUP_SECONDS = 0.02
# Planning itself waits for a store that answers this fast, which spares the request a whole step.
_PATIENCE_SECONDS = 0.002
_THREADS = 2


@dataclass(slots=True)
class Lookup:
    call: calls.Call[Offer] | None
    """None if the request is not to wait for an answer."""
    deadline: float = 0
    patience: float = 0

    def result(self) -> Offer | None:
        """None while the request is to go on waiting. Only the first call may block."""
        patience, self.patience = self.patience, 0
        if self.call and wait([self.call], patience).done:
            return self.call.result().value or Offer()
        return None if perf_counter() < self.deadline else Offer()


class _Question(NamedTuple):
    call: calls.Call[Offer]
    asked: float
    recompute_seconds: float


class Lookups:
    def __init__(self, store: Store, addresses: Addresses, state: TierState, hybrid: bool) -> None:
        self._store, self._addresses, self._hybrid = store, addresses, hybrid
        self._calls = calls.Calls(state, _THREADS)
        self._open: deque[_Question] = deque()
        self._latencies = deque([0.0], maxlen=3)

    def find(self, want: Want, recompute_seconds: float) -> Lookup:
        """A store that is too slow to wait for is still asked now and then, to see it recover."""
        self._note_latencies()
        now, latency = perf_counter(), min(self._latencies)
        silent = bool(self._open) and now - self._open[0].asked > calls.STALL_SECONDS
        # A queue of lookups delays nobody, as long as the queue of their prefills would be longer.
        queue = sum(latency / _THREADS - each.recompute_seconds for each in self._open)
        allowed = max(_LOOKUP_SECONDS, recompute_seconds / 10)
        quick = latency + max(queue, 0) < allowed and not silent
        if self._open and not quick:
            return Lookup(None)
        patience = _PATIENCE_SECONDS * (latency < _PATIENCE_SECONDS and not self._open)
        call = self._calls.start(partial(self._look_up, want))
        self._open.append(_Question(call, now, recompute_seconds))
        return Lookup(call, now + calls.STALL_SECONDS, patience) if quick else Lookup(None)

    def _note_latencies(self) -> None:
        while self._open and self._open[0].call.done():
            outcome = self._open.popleft().call.result()
            if (seconds := outcome.ended - outcome.started) > calls.STALL_SECONDS:
                self._latencies.clear()  # one request has waited in vain, and that is enough
            self._latencies.append(seconds)

    def _look_up(self, want: Want) -> Offer:
        digests, address = want.digests, self._addresses.of
        end = want.first + self._store.count(map(address, digests[want.first :]))
        depths = range(end, want.resumed, -1) if self._hybrid else range(0)
        found = self._store.first(address(state_name(digests[depth - 1])) for depth in depths)
        return Offer(end, 0 if found is None else depths[found])
