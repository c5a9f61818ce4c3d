"""What is benchmarked: an engine that toggles live, one that restarts, or a pair of servers."""

from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, AsyncExitStack
from typing import Protocol

import httpx
import msgspec

from breakeven_bench.client import Client
from breakeven_bench.load import LoadError
from breakeven_core.protocol import CACHING_PATH, CachingSwitch, EngineState


class Subject(Protocol):
    restarts: bool
    """Whether a change of mode starts a new process, which is slow and leaves it cold."""

    async def client(self, *, caching: bool) -> Client:
        """A server in that mode. If it caches, its cache is full."""

    async def state(self) -> EngineState | None:
        """Up to date with the last reply, where the server has one to give."""


class LiveEngine:
    """Every arm runs in the same process, so no difference between processes passes for a tax."""

    restarts = False

    def __init__(self, url: str, client: Client, admin: httpx.AsyncClient) -> None:
        self._url, self._client, self._admin = url, client, admin
        self._caching = False

    async def client(self, *, caching: bool) -> Client:
        await self._switch(CachingSwitch(caching, fill=caching))
        self._caching = caching
        return self._client

    async def state(self) -> EngineState:
        # A plain read may be a step behind. A switch is answered by the model's own process.
        return await self._switch(CachingSwitch(self._caching))

    async def _switch(self, switch: CachingSwitch) -> EngineState:
        try:
            reply = await self._admin.put(
                self._url + CACHING_PATH, json=msgspec.to_builtins(switch)
            )
            return msgspec.json.decode(reply.raise_for_status().content, type=EngineState)
        except httpx.HTTPError as error:
            raise LoadError(f"the engine did not switch its caching: {error!r}") from None


class RestartedEngine:
    """One process at a time, so it needs only one replica's GPUs.

    Each round has new processes, so what differs between them is noise and not a tax.
    """

    restarts = True

    def __init__(
        self, start: Callable[[bool], AbstractAsyncContextManager[tuple[Client, EngineState]]]
    ) -> None:
        self._start, self._stack = start, AsyncExitStack()
        self._running: tuple[Client, EngineState] | None = None
        self._described: EngineState | None = None

    async def client(self, *, caching: bool) -> Client:
        if not self._running or self._running[1].caching != caching:
            await self.aclose()
            self._running = await self._stack.enter_async_context(self._start(caching))
            if caching or not self._described:
                self._described = self._running[1]
        return self._running[0]

    async def state(self) -> EngineState | None:
        """As it started, with caching on if it has run so. Its counters are of no use."""
        return self._described

    async def aclose(self) -> None:
        self._running = None
        await self._stack.aclose()


class ServerPair:
    """Two servers that differ only in caching. The caller fills the cache."""

    restarts = False

    def __init__(self, off: Client, on: Client) -> None:
        self._off, self._on = off, on

    async def client(self, *, caching: bool) -> Client:
        return self._on if caching else self._off

    async def state(self) -> None:
        return None
