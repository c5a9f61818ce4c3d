"""What is benchmarked: one engine that toggles live, or a pair of any OpenAI-compatible servers."""

from typing import Protocol

import httpx
import msgspec

from breakeven_bench.client import Client
from breakeven_bench.load import LoadError
from breakeven_core.protocol import CACHING_PATH, CachingSwitch, EngineState


class Subject(Protocol):
    async def client(self, *, caching: bool) -> Client:
        """A server in that mode. If it caches, its cache is full."""

    async def state(self) -> EngineState | None:
        """Up to date with the last reply, where the server has one to give."""


class LiveEngine:
    """Every arm runs in the same process, so no difference between processes passes for a tax."""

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


class ServerPair:
    """Two servers that differ only in caching. The caller fills the cache."""

    def __init__(self, off: Client, on: Client) -> None:
        self._off, self._on = off, on

    async def client(self, *, caching: bool) -> Client:
        return self._on if caching else self._off

    async def state(self) -> None:
        return None
