"""The pieces that pod templates are merged from. They meet the `restricted` security level."""

import math
from dataclasses import dataclass
from hashlib import sha256

from kubernetes.utils.quantity import parse_quantity

from breakeven_core.protocol import ENGINE_TOKEN_VARIABLE
from breakeven_core.resources import GROUP, ServedModel, ServedModelSpec, duration_seconds
from breakeven_core.workload import PodSettings, Resources, SecretKey
from breakeven_operator.kinds import SERVED_MODEL, Object, Owner
from breakeven_operator.patching import merged

PORT = 8000
GPU = "nvidia.com/gpu"
USER = 65532
TOKEN_SECRET, TOKEN_ENTRY = "engine-token", "token"
# A stopping pod serves on for this long, while kube-proxy and the routers learn that it is leaving.
LEAVING_SECONDS = 5

_MODELS = "/models"


@dataclass(frozen=True, slots=True)
class Installation:
    """What the operator's flags and surroundings decide for every model."""

    engine_image: str
    router_image: str
    namespace: str
    """Where the operator's own pods run."""
    monitoring_namespaces: tuple[str, ...] = ()
    pod_host: str = "0.0.0.0"


def combined(*patches: Object) -> Object:
    result: Object = {}
    for patch in patches:
        result = merged(result, patch)
    return result


def finished(template: Object, settings: PodSettings, labels: dict[str, str]) -> Object:
    """The user's patch has the last word, except on the labels that selectors rely on."""
    patch = settings.pod_template.model_dump(exclude_defaults=True) if settings.pod_template else {}
    return combined(template, patch, {"metadata": {"labels": labels}})


def literal(text: str) -> str:
    """Kubernetes expands `$(NAME)` in arguments and variables, which could print a secret."""
    return text.replace("$", "$$")


def for_container(name: str, **fields: object) -> Object:
    return {"spec": {"containers": [{"name": name, **fields}]}}


def running(container: str, arguments: list[str]) -> Object:
    return for_container(container, args=[literal(argument) for argument in arguments])


def variables(container: str, values: dict[str, str | None]) -> Object:
    listed = [{"name": name, "value": literal(value)} for name, value in values.items() if value]
    return for_container(container, env=listed)


def secret_variable(container: str, variable: str, secret: SecretKey | None) -> Object:
    if not secret:
        return {}
    source = {"secretKeyRef": {"name": secret.name, "key": secret.key}}
    return for_container(container, env=[{"name": variable, "valueFrom": source}])


def volume(container: str, name: str, path: str, source: Object, *, read_only: bool) -> Object:
    mount = {"name": name, "mountPath": path, "readOnly": read_only}
    patch = for_container(container, volumeMounts=[mount])
    patch["spec"]["volumes"] = [{"name": name, **source}]
    return patch


def claimed(container: str, name: str, path: str, claim_name: str, *, read_only: bool) -> Object:
    source = {"persistentVolumeClaim": {"claimName": claim_name, "readOnly": read_only}}
    patch = volume(container, name, path, source, read_only=read_only)
    if not read_only:
        ownership = {"fsGroup": USER, "fsGroupChangePolicy": "OnRootMismatch"}
        patch["spec"]["securityContext"] = ownership
    return patch


def text_file(container: str, name: str, path: str, text: str, mode: int = 0o444) -> Object:
    """It travels as an annotation, which needs no further object or right, is never expanded, and
    cannot change under a running pod."""
    annotation = f"{GROUP}/{name}"
    field = {"fieldPath": f"metadata.annotations['{annotation}']"}
    source = {"downwardAPI": {"items": [{"path": name, "fieldRef": field, "mode": mode}]}}
    patch = volume(container, name, path, source, read_only=True)
    patch["spec"]["containers"][0]["volumeMounts"][0]["subPath"] = name
    return {**patch, "metadata": {"annotations": {annotation: text}}}


def pod(spec: ServedModelSpec, settings: PodSettings) -> Object:
    chosen = {
        "imagePullSecrets": [secret.model_dump() for secret in spec.image_pull_secrets],
        "nodeSelector": settings.node_selector,
        "tolerations": [each.model_dump(exclude_none=True) for each in settings.tolerations],
    }
    fields = {
        "automountServiceAccountToken": False,
        "enableServiceLinks": False,
        "securityContext": {"runAsNonRoot": True, "seccompProfile": {"type": "RuntimeDefault"}},
        **{field: value for field, value in chosen.items() if value},
    }
    return {"spec": fields}


def container(spec: ServedModelSpec, name: str, image: str, resources: Object) -> Object:
    confined = {
        "allowPrivilegeEscalation": False,
        "readOnlyRootFilesystem": True,
        "capabilities": {"drop": ["ALL"]},
    }
    basics = for_container(
        name,
        image=image,
        command=["breakeven"],
        resources=resources,
        terminationMessagePolicy="FallbackToLogsOnError",
        securityContext=confined,
    )
    environment = {
        "HOME": "/tmp",
        "HF_HOME": "/tmp/huggingface",
        "TRITON_CACHE_DIR": "/tmp/triton",
        "HF_ENDPOINT": spec.hub.endpoint,
        "HF_HUB_OFFLINE": "1" if spec.hub.offline else None,
    }
    return combined(
        basics,
        variables(name, environment),
        secret_variable(name, "HF_TOKEN", spec.hub.token_secret),
        volume(name, "scratch", "/tmp", {"emptyDir": {}}, read_only=False),
    )


def resources(
    given: Resources | None, default_requests: dict[str, str], more_memory: int = 0
) -> Object:
    given = given or Resources()
    defaults = {name: size for name, size in default_requests.items() if name not in given.limits}
    sections = {"requests": defaults | given.requests, "limits": dict(given.limits)}
    for sizes in sections.values():
        if more_memory and "memory" in sizes:
            mebibytes = (parse_quantity(sizes["memory"]) + more_memory) / (1 << 20)
            sizes["memory"] = f"{math.ceil(mebibytes)}Mi"
    return {
        section: {name: str(size) for name, size in sizes.items()}
        for section, sizes in sections.items()
        if sizes
    }


def is_preloaded(spec: ServedModelSpec) -> bool:
    return spec.hub.offline or spec.model.startswith("/")


def model_volume(spec: ServedModelSpec, container: str) -> Object:
    if not spec.model_volume:
        return {}
    claim_name = spec.model_volume.claim_name
    return combined(
        claimed(container, "models", _MODELS, claim_name, read_only=is_preloaded(spec)),
        variables(container, {"HF_HOME": f"{_MODELS}/huggingface"}),
    )


def drain_seconds(spec: ServedModelSpec) -> int:
    return math.ceil(duration_seconds(spec.drain_timeout))


def server(model: ServedModel, container: str, token: str, *, started: str) -> Object:
    """What every container that listens on `PORT` has: the token, probes and draining."""
    spec, owner = model.spec, Owner.of(SERVED_MODEL, model.metadata)
    patch = for_container(
        container,
        ports=[{"name": "http", "containerPort": PORT}],
        startupProbe=probe(started, 2, duration_seconds(spec.startup_timeout)),
        readinessProbe=probe("/readyz", 2, 10),
        livenessProbe=liveness_probe(),
        lifecycle={"preStop": {"sleep": {"seconds": LEAVING_SECONDS}}},
    )
    patch["spec"]["terminationGracePeriodSeconds"] = LEAVING_SECONDS + drain_seconds(spec) + 10
    # Pods read the token once, so a new token must replace them.
    fingerprint = sha256(f"{owner.name}:{token}".encode()).hexdigest()[:16]
    annotations = {
        f"{GROUP}/engine-token": fingerprint,
        # Else an emptyDir keeps its node from ever being scaled down.
        "cluster-autoscaler.kubernetes.io/safe-to-evict-local-volumes": "scratch",
    }
    patch["metadata"] = {"annotations": annotations}
    secret = SecretKey.model_construct(name=owner.child_name(TOKEN_SECRET), key=TOKEN_ENTRY)
    return combined(patch, secret_variable(container, ENGINE_TOKEN_VARIABLE, secret))


def liveness_probe(port: int | str = "http") -> Object:
    """What hangs will not drain either, so it does not get the pod's grace period."""
    return probe("/healthz", 10, 60, port) | {"terminationGracePeriodSeconds": 2 * LEAVING_SECONDS}


def probe(path: str, period: int, patience_seconds: float, port: int | str = "http") -> Object:
    return {
        "httpGet": {"path": path, "port": port},
        "periodSeconds": period,
        "timeoutSeconds": 5,
        "failureThreshold": max(math.ceil(patience_seconds / period), 1),
    }
