"""An engine with no model, for testing whatever talks to engines.

It speaks `breakeven_core.protocol` over real sockets, with real hashing and a real LRU cache. Its
replies are filler, and its counters are priced with `cost` and `tax` instead of being timed. Every
field of the script may be changed while it runs.

    async with ScriptedEngine(capacity_blocks=64, token_seconds=0.01) as engine:
        await client.post(f"{engine.url}/v1/completions", json={"prompt": [1, 2, 3]})
"""

import asyncio
import contextlib
import uuid
from collections import OrderedDict
from dataclasses import dataclass, field
from itertools import takewhile

import msgspec
from aiohttp import web

from breakeven_core import protocol, reuse, serving
from breakeven_core.cost import CostModel
from breakeven_core.errors import RequestError
from breakeven_core.hashing import as_tokens, block_digests, block_keys, checkpoint_key, root_digest

# About an 8B model on an H100.
COST = CostModel(
    step=6e-3, prefill_token=2.1e-5, prefill_pair=1e-9, decode_token=1e-5, decode_pair=4.4e-8
)


@dataclass
class Seen:
    """One request, as the engine got it."""

    body: dict
    headers: dict
    handoff: protocol.Handoff | None
    cached_tokens: int = 0
    cancelled: bool = False


@dataclass
class ScriptedEngine:
    seed: str = "scripted"
    block_size: int = 16
    capacity_blocks: int = 4096
    checkpoint_blocks: int = 0
    """Above zero, it caches like a hybrid model."""
    block_bytes: int = 0
    tiers: list[protocol.TierState] = field(default_factory=list)
    """It only reports them. A test publishes what they hold."""
    max_model_len: int = 1 << 20
    caching: bool = True
    toggles_live: bool = True
    cost: CostModel = COST
    tax: float = 0.01
    token: str | None = None
    port: int = 0

    heartbeat_seconds: float = 0.1
    header_seconds: float = 0
    """The wait before the reply's headers."""
    token_seconds: float = 0
    stall_after: int | None = None
    """Hang for ever after this many tokens."""
    break_after: int | None = None
    """Drop the connection after this many tokens."""
    refuse_with: int | None = None
    """Answer completions with this status. 503 also fails /readyz, as draining does."""
    reply_token: int = ord("x")

    seen: list[Seen] = field(default_factory=list)
    running: int = 0
    counters: protocol.EngineCounters = field(default_factory=protocol.EngineCounters)
    cache: OrderedDict = field(default_factory=OrderedDict)
    """Keys, oldest first. Clear it to lose the cache without telling anyone."""
    boot_id: str = field(default_factory=lambda: uuid.uuid4().hex)
    sequence: int = 0
    """Add to it to leave a gap in the events."""
    snapshots: int = 0

    async def __aenter__(self):
        app = web.Application(
            middlewares=[serving.openai_errors, self._guard],
            client_max_size=4 * serving.MAX_BODY_BYTES,
        )
        app.add_routes(
            [
                web.get("/healthz", self._healthy),
                web.get("/readyz", self._ready),
                web.get("/health", self._ready),
                web.get("/v1/models", self._models),
                web.get(protocol.STATE_PATH, self._state),
                web.put(protocol.CACHING_PATH, self._switch),
                web.put(protocol.COST_PATH, self._take_cost),
                web.get(protocol.EVENTS_PATH, self._events),
                web.post("/v1/completions", self._complete),
                web.post("/v1/chat/completions", self._complete),
            ]
        )
        listener = serving.listen("127.0.0.1", self.port)
        self.port = listener.getsockname()[1]
        self._followers = set()
        self._stack = contextlib.AsyncExitStack()
        await self._stack.enter_async_context(serving.serving(app, listener, drain_seconds=0.01))
        self._stack.callback(asyncio.create_task(self._beat()).cancel)
        return self

    async def __aexit__(self, *_):
        await self.stop()

    async def stop(self):
        """Dies, dropping open requests. `ScriptedEngine(port=old.port)` takes its address."""
        await self._stack.aclose()

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}"

    @property
    def state(self):
        layout = protocol.CacheLayout(
            self.seed,
            self.block_size,
            self.capacity_blocks,
            self.checkpoint_blocks,
            self.block_bytes,
        )
        return protocol.EngineState(
            boot_id=self.boot_id,
            caching=self.caching,
            toggles_live=self.toggles_live,
            max_model_len=self.max_model_len,
            layout=layout,
            cost=self.cost,
            load=protocol.EngineLoad(running=self.running),
            counters=self.counters,
            tiers=self.tiers,
        )

    def publish(self, **change):
        self.sequence += 1
        event = protocol.CacheEvent(self.sequence, self.state, **change)
        self.publish_bytes(msgspec.msgpack.encode(event))

    def publish_bytes(self, message):
        for follower in self._followers:
            follower.put_nowait(message)

    def switch(self, enabled):
        if enabled != self.caching:
            self.caching = enabled
            self.cache.clear()
            self.publish(snapshot=True)

    async def _beat(self):
        while True:
            await asyncio.sleep(self.heartbeat_seconds)
            self.publish()

    @web.middleware
    async def _guard(self, request, handler):
        guarded = self.token and request.path not in serving.OPEN_PATHS
        if guarded and not serving.bears(request, self.token):
            raise RequestError("the engine token is missing or wrong", status=401)
        return await handler(request)

    async def _healthy(self, _):
        return web.Response()

    async def _ready(self, _):
        return web.Response(status=503 if self.refuse_with == 503 else 200)

    async def _models(self, _):
        return serving.models_response(["model"], 0)

    async def _state(self, _):
        return serving.json_response(self.state)

    async def _take_cost(self, request):
        self.cost = msgspec.json.decode(await request.read(), type=CostModel)
        return await self._state(request)

    async def _switch(self, request):
        self.switch(msgspec.json.decode(await request.read(), type=protocol.CachingSwitch).enabled)
        return serving.json_response(self.state)

    async def _events(self, request):
        socket = web.WebSocketResponse()
        await socket.prepare(request)
        self.snapshots += 1
        messages = asyncio.Queue()
        snapshot = protocol.CacheEvent(self.sequence, self.state, True, list(self.cache))
        messages.put_nowait(msgspec.msgpack.encode(snapshot))

        async def send():
            with contextlib.suppress(ConnectionError):
                while True:
                    await socket.send_bytes(await messages.get())

        self._followers.add(messages)
        sender = asyncio.create_task(send())
        try:
            await socket.receive()
        finally:
            self._followers.discard(messages)
            sender.cancel()
        return socket

    async def _complete(self, request):
        if self.refuse_with:
            raise RequestError("refused by the script", status=self.refuse_with)
        data = await request.read()
        length = int(request.headers.get(protocol.HANDOFF_HEADER, len(data)))
        handoff = None
        if length < len(data):
            handoff = msgspec.msgpack.decode(data[length:], type=protocol.Handoff)
        seen = Seen(serving.parse_body(data[:length]), request.headers, handoff)
        self.seen.append(seen)
        self.running += 1
        try:
            return await self._generate(request, seen)
        except asyncio.CancelledError:
            seen.cancelled = True
            raise
        finally:
            self.running -= 1

    async def _generate(self, request, seen):
        body = seen.body
        handoff = seen.handoff or protocol.Handoff(salt=body.get("cache_salt", ""))
        prompt = as_tokens(handoff.tokens) or _own_tokens(body)
        output = as_tokens([self.reply_token] * (body.get("max_tokens") or 4))
        digests = block_digests(
            prompt + output[:-1], self.block_size, root_digest(self.seed, handoff.salt)
        )
        keys = block_keys(digests)
        seen.cached_tokens = self._prefill(keys, len(prompt), handoff.resume_points)
        await asyncio.sleep(self.header_seconds)

        chat = request.path == "/v1/chat/completions"
        stream = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        if body.get("stream"):
            await stream.prepare(request)
        for made in range(len(output)):
            if made == self.stall_after:
                await asyncio.Event().wait()
            if made == self.break_after:
                request.transport.close()
                await asyncio.Event().wait()
            await asyncio.sleep(self.token_seconds)
            self._count_token(len(prompt) + made)
            if stream.prepared:
                reason = "length" if made == len(output) - 1 else None
                chunk = _reply(body, chat, "delta", "x", reason)
                await stream.write(serving.server_sent_event(chunk))
        self._store(keys, [len(keys)] if keys else [])

        receipt = protocol.Receipt(len(prompt), seen.cached_tokens, output.tobytes())
        ending = protocol.RECEIPT_MARK + msgspec.msgpack.encode(receipt) if seen.handoff else b""
        whole = _reply(body, chat, "message", "x" * len(output), "length")
        whole["usage"] = {
            "prompt_tokens": len(prompt),
            "completion_tokens": len(output),
            "total_tokens": len(prompt) + len(output),
            "prompt_tokens_details": {"cached_tokens": seen.cached_tokens},
        }
        if not stream.prepared:
            data = msgspec.json.encode(whole) + ending
            return web.Response(body=data, content_type="application/json")
        if (body.get("stream_options") or {}).get("include_usage"):
            await stream.write(serving.server_sent_event({**whole, "choices": []}))
        await stream.write_eof(b"data: [DONE]\n\n" + ending)
        return stream

    def _prefill(self, keys, prompt_tokens, resume_points):
        """Looks the prompt up, caches it and returns the tokens that hit."""
        size = self.block_size
        reusable = keys[: reuse.reusable_blocks(prompt_tokens, size)]
        matched = resumed = len(list(takewhile(self.cache.__contains__, reusable)))
        if self.checkpoint_blocks:
            resumed = reuse.resumable_blocks(keys, matched, self.cache)
        planned = reuse.planned_checkpoints(prompt_tokens, resume_points, size, matched, resumed)
        self._store(keys[: prompt_tokens // size], [resumed, *planned] if resumed else planned)

        hit = resumed * size
        counters = self.counters
        counters.prompt_tokens += prompt_tokens
        counters.cached_tokens += hit
        counters.step_seconds += self.cost.prefill(hit, prompt_tokens)
        if self.caching:
            whole = self.cost.prefill(0, prompt_tokens)
            counters.taxed_prefill_seconds += whole
            counters.prefill_cache_seconds += whole * self.tax
            self._count_taxed(whole)
        return hit

    def _count_token(self, context):
        seconds = self.cost.decode(context, 1, self.running)
        self.counters.output_tokens += 1
        self.counters.decode_tokens += 1
        self.counters.decode_steps += self.counters.decode_tokens % self.running == 0
        self.counters.step_seconds += seconds
        if self.caching:
            self._count_taxed(seconds)

    def _count_taxed(self, seconds):
        self.counters.taxed_seconds += seconds
        self.counters.cache_seconds += seconds * self.tax

    def _store(self, keys, checkpoints):
        if not self.caching:
            return
        states = [checkpoint_key(keys[at - 1]) for at in checkpoints if self.checkpoint_blocks]
        touched = [*states, *reversed(keys)]  # so that leaves are evicted before their parents
        stored = {key for key in touched if key not in self.cache}
        for key in touched:
            self.cache[key] = self.checkpoint_blocks if key & 1 else 1
            self.cache.move_to_end(key)
        removed = set()
        used = sum(self.cache.values()) if self.checkpoint_blocks else len(self.cache)
        while used > self.capacity_blocks:
            key, blocks = self.cache.popitem(last=False)
            removed.add(key)
            used -= blocks
        self.publish(stored=list(stored - removed), removed=list(removed - stored))


def _own_tokens(body):
    """With no router in front, text is one token per byte."""
    prompt = body.get("prompt", body.get("messages"))
    if isinstance(prompt, list) and prompt and all(isinstance(item, int) for item in prompt):
        return as_tokens(prompt)
    if not prompt:
        raise RequestError("the prompt is empty", param="prompt")
    return as_tokens(list(str(prompt).encode()))


def _reply(body, chat, part, text, finish_reason):
    content = {part: {"role": "assistant", "content": text}} if chat else {"text": text}
    kind = "chat.completion" + ".chunk" * (part == "delta") if chat else "text_completion"
    return {
        "id": "scripted",
        "object": kind,
        "created": 0,
        "model": body.get("model", ""),
        "choices": [{"index": 0, "finish_reason": finish_reason, "logprobs": None, **content}],
    }
