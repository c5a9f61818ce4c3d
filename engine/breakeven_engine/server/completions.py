"""The path of one completion request through the server."""

import asyncio
import itertools
import time
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

import msgspec
import numpy as np
from aiohttp import web

from breakeven_core import serving
from breakeven_core.engine_side import split_handoff
from breakeven_core.errors import RequestError
from breakeven_core.hashing import as_tokens
from breakeven_core.prompts import Body, Prompt, Prompter
from breakeven_core.protocol import HANDOFF_HEADER, RECEIPT_MARK, Handoff, Receipt
from breakeven_engine.messages import Submit
from breakeven_engine.server.admission import Admission
from breakeven_engine.server.choices import ChatChoice, TextChoice
from breakeven_engine.server.demands import demands_of
from breakeven_engine.server.dialects import dialect_of
from breakeven_engine.server.metrics import Metrics
from breakeven_engine.server.options import ChatOptions, Options, TextOptions
from breakeven_engine.server.replies import Reply
from breakeven_engine.server.vetting import Vetting
from breakeven_engine.server.vocabulary import Vocabulary
from breakeven_engine.server.worker_client import WorkerClient

_STREAM_HEADERS = {"Content-Type": "text/event-stream", "Cache-Control": "no-cache"}


@dataclass(slots=True)
class _Job:
    """What is left of a request once it has been checked. The body is not kept."""

    options: Options
    submits: list[Submit]
    reply: Reply
    grammar_field: str
    from_router: bool
    arrived: float
    first_token_seconds: float | None = None

    def receipt(self) -> bytes:
        """Of the first choice, which alone finds the cache as the router predicted it."""
        if not self.from_router:
            return b""
        first = self.reply.choices[0]
        sizes = self.reply.prompt_tokens, first.cached_tokens
        receipt = Receipt(*sizes, first.output.tobytes(), self.first_token_seconds)
        return RECEIPT_MARK + msgspec.msgpack.encode(receipt)


class Completions:
    def __init__(
        self,
        worker: WorkerClient,
        prompter: Prompter,
        defaults: dict[str, Any],
        names: list[str],
        metrics: Metrics,
    ) -> None:
        self._worker, self._prompter, self._names, self._metrics = worker, prompter, names, metrics
        self._defaults = defaults
        self._vocabulary = Vocabulary(prompter.tokenizer)
        self._dialect = dialect_of(prompter.chat_template, prompter.knows_tools)
        self._admission = Admission()
        metrics.open_requests.set_function(lambda: self._admission.replies)
        self._vetting = Vetting()
        self._ids = itertools.count()
        self.end_tokens = worker.ready.stop_tokens
        if prompter.eos_token_id is not None:
            self.end_tokens |= {prompter.eos_token_id}

    async def serve(self, request: web.Request, *, chat: bool) -> web.StreamResponse:
        arrived = time.perf_counter()
        with self._admission.ticket() as ticket:
            data = await _read(request)
            ticket.hold(1, len(data))
            job = await self._prepare(*split_handoff(request, data), chat, arrived)
            del data
            ticket.hold(len(job.submits), sum(len(s.tokens) + len(s.grammar) for s in job.submits))
            if job.options.stream:
                return await self._stream(request, job)
            await self._generate(job, None)
            whole = await job.reply.whole() + job.receipt()
            return web.Response(body=whole, content_type="application/json")

    async def _prepare(
        self, body: Body, handoff: Handoff | None, chat: bool, arrived: float
    ) -> _Job:
        options = (ChatOptions if chat else TextOptions).parse(body, self._defaults)
        if not handoff and options.model and options.model not in self._names:
            raise serving.unknown_model(options.model, self._names)
        salt = handoff.salt if handoff else options.cache_salt
        if handoff and handoff.tokens:
            prompt = Prompt(as_tokens(handoff.tokens), handoff.resume_points)
        else:
            prompt = await self._tokenize(body, chat, salt)
        tokens, vocabulary = prompt.tokens, self._vocabulary
        if not tokens:
            raise RequestError("the prompt is empty", param="prompt")
        self._require_known(np.frombuffer(tokens, np.uint32).max(), "prompt")

        find = partial(demands_of, body, options, tokens, self._dialect, vocabulary)
        has_schemas = body.get("tools") or body.get("response_format")
        demands = await asyncio.to_thread(find) if has_schemas else find()
        self._require_known(max(demands.bias, default=0), "logit_bias")
        limit = self._worker.state.max_model_len
        rules = options.samplings(len(tokens), limit, self.end_tokens, demands.bias)
        if demands.grammar:
            await self._vetting.require_sound(demands.grammar, salt, demands.grammar_field)
        ids = tokens.tobytes()
        submits = [
            Submit(next(self._ids), ids, rule, salt, prompt.resume_points, demands.grammar)
            for rule in rules
        ]
        choices = [
            ChatChoice(options, vocabulary, demands.expected)
            if chat
            else TextChoice(options, vocabulary, tokens)
            for _ in rules
        ]
        reply = Reply(choices, options.model or self._names[0], len(tokens))
        return _Job(options, submits, reply, demands.grammar_field, bool(handoff), arrived)

    async def _stream(self, request: web.Request, job: _Job) -> web.StreamResponse:
        stream = web.StreamResponse(headers=_STREAM_HEADERS)

        async def send_chunks(indices: Iterable[int]) -> None:
            await stream.prepare(request)
            await stream.write(await job.reply.chunks(indices))

        try:
            events = await job.reply.chunks(await self._generate(job, send_chunks))
        except RequestError as error:
            if not stream.prepared:
                raise
            # Without a receipt, a router would blame the engine for the request's own fault.
            receipt = job.receipt() if error.status < 500 else b""
            await stream.write_eof(serving.server_sent_event(error.as_openai()) + receipt)
            return stream
        if job.options.stream_options.include_usage:
            events += job.reply.usage_chunk()
        await stream.prepare(request)
        await stream.write_eof(events + b"data: [DONE]\n\n" + job.receipt())
        return stream

    async def _generate(
        self, job: _Job, send_chunks: Callable[[Iterable[int]], Awaitable[None]] | None
    ) -> Iterable[int]:
        """Fills the reply's choices. Returns those whose last chunk is left unsent."""
        choices, stop_tokens = job.reply.choices, job.submits[0].sampling.stop_tokens
        with self._worker.generate(job.submits) as generation:
            while True:
                arrivals = await generation.next_outputs()
                for index, outputs in arrivals.items():
                    choice = choices[index]
                    if problem := outputs[-1].error:
                        raise RequestError(
                            f"{job.grammar_field}: the schema cannot be followed: {problem}",
                            param=job.grammar_field,
                        )
                    if job.options.echoes and not choice.output and isinstance(choice, TextChoice):
                        scores = outputs[0].prompt_logprobs
                        await asyncio.to_thread(choice.echo, scores, self._prompter.start)
                    choice.add(outputs, stop_tokens)
                    if choice.finish_reason:
                        generation.end(index, len(choice.output))
                    if len(arrivals) > 1:
                        await asyncio.sleep(0)  # other requests get their turn
                if job.first_token_seconds is None:
                    job.first_token_seconds = time.perf_counter() - job.arrived
                    self._metrics.first_token.observe(job.first_token_seconds)
                if generation.over:
                    return arrivals
                if send_chunks:
                    await send_chunks(arrivals)

    async def _tokenize(self, body: Body, chat: bool, salt: str) -> Prompt:
        state = self._worker.state
        hybrid = state.layout.checkpoint_blocks > 0
        render = self._prompter.completion
        if chat:
            render = partial(self._prompter.chat, resume_points=hybrid, salt=salt)
        return await asyncio.to_thread(render, body, max_tokens=state.max_model_len)

    def _require_known(self, token: int, param: str) -> None:
        if token >= (size := self._worker.ready.vocab_size):
            raise RequestError(
                f"the {param} has a token id beyond the vocabulary of {size}", param=param
            )


async def _read(request: web.Request) -> bytes:
    """Only a router's handoff may take a body past the limit."""
    declared = request.content_length or 0
    if declared > serving.MAX_BODY_BYTES and HANDOFF_HEADER not in request.headers:
        raise web.HTTPRequestEntityTooLarge(serving.MAX_BODY_BYTES, declared)
    return await serving.read_body(request)
