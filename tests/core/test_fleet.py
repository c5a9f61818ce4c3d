"""The index, the load books and placement, which `Fleet` ties together."""

from itertools import takewhile

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from breakeven_core.fleet import Fleet, Job, Replica
from breakeven_core.index import EngineIndex, Match
from breakeven_core.placement import Candidate, choose, request_cap
from breakeven_core.protocol import CacheEvent, EngineLoad
from breakeven_core.restoring import Restore
from tests.support.scripted_engine import COST, ScriptedEngine

STATE = ScriptedEngine().state
NO_HIT = Restore(Match())
paths = st.lists(st.integers(0, 2), min_size=1, max_size=6)


def keys_of(path):
    return [hash(tuple(path[: end + 1])) & ~1 for end in range(len(path))]


def job_of(path):
    return Job(16 * len(path) + 1, lambda layout: keys_of(path))


def event(sequence=0, *, load=None, boot_id=STATE.boot_id, **change):
    state = msgspec.structs.replace(STATE, boot_id=boot_id, load=load or EngineLoad())
    return CacheEvent(sequence, state, snapshot=not sequence, **change)


def replicas_of(count):
    replicas = [Replica(f"engine-{number}") for number in range(count)]
    for replica in replicas:
        replica.apply(event(), 0)
    return replicas


@settings(derandomize=True, deadline=None)
@given(st.lists(paths, max_size=30))
def test_the_index_predicts_what_a_small_lru_cache_hits(prompts):
    engine, index = ScriptedEngine(capacity_blocks=8, boot_id=STATE.boot_id), EngineIndex()
    engine.publish_bytes = lambda data: index.apply(msgspec.msgpack.decode(data, type=CacheEvent))
    engine.publish(snapshot=True)
    for keys in map(keys_of, prompts):
        hit = len(list(takewhile(engine.cache.__contains__, keys)))
        assert index.match(keys, len(keys)) == (hit, hit)
        engine._store(keys, [])


def test_a_change_counts_only_in_order_and_from_the_same_boot():
    index = EngineIndex()
    assert not index.apply(event(1, stored=[2]))
    assert index.apply(event(0, stored=[4]))
    assert not index.apply(event(2, stored=[6]))
    assert not index.apply(event(1, stored=[8], boot_id="new"))
    assert index.apply(event(1, stored=[10]))
    assert [key for key in range(12) if key in index] == [4, 10]


def test_a_failed_request_takes_back_only_its_own_promise():
    fleet, replicas = Fleet(), replicas_of(1)
    first, second = [fleet.book(job_of(path), replicas, 0) for path in ([1, 1, 1], [1, 1, 2])]
    fleet.cancel(first)
    assert (first.predicted_tokens, second.predicted_tokens) == (0, 32)
    assert replicas[0].index.match(keys_of([1, 1, 1]), 3).matched == 2


@settings(derandomize=True, deadline=None)
@given(st.integers(1, 9), st.lists(paths | st.booleans(), max_size=80))
def test_no_engine_passes_its_cap_and_the_books_return_to_zero(engines, steps):
    fleet, replicas, bookings = Fleet(), replicas_of(engines), []
    for step in [*steps, *[True] * len(steps)]:
        if isinstance(step, list):
            bookings.append(fleet.book(job_of([0] * 500 + step), replicas, 0))
            assert bookings[-1].replica.open_requests <= request_cap(len(bookings), engines)
        elif bookings:
            booking = bookings.pop(0)
            if step:
                fleet.finish(booking, [*booking.job.keys(STATE.layout), 2], 20)
            fleet.cancel(booking)
    for replica in replicas:
        replica.apply(event(1), 0)
        replica.apply(event(2), 0)
        assert replica.candidate(NO_HIT, 0, 0)[:4] == (0, 0, 0, 0)
        assert not replica.index._promised


def test_a_late_report_of_our_own_finished_request_is_not_taken_for_load():
    fleet, replicas = Fleet(), replicas_of(4)
    first = fleet.book(job_of([1]), replicas, 0)
    fleet.finish(first, keys_of([1]), 1)
    first.replica.apply(event(1, load=EngineLoad(running=1, prefill_seconds=1)), 0)
    assert fleet.book(job_of([1]), replicas, 0).replica is first.replica


def test_the_end_of_our_requests_does_not_hide_another_routers():
    fleet, [replica] = Fleet(), replicas_of(1)
    bookings = [fleet.book(job_of([1]), [replica], 0) for _ in range(3)]
    replica.apply(event(1, load=EngineLoad(running=5)), 0)
    for booking in bookings:
        fleet.cancel(booking)
    replica.apply(event(2, load=EngineLoad(running=2)), 0)
    assert replica.candidate(NO_HIT, 0, 0).requests == 2


def test_a_hit_wins_until_the_queue_before_it_costs_more_than_it_saves():
    def winner(queue_seconds, shared):
        warm, cold = Candidate(8000, 1, 100, queue_seconds, 1), Candidate(0, 1, 100, 0, 0)
        return choose([warm, cold], 8100, 1, COST, shared=shared)

    saved = 2 * COST.prefill(0, 8000)  # for the request itself and the one beside it
    assert (winner(0.9 * saved, True), winner(1.1 * saved, True)) == (0, 1)
    # A conversation is slower to leave, as nobody else gains from a second copy of it.
    assert (winner(2 * saved, False), winner(4 * saved, False)) == (0, 1)


def test_a_report_made_before_our_requests_arrived_does_not_erase_their_prefill():
    fleet, [replica] = Fleet(), replicas_of(1)
    for number in range(3):
        fleet.book(Job(8000, lambda layout, number=number: keys_of([number] * 500)), [replica], 0)
    replica.apply(event(1, load=EngineLoad(running=1, prefill_seconds=0.1)), 0)
    queue = replica.candidate(NO_HIT, 0, 0).queue_seconds
    assert queue == pytest.approx(0.1 + 2 * COST.prefill(0, 8000))
    assert replica.queued_requests == 2


def test_a_new_engine_in_a_busy_fleet_is_filled_no_faster_than_it_prefills():
    fleet, (new, *busy) = Fleet(), replicas_of(8)
    for replica in busy:
        replica.apply(event(1, load=EngineLoad(running=100, context_tokens=300_000)), 0)
    for number in range(80):
        keys = [2 * (1000 * number + block) for block in range(500)]
        fleet.book(Job(8001, lambda layout, keys=keys: keys), [new, *busy], 0)
    assert max(replica.open_requests for replica in busy) <= new.open_requests <= 16


def test_a_long_reply_avoids_a_full_batch_that_a_short_one_joins():
    crowded, quiet = Candidate(2000, 30, 300_000, 0, 0), Candidate(0, 2, 4000, 0, 1)
    assert [choose([crowded, quiet], 2100, tokens, COST) for tokens in (1, 1000)] == [0, 1]


def homes_of(prompts, capacity_blocks):
    """Where each prompt goes when they come one at a time to four engines."""
    fleet, replicas, engines = Fleet(), [Replica(str(n)) for n in range(4)], {}
    for replica in replicas:
        engine = engines[replica] = ScriptedEngine(capacity_blocks=capacity_blocks)
        engine.publish_bytes = lambda data, replica=replica: replica.apply(
            msgspec.msgpack.decode(data, type=CacheEvent), 0
        )
        engine.publish(snapshot=True)
    for path in prompts:
        booking = fleet.book(job_of(path), replicas, 0)
        engines[booking.replica]._store(keys_of(path), [])
        fleet.finish(booking, keys_of(path), 1)
        yield booking.replica.name


def test_a_system_prompt_keeps_a_quiet_fleet_on_one_engine_only_while_its_cache_has_room():
    prompts = [[0] * 20 + [number] * 5 for number in range(1, 200)]
    assert len(set(homes_of(prompts, capacity_blocks=2000))) == 1
    homes = list(homes_of(prompts, capacity_blocks=100))
    assert all(40 <= homes.count(name) <= 60 for name in "0123")


def test_one_long_conversation_stays_although_it_fills_its_engine():
    turns = [[0] * length for length in range(5, 130, 5)]
    assert len(set(homes_of(turns, capacity_blocks=100))) == 1


def test_of_two_engines_one_does_not_stand_idle_beside_a_hot_prefix():
    fleet, replicas = Fleet(), replicas_of(2)
    for number in range(64):
        keys = keys_of([0] * 125 + [number])
        fleet.book(Job(16 * 126 + 1, lambda layout, keys=keys: keys, (), 32), replicas, 0)
    assert all(24 <= replica.open_requests <= 40 for replica in replicas)
