"""Bytes outside the engine's process, and their format. Users keep these across releases.

An entry's address is the SHA-256 of the format's version, the model's identity and its name. It
holds its pages as they lie in the pool, then an XXH3-128 of its address and those pages. A change
to any of that, the layout of a page included, needs a new version and a migration.
"""

from collections.abc import Iterable, Iterator, Sequence
from hashlib import sha256
from pathlib import Path
from typing import NamedTuple, Protocol

from xxhash import xxh3_128

from breakeven_engine.tiers.tier import Buffer, Name, key_of

FORMAT_VERSION = 1
CHECKSUM_BYTES = 16


class StoreError(Exception):
    """The store failed. Its text may be logged."""


class Entry(NamedTuple):
    address: str
    pages: Buffer
    stamp: int = 0
    """When it was last used, in nanoseconds since the epoch."""


class Room(NamedTuple):
    used_bytes: int
    total_bytes: int


class Store(Protocol):
    """Called from threads, and may block or raise `StoreError`."""

    def count(self, addresses: Iterator[str]) -> int:
        """How many leading ones it has."""

    def first(self, addresses: Iterator[str]) -> int | None:
        """The index of the first that it has."""

    def read(self, entries: Sequence[Entry]) -> int:
        """Fills the leading entries that are whole, and counts them. It drops a damaged one."""

    def refresh(self, stamps: dict[str, int]) -> set[str]:
        """Marks entries as used. Returns those that it lacks."""

    def write(self, entries: Sequence[Entry]) -> Room: ...

    def survey(self) -> tuple[Room, list[str]]:
        """With the addresses that it can list, oldest first."""


def checksum(entry: Entry) -> bytes:
    state = xxh3_128(entry.address.encode())
    state.update(entry.pages.data)
    return state.digest()


class Addresses:
    """An address ends in its entry's key and a mark of the model, so a listing can be announced."""

    def __init__(self, identity: str) -> None:
        self._prefix = sha256(f"{FORMAT_VERSION} {identity}".encode()).digest()
        self._mark = self._prefix[:4].hex()

    def of(self, name: Name) -> str:
        return f"{sha256(self._prefix + name).hexdigest()}-{key_of(name):016x}-{self._mark}"

    def keys_among(self, addresses: Iterable[str]) -> list[int]:
        return [int(address[65:81], 16) for address in addresses if address[82:] == self._mark]


def fingerprint(files: Iterable[Path]) -> str:
    """Of the files' bytes: a folder's name says nothing of the weights that are in it today."""
    state = xxh3_128()
    for file in files:
        with file.open("rb", buffering=0) as source:
            while part := source.read(1 << 20):
                state.update(part)
    return state.hexdigest()
