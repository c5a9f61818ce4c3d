"""`breakeven router` as a process."""

import asyncio
import os
import re
import signal
import sys

import aiohttp
import pytest

from breakeven_core import serving
from tests.router.conftest import Client, until


@pytest.fixture
async def launch(model):
    processes = []

    async def launch(*flags, **variables):
        command = [sys.executable, "-m", "breakeven_cli", "router", "--model", str(model), *flags]
        process = await asyncio.create_subprocess_exec(
            *command, stderr=asyncio.subprocess.PIPE, env={**os.environ, **variables}
        )
        processes.append(process)
        return process

    yield launch
    for process in processes:
        if process.returncode is None:
            process.kill()
        await process.communicate()


async def log_line(process, pattern):
    async for line in process.stderr:
        if found := re.search(pattern, line.decode()):
            return found
    raise AssertionError(f"the router ended without logging {pattern!r}")


async def test_it_finds_engines_by_dns_and_finishes_open_streams_on_sigterm(
    launch, start_engines, session
):
    [engine] = await start_engines(token="internal", token_seconds=0.02)
    process = await launch(
        *("--port=0", f"--engine-dns=127.0.0.1:{engine.port}", "--served-model-name=tiny"),
        BREAKEVEN_API_KEY="client\n",
        BREAKEVEN_ENGINE_TOKEN="internal",
    )
    port = int((await log_line(process, r"port (\d+)"))[1])
    router = Client(f"http://127.0.0.1:{port}", session)
    request = asyncio.create_task(router.complete("hi", key="client", stream=True, max_tokens=100))
    await until(lambda: engine.running)

    process.send_signal(signal.SIGTERM)
    reply = await request
    assert reply.data.count(b'"text":"x"') == 100
    assert reply.data.endswith(b"data: [DONE]\n\n")
    assert await process.wait() == 0
    assert b"Traceback" not in await process.stderr.read()
    with pytest.raises(aiohttp.ClientConnectionError):
        await router.complete("hi", key="client")


async def test_ctrl_c_does_not_wait_for_open_requests(launch, start_engines, session):
    [engine] = await start_engines(stall_after=0)
    patient = ("--drain-seconds=9999", "--stall-seconds=9999")
    process = await launch("--port=0", f"--engine={engine.url}", *patient)
    port = int((await log_line(process, r"port (\d+)"))[1])
    router = Client(f"http://127.0.0.1:{port}", session)
    request = asyncio.create_task(router.complete("hi", model=None))
    await until(lambda: engine.running)

    process.send_signal(signal.SIGINT)
    with pytest.raises(aiohttp.ClientConnectionError):
        await request
    assert b"Traceback" not in await process.stderr.read()


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ([], "needs engines"),
        (["--engine=ftp://127.0.0.1"], "is not a URL"),
        (["--engine-dns=localhost"], "HOST:PORT"),
        (["--engine=127.0.0.1:{port}", "--host=0.0.0.0"], "set BREAKEVEN_API_KEY"),
        (["--engine=127.0.0.1:{port}", "--port={port}"], "already in use"),
        (["--engine=127.0.0.1:{port}", "--port=0", "--model=/no/model"], "does not exist"),
    ],
)
async def test_a_bad_flag_gets_one_line_that_names_it(launch, flags, cause):
    with serving.listen("127.0.0.1", 0) as taken:
        process = await launch(*(flag.format(port=taken.getsockname()[1]) for flag in flags))
        [line] = (await process.stderr.read()).decode().splitlines()
    assert line.startswith("error: ") and cause in line
    assert await process.wait() == 1
