"""Runs one CacheBenchmark to its end."""

import pydantic

from breakeven_core.cache_benchmark import CacheBenchmark, CacheBenchmarkStatus
from breakeven_core.resources import ServedModel
from breakeven_operator import benchmark_job, benchmarks, giving_way
from breakeven_operator.kept_templates import vllm_image
from breakeven_operator.kinds import (
    DEPLOYMENT,
    JOB,
    NETWORK_POLICY,
    POD,
    SERVED_MODEL,
    SETUP_LABEL,
    Object,
    Owner,
    is_automatic,
)
from breakeven_operator.problems import Problem
from breakeven_operator.tax_source import setup_of
from breakeven_operator.worker import Worker, invalid_spec, obstacle
from breakeven_operator.writer import now

_RECHECK_SECONDS = 2


class BenchmarkWorker(Worker):
    _setup: str | None = None
    """The model's, when it was last asked to start."""

    async def reconcile(self, body: Object) -> float | None:
        benchmark = CacheBenchmark.model_validate(body, extra="ignore")
        if benchmark.status.completion_time:
            ended_early = any(c.reason in giving_way.REASONS for c in benchmark.status.conditions)
            if ended_early and (job := self._job()):
                await self._writer.delete(JOB, job["metadata"]["name"])
            return None
        problem = None if self._job() else await obstacle(self._start(benchmark))
        if job := self._job():
            self._setup = job["metadata"]["labels"].get(SETUP_LABEL)
            status = benchmarks.progress(benchmark, job, self._pods(), now())
        else:
            status = benchmarks.waiting(benchmark, problem or Problem("Starting", "no Job"), now())
        may_end_early = is_automatic(body) and not status.completion_time
        if may_end_early and (cause := self._cause_to_end(body, status)):
            status = benchmarks.failed(benchmark, cause, now())
        status = status.model_copy(update={"setup": self._setup})
        if status != benchmark.status:
            await self._writer.set_status(status)
            self._writer.log(f"{status.phase}: {status.message}")
            if status.completion_time:
                failed = status.phase == "Failed"
                await self._writer.announce(str(status.phase), str(status.message), warning=failed)
        return _RECHECK_SECONDS if may_end_early or not job else None

    def _job(self) -> Object | None:
        owner = self.owner
        name = owner.child_name(benchmark_job.JOB_SUFFIX)
        job = self._context.cache.get(JOB, owner.namespace, name)
        return job if job and owner.owns(job) else None

    def _pods(self) -> list[Object]:
        job = self._job()
        return [pod for pod in self._context.cache.pods(self.owner) if job and _is_of(job, pod)]

    async def _start(self, benchmark: CacheBenchmark) -> None:
        """Only once: a later change of the ServedModel does not disturb a run."""
        model, image = self._model(benchmark.spec.served_model)
        self._setup = setup_of(model, image)
        if model.spec.paused:
            raise Problem("Paused", f"ServedModel {model.metadata.name} is paused")
        job = benchmark_job.job(benchmark, model, image, self._context.installation)
        job["metadata"]["labels"][SETUP_LABEL] = self._setup
        await self._writer.converge(NETWORK_POLICY, benchmark_job.fence(self.owner))
        await self._writer.converge(JOB, job)

    def _model(self, name: str) -> tuple[ServedModel, str]:
        """With its engines' image."""
        cache, namespace = self._context.cache, self.owner.namespace
        body = cache.get(SERVED_MODEL, namespace, name)
        if not body:
            raise Problem("ModelMissing", f"there is no ServedModel {name} in this namespace")
        try:
            model = ServedModel.model_validate(body, extra="ignore")
        except pydantic.ValidationError as error:
            raise invalid_spec(error) from None
        if model.spec.runtime != "VLLM":
            return model, model.spec.image or self._context.installation.engine_image
        engines = Owner.of(SERVED_MODEL, model.metadata).child_name("engine")
        return model, vllm_image(model, cache.get(DEPLOYMENT, namespace, engines))

    def _cause_to_end(self, body: Object, status: CacheBenchmarkStatus) -> Problem | None:
        try:
            model, image = self._model(body["spec"]["servedModel"])
        except Problem as problem:
            return Problem("Withdrawn", problem.message)
        cache, job = self._context.cache, self._job()
        return (
            giving_way.withdrawal(model.spec, same_setup=setup_of(model, image) == self._setup)
            or (
                giving_way.displacement(job, cache.all(POD), cache.all(DEPLOYMENT)) if job else None
            )
            or giving_way.lack_of_room(body, self._pods(), status.message, now())
        )


def _is_of(job: Object, pod: Object) -> bool:
    """An earlier benchmark of the same name may have left a pod behind."""
    owners = pod["metadata"].get("ownerReferences", [])
    return any(owner["uid"] == job["metadata"]["uid"] for owner in owners)
