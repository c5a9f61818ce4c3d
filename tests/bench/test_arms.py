import json
import math

import numpy as np
import pytest

from breakeven_bench.arms import intervals
from breakeven_bench.arms.report import _headline
from breakeven_bench.arms.results import Findings, find, in_words
from breakeven_bench.arms.rounds import run_rounds
from breakeven_bench.arms.subjects import ServerPair
from breakeven_bench.arms.workload import Shape, Workload, traced_shapes
from breakeven_bench.client import Client
from breakeven_bench.traces import Trace
from breakeven_core.benchmark import BenchResult, BenchSettings, BenchSummary, Effect, Interval
from tests.support.scripted_engine import ScriptedEngine


def timed(random, *, tax, noise, rounds=6, drift=0.0, last_arm=1.0):
    """Arms that take 1, 1 + tax, 0.6 of that and 1, in the order in which the benchmark runs."""
    true = {"A": 1, "B": 1 + tax, "C": 0.6 * (1 + tax), "control": last_arm}
    orders = (("A", "C", "B", "control"), ("A", "B", "C", "control"))
    return [
        {
            arm: true[arm] * math.exp(random.normal(0, noise) + drift * (4 * number + place))
            for place, arm in enumerate(orders[number % 2])
        }
        for number in range(rounds)
    ]


@pytest.mark.parametrize("rounds", [3, 6, 20])
def test_the_intervals_hold_the_truth_95_times_in_100(rounds):
    random = np.random.default_rng(0)
    effects = [
        intervals.effect(timed(random, tax=0.1, noise=0.02, rounds=rounds), hit_rate=0.8)
        for _ in range(3000)
    ]

    def coverage(name, truth):
        found = [getattr(effect, name) for effect in effects]
        return np.mean([each.low <= truth <= intervals.upper(each) for each in found])

    assert coverage("tax", 0.1) == pytest.approx(0.95, abs=0.02)
    assert coverage("benefit", 0.4) == pytest.approx(0.95, abs=0.02)
    assert coverage("break_even_hit_rate", 0.1 / (1.1 * 0.5)) >= 0.94


def test_a_machine_that_slows_down_steadily_adds_no_tax():
    times = timed(np.random.default_rng(0), tax=0.1, noise=0, drift=0.01)
    assert intervals.effect(times, 0.8).tax.value == pytest.approx(0.1, abs=1e-4)


def result_of(times, hit_rate):
    effect = intervals.effect(times, hit_rate)
    return BenchResult(concurrency=1, hit_rate=hit_rate, throughput=effect, ttft=effect)


def test_it_says_when_noise_hides_the_tax():
    result = result_of(timed(np.random.default_rng(0), tax=0.003, noise=0.03), 0.8)
    assert result.throughput.verdict == "TaxWithinNoise"
    assert in_words(result).startswith("noise hides the tax, which is below ")


@pytest.mark.parametrize(
    ("hit_rate", "with_reuse", "ending"),
    [
        (0.8, (0.55, 0.55, 0.55), "caching pays above a hit rate of 14.5% (14.5% to 14.5%)"),
        (0.8, (1.09, 1.09, 1.09), "no hit rate repays it"),
        (0.8, (1.2, 1.2, 1.2), "no hit rate repays it"),
        (0.8, (0.8, 1.1, 1.4), "noise hides whether hits repay it; more rounds would tell"),
        (0.8, (0.9, 1.1, 1.4), "noise hides whether hits repay it; more rounds would tell"),
        (0, (0.55, 0.55, 0.55), "no reply reported a hit, so the break-even is unknown"),
    ],
)
def test_it_rules_out_a_gain_only_when_it_has_measured_that(hit_rate, with_reuse, ending):
    times = [{"A": 1, "B": 1.1, "C": seconds, "control": 1} for seconds in with_reuse]
    assert in_words(result_of(times, hit_rate)).endswith(ending)


def test_the_headline_gives_no_break_even_above_every_hit_rate():
    times = [{"A": 1, "B": on, "C": 0.99 * on, "control": 1} for on in (0.9, 1, 1.1)]
    unused = dict.fromkeys(("trace", "engine", "cost", "layout"))
    findings = Findings(
        **unused,
        device="",
        message="",
        model="m",
        settings=BenchSettings(),
        results=[result_of(times, 0.8)],
        details=[],
    )
    assert _headline(findings).values["Break-even hit rate"] == "-"


def test_a_difference_between_the_off_arms_is_not_called_a_tax():
    times = timed(np.random.default_rng(0), tax=0, noise=0.001, last_arm=0.9)
    assert intervals.effect(times, 0.8).verdict == "ControlFailed"


def test_the_largest_summary_fits_a_pods_termination_message():
    wide = Interval(value=-10.12345, low=-10.12345, high=-10.12345)
    effect = Effect(tax=wide, benefit=wide, break_even_hit_rate=wide, verdict="TaxWithinNoise")
    result = BenchResult(concurrency=4096, hit_rate=0.1234, throughput=effect, ttft=effect)
    summary = BenchSummary(device="d" * 80, message="m" * 200, results=[result] * 6)
    assert len(summary.model_dump_json()) < 4000


@pytest.mark.parametrize("checkpoint_blocks", [0, 8])
@pytest.mark.parametrize("shapes", [[Shape(256, 2, 128)], [Shape(256, 2, 128), Shape(64, 1, 32)]])
async def test_only_arm_c_hits_and_every_arm_does_the_same_work(shapes, checkpoint_blocks):
    settings = BenchSettings(rounds=3, concurrency=[4])
    async with (
        ScriptedEngine(caching=False) as off,
        ScriptedEngine(checkpoint_blocks=checkpoint_blocks) as on,
        Client(off.url, "m") as off_client,
        Client(on.url, "m") as on_client,
    ):
        pair = ServerPair(off_client, on_client)
        rounds = (await run_rounds(pair, Workload(shapes), settings, lambda *_: None))[4]
    for runs in rounds:
        assert len({(r.summary.prompt_tokens, r.summary.output_tokens) for r in runs.values()}) == 1
    arms = find({4: rounds}, None, model="m", settings=settings).details[0].arms
    hit_rates = {name: arm.hit_rate for name, arm in arms.items()}
    assert hit_rates == {"A": 0, "B": 0, "C": 0.5, "control": 0}


def test_a_trace_gives_each_request_its_lengths_and_what_it_could_hit(tmp_path):
    lines = [
        {"timestamp": 0, "input_length": length, "output_length": 9, "hash_ids": ids}
        for length, ids in ((1100, [1, 2, 3]), (1500, [1, 2, 4]), (1100, [1, 2, 3]))
    ]
    path = tmp_path / "trace.jsonl"
    path.write_text("\n".join(map(json.dumps, lines)))
    shapes = traced_shapes(Trace([path]))
    assert shapes == [Shape(1100, 9, 0), Shape(1500, 9, 1024), Shape(1100, 9, 1099)]
    assert sorted(Workload(shapes).draw(18)) == sorted(shapes * 6)
