"""One `ServedModel` on this machine: its engines, kept alive, and its status."""

import asyncio
import logging
import time
from collections.abc import Sequence

from breakeven_cli.local.process import EngineProcess
from breakeven_core.control import Clock, Fleet, Report
from breakeven_core.errors import ModelError
from breakeven_core.resources import CachingStatus, Condition, ServedModel, ServedModelStatus
from breakeven_router.route import Route

log = logging.getLogger(__name__)

_MAX_BACKOFF_SECONDS = 30
_HUNG_SECONDS = 120


class LocalBackend:
    def __init__(
        self, model: ServedModel, engines: Sequence[EngineProcess], url: str, token: str
    ) -> None:
        self.model = model
        self.engines = engines
        self.route: Route | None = None
        """Set once the tokenizer has loaded, which the engines do not wait for."""
        self.caching: CachingStatus | None = None
        self._url, self._token = url, token
        self._in_mode: frozenset[str] = frozenset()
        self._last_answer: dict[str, float] = {}
        self._failures: dict[str, str] = {}
        self._started: set[str] = set()
        self._condition: Condition | None = None

    def fleet(self) -> Fleet:
        spec, urls = self.model.spec, [engine.url for engine in self.engines]
        name = self.model.metadata.name
        return Fleet(name, spec.caching, urls, [self._url], self._token, spec.paused)

    async def report(self, report: Report) -> None:
        self.caching, self._in_mode = report.caching, report.in_mode
        self._started |= report.in_mode
        now = time.monotonic()
        for engine in self.engines:
            if engine.url in report.in_mode:
                self._last_answer[engine.url] = now
                self._failures.pop(engine.name, None)
            elif now - self._last_answer.get(engine.url, now) > _HUNG_SECONDS:
                log.warning("%s has not answered for %d s", engine.name, _HUNG_SECONDS)
                engine.kill()
        self._condition = self._ready_condition()

    async def keep_running(self, engine: EngineProcess) -> None:
        """An engine that fails before it was ever ready will fail again, so that is an error."""
        backoff = 0.0
        while True:
            caching = self.caching.enabled if self.caching else self._starts_caching()
            cause = await engine.run(caching=caching)
            if engine.url not in self._started:
                raise ModelError(f"{self.model.metadata.name}: {cause}")
            was_ready = self._last_answer.pop(engine.url, None)
            backoff = 0.5 if was_ready else min(2 * backoff, _MAX_BACKOFF_SECONDS)
            self._in_mode -= {engine.url}
            self._failures[engine.name] = cause
            log.warning("%s: %s; starting another", engine.name, cause)
            await asyncio.sleep(backoff)

    @property
    def ready_replicas(self) -> int:
        """Those that the router can use, and that are in the model's mode."""
        return len(self._in_mode.intersection(self.route.ready_engines if self.route else ()))

    @property
    def ready(self) -> bool:
        return self.caching is not None and self.ready_replicas == len(self.engines)

    def status(self) -> ServedModelStatus:
        self._condition = self._ready_condition()
        return ServedModelStatus(
            endpoint=f"{self._url}/v1",
            replicas=len(self.engines),
            ready_replicas=self.ready_replicas,
            caching=self.caching,
            conditions=[self._condition],
        )

    def _starts_caching(self) -> bool:
        return self.model.spec.caching.mode != "Never"

    def _ready_condition(self) -> Condition:
        ready = self.ready and bool(self.engines)
        reason, message = "Ready", f"{self.ready_replicas} of {len(self.engines)} engines are ready"
        if not self.engines:
            reason = "ScaledToZero"
        elif not ready:
            reason = "EngineFailed" if self._failures else "Starting"
            message += "".join(f"; {name}: {cause}" for name, cause in self._failures.items())
        last = self._condition
        same = last and (last.status == "True") == ready
        return Condition(
            type="Ready",
            status="True" if ready else "False",
            reason=reason,
            message=message,
            last_transition_time=last.last_transition_time if last and same else Clock().date(),
        )
