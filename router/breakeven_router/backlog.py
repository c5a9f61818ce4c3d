"""A model's queue: the requests that wait here or in an engine. Past its bound, more get 429."""

import contextlib
from collections.abc import Iterator, Mapping
from math import ceil

from breakeven_core.errors import RequestError
from breakeven_router.link import EngineLink

_MAX_HELD_BYTES = 256 << 20
_LONGEST_RETRY_SECONDS = 60


class Backlog:
    def __init__(self, links: Mapping[str, EngineLink], max_per_engine: int) -> None:
        self._links = links
        self._max_per_engine = max_per_engine
        self._held_requests = self._held_bytes = 0

    @property
    def requests(self) -> int:
        """Those of other routers count too, once an engine has reported them."""
        ready = (link.replica for link in self._links.values() if link.ready)
        return self._held_requests + sum(replica.queued_requests for replica in ready)

    def admit(self, body_bytes: int) -> None:
        ready = [link.replica for link in self._links.values() if link.ready]
        if self.requests >= (most := self._max_per_engine * max(len(ready), 1)):
            cause = f"{most} requests are waiting"
        elif self._held_bytes + body_bytes > _MAX_HELD_BYTES:
            cause = f"{_MAX_HELD_BYTES >> 20} MiB of requests are waiting"
        else:
            return
        shortest = min((replica.state.load.prefill_seconds for replica in ready), default=0)
        seconds = min(max(ceil(shortest), 1), _LONGEST_RETRY_SECONDS)
        error = RequestError(
            f"the queue is full: {cause}; try again in {seconds} s", status=429, code="queue_full"
        )
        error.headers["Retry-After"] = str(seconds)
        raise error

    @contextlib.contextmanager
    def holding(self, body_bytes: int) -> Iterator[None]:
        """For a request that is being tokenized, or that waits for an engine."""
        self._held_requests += 1
        self._held_bytes += body_bytes
        try:
            yield
        finally:
            self._held_requests -= 1
            self._held_bytes -= body_bytes
