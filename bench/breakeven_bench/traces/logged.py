"""Logs of OpenAI requests, bare or as lines for the Batch API."""

from collections.abc import Iterator
from datetime import UTC, datetime
from hashlib import sha256
from typing import Any

import msgspec
import numpy as np

from breakeven_bench.traces.request import TraceRequest
from breakeven_core.errors import ConfigError
from breakeven_core.flaws import FlawFinder
from breakeven_core.hashing import as_tokens, block_digests, block_keys, root_digest
from breakeven_core.outline import parts_of
from breakeven_core.prompts import Body, Prompt, Prompter, plain_prompt
from breakeven_core.recorded import MOST_TOKENS

BLOCK_SIZE = 16
BYTES_PER_TOKEN = 4
_TIME_FIELDS = ("timestamp", "time", "created", "created_at")
_MOST_SECONDS = 1e11  # the year 5138. A larger number counts thousandths, or finer.


class LogReader:
    def __init__(self, prompter: Prompter | None, output_tokens: int) -> None:
        self.estimated_tokens = False
        self.assumed_outputs = 0
        self.with_media = 0
        self.several_models = False
        self._prompter = prompter
        self._output_tokens = output_tokens
        self._finder = FlawFinder()
        self._first_model: str | None = None

    def read(self, line: Body, body: Body) -> Iterator[tuple[float | None, TraceRequest]]:
        time, output_tokens = _time_of(line), self._output_of(line, body)
        prompt = body.get("prompt")
        if body.get("messages") is not None:
            bodies = [{**body, "messages": self._without_media(body["messages"])}]
        elif isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list):
            bodies = [{**body, "prompt": each} for each in prompt]
        else:
            bodies = [body]
        for each in bodies:
            yield time, self._request(each, output_tokens)

    def _request(self, body: Body, output_tokens: int) -> TraceRequest:
        model, salt = str(body.get("model") or ""), str(body.get("cache_salt") or "")
        self._first_model = model if self._first_model is None else self._first_model
        self.several_models |= model != self._first_model
        prompt = self._tokenize(body)
        keys = block_keys(block_digests(prompt.tokens, BLOCK_SIZE, root_digest(model, salt)))
        return TraceRequest(
            len(prompt.tokens),
            output_tokens,
            np.array(keys, np.uint64),
            BLOCK_SIZE,
            resume_points=prompt.resume_points,
            flaws=self._finder.inspect(body, salt, len(prompt.tokens)),
        )

    def _tokenize(self, body: Body) -> Prompt:
        chat = body.get("messages") is not None
        if self._prompter and chat:
            return self._prompter.chat(body, resume_points=True)
        if self._prompter:
            return self._prompter.completion(body)
        if not chat and not isinstance(ids := plain_prompt(body), str):
            return Prompt(ids)
        # With no tokenizer, every four bytes stand for a token.
        self.estimated_tokens = True
        data, preamble = bytearray(), 0
        for part in parts_of(body):
            starts_at = len(data)
            data += b"\1%b\2%b" % (part.role, part.text) if chat else part.text
            data += bytes(-len(data) % BYTES_PER_TOKEN)
            if starts_at == preamble and part.role in (b"tool", b"system", b"developer"):
                preamble = len(data)
        return Prompt(as_tokens(bytes(data)), (preamble // BYTES_PER_TOKEN,))

    def _without_media(self, messages: Any) -> Any:
        """A picture or a sound becomes a short text that is the same when it is."""
        if not isinstance(messages, list):
            return messages
        shaped = [
            {**message, "content": list(map(_as_text_part, message["content"]))}
            if isinstance(message, dict) and isinstance(message.get("content"), list)
            else message
            for message in messages
        ]
        self.with_media += shaped != messages
        return shaped

    def _output_of(self, line: Body, body: Body) -> int:
        for name in ("response", "body"):  # the Batch API's results have it under both
            if isinstance(inner := line.get(name), dict) and "usage" not in line:
                line = inner
        usage = line.get("usage")
        if isinstance(usage, dict) and usage.get("completion_tokens") is not None:
            return _count(usage["completion_tokens"], "usage.completion_tokens")
        self.assumed_outputs += 1
        limit = body.get("max_completion_tokens") or body.get("max_tokens") or MOST_TOKENS
        return min(_count(limit, "max_tokens"), self._output_tokens)


def _as_text_part(part: object) -> object:
    if not isinstance(part, dict) or part.get("type", "text") == "text":
        return part
    return {"text": sha256(msgspec.json.encode(part)).hexdigest()}


def _count(value: object, name: str) -> int:
    try:
        count = msgspec.convert(value, int, strict=False)
    except msgspec.ValidationError:
        raise ConfigError(f"{name} must be a whole number") from None
    return count if 0 <= count <= MOST_TOKENS else MOST_TOKENS


def _time_of(line: Body) -> float | None:
    name = next((name for name in _TIME_FIELDS if line.get(name) is not None), None)
    if name is None:
        return None
    try:
        seconds = msgspec.convert(line[name], float, strict=False)
    except msgspec.ValidationError:
        try:
            date = datetime.fromisoformat(line[name].strip())
            seconds = date.replace(tzinfo=date.tzinfo or UTC).timestamp()
        except (AttributeError, ValueError, OverflowError):
            seconds = -1
    if not 0 <= seconds < _MOST_SECONDS * 1e9:
        raise ConfigError(f"{name} must be Unix time, or a date such as 2027-01-02T10:00:00Z")
    while seconds > _MOST_SECONDS:
        seconds /= 1000
    return seconds
