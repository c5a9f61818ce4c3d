"""All of a file's models on this machine: one router, their engines and their control loops."""

import asyncio
import contextlib
import ipaddress
import logging
import secrets
import socket
from collections.abc import Awaitable, Callable, Iterator, Sequence
from pathlib import Path
from typing import TypeVar

import uvloop
from aiohttp import web

from breakeven_cli.local.backend import LocalBackend
from breakeven_cli.local.shares import share_machine
from breakeven_core import serving
from breakeven_core.control import ControlLoop, control_client
from breakeven_core.errors import ModelError
from breakeven_core.hub import model_folder
from breakeven_core.prompts import Prompter
from breakeven_core.resources import ServedModel
from breakeven_router.app import create_app
from breakeven_router.keys import ApiKeys
from breakeven_router.route import Route

log = logging.getLogger(__name__)

Result = TypeVar("Result")

STATUS_PATH = "/status"
_DRAIN_SECONDS = 60
_POLL_SECONDS = 0.1
_REFRESH_SECONDS = 3


class Host:
    def __init__(self, models: Sequence[ServedModel], listener: socket.socket, keys: ApiKeys):
        self.url = _own_url(listener)
        self._listener, self._keys = listener, keys
        self._token = secrets.token_urlsafe(32)
        self._folders = [_folder_of(model) for model in models]
        shares = share_machine([model.spec for model in models])
        self.backends = [
            LocalBackend(model, own, self.url, self._token)
            for model, own in zip(models, shares, strict=True)
        ]
        self._loops: list[ControlLoop] = []

    def serve(self, work: Callable[[], Awaitable[Result]]) -> Result | None:
        """Starts `work` once everything is ready, and serves until it ends or SIGTERM comes."""
        try:
            return uvloop.run(self._until_stopped(work))
        except ExceptionGroup as failures:
            # Every replica of a bad model fails alike.
            first: Exception = failures
            while isinstance(first, ExceptionGroup):
                first = first.exceptions[0]
            raise first from first.__cause__

    async def _until_stopped(self, work: Callable[[], Awaitable[Result]]) -> Result | None:
        stop = serving.stop_requested()
        async with control_client() as client, asyncio.TaskGroup() as tasks:
            # The engines outlast the router's drain. An error or Ctrl-C ends them at once.
            background = [tasks.create_task(backend.run(client)) for backend in self.backends]
            app = self._create_app(await asyncio.to_thread(self._routes))
            async with serving.serving(app, self._listener, drain_seconds=_DRAIN_SECONDS):
                self._loops = [ControlLoop(backend, client) for backend in self.backends]
                working = tasks.create_task(self._when_ready(work))
                foreground = [working, tasks.create_task(stop.wait())]
                foreground += [tasks.create_task(loop.run()) for loop in self._loops]
                foreground.append(tasks.create_task(self._hurry_while_starting()))
                try:
                    await asyncio.wait(foreground, return_when=asyncio.FIRST_COMPLETED)
                except asyncio.CancelledError:
                    self._kill(background)
                    raise
                finally:
                    for task in foreground:
                        task.cancel()
            for task in background:
                task.cancel()
        return None if working.cancelled() else working.result()

    def _kill(self, keepers: Sequence[asyncio.Task[None]]) -> None:
        for keeper in keepers:
            keeper.cancel()
        for backend in self.backends:
            backend.kill()

    def _routes(self) -> list[Route]:
        routes = []
        for backend, folder in zip(self.backends, self._folders, strict=True):
            with _naming(backend.model):
                routes.append(Route(backend.model.names, Prompter(folder)))
        return routes

    def _create_app(self, routes: Sequence[Route]) -> web.Application:
        for backend, route in zip(self.backends, routes, strict=True):
            backend.connect(route)
        app = create_app(routes, self._keys, self._token, ready=self._ready)
        app.router.add_get(STATUS_PATH, self._status)
        return app

    def _ready(self) -> bool:
        return all(backend.ready for backend in self.backends)

    async def _when_ready(self, work: Callable[[], Awaitable[Result]]) -> Result:
        while not self._ready():
            await asyncio.sleep(_POLL_SECONDS)
        return await work()

    async def _hurry_while_starting(self) -> None:
        """The router sees a new engine first. The loop need not wait for its next step."""
        while True:
            for backend, loop in zip(self.backends, self._loops, strict=True):
                routed = len(backend.route.ready_engines) if backend.route else 0
                if not backend.ready and routed > backend.ready_replicas:
                    loop.wake()
            await asyncio.sleep(_POLL_SECONDS)

    async def _status(self, request: web.Request) -> web.Response:
        self._keys.tenant(request)
        with contextlib.suppress(TimeoutError):  # the loops have stopped if it is draining
            async with asyncio.timeout(_REFRESH_SECONDS):
                await asyncio.gather(*(loop.refresh() for loop in self._loops))
        statuses = {
            backend.model.metadata.name: backend.status().model_dump(mode="json", exclude_none=True)
            for backend in self.backends
        }
        return serving.json_response(statuses)


@contextlib.contextmanager
def _naming(model: ServedModel) -> Iterator[None]:
    try:
        yield
    except ModelError as error:
        raise ModelError(f"{model.metadata.name}: {error}") from None


def _folder_of(model: ServedModel) -> Path:
    with _naming(model):
        return model_folder(model.spec.model, model.spec.revision)


def _own_url(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    address = ipaddress.ip_address(host)
    if address.is_unspecified:
        return f"http://127.0.0.1:{port}"
    return f"http://[{host}]:{port}" if address.version == 6 else f"http://{host}:{port}"
