"""The control loop for one model: read, decide, apply, report.

The operator and `breakeven up` run this same loop, over a backend of pods or of processes.
"""

import asyncio
import contextlib
import logging
import ssl
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from functools import partial
from typing import Any, Protocol

import httpx
import msgspec

from breakeven_core import protocol
from breakeven_core.cost import CostModel
from breakeven_core.decision import Taxes, window_seconds
from breakeven_core.diagnosis import LiveDiagnosis
from breakeven_core.measurement import Measurement
from breakeven_core.meter import RESTART_SECONDS, Meter
from breakeven_core.mode import Mode, on_off
from breakeven_core.protocol import CachingSwitch, EngineState, ServedRequest, TrafficPage
from breakeven_core.resources import CachingSpec, CachingStatus
from breakeven_core.restart import Replicas
from breakeven_core.restoring import pooled_layout
from breakeven_core.sizing import SizeAdvisor
from breakeven_core.traffic_shape import TrafficShape

log = logging.getLogger(__name__)

# A step waits this long for peers that answered last time. A later answer counts in the next step.
PATIENCE_SECONDS = 1.0
_TIMEOUT_SECONDS = 10.0
_MAX_REPLY_BYTES = 32 << 20


@dataclass(frozen=True, slots=True)
class Fleet:
    """One model as it runs now. URLs have no path."""

    name: str
    caching: CachingSpec
    engines: Sequence[str]
    routers: Sequence[str]
    token: str
    paused: bool = False
    """Keeps the current mode, whatever the spec or the decision say."""
    replicas: Replicas | None = None
    """For engines that must restart to toggle."""
    measured: Measurement | None = None
    """For those too: they can neither time their tax nor fit a cost model."""


@dataclass(frozen=True, slots=True)
class Report:
    caching: CachingStatus
    in_mode: frozenset[str]
    """The engines that answer, and cache or not as `caching.enabled` says."""
    problems: Mapping[str, str]
    """Why an engine or router gave no answer, by URL."""
    flipped: bool
    """`caching.enabled` changed in this step."""
    shape: TrafficShape | None = None
    devices: frozenset[str] = frozenset()
    """What the engines run on."""


class Backend(Protocol):
    def fleet(self) -> Fleet: ...

    async def report(self, report: Report) -> None:
        """Called at every step. The report of an idle model does not change."""


class Clock:
    """Spans are timed on the monotonic clock, so that a jump of the date decides nothing."""

    def monotonic(self) -> float:
        return time.monotonic()

    def date(self) -> datetime:
        return datetime.now(UTC).replace(microsecond=0)


def control_client() -> httpx.AsyncClient:
    """One for each model, because httpx scans its whole pool at every request.

    Peers speak plain HTTP, so no certificates are loaded. Tokens never go to a proxy.
    """
    no_certificates = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    limits = httpx.Limits(max_connections=None, max_keepalive_connections=None, keepalive_expiry=30)
    return httpx.AsyncClient(verify=no_certificates, trust_env=False, limits=limits, timeout=None)


class ControlLoop:
    def __init__(
        self,
        backend: Backend,
        client: httpx.AsyncClient,
        stored: CachingStatus | None = None,
        clock: Clock | None = None,
    ) -> None:
        self._backend, self._client, self._clock = backend, client, clock or Clock()
        self._fleet = backend.fleet()
        now = self._clock.monotonic()
        self._meter = Meter(window_seconds(self._fleet.caching))
        self._diagnosis = LiveDiagnosis()
        self._sizing = SizeAdvisor(stored.size_advice if stored else None)
        self._mode = Mode(self._fleet.caching, stored, now, self._clock.date())
        if stored:
            self._meter.taxes = None if stored.tax is None else Taxes(stored.tax, stored.tax)
            self._meter.lost_traffic(now)
        self._states: dict[str, EngineState] = {}
        self._cursors: dict[str, tuple[str, int]] = {}
        self._uncounted: list[tuple[float, ServedRequest]] = []
        self._uncounted_bytes = 0
        self._problems: dict[str, str] = {}
        self._calls: dict[str, asyncio.Task[None]] = {}
        self._woken = asyncio.Event()
        self._next_step_done = asyncio.Event()

    async def run(self) -> None:
        """Steps until cancelled."""
        try:
            while True:
                self._woken.clear()
                done, self._next_step_done = self._next_step_done, asyncio.Event()
                try:
                    await self.step()
                except Exception:
                    log.exception("%s: a step of the control loop failed", self._fleet.name)
                done.set()
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(min(max(self._meter.window / 10, 0.25), 5)):
                        await self._woken.wait()
        finally:
            for call in self._calls.values():
                call.cancel()

    def wake(self) -> None:
        """Steps at once, because the spec or the fleet has changed."""
        self._woken.set()

    async def refresh(self) -> None:
        """Waits for a step of `run` that begins after this call. Callers share that step."""
        self.wake()
        await self._next_step_done.wait()

    async def step(self) -> Report:
        fleet = self._backend.fleet()
        self._follow_spec(fleet)
        self._forget_departed()
        engines = dict.fromkeys(fleet.engines, self._sync_engine)
        await self._call(engines | dict.fromkeys(fleet.routers, self._read_router))
        await self._count()

        was_enabled = self._mode.status.enabled
        self._decide()
        status = self._mode.status
        if flipped := status.enabled != was_enabled:
            log.info("%s: caching %s: %s", fleet.name, on_off(status.enabled), status.message)
            await self._call(engines)
        in_mode = frozenset(
            url
            for url, state in self._states.items()
            if state.caching == status.enabled and url not in self._problems
        )
        devices = frozenset(state.device for state in self._states.values())
        shape = self._meter.traffic.shape()
        report = Report(status, in_mode, dict(self._problems), flipped, shape, devices)
        await self._backend.report(report)
        return report

    def _forget_departed(self) -> None:
        present = {*self._fleet.engines, *self._fleet.routers}
        for url in self._calls.keys() - present:
            self._calls.pop(url).cancel()
            for table in (self._states, self._cursors, self._problems):
                table.pop(url, None)

    async def _call(self, peers: Mapping[str, Callable[[str], Awaitable[None]]]) -> None:
        """Each peer has its own task, so one that hangs holds up nobody else."""
        for url, call in peers.items():
            if url not in self._calls or self._calls[url].done():
                self._calls[url] = asyncio.create_task(self._attempt(url, call))
        answering = {self._calls[url]: url for url in peers if url not in self._problems}
        if answering:
            _, late = await asyncio.wait(answering, timeout=PATIENCE_SECONDS)
            self._problems.update({answering[call]: "it is slow to answer" for call in late})

    async def _attempt(self, url: str, call: Callable[[str], Awaitable[None]]) -> None:
        try:
            async with asyncio.timeout(_TIMEOUT_SECONDS):
                await call(url)
        except httpx.HTTPStatusError as error:
            self._problems[url] = f"it answers with status {error.response.status_code}"
        except (httpx.HTTPError, msgspec.DecodeError, TimeoutError) as error:
            self._problems[url] = str(error) or type(error).__name__
        else:
            self._problems.pop(url, None)

    async def _ask(self, method: str, url: str, **options: Any) -> bytes:
        headers = {"Authorization": f"Bearer {self._fleet.token}"} if self._fleet.token else {}
        body = bytearray()
        async with self._client.stream(method, url, headers=headers, **options) as response:
            async for part in response.raise_for_status().aiter_bytes():
                body += part
                if len(body) > _MAX_REPLY_BYTES:
                    raise httpx.DecodingError(f"its answer is over {_MAX_REPLY_BYTES >> 20} MiB")
        return bytes(body)

    async def _sync_engine(self, url: str) -> None:
        decode = partial(msgspec.json.decode, type=EngineState)
        state = self._states[url] = decode(await self._ask("GET", url + protocol.STATE_PATH))
        enabled, cost = self._mode.status.enabled, _cost(self._fleet)
        change: CachingSwitch | CostModel
        if state.toggles_live and state.caching != enabled:
            path, change = protocol.CACHING_PATH, CachingSwitch(enabled)
        elif not state.toggles_live and cost and state.cost != cost:
            path, change = protocol.COST_PATH, cost  # routers hear of it from the engine
        else:
            return
        reply = await self._ask("PUT", url + path, json=msgspec.to_builtins(change))
        self._states[url] = decode(reply)

    async def _read_router(self, url: str) -> None:
        more = True
        while more and self._uncounted_bytes < _MAX_REPLY_BYTES:
            boot_id, after = self._cursors.get(url, (None, 0))
            query = {"model": self._fleet.name, "after": after}
            reply = await self._ask("GET", url + protocol.TRAFFIC_PATH, params=query)
            page = msgspec.msgpack.decode(reply, type=TrafficPage)
            now = self._clock.monotonic()
            restarted = boot_id not in (None, page.boot_id)
            if restarted or page.first > after + 1:
                self._meter.lost_traffic(now)
            if restarted:
                del self._cursors[url]
                continue
            self._uncounted += [(now - r.started_ago + r.seconds, r) for r in page.requests]
            self._uncounted_bytes += len(reply) if page.requests else 0
            self._cursors[url] = (page.boot_id, page.first + len(page.requests) - 1)
            more = page.more and bool(page.requests)

    async def _count(self) -> None:
        meter = self._meter
        meter.read_engines(self._states, self._clock.monotonic())
        if meter.layout is None or meter.cost is None:
            return
        pooled = pooled_layout(meter.layout, meter.caches, meter.tiers, meter.cost)
        self._diagnosis.model(pooled, meter.caches, meter.window)
        self._sizing.model(meter.layout, meter.caches, meter.tiers, pooled)
        requests, self._uncounted, self._uncounted_bytes = self._uncounted, [], 0
        requests.sort(key=lambda timed: timed[0])
        for number, (finished, request) in enumerate(requests, 1):
            self._sizing.serve(request, meter.serve(request, finished).tokens)
            self._diagnosis.serve(request, finished)
            if number % 64 == 0:  # other models, and in `up` the router, share this event loop
                await asyncio.sleep(0)

    def _follow_spec(self, fleet: Fleet) -> None:
        meter = self._meter
        meter.window = window_seconds(fleet.caching)
        meter.routers = max(len(fleet.routers), 1)
        if fleet.replicas:
            meter.restart_seconds = fleet.replicas.start_seconds or RESTART_SECONDS
        if _cost(fleet) and not _cost(self._fleet):
            meter.forget_history()  # it was priced by a guess
        self._fleet = fleet

    def _decide(self) -> None:
        fleet, now = self._fleet, self._clock.monotonic()
        missing = any(url in self._problems for url in fleet.routers) or all(
            url in self._problems for url in fleet.engines
        )
        evidence = self._meter.evidence(now, missing=missing)
        if (tax := fleet.caching.tax) is not None:
            evidence = replace(evidence, taxes=Taxes(tax, tax))
        elif fleet.replicas:
            evidence = replace(evidence, taxes=fleet.measured and fleet.measured.taxes)
        mode, date = self._mode, self._clock.date()
        mode.settle(evidence, fleet.caching, fleet.replicas, now, date, paused=fleet.paused)
        mode.status.misses = self._diagnosis.misses() or mode.status.misses
        mode.status.size_advice = self._sizing.advice


def _cost(fleet: Fleet) -> CostModel | None:
    return fleet.measured.cost if fleet.measured else None
