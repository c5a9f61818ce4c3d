"""The loop over real sockets, against scripted engines and routers, on a clock that tests move."""

import asyncio
import contextlib
import itertools
from datetime import UTC, datetime, timedelta

import httpx
import msgspec
import numpy as np
import pytest
from aiohttp import web

from breakeven_core import control, protocol, serving
from breakeven_core.control import Clock, ControlLoop, Fleet, control_client
from breakeven_core.decision import Taxes
from breakeven_core.measurement import Measurement
from breakeven_core.resources import CachingSpec
from breakeven_core.restart import Replica, Replicas
from breakeven_router.traffic import TrafficLog
from tests.support.scripted_engine import COST, ScriptedEngine

TOKEN = "engine-token"
SPEC = CachingSpec(window="1m", min_dwell="2m")


class MovedClock(Clock):
    seconds = 0.0
    date_error = timedelta()

    def monotonic(self):
        return self.seconds

    def date(self):
        return datetime(2027, 1, 1, tzinfo=UTC) + timedelta(seconds=self.seconds) + self.date_error


class Router:
    def __init__(self):
        self.log, self.down, self.url = TrafficLog(), False, ""

    async def traffic(self, request):
        if self.down or not serving.bears(request, TOKEN):
            return web.Response(status=503)
        page = self.log.page(int(request.query["after"]))
        return web.Response(body=msgspec.msgpack.encode(page))


class World:
    """The loop's backend."""

    def __init__(self, stack, client):
        self.stack, self.client, self.clock = stack, client, MovedClock()
        self.engines, self.routers, self.reports = [], [], []
        self.spec, self.paused, self.strangers = SPEC, False, []
        self.replicas = self.measured = None
        self.random, self.turn = np.random.default_rng(0), itertools.count()

    def fleet(self):
        engines = [engine.url for engine in self.engines] + self.strangers
        routers = [router.url for router in self.routers]
        return Fleet(
            "m", self.spec, engines, routers, TOKEN, self.paused, self.replicas, self.measured
        )

    async def report(self, report):
        self.reports.append(report)

    @property
    def status(self):
        return self.reports[-1].caching

    @property
    def flips(self):
        return [report.caching.enabled for report in self.reports if report.flipped]

    async def add_engine(self, **script):
        engine = ScriptedEngine(token=TOKEN, capacity_blocks=1 << 20, **script)
        self.engines.append(await self.stack.enter_async_context(engine))
        return engine

    async def listen(self, path, handler):
        app, listener = web.Application(), serving.listen("127.0.0.1", 0)
        app.router.add_get(path, handler)
        await self.stack.enter_async_context(serving.serving(app, listener, drain_seconds=0.01))
        return f"http://127.0.0.1:{listener.getsockname()[1]}"

    def start_loop(self, stored=None):
        self.loop = ControlLoop(self, self.client, stored, self.clock)

    async def run(self, seconds, *, shared=None):
        """Two requests of 64 blocks every 5 s, of which `shared` are alike. None sends nothing."""
        for _ in range(seconds // 5):
            self.clock.seconds += 5
            for _ in range(0 if shared is None else 2):
                keys = self.random.integers(1 << 62, size=64, dtype=np.uint64) * 2
                keys[:shared] = 2 + 2 * np.arange(shared)
                request = protocol.ServedRequest(1025, 16, 0, keys.tobytes(), (), "", 0, 0, 0)
                self.routers[next(self.turn) % len(self.routers)].log.add(request)
                for engine in filter(lambda engine: engine.caching, self.engines):
                    engine.counters.taxed_seconds += 1
                    engine.counters.cache_seconds += engine.tax
            await self.loop.step()


@pytest.fixture
async def world(monkeypatch):
    monkeypatch.setattr(control, "PATIENCE_SECONDS", 5)
    async with contextlib.AsyncExitStack() as stack, control_client() as client:
        world = World(stack, client)
        for _ in range(2):
            await world.add_engine(tax=0.02)
            world.routers.append(router := Router())
            router.url = await world.listen(protocol.TRAFFIC_PATH, router.traffic)
        world.start_loop()
        yield world


async def test_caching_turns_off_after_its_dwell_and_on_again_from_hits_seen_while_off(world):
    await world.run(115, shared=0)
    assert (world.status.enabled, world.status.reason) == (True, "MinDwell")
    await world.run(10, shared=0)
    assert [engine.caching for engine in world.engines] == [False, False]
    assert (world.status.hit_rate, world.status.tax) == (0, 0.02)
    assert world.status.message.startswith("hit rate 0.0% is below the break-even of ")
    assert world.reports[-1].in_mode == {engine.url for engine in world.engines}

    await world.run(600, shared=0)
    assert world.status.tax == 0.02
    await world.run(60, shared=48)
    assert [engine.caching for engine in world.engines] == [True, True]
    assert world.flips == [False, True]
    await world.run(60, shared=48)
    assert world.status.hit_rate == pytest.approx(48 * 16 / 1025, abs=0.001)


async def test_figures_appear_with_the_first_request(world):
    await world.run(5, shared=0)
    assert (world.status.hit_rate, world.status.tax) == (0, 0.02)


async def test_a_replaced_engine_takes_the_current_mode(world):
    await world.run(130, shared=0)
    await world.engines.pop().stop()
    newcomer = await world.add_engine()
    await world.run(5)
    assert not newcomer.caching
    assert newcomer.url in world.reports[-1].in_mode


@pytest.mark.parametrize(("mode", "shared"), [("Always", 0), ("Never", 48)])
async def test_a_fixed_mode_is_kept_and_says_what_auto_would_do(world, mode, shared):
    world.spec = SPEC.model_copy(update={"mode": mode})
    await world.run(200, shared=shared)
    enabled = mode == "Always"
    assert [engine.caching for engine in world.engines] == [enabled, enabled]
    assert (world.status.recommended, world.status.reason) == (not enabled, mode)
    assert f"; Auto would have it {'off' if enabled else 'on'}: hit rate " in world.status.message


async def test_a_paused_model_keeps_its_mode_until_it_is_resumed(world):
    world.paused = True
    await world.run(200, shared=0)
    assert (world.status.enabled, world.status.recommended) == (True, False)
    world.paused = False
    await world.run(5, shared=0)
    assert world.flips == [False]


async def test_a_restarted_loop_keeps_the_decision_its_time_and_the_tax(world):
    await world.run(130, shared=0)
    stored = world.status
    world.start_loop(stored)
    await world.run(30, shared=0)
    assert not world.engines[0].caching
    assert (world.status.last_transition_time, world.status.tax) == (
        stored.last_transition_time,
        0.02,
    )


async def test_a_restarted_loop_serves_out_the_dwell_that_was_left(world):
    world.spec = CachingSpec(window="30s", min_dwell="20m")
    await world.run(600, shared=0)
    world.start_loop(world.status)
    await world.run(595, shared=0)
    assert world.flips == []
    await world.run(10, shared=0)
    assert world.flips == [False]


@pytest.mark.parametrize("loss", ["loop", "router", "log"])
async def test_after_lost_traffic_it_waits_for_the_shadow_cache_to_refill(world, loss):
    await world.run(200, shared=48)
    if loss == "loop":
        world.start_loop(world.status)
    elif loss == "router":
        world.routers[0].log = TrafficLog()
    else:
        world.routers[0].log._entries.clear()
        world.routers[0].log._last += 5
    await world.run(600, shared=0)
    assert (world.flips, world.status.reason) == ([], "Refilling")
    await world.run(130, shared=0)
    assert world.flips == [False]


def restarts_to_toggle(world, *replicas, rolling=False):
    for engine in world.engines:
        engine.toggles_live = False
    each = replicas or [Replica(caching=True, ready=True)]
    world.replicas = Replicas(each, patience_seconds=600, rolling=rolling, start_seconds=1)


async def test_engines_that_restart_keep_caching_until_a_benchmark_gives_tax_and_prices(world):
    restarts_to_toggle(world)
    await world.run(300, shared=0)
    assert (world.flips, world.status.reason, world.status.tax) == ([], "TaxUnknown", None)
    assert world.reports[-1].shape == (1025, 16, 1)

    prices = msgspec.structs.replace(COST, step=0.05)
    world.measured = Measurement(Taxes(0.2, 0.1), prices)
    await world.run(10, shared=0)
    assert (world.status.reason, world.status.tax) == ("RestartNotRepaid", 0.2)
    assert [engine.cost for engine in world.engines] == [prices, prices]
    await world.run(100, shared=0)
    assert (world.flips, world.status.restart.phase) == ([False], "Rolling")


async def test_a_held_restart_is_dropped_if_reuse_returns_meanwhile(world):
    world.spec = SPEC.model_copy(update={"tax": 0.5})
    restarts_to_toggle(world, rolling=True)
    await world.run(600, shared=0)
    assert (world.status.reason, world.status.recommended) == ("RolloutInProgress", False)

    world.spec = SPEC.model_copy(update={"tax": 0.1})
    await world.run(120, shared=63)
    restarts_to_toggle(world)
    await world.run(60, shared=63)
    assert (world.flips, world.status.recommended) == ([], True)


async def test_auto_does_not_repeat_a_restart_that_was_rolled_back(world):
    world.spec = SPEC.model_copy(update={"tax": 0.5})
    restarts_to_toggle(world)
    await world.run(300, shared=0)
    restarts_to_toggle(world, Replica(True, True), Replica(False, False, "it crashed"))
    await world.run(5, shared=0)
    restarts_to_toggle(world)
    await world.run(600, shared=0)
    assert (world.flips, world.status.reason) == ([False, True], "RolledBack")
    assert "it crashed" in world.status.message


async def test_an_idle_model_reports_the_same_status_for_ever(world):
    await world.run(100, shared=48)
    await world.run(70)
    idle = world.status
    await world.run(300)
    assert (world.status, idle.reason, idle.enabled) == (idle, "Idle", True)
    assert idle.hit_rate > 0.7


async def test_a_burst_shorter_than_the_window_flips_nothing_in_the_pause_after_it(world):
    await world.run(200)
    await world.run(30, shared=0)
    await world.run(200)
    assert world.flips == []


async def test_a_router_out_of_reach_holds_the_mode(world):
    world.routers[0].down = True
    await world.run(300, shared=0)
    assert (world.flips, world.status.reason) == ([], "MissingData")
    assert world.reports[-1].problems == {world.routers[0].url: "it answers with status 503"}


@pytest.mark.parametrize("hours", [-48, 48])
async def test_a_jump_of_the_date_does_not_shorten_or_stretch_the_dwell(world, hours):
    world.clock.date_error = timedelta(hours=hours)
    await world.run(115, shared=0)
    assert world.flips == []
    await world.run(10, shared=0)
    assert world.flips == [False]


async def test_counter_resets_leave_the_tax_as_it_is(world):
    await world.run(30, shared=8)
    world.engines[0].counters = protocol.EngineCounters()
    world.engines[1].counters, world.engines[1].boot_id = protocol.EngineCounters(), "rebooted"
    await world.run(30, shared=8)
    assert {report.caching.tax for report in world.reports} == {0.02}


async def test_peers_that_hang_or_talk_nonsense_do_not_hold_up_the_others(world, monkeypatch):
    asked = []

    async def hang(request):
        asked.append(request)
        await asyncio.Event().wait()

    async def nonsense(_):
        return web.Response(text="<html>")

    monkeypatch.setattr(control, "_TIMEOUT_SECONDS", 600)
    monkeypatch.setattr(control, "PATIENCE_SECONDS", 1)
    world.strangers = [await world.listen(protocol.STATE_PATH, h) for h in (hang, nonsense)]
    await world.run(180, shared=0)
    assert world.flips == [False]
    assert set(world.reports[-1].problems) == set(world.strangers)
    assert len(asked) == 1  # every step went ahead while that one call was open


async def test_a_refresh_counts_a_request_that_came_after_the_last_step(world):
    running = asyncio.create_task(world.loop.run())
    await world.loop.refresh()
    assert world.status.hit_rate is None
    world.routers[0].log.add(protocol.ServedRequest(8, 1, 0, b"", (), "", 0, 0, 0))
    await asyncio.gather(world.loop.refresh(), world.loop.refresh())
    assert world.status.hit_rate == 0
    running.cancel()


async def test_the_loop_outlives_a_backend_that_fails_and_steps_when_woken(world):
    reports = asyncio.Queue()

    async def report(report):
        reports.put_nowait(report)
        raise httpx.ConnectError("the API server is down")

    world.report = report
    running = asyncio.create_task(world.loop.run())
    await reports.get()
    world.spec = CachingSpec(mode="Never")
    world.loop.wake()
    assert (await reports.get()).flipped
    running.cancel()


async def test_size_advice_reaches_the_status_and_stands_while_the_model_is_idle(world):
    for engine in world.engines:
        engine.capacity_blocks, engine.block_bytes = 256, 1 << 20
    prompts = world.random.integers(1 << 62, size=(40, 64), dtype=np.uint64) * 2
    for keys in np.tile(prompts, (10, 1)):
        request = protocol.ServedRequest(1025, 16, 0, keys.tobytes(), (), "", 0, 0, 0)
        world.routers[0].log.add(request)
    await world.run(5)
    advice = world.status.size_advice
    assert advice.message == "1Gi of host cache would raise hits from 0% to 90%"
    await world.run(100)
    world.start_loop(world.status)
    await world.run(100)
    assert world.status.size_advice == advice
    for engine in world.engines:
        engine.tiers = [protocol.TierState("host", 1024)]
    await world.run(5)
    assert world.status.size_advice is None


async def test_unique_prompts_with_several_choices_keep_caching_on(world):
    for _ in range(40):
        keys = world.random.integers(1 << 62, size=64, dtype=np.uint64) * 2
        request = protocol.ServedRequest(1025, 16, 0, keys.tobytes(), (), "", 0, 0, 0, choices=4)
        world.routers[0].log.add(request)
        await world.run(5, shared=0)
    assert (world.flips, world.status.hit_rate) == ([], pytest.approx(0.5, abs=0.01))
