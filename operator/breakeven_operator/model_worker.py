"""Keeps one ServedModel's children and status right, and is its control loop's backend for pods."""

import asyncio
import time
from dataclasses import replace

import pydantic

from breakeven_core.control import ControlLoop, Fleet, Report, control_client
from breakeven_core.resources import Condition, ServedModel, ServedModelStatus, Toggle
from breakeven_operator.benchmark_starter import BenchmarkStarter
from breakeven_operator.children import children
from breakeven_operator.credentials import RECHECK_SECONDS, Credentials
from breakeven_operator.giving_way import may_free_room
from breakeven_operator.kinds import CACHE_BENCHMARK, COMPONENT_LABEL, DEPLOYMENT, Object, Owner
from breakeven_operator.problems import Problem
from breakeven_operator.status import KEPT_TOGGLES, differ_only_in_figures, model_status
from breakeven_operator.toggling import replicas_of
from breakeven_operator.worker import Context, Worker, invalid_spec, obstacle
from breakeven_operator.workloads import Workload, is_ready, url_of
from breakeven_operator.writer import now

_FIGURES_EVERY_SECONDS = 10
_UNREACHABLE_AFTER_SECONDS = 12
_OBSTACLE_RECHECK_SECONDS = 3


class ModelWorker(Worker):
    def __init__(self, owner: Owner, context: Context, body: Object) -> None:
        super().__init__(owner, context)
        self._model, _ = _parse(body)
        self._credentials = Credentials(self._writer, context.api)
        self._starter = BenchmarkStarter(self._writer, context)
        # From here on this worker knows the decision best: the stored status may lag.
        self._caching = self._model.status.caching
        self._toggles = self._model.status.toggles or []
        self._unannounced: list[Toggle] = []
        self._http = control_client()
        self._loop = ControlLoop(self, self._http, self._caching)
        self._followed: tuple[Fleet, int] | None = None
        self._silent_since: dict[str, float] = {}
        self._unreachable: dict[str, str] = {}
        self._written_at = 0.0

    async def run(self) -> None:
        try:
            await asyncio.gather(super().run(), self._loop.run())
        finally:
            self._context.metrics.forget(self.owner)
            await self._http.aclose()

    def fleet(self) -> Fleet:
        token, spec = self._credentials.token, self._model.spec
        engines = self._pods("engine") if token else []
        routers = filter(is_ready, self._pods("router") if token else [])
        replicas = measured = None
        if spec.runtime == "VLLM":
            workload, _ = self._workloads()
            replicas = replicas_of(self._model, workload, token, now())
            measured = self._starter.source(self._model, workload).measured
        return Fleet(
            name=self.owner.name,
            caching=spec.caching,
            engines=list(filter(None, map(url_of, engines))),
            routers=list(filter(None, map(url_of, routers))),
            token=token,
            paused=spec.paused,
            replicas=replicas,
            measured=measured,
        )

    async def report(self, report: Report) -> None:
        caching, clock = report.caching, time.monotonic()
        self._silent_since = {url: self._silent_since.get(url, clock) for url in report.problems}
        unreachable = {
            url: report.problems[url]
            for url, since in self._silent_since.items()
            if clock - since > _UNREACHABLE_AFTER_SECONDS
        }
        if report.flipped:
            toggle = Toggle(
                time=caching.last_transition_time,
                enabled=caching.enabled,
                reason=caching.reason,
                message=caching.message,
            )
            self._toggles = [*self._toggles, toggle][-KEPT_TOGGLES:]
            self._unannounced.append(toggle)
            self._context.metrics.count_toggle(self.owner)
        starter = self._starter
        if (bool(report.shape), report.devices) != (bool(starter.shape), starter.devices):
            self.wake()
        starter.shape, starter.devices = report.shape, report.devices
        if (caching, unreachable) != (self._caching, self._unreachable):
            self._caching, self._unreachable = caching, unreachable
            self.wake()

    async def reconcile(self, body: Object) -> float:
        self._model, invalid = _parse(body)
        self._follow_fleet()
        failure = invalid or await obstacle(self._converge())
        (engines, routers), tax = self._workloads(), None
        if self._model.spec.runtime == "VLLM" and not invalid:
            tax = self._starter.source(self._model, engines).verdict(settled=engines.is_settled)
        status = model_status(
            self._model,
            engines,
            routers,
            caching=self._caching,
            toggles=self._toggles,
            failure=failure,
            unreachable=self._unreachable,
            tax=tax,
            now=now(),
        )
        self._context.metrics.observe(self.owner, status)
        due = await self._publish(status)
        while self._unannounced:
            toggle = self._unannounced[0]
            reason = "CachingOn" if toggle.enabled else "CachingOff"
            failed = toggle.reason == "RolledBack"
            await self._writer.announce(reason, toggle.message, warning=failed)
            del self._unannounced[0]
        return min(due, _OBSTACLE_RECHECK_SECONDS) if failure else due

    async def _converge(self) -> None:
        await self._credentials.ensure(self._model)
        self._follow_fleet()
        token, installation = self._credentials.token, self._context.installation
        for kind, child in children(self._model, *self._workloads(), token, installation, now()):
            await self._writer.converge(kind, child)
        if self._model.spec.runtime == "VLLM":
            await self._starter.converge(self._model, self._workloads()[0])

    def _follow_fleet(self) -> None:
        """A new pod takes the current mode at once, and not at the loop's next step."""
        present = self.fleet(), sum(map(is_ready, self._pods("engine")))
        if present != self._followed:
            self._followed = present
            self._loop.wake()

    async def _publish(self, status: ServedModelStatus) -> float:
        """Returns the seconds until the next reconcile is due."""
        stored = self._model.status
        if status == stored:
            return RECHECK_SECONDS
        wait = self._written_at + _FIGURES_EVERY_SECONDS - time.monotonic()
        if wait > 0 and differ_only_in_figures(status, stored):
            return wait
        await self._writer.set_status(status)
        self._written_at = time.monotonic()
        known = {(each.type, each.status, each.reason) for each in stored.conditions}
        for condition in status.conditions:
            if (condition.type, condition.status, condition.reason) not in known:
                await self._tell(condition)
        return RECHECK_SECONDS

    async def _tell(self, condition: Condition) -> None:
        if (condition.type, condition.status) == ("Degraded", "True"):
            self._writer.log(f"degraded: {condition.message}")
            await self._writer.announce(condition.reason, condition.message, warning=True)
        elif (condition.type, condition.status) == ("Ready", "True"):
            self._writer.log(f"ready: {condition.message}")

    def _workloads(self) -> tuple[Workload, Workload]:
        def workload(component: str, replicas: int) -> Workload:
            owner = self.owner
            found = self._context.cache.get(
                DEPLOYMENT, owner.namespace, owner.child_name(component)
            )
            deployment = found if found and owner.owns(found) else None
            ended = self._pods(component, ended=True)
            seen = Workload(component, replicas, deployment, self._pods(component), ended)
            benchmarks = self._context.cache.all(CACHE_BENCHMARK) if seen.has_old_pods else []
            return replace(seen, room_may_come=any(may_free_room(b, now()) for b in benchmarks))

        spec = self._model.spec
        return workload("engine", spec.replicas), workload("router", spec.router.replicas)

    def _pods(self, component: str, *, ended: bool = False) -> list[Object]:
        return [
            pod
            for pod in self._context.cache.pods(self.owner)
            if pod["metadata"]["labels"].get(COMPONENT_LABEL) == component
            and (pod["status"].get("phase") in ("Failed", "Succeeded")) == ended
        ]


def _parse(body: Object) -> tuple[ServedModel, Problem | None]:
    """Unknown fields are ignored: during an upgrade the CRD may be newer than the operator."""
    try:
        return ServedModel.model_validate(body, extra="ignore"), None
    except pydantic.ValidationError as error:
        frozen = {"model": "unknown", "paused": True, "replicas": body["spec"].get("replicas", 1)}
        if body["spec"].get("runtime") == "VLLM":  # or a toggle in progress would be forgotten
            frozen["runtime"] = "VLLM"
        return ServedModel.model_validate(body | {"spec": frozen}, extra="ignore"), invalid_spec(
            error
        )
