"""An engine over a device that only checks who reads what.

The fake model's KV for a token is a hash of the whole prefix, and so is its recurrent state. Any
read of a wrong, stale or unwritten page therefore fails at once.
"""

import copy
from types import SimpleNamespace

import numpy as np

from breakeven_core.cost import CostModel
from breakeven_core.hashing import as_tokens
from breakeven_core.protocol import CacheLayout
from breakeven_engine.cache import PrefixCache
from breakeven_engine.engine import Engine, StepResult
from breakeven_engine.messages import Sampling, Submit
from breakeven_engine.scheduler import Scheduler
from breakeven_engine.tiers.host import HostTier
from breakeven_engine.tiers.stack import TierStack
from breakeven_engine.tiers.stored import StoredTier

BLOCK = 4
STOP = 0


def next_token(salt, tokens):
    return hash((len(salt), *tokens)) % 23


class FakeRunner:
    description, graphs = "fake", 0

    def __init__(self, overlaps, hybrid):
        self.overlaps, self._hybrid = overlaps, hybrid
        self.pages, self._slots, self._sampled = {}, {}, {}
        self.computed_tokens = 0
        self.pinned = []

    def launch(self, plan):
        self._slots.update(plan.new_slots)
        chunks = [*plan.decodes, *plan.prefills]
        known = {chunk: self._tokens(chunk) for chunk in chunks}
        for chunk in chunks:
            self._write_kv(chunk, known[chunk])
        for chunk in chunks:
            self._read(chunk, known[chunk])
        written = [slot for chunk in chunks for slot in self._write_states(chunk, known[chunk])]
        assert len(set(written)) == len(written)
        for chunk in chunks:  # on a device, no write may race with another sequence's read
            assert chunk.source_slot == chunk.sequence.slot or chunk.source_slot not in written
        self._sampled = {
            chunk.sequence: next_token(chunk.sequence.salt, known[chunk])
            for chunk in chunks
            if chunk.samples
        }
        self.computed_tokens += sum(chunk.end - chunk.start for chunk in chunks)
        result = StepResult(list(self._sampled.values()), None, {}, 0.01, 0.001)
        return SimpleNamespace(result=lambda: result)

    def _content(self, sequence, tokens):
        return "" if tokens == self.pinned[: len(tokens)] else sequence.salt, tokens

    def _tokens(self, chunk):
        tokens = list(chunk.sequence.tokens[: chunk.end])
        return tokens if len(tokens) == chunk.end else [*tokens, self._sampled[chunk.sequence]]

    def _write_kv(self, chunk, tokens):
        sequence = chunk.sequence
        for position in range(max(chunk.start, sequence.shared_tokens), chunk.end):
            page = self.pages.setdefault(sequence.pages[position // BLOCK], {})
            page.pop("state", None)
            page[position % BLOCK] = self._content(sequence, tokens[: position + 1])

    def _read(self, chunk, tokens):
        sequence = chunk.sequence
        for position in range(chunk.end):
            page = self.pages[sequence.pages[position // BLOCK]]
            assert page[position % BLOCK] == self._content(sequence, tokens[: position + 1])
        if self._hybrid and chunk.start:
            for page in self._slots[chunk.source_slot]:
                assert self.pages[page] == {"state": self._content(sequence, tokens[: chunk.start])}
        else:
            assert chunk.source_slot < 0

    def _write_states(self, chunk, tokens):
        saves = [*(chunk.saves or ()), (chunk.end, chunk.sequence.slot)] if self._hybrid else []
        for position, slot in saves:
            assert chunk.start < position <= chunk.end
            for page in self._slots[slot]:
                self.pages[page] = {"state": self._content(chunk.sequence, tokens[:position])}
        return [slot for _, slot in saves]


def fake_engine(pages, state_pages=0, *, overlaps=False, budget=64, rows=8, caching=True):
    cache = PrefixCache(CacheLayout("seed", BLOCK, pages, state_pages, 8), caching)
    runner = FakeRunner(overlaps, state_pages > 0)
    return Engine(Scheduler(cache, rows, budget), runner, (pages - state_pages) * BLOCK)


def submit(engine, number, prompt, max_tokens=1, salt="", points=(), stops=frozenset()):
    sampling = Sampling(max_tokens, stop_tokens=stops, has_stop_strings=max_tokens % 2 == 1)
    engine.submit(Submit(number, as_tokens(prompt).tobytes(), sampling, salt, points))


def hit(engine, prompt, **options):
    submit(engine, 0, prompt, **options)
    outputs = []
    while engine.busy:
        outputs += engine.step()
    return outputs[0].cached_tokens


class FakeMover:
    """A page's bytes are its number in a list of contents. Copies end after a few looks."""

    staging_pages, host_time_worth = 5, 0.0

    def __init__(self, runner, contents):
        self._runner, self._contents = runner, contents

    def buffer(self, pages):
        return np.full((pages, 8), 255, np.uint8)

    arena = buffer

    def to_host(self, pages, buffer, rows):
        for page, row in zip(pages, rows, strict=True):
            buffer[row].view(np.int64)[0] = len(self._contents)
            self._contents.append(copy.copy(self._runner.pages[page]))
        return self._copy()

    def to_device(self, buffer, rows, pages):
        for page, row in zip(pages, rows, strict=True):
            self._runner.pages[page] = copy.copy(self._contents[buffer[row].view(np.int64)[0]])
        return self._copy()

    def _copy(self):
        looks = iter([False, False])
        return SimpleNamespace(done=lambda: next(looks, True), wait=int, seconds=float)


def add_tiers(engine, host_pages=0, stores=None, contents=None, token_seconds=10.0):
    """Engines that share stores must share `contents` too. Returns the tiers by name."""
    cache, layout = engine.cache, engine.cache.layout
    mover = FakeMover(engine.runner, [] if contents is None else contents)
    host = HostTier(layout, mover, host_pages) if host_pages else None
    stored = [StoredTier(name, layout, mover, each, "") for name, each in (stores or {}).items()]
    cost = CostModel(0, token_seconds, 0, 0, 0)
    cache.pool.lower = TierStack(cache, host, stored, lambda: cost, threads_compete=True)
    return {tier.state.name: tier for tier in (host, *stored) if tier}
