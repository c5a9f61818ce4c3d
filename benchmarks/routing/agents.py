"""The routers in front of real CPU engines, on the conversations of tool-calling agents.

    python -m benchmarks.routing.agents gpt-4o-airline.json PEERS_VENV [ROUTER ...]

The file is from github.com/sierra-research/tau-bench. The routers take turns on the same engines.
The model has SmolLM2's tokenizer and template, but is small and random so that two cores can serve
enough requests. Together the caches hold about the open conversations, and one alone does not.
"""

import asyncio
import contextlib
import json
import sys
import tempfile
from pathlib import Path
from random import Random

import httpx
from transformers import AutoConfig, AutoTokenizer

from benchmarks.routing import trace
from benchmarks.routing.front import front
from benchmarks.routing.routers import MODEL, NAMES, TUNED, router
from benchmarks.servers import ENGINE, MODEL_NAME, serve
from breakeven_bench.client import Request
from breakeven_bench.load import summarize
from breakeven_core.prompts import Prompter
from breakeven_core.protocol import CACHING_PATH

ENGINES, CACHE_TOKENS = 4, 12_288
AGENTS, CONVERSATIONS, REPLY_TOKENS, THINK_SECONDS = 20, 48, 4, 0.8
SHAPE = {
    "num_hidden_layers": 2,
    "hidden_size": 128,
    "intermediate_size": 512,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "max_position_embeddings": CACHE_TOKENS,
}


def small_model(folder):
    AutoConfig.from_pretrained(MODEL, **SHAPE).save_pretrained(folder)
    AutoTokenizer.from_pretrained(MODEL).save_pretrained(folder)
    return folder


async def play(client, conversations, sticky):
    """One agent takes conversations until none is left."""
    replies = []
    for seed, messages in conversations:
        random = Random(seed)
        session = {"session_params": {"session_id": str(seed)}} if sticky else {}
        for end, message in enumerate(messages):
            if message["role"] == "assistant":
                await asyncio.sleep(random.uniform(0, 2 * THINK_SECONDS))
                request = Request(None, REPLY_TOKENS, messages[:end], extra=session)
                replies.append(await client.send(request))
    return replies


async def reset(engine, system):
    """Leaves only the system prompt cached, as it is on every engine of a running service."""
    async with httpx.AsyncClient(trust_env=False) as http:
        for enabled in (False, True):
            reply = await http.put(engine.url + CACHING_PATH, json={"enabled": enabled})
            reply.raise_for_status()
    summarize([await engine.client.send(Request(None, 1, [system]))])


async def main(path, peers, names):
    conversations = [each["traj"] for each in json.loads(path.read_text())][:CONVERSATIONS]
    async with contextlib.AsyncExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        model = small_model(folder / "model")
        command = [*ENGINE, f"--model={model}", f"--served-model-name={MODEL_NAME}", "--threads=1"]
        command += ["--load-format=dummy", f"--kv-cache-tokens={CACHE_TOKENS}"]
        engines = [
            await stack.enter_async_context(serve(command, "/readyz", folder / f"engine-{n}.log"))
            for n in range(ENGINES)
        ]
        await asyncio.gather(*(engine.ready for engine in engines))
        prompter, direct = Prompter(model), [engine.url for engine in engines]
        fronts = [await stack.enter_async_context(front(url, prompter)) for url in direct]
        for name in names:
            urls = direct if name == "Breakeven" else fronts
            async with router(name, urls, peers, model) as server:
                await asyncio.gather(*(reset(engine, conversations[0][0]) for engine in engines))
                left = enumerate(conversations)
                played = await asyncio.gather(
                    *(play(server.client, left, "sticky" in name) for _ in range(AGENTS))
                )
            replies = [reply for replies in played for reply in replies]
            trace.report_replies(name, replies)
            computed = sum(reply.prompt_tokens - reply.cached_tokens for reply in replies)
            print(f"{'':24} {len(replies)} requests; {computed:,} prompt tokens computed")


if __name__ == "__main__":
    asyncio.run(main(Path(sys.argv[1]), Path(sys.argv[2]), sys.argv[3:] or (*NAMES, *TUNED)))
