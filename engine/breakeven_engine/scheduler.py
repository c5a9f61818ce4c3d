"""Which tokens each step computes. It touches no tensor and no clock.

There is no prefill or decode phase: in arrival order, each request's computed tokens catch up
with its known ones, under one token budget. When memory runs out, the youngest request yields.
"""

from collections import deque

from breakeven_engine.cache import PrefixCache
from breakeven_engine.sequence import Chunk, Plan, Sequence, SharedPrefix
from breakeven_engine.sharing import shared_prefixes


class Scheduler:
    def __init__(
        self,
        cache: PrefixCache,
        max_sequences: int,
        token_budget: int,
        least_shared_saving: int | None = None,
    ) -> None:
        """Decodes read shared pages once where that saves `least_shared_saving` tokens or more."""
        self.cache = cache
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []
        self.preemptions = 0
        self.least_shared_saving = least_shared_saving
        self.token_budget = token_budget
        self._grouped: list[Sequence] = []
        self._groups: list[SharedPrefix] = []
        self._free_rows = list(range(min(max_sequences, token_budget)))

    def add(self, sequence: Sequence) -> None:
        self.waiting.append(sequence)

    def set_caching(self, enabled: bool) -> None:
        self.cache.switch(enabled, [*self.running, *self.waiting])

    def plan(self) -> Plan | None:
        plan = Plan([], [], {})
        preemptions = self.preemptions
        budget = self.token_budget
        for sequence in self.running:  # preemption shortens this list from its end
            if sequence.output_tokens + sequence.pending >= sequence.sampling.max_tokens:
                continue
            if budget and sequence.ready and self._make_room(sequence):
                budget -= self._advance(plan, sequence, budget, sequence.slot)

        if self.preemptions == preemptions:
            self._admit(plan, budget)
        self.cache.save_states(plan.decodes, plan.prefills)
        plan.shared = self._shared_prefixes(plan.decodes)
        if not (plan.decodes or plan.prefills):
            return None
        plan.new_slots, self.cache.pool.new_slots = self.cache.pool.new_slots, {}
        return plan

    def record(self, sequence: Sequence, token: int) -> str | None:
        """Takes a sampled token. Returns the finish reason if it is the last."""
        sequence.pending -= 1
        sequence.tokens.append(token)
        if token in sequence.sampling.stop_tokens:
            reason = "stop"
        elif sequence.output_tokens >= sequence.sampling.max_tokens:
            reason = "length"
        else:
            return None
        self.finish(sequence, keep=True)
        return reason

    def finish(self, sequence: Sequence, *, keep: bool) -> None:
        sequence.finished = True
        if sequence.row < 0:
            self.waiting.remove(sequence)
        else:
            self.running.remove(sequence)
            self._release(sequence, keep=keep)

    def _admit(self, plan: Plan, budget: int) -> None:
        """One that is not ready keeps its place in the queue, and a row, while others go ahead."""
        place = 0
        while budget and place < min(len(self.waiting), len(self._free_rows)):
            sequence = self.waiting[place]
            follower = self.waiting[place + 1] if place + 1 < len(self.waiting) else None
            source_slot = self.cache.admit(sequence, follower) if sequence.ready else None
            if source_slot is None:
                if sequence.ready:
                    return
                place += 1
                continue
            del self.waiting[place]
            sequence.row = self._free_rows.pop()
            if sequence.cached_tokens is None:
                sequence.cached_tokens = sequence.computed
            self.running.append(sequence)
            budget -= self._advance(plan, sequence, budget, source_slot)

    def _make_room(self, sequence: Sequence) -> bool:
        while not self.cache.grow(sequence, len(sequence.tokens) + sequence.pending):
            youngest = self.running.pop()
            self._release(youngest, keep=True)
            self.waiting.appendleft(youngest)
            self.preemptions += 1
            if youngest is sequence:
                return False
        return True

    def _advance(self, plan: Plan, sequence: Sequence, budget: int, source_slot: int) -> int:
        start, known = sequence.computed, len(sequence.tokens) + sequence.pending
        end = sequence.computed = min(known, start + budget)
        samples = end == known
        # A decode has a state of its own to go on from; a resumed request borrows one.
        decodes = start >= sequence.prompt_tokens and known - start == 1
        decodes = decodes and source_slot == sequence.slot
        chunk = Chunk(sequence, start, end, samples, source_slot)
        sequence.pending += samples
        if decodes:
            plan.decodes.append(chunk)
        else:
            plan.prefills.append(chunk)
            self.cache.publish(sequence, end)
        return end - start

    def _shared_prefixes(self, decodes: list[Chunk]) -> list[SharedPrefix]:
        if self.least_shared_saving is None or not self.cache.enabled or len(decodes) < 2:
            return []
        with self.cache.meter:
            sequences = [chunk.sequence for chunk in decodes]
            if sequences != self._grouped:
                size = self.cache.layout.block_size
                self._groups = shared_prefixes(sequences, size, self.least_shared_saving)
                self._grouped = sequences
        return self._groups

    def _release(self, sequence: Sequence, *, keep: bool) -> None:
        self.cache.release(sequence, keep=keep)
        self._free_rows.append(sequence.row)
        sequence.row, sequence.counted = -1, False
        self._grouped = []
