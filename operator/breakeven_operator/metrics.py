"""The operator's Prometheus metrics: its own health, and each model's decision."""

import contextlib

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from breakeven_core.resources import ServedModelStatus
from breakeven_operator.kinds import RESOURCES, Owner

# Prometheus gives each series the `namespace` of the operator's pod, so the model's needs a name.
_MODEL_LABELS = ("model_namespace", "model")
_MODEL_GAUGES = {
    "ready": "1 if the model can serve.",
    "degraded": "1 if a pod or child of the model has a problem.",
    "ready_engines": "Engines that are ready.",
    "caching_enabled": "1 if the engines cache.",
    "caching_recommended": "1 if Auto would cache.",
    "hit_rate": "The share of prompt tokens that hit, or would with caching on.",
    "tax": "The extra time that work takes with caching on and no hits.",
    "break_even_hit_rate": "The hit rate above which caching pays.",
}


class Metrics:
    def __init__(self) -> None:
        registry = self.registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.active = Gauge(
            "breakeven_operator_active", "1 on the replica that holds the lease.", registry=registry
        )
        self.reconcile_seconds = Histogram(
            "breakeven_operator_reconcile_seconds",
            "The time that a reconcile takes.",
            ["kind"],
            registry=registry,
        )
        self.reconcile_errors = Counter(
            "breakeven_operator_reconcile_errors",
            "Reconciles that failed and will be retried.",
            ["kind"],
            registry=registry,
        )
        for kind in RESOURCES:
            self.reconcile_errors.labels(kind.name)  # `rate` needs to see the zero
        self._toggles = Counter(
            "breakeven_model_toggles",
            "Changes of the caching mode.",
            _MODEL_LABELS,
            registry=registry,
        )
        self._gauges = {
            name: Gauge(f"breakeven_model_{name}", meaning, _MODEL_LABELS, registry=registry)
            for name, meaning in _MODEL_GAUGES.items()
        }

    def observe(self, owner: Owner, status: ServedModelStatus) -> None:
        values: dict[str, float | None] = {
            each.type.lower(): each.status == "True" for each in status.conditions
        }
        values["ready_engines"] = status.ready_replicas
        if caching := status.caching:
            values["caching_enabled"] = caching.enabled
            values["caching_recommended"] = caching.recommended
            values |= caching.model_dump(by_alias=False, include=set(_MODEL_GAUGES))
        for name, gauge in self._gauges.items():
            if (value := values.get(name)) is not None:
                gauge.labels(owner.namespace, owner.name).set(value)
        self._toggles.labels(owner.namespace, owner.name)  # `increase` needs to see the zero

    def count_toggle(self, owner: Owner) -> None:
        self._toggles.labels(owner.namespace, owner.name).inc()

    def forget(self, owner: Owner) -> None:
        for metric in (self._toggles, *self._gauges.values()):
            with contextlib.suppress(KeyError):
                metric.remove(owner.namespace, owner.name)
