from datetime import UTC, datetime, timedelta

import pytest

from breakeven_core.cache_benchmark import CacheBenchmark
from breakeven_core.resources import ServedModel
from breakeven_core.traffic_shape import TrafficShape
from breakeven_operator.giving_way import lack_of_room
from breakeven_operator.kinds import CACHE_BENCHMARK, SERVED_MODEL
from breakeven_operator.tax_source import TaxSource, setup_of
from tests.support.summaries import planted_summary

NOW = datetime(2027, 1, 1, tzinfo=UTC)
SHAPE = TrafficShape(8192, 256, 8)


def served(**spec):
    spec = {"model": "a/b", "runtime": "VLLM", **spec}
    return ServedModel.model_validate(SERVED_MODEL.new({"name": "m"}, spec=spec))


def ended(hours_ago, tax=None, name="b", device="H100", model="m", shape=SHAPE, **result):
    status = {
        "phase": "Failed" if tax is None else "Succeeded",
        "completionTime": NOW - timedelta(hours=hours_ago),
        "setup": "same",
        "result": None if tax is None else planted_summary(tax, device=device, **result),
    }
    spec = {"servedModel": model, **shape.as_settings().model_dump()}
    return CacheBenchmark.model_validate(
        CACHE_BENCHMARK.new({"name": name}, spec=spec, status=status)
    )


def source(*benchmarks, shape=SHAPE, setup="same", **spec):
    own = frozenset(each.metadata.name for each in benchmarks)
    return TaxSource(served(**spec), setup, benchmarks, own, frozenset(["H100"]), shape)


def test_a_benchmark_is_shaped_like_the_traffic_and_has_a_deadline():
    spec = source(caching={"benchmarkDeadline": "20m"}).next_benchmark(NOW)["spec"]

    assert (spec["promptTokens"], spec["outputTokens"], spec["concurrency"]) == (8192, 256, [1, 8])
    assert spec["deadline"] == "20m"


@pytest.mark.parametrize(
    ("case", "reason", "starts"),
    [
        (source(shape=None), "AwaitingTraffic", False),
        (source(caching={"tax": 0}), "Given", False),
        (source(caching={"benchmark": "Never"}), "BenchmarksOff", False),
        (source(ended(9, 0.2), caching={"benchmark": "Never"}), "Measured", False),
        (source(paused=True), "Paused", False),
        (source(ended(900, 0.2), shape=TrafficShape(4096, 512, 16)), "Measured", False),
        (source(ended(2, 0.2), shape=TrafficShape(8192, 256, 32)), "Measured", True),
        (source(ended(0.5, 0.2), shape=TrafficShape(8192, 256, 32)), "Measured", False),
        (source(ended(0, 0.2), setup="another"), "Queued", True),
        (source(ended(2, 0.2, device="L4")), "OtherDevice", True),
        (source(ended(2, 0.2, verdict="ControlFailed")), "BenchmarkFailed", True),
        (source(ended(2, 0.3, verdict="TaxWithinNoise")), "BenchmarkFailed", True),
        (source(ended(1.5)), "BenchmarkFailed", True),
        (source(ended(3), ended(1.5)), "BenchmarkFailed", False),
    ],
)
def test_the_tax_is_measured_once_and_again_only_for_a_cause(case, reason, starts):
    assert case.verdict(settled=True)[1] == reason
    assert bool(case.next_benchmark(NOW)) == starts


def test_two_models_with_one_setup_and_unlike_traffic_each_keep_their_own_tax():
    both = ended(9, 0.2), ended(2, 0.05, name="c", model="other", shape=TrafficShape(64, 8, 1))

    for shape in (SHAPE, None):
        assert source(*both, shape=shape).measured.taxes.throughput == 0.2
        assert not source(*both, shape=shape).next_benchmark(NOW)


def test_only_the_noise_in_the_objectives_own_tax_calls_for_another_benchmark():
    benchmark = ended(2, 0.3)
    benchmark.status.result.results[0].throughput.verdict = "TaxWithinNoise"

    assert source(benchmark).next_benchmark(NOW)
    assert source(benchmark, caching={"objective": "TTFT"}).measured.taxes.ttft == 0.3


def test_a_tax_within_the_noise_restarts_nothing():
    assert source(ended(1, 0.02, verdict="TaxWithinNoise")).measured.taxes == (0, 0)


def test_the_setup_follows_model_image_and_arguments_but_not_scale_or_mode():
    same = setup_of(served(), "v:1")

    assert setup_of(served(replicas=9, caching={"mode": "Never"}), "v:1") == same
    changes = [{"model": "a/c"}, {"gpus": 2}, {"vllm": {"args": ["--enforce-eager"]}}]
    others = {setup_of(served(**change), "v:1") for change in changes} | {setup_of(served(), "v:2")}
    assert len(others - {same}) == 4


def test_old_benchmarks_go_but_never_the_one_in_use():
    failures = [ended(9 - number, name=f"failed-{number}") for number in range(8)]

    assert source(ended(99, 0.2), *failures).surplus() == ["failed-0", "failed-1"]


def test_a_benchmark_that_finds_no_node_gives_up_its_turn():
    benchmark = {"metadata": {"creationTimestamp": NOW.isoformat()}}
    pending, placed, later = {"spec": {}}, {"spec": {"nodeName": "a"}}, NOW + timedelta(minutes=11)

    assert lack_of_room(benchmark, [pending], "a GPU", NOW) is None
    assert lack_of_room(benchmark, [placed], "an image", later) is None
    assert lack_of_room(benchmark, [pending], "a GPU", later).reason == "NoRoom"
