"""A router in front of adapters, each in front of a stand-in for vLLM."""

import asyncio
import json

import pytest

from breakeven_core import protocol
from breakeven_router.keys import ApiKeys
from tests.router.conftest import document, until


@pytest.fixture
def keys(tmp_path):
    for tenant in ("ann", "bob"):
        (tmp_path / tenant).write_text(f"key-{tenant}")
    return ApiKeys(folder=tmp_path)


async def indexed(router, pod):
    index = router.replica(pod).index
    held = lambda: len({name for rank in pod.vllm.ranks for name in rank.blocks})  # noqa: E731
    await until(lambda: len(index) == held() and not index._promised)


async def test_each_prompt_goes_back_to_the_vllm_that_holds_it(start_pod, start_router, keys):
    pods = [await start_pod("--block-size=48") for _ in range(2)]
    router, prompts = await start_router(pods, keys=keys), [document() for _ in range(6)]
    first = await asyncio.gather(*(router.complete(prompt, key="key-ann") for prompt in prompts))
    for pod in pods:
        await indexed(router, pod)
    for prompt, before in zip(prompts, first, strict=True):
        again = await router.complete(prompt + "more", key="key-ann")
        assert (again.engine, again.cached_tokens) == (before.engine, 384)
    assert await router.metric("predicted_cached_tokens_total") == 6 * 384


async def test_tenants_salts_and_loras_each_have_a_cache(start_pod, start_router, keys):
    pod = await start_pod("--lora-modules", "sql=/loras/sql")
    router, prompt = await start_router([pod], keys=keys), document(100)
    askers = [
        {"key": "key-ann"},
        {"key": "key-bob"},
        {"key": "key-ann", "cache_salt": "any/text@all" * 50},
        {"key": "key-ann", "model": "sql"},
    ]
    for expected in (0, 96):
        for asker in askers:
            assert (await router.complete(prompt, **asker)).cached_tokens == expected
        await indexed(router, pod)
        assert await router.metric("predicted_cached_tokens_total") == expected * len(askers)
    listed = (await router.ask("GET", "/v1/models", key="key-bob")).json["data"]
    assert [model["id"] for model in listed] == ["tiny", "alias", "sql"]


@pytest.mark.parametrize("path", ["/v1/completions", "/v1/messages", "/tokenize"])
async def test_a_name_that_only_routers_know_is_served(start_pod, start_router, path):
    router = await start_router([await start_pod()])
    reply = await router.ask("POST", path, json={"model": "alias", "prompt": "hi"})
    assert reply.status == 200


async def test_a_refused_field_is_refused_among_vllms_extra_arguments_too(start_pod):
    refusal = await (await start_pod()).complete("hi", vllm_xargs={"kv_transfer_params": "x"})
    assert (refusal.status, refusal.json["error"]["param"]) == (400, "kv_transfer_params")


async def test_a_prompt_goes_back_to_its_data_parallel_rank(start_pod, start_router):
    pod = await start_pod("--data-parallel-size=3", "--num-gpu-blocks-override=501")
    router, prompts = await start_router([pod]), [document() for _ in range(12)]
    state = await pod.state()
    assert (state.ranks, state.layout.capacity_blocks) == (3, 1500)
    await asyncio.gather(*map(router.complete, prompts))
    await indexed(router, pod)
    assert sum(bool(rank.blocks) for rank in pod.vllm.ranks) > 1
    for prompt in prompts:
        assert (await router.complete(prompt + "!")).cached_tokens == 400


async def test_evicted_blocks_leave_the_index(start_pod, start_router):
    pod = await start_pod("--num-gpu-blocks-override=41")
    router, old = await start_router([pod]), document()
    for prompt in (old, document(), document()):
        await router.complete(prompt)
    await indexed(router, pod)
    assert (await router.complete(old)).cached_tokens == 0
    assert await router.metric("predicted_cached_tokens_total") == 0


@pytest.mark.parametrize("loss", ["adapter restart", "garbage"])
async def test_a_hot_prefix_is_learnt_again_after_events_were_lost(start_pod, start_router, loss):
    pod = await start_pod()
    router, prefix = await start_router([pod]), document()
    await router.complete(prefix, max_tokens=1)
    await indexed(router, pod)
    if loss == "garbage":
        pod.vllm.ranks[0].send(b"\xc1 not msgpack")
        await pod.counted("garbled_event_batches", 1)
        await router.complete(prefix + document(32), max_tokens=1)
        await pod.counted("event_gaps", 1)
    else:
        await pod.stop_adapter()
        pod.start_adapter()
        await pod.subscribed()
    index = router.replica(pod).index
    await until(lambda: len(index) == 0)
    await router.complete(prefix + "!", max_tokens=1)
    await until(lambda: len(index) == 25)


async def test_a_restarted_vllm_has_no_credit_and_probes_follow_it(start_pod, start_router):
    pod = await start_pod()
    router, before = await start_router([pod]), await pod.state()
    await router.complete(document())
    await indexed(router, pod)
    pod.vllm.healthy = False
    await pod.answers("/healthz", 503)
    await until(lambda: not router.route.ready_engines)
    pod.vllm.ranks[0].counts.clear()
    pod.vllm.healthy = True
    await until(lambda: router.route.ready_engines)
    assert (await pod.ask("GET", "/healthz")).status == 200
    assert (await pod.state()).boot_id != before.boot_id
    assert len(router.replica(pod).index) == 0


async def test_with_caching_off_requests_still_reach_the_shadow_cache(start_pod, start_router):
    pod = await start_pod(caching=False)
    router = await start_router([pod])
    await router.complete(document(), max_tokens=33, stream=True)
    state, (served,) = await pod.state(), (await router.traffic()).requests
    assert not state.caching and not state.toggles_live and state.layout.plain_lru
    assert (served.prompt_tokens, served.output_tokens, len(served.keys)) == (400, 33, 27 * 8)


async def test_the_shadow_cache_gets_vllms_tokens_where_they_differ(start_pod, start_router):
    pod = await start_pod()
    pod.vllm.tokens = lambda body, chat: [7] * 64
    router = await start_router([pod])
    for _ in range(2):
        await router.complete(document(), max_tokens=1)
    first, second = (await router.traffic()).requests
    assert first.keys == second.keys and first.prompt_tokens == 64
    await pod.counted("retokenized_prompts", 2)


async def test_only_the_token_opens_the_adapter_and_only_to_listed_paths(start_pod):
    pod = await start_pod(token="secret")
    assert (await pod.complete("hi")).status == 401
    assert (await pod.ask("GET", protocol.STATE_PATH)).status == 401
    for path in ("/invocations", "/v1/load_lora_adapter", "/v1/responses/resp_1/cancel"):
        assert (await pod.ask("POST", path, key="secret", json={})).status == 404
    assert pod.vllm.last_request is None
    assert (await pod.complete("hi", key="secret")).json["usage"]["prompt_tokens"] == 2
    assert b"vllm:cache_config_info" in (await pod.ask("GET", "/metrics")).data


@pytest.mark.parametrize("path", ["/v1/responses", "/v1/messages", "/v1/embeddings"])
async def test_other_apis_pass_under_the_tenants_salt(start_pod, start_router, keys, path):
    pod = await start_pod()
    router, salts = await start_router([pod], keys=keys), []
    for key in ("key-ann", "key-bob", "key-ann"):
        body = {"model": "tiny", "input": "hi", "cache_salt": salts[0] if key == "key-bob" else ""}
        reply = await router.ask("POST", path, headers={"x-api-key": key}, json=body)
        assert reply.json == {"object": path}
        salts.append(pod.vllm.last_request[1]["cache_salt"])
    assert salts[0] == salts[2] != salts[1]
    assert (await router.ask("POST", path, headers={"x-api-key": "no"}, json=body)).status == 401


async def test_a_tenant_cannot_name_anothers_image_or_response(start_pod, start_router, keys):
    pod = await start_pod()
    router, seen = await start_router([pod], keys=keys), []
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AA"}, "uuid": "cat"}
    for key in ("key-ann", "key-bob"):
        assert (
            await router.complete([{"role": "user", "content": [image]}], key=key)
        ).status == 200
        seen += pod.vllm.last_request[1]["messages"][0]["content"]
    assert len({"cat", seen[0]["uuid"], seen[1]["uuid"]}) == 3
    assert seen[0]["image_url"] == image["image_url"]

    body = {"model": "tiny", "input": "hi", "store": True}
    await router.ask("POST", "/v1/responses", key="key-ann", json=body)
    assert pod.vllm.last_request[1]["store"] is False
    body["previous_response_id"] = "resp_1"
    refusal = await router.ask("POST", "/v1/responses", key="key-bob", json=body)
    assert (refusal.status, refusal.json["error"]["param"]) == (400, "previous_response_id")


async def test_a_vllm_that_may_ignore_the_salt_serves_only_completions(start_pod, start_router):
    pod = await start_pod()
    await pod.stop_adapter()
    pod.vllm.version = "0.11.2"
    pod.start_adapter()
    router = await start_router([pod])
    refusal = await router.ask("POST", "/v1/messages", json={"model": "tiny"})
    assert "needs vLLM 0.32 or later" in refusal.json["error"]["message"]
    assert (await router.complete("hi")).status == 200


@pytest.mark.parametrize("path", protocol.PASSED_PATHS)
async def test_our_own_engine_names_the_runtime_that_a_path_needs(
    start_engines, start_router, path
):
    router = await start_router(await start_engines())
    refusal = await router.ask("POST", path, json={"model": "tiny", "input": "hi"})
    assert refusal.status == 404 and "needs runtime: VLLM" in refusal.json["error"]["message"]


async def test_a_benchmarks_prices_replace_the_adapters_own(start_pod):
    pod = await start_pod()
    prices = dict.fromkeys(protocol.CostModel.__struct_fields__, 0.5)
    assert (await pod.ask("PUT", protocol.COST_PATH, json={**prices, "step": -1})).status == 400
    await pod.ask("PUT", protocol.COST_PATH, json=prices)
    assert (await pod.state()).cost == protocol.CostModel(**prices)


async def test_a_draining_adapter_finishes_its_streams_and_others_take_over(
    start_pod, start_router
):
    leaving, staying = await start_pod(), await start_pod()
    router = await start_router([leaving])
    async with leaving.vllm.ranks[0].device:
        open_request = asyncio.create_task(router.complete("hi", stream=True))
        await until(lambda: leaving.vllm.last_request)
        assert (await leaving.state()).load.running == 1
        leaving.stop.set()
        await leaving.answers("/readyz", 503)
        router.route.set_engines([leaving.url, staying.url])
        assert (await router.complete("hi")).engine == staying.url
    *events, done, _ = (await open_request).data.split(b"\n\n")
    assert done == b"data: [DONE]"
    assert "".join(json.loads(event[6:])["choices"][0]["text"] for event in events) == "x" * 16
    await leaving.running


async def test_a_client_that_hangs_up_frees_its_place_in_vllm(start_pod, start_router):
    pod = await start_pod()
    pod.vllm.prefill_seconds = 1000
    router, device = await start_router([pod]), pod.vllm.ranks[0].device
    open_request = asyncio.create_task(router.complete("hi"))
    await until(device.locked)
    open_request.cancel()
    await until(lambda: not device.locked())
    assert (await pod.state()).load.running == 0
