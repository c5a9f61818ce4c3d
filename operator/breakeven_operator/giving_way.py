"""When a benchmark that the operator started itself must end early. Pure."""

from collections.abc import Iterable
from datetime import datetime

from breakeven_core.resources import ServedModelSpec
from breakeven_operator.kinds import COMPONENT_LABEL, Object, condition_of, is_automatic
from breakeven_operator.problems import Problem
from breakeven_operator.workloads import (
    GIVING_WAY_WAIT,
    ROOM_WAIT,
    age,
    is_leaving,
    lacking,
    request,
)

REASONS = ("Withdrawn", "GaveWay", "NoRoom")


def withdrawal(spec: ServedModelSpec, *, same_setup: bool) -> Problem | None:
    if spec.caching.benchmark == "Never" or spec.caching.tax is not None:
        return Problem("Withdrawn", "spec.caching no longer asks for a benchmark")
    if not same_setup:
        return Problem("Withdrawn", "the model's settings have changed")
    return None


def displacement(
    job: Object, pods: Iterable[Object], deployments: Iterable[Object]
) -> Problem | None:
    """Whether the Job holds, or may be given, what a serving pod of any model is waiting for."""
    for pod in pods:
        serves = pod["metadata"]["labels"].get(COMPONENT_LABEL) == "engine"
        if serves and not is_leaving(pod) and _competes(job, pod):
            return Problem("GaveWay", "it was stopped, because an engine needs its room")
    for deployment in deployments:
        failure = condition_of(deployment, "ReplicaFailure")
        neighbour = deployment["metadata"]["namespace"] == job["metadata"]["namespace"]
        if neighbour and failure and "exceeded quota" in failure["message"]:
            return Problem("GaveWay", "it was stopped, because serving pods need its quota")
    return None


def lack_of_room(
    benchmark: Object, its_pods: list[Object], waiting_for: str | None, now: datetime
) -> Problem | None:
    """While it waits, no other model can have its turn."""
    if any("nodeName" in pod["spec"] for pod in its_pods):
        return None
    if age(benchmark["metadata"]["creationTimestamp"], now) < ROOM_WAIT:
        return None
    minutes = ROOM_WAIT.total_seconds() / 60
    return Problem("NoRoom", f"it got no node in {minutes:.0f} minutes: {waiting_for}")


def may_free_room(benchmark: Object, now: datetime) -> bool:
    """Whether it would give way to an engine, or has just been told to end."""
    if failure := condition_of(benchmark, "Failed"):
        recent = age(failure["lastTransitionTime"], now) < GIVING_WAY_WAIT
        return recent and failure["reason"] in REASONS
    return is_automatic(benchmark) and not condition_of(benchmark, "Complete")


def _competes(job: Object, pod: Object) -> bool:
    ours = job["spec"]["template"]
    contested = [resource for resource in lacking(pod) if request(ours, resource)]
    if not contested:
        return False
    if pod["metadata"]["creationTimestamp"] >= job["metadata"]["creationTimestamp"]:
        return True
    # One that was stuck before, as after a typo, counts only if it would fit in the Job's place.
    same_nodes = pod["spec"].get("nodeSelector") == ours["spec"].get("nodeSelector")
    return same_nodes and all(request(ours, each) >= request(pod, each) for each in contested)
