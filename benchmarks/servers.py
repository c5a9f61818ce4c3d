"""Starts Breakeven's engine and its peers on loopback, for the benchmarks that compare them."""

import asyncio
import contextlib
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import httpx

from breakeven_bench.client import Client

MODEL_NAME = "model"
ENGINE = [sys.executable, "-m", "breakeven_cli", "engine"]


@dataclass
class Server:
    url: str
    client: Client
    ready: asyncio.Task[float]
    """Gives the seconds from the start to the first healthy answer."""


@contextlib.asynccontextmanager
async def serve(command: Sequence[str], probe: str, log: Path) -> AsyncIterator[Server]:
    """Adds `--port`. The server loads in the background."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    url = f"http://127.0.0.1:{port}"
    with log.open("w") as output:
        process = subprocess.Popen(
            [*command, "--port", str(port)], stdout=output, stderr=output, start_new_session=True
        )

    async def wait_until_ready() -> float:
        started = time.monotonic()
        async with httpx.AsyncClient(trust_env=False) as http:
            while process.poll() is None:
                with contextlib.suppress(httpx.HTTPError):
                    if (await http.get(url + probe)).is_success:
                        return time.monotonic() - started
                await asyncio.sleep(0.25)
        raise SystemExit(f"{log.stem} did not start:\n{log.read_text()[-3000:]}")

    ready = asyncio.create_task(wait_until_ready())
    try:
        async with Client(url, MODEL_NAME) as client:
            yield Server(url, client, ready)
    finally:
        ready.cancel()
        process.terminate()  # an orderly end has freed the GPU's memory by the time it returns
        with contextlib.suppress(subprocess.TimeoutExpired):
            await asyncio.to_thread(process.wait, 30)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
