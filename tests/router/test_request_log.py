"""Request ids and the log line of each request."""

import logging
import re

import pytest

from breakeven_router.keys import ApiKeys
from tests.router.conftest import document, until


@pytest.fixture
def lines(caplog):
    name = "breakeven_router.request_log"
    caplog.set_level(logging.INFO, name)
    return lambda: [record.message for record in caplog.records if record.name == name]


@pytest.mark.parametrize("stream", [False, True])
async def test_a_request_is_logged_with_its_id_its_engine_and_both_hits(
    start_engines, start_router, lines, stream
):
    [engine] = await start_engines()
    router = await start_router([engine])
    prompt = document(100)
    await router.complete(prompt)
    await router.settled(engine)
    engine.cache.clear()
    await router.complete(prompt, stream=stream, headers={"x-request-id": "a status=500"})
    await until(lambda: len(lines()) == 2)
    assert re.fullmatch(
        rf"request id='a status=500' model=tiny status=200 seconds=\S+ engine={engine.url} "
        r"predicted_tokens=96 cached_tokens=0 prompt_tokens=100 output_tokens=4 ttft=\S+",
        lines()[1],
    )


@pytest.mark.parametrize("given", [None, "", "x" * 201, "naïve"])
async def test_a_missing_or_unfit_id_is_replaced_by_one_that_everybody_sees(
    start_engines, start_router, lines, given
):
    [engine] = await start_engines(max_model_len=100)
    router = await start_router([engine])
    headers = {} if given is None else {"x-request-id": given}
    served, refused = [await router.complete("a" * size, headers=headers) for size in (10, 1000)]
    ids = [reply.headers["x-request-id"] for reply in (served, refused)]
    assert ids[0] == engine.seen[0].headers["x-request-id"] != ids[1]
    assert [re.search(r"id='(\w{32})' .* status=(\d+)", line).groups() for line in lines()] == [
        (ids[0], "200"),
        (ids[1], "400"),
    ]


async def test_every_refusal_returns_the_id(start_router):
    router = await start_router([], keys=ApiKeys("key"), wait_seconds=0)
    headers = {"x-request-id": "mine"}
    replies = [
        await router.complete("hi", headers=headers),
        await router.complete("hi", headers=headers, key="key", model="other"),
        await router.complete("hi", headers=headers, key="key"),
    ]
    seen = [(reply.status, reply.headers["x-request-id"]) for reply in replies]
    assert seen == [(401, "mine"), (404, "mine"), (503, "mine")]
