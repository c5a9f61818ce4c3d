import asyncio
import contextlib

import pytest
from aiohttp import web

from breakeven_bench.client import Client, Request
from breakeven_bench.load import (
    LoadError,
    at_concurrency,
    converse,
    on_schedule,
    summarize,
    synthetic,
)
from breakeven_core import serving
from tests.support.scripted_engine import ScriptedEngine


@contextlib.asynccontextmanager
async def streaming(*parts):
    """A server that sends each part in its own write."""

    async def reply(request):
        response = web.StreamResponse()
        await response.prepare(request)
        for part in parts:
            await response.write(part)
            await asyncio.sleep(0.05)
        return response

    app = web.Application()
    app.router.add_post("/v1/chat/completions", reply)
    listener = serving.listen("127.0.0.1", 0)
    async with (
        serving.serving(app, listener, drain_seconds=0.1),
        Client(f"http://127.0.0.1:{listener.getsockname()[1]}/v1", "m") as client,
    ):
        yield client


async def test_256_streams_are_open_at_once_and_report_their_tokens_and_hits():
    requests = synthetic(256, prompt_tokens=128, output_tokens=3, shared_tokens=64, seed=1)
    async with ScriptedEngine(header_seconds=0.01, stall_after=1) as engine:
        async with Client(engine.url, "m") as client:
            load = asyncio.create_task(at_concurrency(client, requests, 256))
            while engine.running < 256:
                await asyncio.sleep(0.01)
            load.cancel()
        engine.stall_after = None
        engine.cache.clear()
        async with Client(engine.url, "m") as client:
            summary = summarize(await at_concurrency(client, requests, 256))
    assert (summary.requests, summary.prompt_tokens, summary.output_tokens) == (256, 32768, 768)
    assert summary.hit_rate == 255 * 64 / 32768
    assert 0 < summary.ttft_p50 <= summary.ttft_p95 <= summary.seconds


def test_synthetic_prompts_share_only_their_prefix_across_seeds():
    one, other = (
        synthetic(2, prompt_tokens=32, output_tokens=1, shared_tokens=16, seed=seed)[0].prompt
        for seed in (0, 1)
    )
    assert one[:16] == other[:16]
    assert one[16] != other[16]


async def test_a_role_chunk_is_not_the_first_token_and_events_may_be_cut_anywhere():
    async with streaming(
        b'data: {"choices":[{"delta":{"role":"assistant","content":""}}]}\r\n\r\n: ping\n\nda',
        b'ta: {"choices":[{"delta":{"content":"Hi"},"finish_reason":"stop"}],"usage":null}\n\n',
        b'data: {"choices":[],"usage":{"prompt_tokens":7,"completion_tokens":1,',
        b'"prompt_tokens_details":null}}\n\ndata: [DONE]\n\n',
    ) as client:
        reply = await client.send(Request(messages=[]))
    assert (reply.text, reply.prompt_tokens, reply.cached_tokens) == ("Hi", 7, 0)
    assert reply.ttft >= 0.04
    assert reply.error is None
    assert reply.tpot is None


@pytest.mark.parametrize(
    ("ending", "error"),
    [
        (b"", "ended before the reply"),
        (b'data: {"error":{"message":"the engine stalled"}}\n\n', "the engine stalled"),
    ],
)
async def test_a_broken_stream_is_a_failure(ending, error):
    async with streaming(b'data: {"choices":[{"delta":{"content":"Hi"}}]}\n\n', ending) as client:
        assert error in (await client.send(Request(messages=[]))).error


async def test_a_run_with_a_failed_request_has_no_summary():
    async with ScriptedEngine(refuse_with=429) as engine, Client(engine.url, "m") as client:
        replies = await on_schedule(client, [(0, Request("a")), (0.01, Request("b"))])
    with pytest.raises(LoadError, match=r"2 of 2 .* status 429: refused by the script"):
        summarize(replies)


async def test_a_mistyped_address_is_named_as_the_cause():
    async with Client("127.0.0.1:99999", "m") as client:
        reply = await client.send(Request("a"))
    assert reply.error == "http://127.0.0.1:99999/v1 is not a valid URL"


async def test_a_conversation_carries_the_real_replies():
    async with ScriptedEngine(token="key") as engine, Client(engine.url, "m", "key") as client:
        replies = [reply async for reply in converse(client, "Be brief.", ["One?", "Two?"], 2)]
    assert [reply.text for reply in replies] == ["xx", "xx"]
    contents = [message["content"] for message in engine.seen[-1].body["messages"]]
    assert contents == ["Be brief.", "One?", "xx", "Two?"]
