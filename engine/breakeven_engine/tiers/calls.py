"""Calls to a store, made on threads and timed there, because the step loop looks in only rarely."""

import logging
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from time import perf_counter, thread_time
from typing import Generic, NamedTuple, TypeVar

from breakeven_core.protocol import TierState
from breakeven_engine.tiers.store import StoreError

log = logging.getLogger(__name__)

T = TypeVar("T")
# A store that has been silent for this long is given up on.
STALL_SECONDS = 1.0
_QUIET_SECONDS = 60


class Outcome(NamedTuple, Generic[T]):
    value: T | None
    """None if the store failed."""
    started: float
    ended: float
    cpu_seconds: float


Call = Future[Outcome[T]]


class Calls:
    def __init__(self, state: TierState, threads: int) -> None:
        self._state = state
        self._threads = ThreadPoolExecutor(threads, f"{state.name}-tier")
        self._quiet_until = 0.0

    def start(self, work: Callable[[], T]) -> Call[T]:
        def timed() -> Outcome[T]:
            started, cpu, value = perf_counter(), thread_time(), None
            try:
                value = work()
            except StoreError as error:
                self.failed(str(error))
            except Exception as error:  # whatever a client library raises must not end the steps
                self.failed(f"{type(error).__name__}: {error}"[:200])
            return Outcome(value, started, perf_counter(), thread_time() - cpu)

        return self._threads.submit(timed)

    def failed(self, cause: str) -> None:
        self._state.failures += 1
        if perf_counter() > self._quiet_until:
            self._quiet_until = perf_counter() + _QUIET_SECONDS
            log.warning("the %s cache failed, which costs only misses: %s", self._state.name, cause)
