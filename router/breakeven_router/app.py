"""The router's HTTP surface. These paths are all that it serves or proxies."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Callable, Sequence

import aiohttp
import msgspec
from aiohttp import web
from prometheus_client import CollectorRegistry, ProcessCollector

from breakeven_core import serving
from breakeven_core.errors import ConfigError, RequestError
from breakeven_core.protocol import ENGINE_TOKEN_VARIABLE, PASSED_PATHS, TRAFFIC_PATH
from breakeven_router.keys import ApiKeys
from breakeven_router.metrics import AllRoutes
from breakeven_router.proxy import Exchange
from breakeven_router.request_log import name_reply
from breakeven_router.route import Route

_CONNECT_SECONDS = 5


def create_app(
    routes: Sequence[Route],
    keys: ApiKeys,
    engine_token: str | None,
    *,
    ready: Callable[[], bool] | None = None,
) -> web.Application:
    """`ready` adds a condition to /readyz. Paths that a caller adds are its own to guard."""
    router = _Router(routes, keys, engine_token, ready)
    app = web.Application(
        middlewares=[serving.openai_errors], client_max_size=serving.MAX_BODY_BYTES
    )
    app.cleanup_ctx.append(router.running)
    app.on_response_prepare.append(name_reply)
    app.add_routes(
        [
            web.post("/v1/chat/completions", router.complete),
            web.post("/v1/completions", router.complete),
            *(web.post(path, router.complete) for path in PASSED_PATHS),
            web.get("/v1/models", router.models),
            web.get("/healthz", router.health),
            web.get("/readyz", router.readiness),
            web.get("/health", router.readiness),  # what guidellm and other tools for vLLM probe
            web.get("/metrics", router.metrics),
            web.get(TRAFFIC_PATH, router.traffic),
        ]
    )
    return app


class _Router:
    _session: aiohttp.ClientSession

    def __init__(
        self,
        routes: Sequence[Route],
        keys: ApiKeys,
        engine_token: str | None,
        ready: Callable[[], bool] | None,
    ) -> None:
        self._routes = routes
        self._by_name: dict[str, Route] = {}
        for route in routes:
            for name in route.names:
                if self._by_name.setdefault(name, route) is not route:
                    raise ConfigError(f"two models are both served as {name!r}: rename one")
        self._keys = keys
        self._engine_token = engine_token
        self._ready = ready
        self._was_ready = False
        self._created = int(time.time())
        self._registry = CollectorRegistry()
        self._registry.register(AllRoutes([route.metrics for route in routes]))
        ProcessCollector(namespace="breakeven_router", registry=self._registry)

    async def running(self, _: web.Application) -> AsyncIterator[None]:
        token = self._engine_token
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0),
            headers={"Authorization": f"Bearer {token}"} if token else None,
            timeout=aiohttp.ClientTimeout(sock_connect=_CONNECT_SECONDS),
            cookie_jar=aiohttp.DummyCookieJar(),
            skip_auto_headers=["Accept-Encoding"],
        )
        async with self._session, contextlib.AsyncExitStack() as stack:
            for route in self._routes:
                await stack.enter_async_context(route.connected(self._session))
            stack.callback(asyncio.create_task(self._keys.follow_folder()).cancel)
            yield

    async def complete(self, request: web.Request) -> web.StreamResponse:
        tenant = self._keys.tenant(request)
        data = await serving.read_body(request)
        body = serving.parse_body(data)
        route = self._route_for(body.get("model"))
        return await Exchange(request, route, self._session).serve(data, body, tenant)

    async def models(self, request: web.Request) -> web.Response:
        self._keys.tenant(request)
        return serving.models_response(self._names(), self._created)

    async def health(self, _: web.Request) -> web.Response:
        return web.Response(text="ok\n")

    async def readiness(self, _: web.Request) -> web.Response:
        if self._ready and not self._ready():
            raise RequestError("the models are not all ready", status=503)
        served = [route for route in self._routes if route.ready_engines]
        if self._routes and not served:
            raise self._routes[0].unavailable()
        # A router that has met only one engine so far would send it everything.
        links = (link for route in self._routes for link in route.links.values())
        if not self._was_ready and not all(link.tried for link in links):
            raise RequestError("some engines have not answered yet", status=503)
        self._was_ready = True
        return web.Response(text="ok\n")

    async def metrics(self, _: web.Request) -> web.Response:
        return serving.metrics_response(self._registry)

    async def traffic(self, request: web.Request) -> web.Response:
        """It covers every tenant, so no tenant's key opens it."""
        token = self._engine_token
        if not (serving.bears(request, token) if token else not self._keys.required):
            raise RequestError(
                f"this path needs the router's {ENGINE_TOKEN_VARIABLE} as a bearer token",
                status=401,
            )
        after = request.query.get("after", "0")
        if not after.isdecimal() or len(after) > 20:
            raise RequestError("after must be a sequence number", param="after")
        page = self._route_for(request.query.get("model")).traffic.page(int(after))
        return web.Response(body=msgspec.msgpack.encode(page), content_type="application/msgpack")

    def _route_for(self, model: object) -> Route:
        if isinstance(model, str) and model in self._by_name:
            return self._by_name[model]
        if isinstance(model, str) and (route := self._names().get(model)):
            return route
        if model is None and len(self._routes) == 1:
            return self._routes[0]
        if model is None:
            names = ", ".join(self._by_name)
            raise RequestError(f"model is missing; choose from: {names}", param="model")
        raise serving.unknown_model(model, self._names())

    def _names(self) -> dict[str, Route]:
        """With those of the LoRAs that the engines have loaded."""
        names = dict(self._by_name)
        for route in self._routes:
            for link in route.links.values():
                for name in state.lora_names if (state := link.replica.index.state) else ():
                    names.setdefault(name, route)
        return names
