"""The path of one completion request through the server."""

import asyncio
import itertools
import time
from collections.abc import Awaitable, Callable
from functools import partial

import msgspec
import numpy as np
from aiohttp import web

from breakeven_core import serving
from breakeven_core.errors import RequestError
from breakeven_core.hashing import as_tokens
from breakeven_core.prompts import Body, Prompt, Prompter
from breakeven_core.protocol import HANDOFF_HEADER, RECEIPT_MARK, Handoff, Receipt
from breakeven_engine.messages import Submit
from breakeven_engine.server.metrics import Metrics
from breakeven_engine.server.options import ChatOptions, Options, TextOptions
from breakeven_engine.server.replies import ChatReply, Reply, TextReply
from breakeven_engine.server.vocabulary import Vocabulary
from breakeven_engine.server.worker_client import WorkerClient

MOST_OPEN_REQUESTS = 8192
_STREAM_HEADERS = {"Content-Type": "text/event-stream", "Cache-Control": "no-cache"}


class Completions:
    def __init__(
        self, worker: WorkerClient, prompter: Prompter, names: list[str], metrics: Metrics
    ) -> None:
        self._worker, self._prompter, self._names, self._metrics = worker, prompter, names, metrics
        self._vocabulary = Vocabulary(prompter.tokenizer)
        self._ids = itertools.count()
        self._eos = worker.ready.stop_tokens
        if prompter.eos_token_id is not None:
            self._eos |= {prompter.eos_token_id}

    async def serve(self, request: web.Request, *, chat: bool) -> web.StreamResponse:
        arrived = time.perf_counter()
        body, handoff = _split(request, await serving.read_body(request))
        options = (ChatOptions if chat else TextOptions).parse(body)
        if not handoff and options.model and options.model not in self._names:
            raise serving.unknown_model(options.model, self._names)
        salt = handoff.salt if handoff else options.cache_salt
        if handoff and handoff.tokens:
            prompt = Prompt(as_tokens(handoff.tokens), handoff.resume_points)
        else:
            prompt = await self._tokenize(body, chat, salt)
        submit = self._submission(prompt, options, salt)
        name = options.model or self._names[0]
        reply = (ChatReply if chat else TextReply)(options, name, prompt.tokens, self._vocabulary)

        stream = web.StreamResponse(headers=_STREAM_HEADERS)

        async def send_chunk() -> None:
            await stream.prepare(request)
            await stream.write(
                await _built(reply, lambda: serving.server_sent_event(reply.chunk()))
            )

        try:
            first_token = await self._generate(
                submit, reply, send_chunk if options.stream else None
            )
        except RequestError as error:
            if not stream.prepared:
                raise
            await stream.write_eof(serving.server_sent_event(error.as_openai()))
            return stream
        self._metrics.first_token.observe(first_token - arrived)

        trailer = b""
        if handoff:
            sizes = len(prompt.tokens), reply.cached_tokens
            receipt = Receipt(*sizes, reply.output.tobytes(), first_token - arrived)
            trailer = RECEIPT_MARK + msgspec.msgpack.encode(receipt)
        if not options.stream:
            whole = await _built(reply, lambda: msgspec.json.encode(reply.whole())) + trailer
            return web.Response(body=whole, content_type="application/json")
        events = await _built(reply, lambda: serving.server_sent_event(reply.chunk()))
        if options.stream_options.include_usage:
            events += serving.server_sent_event(reply.usage_chunk())
        await stream.prepare(request)
        await stream.write_eof(events + b"data: [DONE]\n\n" + trailer)
        return stream

    async def _generate(
        self, submit: Submit, reply: Reply, send_chunk: Callable[[], Awaitable[None]] | None
    ) -> float:
        """Fills `reply`, and returns when its first token came. The last chunk is left unsent."""
        first_token = None
        with self._worker.generate(submit) as generation:
            while True:
                outputs = await generation.next_outputs()
                if reply.echoes and not first_token:
                    await asyncio.to_thread(reply.echo, outputs[0].prompt_logprobs)
                reply.add(outputs, submit.sampling.stop_tokens)
                first_token = first_token or time.perf_counter()
                if reply.finish_reason:
                    generation.kept_tokens = len(reply.output)
                    return first_token
                if send_chunk:
                    await send_chunk()

    async def _tokenize(self, body: Body, chat: bool, salt: str) -> Prompt:
        state = self._worker.state
        hybrid = state.layout.checkpoint_blocks > 0
        render = self._prompter.completion
        if chat:
            render = partial(self._prompter.chat, resume_points=hybrid, salt=salt)
        return await asyncio.to_thread(render, body, max_tokens=state.max_model_len)

    def _submission(self, prompt: Prompt, options: Options, salt: str) -> Submit:
        worker, tokens = self._worker, prompt.tokens
        if not tokens:
            raise RequestError("the prompt is empty", param="prompt")
        sampling = options.sampling(len(tokens), worker.state.max_model_len, self._eos)
        if np.frombuffer(tokens, np.uint32).max() >= worker.ready.vocab_size:
            raise RequestError(
                f"the prompt has a token id beyond the vocabulary of {worker.ready.vocab_size}",
                param="prompt",
            )
        if worker.open_requests >= MOST_OPEN_REQUESTS:
            raise RequestError(f"the engine has {MOST_OPEN_REQUESTS} requests open", status=429)
        return Submit(next(self._ids), tokens.tobytes(), sampling, salt, prompt.resume_points)


async def _built(reply: Reply, build: Callable[[], bytes]) -> bytes:
    """Thousands of logprobs take seconds to write out, which other streams must not wait for."""
    return await asyncio.to_thread(build) if reply.unsent_logprobs > 256 else build()


def _split(request: web.Request, data: bytes) -> tuple[Body, Handoff | None]:
    if HANDOFF_HEADER not in request.headers:
        return serving.parse_body(data), None
    try:
        length = int(request.headers[HANDOFF_HEADER])
        handoff = msgspec.msgpack.decode(memoryview(data)[length:], type=Handoff)
        memoryview(handoff.tokens or bytes(4)).cast("I")
    except (ValueError, TypeError, RecursionError, msgspec.DecodeError):
        raise RequestError(f"the body does not match its {HANDOFF_HEADER} header") from None
    return serving.parse_body(memoryview(data)[:length]), handoff
