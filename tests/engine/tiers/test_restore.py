"""When tiers are read and written, over the device that checks every read."""

import threading
import time

import pytest

from breakeven_engine.tiers import calls
from breakeven_engine.tiers.worth import ALLOWANCE_SECONDS
from tests.engine.fake_device import BLOCK, add_tiers, fake_engine, hit, submit
from tests.engine.tiers.memory_store import MemoryStore, threads_inline

HYBRID_OR_NOT = pytest.mark.parametrize("state_pages", [0, 2])


def prompt(number, blocks=8):
    return [number] * (blocks * BLOCK) + [1]


def with_store(store, contents=None, pages=12, state_pages=0, **options):
    engine = fake_engine(pages + 2 * state_pages, state_pages)
    with threads_inline():
        return engine, add_tiers(engine, stores={"disk": store}, contents=contents, **options)


def drain(engine):
    outputs = []
    while engine.busy:
        outputs += engine.step()
    return outputs


@HYBRID_OR_NOT
def test_the_host_tier_adds_its_size_to_the_device_cache(state_pages):
    each = 8 + state_pages
    engine = fake_engine(3 * each + state_pages + 1, state_pages)
    host = add_tiers(engine, host_pages=4 * each)["host"]
    for expected in (0, 32, 32):
        assert [hit(engine, prompt(number)) for number in range(5)] == [expected] * 5
    assert host.state.hit_tokens > 0


@HYBRID_OR_NOT
def test_a_burst_on_a_stored_prefix_reads_it_once_and_computes_none_of_it(state_pages):
    store, contents = MemoryStore(), []
    hit(with_store(store, contents, state_pages=state_pages)[0], prompt(1))
    engine, tiers = with_store(store, contents, pages=60, state_pages=state_pages)
    for number in range(6):
        submit(engine, number, prompt(1))
    assert [output.cached_tokens for output in drain(engine)] == [32] * 6
    assert (tiers["disk"].state.hit_tokens, engine.runner.computed_tokens) == (32, 6)


def test_one_hit_may_span_the_device_the_host_and_a_store():
    engine, tiers = with_store(MemoryStore(), pages=12, host_pages=3)
    hit(engine, prompt(1))
    hit(engine, prompt(2, blocks=8)[:-1] + [2] * 5)
    assert hit(engine, prompt(1)) == 32
    near, far = tiers["host"].state.hit_tokens, tiers["disk"].state.hit_tokens
    assert near > 0 and far > 0 and near + far < 32


def test_a_tier_slower_than_recomputing_is_skipped_and_tried_again_later():
    engine, tiers = with_store(MemoryStore(), token_seconds=1)
    for number in (1, 2):
        hit(engine, prompt(number, blocks=11))
    tiers["disk"].worth.measured(1000, 1000 * BLOCK * 1.2)
    hits = [hit(engine, prompt(1 + turn % 2, blocks=11)) for turn in range(14)]
    assert hits[:8] == [0] * 8
    assert hits[-2:] == [44, 44]


def test_writing_stops_without_hits_and_resumes_when_it_would_have_paid():
    store = MemoryStore()
    engine, tiers = with_store(store, pages=70)
    tiers["disk"].worth.spent(1.2 * ALLOWANCE_SECONDS)
    for number in (1, 2, 3):
        hit(engine, prompt(number, blocks=64))
    assert not store.values and not engine.state().tiers[0].writing
    assert hit(engine, prompt(1, blocks=64)) < 32
    assert engine.state().tiers[0].writing
    hit(engine, prompt(2, blocks=64))
    assert hit(engine, prompt(1, blocks=64)) == 64 * BLOCK


@HYBRID_OR_NOT
def test_a_prefix_seen_twice_is_written_even_while_others_are_not(state_pages):
    store, contents = MemoryStore(), []
    engine, tiers = with_store(store, contents, pages=40, state_pages=state_pages)
    tiers["disk"].worth.spent(1.2 * ALLOWANCE_SECONDS)
    for number in (1, 2, 1):
        hit(engine, prompt(number))
    fresh, _ = with_store(store, contents, state_pages=state_pages)
    assert [hit(fresh, prompt(number)) for number in (1, 2)] == [32, 0]


def test_with_caching_off_no_tier_is_read_or_written():
    store = MemoryStore()
    engine, _ = with_store(store, host_pages=50)
    hit(engine, prompt(1))
    before = set(store.values)
    engine.scheduler.set_caching(False)
    assert [hit(engine, prompt(number)) for number in (1, 2, 2)] == [0, 0, 0]
    assert set(store.values) == before
    engine.scheduler.set_caching(True)
    assert hit(engine, prompt(1)) == 32


@pytest.mark.parametrize("stalls_in", ["count", "read"])
def test_others_go_ahead_of_a_request_whose_store_hangs_and_it_gets_a_miss(stalls_in, monkeypatch):
    monkeypatch.setattr(calls, "STALL_SECONDS", 0.5)
    store, contents, released = MemoryStore(), [], threading.Event()
    hit(with_store(store, contents)[0], prompt(1))
    works = getattr(store, stalls_in)
    setattr(store, stalls_in, lambda *arguments: released.wait() and works(*arguments))
    engine = fake_engine(40)
    add_tiers(engine, stores={"shared": store}, contents=contents, token_seconds=1e-3)
    try:
        submit(engine, 0, prompt(1))
        submit(engine, 1, [7])
        outputs = []
        while len(outputs) < 2:
            outputs += engine.step()
            time.sleep(0.001)
        assert [(output.id, output.cached_tokens) for output in outputs] == [(1, 0), (0, 0)]
    finally:
        released.set()
    assert hit(engine, prompt(1)) == 32  # what arrives late overwrites nothing
    assert engine.cache.pool.in_use == 0


def test_any_error_of_a_store_costs_only_a_miss():
    store = MemoryStore()
    store.count = store.refresh = lambda _: {}["used_memory"]
    engine, tiers = with_store(store)
    assert hit(engine, prompt(1)) == 0
    assert tiers["disk"].state.failures == 2


def test_one_very_slow_read_does_not_shut_a_tier_out():
    engine, tiers = with_store(MemoryStore(), token_seconds=1)
    tiers["disk"].worth.measured(1, 1e6)
    hits = [hit(engine, prompt(1 + turn % 2, blocks=11)) for turn in range(60)]
    assert hits[-2:] == [44, 44]
