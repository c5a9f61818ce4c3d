"""Keeps one engine running, as a kubelet keeps a pod: it is replaced if it ends or is unwell."""

import asyncio
import logging
import time
from collections.abc import Callable

import httpx

from breakeven_cli.local.engines import LocalEngine
from breakeven_core.errors import ModelError

log = logging.getLogger(__name__)

_MAX_BACKOFF_SECONDS = 30
_READY_POLL_SECONDS = 0.2
_HEALTH_POLL_SECONDS = 2
_HUNG_SECONDS = 30


class Keeper:
    def __init__(
        self,
        engine: LocalEngine,
        client: httpx.AsyncClient,
        mode: Callable[[], bool],
        startup_seconds: float,
    ) -> None:
        self.engine = engine
        self.caching = mode()
        """The mode that it was last started in."""
        self.ready = False
        self.failure = ""
        """Why it last ended, until it is ready again."""
        self.start_seconds: float | None = None
        self._client, self._mode, self._startup_seconds = client, mode, startup_seconds

    async def run(self, *, must_start: bool) -> None:
        """`must_start`: a failure before it was ever ready would only repeat, so it is an error."""
        backoff = 0.0
        while True:
            self.caching = self._mode()
            cause = await self.run_once()
            if must_start and self.start_seconds is None:
                raise ModelError(cause)
            backoff = 0.5 if self.ready else min(max(2 * backoff, 1), _MAX_BACKOFF_SECONDS)
            self.ready, self.failure = False, cause
            log.warning("%s: %s; starting another", self.engine.name, cause)
            await asyncio.sleep(backoff)

    async def run_once(self) -> str:
        """Until it ends or has to be killed. Says why."""
        watching = asyncio.create_task(self._watch())
        try:
            cause = await self.engine.run(caching=self.caching)
            return watching.result() if watching.done() else cause
        finally:
            watching.cancel()

    async def _watch(self) -> str:
        started = time.monotonic()
        while await self._probe("/readyz") != 200:
            if time.monotonic() - started > self._startup_seconds:
                self.engine.kill()
                return f"the engine was not ready in {self._startup_seconds:g} s (startupTimeout)"
            await asyncio.sleep(_READY_POLL_SECONDS)
        self.ready, self.failure, self.start_seconds = True, "", time.monotonic() - started
        failures = 0
        while failures < 2:  # one failure may be its exit, which says more about itself
            await asyncio.sleep(_HEALTH_POLL_SECONDS)
            status = await self._probe("/healthz")
            failures = 0 if status == 200 else failures + 1
        self.engine.kill()
        return f"the engine's /healthz {f'answers {status}' if status else 'does not answer'}"

    async def _probe(self, path: str) -> int | None:
        try:
            reply = await self._client.get(self.engine.url + path, timeout=_HUNG_SECONDS / 2)
        except httpx.HTTPError:
            return None
        return reply.status_code
