"""The operator process: log in, wait for the CRDs and the lease, then reconcile until stopped."""

import asyncio
import contextlib
import logging
import os
import socket
from collections.abc import Sequence
from dataclasses import dataclass

import aiohttp
import kopf
from aiohttp import web
from kopf._cogs.clients.errors import APIError as WatchError

from breakeven_core import serving
from breakeven_core.errors import BreakevenError
from breakeven_core.resources import GROUP, VERSION
from breakeven_operator.api import Api
from breakeven_operator.dispatch import Dispatcher
from breakeven_operator.election import Election
from breakeven_operator.kinds import RESOURCES, Kind
from breakeven_operator.metrics import Metrics
from breakeven_operator.pod_parts import Installation

log = logging.getLogger(__name__)

_WATCH_FAILURES = (kopf.LoginError, WatchError, aiohttp.ClientError, TimeoutError)
_WHO_AM_I = Kind("SelfSubjectReview", "authentication.k8s.io/v1", "selfsubjectreviews")


@dataclass(frozen=True, slots=True)
class Options:
    namespaces: Sequence[str]
    engine_image: str
    router_image: str
    monitoring_namespaces: Sequence[str]
    lease_name: str
    listener: socket.socket | None
    """Where to serve probes and metrics."""


async def operate(options: Options) -> None:
    """Returns on SIGTERM."""
    for handler in logging.getLogger().handlers:
        handler.addFilter(_without_needless_traceback)
    api, metrics, ready = Api(), Metrics(), asyncio.Event()
    stop = serving.stop_requested()
    async with contextlib.AsyncExitStack() as stack:
        stack.push_async_callback(api.close)
        if options.listener:
            probes = _probes(metrics, ready)
            await stack.enter_async_context(
                serving.serving(probes, options.listener, drain_seconds=1)
            )
        await api.log_in()
        namespace = await _own_namespace(api)
        election = Election(api, namespace, options.lease_name)
        stack.push_async_callback(election.resign)

        async def become_active() -> None:
            await _wait_for_definitions(api)
            ready.set()
            await election.win()

        await serving.first_of(become_active(), stop.wait())
        if stop.is_set():
            return
        metrics.active.set(1)
        installation = Installation(
            options.engine_image,
            options.router_image,
            namespace,
            tuple(options.monitoring_namespaces),
            pod_host="::" if ":" in os.environ.get("KUBERNETES_SERVICE_HOST", "") else "0.0.0.0",
        )
        dispatcher = Dispatcher(api, installation, options.namespaces, metrics)
        try:
            await serving.first_of(dispatcher.run(), _hold(election, dispatcher), stop.wait())
        except _WATCH_FAILURES as error:
            raise BreakevenError(f"cannot watch the cluster any longer: {error}") from None


def _without_needless_traceback(record: logging.LogRecord) -> bool:
    """kopf logs a refusal by the API server as if it were a crash."""
    if record.exc_info and isinstance(record.exc_info[1], _WATCH_FAILURES):
        record.exc_info = None
    return True


async def _hold(election: Election, dispatcher: Dispatcher) -> None:
    try:
        await election.hold()
    finally:
        dispatcher.halt()  # at once: kopf takes its time to stop


async def _own_namespace(api: Api) -> str:
    """That of the operator's service account. A person's operator keeps its Lease in `default`."""
    review = await api.create(_WHO_AM_I.path(), _WHO_AM_I.new({}))
    match review["status"]["userInfo"].get("username", "").split(":"):
        case ["system", "serviceaccount", namespace, _]:
            return str(namespace)
    return "default"


async def _wait_for_definitions(api: Api) -> None:
    told = False
    while True:
        group = await api.get(f"/apis/{GROUP}/{VERSION}") or {"resources": []}
        if {kind.plural for kind in RESOURCES} <= {each["name"] for each in group["resources"]}:
            return
        if not told:
            log.info("waiting for the CRDs of %s/%s to be installed", GROUP, VERSION)
            told = True
        await asyncio.sleep(1)


def _probes(metrics: Metrics, ready: asyncio.Event) -> web.Application:
    async def health(_: web.Request) -> web.Response:
        return web.Response(text="ok")

    async def readiness(_: web.Request) -> web.Response:
        """A standby is ready too, or a rolling update of the operator could never go on."""
        return web.Response(text="ok") if ready.is_set() else web.Response(status=503)

    async def scrape(_: web.Request) -> web.Response:
        return serving.metrics_response(metrics.registry)

    app = web.Application()
    app.add_routes(
        [web.get("/healthz", health), web.get("/readyz", readiness), web.get("/metrics", scrape)]
    )
    return app
