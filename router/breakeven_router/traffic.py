"""The recent requests of one model, kept for the control loop's shadow cache to read."""

import time
import uuid
from collections import deque
from itertools import islice

from msgspec.structs import replace

from breakeven_core.protocol import ServedRequest, TrafficPage

# With 16-token blocks that is 60M tokens, or a minute of what 20 GPUs can prefill.
_LOG_BYTES = 32 << 20
_PAGE_BYTES = 2 << 20
_ENTRY_BYTES = 400  # what Python spends on an entry, beside its keys


class TrafficLog:
    """Reading removes nothing, so any number of readers can follow it."""

    def __init__(self, max_bytes: int = _LOG_BYTES, page_bytes: int = _PAGE_BYTES) -> None:
        self._boot_id = uuid.uuid4().hex
        self._entries: deque[tuple[float, ServedRequest]] = deque()
        self._last = 0
        self._free_bytes = max_bytes
        self._page_bytes = page_bytes

    def add(self, request: ServedRequest) -> None:
        self._entries.append((time.monotonic() - request.started_ago, request))
        self._last += 1
        self._free_bytes -= _size(request)
        while self._free_bytes < 0:
            self._free_bytes += _size(self._entries.popleft()[1])

    def page(self, after: int) -> TrafficPage:
        """A reader that is ahead of the log knew an earlier boot, and gets it from the start."""
        oldest = self._last - len(self._entries) + 1
        first = oldest if after > self._last else max(oldest, after + 1)
        now, room, requests = time.monotonic(), self._page_bytes, []
        for started, request in islice(self._entries, first - oldest, None):
            requests.append(replace(request, started_ago=now - started))
            if (room := room - _size(request)) <= 0:
                break
        return TrafficPage(self._boot_id, first, requests, first + len(requests) <= self._last)


def _size(request: ServedRequest) -> int:
    return len(request.keys) + _ENTRY_BYTES
