"""The pod of a stock vLLM: it listens on loopback, and the adapter beside it serves the port."""

from breakeven_core import vllm
from breakeven_core.mode import on_off
from breakeven_core.resources import ServedModel, ServedModelSpec, duration_seconds
from breakeven_operator import pod_parts as parts
from breakeven_operator.kinds import CACHING_LABEL, SERVED_MODEL, Object, Owner
from breakeven_operator.pod_parts import LEAVING_SECONDS, PORT, USER, Installation
from breakeven_operator.pods import ROUTER_REQUESTS, engine_host

_VERSION = "v0.36.0"
_VLLM_PORT, _EVENTS_PORT = 8001, 5557
# vLLM refuses new requests once it is told to stop, so the adapter is told first.
_HEAD_START_SECONDS = 3


def default_image(spec: ServedModelSpec) -> str:
    return f"vllm/vllm-openai{'' if spec.gpus else '-cpu'}:{_VERSION}"


def vllm_template(
    model: ServedModel, image: str, token: str, installation: Installation, *, caching: bool
) -> Object:
    spec, drain = model.spec, parts.drain_seconds(model.spec)
    server = vllm.server_arguments(
        spec,
        model.names[:1],
        caching=caching,
        port=_VLLM_PORT,
        events_port=_EVENTS_PORT,
        drain_seconds=drain,
    )
    adapter = vllm.adapter_arguments(
        spec,
        vllm_port=_VLLM_PORT,
        events_port=_EVENTS_PORT,
        port=PORT,
        drain_seconds=drain,
        host=installation.pod_host,
    )
    # The kubelet cannot reach the pod's loopback, so it asks the adapter how vLLM is.
    watched = parts.for_container(
        "engine",
        startupProbe=parts.probe("/readyz", 2, duration_seconds(spec.startup_timeout), PORT),
        livenessProbe=parts.liveness_probe(PORT),
        lifecycle={"preStop": {"sleep": {"seconds": LEAVING_SECONDS + _HEAD_START_SECONDS}}},
    )
    evictable = {"cluster-autoscaler.kubernetes.io/safe-to-evict-local-volumes": "scratch,shm"}
    template = parts.combined(
        vllm_host(spec, image, installation),
        parts.running("engine", server),
        watched,
        parts.running("adapter", adapter),
        parts.server(model, "adapter", token, started="/healthz"),
        {"metadata": {"annotations": evictable}},
    )
    labels = Owner.of(SERVED_MODEL, model.metadata).labels("engine")
    return parts.finished(template, spec, labels | {CACHING_LABEL: on_off(caching)})


def vllm_host(spec: ServedModelSpec, image: str, installation: Installation) -> Object:
    """The two containers, with no arguments yet."""
    # The image runs as root unless told otherwise, and supports any user in group 0. Being the
    # adapter's user lets the two share downloads.
    user = {"runAsUser": USER, "runAsGroup": 0}
    adapter_image = spec.router.image or installation.router_image
    return parts.combined(
        engine_host(spec, image),
        parts.for_container("engine", command=["vllm", "serve"], securityContext=user),
        # torch asks for the user's name, which that image's passwd file does not have.
        parts.variables("engine", {**vllm.ENVIRONMENT, "USER": "breakeven"}),
        # vLLM's processes talk through shared memory, of which a pod has only 64 MiB by default.
        parts.volume(
            "engine", "shm", "/dev/shm", {"emptyDir": {"medium": "Memory"}}, read_only=False
        ),
        parts.container(spec, "adapter", adapter_image, parts.resources(None, ROUTER_REQUESTS)),
        parts.model_volume(spec, "adapter"),
    )
