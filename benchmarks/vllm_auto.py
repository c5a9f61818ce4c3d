"""Whether `Auto` turns vLLM's caching off under traffic with no reuse, and what that wins back.

python -m benchmarks.vllm_auto MODELS small-hybrid Nemotron-H-8B

MODELS holds a folder with a config.json for each name, and `vllm` must be on PATH. For each model,
`breakeven bench` measures the tax. `breakeven up` is then given that tax, and loaded until its
toggle has ended or the time is up. Weights are random.
"""

import argparse
import asyncio
import json
import shutil
import subprocess
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import uvloop

from breakeven_bench.arms.results import with_range
from breakeven_bench.arms.workload import Shape, Workload
from breakeven_bench.client import Client, Request
from breakeven_bench.load import at_concurrency, summarize
from breakeven_core.benchmark import BenchSummary
from breakeven_core.measurement import Measurement
from tests.support.tokenizer import byte_tokenizer
from tests.support.up import BREAKEVEN, Up, manifest

_START_SECONDS = 1200


def served(config: Path, folder: Path, options: argparse.Namespace) -> dict:
    """The router needs a tokenizer, although the prompts are token ids."""
    shutil.copy(config, byte_tokenizer(folder / "model"))
    length = options.prompt_tokens + options.output_tokens
    # Under half of the GPU, so that the new vLLM can start beside the old.
    engine = {"loadFormat": "dummy", "maxModelLen": length, "gpuMemoryUtilization": 0.45}
    engine["maxNumSeqs"] = 2 * options.streams
    return {"model": str(folder / "model"), "runtime": "VLLM", "engine": engine}


def benchmark(file: Path, options: argparse.Namespace) -> BenchSummary:
    summary = file.with_name("summary.json")
    shape = [f"--prompt-tokens={options.prompt_tokens}", f"--output-tokens={options.output_tokens}"]
    shape += [f"--concurrency={options.streams}", f"--rounds={options.rounds}"]
    subprocess.run([*BREAKEVEN, "bench", "-f", file, *shape, "--summary", summary], check=True)
    return BenchSummary.model_validate(json.loads(summary.read_text()))


async def load(up: Up, options: argparse.Namespace) -> tuple[float, float, dict]:
    """Output tokens per second at first and at last, and the last `status.caching`."""
    workload = Workload([Shape(options.prompt_tokens, options.output_tokens, 0)])

    def requests(seconds: float) -> Iterator[Request]:
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            yield from workload.batch(workload.shapes, reuse=False).requests

    async with Client(up.url, "model") as client:

        async def speed() -> float:
            replies = await at_concurrency(client, requests(options.stretch), options.streams)
            return summarize(replies).output_tokens_per_second  # raises if a request failed

        await speed()  # vLLM compiles some kernels at their first use
        first, deadline = await speed(), time.monotonic() + 60 * options.minutes
        while True:
            caching = (await asyncio.to_thread(up.status, "model"))["caching"]
            await speed()
            if time.monotonic() > deadline or not (caching["enabled"] or "restart" in caching):
                return first, await speed(), caching


def run(name: str, folder: Path, options: argparse.Namespace) -> str:
    spec = served(options.models / name / "config.json", folder, options)
    summary = benchmark(manifest(folder, model=spec), options)
    if not (measured := Measurement.of(summary)):
        raise SystemExit(f"{name}: {summary.message}")
    # The first two stretches must pass with caching on.
    caching = {"window": f"{options.stretch}s", "minDwell": f"{3 * options.stretch}s"}
    caching["tax"] = min(measured.taxes.throughput, 1)
    with Up(manifest(folder, model={**spec, "caching": caching})) as up:
        first, last, status = uvloop.run(load(up.wait_until_ready(_START_SECONDS), options))
    tax = with_range(summary.results[0].throughput.tax)
    mode = f"{'on' if status['enabled'] else 'off'} ({status['reason']})"
    return f"| {name} | {tax} | {mode} | {first:,.0f} | {last:,.0f} | {last / first - 1:+.1%} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("models", type=Path)
    parser.add_argument("names", nargs="+")
    parser.add_argument("--prompt-tokens", type=int, default=8192)
    parser.add_argument("--output-tokens", type=int, default=256)
    parser.add_argument("--streams", type=int, default=32)
    parser.add_argument("--rounds", type=int, default=4)
    parser.add_argument("--stretch", type=int, default=60, help="seconds for each speed")
    parser.add_argument("--minutes", type=float, default=30, help="the longest wait for a toggle")
    options, rows = parser.parse_args(), []
    for name in options.names:
        with tempfile.TemporaryDirectory() as folder:
            rows.append(run(name, Path(folder), options))
    print("| Model | Tax | Auto's caching | Tokens/s at first | At last | Won back |")
    print("|---" * 6 + "|", *rows, sep="\n")


if __name__ == "__main__":
    main()
