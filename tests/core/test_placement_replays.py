"""Placement against other rules, on the real scheduler and cache, with made-up conversations."""

from itertools import count
from random import Random

import numpy as np
import pytest

from benchmarks.routing.engine import CACHE_TOKENS, SimulatedEngine
from benchmarks.routing.simulated import Breakeven, LlmD, Replay, RoundRobin
from benchmarks.routing.trace import TRACE_BLOCK, Line, pooled_hit_rate
from breakeven_core.hashing import as_tokens
from breakeven_engine.messages import Sampling, Submit

ENGINES = 8


@pytest.fixture(scope="module")
def lines():
    """Documents of very different lengths, some of them asked about again."""
    random, blocks, made = Random(0), count(1), []
    for _ in range(500):
        seconds, ids = random.uniform(0, 100), [0]
        ids += [next(blocks) for _ in range(min(int(random.lognormvariate(2.8, 1)), 200))]
        for _ in range(random.choice([1, 1, 2, 4])):
            ids = [*ids, next(blocks)]
            made.append(
                Line(1000 * int(seconds), TRACE_BLOCK * len(ids), random.randint(1, 600), ids)
            )
            seconds += random.expovariate(1 / 20)
    return sorted(made)


def replay(lines, routers):
    """The p90 time to first token, and the hit rate."""
    first, _, prompt, cached = np.array(Replay(routers, ENGINES).run(lines, 1)).T
    return np.percentile(first, 90), cached.sum() / prompt.sum()


def test_first_tokens_come_sooner_than_by_scores_or_by_turns(lines):
    ours, scores, turns = (replay(lines, [rule(ENGINES)]) for rule in (Breakeven, LlmD, RoundRobin))
    assert ours[0] < 0.8 * scores[0]
    assert ours[0] < 0.5 * turns[0]


def test_one_router_or_three_hit_nearly_what_one_pooled_cache_would(lines):
    one, three = (replay(lines, [Breakeven(ENGINES) for _ in range(n)])[1] for n in (1, 3))
    assert one > 0.9 * pooled_hit_rate(lines, ENGINES * CACHE_TOKENS)
    assert three == pytest.approx(one, abs=0.02)


def test_taking_decode_steps_together_does_not_change_when_replies_end():
    def ends(horizon):
        engine, clock, found = SimulatedEngine(256), 0, []
        for number, length in enumerate((700, 30, 260)):
            engine.submit(Submit(number, as_tokens([number] * 9000).tobytes(), Sampling(length)))
        while engine.busy:
            outputs, seconds = engine.advance(horizon)
            clock += seconds
            found += [clock for output in outputs if output.finish_reason]
        return found

    assert ends(horizon=100) == pytest.approx(ends(horizon=0), rel=0.005)
