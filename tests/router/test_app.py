"""What clients and the control loop see of a router."""

import gc
import io
import re
from pathlib import Path

import numpy as np
import pytest

from breakeven_core import protocol
from breakeven_core.errors import ConfigError
from breakeven_core.hashing import as_tokens
from breakeven_core.serving import MAX_BODY_BYTES
from breakeven_router.app import create_app
from breakeven_router.keys import ApiKeys
from breakeven_router.route import Route
from breakeven_router.tokenizing import HashedPrompt
from tests.router.conftest import Client, document, until


@pytest.mark.parametrize("stream", [False, True])
async def test_a_reply_is_the_engines_own_byte_for_byte(
    start_engines, start_router, session, stream
):
    [engine] = await start_engines(caching=False)
    router = await start_router([engine])
    fields = {"stream": stream, "max_tokens": 3000, "stream_options": {"include_usage": True}}
    routed = await router.complete("hello", **fields)
    direct = await Client(engine.url, session).complete("hello", **fields)
    assert routed.data == direct.data
    assert routed.headers["Content-Type"] == direct.headers["Content-Type"]
    assert routed.engine == engine.url


async def test_the_engine_gets_the_tokens_and_none_of_the_clients_headers(
    start_engines, start_router
):
    [engine] = await start_engines(token="internal")
    router = await start_router([engine], keys=ApiKeys("client"), token="internal")
    forged = {protocol.HANDOFF_HEADER: "2", "Cookie": "a=b", "x-request-id": "abc-1"}
    reply = await router.complete("hello", key="client", headers=forged, temperature=0.5)

    [seen] = engine.seen
    assert seen.body == {"model": "tiny", "prompt": "hello", "temperature": 0.5}
    assert list(as_tokens(seen.handoff.tokens)) == list(b"hello")
    assert seen.headers["Authorization"] == "Bearer internal"
    assert "Cookie" not in seen.headers
    assert seen.headers["x-request-id"] == reply.headers["x-request-id"] == "abc-1"


@pytest.mark.parametrize("path", [protocol.STATE_PATH, protocol.CACHING_PATH, protocol.EVENTS_PATH])
async def test_the_engines_own_paths_are_not_proxied(start_engines, start_router, path):
    router = await start_router(await start_engines())
    for method in ("GET", "PUT", "POST"):
        assert (await router.ask(method, path)).status == 404


@pytest.mark.parametrize(
    ("data", "status", "cause"),
    [
        (b"", 400, "JSON object"),
        (b"[1]", 400, "JSON object"),
        (b'{"prompt": "\xff"}', 400, "UTF-8"),
        (b'{"prompt": ' + b"[" * 100_000, 400, "limit of 64 levels"),
        (b'{"model": "other", "prompt": "hi"}', 404, "choose from: tiny, alias"),
        (b'{"model": ["tiny"], "prompt": "hi"}', 404, "not served here"),
        (b'{"prompt": "hi", "cache_salt": 7}', 400, "cache_salt"),
        (b'{"prompt": "' + b"a" * 101 + b'"}', 400, "maximum context length is 100"),
        (b" " * (MAX_BODY_BYTES + 1), 413, "32 MiB"),
    ],
    ids=range(9),
)
async def test_a_bad_request_gets_one_clear_error(start_engines, start_router, data, status, cause):
    [engine] = await start_engines(max_model_len=100)
    router = await start_router([engine])
    reply = await router.ask("POST", "/v1/completions", data=io.BytesIO(data))
    assert reply.status == status
    assert cause in reply.json["error"]["message"]
    assert not engine.seen


async def test_what_cannot_be_hashed_is_left_to_the_engine_and_is_no_miss(
    start_engines, start_router
):
    [engine] = await start_engines()
    router = await start_router([engine], keys=ApiKeys("k"), token="t")
    picture = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:"}}]}]
    assert (await router.complete(picture, key="k")).status == 200
    refusal = await router.complete("", key="k")

    assert (refusal.status, refusal.json["error"]["message"]) == (400, "the prompt is empty")
    assert engine.seen[0].handoff.tokens == b""
    assert engine.seen[0].handoff.salt
    assert await router.metric("unhashed_requests_total") == 2
    assert await router.metric("prompt_tokens_total") == 0
    assert await router.metric("engine_open_requests") == 0
    assert (await router.traffic(key="t")).requests == []


@pytest.mark.parametrize("caching", [True, False])
async def test_the_traffic_log_has_the_keys_that_an_engine_caches(
    start_engines, start_router, caching
):
    [engine], [witness] = await start_engines(caching=caching), await start_engines()
    router, prompt = await start_router([engine]), document(100)
    for each in (router, router, await start_router([witness])):
        await each.complete(prompt, max_tokens=29, stream=True)

    page = await router.traffic(after=1)
    [served] = page.requests
    assert page.first == 2
    assert set(np.frombuffer(served.keys, "<u8").tolist()) == set(witness.cache)
    assert (served.prompt_tokens, served.output_tokens) == (100, 29)
    assert (served.cached_tokens, served.engine) == (96 * caching, engine.url)
    assert 0 < served.first_token_seconds <= served.seconds <= served.started_ago


async def test_several_models_share_one_port(start_engines, start_router, prompter):
    first, second = await start_engines(2)
    other = Route(["other"], prompter)
    other.set_engines([second.url])
    router = await start_router([first], others=[other])
    await until(lambda: other.ready_engines)

    assert (await router.complete("hi", model="alias")).engine == first.url
    assert (await router.complete("hi", model="other")).engine == second.url
    assert (await router.complete("hi", model=None)).status == 400
    listed = (await router.ask("GET", "/v1/models")).json["data"]
    assert [model["id"] for model in listed] == ["tiny", "alias", "other"]
    assert await router.metric("requests_total", model="other", code="200") == 1
    text = (await router.ask("GET", "/metrics")).data
    assert text.count(b"# TYPE breakeven_router_requests_total") == 1


async def test_every_metric_is_documented(start_engines, start_router):
    text = (await (await start_router(await start_engines())).ask("GET", "/metrics")).data.decode()
    served = set(re.findall(r"# TYPE breakeven_router_(?!process_)(\w+)", text))
    page = (Path(__file__).parents[2] / "docs/metrics.md").read_text()
    section = page.partition("## Router")[2].partition("## Engine")[0]
    assert served == set(re.findall(r"^\| `(\w+)` \|", section, re.MULTILINE))


def test_two_models_cannot_share_a_name(prompter):
    with pytest.raises(ConfigError, match="both served as 'b'"):
        create_app([Route(["a", "b"], prompter), Route(["b"], prompter)], ApiKeys(), None)


@pytest.mark.parametrize("stream", [False, True])
async def test_an_ended_request_is_freed_without_the_garbage_collector(
    start_engines, start_router, stack, stream
):
    def held():
        return sum(type(each) is HashedPrompt for each in gc.get_objects())

    engines = await start_engines(2)
    router = await start_router(engines)
    gc.collect()
    gc.disable()
    stack.callback(gc.enable)
    before = held()
    engines[0].refuse_with = 500
    for _ in range(10):
        assert (await router.complete(document(), stream=stream)).status == 200
    await until(lambda: held() <= before + 1, seconds=10)
