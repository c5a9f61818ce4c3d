"""Copies finished requests' paths from the device's cache to a store, as far as that pays.

The queue holds names, not bytes. What the device evicts before its turn is simply not written.
"""

from collections import deque
from collections.abc import Callable
from functools import partial
from time import perf_counter, time_ns
from typing import NamedTuple

from breakeven_core.protocol import TierState
from breakeven_engine.tiers.calls import Call, Calls, Outcome, T
from breakeven_engine.tiers.holdings import Holdings
from breakeven_engine.tiers.pieces import Pieces
from breakeven_engine.tiers.store import Entry, Room, Store
from breakeven_engine.tiers.tier import Copy, Mover, Name
from breakeven_engine.tiers.worth import Worth

_MOST_PATHS = 1024
_NAMES_AT_ONCE = 4096

Locate = Callable[[Name], list[int] | None]
"""An entry's pages in the device's cache."""


class Path(NamedTuple):
    names: list[Name]
    """From the root, each checkpoint after its block."""
    seen_twice: int
    """How many of the leading names an earlier request had too."""


class Writer:
    def __init__(
        self,
        store: Store,
        pieces: Pieces,
        mover: Mover,
        state: TierState,
        worth: Worth,
        holdings: Holdings,
    ) -> None:
        self._store, self._pieces, self._mover = store, pieces, mover
        self._state, self._worth, self._holdings = state, worth, holdings
        self._calls = Calls(state, 1)
        self._paths: deque[Path] = deque(maxlen=_MOST_PATHS)
        self._stamps: dict[Name, int] = {}
        self._survey: Call[tuple[Room, list[str]]] | None = self._calls.start(store.survey)
        self._refresh: Call[set[Name]] | None = None
        self._missing: deque[Name] = deque()
        self._flying: deque[tuple[list[Name], int, Call[Room]]] = deque()
        self.thread_seconds = 0.0

    @property
    def busy(self) -> bool:
        return bool(self._paths or self._refresh or self._missing or self._flying)

    def add(self, path: Path) -> None:
        self._paths.append(path)

    def drop_queue(self) -> None:
        self._paths.clear()
        self._missing.clear()

    def poll(self, locate: Locate) -> None:
        if self._survey and self._survey.done():
            if found := self._survey.result().value:
                self._holdings.resize(found[0])
                self._holdings.listed(self._pieces.addresses.keys_among(found[1]))
            self._survey = None
        if not self.busy:
            return
        started = perf_counter()
        while self._flying and self._flying[0][2].done():
            names, pages, call = self._flying.popleft()
            if room := self._paid_for(call.result()):
                self._holdings.resize(room)
                self._holdings.confirm(names)
                self._state.written_blocks += pages
            else:
                self._missing.clear()
        if self._refresh and self._refresh.done():
            if (missing := self._paid_for(self._refresh.result())) is not None:
                self._holdings.forget(missing)
                self._holdings.confirm([name for name in self._stamps if name not in missing])
                self._missing.extend(name for name in self._stamps if name in missing)
            self._refresh = None
        self._write_missing(locate)
        if self._paths and not (self._refresh or self._missing):
            self._refresh_paths()
        self._worth.spent((perf_counter() - started) * self._mover.host_time_worth)

    def _paid_for(self, outcome: Outcome[T]) -> T | None:
        self.thread_seconds += outcome.cpu_seconds
        self._worth.spent(outcome.cpu_seconds * self._mover.host_time_worth)
        return outcome.value

    def _refresh_paths(self) -> None:
        """A path's root gets the latest stamp, so that the store evicts leaves first."""
        names: dict[Name, None] = {}
        while self._paths and len(names) < _NAMES_AT_ONCE:
            path, end = self._paths.popleft(), 0
            if self._worth.writes(seen_twice=True):
                end = len(path.names) if self._worth.writes() else path.seen_twice
            self._worth.left_unwritten(path.names[end:], self._state.capacity_blocks)
            names.update(dict.fromkeys(self._holdings.stale_among(path.names[:end])))
        now = time_ns()
        self._stamps = {name: now - 1000 * depth for depth, name in enumerate(names)}
        if names:
            self._refresh = self._calls.start(partial(self._find_missing, self._stamps))

    def _find_missing(self, stamps: dict[Name, int]) -> set[Name]:
        names = {self._pieces.addresses.of(name): name for name in stamps}
        missing = self._store.refresh(dict(zip(names, stamps.values(), strict=True)))
        return {names[address] for address in missing}

    def _write_missing(self, locate: Locate) -> None:
        room = self._mover.staging_pages - sum(pages for _, pages, _ in self._flying)
        while self._missing and room > 0:
            places = {}
            for _ in self._pieces.first(self._missing):
                if pages := locate(name := self._missing.popleft()):
                    places[name] = pages
            if names := list(places):
                buffer, entries = self._pieces.stage(names, [self._stamps[n] for n in names])
                pages = [page for name in names for page in places[name]]
                copy = self._mover.to_host(pages, buffer, range(len(pages)))
                call = self._calls.start(partial(self._write, copy, entries))
                self._flying.append((names, len(pages), call))
                room -= len(pages)

    def _write(self, copy: Copy, entries: list[Entry]) -> Room:
        copy.wait()
        return self._store.write(entries)
