"""What a router does with a request after its reply: it looks for flaws, and records it.

This runs in a thread of its own and within a share of one core, so no client waits for it.
"""

import logging
import time
from concurrent.futures import Future, ThreadPoolExecutor

from breakeven_core.flaws import FlawFinder
from breakeven_core.prompts import Body
from breakeven_core.protocol import EngineState, ServedRequest
from breakeven_router.recording import TraceRecorder

log = logging.getLogger(__name__)

_CORE_SHARE = 0.01
# Flaws show only between neighbouring requests, so a busy router looks at runs of them.
_RUN_SECONDS = 0.3
_MOST_HELD_BODIES = 64
_MOST_PENDING = 4096


class Study:
    def __init__(self, recorder: TraceRecorder | None = None) -> None:
        self._recorder = recorder
        self._finder = FlawFinder()
        self._thread = ThreadPoolExecutor(1, "study")
        self._pending: set[Future[None]] = set()
        self._spent = 0.0
        self._next_run = 0.0

    def add(
        self, served: ServedRequest, body: Body, salt: str, engine: EngineState, replicas: int
    ) -> None:
        """Fills in `served.flaws` a moment later, if there is time."""
        pending = len(self._pending)
        inspected = body if pending < _MOST_HELD_BODIES and self._has_time() else None
        arrived = time.time() - served.started_ago

        def work() -> None:
            if inspected and self._has_time():
                self._inspect(served, inspected, salt)
            if self._recorder:
                self._recorder.record(served, arrived, engine, replicas)

        if (inspected or self._recorder) and pending < _MOST_PENDING:
            self._pending.add(future := self._thread.submit(work))
            future.add_done_callback(self._done)

    def close(self) -> None:
        """Blocks until all is recorded."""
        self._thread.shutdown()
        if self._recorder:
            self._recorder.close()

    def _has_time(self) -> bool:
        return self._spent < _RUN_SECONDS or time.monotonic() >= self._next_run

    def _inspect(self, served: ServedRequest, body: Body, salt: str) -> None:
        if time.monotonic() >= self._next_run:
            self._spent, self._next_run = 0, time.monotonic() + _RUN_SECONDS / _CORE_SHARE
        started = time.thread_time()
        served.flaws = self._finder.inspect(body, salt, served.prompt_tokens)
        self._spent += time.thread_time() - started

    def _done(self, work: Future[None]) -> None:
        self._pending.discard(work)
        if error := work.exception():
            log.error("a request could not be studied", exc_info=error)
