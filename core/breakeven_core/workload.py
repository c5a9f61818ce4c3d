"""The parts of a `ServedModel` that describe pods. They mean nothing outside a cluster."""

from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Field, JsonValue, StringConstraints, WithJsonSchema

from breakeven_core.settings import Schema

ObjectName = Annotated[
    str, StringConstraints(pattern=r"^[a-z0-9]([-.a-z0-9]*[a-z0-9])?$", max_length=253)
]
Image = Annotated[str, StringConstraints(pattern=r"^\S+$", max_length=512)]

_SECRET_KEY = r"^[-._a-zA-Z0-9]+$"
_QUANTITY = r"^([0-9]+(\.[0-9]*)?|\.[0-9]+)([KMGTPE]i|[mkMGTPE]|[eE][0-9]+)?$"
Quantity = Annotated[
    int | Annotated[str, StringConstraints(pattern=_QUANTITY)],
    WithJsonSchema(
        {"x-kubernetes-int-or-string": True, "pattern": _QUANTITY, "maxLength": 32, "minimum": 0}
    ),
]


def admitted_if(*rules: tuple[str, str]) -> dict[str, JsonValue]:
    """Checks for the API server to make, each a CEL expression and the message if it fails."""
    checks: list[JsonValue] = [{"rule": rule, "message": message} for rule, message in rules]
    return {"x-kubernetes-validations": checks}


class Resources(Schema):
    """What a pod needs and may use, as in a container's `resources`."""

    model_config = ConfigDict(
        json_schema_extra=admitted_if(
            (
                "!has(self.requests) || !has(self.limits) || self.requests.all(name, "
                "!(name in self.limits) || !quantity(string(self.requests[name]))"
                ".isGreaterThan(quantity(string(self.limits[name]))))",
                "a request may not be above its limit",
            )
        )
    )

    requests: dict[str, Quantity] = Field({}, max_length=16)
    """What the scheduler sets aside, such as `cpu: 4` or `memory: 16Gi`."""
    limits: dict[str, Quantity] = Field({}, max_length=16)
    """The most that the pod may use."""


class Toleration(Schema):
    """A node taint that pods put up with."""

    model_config = ConfigDict(
        json_schema_extra=admitted_if(
            (
                "has(self.operator) && self.operator == 'Exists' ? "
                "!has(self.value) || self.value == '' : has(self.key) && self.key != ''",
                "a toleration needs a key, or operator Exists and no value",
            )
        )
    )

    key: str | None = None
    """The taint's key. With none, and `Exists`, every taint matches."""
    operator: Literal["Equal", "Exists"] | None = None
    """`Equal`, the default, also compares `value`."""
    value: str | None = None
    """The taint's value."""
    effect: Literal["NoSchedule", "PreferNoSchedule", "NoExecute"] | None = None
    """The effect to put up with. By default, all."""
    toleration_seconds: int | None = None
    """How long a pod stays on a node after a `NoExecute` taint appears."""


class SecretName(Schema):
    """A Secret in the same namespace."""

    name: ObjectName
    """The Secret's name."""


class SecretKey(SecretName):
    """One entry of a Secret in the same namespace."""

    key: str = Field("token", pattern=_SECRET_KEY, max_length=253)
    """The entry's key."""


class HubSpec(Schema):
    """How engines and routers reach the Hugging Face Hub."""

    token_secret: SecretKey | None = None
    """The access token, for gated and private models."""
    endpoint: str | None = Field(None, pattern=r"^https?://\S+$", max_length=512)
    """The URL of a mirror to use in place of huggingface.co."""
    offline: bool = False
    """Never contact the Hub: load the copy in `modelVolume`'s `huggingface` folder."""


class ModelVolume(Schema):
    """A volume at `/models`. It holds downloads, or the folder that `model` names."""

    claim_name: ObjectName
    """A PersistentVolumeClaim in the same namespace, which every node with a pod can mount."""


class DiskCacheVolume(Schema):
    """Turns the disk tier on, with a volume that outlives pods, at `engine.diskCachePath`."""

    claim_name: ObjectName
    """A PersistentVolumeClaim in the same namespace, which every node with an engine can mount."""


class PasswordSecret(SecretKey):
    """One entry of a Secret in the same namespace."""

    key: str = Field("password", pattern=_SECRET_KEY, max_length=253)
    """The entry's key."""


class PodMetadata(Schema):
    """Additions to the pods' metadata."""

    labels: dict[str, str] = {}
    """More labels. Breakeven's own cannot be changed."""
    annotations: dict[str, str] = {}
    """More annotations."""


class PodTemplatePatch(Schema):
    """A patch for whatever has no field of its own."""

    metadata: PodMetadata | None = None
    spec: dict[str, Any] | None = None
    """Part of a PodSpec. Objects merge, as do named items of lists. Other lists are replaced."""


class PodSettings(Schema):
    """What can be set for engine pods and for router pods alike."""

    image: Image | None = None
    """The container image. By default the operator's choice, which follows its upgrades."""
    resources: Resources | None = None
    node_selector: dict[str, str] = {}
    """Labels that a pod's node must have."""
    tolerations: list[Toleration] = Field([], max_length=64)
    """Node taints that the pods put up with."""
    pod_template: PodTemplatePatch | None = None


class RouterSpec(PodSettings):
    """The routers in front of the engines. Their container is named `router`."""

    replicas: int = Field(2, ge=1, le=64)
    """How many routers run. They spread over nodes where they can."""
    max_queued: int | None = Field(None, ge=1, le=1_000_000)
    """How many requests may wait in a router, for each ready engine. More are answered with 429."""
