"""A tier's own break-even: whether to read it, and whether to go on writing it. It is pure.

Writing is paid from a balance of engine seconds, which hits fill with the time that they save. What
goes unwritten for want of it is remembered by name, and a miss on that counts as a hit would have.
"""

from collections import OrderedDict
from collections.abc import Iterable

# The balance at the start, and how far a prefix that has been seen twice may overdraw it.
ALLOWANCE_SECONDS = 0.5
# Hits of long ago must not pay for hours of useless writing.
_MOST_SECONDS = 30.0
# The share of the engine's time that a tier may spend on writing with no hit to show for it.
_EXPLORING = 0.001
# A tier that lost to recomputing is measured again, at up to this share of the time that it has
# saved, or that was recomputed. So one hiccup does not shut out a tier that has served well.
_RETRYING = 0.02
# One unwritten block in this many is remembered.
_SAMPLE = 16


class Worth:
    def __init__(self) -> None:
        self.balance = ALLOWANCE_SECONDS
        self._read_seconds = self._read_pages = 0.0
        self._retry_seconds = 0.0
        self._unwritten = OrderedDict[bytes, None]()

    @property
    def read_seconds_per_page(self) -> float:
        """Zero before the first read, so that one is always tried."""
        return self._read_seconds / self._read_pages if self._read_pages else 0

    def measured(self, pages: int, seconds: float) -> None:
        self._read_seconds = 0.7 * self._read_seconds + seconds
        self._read_pages = 0.7 * self._read_pages + pages

    def retries(self, recompute_seconds: float, loss_seconds: float) -> bool:
        """Whether to make a read that is expected to lose, in case the tier has got faster."""
        self._retry_seconds += _RETRYING * recompute_seconds
        if self._retry_seconds < loss_seconds:
            return False
        self._retry_seconds = self._read_seconds = self._read_pages = 0
        return True

    def writes(self, *, seen_twice: bool = False) -> bool:
        return self.balance > -ALLOWANCE_SECONDS * seen_twice

    def worked(self, engine_seconds: float) -> None:
        if self.balance < ALLOWANCE_SECONDS:
            self.balance += _EXPLORING * engine_seconds

    def spent(self, seconds: float) -> None:
        self.balance -= seconds

    def saved(self, seconds: float) -> None:
        self.balance = min(self.balance + max(seconds, 0), _MOST_SECONDS)
        self._retry_seconds += _RETRYING * max(seconds, 0)

    def left_unwritten(self, names: Iterable[bytes], capacity: int) -> None:
        self._unwritten.update((name, None) for name in names if not name[0] % _SAMPLE)
        while len(self._unwritten) > capacity // _SAMPLE + 1:
            self._unwritten.popitem(last=False)

    def missed(self, digests: list[bytes], recompute_seconds: float) -> None:
        """A request computes these blocks, which the tier might have had."""
        if self._unwritten and (regretted := self._unwritten.keys() & digests):
            for digest in regretted:
                del self._unwritten[digest]
            blocks = min(len(regretted) * _SAMPLE, len(digests))
            self.saved(blocks * (recompute_seconds / len(digests) - self.read_seconds_per_page))
