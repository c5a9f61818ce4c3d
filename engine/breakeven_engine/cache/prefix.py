"""The scheduler's view of memory: admit, grow, publish, save states, release.

Blocks and checkpoints are published when the step that writes them is planned. That is safe
because a planned step always runs, and steps run in order. Within a step every layer writes KV
before it attends, so a block can be hit in the step that computes it, and a state in the next.
"""

import random
from itertools import takewhile

from breakeven_core.hashing import block_digests, block_key, chain_start
from breakeven_core.protocol import CacheLayout
from breakeven_core.reuse import planned_checkpoints, reusable_blocks
from breakeven_engine.cache.lower import Lower
from breakeven_engine.cache.meter import Meter
from breakeven_engine.cache.pool import Pool
from breakeven_engine.sequence import MAX_SAVES, NO_SLOT, Checkpoint, Chunk, Sequence


class PrefixCache:
    def __init__(self, layout: CacheLayout, enabled: bool) -> None:
        self.layout = layout
        self.enabled = enabled
        self.meter = Meter()
        self.pool = Pool(layout.capacity_blocks, layout.checkpoint_blocks, self.meter)
        self._block = layout.block_size
        self._hybrid = layout.checkpoint_blocks > 0
        self._with_spares: dict[Sequence, None] = {}
        # For the step being planned: the checkpoints that it reads, and those it will write.
        self._read: dict[Checkpoint, None] = {}
        self._promised: set[bytes] = set()
        self._reserve = min(self.pool.capacity // 128, 4 * self.pool.state_pages + 1024)

    @property
    def lower(self) -> Lower:
        return self.pool.lower

    def evict_earlier(self, step_tokens: int) -> None:
        """Two steps ahead, so that no step waits for its pages to be copied to the host."""
        two_steps = 2 * step_tokens // self._block + 8 * self.pool.state_pages
        self._reserve = min(self.pool.capacity // 16, two_steps)

    def switch(self, enabled: bool, sequences: list[Sequence]) -> None:
        self.enabled = enabled
        if not enabled:
            self.lower.suspend()
            self.pool.forget_all()
            for sequence in sequences:
                self._drop_spares(sequence)
                sequence.digests, sequence.wanted_checkpoints = [], []
                sequence.published, sequence.last_checkpoint = 0, None
                sequence.parent, sequence.restoring = b"", None

    def fill(self) -> None:
        """Caches junk in all free pages. It is a benchmark's set-up, so it is not metered."""
        while count := min(self.pool.free, 512):
            pages = self.pool.take_pages(count)
            self.pool.publish_pages([random.randbytes(32) for _ in pages], pages)
            self.pool.release_pages(pages)
        self.evict_ahead()
        self.pool.take_changes()  # nothing can hit them, so they are not announced

    def evict_ahead(self) -> None:
        """Frees pages while a step runs, so that the next prompt need not wait for eviction."""
        self.pool.keep_free(self._reserve)

    def admit(self, sequence: Sequence, follower: Sequence | None) -> int | None:
        """Gives it memory for all its tokens, and moves `computed` past its hit.

        Returns the slot that its state starts from, or None if it has to wait. `follower` is next
        in the queue: a prefix that the two share is worth a checkpoint at once.
        """
        matched: list[int] = []
        checkpoint = None
        usable = self._usable_blocks(sequence) if self.enabled else 0
        if self.enabled:
            with self.meter:
                matched = self._match(sequence, usable)
                if self._hybrid:
                    for digest in reversed(sequence.digests[: len(matched)]):
                        if checkpoint := self.pool.checkpoints.get(digest):
                            break
                        if digest in self._promised:
                            return None  # one step from now it hits
        fresh = -(-len(sequence.tokens) // self._block) - len(matched)
        needed = fresh + self.pool.state_pages
        fits = self._make_room(needed + self.pool.idle_among(matched))
        resumed = checkpoint.depth if checkpoint else 0 if self._hybrid else len(matched)
        delayed = self.lower.delays(sequence, usable, matched, resumed, needed if fits else None)
        if delayed or not fits:
            return None
        sequence.restoring = None

        source = NO_SLOT
        if matched:
            with self.meter:
                self.pool.share_pages(matched)
                if checkpoint:
                    source = self._resume(sequence, checkpoint, fresh)
        sequence.pages = matched + self.pool.take_pages(fresh)
        if self._hybrid and sequence.slot == NO_SLOT:
            sequence.slot = self.pool.take_slot()
        sequence.computed = resumed * self._block
        sequence.shared_tokens = len(matched) * self._block
        sequence.published = len(matched)
        if self.enabled and self._hybrid:
            with self.meter:
                points: tuple[int, ...] = (
                    *sequence.resume_points,
                    self._shared_tokens(sequence, follower),
                )
                points += self._pinned_ends(sequence)
                sequence.wanted_checkpoints = planned_checkpoints(
                    sequence.prompt_tokens, points, self._block, len(matched), resumed
                )[-(MAX_SAVES - 1) :]
        return source

    def grow(self, sequence: Sequence, tokens: int) -> bool:
        """Makes sure that it has pages for `tokens` tokens."""
        if tokens > len(sequence.pages) * self._block:
            if not self._make_room(1):
                return False
            sequence.pages += self.pool.take_pages(1)
        return True

    def publish(self, sequence: Sequence, tokens: int) -> None:
        """Offers the whole blocks among its first `tokens` tokens to later requests."""
        depth = tokens // self._block
        if not self.enabled:
            return
        with self.meter:
            if depth > sequence.published:
                self._hash(sequence)
                new = slice(sequence.published, depth)
                self.pool.publish_pages(sequence.digests[new], sequence.pages[new])
                sequence.published = depth
            self._promised.update(
                sequence.digests[place - 1]
                for place in sequence.wanted_checkpoints
                if place <= depth
            )

    def save_states(self, decodes: list[Chunk], prefills: list[Chunk]) -> None:
        """Ends the planning of a step. Checkpoints come last, so they delay no request."""
        if not (self.enabled and self._hybrid):
            return
        with self.meter:
            saved = [checkpoint for chunk in prefills for checkpoint in self._export(chunk)]
            for chunk in decodes:
                if chunk.start % self._block == 0:
                    self._keep_boundary_state(chunk)
            for checkpoint in (*self._read, *saved):
                self.pool.offer_checkpoint(checkpoint)
            self._read.clear()
            self._promised.clear()

    def release(self, sequence: Sequence, *, keep: bool) -> None:
        """Takes its memory back. With `keep`, what it has computed stays cached."""
        sequence.wanted_checkpoints = []
        if not self.enabled:
            self.pool.release_pages(sequence.pages)
        else:
            with self.meter:
                held = slice(sequence.published)
                if not self.pool.all_published(sequence.pages[held]):
                    # A twin request took some over. Taking them back keeps the path in one piece.
                    self.pool.publish_pages(sequence.digests[held], sequence.pages[held])
                if keep:
                    # An overlapped step may have consumed the last token too. Leaving it out keeps
                    # the result the same with and without overlap.
                    tokens = min(sequence.computed, len(sequence.tokens) - 1)
                    self.publish(sequence, tokens)
                    if self._hybrid:
                        self._hand_over_states(sequence, tokens // self._block)
                    self.lower.finished(sequence)
                self._drop_spares(sequence)
                self.pool.release_pages(sequence.pages)
        self.pool.release_slot(sequence.slot)
        sequence.pages, sequence.slot, sequence.last_checkpoint = [], NO_SLOT, None
        sequence.computed = sequence.uploaded_pages = sequence.published = 0

    def _hash(self, sequence: Sequence) -> None:
        tokens = sequence.tokens
        if not sequence.parent:
            sequence.digests, sequence.parent = chain_start(tokens, self.layout, sequence.salt)
        if (hashed := len(sequence.digests)) < len(tokens) // self._block:
            sequence.digests += block_digests(tokens, self._block, sequence.parent, hashed)
            sequence.parent = sequence.digests[-1]

    def _usable_blocks(self, sequence: Sequence) -> int:
        usable = len(sequence.tokens)
        if sequence.sampling.score_prompt and not sequence.output_tokens:
            usable = len(sequence.prompt_logprobs) + 1  # the cache holds no logits
        return reusable_blocks(usable, self._block)

    def _match(self, sequence: Sequence, usable: int) -> list[int]:
        self._hash(sequence)
        page_of = self.pool.page_of
        return [
            page_of[each] for each in takewhile(page_of.__contains__, sequence.digests[:usable])
        ]

    def _pinned_ends(self, sequence: Sequence) -> tuple[int, ...]:
        return tuple(
            blocks * self._block
            for blocks, key in self.layout.pinned
            if blocks <= len(sequence.digests) and block_key(sequence.digests[blocks - 1]) == key
        )

    def _shared_tokens(self, sequence: Sequence, other: Sequence | None) -> int:
        if other is None:
            return 0
        self._hash(other)
        return sum(map(bytes.__eq__, sequence.digests, other.digests)) * self._block

    def _make_room(self, pages: int) -> bool:
        """Spare states are only a bet on a later hit, so they yield to requests."""
        missing = pages - self.pool.available
        if missing <= 0:
            return True
        if missing > sum(len(each.spares) for each in self._with_spares) * self.pool.state_pages:
            return False
        while self.pool.available < pages:
            self._drop_spares(next(iter(self._with_spares)))
        return True

    def _resume(self, sequence: Sequence, checkpoint: Checkpoint, fresh: int) -> int:
        source = checkpoint.slot
        sequence.last_checkpoint = checkpoint
        no_room_for_both = self.pool.available < fresh + 2 * self.pool.state_pages
        if no_room_for_both and self.pool.is_idle(checkpoint):
            sequence.slot = self.pool.withdraw_checkpoint(checkpoint)
            self.pool.new_slots[source] = self.pool.slot_pages[source]  # a tier may be copying it
        else:
            self.pool.hold_checkpoint(checkpoint)
            self._read[checkpoint] = None
        return source

    def _export(self, chunk: Chunk) -> list[Checkpoint]:
        sequence = chunk.sequence
        wanted = sequence.wanted_checkpoints
        saved = []
        while wanted and wanted[0] * self._block <= chunk.end:
            depth = wanted.pop(0)
            digest = sequence.digests[depth - 1]
            if digest in self._promised and self._can_save(digest) and self._has_room_for_state():
                self._promised.remove(digest)
                slot = self.pool.take_slot()
                sequence.last_checkpoint = Checkpoint(digest, depth, slot, sequence.last_checkpoint)
                saved.append(sequence.last_checkpoint)
        chunk.saves = [(checkpoint.depth * self._block, checkpoint.slot) for checkpoint in saved]
        return saved

    def _keep_boundary_state(self, chunk: Chunk) -> None:
        """Has this step write to another slot, which saves the old state without a copy."""
        sequence = chunk.sequence
        wanted = 1 + sequence.sampling.has_stop_strings
        if len(sequence.spares) < wanted and self._has_room_for_state():
            target = self.pool.take_slot()
        elif sequence.spares:
            _, target = sequence.spares.pop(0)
        else:
            return
        sequence.spares.append((chunk.start // self._block, sequence.slot))
        sequence.slot = target
        self._with_spares[sequence] = None

    def _hand_over_states(self, sequence: Sequence, depth: int) -> None:
        """The last boundary may lie inside a stop string, so then the one before is kept too."""
        if sequence.computed % self._block == 0:
            sequence.spares.append((sequence.computed // self._block, sequence.slot))
            sequence.slot = NO_SLOT
        lowest = max(depth - sequence.sampling.has_stop_strings, 1)
        for place, slot in list(sequence.spares):
            if lowest <= place <= depth and self._can_save(digest := sequence.digests[place - 1]):
                sequence.spares.remove((place, slot))
                sequence.last_checkpoint = Checkpoint(digest, place, slot, sequence.last_checkpoint)
                self.pool.offer_checkpoint(sequence.last_checkpoint)

    def _can_save(self, digest: bytes) -> bool:
        return digest in self.pool.page_of and digest not in self.pool.checkpoints

    def _has_room_for_state(self) -> bool:
        return self.pool.available >= self.pool.state_pages

    def _drop_spares(self, sequence: Sequence) -> None:
        self._with_spares.pop(sequence, None)
        while sequence.spares:
            self.pool.release_slot(sequence.spares.pop()[1])
