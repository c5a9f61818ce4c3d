"""Hours and days of traffic through the real shadow cache, meter and decision."""

import math
from functools import cache

import numpy as np
import pytest

from breakeven_core.decision import break_even
from breakeven_core.protocol import CacheLayout
from tests.support.replay import BATCH, Replay
from tests.support.scripted_engine import COST
from tests.support.traffic import fresh_keys, served, sessions

HOUR, DAY = 3600, 86_400
LAYOUT = CacheLayout("", block_size=64, capacity_blocks=60_000)
TAXES = (0.003, 0.05, 0.15, 0.35)


@cache
def hourly():
    return Replay(sessions(1, 4 * HOUR, lambda _: 1, lambda time: time // HOUR % 2 == 0), LAYOUT)


@pytest.mark.parametrize("tax", TAXES)
def test_a_live_toggle_is_within_two_percent_of_the_best_schedule_in_hindsight(tax):
    outcome = hourly().auto(tax)
    assert outcome.seconds <= 1.02 * hourly().best_in_hindsight(tax)
    assert outcome.flips == 3


def daylight(time):
    return (1 - math.cos(2 * math.pi * time / DAY)) / 2


@pytest.mark.parametrize("reuse_by_day", [True, False])
def test_a_toggle_that_restarts_is_at_most_one_percent_worse_than_a_fixed_choice(reuse_by_day):
    """Load and restart time are both a fortieth of a real fleet's, which keeps their ratio."""
    requests = sessions(
        2,
        7 * DAY,
        lambda time: 0.02 + 0.16 * daylight(time),
        lambda time: (daylight(time) > 0.4) == reuse_by_day,
        think_seconds=60,
    )
    week = Replay(requests, LAYOUT, engines=2, restart_seconds=5, step_seconds=60)
    for tax in (0.05, 0.35):
        outcome = week.auto(tax, new=True)
        assert outcome.seconds <= 1.01 * min(week.fixed(tax, on).seconds for on in (True, False))
        assert outcome.flips <= 3


def hovering(seed, tax, rate):
    """A day in which requests hit all or nothing, as often as breaks even, give or take 5%."""
    random = np.random.default_rng(seed)
    prefill = COST.prefill(0, 4097)
    share = break_even(tax, prefill / (prefill + COST.decode(4097, 63, BATCH)))
    hot = fresh_keys(random, 64)
    for time in np.sort(random.uniform(0, DAY, int(DAY * rate))).tolist():
        hits = random.random() < share * (1 + 0.05 * math.sin(time / 1000))
        yield time, served(hot if hits else fresh_keys(random, 64), 4097, 64)


@pytest.mark.parametrize(("tax", "rate"), [(0.003, 0.5), (0.05, 0.1), (0.15, 0.5), (0.35, 0.1)])
def test_traffic_that_hovers_at_break_even_for_a_day_flips_at_most_twice(tax, rate):
    layout = CacheLayout("", 64, 1 << 20)
    assert Replay(hovering(3, tax, rate), layout, step_seconds=15).auto(tax).flips <= 2


@pytest.mark.parametrize(("reuse", "flips"), [(1, 0), (0, 1)])
def test_idle_periods_flip_nothing(reuse, flips):
    requests = sessions(4, 6 * HOUR, lambda _: 0.5, lambda _: reuse)
    bursts = [(time, request) for time, request in requests if time % HOUR < 900]
    assert Replay(bursts, LAYOUT).auto(0.15).flips == flips
