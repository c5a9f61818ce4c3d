"""One of a request's `n` replies: its tokens → text → an entry of `choices`."""

import secrets
import string
from abc import ABC, abstractmethod
from typing import Any, ClassVar

from breakeven_core.hashing import Tokens, as_tokens
from breakeven_engine.messages import Logprobs, Output
from breakeven_engine.server.message import Expected, MessageReader
from breakeven_engine.server.options import Options
from breakeven_engine.server.text import Detokenizer, StopStrings, whole_characters_at_end
from breakeven_engine.server.vocabulary import Vocabulary

Json = dict[str, Any]


class Choice(ABC):
    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, options: Options, vocabulary: Vocabulary, detokenizer: Detokenizer) -> None:
        self.output = as_tokens()
        self.cached_tokens = 0
        self.finish_reason: str | None = None
        self.scored: list[tuple[int, Logprobs | None, int]] = []
        """The (token, logprobs, place in the text) that are asked for and not yet sent."""
        self._options, self._vocabulary, self._detokenizer = options, vocabulary, detokenizer
        self._stops = StopStrings(options.stop)
        self._characters = 0

    def add(self, outputs: list[Output], stop_tokens: frozenset[int]) -> None:
        for output in outputs:
            if not self.output:
                self.cached_tokens = output.cached_tokens
                if self._options.token_limit == 0:
                    self.finish_reason = "length"
                    return
            self.output.append(output.token)
            last = output.finish_reason is not None
            if output.token in stop_tokens:
                text = self._detokenizer.flush()
            else:
                text = self._detokenizer.push(output.token, last=last)
            self._record(output.token, output.logprobs, text)
            text = self._stops.push(text, last=last)
            self.finish_reason = "stop" if self._stops.found else output.finish_reason
            self._write(text)
            if self.finish_reason:
                return

    def take(self, index: int, *, streamed: bool) -> Json:
        """All that was added since the last call."""
        alternatives = self._options.alternatives
        logprobs = None if alternatives is None else self._logprobs(alternatives)
        self.scored = []
        return {
            "index": index,
            **self._take_content(streamed),
            "logprobs": logprobs,
            "finish_reason": self.finish_reason,
        }

    @abstractmethod
    def _write(self, text: str) -> None: ...

    @abstractmethod
    def _take_content(self, streamed: bool) -> Json: ...

    @abstractmethod
    def _logprobs(self, alternatives: int) -> Json: ...

    def _record(self, token: int, logprobs: Logprobs | None, text: str) -> None:
        if self._options.alternatives is not None:
            self.scored.append((token, logprobs, self._characters))
            self._characters += len(text)


class ChatChoice(Choice):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, options: Options, vocabulary: Vocabulary, expected: Expected) -> None:
        super().__init__(options, vocabulary, Detokenizer(vocabulary.decoder(expected.marks)))
        self._reader = MessageReader(expected)
        self._sent_role = False
        self._sent_calls = 0

    def _write(self, text: str) -> None:
        reader = self._reader
        reader.push(text, last=self.finish_reason is not None)
        if reader.complete or (reader.called and self.finish_reason == "stop"):
            self.finish_reason = "tool_calls"

    def _take_content(self, streamed: bool) -> Json:
        parts = self._reader.take()
        message: Json = {} if self._sent_role else {"role": "assistant"}
        self._sent_role = True
        content = "".join(parts.content)
        message["content"] = content if content or not parts.calls else None
        if parts.reasoning:  # clients know one name or the other
            message["reasoning"] = message["reasoning_content"] = "".join(parts.reasoning)
        if parts.calls:
            message["tool_calls"] = [
                {"id": _call_id(), "type": "function", "function": call._asdict()}
                | ({"index": index} if streamed else {})
                for index, call in enumerate(parts.calls, self._sent_calls)
            ]
            self._sent_calls += len(parts.calls)
        return {"delta" if streamed else "message": message}

    def _logprobs(self, alternatives: int) -> Json:
        def entry(token: int, logprob: float) -> Json:
            raw = self._vocabulary.bytes_of(token)
            return {"token": raw.decode(errors="replace"), "logprob": logprob, "bytes": tuple(raw)}

        content = [
            {
                **entry(token, scores.chosen),
                "top_logprobs": [entry(*other) for other in scores.top[:alternatives]],
            }
            for token, scores, _ in self.scored
            if scores
        ]
        return {"content": content}


class TextChoice(Choice):
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"

    def __init__(self, options: Options, vocabulary: Vocabulary, prompt: Tokens) -> None:
        context = whole_characters_at_end(vocabulary.decode, prompt)
        super().__init__(options, vocabulary, Detokenizer(vocabulary.decode, context))
        self._prompt = prompt
        self._text: list[str] = []

    def echo(self, scores: list[Logprobs] | None, start: Tokens) -> None:
        """Writes the prompt with its special tokens, but for the `start` that a tokenizer adds."""
        detokenizer = Detokenizer(self._vocabulary.decode_with_marks)
        added = len(start) if self._prompt[: len(start)] == start else 0
        for index, token in enumerate(self._prompt):
            last = index == len(self._prompt) - 1
            text = "" if index < added else detokenizer.push(token, last=last)
            self._record(token, scores[index - 1] if scores and index else None, text)
            self._write(text)

    def _write(self, text: str) -> None:
        self._text.append(text)

    def _take_content(self, streamed: bool) -> Json:
        text, self._text = "".join(self._text), []
        return {"text": text}

    def _logprobs(self, alternatives: int) -> Json:
        name = self._vocabulary.name_of

        def top(token: int, scores: Logprobs) -> dict[str, float]:
            listed = (*scores.top[:alternatives], (token, scores.chosen))
            return {name(other): logprob for other, logprob in listed}

        return {
            "tokens": [name(token) for token, _, _ in self.scored],
            "token_logprobs": [scores and scores.chosen for _, scores, _ in self.scored],
            "top_logprobs": [scores and top(token, scores) for token, scores, _ in self.scored],
            "text_offset": [offset for _, _, offset in self.scored],
        }


def _call_id() -> str:
    """Mistral's templates take back only ids of nine letters and digits."""
    return "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))
