"""The engine on this machine's CPUs, over HTTP, and beside llama.cpp if that is given.

python -m benchmarks.cpu
python -m benchmarks.cpu --llama-server build/bin/llama-server --gguf smollm2-bf16.gguf

Build llama.cpp with GGML_NATIVE=ON, and convert the model to the type that the engine reports.
"""

import argparse
import asyncio
import os
import tempfile
from contextlib import AsyncExitStack
from pathlib import Path

import uvloop

from benchmarks.servers import ENGINE, MODEL_NAME, serve
from benchmarks.workloads import decode, first_token, table, throughput

WORKS = [
    first_token("TTFT, 2,032 new", 2032, requests=3),
    first_token("TTFT, 2,000 cached + 32", 2032, shared=2000),
    decode("Decode, one stream", 1, 32, 64),
    decode("Decode, 16 streams, short prompts", 16, 32, 64),
    decode("Decode, 16 streams on one 2K prefix", 16, 2032, 64, shared=2000),
    throughput("32 × 32 in, 64 out", 32, 32, 64),
]


async def main(options: argparse.Namespace) -> None:
    ours = [*ENGINE, f"--model={options.model}", f"--served-model-name={MODEL_NAME}"]
    commands = {"Breakeven": (ours, "/readyz")}
    if options.llama_server:
        threads = str(len(os.sched_getaffinity(0)))
        theirs = [options.llama_server, "--model", options.gguf, "--host", "127.0.0.1"]
        theirs += ["--threads", threads, "--parallel", "32", "--ctx-size", "81920"]
        commands["llama.cpp"] = theirs, "/health"
    async with AsyncExitStack() as stack:
        logs = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        servers = {
            name: await stack.enter_async_context(serve(*command, logs / f"{name}.log"))
            for name, command in commands.items()
        }
        await asyncio.gather(*(server.ready for server in servers.values()))
        clients = {name: server.client for name, server in servers.items()}
        await table(options.model, clients, WORKS, options.rounds)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--llama-server")
    parser.add_argument("--gguf")
    parser.add_argument("--rounds", type=int, default=3)
    uvloop.run(main(parser.parse_args()))
