"""The CPU time that the vLLM adapter takes for a request, beside the router's.

python -m benchmarks.adapter

`breakeven up` runs them in front of the tests' stand-in for vLLM, with blocks of 16 tokens and a
full cache. Every prompt is new, so each of its blocks is stored, indexed and evicted.
"""

import tempfile
from pathlib import Path

import psutil
import uvloop

from breakeven_bench.client import Client
from breakeven_bench.load import at_concurrency, summarize, synthetic
from tests.support.tokenizer import byte_tokenizer
from tests.support.up import Up, fake_vllm, manifest

_STREAMS = 20
_SHAPES = [(200, 128, 128), (200, 8192, 1), (200, 8192, 128), (20, 100_000, 128)]


def cpu_seconds(process: psutil.Process) -> float:
    return sum(process.cpu_times()[:2])


async def measure(up: Up) -> None:
    (adapter,) = (child for child in up.process.children() if "adapter" in child.cmdline())
    print(
        "| Tokens in | Chunks out | Adapter, CPU ms | Router and control loop |\n|---|---|---|---|"
    )
    async with Client(up.url, "model") as client:
        for seed, (count, prompt, output) in enumerate([(40, 8192, 8), *_SHAPES]):
            requests = synthetic(count, prompt_tokens=prompt, output_tokens=output, seed=seed)
            before = [cpu_seconds(process) for process in (adapter, up.process)]
            summarize(await at_concurrency(client, requests, _STREAMS))
            after = [cpu_seconds(process) for process in (adapter, up.process)]
            each = [1000 * (end - start) / count for start, end in zip(before, after, strict=True)]
            if seed:  # the first only fills the cache
                print(f"| {prompt:,} | {output} | {each[0]:.1f} | {each[1]:.1f} |")


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        spec = {"model": str(byte_tokenizer(folder / "model")), "runtime": "VLLM", "gpus": 0}
        spec["vllm"] = {"args": ["--max-model-len=131072", "--num-gpu-blocks-override=16384"]}
        with Up(
            manifest(folder, model=spec), environment=fake_vllm(folder, step_seconds=0.01)
        ) as up:
            uvloop.run(measure(up.wait_until_ready()))


if __name__ == "__main__":
    main()
