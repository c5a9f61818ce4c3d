"""What a router spends: CPU per request beside its peers', placement time, and memory.

python -m benchmarks.routing.overhead PEERS_VENV
"""

import asyncio
import contextlib
import random
import re
import sys
import time
import tracemalloc
from array import array
from collections import defaultdict
from pathlib import Path
from statistics import fmean

import psutil
import uvloop

from benchmarks.routing.routers import router
from breakeven_bench.client import Request
from breakeven_bench.load import summarize
from breakeven_core.fleet import Fleet, Job, Replica
from breakeven_core.protocol import CacheEvent, TierChange, TierState
from tests.support.scripted_engine import ScriptedEngine

STREAMS, CHUNKS, TURNS, ROUNDS = 20, 128, 4, 3
OPEN_STREAMS = 2000
WORDS = re.findall(r"[a-z]+", f"{__doc__} {random.__doc__} {re.__doc__}")


def keys(count):
    return array("Q", (random.getrandbits(63) * 2 for _ in range(count)))


def filled(name, stored, **below):
    replica, state = Replica(name), ScriptedEngine(tiers=[TierState(n, 0) for n in below]).state
    tiers = {tier: TierChange(list(held)) for tier, held in below.items()}
    replica.apply(CacheEvent(0, state, snapshot=True, stored=list(stored), tiers=tiers), 0)
    return replica


def with_tiers(name, prompt):
    """Each tier takes the prompt a random way further, which is the most work."""
    device, host, disk, shared = sorted(random.sample(range(len(prompt)), 4))
    below = {"host": prompt[device:host], "disk": prompt[:disk], "shared": prompt[:shared]}
    return filled(name, prompt[:device], **below)


def placement():
    prompt = keys(100_000 // 16)
    fleets = {
        "": [filled(str(n), prompt[: random.randrange(len(prompt))]) for n in range(64)],
        " with three tiers": [with_tiers(str(n), prompt) for n in range(64)],
    }
    for kind, replicas in fleets.items():
        fleet, job, started = Fleet(), Job(100_000, lambda layout: prompt), time.process_time()
        for _ in range(200):
            fleet.cancel(fleet.book(job, replicas, 0))
        milliseconds = (time.process_time() - started) / 200 * 1000
        print(f"placing 100K tokens among 64 engines{kind}: {milliseconds:.2f} ms")


def index_memory():
    stored = keys(10_000_000 // 16)
    tracemalloc.start()
    replica = filled("", stored)
    mebibytes = tracemalloc.get_traced_memory()[0] / 2**20
    tracemalloc.stop()
    print(f"an index of {len(replica.index) * 16:,} tokens: {mebibytes:.0f} MiB")


def message(role, size):
    return {"role": role, "content": " ".join(random.choices(WORDS, k=size))[:size]}


class Engine(ScriptedEngine):
    """It has as much to do for a peer, which sends no token ids, as for Breakeven's router."""

    async def _generate(self, request, seen):
        self.seen.clear()
        if not seen.handoff:
            seen.body["prompt"] = list(str(seen.body["messages"]).encode()[::4])
        return await super()._generate(request, seen)


@contextlib.asynccontextmanager
async def router_process(name, engines, peers):
    before = set(psutil.Process().children())
    async with router(name, [engine.url for engine in engines], peers) as server:
        [process] = set(psutil.Process().children()) - before
        yield server.client, process


async def converse(client, messages, turns):
    for _ in range(turns):
        messages += [message("assistant", 200), message("user", 200)]
        summarize([await client.send(Request(messages=messages, max_tokens=CHUNKS))])


async def cpu_per_request(peers):
    routers, milliseconds = {}, defaultdict(lambda: defaultdict(list))
    async with contextlib.AsyncExitStack() as stack:
        for name in ("Breakeven", "smg", "vllm-router"):
            # Chunks are paced, so that a router gets them one at a time as it would from a model.
            engine = Engine(capacity_blocks=1 << 18, token_seconds=0.01)
            await stack.enter_async_context(engine)
            routers[name] = await stack.enter_async_context(router_process(name, [engine], peers))
        for kilobytes in (32, 400) * ROUNDS:
            for name, (client, process) in routers.items():
                chats = [
                    [message("user", kilobytes * 1000 // 32) for _ in range(32)]
                    for _ in range(STREAMS)
                ]
                for kind, turns in (("new", 1), ("warm", TURNS)):
                    before = sum(process.cpu_times()[:2])
                    await asyncio.gather(*(converse(client, chat, turns) for chat in chats))
                    each = (sum(process.cpu_times()[:2]) - before) / (STREAMS * turns)
                    milliseconds[f"a {kind} conversation of {kilobytes} KB"][name].append(
                        each * 1e3
                    )
    for case, by_router in milliseconds.items():
        means = (f"{name} {fmean(each):.1f}" for name, each in by_router.items())
        print(f"CPU ms for {case}: {', '.join(means)}")


async def open_streams():
    async with (
        Engine(token_seconds=1) as engine,
        router_process("Breakeven", [engine], None) as (client, process),
    ):
        idle = process.memory_info().rss >> 20
        requests = (
            Request(messages=[message("user", 4000)], max_tokens=20) for _ in range(OPEN_STREAMS)
        )
        replies = await asyncio.gather(*map(client.send, requests))
        summarize(replies)
        last_start = max(reply.first_token_at for reply in replies)
        together = sum(reply.ended_at > last_start for reply in replies)
        busy = process.memory_info().rss >> 20
        print(f"{together} streams open at once, none failed; memory {idle} → {busy} MiB")


if __name__ == "__main__":
    random.seed(0)
    placement()
    index_memory()
    uvloop.run(open_streams())
    uvloop.run(cpu_per_request(Path(sys.argv[1])))
