"""A Valkey or Redis server, with one string for each entry. The server does the evicting."""

import contextlib
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

import numpy as np
import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from breakeven_core.errors import ConfigError
from breakeven_engine.tiers.store import (
    CHECKSUM_BYTES,
    FORMAT_VERSION,
    Entry,
    Room,
    StoreError,
    checksum,
)

_PREFIX = f"breakeven:v{FORMAT_VERSION}:"
# Entries expire, so that the `volatile-lru` policy of managed servers can evict them too.
_LIFE_SECONDS = 7 * 24 * 3600
_TIMEOUT_SECONDS = 5


@contextlib.contextmanager
def _store_errors() -> Iterator[None]:
    try:
        yield
    except (redis.RedisError, OSError) as error:
        # A pipeline's error quotes its command, and with it the cached bytes.
        raise StoreError(str(error).rpartition("caused error: ")[2][:200]) from error


class SharedStore:
    def __init__(self, url: str, password: str | None) -> None:
        try:
            self._server: Any = redis.Redis.from_url(
                url,
                password=password,
                protocol=2,
                socket_timeout=_TIMEOUT_SECONDS,
                socket_connect_timeout=_TIMEOUT_SECONDS,
                socket_read_size=1 << 20,
                # Once more, for a pooled connection to a server that has restarted.
                retry=Retry(NoBackoff(), 1, (redis.ConnectionError,)),
            )
        except ValueError as error:
            raise ConfigError(f"--shared-cache-url {url}: {error}") from None

    def count(self, addresses: Iterator[str]) -> int:
        present = self._present(islice(addresses, 1))  # most prompts end here
        if present == [True]:
            present += self._present(addresses)
        return [*present, False].index(False)

    def first(self, addresses: Iterator[str]) -> int | None:
        present = self._present(addresses)
        return present.index(True) if any(present) else None

    @_store_errors()
    def read(self, entries: Sequence[Entry]) -> int:
        values = self._server.mget([_PREFIX + entry.address for entry in entries])
        for number, (entry, value) in enumerate(zip(entries, values, strict=True)):
            if value is None:
                return number
            if whole := len(value) == entry.pages.nbytes + CHECKSUM_BYTES:
                entry.pages[:] = np.frombuffer(value, np.uint8, entry.pages.nbytes)
            if not whole or value[-CHECKSUM_BYTES:] != checksum(entry):
                self._server.unlink(_PREFIX + entry.address)
                return number
        return len(entries)

    @_store_errors()
    def refresh(self, stamps: dict[str, int]) -> set[str]:
        commands = self._server.pipeline(transaction=False)
        for address in stamps:
            commands.expire(_PREFIX + address, _LIFE_SECONDS)
        return {each for each, kept in zip(stamps, commands.execute(), strict=True) if not kept}

    @_store_errors()
    def write(self, entries: Sequence[Entry]) -> Room:
        room, evicts = self._room()
        if not evicts and room.used_bytes >= room.total_bytes:
            raise StoreError("it has no maxmemory and takes half of its machine's memory: set one")
        commands = self._server.pipeline(transaction=False)
        for entry in entries:
            value = b"".join((entry.pages.data, checksum(entry)))
            commands.set(_PREFIX + entry.address, memoryview(value), ex=_LIFE_SECONDS)
        commands.execute()
        return room._replace(used_bytes=room.used_bytes + sum(e.pages.nbytes for e in entries))

    @_store_errors()
    def survey(self) -> tuple[Room, list[str]]:
        return self._room()[0], []

    @_store_errors()
    def _present(self, addresses: Iterator[str]) -> list[bool]:
        commands = self._server.pipeline(transaction=False)
        for address in addresses:
            commands.exists(_PREFIX + address)
        return list(map(bool, commands.execute()))

    def _room(self) -> tuple[Room, bool]:
        """Also whether the server limits its own memory."""
        memory = self._server.info("memory")
        limit = memory.get("maxmemory", 0)
        total = limit or memory.get("total_system_memory", 1 << 41) // 2
        return Room(memory["used_memory"], total), bool(limit)
