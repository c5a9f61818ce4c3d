"""One timed, streamed request to any OpenAI-compatible server."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Self

import aiohttp
import msgspec

from breakeven_core.protocol import ENGINE_HEADER
from breakeven_core.urls import api_root

Message = Mapping[str, str]

_STALL_SECONDS = 600


@dataclass(frozen=True, slots=True)
class Request:
    """A completion of `prompt`, as text or token ids, or else a chat of `messages`. Greedy."""

    prompt: str | Sequence[int] | None = None
    max_tokens: int = 16
    messages: Sequence[Message] | None = None
    ignore_eos: bool = True
    extra: Mapping[str, object] = field(default_factory=dict)
    """More fields for the body, such as `temperature` or `cache_salt`."""


@dataclass(slots=True)
class Reply:
    """Times are those of `time.perf_counter`."""

    sent_at: float
    first_token_at: float = 0
    ended_at: float = 0
    prompt_tokens: int = 0
    output_tokens: int = 0
    cached_tokens: int = 0
    text: str = ""
    engine: str | None = None
    error: str | None = None

    @property
    def ttft(self) -> float:
        return self.first_token_at - self.sent_at

    @property
    def tpot(self) -> float | None:
        later_tokens = self.output_tokens - 1
        return (self.ended_at - self.first_token_at) / later_tokens if later_tokens > 0 else None


class _Delta(msgspec.Struct):
    role: str | None = None
    content: str | None = None


class _Choice(msgspec.Struct):
    text: str | None = None
    delta: _Delta | None = None
    finish_reason: str | None = None


class _PromptDetails(msgspec.Struct):
    cached_tokens: int | None = None


class _Usage(msgspec.Struct):
    prompt_tokens: int = 0
    completion_tokens: int = 0
    prompt_tokens_details: _PromptDetails | None = None


class _Error(msgspec.Struct):
    message: str = ""


class _Event(msgspec.Struct):
    choices: list[_Choice] = []
    usage: _Usage | None = None
    error: _Error | str | None = None


_decode_event = msgspec.json.Decoder(_Event).decode


class Client:
    """`async with Client(url, model) as client`. The URL may end in `/v1` or not."""

    def __init__(self, url: str, model: str, api_key: str | None = None) -> None:
        self._url = api_root(url) + "/v1"
        self._model = model
        self._headers = {"Content-Type": "application/json"}
        if api_key:
            self._headers["Authorization"] = f"Bearer {api_key}"

    async def __aenter__(self) -> Self:
        self._session = aiohttp.ClientSession(
            # uvicorn drops a connection that has been idle for 5 s, which can race with a request.
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=3),
            headers=self._headers,
            timeout=aiohttp.ClientTimeout(sock_connect=30, sock_read=_STALL_SECONDS),
        )
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._session.close()

    async def send(self, request: Request) -> Reply:
        """A failure does not raise: it is the reply's `error`."""
        path, body = self._encode(request)
        reply = Reply(time.perf_counter())
        try:
            async with self._session.post(self._url + path, data=body) as response:
                reply.engine = response.headers.get(ENGINE_HEADER)
                # Parsing waits for the end, so that it delays no other stream's timestamps.
                parts = [(time.perf_counter(), part) async for part in response.content.iter_any()]
            if response.status == 200:
                _read_stream(parts, reply)
            else:
                reply.error = f"status {response.status}: {_refusal(parts)}"
        except aiohttp.InvalidURL:
            reply.error = f"{self._url} is not a valid URL"
        except (aiohttp.ClientError, TimeoutError, msgspec.DecodeError) as error:
            reply.error = str(error) or type(error).__name__
        reply.ended_at = reply.ended_at or time.perf_counter()
        return reply

    def _encode(self, request: Request) -> tuple[str, bytes]:
        body: dict[str, object] = {
            "model": self._model,
            "max_tokens": request.max_tokens,
            "temperature": 0,
            "stream": True,
            "stream_options": {"include_usage": True},
            **request.extra,
        }
        if request.ignore_eos:
            body["ignore_eos"] = True
        if request.messages is not None:
            return "/chat/completions", msgspec.json.encode(body | {"messages": request.messages})
        return "/completions", msgspec.json.encode(body | {"prompt": request.prompt})


def _read_stream(parts: list[tuple[float, bytes]], reply: Reply) -> None:
    texts, rest, finished = [], b"", False
    for arrived, part in parts:
        *lines, rest = (rest + part).split(b"\n")
        for line in lines:
            if not line.startswith(b"data:") or line[5:].strip() == b"[DONE]":
                continue
            event = _decode_event(line[5:])
            if event.error:
                reply.error = _message(event.error)
                return
            for choice in event.choices[:1]:
                text = choice.delta.content if choice.delta else choice.text
                finished = finished or bool(choice.finish_reason)
                # A token may have no text. A chunk with only the role is not a token.
                if text or finished or not (choice.delta and choice.delta.role):
                    reply.first_token_at = reply.first_token_at or arrived
                    reply.ended_at = arrived
                    texts.append(text or "")
            if usage := event.usage:
                reply.prompt_tokens = usage.prompt_tokens
                reply.output_tokens = usage.completion_tokens
                details = usage.prompt_tokens_details
                reply.cached_tokens = (details and details.cached_tokens) or 0
    reply.text = "".join(texts)
    reply.output_tokens = reply.output_tokens or len(texts)
    if not finished:
        reply.error = "the stream ended before the reply did"


def _refusal(parts: list[tuple[float, bytes]]) -> str:
    body = b"".join(part for _, part in parts)
    try:
        error = _decode_event(body).error
    except msgspec.DecodeError:
        error = None
    return _message(error) if error else body[:300].decode(errors="replace")


def _message(error: _Error | str) -> str:
    return error if isinstance(error, str) else error.message
