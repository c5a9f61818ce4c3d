"""Where a model's engines are: at fixed URLs, and at whatever addresses a DNS name has now."""

import asyncio
import logging
import socket
from collections.abc import Callable, Sequence

from yarl import URL

from breakeven_core.errors import ConfigError

log = logging.getLogger(__name__)

_RESOLVE_SECONDS = 1


def engine_url(given: str) -> str:
    """`host:port`, `http://host:port/` and `http://host:port/v1` all name the same engine."""
    try:
        url = URL(given if "://" in given else f"http://{given}")
    except ValueError:
        url = URL()
    if url.scheme not in ("http", "https") or not url.host:
        raise ConfigError(f"--engine {given!r} is not a URL such as http://127.0.0.1:8001")
    if url.user or url.password or url.query_string:
        raise ConfigError(f"the --engine URL for {url.host} may hold no password and no query")
    return str(url.with_fragment(None)).rstrip("/").removesuffix("/v1")


def host_and_port(given: str) -> tuple[str, int]:
    host, _, port = given.rpartition(":")
    if not host or "/" in host or not port.isdecimal() or not 0 < int(port) < 1 << 16:
        raise ConfigError(f"--engine-dns {given!r} must be HOST:PORT, such as my-engines:8000")
    return host, int(port)


async def follow_dns(
    host: str, port: int, fixed: Sequence[str], set_engines: Callable[[list[str]], None]
) -> None:
    """A failed lookup changes nothing: engines that still answer keep serving through it."""
    failing = False
    while True:
        try:
            found = await asyncio.to_thread(socket.getaddrinfo, host, port, type=socket.SOCK_STREAM)
        except (OSError, UnicodeError) as error:
            if not failing:
                log.warning("%s has no address now: %s", host, error)
            failing = True
        else:
            failing = False
            # A dual-stack pod has an address in each family, and must count as one engine.
            hosts = {str(address[0]) for family, *_, address in found if family == found[0][0]}
            urls = [str(URL.build(scheme="http", host=each, port=port)) for each in sorted(hosts)]
            set_engines([*fixed, *urls])
        await asyncio.sleep(_RESOLVE_SECONDS)
