"""Stands between an operator and the API server, to delay or refuse what passes."""

import asyncio
import contextlib
import ssl

import aiohttp
from aiohttp import web

from breakeven_core import serving


class FaultyProxy(contextlib.AsyncExitStack):
    def __init__(self, cluster):
        super().__init__()
        self._cluster = cluster
        self.watch_lag = 0
        self.write_delay = 0
        self.refuse_with = None
        """Answers every request with this status, and ends open watches."""
        self.refused = 0
        self.loses_events = False

    async def __aenter__(self):
        tls = ssl.create_default_context(cafile=self._cluster.authority)
        session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(ssl=tls, limit=0), timeout=aiohttp.ClientTimeout()
        )
        self._session = await self.enter_async_context(session)
        app = web.Application()
        app.router.add_route("*", "/{path:.*}", self._pass_on)
        listener = serving.listen("127.0.0.1", 0)
        self.url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        await self.enter_async_context(serving.serving(app, listener, drain_seconds=0.01))
        return self

    async def _pass_on(self, request):
        if self.refuse_with:
            self.refused += 1
            status = {"kind": "Status", "message": "refused", "code": self.refuse_with}
            return web.json_response(status, status=self.refuse_with)
        if request.method != "GET" and "/leases" not in request.path:
            await asyncio.sleep(self.write_delay)
        kept = ("Authorization", "Content-Type", "User-Agent")
        async with self._session.request(
            request.method,
            self._cluster.server + request.path_qs,
            headers={name: request.headers[name] for name in kept if name in request.headers},
            data=await request.read() or None,
        ) as upstream:
            kind = {"Content-Type": upstream.content_type}
            if "watch" not in request.query:
                return web.Response(
                    body=await upstream.read(), status=upstream.status, headers=kind
                )
            stream = web.StreamResponse(status=upstream.status, headers=kind)
            await stream.prepare(request)
            while not self.refuse_with and not upstream.content.at_eof():
                events = upstream.content.read_nowait()
                await asyncio.sleep(self.watch_lag if events else 0.05)
                if events and not self.loses_events:
                    await stream.write(events)
            return stream
