"""The routers in front of real CPU engines, on the conversations of tool-calling agents.

    python -m benchmarks.routing.agents gpt-4o-airline.json PEERS_VENV

The file is from github.com/sierra-research/tau-bench. The routers take turns on the same engines.
"""

import asyncio
import contextlib
import json
import os
import sys
import tempfile
from pathlib import Path
from random import Random

import httpx

from benchmarks.routing import trace
from benchmarks.routing.routers import MODEL, NAMES, router
from benchmarks.servers import ENGINE, MODEL_NAME, serve
from breakeven_bench.client import Request
from breakeven_bench.load import summarize
from breakeven_core.protocol import CACHING_PATH

ENGINES = max(len(os.sched_getaffinity(0)), 2)
AGENTS, TURNS, REPLY_TOKENS, THINK_SECONDS = 3 * ENGINES, 7, 8, 2.0
CACHE_TOKENS = 8192


async def play(client, messages, seed):
    random, replies = Random(seed), []
    ends = [end for end, message in enumerate(messages) if message["role"] == "assistant"]
    for end in ends[:TURNS]:
        await asyncio.sleep(random.uniform(0, 2 * THINK_SECONDS))
        replies.append(await client.send(Request(None, REPLY_TOKENS, messages[:end])))
    return replies


async def reset(engine, system):
    """Leaves only the system prompt cached, as it is on every engine of a running service."""
    async with httpx.AsyncClient(trust_env=False) as http:
        for enabled in (False, True):
            reply = await http.put(engine.url + CACHING_PATH, json={"enabled": enabled})
            reply.raise_for_status()
    summarize([await engine.client.send(Request(None, 1, [system]))])


async def main(path, peers):
    conversations = [each["traj"] for each in json.loads(path.read_text())][:AGENTS]
    command = [*ENGINE, f"--model={MODEL}", f"--served-model-name={MODEL_NAME}", "--threads=1"]
    command.append(f"--kv-cache-tokens={CACHE_TOKENS}")
    async with contextlib.AsyncExitStack() as stack:
        logs = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        engines = [
            await stack.enter_async_context(serve(command, "/readyz", logs / f"engine-{n}.log"))
            for n in range(ENGINES)
        ]
        await asyncio.gather(*(engine.ready for engine in engines))
        for name in NAMES:
            async with router(name, [engine.url for engine in engines], peers) as server:
                await asyncio.gather(*(reset(engine, conversations[0][0]) for engine in engines))
                played = await asyncio.gather(
                    *(play(server.client, each, seed) for seed, each in enumerate(conversations))
                )
            trace.report_replies(name, [reply for replies in played for reply in replies])


if __name__ == "__main__":
    asyncio.run(main(Path(sys.argv[1]), Path(sys.argv[2])))
