"""The bounded queue."""

import asyncio

import openai
import pytest

from breakeven_core.protocol import EngineLoad
from tests.router.conftest import document, until


async def test_a_burst_past_the_bound_gets_429_and_the_rest_is_served(start_engines, start_router):
    # These engines never report a request as running, so all that they are sent counts as queued.
    engines = await start_engines(2, stall_after=0)
    router = await start_router(engines, max_queued=3)
    for engine in engines:
        engine.publish_bytes = lambda message: None
    requests = [asyncio.create_task(router.complete(document())) for _ in range(10)]
    await until(lambda: sum(request.done() for request in requests) == 4)
    await until(lambda: sum(engine.running for engine in engines) == 6)

    for reply in (request.result() for request in requests if request.done()):
        assert (reply.status, reply.json["error"]["code"]) == (429, "queue_full")
        assert reply.headers["Retry-After"] == "1"
    assert await router.metric("queued_requests") == 6
    assert await router.metric("requests_total", code="429") == 4

    for request in requests:
        request.cancel()
    await until(lambda: not router.route.backlog.requests)
    for engine in engines:
        engine.stall_after = None
    assert (await router.complete(document())).status == 200


async def test_running_requests_take_no_place_in_the_queue(start_engines, start_router, stack):
    [engine] = await start_engines(stall_after=1)
    router = await start_router([engine], max_queued=1)
    for count in range(1, 5):
        stack.callback(asyncio.create_task(router.complete(document(), stream=True)).cancel)
        await until(lambda count=count: router.replica(engine).state.load.running == count)
    assert await router.metric("queued_requests") == 0


async def test_the_queue_of_other_routers_counts_and_sets_the_time_to_retry(
    start_engines, start_router
):
    [engine] = await start_engines()
    router = await start_router([engine], max_queued=5)
    engine.publish_bytes = lambda message: None
    await asyncio.sleep(0.3)
    router.replica(engine).state.load = EngineLoad(running=1, waiting=5, prefill_seconds=6.2)
    async with openai.AsyncOpenAI(base_url=f"{router.url}/v1", api_key="-", max_retries=0) as api:
        with pytest.raises(openai.RateLimitError, match="5 requests are waiting") as refusal:
            await api.completions.create(model="tiny", prompt="hi")
    assert refusal.value.response.headers["Retry-After"] == "7"


async def test_bodies_that_wait_for_an_engine_are_bounded_in_bytes(start_router, monkeypatch):
    monkeypatch.setattr("breakeven_router.backlog._MAX_HELD_BYTES", 1 << 20)
    router = await start_router([], wait_seconds=60)
    first = asyncio.create_task(router.complete("a" * 600_000))
    await until(lambda: router.route.backlog.requests)
    refused = await router.complete("b" * 600_000)
    assert (refused.status, refused.headers["Retry-After"]) == (429, "1")
    assert "1 MiB of requests" in refused.json["error"]["message"]
    first.cancel()
