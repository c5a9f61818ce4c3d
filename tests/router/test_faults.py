"""Engines and clients that fail, hang or go away."""

import asyncio
import threading

import openai
import pytest

from breakeven_core.protocol import ENGINE_TOKEN_VARIABLE
from tests.router.conftest import document, until


@pytest.fixture
def openai_for(stack):
    async def connect(router):
        client = openai.AsyncOpenAI(base_url=f"{router.url}/v1", api_key="unused", max_retries=0)
        return await stack.enter_async_context(client)

    return connect


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ({"refuse_with": 503}, "refused"),
        ({"refuse_with": 500}, "error"),
        ({"break_after": 0}, "broken"),
        ({"stall_after": 0}, "stalled"),
    ],
)
async def test_a_request_that_has_sent_no_byte_moves_to_another_engine(
    start_engines, start_router, fault, reason, stream
):
    engines = await start_engines(2)
    router = await start_router(engines, stall_seconds=1 if reason == "stalled" else 60)
    prompt = document()
    home = (await router.complete(prompt)).engine
    sick, well = sorted(engines, key=lambda engine: engine.url != home)
    vars(sick).update(fault)

    reply = await router.complete(prompt, stream=stream)
    assert (reply.status, reply.engine) == (200, well.url)
    assert await router.metric("retries_total", reason=reason) == 1
    assert await router.metric("engine_open_requests") == 0


async def test_a_request_that_breaks_engines_is_not_given_to_them_all(start_engines, start_router):
    engines = await start_engines(6, break_after=0)
    reply = await (await start_router(engines)).complete("poison")
    assert (reply.status, reply.json["error"]["code"]) == (502, "engine_broken")
    assert sum(len(engine.seen) for engine in engines) == 3


async def test_a_sick_engine_is_taken_out_and_probed_back_in(start_engines, start_router):
    sick, well = await start_engines(2)
    router = await start_router([sick, well])
    sick.refuse_with = 503
    assert {(await router.complete(document())).status for _ in range(30)} == {200}
    assert router.route.ready_engines == [well.url]
    assert await router.metric("retries_total") == 1
    sick.refuse_with = None
    await until(lambda: sick.url in router.route.ready_engines)


async def test_an_engine_that_passes_its_probe_but_fails_requests_is_tried_ever_more_rarely(
    start_engines, start_router
):
    sick, well = await start_engines(2)
    router = await start_router([sick, well])
    link, spells = router.route.links[sick.url], []
    sick.refuse_with = 500
    for _ in range(3):
        link.shunned_until = 0  # as if its time were up
        await until(lambda: link.ready)
        while not link.shunned_until:
            assert (await router.complete(document())).engine == well.url
        spells.append(link._shun_seconds)
    assert spells == [1, 2, 4]

    link.shunned_until += 600
    await until(lambda: link.ready)
    sick.refuse_with = None
    assert {(await router.complete(document())).engine for _ in range(20)} == {well.url}
    await well.stop()
    assert (await router.complete(document())).engine == sick.url
    assert not link.shunned_until


async def test_a_request_that_fails_everywhere_puts_no_engine_in_doubt(start_engines, start_router):
    router = await start_router(await start_engines(2, break_after=0))
    assert (await router.complete("poison")).status == 502
    assert not any(link.shunned_until for link in router.route.links.values())


@pytest.mark.parametrize(
    ("fault", "message"), [("stall_after", "no progress"), ("break_after", "broke off")]
)
async def test_a_stream_that_fails_midway_raises_in_the_client_and_frees_its_slot(
    start_engines, start_router, openai_for, fault, message
):
    engines = await start_engines(2, **{fault: 1})
    router = await start_router(engines, stall_seconds=1 if fault == "stall_after" else 60)
    client, texts = await openai_for(router), []
    messages = [{"role": "user", "content": "hi"}]
    stream = await client.chat.completions.create(model="tiny", messages=messages, stream=True)
    with pytest.raises(openai.APIError, match=message):
        async for chunk in stream:
            texts.append(chunk.choices[0].delta.content)

    assert texts == ["x"]
    await until(lambda: not any(engine.running for engine in engines))
    assert [router.replica(engine).open_requests for engine in engines] == [0, 0]
    assert await router.metric("requests_total", code="200") == 0


async def test_a_long_unstreamed_reply_is_no_stall_while_the_engine_works(
    start_engines, start_router
):
    router = await start_router(await start_engines(token_seconds=0.05), stall_seconds=1)
    assert (await router.complete("hi", max_tokens=50)).status == 200


@pytest.mark.parametrize("stream", [False, True])
async def test_the_engine_stops_when_the_client_hangs_up(start_engines, start_router, stream):
    [engine] = await start_engines(stall_after=1)
    router = await start_router([engine])
    request = asyncio.create_task(router.complete(document(), stream=stream))
    await until(lambda: engine.counters.output_tokens)
    request.cancel()

    await until(lambda: engine.seen[0].cancelled)
    await router.settled(engine)
    assert await router.metric("requests_total", code="499") == 1
    assert await router.metric("open_requests") == 0
    assert router.route.ready_engines == [engine.url]


async def test_a_client_that_stops_reading_holds_back_the_engine_and_is_dropped(
    start_engines, start_router, session
):
    [engine] = await start_engines()
    router = await start_router([engine], stall_seconds=1)
    body = {"model": "tiny", "prompt": "hi", "stream": True, "max_tokens": 500_000}
    async with session.post(f"{router.url}/v1/completions", json=body):
        await until(lambda: engine.seen and not engine.running, seconds=120)
    assert engine.counters.output_tokens < 400_000
    assert router.route.ready_engines == [engine.url]
    assert await router.metric("retries_total") == 0


async def test_a_request_waits_for_an_engine_that_is_about_to_come(start_engines, start_router):
    router = await start_router([], wait_seconds=60)
    assert (await router.ask("GET", "/readyz")).status == 503
    request = asyncio.create_task(router.complete("hi"))
    await until(lambda: router.route.metrics.open_requests)
    assert await router.metric("queued_requests") == 1
    [engine] = await start_engines()
    router.route.set_engines([engine.url])
    assert (await request).status == 200
    assert (await router.ask("GET", "/readyz")).status == 200


async def test_a_dropped_engine_finishes_its_open_requests(start_engines, start_router):
    [old], [new] = await start_engines(token_seconds=0.05), await start_engines()
    router = await start_router([old])
    request = asyncio.create_task(router.complete("hi", max_tokens=20, stream=True))
    await until(lambda: old.running)
    router.route.set_engines([new.url])

    assert (await router.complete("hi")).engine == new.url
    assert (await request).data.endswith(b"data: [DONE]\n\n")
    await until(lambda: not old._followers)


async def test_with_no_engine_left_the_error_says_why(start_engines, start_router):
    [engine] = await start_engines()
    router = await start_router([engine], wait_seconds=0.1)
    await engine.stop()
    await until(lambda: router.route.links[engine.url].problem == "cannot be reached")
    reply = await router.complete("hi")
    assert reply.status == 503
    assert f"{engine.url} cannot be reached" in reply.json["error"]["message"]
    assert (await router.ask("GET", "/healthz")).status == 200


async def test_a_wrong_engine_token_is_named(start_engines, start_router):
    [engine] = await start_engines(token="right")
    router = await start_router([engine], token="wrong", wait=False, wait_seconds=0.1)
    await until(lambda: router.route.links[engine.url].tried)
    assert ENGINE_TOKEN_VARIABLE in (await router.complete("hi")).json["error"]["message"]


async def test_a_silent_engine_is_taken_out(start_engines, start_router, monkeypatch):
    monkeypatch.setattr("breakeven_router.link._SILENCE_SECONDS", 1)
    [engine] = await start_engines()
    router = await start_router([engine])
    engine.publish_bytes = lambda message: None
    await until(lambda: not router.route.ready_engines)


async def test_huge_prompts_being_tokenized_hold_up_nothing_else(
    start_engines, start_router, prompter, monkeypatch
):
    router = await start_router(await start_engines(max_model_len=1000))
    entered, go_on, completion = threading.Event(), threading.Event(), prompter.completion

    def slow_when_huge(body, **limits):
        if len(body["prompt"]) > 1000:
            entered.set()
            go_on.wait(60)
        return completion(body, **limits)

    monkeypatch.setattr(prompter, "completion", slow_when_huge)
    huge = [asyncio.create_task(router.complete("word " * 250_000)) for _ in range(6)]
    await until(lambda: entered.is_set() and router.route.metrics.open_requests == 6)
    assert (await router.ask("GET", "/healthz")).status == 200
    assert (await router.complete("hi", stream=True)).data.endswith(b"[DONE]\n\n")
    assert not any(request.done() for request in huge)

    go_on.set()
    codes = {reply.json["error"]["code"] for reply in await asyncio.gather(*huge)}
    assert codes == {"context_length_exceeded"}
