"""Simulated engines behind HTTP, in real time, for Breakeven's router and its peers alike.

    python -m benchmarks.routing.server ENGINES

It prints their URLs. To spare the CPU, a reply has a chunk only for its first token, every 5 s
after that, and at its end.
"""

import asyncio
import contextlib
import sys
import time
from collections import defaultdict
from itertools import count

import msgspec
import uvloop
from aiohttp import web

from benchmarks.routing.engine import SimulatedEngine
from benchmarks.routing.front import loads_response, tokens_response
from breakeven_core import protocol, serving
from breakeven_core.hashing import as_tokens
from breakeven_engine.messages import Sampling, Submit

BLOCK = 16
CHUNK_SECONDS = 5
EVENT_SECONDS = 0.05  # as in the real engine
# A new request waits out a run of decode steps, where a real engine has it wait for one.
DECODE_RUN_SECONDS = 0.03


_VOCABULARY = defaultdict(count().__next__)


def _tokens(body):
    """The trace's prompts have one token for each word."""
    return as_tokens(map(_VOCABULARY.__getitem__, body["prompt"].split()))


class Server:
    def __init__(self):
        self._engine = SimulatedEngine(BLOCK)
        self._state = self._engine.state()
        self._arrived, self._wake = [], asyncio.Event()
        self._open, self._followers, self._joining = {}, set(), set()
        self._numbers = count()

    def app(self):
        app = web.Application(client_max_size=serving.MAX_BODY_BYTES)
        app.router.add_post("/v1/completions", self._complete)
        app.router.add_get(protocol.EVENTS_PATH, self._events)
        app.router.add_get("/v1/models", self._models)
        app.router.add_get("/v1/loads", self._loads)
        app.router.add_post("/tokenize", self._tokenize)
        for path in ("/health", "/readyz"):
            app.router.add_get(path, self._health)
        return app

    async def work(self):
        """Steps keep to their own clock, so a late wake-up does not slow the engine."""
        engine, sequence, clock, published = self._engine, 0, 0, 0
        while True:
            if not engine.busy:
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(self._wake.wait(), 0.5)
                clock = time.monotonic()
            self._wake.clear()
            while self._arrived:
                engine.submit(self._arrived.pop(0))
            if engine.busy:
                outputs, seconds = engine.advance(DECODE_RUN_SECONDS)
                clock += seconds
                await asyncio.sleep(clock - time.monotonic())
                for output in outputs:
                    self._deliver(output)
            if clock - published > EVENT_SECONDS or not engine.busy:
                sequence, published = sequence + 1, clock
                self._publish(sequence)

    def _deliver(self, output):
        first, last = self._open[output.id]
        first.set()
        if output.finish_reason:
            last.set_result(output.cached_tokens)
            del self._open[output.id]

    def _publish(self, sequence):
        changed = self._engine.changes()
        self._state = changed.state
        event = protocol.CacheEvent(sequence, self._state, False, changed.stored, changed.removed)
        for follower in self._followers:
            follower.put_nowait(msgspec.msgpack.encode(event))
        while self._joining:
            event = protocol.CacheEvent(sequence, self._state, True, self._engine.cache.pool.keys())
            self._followers.add(follower := self._joining.pop())
            follower.put_nowait(msgspec.msgpack.encode(event))

    async def _events(self, request):
        socket, events = web.WebSocketResponse(), asyncio.Queue()
        await socket.prepare(request)
        self._joining.add(events)
        try:
            with contextlib.suppress(ConnectionError):
                while True:
                    await socket.send_bytes(await events.get())
        finally:
            self._followers.discard(events)
        return socket

    async def _health(self, _):
        return web.Response()

    async def _models(self, _):
        return serving.models_response(["model"], 0)

    async def _loads(self, _):
        return loads_response(self._state)

    async def _tokenize(self, request):
        return tokens_response(_tokens(serving.parse_body(await request.read())))

    async def _complete(self, request):
        data = await request.read()
        length = int(request.headers.get(protocol.HANDOFF_HEADER, len(data)))
        body, handoff = serving.parse_body(data[:length]), data[length:]
        if handoff:
            tokens = as_tokens(msgspec.msgpack.decode(handoff, type=protocol.Handoff).tokens)
        else:
            tokens = _tokens(body)
        number, made = next(self._numbers), body["max_tokens"]
        first, last = self._open[number] = asyncio.Event(), asyncio.Future()
        self._arrived.append(Submit(number, tokens.tobytes(), Sampling(made)))
        self._wake.set()

        await first.wait()
        stream = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await stream.prepare(request)
        while not last.done():
            await stream.write(serving.server_sent_event({"choices": [{"text": "x"}]}))
            await asyncio.wait([last], timeout=CHUNK_SECONDS)
        cached = last.result()
        usage = {
            "prompt_tokens": len(tokens),
            "completion_tokens": made,
            "prompt_tokens_details": {"cached_tokens": cached},
        }
        end = {"choices": [{"text": "", "finish_reason": "length"}], "usage": usage}
        receipt = protocol.Receipt(len(tokens), cached, bytes(4 * made))
        trailer = protocol.RECEIPT_MARK + msgspec.msgpack.encode(receipt) if handoff else b""
        await stream.write_eof(serving.server_sent_event(end) + b"data: [DONE]\n\n" + trailer)
        return stream


async def main(engines):
    servers, urls = [Server() for _ in range(engines)], []
    async with contextlib.AsyncExitStack() as stack:
        for server in servers:
            listener = serving.listen("127.0.0.1", 0)
            urls.append(f"http://127.0.0.1:{listener.getsockname()[1]}")
            await stack.enter_async_context(
                serving.serving(server.app(), listener, drain_seconds=0)
            )
        print(*urls, flush=True)
        await asyncio.gather(*(server.work() for server in servers))


if __name__ == "__main__":
    uvloop.run(main(int(sys.argv[1])))
