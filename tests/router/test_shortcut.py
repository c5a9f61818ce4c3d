"""Streams whose chunks come one at a time, and so go from socket to socket."""

import asyncio
import contextlib
from random import Random
from types import SimpleNamespace

import aiohttp
import pytest

from breakeven_router.relay import Relay
from tests.router.conftest import Client, until


@pytest.fixture
def through_a_choppy_network(stack):
    """An address for an engine, at which a third of its writes arrive in two parts."""
    random = Random(0)

    async def pump(reader, writer, share):
        with contextlib.suppress(ConnectionError), contextlib.closing(writer):
            while data := await reader.read(1 << 16):
                if random.random() < share:
                    cut = random.choice([1, 2, 3, 4, len(data) // 2, -4, -3, -2, -1])
                    writer.write(data[:cut])
                    await asyncio.sleep(0.001)
                    data = data[cut:]
                writer.write(data)

    async def start(engine):
        async def connect(reader, writer):
            theirs, to_them = await asyncio.open_connection("127.0.0.1", engine.port)
            await asyncio.gather(pump(reader, to_them, 0), pump(theirs, writer, 1 / 3))

        server = await asyncio.start_server(connect, "127.0.0.1", 0)
        stack.callback(server.close)
        return SimpleNamespace(url=f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}")

    return start


async def test_a_stream_is_whole_however_the_network_cuts_it(
    start_engines, start_router, through_a_choppy_network, session, monkeypatch
):
    long_way, send = [], Relay._send
    monkeypatch.setattr(Relay, "_send", lambda *a, **k: long_way.append(1) or send(*a, **k))
    [engine] = await start_engines(token_seconds=0.003)
    router = await start_router([await through_a_choppy_network(engine)])
    direct = await Client(engine.url, session).complete("hi", stream=True, max_tokens=100)
    for _ in range(3):  # on the same connections
        assert (await router.complete("hi", stream=True, max_tokens=100)).data == direct.data
    assert 3 < len(long_way) < 300
    assert await router.metric("output_tokens_total") == 300


async def test_a_client_of_http_1_0_gets_no_chunk_framing(start_engines, start_router, session):
    [engine] = await start_engines(token_seconds=0.003)
    router = await start_router([engine])
    direct = await Client(engine.url, session).complete("hi", stream=True, max_tokens=20)
    async with aiohttp.ClientSession(version=aiohttp.HttpVersion10) as old:
        reply = await Client(router.url, old).complete("hi", stream=True, max_tokens=20)
    assert reply.data == direct.data


@pytest.mark.parametrize(
    ("fault", "code"), [("stall_after", b"engine_stalled"), ("break_after", b"engine_broken")]
)
async def test_a_long_stream_fails_only_when_its_engine_does(
    start_engines, start_router, fault, code
):
    [engine] = await start_engines(token_seconds=0.03, **{fault: 50})
    router = await start_router([engine], stall_seconds=1)
    *events, error, _ = (await router.complete("hi", stream=True, max_tokens=99)).data.split(
        b"\n\n"
    )
    assert (len(events), code in error) == (50, True)


async def test_a_client_that_leaves_midway_stops_the_engine(start_engines, start_router):
    [engine] = await start_engines(token_seconds=0.01)
    router = await start_router([engine])
    request = asyncio.create_task(router.complete("hi", stream=True, max_tokens=100_000))
    await until(lambda: engine.counters.output_tokens > 10)
    request.cancel()
    await until(lambda: engine.seen[0].cancelled)
    assert (await router.complete("hi", stream=True)).data.endswith(b"data: [DONE]\n\n")
