"""One attempt at a request on one engine. The reply passes through unparsed."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Callable, Iterator, Mapping

import aiohttp
import msgspec
from aiohttp import web

from breakeven_core.errors import RequestError
from breakeven_core.protocol import RECEIPT_MARK, Receipt
from breakeven_core.serving import server_sent_event
from breakeven_router.link import EngineLink
from breakeven_router.shortcut import Shortcut

_EVENT_END = b"\n\n"
_STREAM_HEADERS = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
_decode_receipt = msgspec.msgpack.Decoder(Receipt).decode


class EngineFailure(Exception):
    """The engine gave no usable answer. The message completes "engine URL ..."."""

    def __init__(self, reason: str, message: str) -> None:
        super().__init__(message)
        self.reason = reason
        """`refused` if the request never ran there; else `error`, `broken` or `stalled`."""

    def for_client(self) -> RequestError:
        status = 504 if self.reason == "stalled" else 502
        return RequestError(f"the engine {self}", status=status, code=f"engine_{self.reason}")


async def _sending(parts: list[bytes]) -> AsyncIterator[bytes]:
    """Joining them would copy a large body, and keep the copy for as long as the reply takes."""
    while parts:
        yield parts.pop(0)


class Relay:
    """It must be in no reference cycle: that would keep each prompt until a full collection."""

    def __init__(
        self,
        request: web.Request,
        link: EngineLink,
        reply_headers: Mapping[str, str],
        stall_seconds: float,
        on_receipt: Callable[[Receipt, float | None], None],
    ) -> None:
        self.stream: web.StreamResponse | None = None
        """Set once the client has been sent a byte, after which there can be no retry."""
        self._first_byte_at: float | None = None
        self._request = request
        self._link = link
        self._reply_headers = reply_headers
        self._stall_seconds = stall_seconds
        self._on_receipt = on_receipt
        self._heard_at = time.monotonic()
        self._writing = False
        self._shortcut: Shortcut | None = None
        self._timer: asyncio.TimerHandle | None = None

    async def run(
        self, session: aiohttp.ClientSession, parts: list[bytes], headers: Mapping[str, str]
    ) -> web.StreamResponse:
        """The body is given in `parts`, which are taken out of the list as they are sent."""
        url = self._link.url + self._request.path
        headers = {**headers, "Content-Length": str(sum(map(len, parts)))}
        try:
            async with asyncio.timeout(None) as timeout:
                with self._watching(timeout):
                    async with session.post(
                        url, data=_sending(parts), headers=headers, allow_redirects=False
                    ) as upstream:
                        return await self._answer(upstream)
        except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError):
            raise EngineFailure("refused", "cannot be reached") from None
        except (aiohttp.ClientError, OSError, msgspec.DecodeError) as error:
            if self._writing:  # the client has gone, or has stopped reading
                if transport := self._request.transport:
                    transport.abort()
                raise ConnectionResetError from None
            if isinstance(error, TimeoutError):
                message = f"made no progress for {self._stall_seconds:g} s"
                raise EngineFailure("stalled", message) from None
            raise EngineFailure("broken", "broke off its reply") from None

    async def end_with(self, error: RequestError) -> web.StreamResponse:
        """OpenAI clients raise on an `error` event. A stream that just stopped would look whole."""
        assert self.stream
        name = b"event: error\n" if self._request.path == "/v1/messages" else b""  # Anthropic's
        await self.stream.write(name + server_sent_event(error.as_openai()))
        return self.stream

    async def _answer(self, upstream: aiohttp.ClientResponse) -> web.StreamResponse:
        if upstream.status in (401, 503):
            raise EngineFailure("refused", f"refuses requests with status {upstream.status}")
        if upstream.status >= 500:
            raise EngineFailure("error", f"failed with status {upstream.status}")
        if upstream.status == 200 and upstream.content_type == "text/event-stream":
            return await self._pass_stream(upstream)
        body, _, receipt = (await upstream.read()).partition(RECEIPT_MARK)
        if upstream.status == 200:
            self._on_receipt(_decode_receipt(receipt), None)
        headers = {
            name: upstream.headers[name]
            for name in ("Content-Type", "Retry-After")
            if name in upstream.headers
        }
        return web.Response(
            body=body, status=upstream.status, headers={**headers, **self._reply_headers}
        )

    async def _pass_stream(self, upstream: aiohttp.ClientResponse) -> web.StreamResponse:
        """Only whole events go out, so that an error can follow wherever the stream breaks."""
        held, content = b"", upstream.content
        self._shortcut = shortcut = Shortcut(upstream, self._request)
        while chunk := await (shortcut.read() if self.stream and not held else content.readany()):
            self._heard_at = time.monotonic()
            chunk = held + chunk
            if RECEIPT_MARK in chunk:
                events, _, receipt = chunk.partition(RECEIPT_MARK)
                # The books close first: a client may send its next turn on the last byte.
                receipt += await content.read()
                self._on_receipt(_decode_receipt(receipt), self._first_byte_at)
                return await self._send(events, last=True)
            before, end, held = chunk.rpartition(_EVENT_END)
            if end:
                await self._send(before + end)
        raise EngineFailure("broken", "broke off its reply")

    async def _send(self, events: bytes, *, last: bool = False) -> web.StreamResponse:
        self._writing = True
        if self.stream is None:
            self._first_byte_at = self._heard_at
            self.stream = web.StreamResponse(headers={**_STREAM_HEADERS, **self._reply_headers})
            self.stream.content_type = "text/event-stream"
            if self._request.version < aiohttp.HttpVersion11:
                self.stream.force_close()  # with no chunks, nothing else marks the end
            await self.stream.prepare(self._request)
        await (self.stream.write_eof(events) if last else self.stream.write(events))
        self._writing = False
        return self.stream

    @contextlib.contextmanager
    def _watching(self, timeout: asyncio.Timeout) -> Iterator[None]:
        """Fires `timeout` on a stall. One timer per period costs far less than one per chunk."""
        self._check(timeout)
        try:
            yield
        finally:
            if self._timer:
                self._timer.cancel()
                self._timer = None

    def _check(self, timeout: asyncio.Timeout) -> None:
        loop = asyncio.get_running_loop()
        if (left := self._progressed_at() + self._stall_seconds - time.monotonic()) > 0:
            self._timer = loop.call_later(left, self._check, timeout)
        else:
            timeout.reschedule(loop.time())

    def _progressed_at(self) -> float:
        """A queued, preempted or unstreamed request is silent while its engine works on."""
        queued = self._link.replica.state.load.waiting and not self._writing
        heard_at = max(self._heard_at, self._shortcut.heard_at if self._shortcut else 0)
        if self.stream is None or queued:
            return max(heard_at, self._link.progressed_at)
        return heard_at
