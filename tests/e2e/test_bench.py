"""`breakeven bench` on a real engine with a tiny model."""

import asyncio
import json
import subprocess
from statistics import median

import psutil
import pytest

from breakeven_core.benchmark import BenchSettings, BenchSummary
from tests.support.models import tiny_model
from tests.support.scripted_engine import ScriptedEngine
from tests.support.up import BREAKEVEN, breakeven, manifest

PLANTED_SECONDS = 0.4
PLANT = f"""
import time
from breakeven_engine.cache.prefix import PrefixCache

def slow_match(self, sequence, *rest, match=PrefixCache._match):
    time.sleep({PLANTED_SECONDS} * (sequence.sampling.max_tokens > 1))  # primers are not timed
    return match(self, sequence, *rest)

PrefixCache._match = slow_match
"""


def test_a_cost_planted_in_the_caching_path_is_measured_as_that_cost(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(PLANT)
    model = str(tiny_model("llama", tmp_path / "model"))
    file = manifest(tmp_path, m={"model": model, "engine": {"kvCacheTokens": 4096}})
    flags = BenchSettings(prompt_tokens=512, output_tokens=4, concurrency=[1], rounds=5).as_flags()
    environment = {"PYTHONPATH": str(tmp_path), "OMP_NUM_THREADS": "1"}
    found = json.loads(breakeven("bench", "-f", file, "--json", *flags, **environment).stdout)

    effect, detail = found["results"][0]["throughput"], found["details"][0]
    off, on = (median(detail["arms"][arm]["roundSeconds"]) for arm in "AB")
    assert on - off == pytest.approx(PLANTED_SECONDS, rel=0.25)
    assert effect["verdict"] == "TaxMeasured"
    assert detail["throughput"]["engineTax"] > effect["tax"]["low"] > 0


def test_it_prints_tables_and_writes_a_report_and_a_summary_for_a_hybrid(tmp_path):
    model = str(tiny_model("nemotron_h", tmp_path / "model"))
    file = manifest(tmp_path, **{"<b>": {"model": model, "engine": {"kvCacheTokens": 8192}}})
    flags = BenchSettings(prompt_tokens=128, output_tokens=2, concurrency=[2, 1], rounds=3)
    report, summary = tmp_path / "report.html", tmp_path / "summary.json"
    result = breakeven(
        "bench", "-f", file, *flags.as_flags(), "--report", report, "--summary", summary
    )
    assert result.returncode == 0, result.stderr
    assert "concurrency 2: round 3 of 3" in result.stderr
    assert "checkpoints of" in result.stdout

    written = BenchSummary.model_validate_json(summary.read_bytes())
    assert [(each.concurrency, each.hit_rate) for each in written.results] == [
        (1, 0.875),
        (2, 0.875),
    ]
    assert result.stdout.endswith(written.message + "\n")
    assert "<svg" in report.read_text()
    assert "<b>" not in report.read_text()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "choose one of the models in"),
        (["--rounds", 1], "--rounds 1: Input should be greater than or equal to 3"),
        (["--shared-tokens", 1024], "must be less than --prompt-tokens 1024"),
        (["--on-url", "http://127.0.0.1:1"], "give --file, or else"),
        (["--cache-tokens", 4096], "give --file, or else"),
        (["--report", "no-such-folder/report.html"], "cannot write the report"),
    ],
)
def test_bad_flags_are_refused_before_anything_starts(tmp_path, flags, message):
    file = manifest(tmp_path, one={"model": "org/one"}, other={"model": "org/other"})
    result = breakeven("bench", "-f", file, *flags)
    assert result.returncode == 1
    assert result.stderr.startswith("error: ")
    assert message in result.stderr


def test_one_server_given_twice_is_refused():
    urls = ["--off-url", "127.0.0.1:1", "--on-url", "http://127.0.0.1:1/v1"]
    result = breakeven("bench", *urls, "--model", "m", "--cache-tokens", 0)
    assert result.stderr.startswith("error: --off-url and --on-url are one server")


async def test_two_servers_are_compared_with_a_key_that_ends_in_a_newline():
    flags = BenchSettings(prompt_tokens=128, output_tokens=2, concurrency=[1], rounds=3).as_flags()
    async with ScriptedEngine(caching=False, token="key") as off, ScriptedEngine(token="key") as on:
        flags += ["--off-url", off.url, "--on-url", on.url, "--model=m", "--cache-tokens=256"]
        result = await asyncio.to_thread(
            breakeven, "bench", "--json", *flags, BREAKEVEN_API_KEY="key\n"
        )
    assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout)["results"][0]["hitRate"] == 0.875


def test_an_engine_that_dies_in_the_middle_is_named_as_the_cause(tmp_path):
    file = manifest(tmp_path, m={"model": str(tiny_model("llama", tmp_path / "model"))})
    command = [*BREAKEVEN, "bench", "-f", file, "--rounds", "1000"]
    with psutil.Popen(command, stderr=subprocess.PIPE, text=True) as bench:
        next(line for line in bench.stderr if "round 1 " in line)
        bench.children()[0].kill()
        last_line = bench.stderr.read().splitlines()[-1]
    assert bench.returncode == 1
    assert last_line.startswith("error: m: the engine was killed by SIGKILL")
