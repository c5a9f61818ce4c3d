"""The bound on an engine's queue. Past it, a request is refused before its body is read."""

import contextlib
from collections.abc import Iterator

from breakeven_core.errors import RequestError

MOST_REPLIES = 8192
MOST_BYTES = 1 << 30


class Admission:
    def __init__(self) -> None:
        self.replies = 0
        self.bytes = 0
        """Of bodies, and once those are tokenized, of each reply's prompt and grammar."""

    @contextlib.contextmanager
    def ticket(self) -> Iterator["Ticket"]:
        ticket = Ticket(self)
        try:
            ticket.hold(1, 0)
            yield ticket
        finally:
            ticket.release()


class Ticket:
    """One request's share."""

    def __init__(self, admission: Admission) -> None:
        self._admission = admission
        self._replies = self._bytes = 0

    def hold(self, replies: int, size: int) -> None:
        """In place of what it held before."""
        self.release()
        admission = self._admission
        if admission.replies + replies > MOST_REPLIES:
            raise _full(f"{MOST_REPLIES} requests")
        if admission.bytes + size > MOST_BYTES:
            raise _full(f"{MOST_BYTES >> 30} GiB of requests")
        admission.replies += replies
        admission.bytes += size
        self._replies, self._bytes = replies, size

    def release(self) -> None:
        self._admission.replies -= self._replies
        self._admission.bytes -= self._bytes
        self._replies = self._bytes = 0


def _full(limit: str) -> RequestError:
    error = RequestError(
        f"the queue is full: the engine holds at most {limit}", status=429, code="queue_full"
    )
    error.headers["Retry-After"] = "1"
    return error
