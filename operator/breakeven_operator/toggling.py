"""vLLM's pods, as the rules for a restarting toggle see them. Pure."""

from datetime import datetime

from breakeven_core.mode import on_off
from breakeven_core.resources import ServedModel, ServedModelSpec, duration_seconds
from breakeven_core.restart import Replica, Replicas, may_stop_first
from breakeven_operator.kept_templates import has_the_spec
from breakeven_operator.kinds import CACHING_LABEL, Object, condition_of
from breakeven_operator.problems import pod_problem
from breakeven_operator.workloads import ROOM_WAIT, Workload, age, is_leaving, is_ready


def stored_mode(model: ServedModel) -> bool:
    """Pods follow the status as it is stored, so no toggle begins that a new operator would not
    know of."""
    caching = model.status.caching
    return caching.enabled if caching else model.spec.caching.mode != "Never"


def replicas_of(model: ServedModel, engines: Workload, token: str, now: datetime) -> Replicas:
    spec, pods = model.spec, [pod for pod in engines.pods if not is_leaving(pod)]
    each = [
        Replica(_caches(pod, stored_mode(model)), is_ready(pod), _failure(spec, engines, pod, now))
        for pod in pods
    ]
    applied = engines.is_observed and has_the_spec(engines.deployment, model, token)
    # A pod that was unready for a moment seems to have taken until then to start.
    limit = duration_seconds(spec.startup_timeout)
    starts = [took for took in map(_start_seconds, pods) if took and took <= limit]
    return Replicas(
        each,
        patience_seconds=duration_seconds(spec.startup_timeout + spec.drain_timeout),
        rolling=engines.has_old_pods or not applied,
        start_seconds=min(starts, default=None),
    )


def may_make_room(model: ServedModel, engines: Workload) -> bool:
    """Stopping first leaves `replicas - 1`. The user's own change may cost an outage; a toggle
    may not."""
    mode, restart = stored_mode(model), model.status.caching and model.status.caching.restart
    toggling = bool(restart and restart.phase == "Rolling") or any(
        _caches(pod, mode) != mode and is_ready(pod) for pod in engines.pods
    )
    return model.spec.rollout == "Auto" and (not toggling or may_stop_first(engines.replicas))


def _caches(pod: Object, otherwise: bool) -> bool:
    """A pod of the other runtime has no label, and follows the mode by itself."""
    label = pod["metadata"]["labels"].get(CACHING_LABEL)
    return otherwise if label is None else bool(label == on_off(True))


def _failure(spec: ServedModelSpec, engines: Workload, pod: Object, now: datetime) -> str:
    problem = pod_problem(pod, now)
    if problem and problem.reason == "Unschedulable":
        room_is_coming = spec.rollout == "Auto" and may_stop_first(engines.replicas)
        if room_is_coming or age(pod["metadata"].get("creationTimestamp"), now) < ROOM_WAIT:
            return ""
    return problem.message if problem else ""


def _start_seconds(pod: Object) -> float | None:
    ready = condition_of(pod, "Ready")
    for container in pod["status"].get("containerStatuses", []):
        started = container.get("state", {}).get("running", {}).get("startedAt")
        if ready and started and container["name"] == "engine":
            took = age(started, datetime.fromisoformat(ready["lastTransitionTime"]))
            return max(took.total_seconds(), 1)
    return None
