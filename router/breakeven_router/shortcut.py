"""Copies a stream's chunks from the engine's socket straight to the client's.

Nearly every read of a stream is one HTTP chunk with whole events in it, and is fit to send as it
is. Taking it through aiohttp's parser, a task and a writer would double the router's CPU.
"""

import asyncio
import time

import aiohttp
from aiohttp import web

from breakeven_core.protocol import RECEIPT_MARK


class Shortcut(asyncio.Protocol):
    """Stands in for aiohttp on the engine's socket, and steps aside at anything else."""

    def __init__(self, upstream: aiohttp.ClientResponse, request: web.Request) -> None:
        self.heard_at = 0.0
        self._upstream = upstream
        self._client = request.transport
        self._chunked = (
            upstream.headers.get("Transfer-Encoding") == "chunked"
            and request.version == aiohttp.HttpVersion11
            and upstream.url.scheme == "http"
        )

    async def read(self) -> bytes:
        """Like `readany`, less what went straight on. All earlier bytes must have been sent."""
        connection = self._upstream.connection
        if not (self._chunked and connection and connection.transport):
            return await self._upstream.content.readany()
        assert connection.protocol is not None
        self._engine, self._aiohttp = connection.transport, connection.protocol
        self._engine.set_protocol(self)
        try:
            return await self._upstream.content.readany()
        finally:
            if self._engine.get_protocol() is self:
                self._step_aside()

    def data_received(self, data: bytes) -> None:
        size, _, rest = data.partition(b"\r\n")
        client = self._client
        if (
            size == b"%x" % (len(rest) - 2)
            and rest.endswith(b"\n\n\r\n")
            and RECEIPT_MARK not in rest
            and client
            and not client.is_closing()
            and not client.get_write_buffer_size()  # the long way holds back for a slow client
        ):
            self.heard_at = time.monotonic()
            client.write(data)
        else:
            self._step_aside().data_received(data)

    def eof_received(self) -> bool | None:
        return self._step_aside().eof_received()

    def connection_lost(self, exc: Exception | None) -> None:
        self._step_aside().connection_lost(exc)

    def _step_aside(self) -> asyncio.Protocol:
        self._engine.set_protocol(self._aiohttp)
        return self._aiohttp
