"""What a router spends: CPU per request, time per placement, and memory for its index.

python -m benchmarks.router
"""

import asyncio
import random
import re
import sys
import time
import tracemalloc
from array import array

import aiohttp
import msgspec

from breakeven_core.fleet import Fleet, Job, Replica
from breakeven_core.protocol import CacheEvent
from tests.support.scripted_engine import ScriptedEngine

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
STREAMS, CHUNKS, TURNS = 20, 128, 10
WORDS = re.findall(r"[a-z]+", f"{__doc__} {random.__doc__} {re.__doc__}")


def keys(count):
    return array("Q", (random.getrandbits(63) * 2 for _ in range(count)))


def filled(name, stored):
    replica = Replica(name)
    replica.apply(CacheEvent(0, ScriptedEngine().state, snapshot=True, stored=list(stored)), 0)
    return replica


def placement():
    prompt = keys(100_000 // 16)
    replicas = [filled(str(n), prompt[: random.randrange(len(prompt))]) for n in range(64)]
    fleet, job, started = Fleet(), Job(100_000, lambda layout: prompt), time.process_time()
    for _ in range(200):
        fleet.cancel(fleet.book(job, replicas, 0))
    milliseconds = (time.process_time() - started) / 200 * 1000
    print(f"placing 100K tokens among 64 engines: {milliseconds:.2f} ms")


def index_memory():
    stored = keys(10_000_000 // 16)
    tracemalloc.start()
    replica = filled("", stored)
    mebibytes = tracemalloc.get_traced_memory()[0] / 2**20
    tracemalloc.stop()
    print(f"an index of {len(replica.index) * 16:,} tokens: {mebibytes:.0f} MiB")


def message(role, size):
    return {"role": role, "content": " ".join(random.choices(WORDS, k=size))[:size]}


async def cpu_seconds(session, url):
    async with session.get(f"{url}/metrics") as reply:
        return float(re.search(r"\nbreakeven_router_process_cpu\S+ (\S+)", await reply.text())[1])


async def converse(session, url, messages, turns):
    for _ in range(turns):
        messages += [message("assistant", 200), message("user", 200)]
        body = msgspec.json.encode({"messages": messages, "stream": True, "max_tokens": CHUNKS})
        async with session.post(f"{url}/v1/chat/completions", data=body) as reply:
            assert (await reply.read()).endswith(b"[DONE]\n\n")


async def cpu_per_request():
    # Chunks are paced, so that the router gets them one at a time as it would from a model.
    engine = ScriptedEngine(capacity_blocks=1 << 20, token_seconds=0.01)
    async with engine, aiohttp.ClientSession() as session:
        command = ["-m", "breakeven_cli", "router", f"--model={MODEL}", f"--engine={engine.url}"]
        router = await asyncio.create_subprocess_exec(
            sys.executable, *command, "--port=0", stderr=asyncio.subprocess.PIPE
        )
        try:
            port = re.search(rb"port (\d+)", await router.stderr.readuntil(b" is ready"))[1]
            url = f"http://127.0.0.1:{int(port)}"
            for kilobytes in (32, 400):
                chats = [
                    [message("user", kilobytes * 1000 // 32) for _ in range(32)]
                    for _ in range(STREAMS)
                ]
                for name, turns in (("new", 1), ("warm", TURNS)):
                    before = await cpu_seconds(session, url)
                    await asyncio.gather(*(converse(session, url, chat, turns) for chat in chats))
                    each = (await cpu_seconds(session, url) - before) / (STREAMS * turns)
                    print(f"a {name} conversation of {kilobytes} KB: {each * 1000:.1f} ms of CPU")
        finally:
            router.terminate()
            await router.wait()


if __name__ == "__main__":
    random.seed(0)
    placement()
    index_memory()
    asyncio.run(cpu_per_request())
