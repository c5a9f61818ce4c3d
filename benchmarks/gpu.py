"""The engine beside vLLM on one GPU, over HTTP, with random weights.

python -m benchmarks.gpu MODELS small-hybrid Nemotron-H-8B
python -m benchmarks.gpu MODELS Llama-3.1-8B --cascade-vllm VENV/bin/vllm

MODELS holds a folder with a config.json for each name, and `vllm` must be on PATH. All servers
stay loaded, each with the same cache memory, and take turns. Then each of our engines has the GPU
to itself while its tax is measured.
"""

import argparse
import asyncio
import itertools
import shutil
import statistics
import tempfile
from contextlib import AbstractAsyncContextManager, AsyncExitStack
from dataclasses import dataclass
from pathlib import Path

import httpx
import uvloop

from benchmarks.servers import ENGINE, MODEL_NAME, Server, serve
from benchmarks.workloads import Work, burst, chat, decode, first_token, seeds, table, throughput
from breakeven_bench.arms.subjects import LiveEngine
from breakeven_core.hub import model_folder


@dataclass(frozen=True)
class Suite:
    cache_gibibytes: int
    kv_kibibytes_per_token: int
    max_sequences: int
    works: list[Work]
    tax_shapes: list[tuple[int, int]]
    """(streams, output tokens) after 8K prompts."""


_WARM = first_token("TTFT, 4,096 cached + 64", 4160, shared=4096)
_COLD = first_token("TTFT, 4,160 new", 4160, requests=3)
_HYBRID = [
    *(throughput(f"{n} × 8K in, 256 out, no reuse", n, 8192, 256) for n in (1, 8, 32)),
    _COLD,
    _WARM,
    chat("Mean TTFT, 8-turn chats"),
]
_HYBRID_TAX = list(itertools.product((1, 8, 32, 64), (256, 1024)))
_DENSE = [
    decode("Decode, 64 streams on one 16K prefix", 64, 16384 + 128, 256, shared=16384),
    decode("Decode, 256 on four 8K prefixes", 256, 8192 + 32, 192, shared=8192, prefixes=4),
    decode("Decode, one stream", 1, 128, 256),
    throughput("32 × 8K in, 256 out, no reuse", 32, 8192, 256),
    throughput("256 × 128 in, 128 out, top-p", 256, 128, 128, temperature=1, top_p=0.9),
    _COLD,
    _WARM,
    decode("Decode, 3 streams of 2K", 3, 2000, 128),
    decode("Decode, 2 streams on one 30K prefix", 2, 30_100, 128, shared=30_000),
    throughput("1 × 100K in, 128 out", 1, 100_000, 128),
]
SUITES = {
    "small-hybrid": Suite(5, 4, 64, _HYBRID, _HYBRID_TAX),
    "Nemotron-H-8B": Suite(11, 16, 64, _HYBRID, _HYBRID_TAX),
    "Llama-3.1-8B": Suite(18, 128, 256, _DENSE, [(1, 256), (16, 256)]),
    "Qwen3-8B": Suite(18, 144, 256, _DENSE[:-1], [(1, 256), (16, 256)]),
}


def flags(name: str) -> list[str]:
    return [
        f"--served-model-name={MODEL_NAME}",
        "--load-format=dummy",
        "--enable-prefix-caching",
        f"--max-model-len={102_400 if name.startswith('Llama') else 32_768}",
        f"--max-num-seqs={SUITES[name].max_sequences}",
        "--max-num-batched-tokens=8192",
    ]


def breakeven(folder: Path, logs: Path, *more: str) -> AbstractAsyncContextManager[Server]:
    command = [*ENGINE, f"--model={folder}", *flags(folder.name), *more]
    return serve(command, "/readyz", logs / f"{folder.name}.breakeven.log")


def vllm(
    folder: Path, logs: Path, cache_bytes: int, cascade: str | None = None
) -> AbstractAsyncContextManager[Server]:
    """`cascade` is the command of a release that still has cascade attention."""
    program = ["VLLM_USE_V2_MODEL_RUNNER=0", cascade] if cascade else ["vllm"]
    command = [
        *("env", "VLLM_ALLOW_LONG_MAX_MODEL_LEN=1", *program, "serve", str(folder)),
        *["--no-disable-cascade-attn"] * bool(cascade),
        *("--host=127.0.0.1", "--enable-prompt-tokens-details", *flags(folder.name)),
        f"--kv-cache-memory-bytes={cache_bytes}",
        "--gpu-memory-utilization=0.05",  # only checked against the free memory at its start
    ]
    return serve(command, "/health", logs / f"{folder.name}.{'cascade' if cascade else 'vllm'}.log")


async def compare(name: str, ours: Server, theirs: Server, rounds: int) -> None:
    clients, seed = {"Breakeven": ours.client, "vLLM": theirs.client}, next(seeds)
    for client in clients.values():  # vLLM compiles some kernels at their first use
        await burst(client, seed, 8, 3000, 8, shared=2500, temperature=1, top_p=0.9)
    await table(name, clients, SUITES[name].works, rounds)
    mine, peers = await ours.ready, await theirs.ready
    print(f"| Start to ready, s | {mine:.0f} | {peers:.0f} | {peers / mine:.2f}× |")


async def tax(name: str, server: Server, rounds: int) -> None:
    """Off, on, off, on, …, off. Each run with a full cache is set against its two neighbours."""
    print(f"\n| {name}: tax after 8K in | Median | Each round | Engine's own |\n|---|---|---|---|")
    await server.ready
    async with httpx.AsyncClient(timeout=60, trust_env=False) as admin:
        engine = LiveEngine(server.url, server.client, admin)
        for streams, output in SUITES[name].tax_shapes:
            before, seconds = (await engine.state()).counters, []
            for run in range(2 * rounds + 1):
                client = await engine.client(caching=run % 2 == 1)
                seconds.append((await burst(client, next(seeds), streams, 8192, output)).seconds)
            after = (await engine.state()).counters
            offs, ons = seconds[::2], seconds[1::2]
            taxes = [2 * on / (offs[n] + offs[n + 1]) - 1 for n, on in enumerate(ons)]
            own = after.cache_seconds - before.cache_seconds
            own /= after.taxed_seconds - before.taxed_seconds
            each = ", ".join(f"{value:+.2%}" for value in taxes)
            median = statistics.median(taxes)
            print(f"| {streams} × {output} out | {median:+.2%} | {each} | {own:.2%} |")
        await engine.client(caching=True)


async def compare_all(folders: list[Path], logs: Path, options: argparse.Namespace) -> None:
    async with AsyncExitStack() as stack:
        pairs = []
        for folder in folders:
            suite = SUITES[folder.name]
            cache_bytes = (options.cache_gibibytes or suite.cache_gibibytes) << 30
            tokens = cache_bytes // (suite.kv_kibibytes_per_token << 10)
            servers = (
                breakeven(folder, logs, f"--kv-cache-tokens={tokens}"),
                vllm(folder, logs, cache_bytes),
            )
            pairs.append([await stack.enter_async_context(server) for server in servers])
        await asyncio.gather(*(server.ready for pair in pairs for server in pair))
        for folder, pair in zip(folders, pairs, strict=True):
            await compare(folder.name, *pair, options.rounds)


async def compare_with_cascade(folder: Path, logs: Path, options: argparse.Namespace) -> None:
    peer = vllm(folder, logs, 18 << 30, options.cascade_vllm)
    async with breakeven(folder, logs, "--kv-cache-tokens=131072") as ours, peer as theirs:
        await asyncio.gather(ours.ready, theirs.ready)
        clients = {"Breakeven": ours.client, "vLLM, cascade": theirs.client}
        await table(folder.name, clients, _DENSE[:1], options.rounds)


async def main(options: argparse.Namespace) -> None:
    tokenizer_files = list(model_folder(options.tokenizer).glob("tokenizer*.json"))
    with tempfile.TemporaryDirectory() as scratch:
        logs, folders = options.logs or Path(scratch), [Path(scratch, n) for n in options.names]
        for folder in folders:
            folder.mkdir()
            for file in (options.models / folder.name / "config.json", *tokenizer_files):
                shutil.copy(file, folder)
        if options.rounds:
            await compare_all(folders, logs, options)
        if options.cascade_vllm:
            await compare_with_cascade(folders[0], logs, options)
        for folder in folders if options.tax_rounds else ():
            async with breakeven(folder, logs) as server:
                await tax(folder.name, server, options.tax_rounds)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", type=Path)
    parser.add_argument("names", nargs="+", choices=SUITES)
    parser.add_argument("--rounds", type=int, default=3, help="beside vLLM; 0 leaves it out")
    parser.add_argument("--cascade-vllm", help="vLLM 0.26's command, as a peer for the first model")
    parser.add_argument("--tax-rounds", type=int, default=3)
    parser.add_argument("--cache-gibibytes", type=int, help="for each server")
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--logs", type=Path, help="a folder for the servers' logs")
    uvloop.run(main(parser.parse_args()))
