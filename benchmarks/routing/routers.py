"""Starts Breakeven's router or a peer on loopback, in front of given engines."""

import contextlib
import socket
import sys
import tempfile
from pathlib import Path

from benchmarks.servers import MODEL_NAME, serve

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
NAMES = ("Breakeven", "smg", "vllm-router", "round robin")
TUNED = {
    # Its default lets an engine get further ahead, which suits larger fleets.
    "smg, tuned": ["--policy=cache_aware", "--balance-abs-threshold=2"],
    # Its cache_aware policy does not read a chat's messages. This one hashes a session id.
    "vllm-router, sticky": ["--policy=consistent_hash"],
}


def _command(name, engines, peers, model):
    if name == "Breakeven":
        flags = [f"--model={model}", f"--served-model-name={MODEL_NAME}"]
        flags += (f"--engine={url}" for url in engines)
        return [sys.executable, "-m", "breakeven_cli", "router", *flags], "/readyz"
    with socket.create_server(("127.0.0.1", 0)) as free:
        metrics = ["--prometheus-host=127.0.0.1", f"--prometheus-port={free.getsockname()[1]}"]
    program = ["vllm-router"] if name.startswith("vllm-router") else ["smg", "launch"]
    policy = "round_robin" if name == "round robin" else "cache_aware"
    flags = ["--host=127.0.0.1", *metrics, *TUNED.get(name, [f"--policy={policy}"])]
    flags += ["--worker-urls", *engines]
    return [str(peers / "bin" / program[0]), *program[1:], *flags], "/readiness"


@contextlib.asynccontextmanager
async def router(name, engines, peers, model=MODEL):
    """`peers` is a virtual environment with smg and vllm-router. Round robin is smg's."""
    with tempfile.TemporaryDirectory() as folder:
        async with serve(
            *_command(name, engines, peers, model), Path(folder, f"{name}.log")
        ) as server:
            await server.ready
            yield server
