"""One `ServedModel` on this machine: its engines, kept alive and in its mode, and its status."""

import asyncio
import itertools
import logging
from collections.abc import Sequence

import httpx

from breakeven_cli.local.engines import local_engine
from breakeven_cli.local.keeper import Keeper
from breakeven_cli.local.rollout import next_step
from breakeven_cli.local.shares import Share
from breakeven_core.control import Clock, Fleet, Report
from breakeven_core.errors import ModelError
from breakeven_core.resources import (
    CachingStatus,
    Condition,
    ServedModel,
    ServedModelStatus,
    duration_seconds,
)
from breakeven_core.restart import Replica, Replicas
from breakeven_router.route import Route

log = logging.getLogger(__name__)

_STEP_SECONDS = 0.2
_NO_ROOM = (
    "the GPUs have no room for a second vLLM, and the only one is not stopped: "
    "use 2 replicas, or an engine.gpuMemoryUtilization below 0.5"
)


class LocalBackend:
    def __init__(self, model: ServedModel, shares: Sequence[Share], url: str, token: str) -> None:
        """`shares` has one for each replica, and one more if a restart may use it."""
        self.model = model
        self.caching: CachingStatus | None = None
        self.route: Route | None = None
        """Set once the tokenizer has loaded, which the engines do not wait for."""
        self._url, self._token, self._free = url, token, list(shares)
        self._restarts = model.spec.runtime == "VLLM"
        self._patience = duration_seconds(model.spec.startup_timeout)
        self._names = (f"{model.metadata.name}-{number}" for number in itertools.count())
        self._keepers: dict[Keeper, asyncio.Task[None]] = {}
        self._leaving: Keeper | None = None
        self._serving: frozenset[str] = frozenset()
        self._was_ready = self._no_room = False
        self._condition: Condition | None = None

    def fleet(self) -> Fleet:
        spec, replicas = self.model.spec, None
        if self._restarts:
            unstarted = [Replica(self._mode(), False, _NO_ROOM)] * self._no_room
            each = self._replicas() + unstarted
            took = max((keeper.start_seconds or 0 for keeper in self._keepers), default=0)
            replicas = Replicas(each, self._patience, start_seconds=took or None)
        name, engines = self.model.metadata.name, self._urls()
        return Fleet(name, spec.caching, engines, [self._url], self._token, spec.paused, replicas)

    async def report(self, report: Report) -> None:
        self.caching = report.caching
        answering = frozenset(self._urls()).difference(report.problems)
        self._serving = answering if self._restarts else report.in_mode
        self._was_ready |= self.ready
        self._condition = self._ready_condition()

    def connect(self, route: Route) -> None:
        self.route = route
        self._tell_router()

    async def run(self, client: httpx.AsyncClient) -> None:
        """Until cancelled, which stops the engines."""
        async with asyncio.TaskGroup() as tasks:
            while True:
                count, room = self.model.spec.replicas, bool(self._free)
                step = next_step(self._replicas(), self._mode(), count, room=room)
                self._no_room = step == "NoRoom"
                if isinstance(step, int):
                    await self._stop(list(self._keepers)[step])
                elif step == "Start":
                    keeper = self._new_keeper(client)
                    self._keepers[keeper] = tasks.create_task(self._keep(keeper))
                    self._tell_router()
                else:
                    await asyncio.sleep(_STEP_SECONDS)

    def kill(self) -> None:
        for keeper in filter(None, (*self._keepers, self._leaving)):
            keeper.engine.kill()

    @property
    def ready_replicas(self) -> int:
        """Those that the router can use. If they toggle live, they are also in the model's mode."""
        usable = self._serving.intersection(self.route.ready_engines if self.route else ())
        return min(len(usable), self.model.spec.replicas)

    @property
    def ready(self) -> bool:
        return self.caching is not None and self.ready_replicas == self.model.spec.replicas

    def status(self) -> ServedModelStatus:
        self._condition = self._ready_condition()
        return ServedModelStatus(
            endpoint=f"{self._url}/v1",
            replicas=len(self._keepers),
            ready_replicas=self.ready_replicas,
            caching=self.caching,
            conditions=[self._condition],
        )

    def _mode(self) -> bool:
        return self.caching.enabled if self.caching else self.model.spec.caching.mode != "Never"

    def _urls(self) -> list[str]:
        return [keeper.engine.url for keeper in self._keepers]

    def _replicas(self) -> list[Replica]:
        """One that toggles live is always in the right mode. A new one is ready once routed to."""
        mode, routed = self._mode(), self.route.ready_engines if self.route else []
        return [
            Replica(
                caching := keeper.caching if self._restarts else mode,
                keeper.ready and (caching != mode or keeper.engine.url in routed),
                keeper.failure,
            )
            for keeper in self._keepers
        ]

    def _new_keeper(self, client: httpx.AsyncClient) -> Keeper:
        engine = local_engine(next(self._names), self.model, self._free.pop(0), self._token)
        mode = self._mode()
        if self._was_ready:
            log.info("starting %s with caching %s", engine.name, "on" if mode else "off")
        return Keeper(
            engine, client, (lambda: mode) if self._restarts else self._mode, self._patience
        )

    async def _keep(self, keeper: Keeper) -> None:
        try:
            await keeper.run(must_start=not self._was_ready)
        except ModelError as error:
            raise ModelError(f"{self.model.metadata.name}: {error}") from None
        finally:
            keeper.engine.close()

    async def _stop(self, keeper: Keeper) -> None:
        """The router sends it nothing more, and it finishes what it has."""
        self._leaving, task = keeper, self._keepers.pop(keeper)
        self._tell_router()
        task.cancel()
        await asyncio.wait([task])
        self._free.append(keeper.engine.share)
        self._leaving = None
        log.info("%s has stopped", keeper.engine.name)

    def _tell_router(self) -> None:
        if self.route:
            self.route.set_engines(self._urls())

    def _ready_condition(self) -> Condition:
        count = self.model.spec.replicas
        ready = self.ready and bool(count)
        reason, message = "Ready", f"{self.ready_replicas} of {count} engines are ready"
        if not count:
            reason = "ScaledToZero"
        elif not ready:
            failed = [keeper for keeper in self._keepers if keeper.failure]
            reason = "EngineFailed" if failed else "Starting"
            message += "".join(f"; {keeper.engine.name}: {keeper.failure}" for keeper in failed)
        last = self._condition
        same = last and (last.status == "True") == ready
        return Condition(
            type="Ready",
            status="True" if ready else "False",
            reason=reason,
            message=message,
            last_transition_time=last.last_transition_time if last and same else Clock().date(),
        )
