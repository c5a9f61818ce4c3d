"""Pod templates for engines, routers and benchmarks. They meet the `restricted` security level."""

import math
from dataclasses import dataclass
from hashlib import sha256

from breakeven_core.protocol import ENGINE_TOKEN_VARIABLE
from breakeven_core.resources import GROUP, ServedModel, ServedModelSpec, duration_seconds
from breakeven_core.workload import PodSettings, Resources
from breakeven_operator.kinds import SERVED_MODEL, Object, Owner
from breakeven_operator.patching import merged

PORT = 8000
GPU = "nvidia.com/gpu"
TOKEN_SECRET, TOKEN_ENTRY = "engine-token", "token"
KEYS_SECRET = "api-keys"

# A stopping pod serves on for this long, while kube-proxy and the routers learn that it is leaving.
_LEAVING_SECONDS = 5
_USER = 65532
_MODELS, _KEYS = "/models", "/etc/breakeven/api-keys"
_ENGINE_REQUESTS = {"cpu": "1", "memory": "2Gi"}
_ROUTER_REQUESTS = {"cpu": "100m", "memory": "512Mi"}


@dataclass(frozen=True, slots=True)
class Installation:
    """What the operator's flags and surroundings decide for every model."""

    engine_image: str
    router_image: str
    namespace: str
    """Where the operator's own pods run."""
    monitoring_namespaces: tuple[str, ...] = ()
    pod_host: str = "0.0.0.0"


def keys_secret_name(model: ServedModel) -> str:
    generated = Owner.of(SERVED_MODEL, model.metadata).child_name(KEYS_SECRET)
    return model.spec.api_keys_secret or generated


def engine_template(model: ServedModel, token: str, installation: Installation) -> Object:
    spec = model.spec
    template = engine_host(spec, installation)
    template = merged(
        template, _server(model, "engine", token, installation, spec.engine.as_flags())
    )
    labels = Owner.of(SERVED_MODEL, model.metadata).labels("engine")
    return finished(template, spec, labels)


def router_template(model: ServedModel, token: str, installation: Installation) -> Object:
    spec, owner = model.spec, Owner.of(SERVED_MODEL, model.metadata)
    # A path that is on no volume is in the engines' image, and so is the tokenizer.
    baked_in = spec.model.startswith("/") and not spec.model_volume
    image = spec.router.image or (baked_in and spec.image) or installation.router_image
    template = _pod(spec, spec.router, "router", image, _resources(spec.router, _ROUTER_REQUESTS))
    if _is_preloaded(spec):  # else routers fetch the tokenizer, and are not tied to the volume
        template = merged(template, _model_volume(spec, "router"))
    flags = [
        f"--engine-dns={owner.child_name('engine')}.{owner.namespace}.svc:{PORT}",
        f"--api-keys-dir={_KEYS}",
    ]
    template = merged(template, _server(model, "router", token, installation, flags))
    keys = {"secret": {"secretName": keys_secret_name(model)}}
    template = merged(template, volume("router", "api-keys", _KEYS, keys, read_only=True))
    template["spec"]["topologySpreadConstraints"] = [
        {
            "maxSkew": 1,
            "topologyKey": "kubernetes.io/hostname",
            "whenUnsatisfiable": "ScheduleAnyway",
            "labelSelector": {"matchLabels": owner.selector("router")},
            "matchLabelKeys": ["pod-template-hash"],
        }
    ]
    return finished(template, spec.router, owner.labels("router"))


def engine_host(spec: ServedModelSpec, installation: Installation) -> Object:
    """A pod with all that an engine needs: image, devices, node and model files."""
    resources = _resources(spec, _ENGINE_REQUESTS)
    if spec.gpus:
        resources["limits"] = {GPU: str(spec.gpus), **resources.get("limits", {})}
    template = _pod(spec, spec, "engine", spec.image or installation.engine_image, resources)
    if spec.gpus:
        toleration = {"key": GPU, "operator": "Exists", "effect": "NoSchedule"}
        template["spec"].setdefault("tolerations", []).append(toleration)
    return dict(merged(template, _model_volume(spec, "engine")))


def finished(template: Object, settings: PodSettings, labels: dict[str, str]) -> Object:
    """The user's patch has the last word, except on the labels that selectors rely on."""
    if settings.pod_template:
        template = merged(template, settings.pod_template.model_dump(exclude_defaults=True))
    return dict(merged(template, {"metadata": {"labels": labels}}))


def literal(text: str) -> str:
    """Kubernetes expands `$(NAME)` in arguments and variables, which could print a secret."""
    return text.replace("$", "$$")


def for_container(name: str, **fields: object) -> Object:
    return {"spec": {"containers": [{"name": name, **fields}]}}


def volume(container: str, name: str, path: str, source: Object, *, read_only: bool) -> Object:
    mount = {"name": name, "mountPath": path, "readOnly": read_only}
    patch = for_container(container, volumeMounts=[mount])
    patch["spec"]["volumes"] = [{"name": name, **source}]
    return patch


def _pod(
    spec: ServedModelSpec, settings: PodSettings, name: str, image: str, resources: Object
) -> Object:
    container = {
        "name": name,
        "image": image,
        "command": ["breakeven"],
        "env": _environment(spec),
        "resources": resources,
        "terminationMessagePolicy": "FallbackToLogsOnError",
        "securityContext": {
            "allowPrivilegeEscalation": False,
            "readOnlyRootFilesystem": True,
            "capabilities": {"drop": ["ALL"]},
        },
    }
    chosen = {
        "imagePullSecrets": [secret.model_dump() for secret in spec.image_pull_secrets],
        "nodeSelector": settings.node_selector,
        "tolerations": [each.model_dump(exclude_none=True) for each in settings.tolerations],
    }
    pod = {
        "containers": [container],
        "automountServiceAccountToken": False,
        "enableServiceLinks": False,
        "securityContext": {"runAsNonRoot": True, "seccompProfile": {"type": "RuntimeDefault"}},
        **{field: value for field, value in chosen.items() if value},
    }
    scratch = volume(name, "scratch", "/tmp", {"emptyDir": {}}, read_only=False)
    return dict(merged({"spec": pod}, scratch))


def _environment(spec: ServedModelSpec) -> list[Object]:
    values = {
        "HOME": "/tmp",
        "HF_HOME": "/tmp/huggingface",
        "TRITON_CACHE_DIR": "/tmp/triton",
        "HF_ENDPOINT": spec.hub.endpoint,
        "HF_HUB_OFFLINE": "1" if spec.hub.offline else None,
    }
    variables = [{"name": name, "value": literal(value)} for name, value in values.items() if value]
    if secret := spec.hub.token_secret:
        return [*variables, _from_secret("HF_TOKEN", secret.name, secret.key)]
    return list(variables)


def _from_secret(variable: str, secret: str, key: str) -> Object:
    return {"name": variable, "valueFrom": {"secretKeyRef": {"name": secret, "key": key}}}


def _resources(settings: PodSettings, default_requests: dict[str, str]) -> Object:
    given = settings.resources or Resources()
    defaults = {name: size for name, size in default_requests.items() if name not in given.limits}
    sections = {"requests": defaults | given.requests, "limits": given.limits}
    return {
        section: {name: str(size) for name, size in sizes.items()}
        for section, sizes in sections.items()
        if sizes
    }


def _is_preloaded(spec: ServedModelSpec) -> bool:
    return spec.hub.offline or spec.model.startswith("/")


def _model_volume(spec: ServedModelSpec, container: str) -> Object:
    if not spec.model_volume:
        return {}
    read_only = _is_preloaded(spec)
    claim = {"claimName": spec.model_volume.claim_name, "readOnly": read_only}
    patch = volume(
        container, "models", _MODELS, {"persistentVolumeClaim": claim}, read_only=read_only
    )
    if not read_only:
        patch["spec"]["securityContext"] = {
            "fsGroup": _USER,
            "fsGroupChangePolicy": "OnRootMismatch",
        }
    home = {"name": "HF_HOME", "value": f"{_MODELS}/huggingface"}
    return dict(merged(patch, for_container(container, env=[home])))


def _server(
    model: ServedModel, command: str, token: str, installation: Installation, flags: list[str]
) -> Object:
    """What engines and routers share: their flags, the token, probes and draining."""
    spec, owner = model.spec, Owner.of(SERVED_MODEL, model.metadata)
    drain_seconds = math.ceil(duration_seconds(spec.drain_timeout))
    arguments = [
        command,
        f"--model={spec.model}",
        *([f"--revision={spec.revision}"] if spec.revision else []),
        f"--host={installation.pod_host}",
        f"--port={PORT}",
        f"--drain-seconds={drain_seconds}",
        # Routers answer to the other names, so that adding one restarts no engine.
        *(
            f"--served-model-name={name}"
            for name in model.names[: None if command == "router" else 1]
        ),
        *flags,
    ]
    # A router is not ready before an engine is, however long that takes.
    started = "/healthz" if command == "router" else "/readyz"
    patch = for_container(
        command,
        args=[literal(argument) for argument in arguments],
        env=[_from_secret(ENGINE_TOKEN_VARIABLE, owner.child_name(TOKEN_SECRET), TOKEN_ENTRY)],
        ports=[{"name": "http", "containerPort": PORT}],
        startupProbe=_probe(started, 2, duration_seconds(spec.startup_timeout)),
        readinessProbe=_probe("/readyz", 2, 10),
        livenessProbe=_probe("/healthz", 10, 60),
        lifecycle={"preStop": {"sleep": {"seconds": _LEAVING_SECONDS}}},
    )
    patch["spec"]["terminationGracePeriodSeconds"] = _LEAVING_SECONDS + drain_seconds + 10
    # Pods read the token once, so a new token must replace them.
    fingerprint = sha256(f"{owner.name}:{token}".encode()).hexdigest()[:16]
    annotations = {
        f"{GROUP}/engine-token": fingerprint,
        # Else an emptyDir keeps its node from ever being scaled down.
        "cluster-autoscaler.kubernetes.io/safe-to-evict-local-volumes": "scratch",
    }
    patch["metadata"] = {"annotations": annotations}
    return patch


def _probe(path: str, period: int, patience_seconds: float) -> Object:
    return {
        "httpGet": {"path": path, "port": "http"},
        "periodSeconds": period,
        "timeoutSeconds": 5,
        "failureThreshold": max(math.ceil(patience_seconds / period), 1),
    }
