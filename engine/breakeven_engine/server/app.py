"""The engine's routes and its life: bind, load, serve, drain."""

import asyncio
import contextlib
import logging
import socket
import time
from functools import partial

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler

from breakeven_core import protocol, serving
from breakeven_core.engine_side import send_events
from breakeven_core.errors import RequestError
from breakeven_core.hub import model_folder
from breakeven_core.prompts import Prompter
from breakeven_engine.messages import Flush, Launch, UseTokenizer
from breakeven_engine.server.completions import Completions
from breakeven_engine.server.metrics import Metrics
from breakeven_engine.server.options import model_defaults
from breakeven_engine.server.vocabulary import numeric_prompter
from breakeven_engine.server.worker_client import WorkerClient

log = logging.getLogger(__name__)

# After SIGTERM and the drain, pending writes to the disk and the shared store get this long.
_FLUSH_SECONDS = 15


class EngineServer:
    def __init__(self, worker: WorkerClient, names: list[str], token: str | None) -> None:
        self._worker, self._names, self._token = worker, names, token
        self._metrics = Metrics(worker)
        self._completions: Completions | None = None
        self._created = int(time.time())
        self._draining = False
        self._open_requests = 0

    def app(self) -> web.Application:
        app = web.Application(
            middlewares=[serving.openai_errors, self._guard],
            client_max_size=2 * serving.MAX_BODY_BYTES,  # room for a router's handoff
        )
        app.add_routes(
            [
                web.post("/v1/chat/completions", partial(self._complete, chat=True)),
                web.post("/v1/completions", partial(self._complete, chat=False)),
                web.get("/v1/models", self._models),
                web.get("/metrics", self._scrape),
                web.get("/healthz", self._health),
                web.get("/readyz", self._readiness),
                web.get("/health", self._readiness),  # what routers made for vLLM probe
                web.get(protocol.STATE_PATH, self._state),
                web.put(protocol.CACHING_PATH, self._switch),
                web.get(protocol.EVENTS_PATH, self._events),
            ]
        )
        return app

    async def load(self, launch: Launch) -> None:
        """The tokenizer loads while the worker loads the weights."""
        loading = asyncio.create_task(asyncio.to_thread(_read_model, launch))
        await asyncio.wait([loading])
        loading.exception()  # the worker's verdict on the model comes first
        await self._worker.loaded.wait()
        (prompter, defaults), vocab_size = loading.result(), self._worker.ready.vocab_size
        prompter = prompter or numeric_prompter(vocab_size)
        completions = Completions(self._worker, prompter, defaults, self._names, self._metrics)
        ends = sorted(completions.end_tokens)
        await self._worker.ask(UseTokenizer(prompter.tokenizer.to_str(), vocab_size, ends))
        self._completions = completions

    async def drain(self, seconds: float) -> None:
        self._draining = True
        deadline = time.monotonic() + seconds
        while self._open_requests and time.monotonic() < deadline:
            await asyncio.sleep(0.05)

    @web.middleware
    async def _guard(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        if request.path not in serving.OPEN_PATHS:
            if self._token and not serving.bears(request, self._token):
                raise RequestError(
                    "this engine needs its token", status=401, code="invalid_api_key"
                )
            self._require_loaded()
            self._worker.require_alive()
        return await handler(request)

    def _require_loaded(self) -> Completions:
        if not self._completions:
            raise RequestError("the model is still loading", status=503)
        return self._completions

    def _require_ready(self) -> Completions:
        if self._draining:
            raise RequestError("the engine is shutting down", status=503)
        return self._require_loaded()

    async def _complete(self, request: web.Request, *, chat: bool) -> web.StreamResponse:
        self._open_requests += 1
        try:
            return await self._require_ready().serve(request, chat=chat)
        finally:
            self._open_requests -= 1

    async def _models(self, _: web.Request) -> web.Response:
        return serving.models_response(self._names, self._created)

    async def _scrape(self, _: web.Request) -> web.Response:
        return serving.metrics_response(self._metrics.registry)

    async def _health(self, _: web.Request) -> web.Response:
        self._worker.require_alive()
        return web.Response(text="ok\n")

    async def _readiness(self, request: web.Request) -> web.Response:
        self._require_ready()
        return await self._health(request)

    async def _state(self, _: web.Request) -> web.Response:
        return serving.json_response(self._worker.state)

    async def _switch(self, request: web.Request) -> web.Response:
        try:
            switch = msgspec.json.decode(await request.read(), type=protocol.CachingSwitch)
        except (msgspec.DecodeError, RecursionError) as error:
            raise RequestError(f'the body must be like {{"enabled": true}}: {error}') from None
        return serving.json_response(await self._worker.set_caching(switch.enabled, switch.fill))

    async def _events(self, request: web.Request) -> web.StreamResponse:
        return await send_events(request, self._worker.subscribe())


def _read_model(launch: Launch) -> tuple[Prompter | None, dict[str, object]]:
    """Its tokenizer and its sampling defaults."""
    folder = model_folder(launch.model, launch.revision)
    optional = launch.engine_settings.load_format == "dummy"
    bare = optional and not (folder / "tokenizer.json").is_file()
    return None if bare else Prompter(folder), model_defaults(folder)


async def serve(
    launch: Launch,
    listener: socket.socket,
    names: list[str],
    token: str | None,
    drain_seconds: float,
) -> None:
    """Returns after SIGTERM, once open requests are done. Raises if the worker fails."""
    stop = serving.stop_requested()
    async with WorkerClient.start(launch) as worker:
        server = EngineServer(worker, names, token)

        async def load() -> None:
            await server.load(launch)
            layout = worker.state.layout
            log.info(
                "serving %s on %s port %d (%s; cache of %d tokens; context of %d)",
                *(names[0], *listener.getsockname()[:2], worker.state.device),
                *(layout.capacity_blocks * layout.block_size, worker.state.max_model_len),
            )
            await worker.beat()

        async def wait_and_drain() -> None:
            await stop.wait()
            await server.drain(drain_seconds)
            if worker.loaded.is_set():
                with contextlib.suppress(TimeoutError, RequestError):
                    await asyncio.wait_for(worker.ask(Flush()), _FLUSH_SECONDS)

        async with serving.serving(server.app(), listener, drain_seconds=0.5):
            try:
                await serving.first_of(worker.listen(), load(), wait_and_drain())
            finally:
                worker.end_subscriptions()
