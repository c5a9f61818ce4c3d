"""The engine that `breakeven bench` starts for itself."""

import asyncio
import contextlib
import itertools
import logging
import secrets
import time
from collections.abc import AsyncIterator

import httpx
import msgspec

from breakeven_bench.arms.subjects import LiveEngine, RestartedEngine, Subject
from breakeven_bench.arms.workload import Workload
from breakeven_bench.client import Client
from breakeven_bench.load import LoadError, at_concurrency, summarize
from breakeven_cli.local.engines import LocalEngine, local_engine
from breakeven_cli.local.keeper import Keeper
from breakeven_cli.local.shares import share_machine
from breakeven_core.errors import ModelError
from breakeven_core.protocol import STATE_PATH, EngineState
from breakeven_core.resources import ServedModel, duration_seconds

log = logging.getLogger(__name__)

FILL_STREAMS = 8
# Only requests can fill vLLM's cache, and they must do so after every restart.
_MOST_FILL_SECONDS = 30
# Its random prompts would push real ones out of the stores that the serving engines use.
_NO_STORES = {"disk_cache_path", "disk_cache_size", "shared_cache_url"}


@contextlib.asynccontextmanager
async def local_subject(model: ServedModel, workload: Workload) -> AsyncIterator[Subject]:
    own = model.spec.engine
    settings = type(own)(**own.model_dump(by_alias=False, exclude_unset=True, exclude=_NO_STORES))
    spec = model.spec.model_copy(update={"replicas": 1, "engine": settings})
    model, token = model.model_copy(update={"spec": spec}), secrets.token_urlsafe(32)
    engine = local_engine(model.metadata.name, model, share_machine([spec])[0][0], token)
    headers = {"Authorization": f"Bearer {token}"}
    async with contextlib.AsyncExitStack() as stack:
        stack.callback(engine.close)
        admin = httpx.AsyncClient(headers=headers, timeout=600, trust_env=False)
        runner = _Runner(model, engine, await stack.enter_async_context(admin), token)
        try:
            if spec.runtime == "VLLM":
                subject = RestartedEngine(lambda caching: runner.filled(caching, workload))
                await stack.enter_async_context(contextlib.aclosing(subject))
                await subject.client(caching=False)
                yield subject
            else:
                client = await stack.enter_async_context(runner.running(caching=False))
                yield LiveEngine(engine.url, client, admin)
        except LoadError:
            await runner.require_alive(2)  # its death would be the real cause
            raise


class _Runner:
    _run: asyncio.Task[str]

    def __init__(
        self, model: ServedModel, engine: LocalEngine, admin: httpx.AsyncClient, token: str
    ) -> None:
        self._model, self._engine, self._admin, self._token = model, engine, admin, token

    @contextlib.asynccontextmanager
    async def running(self, *, caching: bool) -> AsyncIterator[Client]:
        spec, engine = self._model.spec, self._engine
        log.info("starting an engine on %s, caching %s", spec.model, "on" if caching else "off")
        keeper = Keeper(
            engine, self._admin, lambda: caching, duration_seconds(spec.startup_timeout)
        )
        self._run = asyncio.create_task(keeper.run_once())
        try:
            while not keeper.ready:
                await self.require_alive(0.1)
            async with Client(engine.url, self._model.metadata.name, self._token) as client:
                yield client
        finally:
            self._run.cancel()
            await asyncio.wait([self._run])

    @contextlib.asynccontextmanager
    async def filled(
        self, caching: bool, workload: Workload
    ) -> AsyncIterator[tuple[Client, EngineState]]:
        async with self.running(caching=caching) as client:
            reply = await self._admin.get(self._engine.url + STATE_PATH)
            state = msgspec.json.decode(reply.content, type=EngineState)
            if caching:
                deadline = time.monotonic() + _MOST_FILL_SECONDS
                filler = workload.filler(state.layout.capacity_blocks * state.layout.block_size)
                in_time = itertools.takewhile(lambda _: time.monotonic() < deadline, filler)
                summarize(await at_concurrency(client, in_time, FILL_STREAMS))
            yield client, state

    async def require_alive(self, seconds: float) -> None:
        await asyncio.wait([self._run], timeout=seconds)
        if self._run.done() and not self._run.cancelled():
            raise ModelError(f"{self._model.metadata.name}: {self._run.result()}") from None
