"""The `ServedModel` resource. The CRD and `breakeven up` both come from these models."""

import re
from datetime import datetime
from typing import Annotated, Literal, Self

from pydantic import ConfigDict, Field, StringConstraints, model_validator

from breakeven_core.diagnosis import Misses
from breakeven_core.runtimes import RUNTIME_CHECKS, VllmSpec, unhonoured
from breakeven_core.settings import EngineSettings, Schema
from breakeven_core.sizing import SizeAdvice
from breakeven_core.workload import (
    DiskCacheVolume,
    HubSpec,
    ModelVolume,
    ObjectName,
    PasswordSecret,
    PodSettings,
    RouterSpec,
    SecretName,
    admitted_if,
)

GROUP = "breakeven.dev"
VERSION = "v1alpha1"

Duration = Annotated[str, StringConstraints(pattern=r"^([0-9]{1,6}(ms|s|m|h))+$", max_length=32)]
ServedName = Annotated[str, StringConstraints(min_length=1, max_length=256)]
# They reach a pod in an annotation, and all of those together may take 256 KiB.
_MAX_PINNED_BYTES = 200_000
_TOO_MUCH_PINNED = f"pinnedPrefixes may take {_MAX_PINNED_BYTES:,} bytes in all"
PinnedPrefix = Annotated[str, StringConstraints(min_length=1, max_length=_MAX_PINNED_BYTES)]
_UNIT_SECONDS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600}


def duration_seconds(duration: str) -> float:
    parts = re.findall(r"([0-9]+)(ms|s|m|h)", duration)
    return sum(int(count) * _UNIT_SECONDS[unit] for count, unit in parts)


class CachingSpec(Schema):
    """When the model's engines cache prefixes."""

    mode: Literal["Auto", "Always", "Never"] = "Auto"
    """`Auto` follows the measurements. The others are fixed, and report what it would do."""
    objective: Literal["Throughput", "TTFT"] = "Throughput"
    """What caching must improve: total work, or time to first token."""
    window: Duration = "5m"
    """How much recent traffic a decision looks at."""
    min_dwell: Duration = "10m"
    """The least time on before caching may turn off."""
    tax: float | None = Field(None, ge=0, le=1)
    """The objective's tax as measured elsewhere, such as `0.11`. It replaces any measured here."""
    benchmark: Literal["Auto", "Never"] = "Auto"
    """Whether the operator starts CacheBenchmarks itself, to measure vLLM's tax."""
    benchmark_deadline: Duration = "2h"
    """How long each of those may take."""


class ServedModelSpec(PodSettings):
    """What to serve, and how. Its pod settings are for the engines, whose container is `engine`."""

    model_config = ConfigDict(
        json_schema_extra=admitted_if(
            (
                "!self.hub.offline || has(self.modelVolume) || self.model.startsWith('/')",
                "hub.offline needs a modelVolume that holds the model",
            ),
            (
                "duration(self.startupTimeout) > duration('0s')",
                "startupTimeout must be above 0s, or no engine could ever load",
            ),
            *RUNTIME_CHECKS,
            (
                "self.runtime != 'VLLM' || !self.model.startsWith('/') || has(self.modelVolume) "
                "|| has(self.podTemplate)",
                "with runtime: VLLM a path needs a modelVolume: routers cannot read vLLM's image",
            ),
            (
                "!has(self.engine.diskCachePath) || has(self.diskCacheVolume) "
                "|| has(self.podTemplate)",
                "engine.diskCachePath needs a diskCacheVolume, or a volume from podTemplate",
            ),
            (
                "!has(self.sharedCacheSecret) || has(self.engine.sharedCacheUrl)",
                "sharedCacheSecret needs engine.sharedCacheUrl",
            ),
            (
                "!has(self.pinnedPrefixes) || "
                f"self.pinnedPrefixes.map(text, size(bytes(text))).sum() <= {_MAX_PINNED_BYTES}",
                _TOO_MUCH_PINNED,
            ),
        )
    )

    model: str = Field(min_length=1, max_length=1024)
    """A Hugging Face Hub id, or the path of a folder with the config and safetensors."""
    revision: str | None = Field(None, min_length=1, max_length=256)
    """The Hub branch, tag or commit to load."""
    served_names: list[ServedName] = Field([], max_length=32)
    """Other names that clients may put in `model`, beside the resource's own."""
    replicas: int = Field(1, ge=0, le=1024)
    """How many engines run."""
    runtime: Literal["Breakeven", "VLLM"] = "Breakeven"
    """The engine that runs the model: Breakeven's own, or stock vLLM behind an adapter."""
    vllm: VllmSpec | None = None
    caching: CachingSpec = CachingSpec()
    engine: EngineSettings = EngineSettings()
    pinned_prefixes: list[PinnedPrefix] = Field([], max_length=16)
    """System prompts that each engine computes before it is ready, and never evicts."""
    disk_cache_volume: DiskCacheVolume | None = None
    shared_cache_secret: PasswordSecret | None = None
    """The password of `engine.sharedCacheUrl`'s server."""
    paused: bool = False
    """Freezes toggles, benchmarks and rollouts. Serving, measuring and scaling go on."""
    gpus: int = Field(1, ge=0, le=64)
    """`nvidia.com/gpu` per engine: 0 for a CPU or a device in `resources`; above 1 for vLLM."""
    router: RouterSpec = RouterSpec()
    hub: HubSpec = HubSpec()
    model_volume: ModelVolume | None = None
    image_pull_secrets: list[SecretName] = Field([], max_length=16)
    """Credentials for a private registry, for engines and routers."""
    api_keys_secret: ObjectName | None = None
    """An existing Secret with one entry per tenant. By default `NAME-api-keys` is generated."""
    rollout: Literal["Auto", "Surge"] = "Auto"
    """With no room for an extra engine, `Auto` stops an old one first, and `Surge` waits."""
    startup_timeout: Duration = "1h"
    """How long an engine may take to download and load the model before it is restarted."""
    drain_timeout: Duration = "5m"
    """How long open requests may take to finish when a pod stops."""

    @model_validator(mode="after")
    def _can_be_honoured(self) -> Self:
        if refusal := next(unhonoured(self.model_dump()), None):
            raise ValueError(refusal)
        if sum(len(text.encode()) for text in self.pinned_prefixes) > _MAX_PINNED_BYTES:
            raise ValueError(_TOO_MUCH_PINNED)
        return self


class RestartStatus(Schema):
    """The latest toggle of engines that must restart for it, unless that has succeeded."""

    phase: Literal["Rolling", "RolledBack"]
    """`RolledBack`: the new engines did not get ready, so the old mode is back."""
    time: datetime | None = None
    """When it last made progress, or was rolled back. It is left out during a pause."""
    ready: int = 0
    """The most engines that have been ready in the new mode."""
    message: str | None = None
    """Why it was rolled back."""


class CachingStatus(Schema):
    """The caching decision, and the measurements behind it."""

    enabled: bool
    """Whether the engines cache."""
    recommended: bool
    """What `Auto` would do."""
    reason: str
    """Why, in one word."""
    message: str
    """Why, with the numbers."""
    hit_rate: float | None = None
    """The share of the window's prompt tokens that hit, or would hit if caching were on."""
    tax: float | None = None
    """The extra time that the same work takes with caching on and no hits."""
    break_even_hit_rate: float | None = None
    """The hit rate above which caching pays."""
    last_transition_time: datetime
    """When `enabled` last changed."""
    misses: Misses | None = None
    size_advice: SizeAdvice | None = None
    restart: RestartStatus | None = None


class Condition(Schema):
    """One aspect of the resource's state, in Kubernetes' standard form."""

    type: str
    """The aspect, such as `Ready`."""
    status: Literal["True", "False", "Unknown"]
    """Whether it holds."""
    reason: str
    """Why, in one word."""
    message: str
    """Why, in full."""
    last_transition_time: datetime
    """When `status` last changed."""


Conditions = Annotated[
    list[Condition],
    Field(
        json_schema_extra={"x-kubernetes-list-type": "map", "x-kubernetes-list-map-keys": ["type"]}
    ),
]


class Toggle(Schema):
    """One change of the caching mode."""

    time: datetime
    """When it was decided."""
    enabled: bool
    """The new mode."""
    reason: str
    """Why, in one word."""
    message: str
    """Why, with the numbers."""


class Columns(Schema):
    """The same figures as `kubectl get` prints them."""

    engines: str | None = None
    """Ready engines, out of those asked for."""
    caching: str | None = None
    """`On` or `Off`."""
    hit_rate: str | None = None
    """The hit rate, in percent."""
    tax: str | None = None
    """The tax, in percent."""
    break_even: str | None = None
    """The break-even hit rate, in percent."""


class ServedModelStatus(Schema):
    """What Breakeven last saw."""

    observed_generation: int | None = None
    """The `metadata.generation` that this status describes."""
    endpoint: str | None = None
    """The base URL for OpenAI clients."""
    ready_replicas: int = 0
    """How many engines are ready."""
    caching: CachingStatus | None = None
    conditions: Conditions = []
    """Standard conditions, `Ready` among them."""
    replicas: int | None = None
    """How many engine pods exist."""
    selector: str | None = None
    """The label selector of the engine pods, for autoscalers."""
    api_keys_secret: str | None = None
    """The Secret that holds the API keys."""
    toggles: list[Toggle] | None = None
    """The last ten changes of the caching mode, oldest first."""
    columns: Columns | None = None


class Metadata(Schema):
    model_config = ConfigDict(extra="ignore")

    name: str
    namespace: str | None = None
    uid: str | None = None
    generation: int | None = None


class ServedModel(Schema):
    """A model, served by engines behind a prefix-aware router."""

    api_version: Literal["breakeven.dev/v1alpha1"]
    kind: Literal["ServedModel"]
    metadata: Metadata
    spec: ServedModelSpec
    status: ServedModelStatus = ServedModelStatus()

    @property
    def names(self) -> list[str]:
        """Everything that clients may put in `model`."""
        return list(dict.fromkeys([self.metadata.name, *self.spec.served_names]))
