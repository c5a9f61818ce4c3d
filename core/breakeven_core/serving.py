"""The HTTP conventions that routers and engines share: binding, errors, bodies and shutdown."""

import asyncio
import contextlib
import errno
import hmac
import ipaddress
import logging
import math
import resource
import signal
import socket
import time
from codecs import BOM_UTF8
from collections.abc import AsyncIterator, Awaitable, Iterable
from http import HTTPStatus
from typing import Any

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, generate_latest

from breakeven_core import bounded_json
from breakeven_core.errors import ConfigError, RequestError

log = logging.getLogger(__name__)

MAX_BODY_BYTES = 32 << 20
OPEN_PATHS = frozenset({"/health", "/healthz", "/readyz", "/metrics"})
_MOST_FIELDS = 256
_QUIET_SECONDS = 1.0


def listen(host: str, port: int) -> socket.socket:
    """Binds at once, so that a taken port is reported before any slow start-up."""
    # Each stream holds a socket or two, and the usual soft limit is only 1,024.
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server(
            (host, port), family=family, backlog=4096, dualstack_ipv6=host == "::"
        )
    except (OSError, OverflowError) as error:
        if isinstance(error, OSError) and error.errno == errno.EADDRINUSE:
            raise ConfigError(
                f"port {port} is already in use: choose another with --port"
            ) from None
        raise ConfigError(f"cannot listen on {host} port {port}: {error}") from None


def require_secret_beyond_loopback(host: str, has_secret: bool, variable: str) -> None:
    try:
        local = ipaddress.ip_address(host).is_loopback
    except ValueError:
        local = host == "localhost"
    if not local and not has_secret:
        raise ConfigError(f"--host {host} is open to other machines: set {variable} first")


def bearer_token(request: web.Request) -> bytes:
    scheme, _, token = request.headers.get("Authorization", "").partition(" ")
    return token.strip().encode(errors="surrogateescape") if scheme.lower() == "bearer" else b""


def bears(request: web.Request, secret: str) -> bool:
    """Whether the request's bearer token is `secret`, in constant time."""
    return hmac.compare_digest(bearer_token(request), secret.encode())


async def read_body(request: web.Request) -> bytes:
    """Refuses a body that declares itself too large without reading it."""
    if (request.content_length or 0) > request.client_max_size:
        raise web.HTTPRequestEntityTooLarge(request.client_max_size, request.content_length or 0)
    try:
        if request.content_length and "Content-Encoding" not in request.headers:
            return await request.content.read()  # its size is known, and this copies it only once
        return await request.read()
    except web.RequestPayloadError:
        raise RequestError("the body does not match its length or encoding headers") from None


def parse_body(data: bytes | memoryview) -> dict[str, Any]:
    """Editors and shells on Windows start a file with a byte-order mark, which is let through."""
    if len(data) > MAX_BODY_BYTES:
        raise web.HTTPRequestEntityTooLarge(MAX_BODY_BYTES, len(data))
    data = bytes(data).removeprefix(BOM_UTF8)
    bounded_json.require_few_values(data, "the body")
    try:
        body = msgspec.json.decode(data, type=dict[str, Any])
    except RecursionError:
        raise bounded_json.too_deep("the body") from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        cause = error.reason if isinstance(error, UnicodeDecodeError) else error
        raise RequestError(f"the body must be a JSON object in UTF-8: {cause}") from None
    if len(body) > _MOST_FIELDS:
        raise RequestError(f"the body is over the limit of {_MOST_FIELDS} fields")
    bounded_json.require_shallow(body, "the body")
    return body


def json_response(value: object, status: int = 200) -> web.Response:
    body = msgspec.json.encode(value)
    return web.Response(body=body, status=status, content_type="application/json")


def metrics_response(registry: CollectorRegistry) -> web.Response:
    headers = {"Content-Type": CONTENT_TYPE_LATEST}
    return web.Response(body=generate_latest(registry), headers=headers)


def models_response(names: Iterable[str], created: int) -> web.Response:
    listed = [
        {"id": name, "object": "model", "created": created, "owned_by": "breakeven"}
        for name in names
    ]
    return json_response({"object": "list", "data": listed})


def unknown_model(asked: object, names: Iterable[str]) -> RequestError:
    return RequestError(
        f"model {str(asked)[:200]!r} is not served here; choose from: {', '.join(names)}",
        status=404,
        param="model",
        code="model_not_found",
    )


def server_sent_event(value: object) -> bytes:
    return b"data: " + msgspec.json.encode(value) + b"\n\n"


@web.middleware
async def openai_errors(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except RequestError as error:
        refusal = error
    except web.HTTPRequestEntityTooLarge:
        refusal = RequestError(
            f"the body is over the limit of {MAX_BODY_BYTES >> 20} MiB", status=413
        )
    except web.HTTPError as error:
        refusal = RequestError(
            f"{request.method} {request.path}: {error.reason}", status=error.status
        )
    except ConnectionError:
        refusal = RequestError("the client closed the connection", status=499)
    except Exception:
        log.exception("%s %s failed", request.method, request.path)
        refusal = RequestError("internal error; the server's log has the cause", status=500)
    response = json_response(refusal.as_openai(), refusal.status)
    response.headers.update(refusal.headers)
    return response


class _Drain:
    """Closing a kept-alive connection would fail the request that its client is just sending.

    So open connections are served on, and each reply tells its client to go elsewhere next.
    """

    def __init__(self, app: web.Application) -> None:
        self._started = False
        self._open_requests = 0
        self._last_ended = -math.inf
        app.middlewares.insert(0, self._count)
        app.on_response_prepare.append(self._say_goodbye)

    async def run(self, server: web.Server, seconds: float) -> None:
        self._started = True
        deadline = time.monotonic() + seconds
        while server.connections and (now := time.monotonic()) < deadline:
            if not self._open_requests and now > self._last_ended + _QUIET_SECONDS:
                return
            await asyncio.sleep(0.02)

    @web.middleware
    async def _count(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        self._open_requests += 1
        try:
            return await handler(request)
        finally:
            self._open_requests -= 1
            self._last_ended = time.monotonic()

    async def _say_goodbye(self, _: web.Request, response: web.StreamResponse) -> None:
        if self._started and response.status != HTTPStatus.SWITCHING_PROTOCOLS:
            response.force_close()
            response.headers["Connection"] = "close"


@contextlib.asynccontextmanager
async def serving(
    app: web.Application, listener: socket.socket, *, drain_seconds: float
) -> AsyncIterator[None]:
    """Serves while the block runs. If it ends normally, open requests get `drain_seconds`."""
    drain = _Drain(app)
    # To aiohttp, a timeout of zero means for ever.
    runner = web.AppRunner(app, handler_cancellation=True, access_log=None, shutdown_timeout=0.05)
    await runner.setup()
    try:
        site = web.SockSite(runner, listener, backlog=4096)
        await site.start()
        yield
        await site.stop()
        assert runner.server
        await drain.run(runner.server, drain_seconds)
    finally:
        await runner.cleanup()


def stop_requested() -> asyncio.Event:
    """An event that SIGTERM sets. Ctrl-C cancels the main task instead, and does not drain."""
    event = asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, event.set)
    return event


async def first_of(*work: Awaitable[object]) -> None:
    """Runs until one part ends, and raises if that one failed."""
    tasks = [asyncio.ensure_future(part) for part in work]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
    done.pop().result()
