"""The work of `breakeven router`: it serves until it is told to stop, and then drains."""

import asyncio
import logging
import socket

from aiohttp import web

from breakeven_core import serving
from breakeven_router import discovery
from breakeven_router.route import Route

log = logging.getLogger(__name__)


async def serve(
    app: web.Application,
    listener: socket.socket,
    route: Route,
    dns: tuple[str, int] | None,
    drain_seconds: float,
) -> None:
    stop = serving.stop_requested()
    # Discovery outlasts the drain, in which open requests may still need another engine.
    follower = dns and asyncio.create_task(
        discovery.follow_dns(*dns, list(route.links), route.set_engines)
    )
    async with serving.serving(app, listener, drain_seconds=drain_seconds):
        log.info("routing %s on %s port %d", route.names[0], *listener.getsockname()[:2])
        await stop.wait()
        log.info("draining %d open requests", route.metrics.open_requests)
    if follower:
        follower.cancel()
