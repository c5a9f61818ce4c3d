"""vLLM's reply → the client's bytes and the router's receipt. Pure.

A stream's events are searched and not parsed. That is sound, because a quote inside a JSON string
is always escaped: generated text cannot look like a field.
"""

import re

import msgspec

from breakeven_core.hashing import Tokens, as_tokens
from breakeven_core.protocol import Receipt
from breakeven_router.adapter.bodies import Additions

_EVENT_END = b"\n\n"
_IDS = re.compile(rb'"(prompt_)?token_ids":(\[[0-9,]*\])')
_decode_ids = msgspec.json.Decoder(list[int]).decode


class _Details(msgspec.Struct):
    cached_tokens: int | None = None


class _Usage(msgspec.Struct):
    """In the words of all three APIs."""

    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    prompt_tokens_details: _Details | None = None
    input_tokens: int | None = None
    output_tokens: int | None = None
    input_tokens_details: _Details | None = None
    cache_read_input_tokens: int | None = None
    cache_creation_input_tokens: int | None = None

    def totals(self) -> tuple[int, int, int]:
        """Prompt, cached and output tokens. Anthropic's input leaves out cached ones."""
        details = self.prompt_tokens_details or self.input_tokens_details or _Details()
        read, written = self.cache_read_input_tokens or 0, self.cache_creation_input_tokens or 0
        prompt = self.prompt_tokens or (self.input_tokens or 0) + read + written
        output = self.completion_tokens or self.output_tokens or 0
        return prompt, details.cached_tokens or read, output


class _Message(msgspec.Struct):
    usage: _Usage | None = None
    choices: list[msgspec.Raw] = []
    response: "_Message | None" = None


_decode_message = msgspec.json.Decoder(_Message).decode


class ReplyReader:
    def __init__(self, additions: Additions, *, has_ids: bool) -> None:
        self._additions, self._has_ids = additions, has_ids
        self._prompt, self._output = as_tokens(), as_tokens()
        self._usage = _Usage()
        self._hides_usage = additions.usage
        self._partial = b""
        self._last_events: list[bytes] | None = None

    def whole(self, body: bytes) -> bytes:
        self._usage = _message(body).usage or self._usage
        return self._without_ids(body)

    def feed(self, chunk: bytes) -> bytes:
        """The whole events that can go on. From the final usage on they wait for `end`, because a
        client may hang up at its last event, and the receipt must be there by then."""
        events, end, self._partial = (self._partial + chunk).rpartition(_EVENT_END)
        events = self._without_ids(events + end)
        if self._last_events is None and b'"usage":{' not in events:
            return events
        passed: list[bytes] = []
        for event in events.split(_EVENT_END)[:-1]:
            if self._keeps(event):
                (passed if self._last_events is None else self._last_events).append(event)
        return b"".join(event + _EVENT_END for event in passed)

    def end(self) -> bytes:
        return b"".join(event + _EVENT_END for event in self._last_events or ()) + self._partial

    def receipt(self, handed: Tokens, first_token_seconds: float | None) -> Receipt:
        """Without usage, as after an error in a stream, it counts no prompt tokens."""
        prompt_tokens, cached_tokens, output_tokens = self._usage.totals()
        differs = len(self._prompt) == prompt_tokens and self._prompt != handed
        whole = len(self._output) == output_tokens
        return Receipt(
            prompt_tokens=prompt_tokens,
            cached_tokens=cached_tokens,
            output=self._output.tobytes() if whole else b"",
            first_token_seconds=first_token_seconds,
            prompt=self._prompt.tobytes() if differs else b"",
            output_tokens=output_tokens,
        )

    def _keeps(self, event: bytes) -> bool:
        if b'"usage":{' not in event:
            return True
        message = _message(event[event.find(b"{") :])
        if message.choices:  # vLLM has been told to put usage in every event, so it is wanted
            self._hides_usage = False
        elif usage := (message.response or message).usage:
            self._usage, self._last_events = usage, self._last_events or []
            return not self._hides_usage
        return True

    def _without_ids(self, data: bytes) -> bytes:
        return _IDS.sub(self._take_ids, data) if self._has_ids else data

    def _take_ids(self, found: re.Match[bytes]) -> bytes:
        if found[1]:
            self._prompt = as_tokens(_decode_ids(found[2]))
        else:
            self._output.extend(_decode_ids(found[2]))
        return found[0][: -len(found[2])] + b"null" if self._additions.token_ids else found[0]


def _message(data: bytes) -> _Message:
    try:
        return _decode_message(data)
    except msgspec.DecodeError:  # such as embeddings as raw bytes
        return _Message()
