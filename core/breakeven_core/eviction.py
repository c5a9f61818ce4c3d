"""What a full cache gives up first: whatever has been idle longest for what it saves per byte.

Entries are ranked by that density in powers of two, with one LRU queue per rank. Each rank down
halves the time that an idle entry is kept. A prompt that has been seen only once goes down a few
more, if `recurrence` finds that this pays. With one rank in use, this is LRU.
"""

from collections import OrderedDict
from collections.abc import Callable, Iterable
from itertools import repeat

from breakeven_core.recurrence import MOST_HANDICAP, Recurrence

# Even the least dense entry stays 1/16 as long as the best, so it has time to get its first hit.
_LEAST_DENSE = 4
LOWEST_RANK = _LEAST_DENSE + MOST_HANDICAP


def density_rank(saved_blocks: int, checkpoint_blocks: int) -> int:
    """The rank of `saved_blocks` blocks of KV and the checkpoint that makes them usable."""
    blocks_per_saved = (saved_blocks + checkpoint_blocks) // max(saved_blocks, 1)
    return min(max(blocks_per_saved.bit_length() - 1, 0), _LEAST_DENSE)


def path_rank(
    recurrence: Recurrence,
    blocks: int,
    key_at: Callable[[int], int],
    room: int,
    checkpoint_blocks: int,
) -> int:
    """The rank of a request's blocks. Call it once for each request; see `Recurrence.observe`."""
    # A hybrid's hit needs a checkpoint, which lives as long as its blocks or several times less.
    rooms = (room, room // 4) if checkpoint_blocks else (room,)
    return density_rank(blocks, checkpoint_blocks) + recurrence.observe(blocks, key_at, rooms)


class EvictionOrder:
    """Idle entries, each named by an int. Every operation is O(1) per entry."""

    def __init__(self) -> None:
        self._queues = [OrderedDict[int, int]() for _ in range(LOWEST_RANK + 1)]
        self._now = 0

    def add(self, entries: Iterable[int], rank: int, since: int | None = None) -> None:
        """Queues entries that are not queued yet, the first to go first."""
        if since is None:
            since = self._now = self._now + 1
        self._queues[rank].update(zip(entries, repeat(since)))

    def remove(self, entry: int, rank: int) -> None:
        del self._queues[rank][entry]

    def pop(self, most: int) -> tuple[list[int], int]:
        """Takes up to `most` entries that went idle together. Also gives their `since`."""
        _, rank = max(
            ((self._now + 1 - next(iter(queue.values()))) << rank, rank)
            for rank, queue in enumerate(self._queues)
            if queue
        )
        queue = self._queues[rank]
        since = next(iter(queue.values()))
        entries: list[int] = []
        for entry, idle_since in queue.items():
            if idle_since != since or len(entries) == most:
                break
            entries.append(entry)
        for entry in entries:
            del queue[entry]
        return entries, since
