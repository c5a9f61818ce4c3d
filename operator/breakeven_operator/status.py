"""A ServedModel's status, worked out from what is running. Pure."""

from collections.abc import Iterator, Mapping
from datetime import datetime

from breakeven_core.mode import on_off
from breakeven_core.resources import (
    CachingStatus,
    Columns,
    Condition,
    ServedModel,
    ServedModelStatus,
    Toggle,
)
from breakeven_operator.kinds import SERVED_MODEL, Owner
from breakeven_operator.pod_parts import PORT
from breakeven_operator.pods import keys_secret_name
from breakeven_operator.problems import Problem, eviction_problem, pod_problem
from breakeven_operator.workloads import Workload, is_leaving, is_ready, url_of

KEPT_TOGGLES = 10

Verdict = tuple[bool, str, str]
"""Whether a condition holds, its reason and its message."""


def model_status(
    model: ServedModel,
    engines: Workload,
    routers: Workload,
    *,
    caching: CachingStatus | None,
    toggles: list[Toggle],
    failure: Problem | None,
    unreachable: Mapping[str, str],
    tax: Verdict | None,
    now: datetime,
) -> ServedModelStatus:
    """`failure` is what stopped the children from being applied. `unreachable` is by URL."""
    owner = Owner.of(SERVED_MODEL, model.metadata)
    problem = failure or next(_problems([engines, routers], unreachable, now), None)
    verdicts = {
        "Ready": _readiness(engines, routers, problem),
        "Progressing": _progress(model, engines, routers, caching, failure),
        "Degraded": (True, problem.reason, problem.message)
        if problem
        else (False, "Healthy", "no pod has a problem"),
        **({"TaxKnown": tax} if tax else {}),
    }
    # The Service is applied before any Deployment, so with none it may be someone else's.
    endpoint = f"http://{owner.child_name()}.{owner.namespace}.svc:{PORT}/v1"
    return ServedModelStatus(
        observed_generation=model.metadata.generation,
        endpoint=endpoint if routers.deployment else None,
        api_keys_secret=keys_secret_name(model),
        replicas=sum(not is_leaving(pod) for pod in engines.pods),
        ready_replicas=engines.ready,
        selector=",".join(f"{key}={value}" for key, value in owner.selector("engine").items()),
        caching=caching,
        toggles=toggles[-KEPT_TOGGLES:] or None,
        conditions=conditions(verdicts, model.status.conditions, now),
        columns=_columns(engines, caching),
    )


def conditions(
    verdicts: Mapping[str, Verdict], previous: list[Condition], now: datetime
) -> list[Condition]:
    since = {(each.type, each.status == "True"): each.last_transition_time for each in previous}
    return [
        Condition(
            type=kind,
            status="True" if holds else "False",
            reason=reason,
            message=message,
            last_transition_time=since.get((kind, holds), now),
        )
        for kind, (holds, reason, message) in verdicts.items()
    ]


def differ_only_in_figures(one: ServedModelStatus, other: ServedModelStatus) -> bool:
    """Figures move with every request, so they are written less often than the rest."""
    figures = {
        "caching": {"message", "hit_rate", "tax", "break_even_hit_rate", "misses"},
        "columns": {"hit_rate", "tax", "break_even"},
    }
    return one.model_dump(exclude=figures) == other.model_dump(exclude=figures)


def percent(share: float | None) -> str | None:
    if share is None:
        return None
    return f"{share:.2%}" if 0 < abs(share) < 0.001 else f"{share:.1%}"


def _problems(
    workloads: list[Workload], unreachable: Mapping[str, str], now: datetime
) -> Iterator[Problem]:
    for workload in workloads:
        if failure := workload.creation_failure:
            yield Problem("PodsRefused", f"{workload.component} pods are refused: {failure}")
        yield from filter(None, (pod_problem(pod, now) for pod in workload.pods))
        if workload.ready < workload.replicas:
            yield from filter(None, (eviction_problem(pod, now) for pod in workload.ended_pods))
    for workload in workloads:
        for pod in filter(is_ready, workload.pods):
            if cause := unreachable.get(url_of(pod) or ""):
                name = pod["metadata"]["name"]
                yield Problem("Unreachable", f"the operator cannot read pod {name}: {cause}")


def _readiness(engines: Workload, routers: Workload, problem: Problem | None) -> Verdict:
    counts = " and ".join(
        f"{each.ready} of {each.replicas} {each.component}s" for each in (engines, routers)
    )
    if engines.ready and routers.ready:
        return True, "Serving", f"{counts} are ready"
    if problem:
        return False, problem.reason, problem.message
    if not engines.replicas:
        return False, "ScaledToZero", "spec.replicas is 0"
    return False, "Starting", f"{counts} are ready"


def _progress(
    model: ServedModel,
    engines: Workload,
    routers: Workload,
    caching: CachingStatus | None,
    failure: Problem | None,
) -> Verdict:
    if failure:
        return False, "Blocked", "the spec cannot be applied; the Degraded condition says why"
    if model.spec.paused:
        return False, "Paused", "spec.paused holds back rollouts and toggles"
    if caching and caching.restart and caching.restart.phase == "Rolling":
        return True, "Toggling", f"engines are restarting with caching {on_off(caching.enabled)}"
    # With no engines, routers never get ready, and there is nothing to wait for.
    for workload in (engines, routers) if engines.replicas else (engines,):
        if not workload.is_settled:
            reason = "RollingOut" if workload.has_old_pods else "Scaling"
            updated = min(workload.progress.get("updatedReplicas", 0), workload.replicas)
            counts = f"{updated} of {workload.replicas} {workload.component}s"
            return True, reason, f"{counts} have the current spec"
    return False, "Complete", "every pod has the current spec"


def _columns(engines: Workload, caching: CachingStatus | None) -> Columns:
    columns = Columns(engines=f"{engines.ready}/{engines.replicas}")
    if caching:
        columns.caching = "On" if caching.enabled else "Off"
        columns.hit_rate = percent(caching.hit_rate)
        columns.tax = percent(caching.tax)
        columns.break_even = percent(caching.break_even_hit_rate)
    return columns
