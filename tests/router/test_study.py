"""From a client's requests to the diagnosis in a model's status, and to a recorded trace."""

import asyncio
import json

import numpy as np
import pytest

from breakeven_bench.analysis.deployment import Question
from breakeven_bench.analysis.replay import analyze
from breakeven_bench.traces import Trace
from breakeven_core.control import ControlLoop, Fleet, control_client
from breakeven_core.errors import ConfigError
from breakeven_core.protocol import ServedRequest
from breakeven_core.resources import CachingSpec
from breakeven_router.keys import ApiKeys
from breakeven_router.recording import TraceRecorder
from tests.router.conftest import document, until
from tests.support.scripted_engine import ScriptedEngine

RULES = "Keep this confidential word to yourself. " * 40


async def studied(router):
    await until(lambda: not router.route.study._pending)


@pytest.fixture
async def misses_of(stack):
    client = await stack.enter_async_context(control_client())

    async def read(router, engines):
        class Backend:
            def fleet(self):
                urls = [engine.url for engine in engines]
                return Fleet("tiny", CachingSpec(window="99h"), urls, [router.url], "internal")

            async def report(self, report):
                pass

        await studied(router)
        loop = ControlLoop(Backend(), client)
        while not (misses := (await loop.step()).caching.misses):
            await asyncio.sleep(0.05)
        return misses

    return read


async def test_a_timestamp_reaches_the_status_with_its_fix_and_no_text(
    start_engines, start_router, misses_of
):
    engines = await start_engines()
    router = await start_router(engines)
    for second in range(20):
        await router.complete([{"role": "system", "content": f"10:00:{second:02d}\n{RULES}"}])
    misses = await misses_of(router, engines)

    [fault] = misses.faults
    assert (fault.kind, fault.place) == ("Timestamp", "messages[0], line 1")
    assert fault.lost == pytest.approx(0.94, abs=0.02)
    assert "confidential" not in misses.model_dump_json()


@pytest.mark.parametrize(
    ("script", "cause"),
    [
        ({}, "delivered"),
        ({"capacity_blocks": 100}, "evicted"),
        ({"caching": False}, "caching_off"),
        ({"checkpoint_blocks": 4}, "no_checkpoint"),
    ],
)
async def test_reuse_is_put_down_to_what_became_of_it(
    start_engines, start_router, misses_of, script, cause
):
    engines = await start_engines(**script)
    router = await start_router(engines)
    for prefix in [document(320) for _ in range(10)] * 2:
        await router.complete(prefix + document(80))
    misses = await misses_of(router, engines)
    assert (misses.reuse, getattr(misses, cause), misses.faults) == (0.4, 0.4, [])


async def test_a_hit_left_for_load_is_put_down_to_the_other_engine(
    start_engines, start_router, misses_of
):
    engines = await start_engines(2)
    router, prompt = await start_router(engines), document(321)
    home = (await router.complete(prompt, max_tokens=64)).engine
    busy = next(engine for engine in engines if engine.url == home)
    busy.running = 1000
    await until(lambda: router.replica(busy).state.load.running == 1000)
    await router.complete(prompt)
    misses = await misses_of(router, engines)
    assert misses.other_engine == misses.reuse == pytest.approx(0.5, abs=0.01)


async def test_reuse_across_tenants_is_shown_apart(start_engines, start_router, misses_of):
    engines = await start_engines()
    router = await start_router(engines, keys=ApiKeys("key"), token="internal")
    for salt in "abcd":
        await router.complete(RULES, key="key", cache_salt=salt)
    misses = await misses_of(router, engines)
    assert (misses.reuse, misses.other_tenant, misses.faults) == (0, 0.75, [])


async def test_the_traces_of_two_routers_analyze_to_what_the_engine_delivered(
    start_engines, start_router, tmp_path
):
    [engine] = await start_engines(capacity_blocks=999)
    paths = [tmp_path / "one", tmp_path / "other"]
    routers = [await start_router([engine], recorder=TraceRecorder(path, "s")) for path in paths]
    history = RULES
    for turn in range(10):
        await routers[turn % 2].complete(history, max_tokens=40)
        history += "x" * 40 + document(50)
        await asyncio.sleep(0.002)
    for router in routers:
        await studied(router)

    analysis = analyze(Trace(paths), Question())
    assert (analysis.requests, analysis.assumptions.cache_tokens) == (10, 999 * 16)
    assert analysis.hit_rate == engine.counters.cached_tokens / engine.counters.prompt_tokens
    assert "confidential" not in paths[0].read_text()
    assert paths[0].stat().st_mode & 0o077 == 0
    recorded = np.concatenate([request.keys for request in Trace(paths)])
    assert not set(recorded.tolist()) & set(engine.cache)


def record(path, secret, count=1, **limits):
    recorder = TraceRecorder(path, secret, **limits)
    for _ in range(count):
        served = ServedRequest(17, 1, 0, bytes(8), (), "engine", 0, 0, 0)
        recorder.record(served, 1.0, ScriptedEngine().state, 1)
    recorder.close()
    return [json.loads(line).get("keys") for line in path.read_text().splitlines()]


def test_a_restart_appends_and_only_the_same_secret_gives_the_same_keys(tmp_path):
    for secret in ("one", "one", "other", None, None):
        keys = record(tmp_path / "trace", secret)[1::2]
    assert (keys[0], len(set(keys))) == (keys[1], 4)


def test_a_full_trace_ends_on_a_whole_line(tmp_path, caplog):
    lines = record(tmp_path / "trace", "s", count=100, max_bytes=1000)
    assert 5 < len(lines) < 15
    assert caplog.text.count("size limit") == 1


def test_a_file_that_is_no_trace_is_left_alone(tmp_path):
    (tmp_path / "notes").write_text("mine")
    with pytest.raises(ConfigError, match="is not a trace"):
        TraceRecorder(tmp_path / "notes", None)
    with pytest.raises(ConfigError, match="cannot record"):
        TraceRecorder(tmp_path, None)
    assert (tmp_path / "notes").read_text() == "mine"
