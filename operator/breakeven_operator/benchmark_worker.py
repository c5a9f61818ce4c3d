"""Runs one CacheBenchmark to its end."""

import pydantic

from breakeven_core.cache_benchmark import CacheBenchmark
from breakeven_core.resources import ServedModel
from breakeven_operator import benchmarks
from breakeven_operator.kinds import JOB, SERVED_MODEL, Object
from breakeven_operator.problems import Problem
from breakeven_operator.worker import Worker, invalid_spec, obstacle
from breakeven_operator.writer import now

_WAITING_RECHECK_SECONDS = 2


class BenchmarkWorker(Worker):
    async def reconcile(self, body: Object) -> float | None:
        benchmark = CacheBenchmark.model_validate(body, extra="ignore")
        if benchmark.status.completion_time:
            return None
        problem = None if self._job() else await obstacle(self._start(benchmark))
        if job := self._job():
            pods = [pod for pod in self._context.cache.pods(self.owner) if _is_of(job, pod)]
            status = benchmarks.progress(benchmark, job, pods, now())
        else:
            status = benchmarks.waiting(benchmark, problem or Problem("Starting", "no Job"), now())
        if status != benchmark.status:
            await self._writer.set_status(status)
            self._writer.log(f"{status.phase}: {status.message}")
            if status.completion_time:
                failed = status.phase == "Failed"
                await self._writer.announce(str(status.phase), str(status.message), warning=failed)
        return None if job else _WAITING_RECHECK_SECONDS

    def _job(self) -> Object | None:
        owner = self.owner
        job = self._context.cache.get(JOB, owner.namespace, owner.child_name(benchmarks.JOB_SUFFIX))
        return job if job and owner.owns(job) else None

    async def _start(self, benchmark: CacheBenchmark) -> None:
        """Only once: a later change of the ServedModel does not disturb a run."""
        name = benchmark.spec.served_model
        body = self._context.cache.get(SERVED_MODEL, self.owner.namespace, name)
        if not body:
            raise Problem("ModelMissing", f"there is no ServedModel {name} in this namespace")
        try:
            model = ServedModel.model_validate(body, extra="ignore")
        except pydantic.ValidationError as error:
            raise invalid_spec(error) from None
        if model.spec.paused:
            raise Problem("Paused", f"ServedModel {name} is paused")
        job = benchmarks.job(benchmark, model, self._context.installation)
        await self._writer.converge(JOB, job)


def _is_of(job: Object, pod: Object) -> bool:
    """An earlier benchmark of the same name may have left a pod behind."""
    owners = pod["metadata"].get("ownerReferences", [])
    return any(owner["uid"] == job["metadata"]["uid"] for owner in owners)
