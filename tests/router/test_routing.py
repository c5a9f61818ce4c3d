"""Requests go where they hit, and the index follows the engines."""

import asyncio
import json
from collections import Counter

import pytest

from tests.router.conftest import document, until

SYSTEM = {"role": "system", "content": "Be brief, and be kind. " * 100}
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": {"type": "object"}}}]


def user(text):
    return {"role": "user", "content": text}


@pytest.mark.parametrize("header_seconds", [0, 2])
@pytest.mark.parametrize("route", ["chat", "text", "ids"])
async def test_a_burst_on_one_prefix_gives_no_engine_over_half(
    start_engines, start_router, route, header_seconds
):
    engines = await start_engines(4, header_seconds=header_seconds)
    router = await start_router(engines)
    prefix = SYSTEM["content"] * 10
    prompts = {
        "chat": lambda n: [user(prefix), user(str(n))],
        "text": lambda n: f"{prefix}{n}",
        "ids": lambda n: [*prefix.encode(), n],
    }
    for engine in engines:
        engine.stall_after = 1
    burst = [
        asyncio.create_task(router.complete(prompts[route](n), stream=True)) for n in range(64)
    ]
    await until(lambda: sum(engine.running for engine in engines) == 64)

    assert max(engine.running for engine in engines) <= 32
    for engine in engines:
        assert sum(seen.cached_tokens == 0 for seen in engine.seen) <= 1
    for request in burst:
        request.cancel()


@pytest.mark.parametrize("length", [3, 17, 40, 2000])
async def test_a_repeat_follows_the_first_request_before_any_event_arrives(
    start_engines, start_router, length
):
    engines = await start_engines(4)
    router = await start_router(engines)
    for engine in engines:
        engine.publish = lambda **change: None
    for _ in range(5):
        prompt = document(length)
        first, second = await router.complete(prompt), await router.complete(prompt)
        assert second.engine == first.engine
        assert second.cached_tokens == (length - 1) // 16 * 16


async def test_a_quiet_fleet_fills_every_cache_despite_a_shared_header(start_engines, start_router):
    router = await start_router(await start_engines(3))
    replies = [
        await router.complete("a header of two blocks, or so, " * 1 + document(900))
        for _ in range(60)
    ]
    assert len({reply.engine for reply in replies}) == 3


async def test_two_routers_send_a_new_prefix_to_the_same_engine(start_engines, start_router):
    engines = await start_engines(4)
    routers = [await start_router(engines), await start_router(engines)]
    for engine in engines:
        engine.publish = lambda **change: None
    for _ in range(8):
        prefix = document()
        one, other = [await router.complete(prefix + document()) for router in routers]
        assert one.engine == other.engine


async def test_a_router_that_starts_late_learns_what_is_cached(start_engines, start_router):
    engines = await start_engines(4)
    early = await start_router(engines)
    prompts = [document() for _ in range(8)]
    homes = [(await early.complete(prompt)).engine for prompt in prompts]
    late = await start_router(engines)
    assert [(await late.complete(prompt + "?")).engine for prompt in prompts] == homes
    assert await late.metric("predicted_cached_tokens_total") == 8 * 400


@pytest.mark.parametrize("checkpoint_blocks", [0, 8])
async def test_the_predicted_hit_of_a_tool_conversation_is_the_real_one(
    start_engines, start_router, checkpoint_blocks
):
    router = await start_router(await start_engines(3, checkpoint_blocks=checkpoint_blocks))
    messages, previous, total = [SYSTEM], 0, 0
    for turn in range(5):
        messages.append(user(f"And in city {turn}?"))
        reply = await router.complete(messages, tools=TOOLS)
        assert reply.cached_tokens >= previous - 16
        previous, total = reply.json["usage"]["prompt_tokens"], total + reply.cached_tokens
        assert await router.metric("predicted_cached_tokens_total") == total
        call = {"name": "weather", "arguments": json.dumps({"city": turn})}
        messages += [
            {
                "role": "assistant",
                "tool_calls": [{"id": "1", "type": "function", "function": call}],
            },
            {"role": "tool", "tool_call_id": "1", "content": "rain"},
        ]


async def test_a_hybrid_prefix_counts_only_once_a_checkpoint_reaches_it(
    start_engines, start_router
):
    router = await start_router(await start_engines(checkpoint_blocks=8))
    prefix = document(320)
    hits = [(await router.complete(prefix + document())).cached_tokens for _ in range(3)]
    assert hits == [0, 0, 320]
    assert await router.metric("predicted_cached_tokens_total") == 320


@pytest.mark.parametrize(("checkpoint_blocks", "points"), [(0, 0), (8, 2)])
async def test_only_hybrid_engines_are_sent_resume_points(
    start_engines, start_router, checkpoint_blocks, points
):
    [engine] = await start_engines(checkpoint_blocks=checkpoint_blocks)
    await (await start_router([engine])).complete([SYSTEM, user("hello")])
    assert len(engine.seen[0].handoff.resume_points) == points


async def test_the_next_turn_is_credited_with_the_reply(start_engines, start_router):
    engines = await start_engines(2)
    router = await start_router(engines)
    for engine in engines:
        engine.publish = lambda **change: None
    await router.complete("Q", max_tokens=200)
    assert (await router.complete("Q" + "x" * 200 + "more")).cached_tokens == 192
    assert await router.metric("predicted_cached_tokens_total") == 192


async def test_engines_that_hash_differently_are_each_hit(start_engines, start_router):
    engines = [*await start_engines(), *await start_engines(block_size=64, seed="other")]
    router = await start_router(engines)
    hits = Counter()
    for _ in range(30):
        prompt = document(100)
        first, second = await router.complete(prompt), await router.complete(prompt)
        hits[first.engine, second.cached_tokens] += 1
    assert hits.keys() == {(engines[0].url, 96), (engines[1].url, 64)}
    predicted = await router.metric("predicted_cached_tokens_total")
    assert predicted == await router.metric("cached_tokens_total")


async def test_a_new_engine_on_an_old_address_has_no_credit(start_engines, start_router):
    [old] = await start_engines()
    router = await start_router([old])
    prompts = [document() for _ in range(20)]
    await asyncio.gather(*map(router.complete, prompts))
    for key in range(0, 2000, 2):
        old.publish(stored=[key])
    await old.stop()
    [new] = await start_engines(port=old.port)
    await until(lambda: router.replica(new).state.boot_id == new.boot_id)

    assert len(router.replica(new).index) == 0
    assert (await router.complete(prompts[0])).cached_tokens == 0
    assert await router.metric("predicted_cached_tokens_total") == 0


async def test_one_reply_with_no_hit_corrects_the_whole_index(start_engines, start_router):
    [engine] = await start_engines()
    router = await start_router([engine])
    one, other = document(), document()
    await router.complete(one)
    await router.complete(other)
    await router.settled(engine)
    engine.cache.clear()

    assert (await router.complete(one)).cached_tokens == 0
    await router.settled(engine)
    assert len(router.replica(engine).index) == 25
    assert await router.metric("resyncs_total", reason="short_hit") == 1


@pytest.mark.parametrize("reason", ["gap", "malformed"])
async def test_a_lost_or_unreadable_event_leads_to_a_snapshot(start_engines, start_router, reason):
    [engine] = await start_engines()
    router = await start_router([engine])
    engine.cache[42] = 1
    if reason == "gap":
        engine.sequence += 1
    else:
        engine.publish_bytes(b"\xc1 not msgpack")
    await router.settled(engine)
    assert await router.metric("resyncs_total", reason=reason) == 1
    assert (await router.complete("still served")).status == 200


async def test_the_index_levels_off_under_ten_times_what_engines_hold(start_engines, start_router):
    engines = await start_engines(2, capacity_blocks=100)
    router = await start_router(engines)
    for _ in range(80):
        await router.complete(document(400))
    for engine in engines:
        await router.settled(engine)
        assert len(router.replica(engine).index) == 100


async def test_no_hit_is_predicted_while_caching_is_off(start_engines, start_router):
    [engine] = await start_engines()
    router = await start_router([engine])
    prompt = document()
    await router.complete(prompt)
    engine.switch(False)
    await until(lambda: not router.replica(engine).state.caching)
    await router.complete(prompt)
    await router.complete(prompt)
    assert await router.metric("predicted_cached_tokens_total") == 0
    assert await router.metric("engine_caching") == 0


async def test_load_from_other_routers_is_avoided(start_engines, start_router):
    busy, idle = await start_engines(2)
    busy.running = 50
    router = await start_router([busy, idle])
    assert {(await router.complete(document())).engine for _ in range(10)} == {idle.url}


async def test_a_long_prompt_goes_to_an_engine_that_can_hold_it(start_engines, start_router):
    [short], [long] = await start_engines(max_model_len=100), await start_engines()
    router = await start_router([short, long])
    assert {(await router.complete(document(200))).engine for _ in range(10)} == {long.url}
