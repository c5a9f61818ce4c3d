"""The status that a CacheBenchmark's Job gives it. Pure."""

from datetime import datetime
from typing import Literal

import pydantic

from breakeven_core.benchmark import BenchSummary
from breakeven_core.cache_benchmark import CacheBenchmark, CacheBenchmarkStatus
from breakeven_operator.kinds import Object, condition_of
from breakeven_operator.problems import Problem, pod_problem
from breakeven_operator.status import conditions
from breakeven_operator.workloads import is_leaving


def failed(benchmark: CacheBenchmark, problem: Problem, now: datetime) -> CacheBenchmarkStatus:
    return _status(benchmark, "Failed", problem.reason, problem.message, now)


def waiting(benchmark: CacheBenchmark, problem: Problem, now: datetime) -> CacheBenchmarkStatus:
    return _status(benchmark, "Waiting", problem.reason, problem.message, now)


def progress(
    benchmark: CacheBenchmark, job: Object, its_pods: list[Object], now: datetime
) -> CacheBenchmarkStatus:
    for pod in its_pods:
        problem = pod_problem(pod, now)
        ended = _bench_state(pod).get("terminated")
        if ended and ended["exitCode"] == 0:
            return _result(benchmark, ended.get("message", ""), now)
        if problem and (ended or pod["status"].get("phase") == "Failed"):
            return failed(benchmark, problem, now)
        if problem:
            return waiting(benchmark, problem, now)
    if failure := condition_of(job, "Failed"):
        # A pod that outlasts the deadline is deleted, and with it the reason why it was waiting.
        before = benchmark.status.message if _was_stuck(benchmark) else None
        message = "; before that, ".join(filter(None, [failure.get("message"), before]))
        return _status(benchmark, "Failed", failure["reason"], message, now)
    if condition_of(job, "Complete") and not its_pods:
        message = "the pod was deleted before the operator had read its result"
        return _status(benchmark, "Failed", "ResultLost", message, now)
    if any("running" in _bench_state(pod) for pod in its_pods):
        log = f"`kubectl logs job/{job['metadata']['name']}` shows its progress"
        return _status(benchmark, "Running", "Running", log, now)
    if _was_stuck(benchmark) and all(map(is_leaving, its_pods)):  # the Job's verdict is to come
        return benchmark.status
    return waiting(benchmark, Problem("Starting", "its pod has not started"), now)


def _was_stuck(benchmark: CacheBenchmark) -> bool:
    causes = ("Unschedulable", "ImagePullFailed", "StartFailed", "NotStarted")
    return any(condition.reason in causes for condition in benchmark.status.conditions)


def _bench_state(pod: Object) -> Object:
    statuses = pod["status"].get("containerStatuses", [])
    ours = (each for each in statuses if each["name"] in ("engine", "adapter"))
    return next((each.get("state", {}) for each in ours), {})


def _result(benchmark: CacheBenchmark, summary: str, now: datetime) -> CacheBenchmarkStatus:
    try:
        result = BenchSummary.model_validate_json(summary, extra="ignore")
    except pydantic.ValidationError:
        message = "the pod left no result: does its image run `breakeven bench`?"
        return _status(benchmark, "Failed", "ResultLost", message, now)
    status = _status(benchmark, "Succeeded", "Measured", result.message, now)
    return status.model_copy(update={"result": result})


def _status(
    benchmark: CacheBenchmark,
    phase: Literal["Waiting", "Running", "Succeeded", "Failed"],
    reason: str,
    message: str,
    now: datetime,
) -> CacheBenchmarkStatus:
    verdicts = {
        "Complete": (phase == "Succeeded", reason, message),
        "Failed": (phase == "Failed", reason, message),
    }
    return CacheBenchmarkStatus(
        phase=phase,
        message=message,
        completion_time=now if phase in ("Succeeded", "Failed") else None,
        conditions=conditions(verdicts, benchmark.status.conditions, now),
    )
