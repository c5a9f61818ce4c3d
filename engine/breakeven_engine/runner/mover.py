"""Copies pages between the pool and host memory.

On a GPU each direction has a stream of its own, beside the steps. Whatever touches a page or a row
of the arena first waits, on the device, for the last copy that touched it.
"""

import time
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import NamedTuple

import numpy as np
import torch

from breakeven_core.errors import ConfigError
from breakeven_engine.kernels.inputs import Memory
from breakeven_engine.runner.transfer import Moment
from breakeven_engine.sequence import Plan
from breakeven_engine.tiers.tier import Buffer

# A restore follows this closely behind the eviction that makes room for it.
_BATCH_BYTES = 64 << 20
_STAGING_BYTES = {"cuda": 512 << 20, "cpu": 64 << 20}
# A GPU's host has idle cores, and works beside the step. A CPU engine's cores are the engine.
_HOST_TIME_WORTH = {"cuda": 1 / 16, "cpu": 1.0}


class _Copy(NamedTuple):
    start: Moment
    end: Moment

    def done(self) -> bool:
        return self.end.has_passed()

    def wait(self) -> None:
        """Asleep: CUDA's own wait spins, and a whole step of that would count as writing."""
        while not self.done():
            time.sleep(0.001)

    def seconds(self) -> float:
        return self.end.seconds_after(self.start)


class PageMover:
    def __init__(self, memory: Memory) -> None:
        self._device, self._geometry = memory.kv.device, memory.geometry
        self._page_bytes = memory.geometry.page_bytes
        self._pages = memory.kv.view(torch.uint8).view(-1, self._page_bytes)
        self._on_gpu = self._device.type == "cuda"
        self._outward, self._inward = (torch.cuda.Stream() if self._on_gpu else None for _ in "oi")
        self._arena: Buffer | None = None
        # Pages go by their number, and the arena's rows by its complement.
        self._last_copy: dict[int, Moment] = {}
        self._flying: deque[tuple[Moment, list[int], Buffer]] = deque()
        self.staging_pages = max(_STAGING_BYTES[self._device.type] // self._page_bytes, 1)
        self.host_time_worth = _HOST_TIME_WORTH[self._device.type]

    def arena(self, pages: int) -> Buffer:
        """Pinned in place, because torch's allocator would round the size up to a power of two."""
        arena = self._arena = np.empty((pages, self._page_bytes), np.uint8)
        if not self._on_gpu:
            arena.fill(0)  # or the first requests would pay for the page faults
        elif error := int(torch.cuda.cudart().cudaHostRegister(arena.ctypes.data, arena.nbytes, 0)):
            raise ConfigError(f"--host-cache-size: that much cannot be pinned (CUDA error {error})")
        return arena

    def buffer(self, pages: int) -> Buffer:
        shape = pages, self._page_bytes
        return torch.empty(shape, dtype=torch.uint8, pin_memory=self._on_gpu).numpy()

    def to_host(self, pages: list[int], buffer: Buffer, rows: Iterable[int]) -> _Copy:
        return self._copy(sorted(zip(pages, rows, strict=True)), buffer, outward=True)

    def to_device(self, buffer: Buffer, rows: Iterable[int], pages: list[int]) -> _Copy:
        return self._copy(sorted(zip(pages, rows, strict=True)), buffer, outward=False)

    def guard(self, plan: Plan) -> None:
        """Has the next step wait for copies of the pages that it will write."""
        self._forget_finished()
        if self._last_copy:
            size = self._geometry.block_size
            pages = [page for slot in plan.new_slots.values() for page in slot]
            for chunk in (*plan.decodes, *plan.prefills):
                first = max(chunk.start, chunk.sequence.shared_tokens) // size
                pages += chunk.sequence.pages[first : (chunk.end - 1) // size + 1]
            self._await_copies(pages)

    def _copy(self, pairs: list[tuple[int, int]], buffer: Buffer, *, outward: bool) -> _Copy:
        self._forget_finished()
        host, launched = torch.from_numpy(buffer), Moment(self._device)
        at_once = max(_BATCH_BYTES // self._page_bytes, 1)
        with torch.cuda.stream(self._outward if outward else self._inward):
            launched.hold_stream()
            start = end = Moment(self._device)
            for first in range(0, len(pairs), at_once):
                batch = pairs[first : first + at_once]
                places = [page for page, _ in batch]
                places += [~row for _, row in batch if buffer is self._arena]
                self._await_copies(places)
                for page, row, count in _runs(batch):
                    ends = self._pages[page : page + count], host[row : row + count]
                    ends[outward].copy_(ends[not outward], non_blocking=True)
                end = Moment(self._device)
                self._last_copy.update(dict.fromkeys(places, end))
                self._flying.append((end, places, buffer))  # which keeps the buffer alive
        return _Copy(start, end)

    def _await_copies(self, places: list[int]) -> None:
        for moment in filter(None, set(map(self._last_copy.get, places))):
            moment.hold_stream()

    def _forget_finished(self) -> None:
        while self._flying and self._flying[0][0].has_passed():
            moment, places, _ = self._flying.popleft()
            for place in places:
                if self._last_copy.get(place) is moment:
                    del self._last_copy[place]


def _runs(pairs: list[tuple[int, int]]) -> Iterator[tuple[int, int, int]]:
    """(page, row, count) for each stretch that is contiguous on both sides."""
    for _, run in groupby(enumerate(pairs), lambda at: (at[1][0] - at[0], at[1][1] - at[0])):
        members = [pair for _, pair in run]
        yield *members[0], len(members)
