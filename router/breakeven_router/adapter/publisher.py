"""Tells routers what a vLLM holds: a snapshot each, then numbered changes."""

import asyncio
import contextlib
import time
from collections.abc import Iterator

import msgspec

from breakeven_core.protocol import CacheEvent
from breakeven_router.adapter.boot import Boot

_HEARTBEAT_SECONDS = 0.5
_GATHER_SECONDS = 0.02  # vLLM sends a batch at nearly every step
_MOST_QUEUED = 1024  # a router that is further behind is dropped, and comes back for a snapshot


class Publisher:
    def __init__(self, boot: Boot) -> None:
        self._boot = boot
        self._sequence = 0
        self._queues: set[asyncio.Queue[bytes | None]] = set()
        self._loop = asyncio.get_running_loop()
        self._timer = self._loop.call_later(_HEARTBEAT_SECONDS, self._publish)
        self._hurried = self._closed = False

    def changed(self) -> None:
        if not self._hurried and not self._closed:
            self._hurried = True
            self._timer.cancel()
            self._timer = self._loop.call_later(_GATHER_SECONDS, self._publish)

    @contextlib.contextmanager
    def subscribe(self) -> Iterator["asyncio.Queue[bytes | None]"]:
        """Encoded events, and then None if no more will come."""
        queue: asyncio.Queue[bytes | None] = asyncio.Queue()
        if not self._closed:
            self._publish()  # so that the next changes are those since the snapshot
            queue.put_nowait(self._encode(list(self._boot.held), [], snapshot=True))
            self._queues.add(queue)
        else:
            queue.put_nowait(None)
        try:
            yield queue
        finally:
            self._queues.discard(queue)

    def close(self) -> None:
        self._closed = True
        self._timer.cancel()
        for queue in self._queues:
            queue.put_nowait(None)

    def _publish(self) -> None:
        self._timer.cancel()
        self._timer = self._loop.call_later(_HEARTBEAT_SECONDS, self._publish)
        self._hurried = False
        self._sequence += 1
        event = self._encode(*self._boot.held.take_changes())
        for queue in list(self._queues):
            if queue.qsize() < _MOST_QUEUED:
                queue.put_nowait(event)
            else:
                queue.put_nowait(None)
                self._queues.remove(queue)

    def _encode(self, stored: list[int], removed: list[int], *, snapshot: bool = False) -> bytes:
        state = self._boot.state(time.monotonic())
        return msgspec.msgpack.encode(CacheEvent(self._sequence, state, snapshot, stored, removed))
