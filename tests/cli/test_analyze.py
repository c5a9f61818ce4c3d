"""`breakeven analyze`, on traces whose right answers can be worked out by hand."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from breakeven_bench.analysis.deployment import DEFAULT_ENGINE, Question
from breakeven_bench.analysis.replay import analyze
from breakeven_bench.analysis.report import as_report
from breakeven_bench.report.page import as_html
from breakeven_bench.traces import Trace
from breakeven_cli.main import main
from breakeven_core.benchmark import BenchResult, BenchSummary, Effect, Interval
from breakeven_core.decision import Taxes

SAMPLE = Path(__file__).parents[2] / "examples/requests.jsonl.gz"


@pytest.fixture
def command(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "torch", None)  # `main` hides it, and this puts it back

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["breakeven", "analyze", *map(str, arguments)])
        with pytest.raises(SystemExit) as ended:
            main()
        output = capsys.readouterr().out
        return ended.value.code or (json.loads(output) if "--json" in arguments else output)

    return run


@pytest.fixture
def mooncake(tmp_path):
    def write(prompts, *, tail=512, gap_seconds=1, output=1):
        with (path := tmp_path / "trace.jsonl").open("w") as file:
            for number, ids in enumerate(prompts):
                lengths = {"input_length": 512 * (len(ids) - 1) + tail, "output_length": output}
                line = {"timestamp": number * gap_seconds * 1000, **lengths, "hash_ids": ids}
                file.write(json.dumps(line) + "\n")
        return path

    return write


def rates(rows, name):
    return {row[name]: pytest.approx(row["hitRate"], abs=0.002) for row in rows}


def test_the_ideal_rate_counts_every_repeated_token_but_a_prompts_last(command, mooncake):
    result = command(mooncake([[1, 2, 3], [1, 2, 4], [1, 2, 3], [5, 6, 7]], tail=100), "--json")
    assert result["requests"] == 4
    assert result["idealHitRate"] == (1024 + 1123) / (4 * 1124)


def test_a_cycle_hits_only_in_a_cache_that_holds_all_of_it(command, mooncake):
    trace = mooncake([[n % 30, 1000 + n] for n in range(300)])
    result = command(trace, "--json", "--replicas=1", f"--cache-tokens={16 * 512}")
    by_size = rates(result["byCacheSize"], "cacheTokens")
    assert [by_size[blocks * 512] for blocks in (16, 32, 64, 128)] == [0, 0, 0.45, 0.45]
    assert (result["misses"]["evicted"], result["misses"]["delivered"]) == (0.45, 0)

    eight = result["byReplicas"][-1]
    assert eight["replicas"] == 8
    assert eight["hitRate"] > 0.4 > 0.1 > eight["roundRobinHitRate"]


def test_larger_blocks_lose_the_end_of_a_shared_prefix(command, mooncake):
    result = command(mooncake([[1, 2, 3, 100 + n] for n in range(100)]), "--json")
    assert rates(result["byBlockSize"], "blockSize") == {512: 0.7425, 1024: 0.495, 2048: 0}


def test_a_hybrid_model_hits_a_shared_prefix_from_its_third_use(command, mooncake):
    trace = mooncake([[n // 4, 1000 + n] for n in range(400)], tail=100)
    result = command(trace, "--json", "--checkpoint-tokens=1024", "--block-size=512")
    share = 512 / 612
    assert result["idealHitRate"] == pytest.approx(0.75 * share)
    assert result["misses"]["delivered"] == pytest.approx(0.5 * share, abs=0.001)
    assert result["misses"]["noCheckpoint"] == pytest.approx(0.25 * share, abs=0.001)


def test_the_verdict_turns_at_the_tax_that_the_hits_repay(command, mooncake):
    trace = mooncake([[1, 100 + n] for n in range(100)])
    cost = DEFAULT_ENGINE.cost
    saved = 0.99 * cost.prefill(0, 512) / cost.prefill(0, 1024)
    repaid = command(trace, "--json")["highestRepaidTax"]
    assert repaid == pytest.approx(saved / (1 - saved))
    assert (
        command(trace, f"--tax={repaid * 99}%").strip().splitlines()[-1].startswith("Caching pays")
    )
    assert not command(trace, "--json", f"--tax={repaid * 101}%")["verdict"]["pays"]


def test_long_replies_leave_a_gain_for_ttft_only(command, mooncake):
    trace = mooncake([[1, 100 + n] for n in range(100)], output=2000, gap_seconds=30)
    verdicts = [
        command(trace, "--json", "--tax=0.05", f"--objective={objective}")["verdict"]["pays"]
        for objective in ("throughput", "ttft")
    ]
    assert verdicts == [False, True]


def test_the_sample_turns_off_for_its_second_hour_and_has_a_timestamp(command, tmp_path):
    report = tmp_path / "report.html"
    result = command(SAMPLE, "--json", "--tax=5%", f"--report={report}")
    off, on = result["decisions"]
    assert (off["enabled"], on["enabled"]) == (False, True)
    assert 3600 < off["seconds"] < 4200 and 7200 < on["seconds"] < 7800
    assert result["verdict"]["autoGain"] > result["verdict"]["alwaysOnGain"] > 0
    assert [fault["kind"] for fault in result["misses"]["faults"]] == ["Timestamp"]
    html = report.read_text()
    assert html.count("<svg") == 6
    assert result["message"] in html
    assert "parcel" not in html + json.dumps(result)


def test_a_log_with_no_times_gets_a_verdict_but_no_timeline(command, tmp_path):
    (log := tmp_path / "log").write_text((json.dumps({"prompt": "word " * 200}) + "\n") * 2)
    result = command(log, "--json", "--tax=1%")
    assert result["idealHitRate"] == 240 / 500
    assert (result["timeline"], result["verdict"]["autoGain"]) == ([], None)
    assert "has no time" in command(log, f"--report={tmp_path / 'report.html'}")


@pytest.mark.parametrize(("verdict", "tax"), [("TaxMeasured", 0.02), ("TaxWithinNoise", 0.03)])
def test_a_benchmark_gives_its_tax_or_the_most_that_noise_may_hide(
    command, mooncake, tmp_path, verdict, tax
):
    interval = Interval(value=0.02, low=0.01, high=0.03)
    effect = Effect(tax=interval, benefit=interval, verdict=verdict)
    result = BenchResult(concurrency=8, hit_rate=0.5, throughput=effect, ttft=effect)
    summary = BenchSummary(device="cpu", message="", results=[result])
    (tmp_path / "bench.json").write_text(summary.model_dump_json())
    analysis = command(mooncake([[1]]), "--json", f"--bench={tmp_path / 'bench.json'}")
    assert analysis["verdict"]["tax"] == tax
    assert ("more --rounds" in analysis["message"]) == (verdict == "TaxWithinNoise")


@pytest.mark.parametrize(
    ("flag", "cause"),
    [
        ("--tax=5", "such as 5% or 0.05"),
        ("--tax=-1%", "such as 5% or 0.05"),
        ("--cache-tokens=8Gi", "such as 400K"),
        ("--window=5", "90s, 5m"),
        ("--block-size=16", "multiple of 512"),
        ("--bench={trace}", "not the output of"),
        ("--report={trace}", "overwrite an input"),
        ("--report={trace}.d/report.html", "no such folder"),
        ("{trace}.missing", "No such file"),
    ],
)
def test_a_bad_argument_gets_one_message(command, mooncake, flag, cause):
    trace = mooncake([[1]])
    message = command(trace, flag.format(trace=trace))
    assert message.startswith("error: ") and cause in message


def test_it_reads_a_pipe_and_needs_no_torch(mooncake):
    script = (
        "import sys; sys.modules['torch'] = sys.modules['transformers'] = None\n"
        "from breakeven_cli.main import main; main()"
    )
    done = subprocess.run(
        [sys.executable, "-c", script, "analyze", "/dev/stdin", "--json"],
        input=mooncake([[1], [2]]).read_bytes(),
        capture_output=True,
    )
    assert (done.stderr, json.loads(done.stdout)["requests"]) == (b"", 2)


@settings(derandomize=True, deadline=None, max_examples=40)
@given(
    st.lists(
        st.tuples(st.integers(0, 2), st.integers(0, 3000), st.integers(0, 9), st.integers(0, 1)),
        min_size=1,
        max_size=12,
    ),
    st.sampled_from([16, 1024, 1 << 20]),
    st.sampled_from([0, 600]),
)
def test_any_small_trace_gives_rates_that_add_up(tmp_path_factory, requests, cache, checkpoint):
    assume(any(tokens for _, tokens, _, _ in requests))
    with (path := tmp_path_factory.getbasetemp() / "small.jsonl").open("w") as file:
        for hours, tokens, output, family in requests:
            ids = [0, *[family] * 5][: -(-tokens // 512)]
            lengths = {"input_length": tokens, "output_length": output}
            print(json.dumps({"timestamp": hours * 3.6e6, **lengths, "hash_ids": ids}), file=file)
    question = Question(taxes=Taxes(0.05, 0.05), cache_tokens=cache, checkpoint_tokens=checkpoint)
    analysis = analyze(Trace([path]), question)

    assert 0 <= analysis.hit_rate <= analysis.ideal_hit_rate < 1
    assert analysis.misses.reuse == pytest.approx(analysis.ideal_hit_rate, abs=1e-3)
    assert sum(analysis.misses.shares().values()) == pytest.approx(analysis.misses.reuse, abs=2e-3)
    assert not re.search(r"\b(nan|inf)\b", as_html(as_report(analysis, "small")))
