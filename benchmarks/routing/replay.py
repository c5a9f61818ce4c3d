"""The real routers over HTTP, on a stretch of the conversation trace, with simulated engines.

    python -m benchmarks.routing.replay conversation_trace.jsonl PEERS_VENV [--minutes N]

The arms run side by side in real time, each with 8 engines of its own.
"""

import argparse
import asyncio
import contextlib
import re
import sys
from pathlib import Path
from random import Random

import numpy as np
import uvloop
from tokenizers import Tokenizer

from benchmarks.routing import trace
from benchmarks.routing.engine import CACHE_TOKENS
from benchmarks.routing.routers import MODEL, NAMES, router
from breakeven_bench.client import Request
from breakeven_bench.load import on_schedule
from breakeven_core.hub import model_folder

ENGINES, SPEED = 8, 2.5
WARM_UP_MS = 120_000  # by then the caches have filled


def requests_of(lines):
    """Each block of the trace becomes 512 words, of one token each."""
    vocabulary = Tokenizer.from_file(str(model_folder(MODEL, None) / "tokenizer.json")).get_vocab()
    words = np.array(sorted(w[1:] for w in vocabulary if re.fullmatch("Ġ[a-z]{3,5}", w)), object)

    def block(number):
        return words[np.random.default_rng(number).integers(0, len(words), trace.TRACE_BLOCK)]

    for line in lines:
        prompt = np.concatenate([*map(block, line.hash_ids)])[: line.input_length]
        due = (line.timestamp - lines[0].timestamp) / 1000 / SPEED
        yield due, Request(" " + " ".join(prompt), line.output_length)


class Spread:
    """Sends each request through one of several routers, at random, as a Service does."""

    def __init__(self, clients):
        self._clients, self._random = clients, Random(0)

    async def send(self, request):
        return await self._random.choice(self._clients).send(request)


@contextlib.asynccontextmanager
async def simulated_engines():
    command = [sys.executable, "-m", "benchmarks.routing.server", str(ENGINES)]
    process = await asyncio.create_subprocess_exec(*command, stdout=asyncio.subprocess.PIPE)
    try:
        yield (await process.stdout.readline()).decode().split()
    finally:
        process.kill()
        await process.wait()


async def main(options):
    start = options.start * 60_000
    end = start + options.minutes * 60_000
    lines = [line for line in trace.read(options.trace) if start <= line.timestamp < end]
    skip = sum(line.timestamp < start + WARM_UP_MS for line in lines)
    requests = list(requests_of(lines))
    pooled = trace.pooled_hit_rate(lines, ENGINES * CACHE_TOKENS, skip)
    print(f"{len(lines) - skip} requests after {skip} to warm up; one cache hits {pooled:.1%}")

    async def arm(name, copies, number, ready):
        async with simulated_engines() as engines, contextlib.AsyncExitStack() as stack:
            servers = [
                await stack.enter_async_context(router(name, engines, options.peers))
                for _ in range(copies)
            ]
            await ready.wait()
            # The trace's requests come in bursts, 3 s apart. Each arm has the CPU for its own.
            await asyncio.sleep(2 + number / ready.parties * 3 / SPEED)
            replies = await on_schedule(Spread([server.client for server in servers]), requests)
        trace.report_replies(name if copies == 1 else f"{name}, {copies} routers", replies[skip:])

    arms = [(name, 1) for name in NAMES] + [("Breakeven", copies) for copies in options.routers]
    ready = asyncio.Barrier(len(arms))
    await asyncio.gather(*(arm(*each, number, ready) for number, each in enumerate(arms)))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", type=Path)
    parser.add_argument("peers", type=Path, help="a virtual environment with smg and vllm-router")
    parser.add_argument("--start", type=float, default=0, help="the minute of the trace")
    parser.add_argument("--minutes", type=float, default=9, help="of the trace's own time")
    parser.add_argument("--routers", type=int, nargs="*", default=[2, 3], help="further arms")
    uvloop.run(main(parser.parse_args()))
