import asyncio
import contextlib
from dataclasses import dataclass

import msgspec
import pytest

from breakeven_cli.local.ports import Ports
from breakeven_core import protocol, serving, vllm
from breakeven_core.resources import ServedModelSpec
from breakeven_router.adapter.app import serve
from breakeven_router.adapter.watch import Target
from tests.router.conftest import Client, until
from tests.support.fake_vllm import FakeVllm, parse


@dataclass
class Pod(Client):
    """An adapter, with the server behind it."""

    vllm: FakeVllm
    target: Target
    stop: asyncio.Event = None
    running: asyncio.Task = None

    def start_adapter(self, token=None):
        self.stop = asyncio.Event()
        listener = serving.listen("127.0.0.1", int(self.url.rpartition(":")[2]))
        self.running = asyncio.create_task(serve(self.target, listener, token, 30, self.stop))

    async def stop_adapter(self):
        self.stop.set()
        await self.running

    async def subscribed(self):
        """Events that are sent before this are lost."""
        for rank in self.vllm.ranks:
            await until(lambda: rank.socket.poll(0) and rank.socket.recv() == b"\1")  # noqa: B023

    async def answers(self, path, status):
        async with asyncio.timeout(30):
            while (await self.ask("GET", path)).status != status:
                await asyncio.sleep(0.02)

    async def state(self):
        reply = await self.ask("GET", protocol.STATE_PATH)
        return msgspec.json.decode(reply.data, type=protocol.EngineState)

    async def counted(self, name, value):
        async with asyncio.timeout(30):
            line = f"breakeven_adapter_{name}_total {value}.0".encode()
            while line not in (await self.ask("GET", "/metrics")).data:
                await asyncio.sleep(0.02)


@pytest.fixture
def start_pod(stack, session, model, prompter):
    async def start(*args, server=FakeVllm, token=None, caching=True, folder=model):
        spec = ServedModelSpec(model=str(folder), runtime="VLLM", gpus=0, vllm={"args": args})
        ranks = vllm.data_parallel_ranks(spec)
        ports = stack.enter_context(contextlib.closing(Ports(2 + ranks)))
        own, port, events = range(ports.first, ports.first + 3)
        arguments = vllm.server_arguments(
            spec, ["tiny"], caching=caching, port=port, events_port=events, drain_seconds=0
        )
        fake = stack.enter_context(contextlib.closing(server(parse(["serve", *arguments]))))
        fake.prompter = prompter
        listener = serving.listen("127.0.0.1", port)
        await stack.enter_async_context(serving.serving(fake.app(), listener, drain_seconds=0))
        target = Target(f"http://127.0.0.1:{port}", f"tcp://127.0.0.1:{events}", ranks, spec.model)
        pod = Pod(f"http://127.0.0.1:{own}", session, fake, target)
        pod.start_adapter(token)
        stack.callback(lambda: pod.running.cancel())
        await pod.subscribed()
        await pod.answers("/readyz", 200)
        return pod

    return start


@pytest.fixture(autouse=True)
def quick_heartbeat(monkeypatch):
    monkeypatch.setattr("breakeven_router.adapter.publisher._HEARTBEAT_SECONDS", 0.01)
    monkeypatch.setattr("breakeven_router.adapter.publisher._GATHER_SECONDS", 0.005)
    monkeypatch.setattr("breakeven_router.adapter.watch._READ_SECONDS", 0.1)
