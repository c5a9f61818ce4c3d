"""Properties of the scheduler and cache, over a device that only checks who reads what.

The fake model's KV for a token is a hash of the whole prefix, and so is its recurrent state. Any
read of a wrong, stale or unwritten page therefore fails at once.
"""

from types import SimpleNamespace

from hypothesis import given, settings
from hypothesis import strategies as st

from breakeven_core.hashing import as_tokens, checkpoint_key
from breakeven_core.protocol import CacheLayout
from breakeven_engine.cache import PrefixCache
from breakeven_engine.engine import Engine, StepResult
from breakeven_engine.messages import Sampling, Submit
from breakeven_engine.scheduler import Scheduler

BLOCK = 4
STOP = 0


def next_token(salt, tokens):
    return hash((len(salt), *tokens)) % 23


class FakeRunner:
    description, graphs = "fake", 0

    def __init__(self, overlaps, hybrid):
        self.overlaps, self._hybrid = overlaps, hybrid
        self._pages, self._slots, self._sampled = {}, {}, {}
        self.computed_tokens = 0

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

    def _tokens(self, chunk):
        tokens = list(chunk.sequence.tokens[: chunk.end])
        return tokens if len(tokens) == chunk.end else [*tokens, self._sampled[chunk.sequence]]

    def _write_kv(self, chunk, tokens):
        sequence = chunk.sequence
        for position in range(max(chunk.start, sequence.shared_tokens), chunk.end):
            page = self._pages.setdefault(sequence.pages[position // BLOCK], {})
            page.pop("state", None)
            page[position % BLOCK] = sequence.salt, tokens[: position + 1]

    def _read(self, chunk, tokens):
        sequence = chunk.sequence
        for position in range(chunk.end):
            page = self._pages[sequence.pages[position // BLOCK]]
            assert page[position % BLOCK] == (sequence.salt, tokens[: position + 1])
        if self._hybrid and chunk.start:
            for page in self._slots[chunk.source_slot]:
                assert self._pages[page] == {"state": (sequence.salt, tokens[: chunk.start])}
        else:
            assert chunk.source_slot < 0

    def _write_states(self, chunk, tokens):
        saves = [*(chunk.saves or ()), (chunk.end, chunk.sequence.slot)] if self._hybrid else []
        for position, slot in saves:
            assert chunk.start < position <= chunk.end
            for page in self._slots[slot]:
                self._pages[page] = {"state": (chunk.sequence.salt, tokens[:position])}
        return [slot for _, slot in saves]


def fake_engine(pages, state_pages=0, *, overlaps=False, budget=64, rows=8, caching=True):
    cache = PrefixCache(CacheLayout("seed", BLOCK, pages, state_pages), caching)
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


prompts = st.builds(
    lambda stem, length, tail: [stem] * length + tail,
    st.integers(1, 2),
    st.integers(1, 24),
    st.lists(st.integers(1, 2), max_size=8),
)
actions = st.one_of(
    st.tuples(st.just("submit"), prompts, st.integers(1, 16), st.sampled_from(["", "", "a"])),
    st.tuples(st.just("submit"), prompts, st.integers(1, 16), st.just("")),
    st.tuples(st.just("continue"), st.integers(0, 50)),
    st.tuples(st.just("step"), st.integers(1, 8)),
    st.tuples(st.just("step"), st.integers(1, 20)),
    st.tuples(st.just("stop"), st.integers(0, 50), st.booleans()),
    st.tuples(st.just("toggle"), st.sampled_from([True, True, False])),
)


@settings(max_examples=600, derandomize=True, deadline=None, database=None)
@given(
    st.lists(actions, min_size=10, max_size=50),
    st.integers(12, 40),
    st.sampled_from([0, 1, 3]),
    st.booleans(),
    st.sampled_from([3, 9, 64]),
)
def test_any_history_gives_right_replies_true_events_and_no_leak(
    history, kv_pages, state_pages, overlaps, budget
):
    engine = fake_engine(kv_pages + state_pages, state_pages, overlaps=overlaps, budget=budget)
    pool, requests, stopped, mirror = engine.cache.pool, [], set(), set()

    def add(prompt, max_tokens, salt):
        prompt = prompt[: engine.max_model_len - max_tokens]
        submit(engine, len(requests), prompt, max_tokens, salt, (9,), frozenset([STOP]))
        requests.append(SimpleNamespace(tokens=list(prompt), salt=salt, done=False))

    def step():
        for output in engine.step():
            request = requests[output.id]
            assert output.id not in stopped and not request.done
            assert output.token == next_token(request.salt, request.tokens)
            request.tokens.append(output.token)
            request.done = output.finish_reason is not None
        changes = engine.changes()
        mirror.update(changes.stored)
        mirror.difference_update(changes.removed)
        assert mirror == set(pool.keys())
        assert all(key - 1 in mirror for key in mirror if key == checkpoint_key(key))

    for kind, *arguments in history:
        if kind == "submit":
            add(*arguments)
        elif kind == "continue" and requests:
            earlier = requests[arguments[0] % len(requests)]
            add([*earlier.tokens, 1], 4, earlier.salt)
        elif kind == "step":
            for _ in range(arguments[0]):
                step()
        elif kind == "stop" and requests:
            stopped.add(number := arguments[0] % len(requests))
            engine.stop(number, 1 if arguments[1] else None)
        elif kind == "toggle":
            engine.scheduler.set_caching(arguments[0])
            if not arguments[0]:
                mirror.clear()
    for _ in range(3000):
        if engine.busy:
            step()

    assert all(request.done or number in stopped for number, request in enumerate(requests))
    assert pool.available == pool.capacity
    engine.scheduler.set_caching(False)
    assert sorted(pool.take_pages(pool.free)) == list(range(pool.capacity))


@settings(max_examples=100, derandomize=True, deadline=None, database=None)
@given(
    st.lists(prompts, max_size=12), st.lists(prompts, min_size=8, max_size=8), st.integers(14, 60)
)
def test_cached_states_never_lower_how_many_requests_run(earlier, burst, pages):
    def running(caching):
        """A salt each, so that requests hit earlier ones but share no memory with each other."""
        engine = fake_engine(pages, state_pages=3, caching=caching)
        for number, prompt in enumerate(earlier):
            hit(engine, prompt, max_tokens=6, points=(9,), salt=str(number % 8))
        counts = []
        for number, prompt in enumerate(burst):
            submit(engine, number, prompt, max_tokens=12, salt=str(number))
            engine.step()
            if engine.scheduler.preemptions:
                break
            counts.append(len(engine.scheduler.running))
        return counts

    assert running(caching=True) == running(caching=False)


def test_eviction_takes_the_leaves_of_the_least_recent_prompt():
    engine = fake_engine(pages=12)
    old, recent = [1] * 17, [2] * 17
    for prompt in (recent, old, recent, [3] * 24):
        hit(engine, prompt)
    assert hit(engine, recent) == 16
    assert 0 < hit(engine, old) < 16


def test_a_checkpoint_that_saves_more_outlives_a_newer_one_that_saves_little():
    engine = fake_engine(pages=100, state_pages=16, budget=512)
    long, short = [1] * 129, [2] * 5
    for prompt in (long, short, [3] * 5, [4] * 9):
        hit(engine, prompt)
    assert hit(engine, long) == 128
    assert hit(engine, short) == 0


def test_with_caching_off_nothing_is_hashed_timed_or_announced():
    engine = fake_engine(pages=40, state_pages=2, caching=False)
    assert [hit(engine, [1] * 30, max_tokens=9) for _ in range(2)] == [0, 0]
    assert (engine.cache.meter.seconds, engine.counters.taxed_seconds) == (0, 0)
    assert not engine.changes().stored


def test_a_filled_cache_evicts_from_the_first_request_and_still_hits():
    engine = fake_engine(pages=40)
    engine.cache.fill()
    assert (engine.cache.pool.free, engine.cache.pool.available) == (0, 40)
    assert [hit(engine, [1] * 30) for _ in range(2)] == [0, 28]
    assert 0 < engine.counters.cache_seconds < engine.counters.taxed_seconds


def test_with_overlap_the_next_prompt_finds_its_pages_evicted_already():
    engine = fake_engine(pages=1280, overlaps=True)
    engine.cache.fill()
    for number in range(1, 6):
        assert engine.cache.pool.free >= 10
        hit(engine, [number] * 30)
    assert hit(engine, [1] * 30) == 28
