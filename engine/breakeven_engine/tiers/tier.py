"""What every tier offers. Tiers touch no tensor: a `Mover` copies pages for them."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from breakeven_core.hashing import block_key
from breakeven_core.protocol import CacheLayout, TierChange, TierName, TierState
from breakeven_engine.tiers.worth import Worth

Name = bytes
"""An entry: a block's digest, or the `state_name` of the checkpoint at its end."""
Buffer = NDArray[np.uint8]
"""Host memory, as [pages, bytes]."""


def state_name(digest: bytes) -> Name:
    return digest + b"s"


def is_state(name: Name) -> bool:
    return len(name) > 32


def key_of(name: Name) -> int:
    return block_key(name) | is_state(name)


class Copy(Protocol):
    def done(self) -> bool: ...

    def wait(self) -> None: ...

    def seconds(self) -> float:
        """Once it is done."""


class Mover(Protocol):
    """A copy sees every step and copy that was launched before it."""

    staging_pages: int
    """How many may be on their way to a store, or from it."""
    host_time_worth: float
    """The engine seconds that a second of a host thread's time costs."""

    def arena(self, pages: int) -> Buffer:
        """The host tier's memory."""

    def buffer(self, pages: int) -> Buffer: ...

    def to_host(self, pages: list[int], buffer: Buffer, rows: Iterable[int]) -> Copy: ...

    def to_device(self, buffer: Buffer, rows: Iterable[int], pages: list[int]) -> Copy: ...


class Want(NamedTuple):
    """What a prompt lacks. Positions count blocks."""

    digests: list[bytes]
    """Of all the blocks that it may hit."""
    first: int
    """The blocks before this one are at hand."""
    resumed: int
    """It can already start here, so only deeper checkpoints help."""


class Offer(NamedTuple):
    end: int = 0
    """The tier has the blocks from `Want.first` up to this one."""
    state: int = 0
    """Its deepest useful checkpoint, or 0."""


@dataclass(slots=True, eq=False)
class Reading:
    names: list[Name]
    pages: list[int]
    """Where they go. The tier leaves them alone once it is `done`."""
    recompute_seconds_per_page: float
    arrived: int = 0
    """How many of the leading names are in place."""
    done: bool = False


class Tier(ABC):
    def __init__(self, name: TierName, layout: CacheLayout, mover: Mover, capacity: int) -> None:
        self.state = TierState(name, capacity)
        self.worth = Worth()
        self._layout, self._mover = layout, mover
        self._changes: dict[int, bool] = {}

    @abstractmethod
    def read(self, reading: Reading) -> None: ...

    @abstractmethod
    def poll(self) -> None:
        """Moves reads and writes along, between steps. It never waits."""

    @abstractmethod
    def keys(self) -> list[int]: ...

    @abstractmethod
    def suspend(self) -> None:
        """Caching was turned off."""

    @property
    @abstractmethod
    def busy(self) -> bool: ...

    def take_change(self) -> TierChange:
        changes = self._changes.copy()
        self._changes.clear()
        stored = [key for key, present in changes.items() if present]
        return TierChange(stored, [key for key, present in changes.items() if not present])
