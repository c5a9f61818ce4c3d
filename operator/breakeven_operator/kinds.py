"""The kinds of object that the operator reads and writes, and how it names and labels its own."""

from dataclasses import dataclass
from typing import Any

from breakeven_core.resources import GROUP, VERSION, Metadata

Object = dict[str, Any]

MANAGER = "breakeven"
MANAGED_BY = {"app.kubernetes.io/managed-by": MANAGER}
COMPONENT_LABEL = "app.kubernetes.io/component"
MODEL_LABEL = f"{GROUP}/model"
BENCHMARK_LABEL = f"{GROUP}/benchmark"
CACHING_LABEL = f"{GROUP}/caching"
SETUP_LABEL = f"{GROUP}/setup"
TEMPLATES_ANNOTATION = f"{GROUP}/templates"
OPERATOR_LABELS = {"app.kubernetes.io/name": "breakeven", COMPONENT_LABEL: "operator"}


@dataclass(frozen=True, slots=True)
class Kind:
    name: str
    api_version: str
    plural: str

    def path(self, namespace: str | None = None, name: str | None = None) -> str:
        root = "/apis" if "/" in self.api_version else "/api"
        scope = f"namespaces/{namespace}" if namespace else None
        return "/".join(filter(None, [root, self.api_version, scope, self.plural, name]))

    def new(self, metadata: Object, **fields: object) -> Object:
        return {"apiVersion": self.api_version, "kind": self.name, "metadata": metadata, **fields}


SERVED_MODEL = Kind("ServedModel", f"{GROUP}/{VERSION}", "servedmodels")
CACHE_BENCHMARK = Kind("CacheBenchmark", f"{GROUP}/{VERSION}", "cachebenchmarks")
DEPLOYMENT = Kind("Deployment", "apps/v1", "deployments")
SERVICE = Kind("Service", "v1", "services")
BUDGET = Kind("PodDisruptionBudget", "policy/v1", "poddisruptionbudgets")
NETWORK_POLICY = Kind("NetworkPolicy", "networking.k8s.io/v1", "networkpolicies")
JOB = Kind("Job", "batch/v1", "jobs")
POD = Kind("Pod", "v1", "pods")
SECRET = Kind("Secret", "v1", "secrets")
EVENT = Kind("Event", "v1", "events")
LEASE = Kind("Lease", "coordination.k8s.io/v1", "leases")

RESOURCES = (SERVED_MODEL, CACHE_BENCHMARK)
# Watched only where they carry `MANAGED_BY`. Secrets are not, so the operator cannot list them.
CHILDREN = (DEPLOYMENT, SERVICE, BUDGET, NETWORK_POLICY, JOB, POD)


@dataclass(frozen=True, slots=True)
class Owner:
    """A ServedModel or CacheBenchmark, as its children refer to it."""

    kind: Kind
    namespace: str
    name: str
    uid: str

    @classmethod
    def of(cls, kind: Kind, metadata: Metadata) -> "Owner":
        return cls(kind, metadata.namespace or "", metadata.name, metadata.uid or "")

    def __str__(self) -> str:
        return f"{self.kind.name} {self.namespace}/{self.name}"

    @property
    def path(self) -> str:
        return self.kind.path(self.namespace, self.name)

    @property
    def reference(self) -> Object:
        identity = {"name": self.name, "uid": self.uid}
        return {"apiVersion": self.kind.api_version, "kind": self.kind.name, **identity}

    @property
    def label(self) -> dict[str, str]:
        return {MODEL_LABEL if self.kind is SERVED_MODEL else BENCHMARK_LABEL: self.name}

    def child_name(self, suffix: str = "") -> str:
        """Model names often hold dots, as in `llama-3.1`, but a Service's name cannot."""
        return "-".join(filter(None, [self.name.replace(".", "-"), suffix]))

    def selector(self, component: str) -> dict[str, str]:
        return {**self.label, COMPONENT_LABEL: component}

    def labels(self, component: str) -> dict[str, str]:
        return {"app.kubernetes.io/name": "breakeven", **MANAGED_BY, **self.selector(component)}

    def child_metadata(self, suffix: str, component: str) -> Object:
        return {
            "name": self.child_name(suffix),
            "namespace": self.namespace,
            "labels": self.labels(component),
            "ownerReferences": [{**self.reference, "controller": True, "blockOwnerDeletion": True}],
        }

    def owns(self, child: Object) -> bool:
        """An orphan that still has our labels counts, as after a restore from backup."""
        metadata = child["metadata"]
        for reference in metadata.get("ownerReferences", []):
            if reference.get("controller"):
                return bool(reference["uid"] == self.uid)
        return bool((MANAGED_BY | self.label).items() <= metadata.get("labels", {}).items())


def is_automatic(benchmark: Object) -> bool:
    """Whether the operator started it."""
    return bool(MANAGED_BY.items() <= benchmark["metadata"].get("labels", {}).items())


def condition_of(body: Object, kind: str, status: str = "True") -> Object | None:
    """The object's condition of this type, if it has this status."""
    conditions = body.get("status", {}).get("conditions", [])
    return next((c for c in conditions if (c["type"], c["status"]) == (kind, status)), None)
