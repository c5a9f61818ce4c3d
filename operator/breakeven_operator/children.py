"""The objects that a ServedModel becomes. Pure: a model and what is running in, manifests out."""

from datetime import datetime

from breakeven_core.resources import ServedModel, duration_seconds
from breakeven_operator import pods
from breakeven_operator.kept_templates import vllm_deployment_parts
from breakeven_operator.kinds import (
    BUDGET,
    DEPLOYMENT,
    NETWORK_POLICY,
    OPERATOR_LABELS,
    SERVED_MODEL,
    SERVICE,
    Kind,
    Object,
    Owner,
)
from breakeven_operator.pod_parts import PORT, Installation
from breakeven_operator.toggling import may_make_room, stored_mode
from breakeven_operator.workloads import ROOM_WAIT, Workload

# Cluster DNS caches for up to 30 s. No old engine stops before routers can have found the new one.
_DISCOVERY_SECONDS = 30


def children(
    model: ServedModel,
    engines: Workload,
    routers: Workload,
    token: str,
    installation: Installation,
    now: datetime,
) -> list[tuple[Kind, Object]]:
    """In the order to apply them: no pod starts before it is fenced in and its names are ours."""
    owner = Owner.of(SERVED_MODEL, model.metadata)
    router_pod = pods.router_template(model, token, installation)
    # Routers find engines while those still load, and judge their readiness for themselves.
    headless = {"clusterIP": "None", "publishNotReadyAddresses": True}
    return [
        (SERVICE, _service(owner, "", "router", {})),
        (SERVICE, _service(owner, "engine", "engine", headless)),
        (NETWORK_POLICY, _engine_fence(owner, installation)),
        (BUDGET, _budget(model, engines, now)),
        (BUDGET, _budget(model, routers, now)),
        (DEPLOYMENT, _engine_deployment(model, engines, token, installation, now)),
        (DEPLOYMENT, _deployment(model, routers, router_pod, 0, now)),
    ]


def _service(owner: Owner, suffix: str, component: str, options: Object) -> Object:
    port = {"name": "http", "port": PORT, "targetPort": "http", "appProtocol": "http"}
    spec = {"type": "ClusterIP", "selector": owner.selector(component), "ports": [port], **options}
    return SERVICE.new(owner.child_metadata(suffix, component), spec=spec)


def _engine_fence(owner: Owner, installation: Installation) -> Object:
    def within(namespace: str) -> Object:
        return {"namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": namespace}}}

    peers = [
        {"podSelector": {"matchLabels": owner.selector("router")}},
        {**within(installation.namespace), "podSelector": {"matchLabels": OPERATOR_LABELS}},
        *map(within, installation.monitoring_namespaces),
    ]
    spec = {
        "podSelector": {"matchLabels": owner.selector("engine")},
        "policyTypes": ["Ingress"],
        "ingress": [{"from": peers, "ports": [{"port": PORT, "protocol": "TCP"}]}],
    }
    return NETWORK_POLICY.new(owner.child_metadata("engine", "engine"), spec=spec)


def _budget(model: ServedModel, workload: Workload, now: datetime) -> Object:
    """One pod at a time. Replacements that cannot start would block a drain for good, so pods
    that are missing stop counting once the model has long been degraded."""
    owner, component = Owner.of(SERVED_MODEL, model.metadata), workload.component
    stuck = any(
        (condition.type, condition.status) == ("Degraded", "True")
        and now - condition.last_transition_time > ROOM_WAIT
        for condition in model.status.conditions
    )
    missing = max(workload.replicas - workload.ready, 0)
    spec = {
        "selector": {"matchLabels": owner.selector(component)},
        "maxUnavailable": 1 + (missing if stuck else 0),
        "unhealthyPodEvictionPolicy": "AlwaysAllow",
    }
    return BUDGET.new(owner.child_metadata(component, component), spec=spec)


def _engine_deployment(
    model: ServedModel, engines: Workload, token: str, installation: Installation, now: datetime
) -> Object:
    if model.spec.runtime != "VLLM":
        template = pods.engine_template(model, token, installation)
        return _deployment(model, engines, template, _DISCOVERY_SECONDS, now)
    template, annotations = vllm_deployment_parts(
        model, engines, token, installation, caching=stored_mode(model)
    )
    deployment = _deployment(model, engines, template, _DISCOVERY_SECONDS, now)
    deployment["metadata"]["annotations"] = annotations
    return deployment


def _deployment(
    model: ServedModel, workload: Workload, template: Object, settle_seconds: int, now: datetime
) -> Object:
    owner, component = Owner.of(SERVED_MODEL, model.metadata), workload.component
    stop_first = may_make_room(model, workload) and workload.must_make_room(now)
    pace = {"maxSurge": int(not stop_first), "maxUnavailable": int(stop_first)}
    slowest_pod = duration_seconds(model.spec.startup_timeout + model.spec.drain_timeout)
    spec = {
        "replicas": workload.replicas,
        "paused": model.spec.paused and workload.has_started,
        "selector": {"matchLabels": owner.selector(component)},
        "strategy": {"type": "RollingUpdate", "rollingUpdate": pace},
        "minReadySeconds": settle_seconds,
        "progressDeadlineSeconds": int(slowest_pod) + 600,
        "revisionHistoryLimit": 2,
        "template": template,
    }
    return DEPLOYMENT.new(owner.child_metadata(component, component), spec=spec)
