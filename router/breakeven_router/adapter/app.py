"""The adapter's routes and its life. No other path of vLLM can be reached through it."""

import asyncio
import socket
import time

import aiohttp
import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from breakeven_core import protocol, serving
from breakeven_core.benchmark import Prices
from breakeven_core.cost import CostModel
from breakeven_core.engine_side import send_events
from breakeven_core.errors import RequestError
from breakeven_router.adapter.bodies import COMPLETION_PATHS
from breakeven_router.adapter.boot import Boot
from breakeven_router.adapter.metrics import Metrics
from breakeven_router.adapter.passage import Passage
from breakeven_router.adapter.watch import OLDEST_VLLM, Target, Watch

# uvicorn drops a connection that has been idle for 5 s, which could race with a request.
_KEEPALIVE_SECONDS = 3


class Adapter:
    def __init__(self, target: Target, session: aiohttp.ClientSession, token: str | None) -> None:
        self._url, self._session, self._token = target.url, session, token
        self._metrics = Metrics()
        self.watch = Watch(target, session, self._metrics)
        self._draining = False

    def app(self) -> web.Application:
        app = web.Application(
            middlewares=[serving.openai_errors, self._guard],
            client_max_size=2 * serving.MAX_BODY_BYTES,  # room for a router's handoff
        )
        app.add_routes(
            [
                *(web.post(path, self._pass) for path in COMPLETION_PATHS + protocol.PASSED_PATHS),
                web.get("/metrics", self._scrape),
                web.get("/healthz", self._health),
                web.get("/readyz", self._readiness),
                web.get(protocol.STATE_PATH, self._state),
                web.put(protocol.COST_PATH, self._set_cost),
                web.get(protocol.EVENTS_PATH, self._events),
            ]
        )
        return app

    async def drain(self, seconds: float) -> None:
        """Events flow on meanwhile: they tell routers that a silent request is making progress."""
        self._draining = True
        deadline = time.monotonic() + seconds
        while self.watch.open_requests and time.monotonic() < deadline:
            await asyncio.sleep(0.05)

    @web.middleware
    async def _guard(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        needs_token = self._token and request.path not in serving.OPEN_PATHS
        if needs_token and not serving.bears(request, self._token or ""):
            raise RequestError("this engine needs its token", status=401, code="invalid_api_key")
        return await handler(request)

    def _running(self) -> Boot:
        if not self.watch.boot:
            raise RequestError(f"vLLM {self.watch.failure or 'is still loading'}", status=503)
        return self.watch.boot

    def _ready(self) -> Boot:
        if self._draining:
            raise RequestError("the engine is shutting down", status=503)
        return self._running()

    async def _pass(self, request: web.Request) -> web.StreamResponse:
        watch, passage = self.watch, Passage(request, self._ready(), self._metrics)
        if request.path not in COMPLETION_PATHS and not watch.salts_every_path:
            oldest = ".".join(map(str, OLDEST_VLLM))
            raise RequestError(
                f"{request.path} needs vLLM {oldest} or later, to keep tenants' caches apart",
                status=404,
            )
        watch.open_requests += 1
        try:
            return await passage.serve(self._session, self._url)
        finally:
            watch.open_requests -= 1
            watch.last_request_ended = time.monotonic()

    async def _scrape(self, _: web.Request) -> web.Response:
        body = generate_latest(self._metrics.registry) + self.watch.vllm_metrics
        return web.Response(body=body, headers={"Content-Type": CONTENT_TYPE_LATEST})

    async def _health(self, _: web.Request) -> web.Response:
        """A vLLM that is loading for the first time is healthy."""
        if self.watch.failure:
            self._running()
        return web.Response(text="ok\n")

    async def _readiness(self, _: web.Request) -> web.Response:
        self._ready()
        return web.Response(text="ok\n")

    async def _state(self, _: web.Request) -> web.Response:
        return serving.json_response(self._running().state(time.monotonic()))

    async def _set_cost(self, request: web.Request) -> web.Response:
        try:
            prices = Prices.model_validate_json(await request.read())
        except ValueError:
            fields = ", ".join(CostModel.__struct_fields__)
            raise RequestError(f"the body must give seconds for: {fields}") from None
        self._running().pricing.measured = msgspec.convert(prices.model_dump(), CostModel)
        return await self._state(request)

    async def _events(self, request: web.Request) -> web.StreamResponse:
        self._running()
        assert self.watch.publisher
        return await send_events(request, self.watch.publisher.subscribe())


async def serve(
    target: Target,
    listener: socket.socket,
    token: str | None,
    drain_seconds: float,
    stop: asyncio.Event | None = None,
) -> None:
    """Returns after `stop`, by default SIGTERM, once open requests are done."""
    stop = stop or serving.stop_requested()
    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=_KEEPALIVE_SECONDS),
        timeout=aiohttp.ClientTimeout(),
        cookie_jar=aiohttp.DummyCookieJar(),
        skip_auto_headers=["Accept-Encoding"],
    ) as session:
        adapter = Adapter(target, session, token)

        async def drained() -> None:
            await stop.wait()
            await adapter.drain(drain_seconds)

        async with serving.serving(adapter.app(), listener, drain_seconds=0.5):
            await serving.first_of(adapter.watch.run(), drained())
