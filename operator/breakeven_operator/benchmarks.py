"""The Job that a CacheBenchmark becomes, and the status that the Job gives it. Pure."""

import math
from datetime import datetime
from typing import Literal

import pydantic

from breakeven_core.benchmark import BenchSettings, BenchSummary
from breakeven_core.cache_benchmark import CacheBenchmark, CacheBenchmarkStatus
from breakeven_core.resources import GROUP, ServedModel, duration_seconds
from breakeven_operator import pods
from breakeven_operator.kinds import CACHE_BENCHMARK, JOB, Object, Owner, condition_of
from breakeven_operator.patching import merged
from breakeven_operator.problems import Problem, pod_problem
from breakeven_operator.status import conditions
from breakeven_operator.workloads import is_leaving

JOB_SUFFIX = "bench"

_MODEL_ANNOTATION = f"{GROUP}/served-model"
_MODEL_FOLDER = "/etc/breakeven/benchmark"
_SERVING_ONLY = ("startupProbe", "readinessProbe", "livenessProbe", "lifecycle", "ports")


def job(benchmark: CacheBenchmark, model: ServedModel, installation: pods.Installation) -> Object:
    """Its pod is an engine's but for the labels, so no router or Service ever finds it."""
    owner = Owner.of(CACHE_BENCHMARK, benchmark.metadata)
    host = pods.engine_host(model.spec, installation)
    template = pods.finished(host, model.spec, owner.labels("benchmark"))

    # The manifest reaches the pod as an annotation, which needs no further object or right.
    needed = {"model", "revision", "runtime", "engine"}
    manifest = model.model_dump_json(
        include={"api_version": True, "kind": True, "metadata": {"name"}, "spec": needed},
        exclude_defaults=True,
    )
    field = {"fieldPath": f"metadata.annotations['{_MODEL_ANNOTATION}']"}
    source = {"downwardAPI": {"items": [{"path": "model.json", "fieldRef": field}]}}
    mount = pods.volume("engine", "benchmark", _MODEL_FOLDER, source, read_only=True)

    settings = BenchSettings.model_validate(benchmark.spec.model_dump(), extra="ignore")
    files = ["-f", f"{_MODEL_FOLDER}/model.json", "--summary=/dev/termination-log"]
    arguments = ["bench", *files, *settings.as_flags()]
    run = pods.for_container("engine", args=arguments, **dict.fromkeys(_SERVING_ONLY))
    run["metadata"] = {"annotations": {_MODEL_ANNOTATION: manifest}}
    run["spec"]["restartPolicy"] = "Never"

    spec = {
        "backoffLimit": 0,
        "activeDeadlineSeconds": max(math.ceil(duration_seconds(benchmark.spec.deadline)), 1),
        "template": _ending_with_the_engine(merged(merged(template, mount), run)),
    }
    return JOB.new(owner.child_metadata(JOB_SUFFIX, "benchmark"), spec=spec)


def _ending_with_the_engine(template: Object) -> Object:
    """Other containers become sidecars, or they would hold the GPU until the deadline."""
    engine, *others = sorted(template["spec"]["containers"], key=lambda c: c["name"] != "engine")
    sidecars = [{**container, "restartPolicy": "Always"} for container in others]
    pod = merged(template["spec"], {"initContainers": sidecars} if sidecars else {})
    return {**template, "spec": {**pod, "containers": [engine]}}


def waiting(benchmark: CacheBenchmark, problem: Problem, now: datetime) -> CacheBenchmarkStatus:
    return _status(benchmark, "Waiting", problem.reason, problem.message, now)


def progress(
    benchmark: CacheBenchmark, job: Object, its_pods: list[Object], now: datetime
) -> CacheBenchmarkStatus:
    for pod in its_pods:
        problem = pod_problem(pod, now)
        ended = _engine_state(pod).get("terminated")
        if ended and ended["exitCode"] == 0:
            return _result(benchmark, ended.get("message", ""), now)
        if problem and (ended or pod["status"].get("phase") == "Failed"):
            return _status(benchmark, "Failed", problem.reason, problem.message, now)
        if problem:
            return waiting(benchmark, problem, now)
    if failed := condition_of(job, "Failed"):
        # A pod that outlasts the deadline is deleted, and with it the reason why it was waiting.
        before = benchmark.status.message if _was_stuck(benchmark) else None
        message = "; before that, ".join(filter(None, [failed.get("message"), before]))
        return _status(benchmark, "Failed", failed["reason"], message, now)
    if condition_of(job, "Complete") and not its_pods:
        message = "the pod was deleted before the operator had read its result"
        return _status(benchmark, "Failed", "ResultLost", message, now)
    if any("running" in _engine_state(pod) for pod in its_pods):
        log = f"`kubectl logs job/{job['metadata']['name']}` shows its progress"
        return _status(benchmark, "Running", "Running", log, now)
    if _was_stuck(benchmark) and all(map(is_leaving, its_pods)):  # the Job's verdict is to come
        return benchmark.status
    return waiting(benchmark, Problem("Starting", "its pod has not started"), now)


def _was_stuck(benchmark: CacheBenchmark) -> bool:
    causes = ("Unschedulable", "ImagePullFailed", "StartFailed", "NotStarted")
    return any(condition.reason in causes for condition in benchmark.status.conditions)


def _engine_state(pod: Object) -> Object:
    statuses = pod["status"].get("containerStatuses", [])
    return next((each.get("state", {}) for each in statuses if each["name"] == "engine"), {})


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
