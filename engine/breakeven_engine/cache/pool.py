"""The one memory budget. A page holds a block of KV, or a slice of a recurrent state.

A state is scattered over `state_pages` pages, so the two kinds trade memory page for page and
nothing fragments. Whatever is cached and idle counts as available, and is evicted on demand.
"""

from bisect import bisect_left

from breakeven_core.eviction import LOWEST_RANK, EvictionOrder, density_rank, path_rank
from breakeven_core.hashing import block_key, block_keys, checkpoint_key
from breakeven_core.recurrence import Recurrence
from breakeven_engine.cache.lower import Lower
from breakeven_engine.cache.meter import Meter
from breakeven_engine.sequence import NO_SLOT, Checkpoint


class Pool:
    def __init__(self, capacity: int, state_pages: int, meter: Meter) -> None:
        self.capacity = capacity
        self.state_pages = state_pages
        self.page_of: dict[bytes, int] = {}
        self.checkpoints: dict[bytes, Checkpoint] = {}
        self.new_slots: dict[int, list[int]] = {}
        self.slot_pages: dict[int, list[int]] = {}
        self.lower = Lower()
        self._meter = meter
        self._free = list(range(capacity - 1, -1, -1))
        self._holders = [0] * capacity
        self._digest_of: dict[int, bytes] = {}
        self._rank = bytearray(capacity)
        self._free_slots = list(range(capacity // state_pages)) if state_pages else []
        # Pages are queued by number, and checkpoints by the complement of their slot.
        self._order = EvictionOrder()
        self._recurrence = Recurrence()
        self._idle_checkpoints: dict[int, Checkpoint] = {}
        self._idle_pages = 0
        self._changes: dict[int, bool] = {}
        # Once published, these blocks have one more holder, and these checkpoints are never idle.
        self._pinned_blocks: set[bytes] = set()
        self._pinned_states: set[bytes] = set()

    def pin(self, paths: list[list[bytes]]) -> int:
        """Before anything is cached. Returns the pages that the paths will keep."""
        self._pinned_blocks = {digest for path in paths for digest in path}
        self._pinned_states = {path[-1] for path in paths}
        return len(self._pinned_blocks) + len(self._pinned_states) * self.state_pages

    @property
    def free(self) -> int:
        return len(self._free)

    @property
    def available(self) -> int:
        return len(self._free) + self._idle_pages + len(self._idle_checkpoints) * self.state_pages

    @property
    def in_use(self) -> int:
        """Pages that requests hold, pinned ones aside."""
        pinned = len(self.page_of.keys() & self._pinned_blocks)
        pinned += len(self.checkpoints.keys() & self._pinned_states) * self.state_pages
        return self.capacity - self.available - pinned

    def idle_among(self, pages: list[int]) -> int:
        holders = self._holders
        return sum(not holders[page] for page in pages)

    def take_pages(self, count: int) -> list[int]:
        pages = self._take(count)
        for page in pages:
            self._holders[page] = 1
        return pages

    def share_pages(self, pages: list[int]) -> None:
        for page in pages:
            if not self._holders[page]:
                self._order.remove(page, self._rank[page])
                self._idle_pages -= 1
            self._holders[page] += 1

    def release_pages(self, pages: list[int], *, served: bool = True) -> None:
        """Leaves go idle first and a page keeps its best rank, so no page outlives its parent."""
        holders, ranks, cached = self._holders, self._rank, self._digest_of
        rank = self._path_rank(pages) if served else density_rank(len(pages), self.state_pages)
        idle: list[list[int]] = [[] for _ in range(rank + 1)]
        for page in reversed(pages):
            holders[page] -= 1
            if page in cached:
                if rank < ranks[page]:
                    ranks[page] = rank
                if not holders[page]:
                    idle[ranks[page]].append(page)
            elif not holders[page]:
                self._free.append(page)
        for rank in range(len(idle) - 1, -1, -1):
            if idle[rank]:
                self._order.add(idle[rank], rank)
                self._idle_pages += len(idle[rank])

    def publish_pages(self, digests: list[bytes], pages: list[int]) -> None:
        """A block that is cached already moves to the new page, whose path is known to be held."""
        for digest, page in zip(digests, pages, strict=True):
            old = self.page_of.get(digest)
            pinned = digest in self._pinned_blocks
            self._holders[page] += pinned and old != page
            if old is None:
                self._rank[page] = LOWEST_RANK
            elif old != page:
                self._rank[page] = self._rank[old]
                del self._digest_of[old]
                if pinned:
                    self._holders[old] -= 1
                elif not self._holders[old]:
                    self._order.remove(old, self._rank[old])
                    self._idle_pages -= 1
                if not self._holders[old]:
                    self._free.append(old)
            self.page_of[digest] = page
            self._digest_of[page] = digest
        self._changes.update(dict.fromkeys(block_keys(digests), True))

    def all_published(self, pages: list[int]) -> bool:
        return all(map(self._digest_of.__contains__, pages))

    def take_slot(self) -> int:
        return self.make_slot(self._take(self.state_pages))

    def make_slot(self, pages: list[int]) -> int:
        """Of pages that the caller has taken."""
        slot = self._free_slots.pop()
        self.slot_pages[slot] = self.new_slots[slot] = pages
        return slot

    def release_slot(self, slot: int) -> None:
        if slot != NO_SLOT:
            self._free += self.slot_pages.pop(slot)
            self._free_slots.append(slot)

    def is_idle(self, checkpoint: Checkpoint) -> bool:
        return checkpoint.slot in self._idle_checkpoints

    def hold_checkpoint(self, checkpoint: Checkpoint) -> None:
        if self._idle_checkpoints.pop(checkpoint.slot, None):
            self._order.remove(~checkpoint.slot, checkpoint.rank)

    def offer_checkpoint(self, checkpoint: Checkpoint) -> None:
        """Caches a new checkpoint, or lets go of a held one."""
        if checkpoint.digest not in self.checkpoints:
            self.checkpoints[checkpoint.digest] = checkpoint
            self._changes[checkpoint_key(block_key(checkpoint.digest))] = True
        if checkpoint.digest not in self._pinned_states:
            checkpoint.rank = self._worth(checkpoint)
            self._idle_checkpoints[checkpoint.slot] = checkpoint
            self._order.add([~checkpoint.slot], checkpoint.rank)

    def withdraw_checkpoint(self, checkpoint: Checkpoint) -> int:
        """Takes it out of the cache. The caller gets its slot."""
        self.hold_checkpoint(checkpoint)
        del self.checkpoints[checkpoint.digest]
        self._changes[checkpoint_key(block_key(checkpoint.digest))] = False
        slot, checkpoint.slot = checkpoint.slot, NO_SLOT
        return slot

    def forget_all(self) -> None:
        """Frees everything idle. Held pages become free when their holders finish."""
        for checkpoint in self.checkpoints.values():
            self.release_slot(checkpoint.slot)
        for digest in self.page_of.keys() & self._pinned_blocks:
            self._holders[self.page_of[digest]] -= 1
        self._free += (page for page in self._digest_of if not self._holders[page])
        self.page_of, self._digest_of, self.checkpoints = {}, {}, {}
        self._idle_checkpoints, self._changes = {}, {}
        self._order = EvictionOrder()
        self._idle_pages = 0

    def keys(self) -> list[int]:
        return block_keys(self.page_of) + list(map(checkpoint_key, block_keys(self.checkpoints)))

    def take_changes(self) -> tuple[list[int], list[int]]:
        """The keys stored and removed since the last call."""
        changes, self._changes = self._changes, {}
        stored = [key for key, present in changes.items() if present]
        return stored, [key for key, present in changes.items() if not present]

    def keep_free(self, pages: int) -> None:
        """Evicts until that many pages are free, or nothing is idle."""
        pages = min(pages, self.available)
        if len(self._free) < pages:
            with self._meter:
                while len(self._free) < pages:
                    self._evict(pages - len(self._free))

    def _take(self, count: int) -> list[int]:
        self.keep_free(count)
        keep = len(self._free) - count
        pages = self._free[keep:]
        del self._free[keep:]
        return pages[::-1]

    def _evict(self, most: int) -> None:
        entries, since = self._order.pop(most)
        if entries[0] < 0:
            checkpoint = self._idle_checkpoints[~entries[0]]
            rank = self._worth(checkpoint)
            if rank < checkpoint.rank:  # those below it have gone, so it now saves more
                checkpoint.rank = rank
                self._order.add(entries, rank, since)
            else:
                del self._idle_checkpoints[checkpoint.slot]
                self._evict_checkpoint(checkpoint)
            return
        digests = [self._digest_of.pop(page) for page in entries]
        for digest in digests:
            del self.page_of[digest]
            if digest in self.checkpoints:
                self._evict_checkpoint(self.checkpoints[digest])
        self.lower.evicting_blocks(digests, entries)
        self._changes.update(dict.fromkeys(block_keys(digests), False))
        self._free[:0] = entries  # the last to be taken, which gives their copies time
        self._idle_pages -= len(entries)

    def _evict_checkpoint(self, checkpoint: Checkpoint) -> None:
        slot = self.withdraw_checkpoint(checkpoint)
        pages = self.slot_pages.pop(slot)
        self.lower.evicting_state(checkpoint.digest, pages)
        self._free[:0] = pages
        self._free_slots.append(slot)

    def _path_rank(self, pages: list[int]) -> int:
        digest_of = self._digest_of
        published = bisect_left(pages, True, key=lambda page: page not in digest_of)
        return path_rank(
            self._recurrence,
            published,
            lambda position: hash(digest_of.get(pages[position])),
            self._idle_pages + len(self._free) + published,
            self.state_pages,
        )

    def _worth(self, checkpoint: Checkpoint) -> int:
        """A checkpoint saves the blocks between it and the next one down that is still cached."""
        below = checkpoint.below
        while below and below.slot == NO_SLOT:
            below = below.below
        checkpoint.below = below
        return density_rank(checkpoint.depth - (below.depth if below else 0), self.state_pages)
