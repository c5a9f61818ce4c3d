"""Pod templates for Breakeven's own engines and for routers."""

import json

from breakeven_core.resources import ServedModel, ServedModelSpec
from breakeven_core.settings import SHARED_CACHE_PASSWORD_VARIABLE, size_bytes
from breakeven_operator import pod_parts as parts
from breakeven_operator.kinds import SERVED_MODEL, Object, Owner
from breakeven_operator.pod_parts import GPU, PORT, Installation

KEYS_SECRET = "api-keys"
ROUTER_REQUESTS = {"cpu": "100m", "memory": "512Mi"}

_KEYS, _PINNED = "/etc/breakeven/api-keys", "/etc/breakeven/pinned-prefixes.json"
_DISK_CACHE = "/cache"
_LAST_WRITES_SECONDS = 15
_ENGINE_REQUESTS = {"cpu": "1", "memory": "2Gi"}


def keys_secret_name(model: ServedModel) -> str:
    generated = Owner.of(SERVED_MODEL, model.metadata).child_name(KEYS_SECRET)
    return model.spec.api_keys_secret or generated


def engine_template(model: ServedModel, token: str, installation: Installation) -> Object:
    spec, settings = model.spec, model.spec.engine
    disk: Object = {}
    pinned: Object = {}
    if spec.disk_cache_volume:
        path, claim = settings.disk_cache_path or _DISK_CACHE, spec.disk_cache_volume.claim_name
        settings = settings.model_copy(update={"disk_cache_path": path})
        disk = parts.claimed("engine", "disk-cache", path, claim, read_only=False)
    # Routers answer to the other names, so that adding one restarts no engine.
    arguments = ["engine", *_server_flags(spec, model.names[:1], installation)]
    arguments += settings.as_flags()
    if spec.pinned_prefixes:
        text = json.dumps(spec.pinned_prefixes, ensure_ascii=False)
        pinned = parts.text_file("engine", "pinned-prefixes", _PINNED, text)
        arguments.append(f"--pinned-prefixes={_PINNED}")
    template = parts.combined(
        engine_host(spec, spec.image or installation.engine_image),
        parts.running("engine", arguments),
        parts.server(model, "engine", token, started="/readyz"),
        parts.secret_variable("engine", SHARED_CACHE_PASSWORD_VARIABLE, spec.shared_cache_secret),
        disk,
        pinned,
    )
    if _stores(spec):
        template["spec"]["terminationGracePeriodSeconds"] += _LAST_WRITES_SECONDS
    return parts.finished(template, spec, Owner.of(SERVED_MODEL, model.metadata).labels("engine"))


def router_template(model: ServedModel, token: str, installation: Installation) -> Object:
    spec, owner = model.spec, Owner.of(SERVED_MODEL, model.metadata)
    # A path that is on no volume is in the engines' image, and so is the tokenizer.
    baked_in = spec.runtime == "Breakeven" and spec.model.startswith("/") and not spec.model_volume
    image = spec.router.image or (baked_in and spec.image) or installation.router_image
    arguments = [
        "router",
        *_server_flags(spec, model.names, installation),
        f"--engine-dns={owner.child_name('engine')}.{owner.namespace}.svc:{PORT}",
        f"--api-keys-dir={_KEYS}",
        *([f"--max-queued={spec.router.max_queued}"] if spec.router.max_queued else []),
    ]
    keys = {"secret": {"secretName": keys_secret_name(model)}}
    spread = {
        "maxSkew": 1,
        "topologyKey": "kubernetes.io/hostname",
        "whenUnsatisfiable": "ScheduleAnyway",
        "labelSelector": {"matchLabels": owner.selector("router")},
        "matchLabelKeys": ["pod-template-hash"],
    }
    template = parts.combined(
        parts.pod(spec, spec.router),
        parts.container(
            spec, "router", image, parts.resources(spec.router.resources, ROUTER_REQUESTS)
        ),
        # Else routers fetch the tokenizer, and are not tied to the volume.
        parts.model_volume(spec, "router") if parts.is_preloaded(spec) else {},
        parts.running("router", arguments),
        # A router is not ready before an engine is, however long that takes.
        parts.server(model, "router", token, started="/healthz"),
        parts.volume("router", "api-keys", _KEYS, keys, read_only=True),
        {"spec": {"topologySpreadConstraints": [spread]}},
    )
    return parts.finished(template, spec.router, owner.labels("router"))


def engine_host(spec: ServedModelSpec, image: str) -> Object:
    """A pod with all that an engine of either runtime needs: devices, node and model files."""
    staging = _stores(spec) * (1 << 30 if spec.gpus else 128 << 20)
    tiers = size_bytes(spec.engine.host_cache_size or "0") + staging
    resources = parts.resources(spec.resources, _ENGINE_REQUESTS, more_memory=tiers)
    pod = parts.pod(spec, spec)
    if spec.gpus:
        resources["limits"] = {GPU: str(spec.gpus), **resources.get("limits", {})}
        toleration = {"key": GPU, "operator": "Exists", "effect": "NoSchedule"}
        pod["spec"].setdefault("tolerations", []).append(toleration)
    engine = parts.container(spec, "engine", image, resources)
    return parts.combined(pod, engine, parts.model_volume(spec, "engine"))


def _stores(spec: ServedModelSpec) -> int:
    """The tiers outside the pod. The engine stages their reads and writes in host memory."""
    disk = spec.disk_cache_volume or spec.engine.disk_cache_path
    return bool(disk) + bool(spec.engine.shared_cache_url)


def _server_flags(spec: ServedModelSpec, names: list[str], installation: Installation) -> list[str]:
    return [
        f"--model={spec.model}",
        *([f"--revision={spec.revision}"] if spec.revision else []),
        f"--host={installation.pod_host}",
        f"--port={PORT}",
        f"--drain-seconds={parts.drain_seconds(spec)}",
        *(f"--served-model-name={name}" for name in names),
    ]
