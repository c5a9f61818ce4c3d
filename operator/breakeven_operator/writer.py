"""Everything that the operator writes to the cluster. Each write is logged as one line."""

import json
import logging
from datetime import UTC, datetime
from hashlib import sha256

from breakeven_core.settings import Schema
from breakeven_operator.api import Api, ApiError
from breakeven_operator.cache import Cache, Key, version_of
from breakeven_operator.kinds import EVENT, MANAGER, TEMPLATES_ANNOTATION, Kind, Object, Owner
from breakeven_operator.patching import claim_hand_edits
from breakeven_operator.problems import Problem

log = logging.getLogger(__name__)


def now() -> datetime:
    return datetime.now(UTC).replace(microsecond=0)


class Writer:
    """Writes for one owner, and only what has changed."""

    def __init__(self, owner: Owner, api: Api, cache: Cache) -> None:
        self.owner, self._api, self._cache = owner, api, cache
        self._applied: dict[Key, tuple[bytes, bytes]] = {}

    async def converge(self, kind: Kind, desired: Object) -> None:
        """Applies a child, unless neither it nor what we want of it has changed since last time."""
        key = Key.of(kind, desired)
        cached = self._cache.get(*key)
        if cached and self._applied.get(key) == (_essence(desired), _essence(cached)):
            return
        path = kind.path(key.namespace, key.name)
        live = await self.read_own(kind, key.name)
        if live and (fields := claim_hand_edits(live["metadata"].get("managedFields", []))):
            version = live["metadata"]["resourceVersion"]
            claim = {"managedFields": fields, "resourceVersion": version}
            await self._api.merge(path, {"metadata": claim})
        applied = await self._api.apply(path, desired)
        self._applied[key] = (_essence(desired), _essence(applied))
        self._cache.put(kind, applied)
        if not live or _essence(live) != _essence(applied):
            self.log(f"{'updated' if live else 'created'} {kind.name} {key.name}")

    async def read_own(self, kind: Kind, name: str) -> Object | None:
        """Asks the API server, since an object that is not ours is not in the cache."""
        live = await self._api.get(kind.path(self.owner.namespace, name))
        if live and not self.owner.owns(live):
            raise Problem(
                "NameTaken",
                f"{kind.name} {name} exists and does not belong to this {self.owner.kind.name}, "
                "so it is left alone: remove it, or choose another name",
            )
        return live

    async def delete(self, kind: Kind, name: str) -> None:
        key = Key(kind, self.owner.namespace, name)
        await self._api.delete(kind.path(key.namespace, name))
        self._applied.pop(key, None)
        if known := self._cache.get(*key):
            self._cache.remove(key, version_of(known))
        self.log(f"deleted {kind.name} {name}")

    async def set_status(self, status: Schema) -> None:
        owner = self.owner
        metadata = {"name": owner.name, "namespace": owner.namespace, "uid": owner.uid}
        body = owner.kind.new(metadata, status=status.model_dump(mode="json", exclude_none=True))
        try:
            self._cache.put(owner.kind, await self._api.apply(f"{owner.path}/status", body))
        except ApiError as error:
            # Its deletion may have been missed, and then its children would be made over and over.
            key = Key(owner.kind, owner.namespace, owner.name)
            if error.status == 404 and (known := self._cache.get(*key)):
                self._cache.remove(key, version_of(known))
            raise

    async def announce(self, reason: str, message: str, *, warning: bool = False) -> None:
        owner, time = self.owner, now().isoformat()
        event = EVENT.new(
            {"generateName": f"{owner.child_name()}-"},
            involvedObject={**owner.reference, "namespace": owner.namespace},
            type="Warning" if warning else "Normal",
            reason=reason,
            message=message,
            source={"component": MANAGER},
            firstTimestamp=time,
            lastTimestamp=time,
            count=1,
        )
        await self._api.create(EVENT.path(owner.namespace), event)

    def log(self, deed: str) -> None:
        log.info("%s: %s", self.owner, " ".join(deed.split()))


def _essence(body: Object) -> bytes:
    """A digest of the parts that the operator sets."""
    metadata = body["metadata"]
    templates = metadata.get("annotations", {}).get(TEMPLATES_ANNOTATION)
    parts = [body["spec"], metadata.get("labels"), metadata.get("ownerReferences"), templates]
    return sha256(json.dumps(parts, sort_keys=True).encode()).digest()
