"""The engine's side of the protocol, which ours and the vLLM adapter share."""

import asyncio
from contextlib import AbstractContextManager
from typing import Any

import msgspec
from aiohttp import web

from breakeven_core.errors import RequestError
from breakeven_core.protocol import HANDOFF_HEADER, Handoff
from breakeven_core.serving import parse_body


def split_handoff(request: web.Request, data: bytes) -> tuple[dict[str, Any], Handoff | None]:
    if HANDOFF_HEADER not in request.headers:
        return parse_body(data), None
    try:
        length = int(request.headers[HANDOFF_HEADER])
        handoff = msgspec.msgpack.decode(memoryview(data)[length:], type=Handoff)
        memoryview(handoff.tokens or bytes(4)).cast("I")
    except (ValueError, TypeError, RecursionError, msgspec.DecodeError):
        raise RequestError(f"the body does not match its {HANDOFF_HEADER} header") from None
    return parse_body(memoryview(data)[:length]), handoff


async def send_events(
    request: web.Request, subscription: "AbstractContextManager[asyncio.Queue[bytes | None]]"
) -> web.WebSocketResponse:
    """Until the router goes, or the queue gives an empty item."""
    socket = web.WebSocketResponse(compress=False, timeout=1)
    await socket.prepare(request)
    with subscription as events:
        reader = asyncio.create_task(socket.receive())  # answers pings, and notices a close
        try:
            while not reader.done() and (event := await events.get()):
                await socket.send_bytes(event)
        except ConnectionError:
            pass
        finally:
            reader.cancel()
    return socket
