"""A router's tie to one engine: it follows the engine's events, and knows whether it is fit."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable

import aiohttp
import msgspec

from breakeven_core.fleet import Replica
from breakeven_core.protocol import ENGINE_TOKEN_VARIABLE, EVENTS_PATH, CacheEvent, EngineCounters

log = logging.getLogger(__name__)

_SILENCE_SECONDS = 10.0  # an event is due every second
_RETRY_SECONDS = 0.25
# A hit can also fall short because it was evicted while the request queued. A busy engine does
# that all the time, and should not be asked for a snapshot each time.
_DOUBT_SECONDS = 5
_LONGEST_SHUN_SECONDS = 30
_MAX_EVENT_BYTES = 256 << 20
_decode_event = msgspec.msgpack.Decoder(CacheEvent).decode


class EngineLink:
    def __init__(
        self, url: str, on_change: Callable[[], None], on_resync: Callable[[str], None]
    ) -> None:
        self.url = url
        self.replica = Replica(url)
        self.problem: str | None = "has not answered yet"
        """Why it gets no requests, if so."""
        self.tried = False
        self.progressed_at = 0.0
        """When its counters last moved. Unlike a heartbeat, that shows that it is working."""
        self.shunned_until = 0.0
        """Before then it gets requests only if no other engine can take them."""
        self._shun_seconds = 0.0
        self._on_change = on_change
        self._on_resync = on_resync
        self._synced = False
        self._suspended = asyncio.Event()
        self._doubted = False
        self._next_doubt = 0.0

    @property
    def ready(self) -> bool:
        return self.problem is None

    def suspend(self, problem: str) -> None:
        """Takes the engine out until its /readyz succeeds."""
        self._suspended.set()
        self._report(problem)

    def shun(self, at_least: float = 1) -> None:
        """For an engine that passes /readyz and fails requests. Each relapse doubles its time."""
        if (now := time.monotonic()) >= self.shunned_until:
            self._shun_seconds = min(max(2 * self._shun_seconds, at_least), _LONGEST_SHUN_SECONDS)
            self.shunned_until = now + self._shun_seconds

    def trust(self) -> None:
        self.shunned_until = self._shun_seconds = 0

    def doubt(self) -> None:
        """Asks for a new snapshot, because a hit was shorter than the events had promised."""
        self._doubted = True

    async def run(self, session: aiohttp.ClientSession) -> None:
        await asyncio.gather(self._follow(session), self._probe(session))

    async def _follow(self, session: aiohttp.ClientSession) -> None:
        while True:
            try:
                reason = await self._read_events(session)
            except (aiohttp.ClientError, OSError) as error:
                self._synced = False
                self._report(_describe(error))
            else:
                # The old index serves for the moment that a new snapshot takes.
                self._on_resync(reason)
                if reason != "malformed":
                    await asyncio.sleep(_RETRY_SECONDS / 10)
                    continue
                self._synced = False
                self._report("sent an event that cannot be read: is it of another version?")
            await asyncio.sleep(_RETRY_SECONDS)

    async def _read_events(self, session: aiohttp.ClientSession) -> str:
        """Returns the reason for which a snapshot is needed."""
        async with asyncio.timeout(_SILENCE_SECONDS):
            socket = await session.ws_connect(
                self.url + EVENTS_PATH,
                max_msg_size=_MAX_EVENT_BYTES,
                timeout=aiohttp.ClientWSTimeout(ws_receive=_SILENCE_SECONDS, ws_close=0.1),
            )
        async with socket:
            async for message in socket:
                if message.type is aiohttp.WSMsgType.ERROR:
                    break
                try:
                    event = _decode_event(message.data)
                except (msgspec.DecodeError, TypeError):
                    return "malformed"
                if not self._apply(event):
                    return "gap"
                if self._doubted and time.monotonic() >= self._next_doubt:
                    self._doubted, self._next_doubt = False, time.monotonic() + _DOUBT_SECONDS
                    return "short_hit"
        raise ConnectionResetError

    def _apply(self, event: CacheEvent) -> bool:
        now, before = time.monotonic(), self.replica.index.state
        if not self.replica.apply(event, now):
            return False
        if before and _work(before.counters) != _work(event.state.counters):
            self.progressed_at = now
        if not self._synced:
            self._synced = True
            if not self._suspended.is_set():
                self._report(None)
        return True

    async def _probe(self, session: aiohttp.ClientSession) -> None:
        timeout = aiohttp.ClientTimeout(total=_SILENCE_SECONDS)
        while await self._suspended.wait():
            await asyncio.sleep(_RETRY_SECONDS)
            with contextlib.suppress(aiohttp.ClientError, OSError):
                async with session.get(f"{self.url}/readyz", timeout=timeout) as reply:
                    if reply.status == 200:
                        self._suspended.clear()
                        if self._synced:
                            self._report(None)

    def _report(self, problem: str | None) -> None:
        if problem is None:
            log.info("engine %s is ready", self.url)
        elif self.ready or (problem != self.problem and ENGINE_TOKEN_VARIABLE in problem):
            log.warning("engine %s %s", self.url, problem)
        self.problem, self.tried = problem, True
        self._on_change()


def _work(counters: EngineCounters) -> tuple[float, int]:
    return counters.step_seconds, counters.output_tokens


def _describe(error: Exception) -> str:
    match error:
        case aiohttp.WSServerHandshakeError(status=401 | 403):
            return f"refuses this router's token: give both the same {ENGINE_TOKEN_VARIABLE}"
        case aiohttp.WSServerHandshakeError(status=503):
            return "is loading its model or shutting down"
        case aiohttp.WSServerHandshakeError(status=status):
            return f"is not a Breakeven engine: {EVENTS_PATH} answers {status}"
        case TimeoutError():
            return f"has been silent for {_SILENCE_SECONDS:g} s"
        case aiohttp.ClientConnectorError():
            return "cannot be reached"
    return "closed the connection"
