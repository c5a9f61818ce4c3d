"""Hits in the tiers below the device, as the router and the shadow fleet see them."""

import numpy as np
import pytest
from msgspec.structs import replace

from breakeven_core.fleet import Fleet, Job, Replica
from breakeven_core.hashing import checkpoint_key
from breakeven_core.ledger import price
from breakeven_core.protocol import CacheEvent, CacheLayout, TierChange, TierState
from breakeven_core.restoring import pooled_layout
from breakeven_core.shadow_fleet import ShadowFleet
from tests.support.scripted_engine import COST, ScriptedEngine
from tests.support.traffic import fresh_keys, served

KEYS = list(range(2, 2002, 2))
JOB = Job(16 * len(KEYS) + 1, lambda layout: KEYS)
BLOCK_SECONDS = COST.prefill(0, 16 * len(KEYS)) / len(KEYS)
HOST, DISK, SHARED = (
    TierState(name, 4000, read_seconds_per_block=share * BLOCK_SECONDS)
    for name, share in (("host", 0.1), ("disk", 0.3), ("shared", 0.5))
)
SLOW_DISK = replace(DISK, read_seconds_per_block=1.5 * BLOCK_SECONDS)


class Engine(Replica):
    def __init__(self, name="", tiers=(HOST, DISK, SHARED), checkpoint_blocks=0, **stored):
        super().__init__(name)
        self.script = ScriptedEngine(tiers=list(tiers), checkpoint_blocks=checkpoint_blocks)
        self.tell("stored", snapshot=True, **stored)

    def tell(self, verb, *, snapshot=False, device=(), **tiers):
        self.script.sequence += 1
        changes = {name: TierChange(**{verb: keys}) for name, keys in tiers.items()}
        head = self.script.sequence, self.script.state, snapshot
        assert self.apply(CacheEvent(*head, **{verb: list(device)}, tiers=changes), 0)


def place(*engines):
    """The chosen engine's name, and the blocks that it is expected to hit."""
    fleet = Fleet()
    fleet.cancel(booking := fleet.book(JOB, engines, 0))
    return booking.replica.name, booking.predicted_tokens // 16


def states(*places):
    return [checkpoint_key(KEYS[place - 1]) for place in places]


@pytest.mark.parametrize(
    ("first", "last"), [("device", "disk"), ("disk", "device"), ("host", "shared")]
)
def test_a_block_in_two_tiers_keeps_its_credit_until_both_have_lost_it(first, last):
    engine = Engine(**{first: KEYS, last: KEYS})
    engine.tell("removed", **{first: KEYS})
    assert place(engine) == ("", 1000)
    engine.tell("removed", **{last: KEYS[400:]})
    assert place(engine) == ("", 400)


def test_a_hit_starts_on_the_device_and_goes_on_through_the_tiers():
    engine = Engine(device=KEYS[:100], host=KEYS[100:300], disk=KEYS[:700])
    booking = Fleet().book(JOB, [engine], 0)
    assert (booking.predicted_tokens, booking.confirmed_tokens) == (16 * 700, 16 * 100)
    reading = BLOCK_SECONDS * (0.1 * 200 + 0.3 * 400)
    assert engine._prefill_ends == pytest.approx(
        reading + COST.prefill(16 * 700, JOB.prompt_tokens)
    )


def test_blocks_beyond_a_gap_are_no_hit():
    assert place(Engine(device=KEYS[:100], host=KEYS[101:])) == ("", 100)


@pytest.mark.parametrize(
    ("stored", "blocks"),
    [
        ({"device": KEYS[:500], "host": KEYS[500:]}, 0),
        ({"device": KEYS + states(200), "host": states(900)}, 900),
        ({"device": KEYS[:500] + states(200), "host": KEYS[500:800] + states(900)}, 200),
        ({"device": KEYS[:500], "host": states(900), "disk": KEYS}, 900),
        ({"device": KEYS[:500], "host": KEYS[500:], "shared": KEYS + states(600)}, 600),
    ],
)
def test_a_hybrid_hit_ends_at_a_checkpoint_in_any_tier(stored, blocks):
    assert place(Engine(checkpoint_blocks=50, **stored)) == ("", blocks)


def test_what_one_engine_put_in_the_shared_store_hits_on_all_that_read_it():
    writer, reader = Engine("writer", shared=KEYS), Engine("reader")
    for _ in range(3):
        writer.take(8000, 1, 0)
    assert place(writer, reader, Engine("no store", tiers=[HOST])) == ("reader", 1000)


def test_the_fastest_copy_wins():
    engines = [Engine(name, **{name: KEYS}) for name in ("shared", "disk", "host", "device")]
    assert [place(*engines[:count])[0] for count in (2, 3, 4)] == ["disk", "host", "device"]


def test_a_tier_that_is_slower_than_computing_is_no_hit():
    slow = Engine("slow", tiers=[SLOW_DISK], disk=KEYS)
    assert place(slow) == ("slow", 0)
    assert place(slow, Engine("warm", device=KEYS[:300])) == ("warm", 300)


def test_a_snapshot_replaces_every_tier_and_a_toggle_empties_only_memory():
    engine = Engine(host=KEYS, disk=KEYS[:400])
    for caching in (False, True):
        engine.script.caching = caching
        engine.tell("stored")
        assert place(engine) == ("", 400 * caching)
    engine.tell("stored", snapshot=True)
    assert place(engine) == ("", 0)


def replay(tiers, prompts, checkpoint_blocks=0):
    """The priced work of the second round of a cycle of prompts of 1,000 blocks."""
    shadow = ShadowFleet(CacheLayout("", 16, 3000, checkpoint_blocks), 2)
    shadow.resize(3000, 2, tiers)
    random = np.random.default_rng(0)
    requests = [served(fresh_keys(random, 1000), 16_001) for _ in range(prompts)]
    hits = [shadow.serve(request, 10 * now, COST) for now, request in enumerate(2 * requests)]
    work = [price(COST, 1, 16_001, 1, hit) for hit in hits[prompts:]]
    return sum(each.hit_tokens for each in work) / prompts / 16_000, sum(
        each.saved_seconds for each in work
    ) / prompts / (1000 * BLOCK_SECONDS)


@pytest.mark.parametrize("checkpoint_blocks", [0, 10])
@pytest.mark.parametrize(
    ("tiers", "prompts", "hit_rate", "saved"),
    [
        ([], 10, 0, 0),
        ([HOST], 10, 1, 0.9),
        ([HOST], 14, 0, 0),
        ([DISK], 6, 1, 0.7),
        ([DISK], 10, 0, 0),
        ([SLOW_DISK], 6, 0, 0),
        ([replace(SHARED, capacity_blocks=20_000)], 18, 1, 0.5),
        ([replace(SHARED, capacity_blocks=20_000)], 22, 0, 0),
    ],
)
def test_the_shadow_counts_a_tiers_room_and_charges_for_reading_it(
    tiers, prompts, hit_rate, saved, checkpoint_blocks
):
    assert replay(tiers, prompts, checkpoint_blocks) == pytest.approx((hit_rate, saved), abs=0.02)


@pytest.mark.parametrize(
    ("tiers", "blocks"),
    [
        ([], 3000),
        ([HOST], 11_000),
        ([HOST, DISK], 11_000),
        ([DISK], 8000),
        ([SLOW_DISK], 3000),
        ([SHARED], 4000),
    ],
)
def test_host_memory_adds_to_the_devices_while_other_tiers_hold_copies(tiers, blocks):
    assert pooled_layout(CacheLayout("", 16, 3000), 2, tiers, COST).capacity_blocks == blocks
