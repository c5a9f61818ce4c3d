"""What the cache tiers gain and cost, over HTTP, beside the same engine without them.

python -m benchmarks.tiers
python -m benchmarks.tiers --model MODELS/Llama-3.1-8B --dummy --prefix 16384 --streams 8 16

The disk tier goes in a temporary folder, so set TMPDIR to the disk to measure. Valkey comes from
conda-forge and runs on loopback.
"""

import argparse
import asyncio
import contextlib
import os
import statistics
import tempfile
import time
from collections.abc import AsyncIterator
from pathlib import Path

import httpx
import msgspec
import uvloop

from benchmarks.servers import ENGINE, MODEL_NAME, Server, serve
from benchmarks.workloads import seeds
from breakeven_bench.client import Request
from breakeven_bench.load import Summary, at_concurrency, summarize, synthetic
from breakeven_core.protocol import STATE_PATH, EngineState
from tests.support.valkey import valkey

PARTS = ["restore", "turns", "tax"]


class Bench:
    def __init__(self, options: argparse.Namespace, folder: Path, store_url: str) -> None:
        self.options, self.folder, self.store_url = options, folder, store_url
        self.token_bytes = self.state_bytes = 0

    @contextlib.asynccontextmanager
    async def engine(self, cache_tokens: int, *flags: str) -> AsyncIterator[Server]:
        command = [*ENGINE, f"--model={self.options.model}", f"--served-model-name={MODEL_NAME}"]
        command += [f"--kv-cache-tokens={cache_tokens}", *flags]
        command += ["--load-format=dummy"] * self.options.dummy
        async with serve(command, "/readyz", self.folder / f"{next(seeds)}.log") as server:
            await server.ready
            yield server

    def flag(self, tier: str, cache_tokens: int) -> list[str]:
        """The tier holds five times what the device does."""
        size = 5 * cache_tokens * self.token_bytes
        return {
            "host": [f"--host-cache-size={min(size, self.options.most_host_gibibytes << 30)}"],
            "disk": [f"--disk-cache-path={self.folder / 'disk'}", f"--disk-cache-size={size}"],
            "shared": [f"--shared-cache-url={self.store_url}"],
        }[tier]

    def room(self, prompts: int, tokens: int) -> int:
        """The cache tokens that hold these prompts, each with a state and two checkpoints."""
        return prompts * (tokens + 64 + 3 * self.state_bytes // self.token_bytes)

    async def measure_sizes(self) -> None:
        async with self.engine(1024) as server:
            layout = (await state_of(server)).layout
        self.token_bytes = layout.block_bytes // layout.block_size
        self.state_bytes = layout.block_bytes * layout.checkpoint_blocks


async def state_of(server: Server) -> EngineState:
    async with httpx.AsyncClient(trust_env=False) as http:
        reply = await http.get(server.url + STATE_PATH)
    return msgspec.json.decode(reply.content, type=EngineState)


def unique(count: int, tokens: int, output: int = 1) -> list[Request]:
    return synthetic(count, prompt_tokens=tokens, output_tokens=output, seed=next(seeds))


async def send(server: Server, requests: list[Request], streams: int) -> Summary:
    return summarize(await at_concurrency(server.client, requests, streams))


def forget_pages(folder: Path) -> None:
    """Or the kernel would serve the disk tier from memory."""
    os.sync()
    for file in filter(Path.is_file, folder.rglob("*")):
        with file.open("rb") as opened:
            os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


async def restore(bench: Bench) -> None:
    """Each stream has a prefix of its own. For a store, a new engine gives the second answer."""
    print("\n| TTFT p50, ms | Cold | Restored | Hit | Advantage |\n|---|---|---|---|---|")
    length = bench.options.prefix + 16
    for streams in bench.options.streams:
        room = bench.room(streams, length)
        for tier in bench.options.tiers:
            prompts = unique(streams, length)
            async with bench.engine(room, *bench.flag(tier, room)) as server:
                cold = await send(server, prompts, streams)
                if tier == "host":
                    await send(server, unique(streams + 1, length), streams)
                    warm = await send(server, prompts, streams)
                else:
                    await send(server, prompts, streams)
            if tier != "host":
                forget_pages(bench.folder)
                async with bench.engine(room, *bench.flag(tier, room)) as server:
                    warm = await send(server, prompts, streams)
            print(
                f"| {streams} × {bench.options.prefix:,} from {tier} | {cold.ttft_p50 * 1000:,.0f} "
                f"| {warm.ttft_p50 * 1000:,.0f} | {warm.hit_rate:.0%} "
                f"| {cold.ttft_p50 / warm.ttft_p50:.1f}× |",
                flush=True,
            )


async def turns(bench: Bench, conversations: int = 16, count: int = 6, streams: int = 2) -> None:
    """Conversations take turns, first turns included. In the end they fill four device caches."""
    first, turn = bench.options.prefix // 8, bench.options.prefix // 32
    length = first + (count - 1) * turn
    room = bench.room(conversations, length) // 4
    whole = [request.prompt or [] for request in unique(conversations, length)]
    requests = [Request(each[: first + n * turn], 8) for n in range(count) for each in whole]
    title = f"{conversations} chats of {count} turns, {first} to {length} tokens"
    print(f"\n| {title} | Requests/s | Hit |\n|---|---|---|")
    for name, tokens, flags in (
        ("No tier", room, []),
        ("Host tier", room, bench.flag("host", room)),
        ("A device cache that holds it all", 5 * room, []),
    ):
        async with bench.engine(tokens, *flags) as server:
            result = await send(server, requests, streams)
        rate = result.requests / result.seconds
        print(f"| {name} | {rate:.2f} | {result.hit_rate:.0%} |", flush=True)


async def tax(bench: Bench) -> None:
    """Two engines take turns on new prompts, once the tiers' first allowance has been spent."""
    length = bench.options.prefix // 4
    room = bench.room(2, length)
    flags = [flag for tier in bench.options.tiers for flag in bench.flag(tier, room)]
    async with bench.engine(room) as plain, bench.engine(room, *flags) as tiered:
        deadline = time.monotonic() + 60
        await send(plain, unique(3, length), 1)
        while time.monotonic() < deadline:
            await send(tiered, unique(2, length), 1)
            if not any(t.writing for t in (await state_of(tiered)).tiers if t.name != "host"):
                break
        before, ratios = (await state_of(tiered)).counters, []
        for number in range(bench.options.tax_rounds):
            prompts, seconds = unique(2, length, output=8), {}
            for server in (plain, tiered)[:: 1 if number % 2 else -1]:
                seconds[server.url] = (await send(server, prompts, 1)).seconds
                await asyncio.sleep(0.05)
            ratios.append(seconds[tiered.url] / seconds[plain.url] - 1)
        after = (await state_of(tiered)).counters
    own = (after.cache_seconds - before.cache_seconds) / (
        after.taxed_seconds - before.taxed_seconds
    )
    error = 2 * statistics.stdev(ratios) / len(ratios) ** 0.5
    print(
        f"\nWith no reuse, the tiers cost {statistics.mean(ratios):+.1%} ± {error:.1%}. "
        f"The engine's own figure for its whole cache is {own:.2%}."
    )


async def main(options: argparse.Namespace) -> None:
    with tempfile.TemporaryDirectory() as scratch, contextlib.ExitStack() as stack:
        url = stack.enter_context(valkey(Path(scratch))).url if "shared" in options.tiers else ""
        bench = Bench(options, Path(scratch), url)
        await bench.measure_sizes()
        for name, part in zip(PARTS, (restore, turns, tax), strict=True):
            if name in options.parts:
                await part(bench)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--dummy", action="store_true", help="random weights")
    parser.add_argument("--prefix", type=int, default=2048)
    parser.add_argument("--streams", type=int, nargs="+", default=[1])
    tiers = ["host", "disk", "shared"]
    parser.add_argument("--tiers", nargs="+", choices=tiers, default=tiers)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--tax-rounds", type=int, default=30)
    parser.add_argument("--most-host-gibibytes", type=int, default=80)
    uvloop.run(main(parser.parse_args()))
