"""One request on its way through the adapter, from its handoff to its receipt."""

import time

import aiohttp
import msgspec
from aiohttp import web

from breakeven_core import serving
from breakeven_core.engine_side import split_handoff
from breakeven_core.errors import RequestError
from breakeven_core.hashing import as_tokens, root_digest
from breakeven_core.prompts import Prompt
from breakeven_core.protocol import RECEIPT_MARK
from breakeven_router.adapter.bodies import COMPLETION_PATHS, Additions, prepare
from breakeven_router.adapter.boot import Boot
from breakeven_router.adapter.metrics import Metrics
from breakeven_router.adapter.replies import ReplyReader
from breakeven_router.keys import Tenant
from breakeven_router.tokenizing import HashedPrompt

_RANK_HEADER = "X-data-parallel-rank"
_STREAM = "text/event-stream"


class Passage:
    def __init__(self, request: web.Request, boot: Boot, metrics: Metrics) -> None:
        self._request, self._boot, self._metrics = request, boot, metrics
        self._arrived = time.monotonic()
        self._first_token_seconds: float | None = None
        self._tokens = as_tokens()
        self._wants_receipt = False
        self._reader = ReplyReader(Additions(), has_ids=False)

    async def serve(self, session: aiohttp.ClientSession, url: str) -> web.StreamResponse:
        prompt, data = await self._read()
        rank, booking = self._boot.book(prompt.job(), time.monotonic())
        headers = {"Content-Type": "application/json", _RANK_HEADER: str(rank)}
        try:
            async with session.post(
                url + self._request.path, data=data, headers=headers, allow_redirects=False
            ) as upstream:
                if upstream.status == 200 and upstream.content_type == _STREAM:
                    return await self._pass_stream(upstream)
                return self._answer(upstream, await upstream.read())
        except aiohttp.ClientConnectorError:
            raise RequestError("vLLM cannot be reached", status=503) from None
        except aiohttp.ClientError:
            raise RequestError("vLLM broke off its reply", status=502) from None
        finally:
            self._boot.release(booking, time.monotonic())

    async def _read(self) -> tuple[HashedPrompt, bytes]:
        path, boot = self._request.path, self._boot
        body, handoff = split_handoff(self._request, await serving.read_body(self._request))
        if handoff:
            self._tokens, salt, self._wants_receipt = as_tokens(handoff.tokens), handoff.salt, True
            if body.get("model") not in boot.description.lora_names:
                body["model"] = boot.description.name  # only routers know `servedNames`
        else:
            salt = Tenant().salt(body.get("cache_salt"))
        # The ids of several choices come mixed, and a cache holds each reply apart.
        one_reply = path in COMPLETION_PATHS and body.get("n") in (None, 1)
        want_ids = bool(self._tokens) and one_reply
        root = root_digest(boot.description.layout.seed, salt)
        relearning = boot.relearning(self._arrived)
        additions = prepare(path, body, root, want_ids=want_ids, report_hits=relearning)
        self._reader = ReplyReader(additions, has_ids=want_ids)
        sizes = {name: value for name, value in body.items() if isinstance(value, int)}
        return HashedPrompt(sizes, Prompt(self._tokens), salt), msgspec.json.encode(body)

    def _answer(self, upstream: aiohttp.ClientResponse, body: bytes) -> web.Response:
        if upstream.status == 501 or (upstream.status == 404 and b'"error"' not in body):
            raise RequestError(
                f"vLLM does not serve {self._request.path} for this kind of model", status=404
            )
        if upstream.status == 200:
            if upstream.content_type != "application/json":
                raise RequestError(
                    "only JSON replies are passed on: use encoding_format float or base64",
                    param="encoding_format",
                )
            body = self._reader.whole(body) + self._receipt()
        names = ("Content-Type", "Retry-After")
        headers = {name: upstream.headers[name] for name in names if name in upstream.headers}
        return web.Response(body=body, status=upstream.status, headers=headers)

    async def _pass_stream(self, upstream: aiohttp.ClientResponse) -> web.StreamResponse:
        stream = web.StreamResponse(headers={"Content-Type": _STREAM})
        await stream.prepare(self._request)
        try:
            while chunk := await upstream.content.readany():
                if events := self._reader.feed(chunk):
                    if self._first_token_seconds is None:
                        self._first_token_seconds = time.monotonic() - self._arrived
                    await stream.write(events)
        except aiohttp.ClientError:  # a stream that ended cleanly would look whole
            if transport := self._request.transport:
                transport.abort()
            raise ConnectionResetError from None
        await stream.write_eof(self._reader.end() + self._receipt())
        return stream

    def _receipt(self) -> bytes:
        receipt = self._reader.receipt(self._tokens, self._first_token_seconds)
        self._boot.pricing.count(receipt)
        if receipt.prompt:
            self._metrics.retokenized.inc()
        return RECEIPT_MARK + msgspec.msgpack.encode(receipt) if self._wants_receipt else b""
