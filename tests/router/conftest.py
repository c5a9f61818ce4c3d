import asyncio
import contextlib
import itertools
import time
from dataclasses import dataclass

import aiohttp
import msgspec
import pytest
from prometheus_client.parser import text_string_to_metric_families

from breakeven_core import protocol, serving
from breakeven_core.prompts import Prompter
from breakeven_router.app import create_app
from breakeven_router.keys import ApiKeys
from breakeven_router.route import Route
from tests.support.scripted_engine import ScriptedEngine
from tests.support.tokenizer import byte_tokenizer

_documents = itertools.count()


def document(length=400):
    """A text that shares no block with any other."""
    return (f"{next(_documents):07d} " * length)[:length]


async def until(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        await asyncio.sleep(0.01)


@dataclass
class Reply:
    status: int
    headers: dict
    data: bytes

    @property
    def json(self):
        return msgspec.json.decode(self.data)

    @property
    def engine(self):
        return self.headers[protocol.ENGINE_HEADER]

    @property
    def cached_tokens(self):
        return self.json["usage"]["prompt_tokens_details"]["cached_tokens"]


@dataclass
class Client:
    url: str
    session: aiohttp.ClientSession

    async def ask(self, method, path, *, key=None, headers=None, **request):
        headers = {**(headers or {}), **({"Authorization": f"Bearer {key}"} if key else {})}
        async with self.session.request(method, self.url + path, headers=headers, **request) as got:
            return Reply(got.status, got.headers, await got.read())

    async def complete(self, prompt, *, key=None, headers=None, **fields):
        """A list of messages goes to the chat route."""
        chat = isinstance(prompt, list) and isinstance(prompt[0], dict)
        path = "/v1/chat/completions" if chat else "/v1/completions"
        body = {"model": "tiny", "messages" if chat else "prompt": prompt, **fields}
        return await self.ask("POST", path, key=key, headers=headers, json=body)

    async def metric(self, name, **labels):
        text = (await self.ask("GET", "/metrics")).data.decode()
        return sum(
            sample.value
            for family in text_string_to_metric_families(text)
            for sample in family.samples
            if sample.name == f"breakeven_router_{name}" and labels.items() <= sample.labels.items()
        )

    async def traffic(self, after=0, key=None):
        query = {"model": "tiny", "after": after}
        reply = await self.ask("GET", protocol.TRAFFIC_PATH, key=key, params=query)
        return msgspec.msgpack.decode(reply.data, type=protocol.TrafficPage)


@dataclass
class Router(Client):
    route: Route

    def replica(self, engine):
        return self.route.links[engine.url].replica

    async def settled(self, engine):
        """Waits until the index holds what the engine does, with no promise left over."""
        index = self.replica(engine).index
        await until(lambda: index._held == set(engine.cache) and not index._promised)


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    return byte_tokenizer(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="session")
def prompter(model):
    return Prompter(model)


@pytest.fixture
async def stack():
    async with contextlib.AsyncExitStack() as stack:
        yield stack


@pytest.fixture
async def session(stack):
    connector = aiohttp.TCPConnector(limit=0)
    return await stack.enter_async_context(aiohttp.ClientSession(connector=connector))


@pytest.fixture
def start_engines(stack):
    async def start(count=1, **script):
        return [await stack.enter_async_context(ScriptedEngine(**script)) for _ in range(count)]

    return start


@pytest.fixture
def start_router(stack, session, prompter):
    async def start(engines, *, keys=None, token=None, wait=True, others=(), **settings):
        route = Route(["tiny", "alias"], prompter, **settings)
        route.set_engines(engine.url for engine in engines)
        app = create_app([route, *others], keys or ApiKeys(), token)
        listener = serving.listen("127.0.0.1", 0)
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        await stack.enter_async_context(serving.serving(app, listener, drain_seconds=0))
        await until(lambda: not wait or len(route.ready_engines) == len(engines))
        return Router(url, session, route)

    return start
