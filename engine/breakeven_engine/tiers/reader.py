"""Lookups in a store, and reads from it. A request waits for neither for long."""

from collections import deque
from concurrent.futures import wait
from dataclasses import dataclass
from functools import partial
from time import perf_counter

from breakeven_core.protocol import TierState
from breakeven_engine.tiers.calls import Call, Calls
from breakeven_engine.tiers.pieces import Pieces
from breakeven_engine.tiers.store import Addresses, Store
from breakeven_engine.tiers.tier import Buffer, Copy, Mover, Offer, Reading, Want, state_name
from breakeven_engine.tiers.worth import Worth

# A store that has been silent for this long is given up on.
STALL_SECONDS = 1.0
# A lookup may take this long, or a tenth of the prefill that it could save.
_LOOKUP_SECONDS = 0.02
_READ_THREADS = 4


@dataclass(slots=True)
class Lookup:
    call: Call[Offer] | None
    """None if the request is not to wait for an answer."""
    deadline: float = 0

    def result(self, patience: float) -> Offer | None:
        """None if the store has still not answered after that many seconds."""
        if self.call and wait([self.call], patience).done:
            return self.call.result().value or Offer()
        return None if perf_counter() < self.deadline else Offer()


@dataclass(slots=True, eq=False)
class _Progress:
    reading: Reading
    asked: int = 0
    asked_pages: int = 0
    copy: Copy | None = None
    stopped: bool = False


@dataclass(slots=True)
class _Piece:
    progress: _Progress
    names: int
    pages: list[int]
    buffer: Buffer
    call: Call[int]


class Reader:
    def __init__(
        self, store: Store, pieces: Pieces, mover: Mover, state: TierState, worth: Worth
    ) -> None:
        self._store, self._pieces, self._mover, self._worth = store, pieces, mover, worth
        self._lookups, self._reads = Calls(state, 2), Calls(state, _READ_THREADS)
        self._asking: deque[tuple[Call[Offer], float]] = deque()
        self._latencies = deque([0.0], maxlen=3)
        self._open: list[_Progress] = []
        self._flying: deque[_Piece] = deque()
        self._heard = self._last_end = 0.0

    @property
    def busy(self) -> bool:
        return bool(self._open)

    def find(self, want: Want, recompute_seconds: float, hybrid: bool) -> Lookup:
        """A store that is too slow to wait for is still asked now and then, to see it recover."""
        self._note_latencies()
        now = perf_counter()
        silent = now - self._asking[0][1] if self._asking else 0
        allowed = max(_LOOKUP_SECONDS, recompute_seconds / 10)
        quick = min(self._latencies) < allowed and silent < STALL_SECONDS
        if not quick and self._asking:
            return Lookup(None)
        call = self._lookups.start(
            partial(_look_up, self._store, self._pieces.addresses, want, hybrid)
        )
        self._asking.append((call, now))
        return Lookup(call, now + STALL_SECONDS) if quick else Lookup(None)

    def read(self, reading: Reading) -> None:
        self._open.append(_Progress(reading))

    def poll(self) -> list[Reading]:
        """Returns the readings that have just ended."""
        self._note_latencies()
        while self._flying and self._flying[0].call.done():
            self._land(self._flying.popleft())
        if self._flying and self._open:
            head = self._flying[0]
            worth = len(head.pages) * head.progress.reading.recompute_seconds_per_page
            if (silent := perf_counter() - self._heard) > max(worth, STALL_SECONDS):
                self._reads.failed("it is too slow")
                self._worth.measured(len(head.pages), silent)
                self.stop_all()
        for progress in self._open:
            self._ask(progress)
        ended = [progress for progress in self._open if _has_ended(progress)]
        for progress in ended:
            progress.reading.done = True
            self._open.remove(progress)
        return [progress.reading for progress in ended]

    def stop_all(self) -> None:
        for progress in self._open:
            progress.stopped = True

    def _note_latencies(self) -> None:
        while self._asking and self._asking[0][0].done():
            outcome = self._asking.popleft()[0].result()
            self._latencies.append(outcome.ended - outcome.started)

    def _ask(self, progress: _Progress) -> None:
        reading = progress.reading
        room = self._mover.staging_pages - sum(len(piece.pages) for piece in self._flying)
        while room > 0 and progress.asked < len(reading.names) and not progress.stopped:
            names = self._pieces.first(reading.names, progress.asked)
            buffer, entries = self._pieces.stage(names)
            pages = reading.pages[progress.asked_pages : progress.asked_pages + len(buffer)]
            if not self._flying:
                self._heard = perf_counter()
            call = self._reads.start(partial(self._store.read, entries))
            self._flying.append(_Piece(progress, len(names), pages, buffer, call))
            progress.asked += len(names)
            progress.asked_pages += len(pages)
            room -= len(pages)

    def _land(self, piece: _Piece) -> None:
        outcome, progress = piece.call.result(), piece.progress
        whole, reading = outcome.value or 0, progress.reading
        pages = piece.pages[: whole * len(piece.pages) // piece.names]
        # Pieces overlap, so each is charged only the time that it adds.
        seconds = max(outcome.ended - max(outcome.started, self._last_end), 0)
        self._heard, self._last_end = perf_counter(), max(self._last_end, outcome.ended)
        if pages:
            self._worth.measured(len(pages), seconds)
        if progress.stopped:
            return
        if pages:
            progress.copy = self._mover.to_device(piece.buffer, range(len(pages)), pages)
            reading.arrived += whole
        if whole < piece.names and outcome.value is not None:
            self._reads.failed("an entry was damaged, or gone before it could be read")
        far_too_slow = self._worth.read_seconds_per_page > 2 * reading.recompute_seconds_per_page
        progress.stopped = whole < piece.names or (far_too_slow and seconds > _LOOKUP_SECONDS)


def _has_ended(progress: _Progress) -> bool:
    complete = progress.reading.arrived == len(progress.reading.names)
    return (complete or progress.stopped) and (not progress.copy or progress.copy.done())


def _look_up(store: Store, addresses: Addresses, want: Want, hybrid: bool) -> Offer:
    digests = want.digests
    end = want.first + store.count(map(addresses.of, digests[want.first :]))
    depths = range(end, want.resumed, -1) if hybrid else range(0)
    found = store.first(addresses.of(state_name(digests[depth - 1])) for depth in depths)
    return Offer(end, 0 if found is None else depths[found])
