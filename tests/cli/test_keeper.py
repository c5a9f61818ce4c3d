import asyncio
from types import SimpleNamespace

import httpx
import pytest

from breakeven_cli.local.keeper import Keeper
from breakeven_core.errors import ModelError
from tests.router.conftest import until


def hang(request):
    raise httpx.ReadTimeout("", request=request)


def keeper_of(answers, startup_seconds=60):
    """With the list of the modes that its engine has been started in."""
    starts, killed = [], asyncio.Event()

    async def run(*, caching):
        starts.append(caching)
        killed.clear()
        await killed.wait()
        return "killed"

    engine = SimpleNamespace(name="m-0", url="http://engine", run=run, kill=killed.set)
    transport = httpx.MockTransport(lambda request: answers[request.url.path](request))
    client = httpx.AsyncClient(transport=transport)
    return Keeper(engine, client, lambda: not starts, startup_seconds), starts


@pytest.mark.parametrize(
    ("health", "cause"), [(hang, "does not answer"), (lambda _: httpx.Response(503), "answers 503")]
)
async def test_an_unwell_engine_is_replaced_in_the_current_mode(monkeypatch, health, cause):
    monkeypatch.setattr("breakeven_cli.local.keeper._HEALTH_POLL_SECONDS", 0.01)
    keeper, starts = keeper_of({"/readyz": lambda _: httpx.Response(200), "/healthz": health})
    running = asyncio.create_task(keeper.run(must_start=True))
    await until(lambda: cause in keeper.failure)
    await until(lambda: starts[:2] == [True, False])
    running.cancel()


async def test_an_engine_that_never_gets_ready_is_given_up():
    keeper, _ = keeper_of({"/readyz": lambda _: httpx.Response(503)}, startup_seconds=0.01)
    with pytest.raises(ModelError, match="startupTimeout"):
        await keeper.run(must_start=True)
