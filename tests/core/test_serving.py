import asyncio
import contextlib

import aiohttp
import pytest
from aiohttp import web

from breakeven_core import serving
from breakeven_core.errors import ConfigError, RequestError


@contextlib.asynccontextmanager
async def served(handler, drain_seconds=0):
    app = web.Application(middlewares=[serving.openai_errors], client_max_size=100)
    app.router.add_post("/", handler)
    listener = serving.listen("127.0.0.1", 0)
    async with serving.serving(app, listener, drain_seconds=drain_seconds):
        yield f"http://127.0.0.1:{listener.getsockname()[1]}/"


async def call(url, method="POST", **request):
    async with aiohttp.request(method, url, **request) as reply:
        return reply.status, await reply.json()


async def echo(request):
    return serving.json_response(serving.parse_body(await serving.read_body(request)))


async def test_every_refusal_has_openais_shape():
    async def chunks():
        yield b" " * 101

    async with served(echo) as url:
        replies = [
            await call(url, data=b"{"),
            await call(url + "other"),
            await call(url, "GET"),
            await call(url, data=b" " * 101),
            await call(url, data=chunks()),
        ]
    assert [status for status, _ in replies] == [400, 404, 405, 413, 413]
    for _, body in replies:
        assert body["error"].keys() == {"message", "type", "param", "code"}


async def test_a_crash_tells_the_client_nothing_of_its_cause():
    async def crash(_):
        raise KeyError("private")

    async with served(crash) as url:
        status, body = await call(url)
    assert (status, body["error"]["type"]) == (500, "server_error")
    assert "private" not in str(body)


@pytest.mark.parametrize(
    ("header", "accepted"),
    [
        ("Bearer s3", True),
        ("bearer  s3", True),
        ("Bearer s", False),
        ("Basic s3", False),
        ("s3", False),
    ],
)
async def test_only_the_right_bearer_token_passes(header, accepted):
    async def check(request):
        return serving.json_response(serving.bears(request, "s3"))

    async with served(check) as url:
        assert await call(url, headers={"Authorization": header}) == (200, accepted)


@pytest.mark.parametrize("drain_seconds", [0, 60])
async def test_an_open_request_gets_the_drain_time_and_no_more(drain_seconds):
    started = asyncio.Event()

    async def slow(_):
        started.set()
        await asyncio.sleep(0.3 if drain_seconds else 3600)
        return serving.json_response("done")

    async with served(slow, drain_seconds) as url:
        request = asyncio.create_task(call(url))
        await started.wait()
    [result] = await asyncio.gather(request, return_exceptions=True)
    assert result == (200, "done") if drain_seconds else isinstance(result, aiohttp.ClientError)


async def test_clients_that_keep_their_connections_lose_no_request_to_a_drain():
    replies = 0

    async def answer(request):
        response = web.StreamResponse()
        await response.prepare(request)
        await asyncio.sleep(0.005)
        return response

    async def back_to_back(url):
        nonlocal replies
        async with aiohttp.ClientSession() as session:
            while True:
                async with session.post(url) as reply:
                    await reply.read()
                replies += 1

    async with served(answer, drain_seconds=60) as url:
        clients = [asyncio.create_task(back_to_back(url)) for _ in range(16)]
        while replies < 100:
            await asyncio.sleep(0.01)
    # Only a new connection may fail, which a Service would have sent to another pod.
    endings = await asyncio.gather(*clients, return_exceptions=True)
    assert {type(ending) for ending in endings} == {aiohttp.ClientConnectorError}


def test_a_byte_order_mark_changes_nothing():
    assert serving.parse_body(b'\xef\xbb\xbf{"a": 1}\r\n') == {"a": 1}
    assert serving.parse_body(memoryview(b'\xef\xbb\xbf{"a": 1}')) == {"a": 1}


@pytest.mark.parametrize("data", [b'{"secret": ', b'{"a": "secret\xff"}', b'"secret"'])
def test_a_bad_body_is_never_quoted(data):
    with pytest.raises(RequestError) as refusal:
        serving.parse_body(data)
    assert "secret" not in str(refusal.value)


def test_a_taken_port_is_named():
    with serving.listen("127.0.0.1", 0) as taken, pytest.raises(ConfigError, match="in use"):
        serving.listen("127.0.0.1", taken.getsockname()[1])


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "", "192.0.2.1", "box"])
def test_a_host_beyond_loopback_needs_a_secret(host):
    serving.require_secret_beyond_loopback("localhost", False, "KEY")
    serving.require_secret_beyond_loopback(host, True, "KEY")
    with pytest.raises(ConfigError, match="set KEY"):
        serving.require_secret_beyond_loopback(host, False, "KEY")
