"""The operator's picture of the cluster, fed by watches, lists and the replies to its own writes.

Those sources overtake each other, so the highest resourceVersion wins and nothing moves backwards.
"""

from collections import defaultdict
from collections.abc import Callable, Container
from typing import NamedTuple

from breakeven_operator.kinds import (
    BENCHMARK_LABEL,
    MODEL_LABEL,
    POD,
    TEMPLATES_ANNOTATION,
    Kind,
    Object,
    Owner,
)

_KEPT_METADATA = (
    "name",
    "namespace",
    "uid",
    "resourceVersion",
    "generation",
    "creationTimestamp",
    "deletionTimestamp",
    "labels",
    "ownerReferences",
)


class Key(NamedTuple):
    kind: Kind
    namespace: str
    name: str

    @classmethod
    def of(cls, kind: Kind, body: Object) -> "Key":
        return cls(kind, body["metadata"]["namespace"], body["metadata"]["name"])


def version_of(body: Object) -> int:
    return int(body["metadata"]["resourceVersion"])


class Cache:
    def __init__(self, changed: Callable[[Kind, Object], None]) -> None:
        """`changed` hears of each object that is added, updated or removed."""
        self._changed = changed
        self._objects: dict[Key, Object] = {}
        self._pods: dict[tuple[str, str, str], dict[str, Object]] = defaultdict(dict)
        self._deleted_at: dict[Key, int] = {}

    def get(self, kind: Kind, namespace: str, name: str) -> Object | None:
        return self._objects.get(Key(kind, namespace, name))

    def all(self, kind: Kind) -> list[Object]:
        return [body for key, body in self._objects.items() if key.kind is kind]

    def pods(self, owner: Owner) -> list[Object]:
        [label] = owner.label
        pods = self._pods.get((owner.namespace, label, owner.name), {})
        return [pods[name] for name in sorted(pods)]

    def put(self, kind: Kind, body: Object) -> None:
        key = Key.of(kind, body)
        known = self._objects.get(key)
        if version_of(body) <= (version_of(known) if known else self._deleted_at.get(key, 0)):
            return
        self._drop(key)
        self._objects[key] = body = _slim(kind, body)
        if kind is POD:
            self._pods[_pod_group(body)][key.name] = body
        self._changed(kind, body)

    def remove(self, key: Key, version: int) -> None:
        known = self._objects.get(key)
        if known and version_of(known) > version:
            return
        self._deleted_at[key] = max(version, self._deleted_at.get(key, 0))
        self._drop(key)
        if known:
            self._changed(key.kind, known)

    def keep_only(self, kind: Kind, namespace: str, listed: Container[Key], version: int) -> None:
        """Drops what a full list lacks: kopf reports no deletion that its watch has missed."""

        def covered(key: Key) -> bool:
            return key.kind is kind and namespace in ("", key.namespace)

        self._deleted_at = {
            key: at for key, at in self._deleted_at.items() if not covered(key) or at > version
        }
        for key in [key for key in self._objects if covered(key) and key not in listed]:
            self.remove(key, version)

    def _drop(self, key: Key) -> None:
        body = self._objects.pop(key, None)
        if body and key.kind is POD:
            group = _pod_group(body)
            del self._pods[group][key.name]
            if not self._pods[group]:
                del self._pods[group]


def _pod_group(pod: Object) -> tuple[str, str, str]:
    labels = pod["metadata"].get("labels", {})
    label = BENCHMARK_LABEL if BENCHMARK_LABEL in labels else MODEL_LABEL
    return pod["metadata"]["namespace"], label, labels.get(label, "")


def _slim(kind: Kind, body: Object) -> Object:
    """Managed fields and pod specs are most of an object's size, and are hardly needed."""
    spec = body.get("spec", {})
    if kind is POD:
        containers = [_only(each, "resources", "ports") for each in spec["containers"]]
        spec = {"containers": containers, **_only(spec, "nodeName", "nodeSelector")}
    metadata = _only(body["metadata"], *_KEPT_METADATA)
    if kept := _only(body["metadata"].get("annotations", {}), TEMPLATES_ANNOTATION):
        metadata["annotations"] = kept
    return kind.new(metadata, spec=spec, status=body.get("status", {}))


def _only(fields: Object, *names: str) -> Object:
    return {name: fields[name] for name in names if name in fields}
