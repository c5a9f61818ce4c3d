"""Properties of the scheduler, the cache and its tiers, over a device that checks every read."""

from types import SimpleNamespace

from hypothesis import given, settings
from hypothesis import strategies as st

from breakeven_core.hashing import as_tokens, checkpoint_key
from breakeven_engine.pins import pinned_paths, with_pins
from tests.engine.fake_device import BLOCK, STOP, add_tiers, fake_engine, hit, next_token, submit
from tests.engine.tiers.memory_store import MemoryStore, threads_inline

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
    st.tuples(st.just("store"), st.sampled_from(["well", "well", "dead", "flush", "lose one"])),
)


@settings(max_examples=900, derandomize=True, deadline=None, database=None)
@given(
    st.lists(actions, min_size=10, max_size=50),
    st.integers(12, 40),
    st.sampled_from([0, 1, 3]),
    st.booleans(),
    st.sampled_from([3, 9, 64]),
    st.sets(st.sampled_from(["host", "disk", "pin"])),
)
def test_any_history_gives_right_replies_true_events_and_no_leak(
    history, kv_pages, state_pages, overlaps, budget, extras
):
    engine = fake_engine(kv_pages + state_pages, state_pages, overlaps=overlaps, budget=budget)
    pool, requests, stopped, mirror = engine.cache.pool, [], set(), set()
    store = MemoryStore()
    with threads_inline():
        tiers = add_tiers(
            engine, 20 * ("host" in extras), {"disk": store} if "disk" in extras else {}
        )
    mirrors = {name: set() for name in tiers}
    if "pin" in extras:
        engine.runner.pinned = [1] * 2 * BLOCK
        paths = pinned_paths([as_tokens(engine.runner.pinned)], "seed", BLOCK)
        engine.cache.layout = with_pins(engine.cache.layout, paths)
        engine.max_model_len -= pool.pin(paths) * BLOCK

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
        for name, change in changes.tiers.items():
            mirrors[name] = mirrors[name].union(change.stored).difference(change.removed)
        if engine.cache.enabled:
            assert mirrors == {name: set(tier.keys()) for name, tier in tiers.items()}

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
                mirrors.get("host", set()).clear()
        elif kind == "store":
            store.suffer(arguments[0])
    for _ in range(3000):
        if engine.busy:
            step()

    assert all(request.done or number in stopped for number, request in enumerate(requests))
    assert not engine.busy and pool.in_use == 0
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
