"""kopf's watches feed the cache, and each change wakes the worker of the resource it concerns.

Only `on.event` handlers are used. kopf's other kinds store progress in annotations, and its timers
and daemons add a finalizer, which would block deletions while the operator is down.
"""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Sequence
from datetime import UTC, datetime, timedelta
from itertools import chain, repeat
from typing import Any

import kopf
from kopf._core.engines.peering import Identity

from breakeven_core.errors import BreakevenError
from breakeven_core.resources import Metadata
from breakeven_operator.api import Api
from breakeven_operator.benchmark_worker import BenchmarkWorker
from breakeven_operator.cache import Cache, Key, version_of
from breakeven_operator.kinds import (
    BENCHMARK_LABEL,
    CACHE_BENCHMARK,
    CHILDREN,
    MANAGED_BY,
    MANAGER,
    MODEL_LABEL,
    RESOURCES,
    SERVED_MODEL,
    Kind,
    Object,
    Owner,
)
from breakeven_operator.metrics import Metrics
from breakeven_operator.model_worker import ModelWorker
from breakeven_operator.pod_parts import Installation
from breakeven_operator.worker import Context, Worker

log = logging.getLogger(__name__)

_FIRST_RELIST_SECONDS, _RELIST_SECONDS = 10, 300
_LOGIN_PAUSE_SECONDS = 1
_OURS = ",".join(f"{key}={value}" for key, value in MANAGED_BY.items())
_SELECTORS = dict.fromkeys(CHILDREN, _OURS) | dict.fromkeys(RESOURCES, "")


class Dispatcher:
    def __init__(
        self,
        api: Api,
        installation: Installation,
        namespaces: Sequence[str],
        metrics: Metrics,
    ) -> None:
        """With no `namespaces` it serves them all."""
        self._api, self._namespaces = api, namespaces
        self._cache = Cache(self._changed)
        self._context = Context(api, self._cache, installation, metrics)
        self._workers: dict[Key, tuple[Worker, asyncio.Task[None]]] = {}
        self._active = self._has_logged_in = False

    async def run(self) -> None:
        """Returns on SIGINT or SIGTERM, whose handlers kopf takes over."""
        # A worker that saw its model but not yet the pods would report that nothing is ready.
        await self._list_all()
        self._active = True
        relisting = asyncio.create_task(self._relist_forever())
        try:
            for kind in RESOURCES:
                for body in self._cache.all(kind):
                    self._changed(kind, body)
            await kopf.operator(
                registry=self._registry(),
                settings=_settings(),
                identity=Identity(MANAGER),  # else it looks up a user name, which a pod may lack
                standalone=True,
                clusterwide=not self._namespaces,
                namespaces=self._namespaces,
            )
        finally:
            relisting.cancel()
            self.halt()

    def halt(self) -> None:
        """Ends all writing."""
        self._active = False
        for _, task in self._workers.values():
            task.cancel()

    def _registry(self) -> kopf.OperatorRegistry:
        registry = kopf.OperatorRegistry()
        kopf.on.login(registry=registry)(self._log_in)

        @kopf.on.cleanup(registry=registry)
        async def halt(**_: Any) -> None:
            self.halt()  # else kopf waits for the workers to end by themselves

        for kind in _SELECTORS:
            watch = kopf.on.event(kind.api_version, kind.plural, id=kind.plural, registry=registry)
            watch(self._handler(kind))
        return registry

    def _handler(self, kind: Kind) -> Callable[..., Awaitable[None]]:
        async def record(event: Any, **_: object) -> None:
            body = event["object"]
            if event["type"] == "DELETED":
                self._cache.remove(Key.of(kind, body), version_of(body))
            else:
                self._cache.put(kind, body)

        return record

    async def _log_in(self, **_: Any) -> kopf.ConnectionInfo:
        """kopf calls this again after each 401, and gives up if it gets equal credentials twice.
        A fresh expiry keeps it trying, as the Lease decides how long an outage may last."""
        await asyncio.sleep(_LOGIN_PAUSE_SECONDS if self._has_logged_in else 0)
        self._has_logged_in = True
        await self._api.log_in()
        credentials = self._api.credentials
        scheme, _space, token = (await self._api.authorization() or "").partition(" ")
        return kopf.ConnectionInfo(
            server=credentials.host,
            ca_path=credentials.ssl_ca_cert,
            insecure=not credentials.verify_ssl,
            certificate_path=credentials.cert_file,
            private_key_path=credentials.key_file,
            proxy_url=credentials.proxy,
            scheme=scheme or None,
            token=token or None,
            expiration=datetime.now(UTC) + timedelta(days=1),
        )

    async def _list_all(self) -> None:
        for kind, selector in _SELECTORS.items():
            for namespace in self._namespaces or [""]:
                listed = set()
                async for page in self._api.pages(kind.path(namespace), selector):
                    for body in page["items"]:
                        listed.add(Key.of(kind, body))
                        self._cache.put(kind, body)
                self._cache.keep_only(kind, namespace, listed, version_of(page))

    async def _relist_forever(self) -> None:
        """Soon at first, for what was deleted between our list and the start of kopf's watches."""
        for pause in chain([_FIRST_RELIST_SECONDS], repeat(_RELIST_SECONDS)):
            await asyncio.sleep(pause)
            try:
                await self._list_all()
            except BreakevenError as error:
                log.warning("could not list the cluster's objects again: %s", error)

    def _changed(self, kind: Kind, body: Object) -> None:
        if not self._active:
            return
        key = Key.of(kind, body)
        if kind in RESOURCES:
            self._staff(key)
        else:
            labels = body["metadata"].get("labels", {})
            owning = CACHE_BENCHMARK if BENCHMARK_LABEL in labels else SERVED_MODEL
            name = labels.get(BENCHMARK_LABEL) or labels.get(MODEL_LABEL, "")
            key = Key(owning, key.namespace, name)
        concerned = [key]
        if kind is CACHE_BENCHMARK:  # it may hold the model's tax
            concerned.append(Key(SERVED_MODEL, key.namespace, body["spec"]["servedModel"]))
        for each in self._workers.keys() & concerned:
            self._workers[each][0].wake()

    def _staff(self, key: Key) -> None:
        """Gives each living resource one worker. A new resource of an old name gets a new one."""
        body = self._cache.get(*key)
        owner = None
        if body and "deletionTimestamp" not in body["metadata"]:
            owner = Owner.of(key.kind, Metadata.model_validate(body["metadata"]))
        if key in self._workers and self._workers[key][0].owner != owner:
            self._workers.pop(key)[1].cancel()
        if body and owner and key not in self._workers:
            worker = (
                ModelWorker(owner, self._context, body)
                if key.kind is SERVED_MODEL
                else BenchmarkWorker(owner, self._context)
            )
            self._workers[key] = worker, asyncio.create_task(worker.run())


def _settings() -> kopf.OperatorSettings:
    settings = kopf.OperatorSettings()
    settings.scanning.disabled = True  # it would need to read all CRDs and namespaces
    settings.posting.enabled = False
    settings.watching.chunk_size = 200
    settings.watching.reconnect_backoff = 1
    settings.queueing.idle_timeout = 0.5
    for kind in CHILDREN:
        settings.watching.label_selectors[kind.api_version, kind.plural] = _OURS
    return settings
