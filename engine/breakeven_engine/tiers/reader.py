"""Reads from a store in pieces, and gives up as soon as computing would be much faster."""

from collections import deque
from dataclasses import dataclass
from functools import partial
from time import perf_counter

from breakeven_core.protocol import TierState
from breakeven_engine.tiers import calls
from breakeven_engine.tiers.pieces import Pieces
from breakeven_engine.tiers.store import Store
from breakeven_engine.tiers.tier import Buffer, Copy, Mover, Reading
from breakeven_engine.tiers.worth import Worth

# A piece that came this fast says more about delays than about the store's speed.
_NOISE_SECONDS = 0.02
_THREADS = 4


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
    call: calls.Call[int]


class Reader:
    def __init__(
        self, store: Store, pieces: Pieces, mover: Mover, state: TierState, worth: Worth
    ) -> None:
        self._store, self._pieces, self._mover, self._worth = store, pieces, mover, worth
        self._reads = calls.Calls(state, _THREADS)
        self._open: list[_Progress] = []
        self._flying: deque[_Piece] = deque()
        self._heard = self._last_end = 0.0

    @property
    def busy(self) -> bool:
        return bool(self._open)

    def read(self, reading: Reading) -> None:
        self._open.append(_Progress(reading))
        self._ask(self._open[-1])

    def poll(self) -> list[Reading]:
        """Returns the readings that have just ended."""
        while self._flying and self._flying[0].call.done():
            self._land(self._flying.popleft())
        if self._flying and self._open:
            head = self._flying[0]
            worth = len(head.pages) * head.progress.reading.recompute_seconds_per_page
            if (silent := perf_counter() - self._heard) > max(worth, calls.STALL_SECONDS):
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
        progress.stopped = whole < piece.names or (far_too_slow and seconds > _NOISE_SECONDS)


def _has_ended(progress: _Progress) -> bool:
    complete = progress.reading.arrived == len(progress.reading.names)
    return (complete or progress.stopped) and (not progress.copy or progress.copy.done())
