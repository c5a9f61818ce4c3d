"""Host memory. It takes what the device evicts and gives up what is restored, so sizes add up."""

from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from time import perf_counter

from breakeven_core.protocol import CacheLayout
from breakeven_engine.tiers.tier import (
    Copy,
    Mover,
    Name,
    Offer,
    Reading,
    Tier,
    Want,
    key_of,
    state_name,
)


class HostTier(Tier):
    def __init__(self, layout: CacheLayout, mover: Mover, capacity: int) -> None:
        super().__init__("host", layout, mover, capacity)
        self._arena = mover.arena(capacity)
        self._free = list(range(capacity - 1, -1, -1))
        # Oldest first. The device evicts leaves first, so they leave here first too.
        self._rows = OrderedDict[Name, list[int]]()
        self._claimed: dict[Name, list[int]] = {}
        self._arriving: list[tuple[Reading, Copy]] = []

    @property
    def busy(self) -> bool:
        return bool(self._arriving)

    def keys(self) -> list[int]:
        return list(map(key_of, self._rows))

    def offer(self, want: Want) -> Offer:
        digests, end = want.digests, want.first
        while end < len(digests) and digests[end] in self._rows:
            end += 1
        depths = range(end, want.resumed, -1) if self._layout.checkpoint_blocks else ()
        return Offer(end, next((d for d in depths if state_name(digests[d - 1]) in self._rows), 0))

    @contextmanager
    def claiming(self, names: list[Name]) -> Iterator[None]:
        """Keeps entries for `read` while the device evicts others to make room for them."""
        self._claimed = {name: self._rows.pop(name) for name in names}
        self._changes.update(dict.fromkeys(map(key_of, names), False))
        yield
        for rows in self._claimed.values():
            self._free += rows
        self._claimed = {}
        self.state.used_blocks = self.state.capacity_blocks - len(self._free)

    def read(self, reading: Reading) -> None:
        rows = [row for name in reading.names for row in self._claimed[name]]
        self._arriving.append((reading, self._mover.to_device(self._arena, rows, reading.pages)))

    def take_evicted(self, names: list[Name], pages: list[int]) -> None:
        """Blocks with a page each, leaves first, or one checkpoint with all of its pages."""
        if not self.worth.writes():
            self.worth.left_unwritten(names, self.state.capacity_blocks)
            return
        started, width = perf_counter(), len(pages) // len(names)
        for name in self._rows.keys() & names:  # it was computed again, not restored
            self._free += self._rows.pop(name)
        while len(self._free) < len(pages) and self._rows:
            name, rows = self._rows.popitem(last=False)
            self._changes[key_of(name)] = False
            self._free += rows
        if count := min(len(self._free) // width, len(names)):
            rows = sorted(self._free[-count * width :], reverse=True)
            del self._free[-count * width :]
            self._mover.to_host(pages[-count * width :], self._arena, rows)
            for number, name in enumerate(names[-count:]):
                self._rows[name] = rows[number * width : (number + 1) * width]
            self.state.written_blocks += len(rows)
        self._changes.update((key_of(name), name in self._rows) for name in names)
        self.state.used_blocks = self.state.capacity_blocks - len(self._free)
        self.worth.spent((perf_counter() - started) * self._mover.host_time_worth)

    def poll(self) -> None:
        while self._arriving and self._arriving[0][1].done():
            reading, copy = self._arriving.pop(0)
            self.worth.measured(len(reading.pages), copy.seconds())
            reading.arrived, reading.done = len(reading.names), True

    def suspend(self) -> None:
        self._free = list(range(self.state.capacity_blocks - 1, -1, -1))
        self._rows.clear()
        self._changes.clear()
        self.state.used_blocks = 0
