"""A generation in the shapes of OpenAI's API."""

import time
import uuid
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Any, ClassVar

from breakeven_core.hashing import Tokens, as_tokens
from breakeven_engine.messages import Logprobs, Output
from breakeven_engine.server.options import Options
from breakeven_engine.server.text import Detokenizer, StopStrings, whole_characters_at_end
from breakeven_engine.server.vocabulary import Vocabulary

Json = dict[str, Any]


@dataclass(slots=True)
class Piece:
    """A part of the reply, with (token, logprobs, place in the text) where they were asked for."""

    text: list[str] = field(default_factory=list)
    scored: list[tuple[int, Logprobs | None, int]] = field(default_factory=list)


class Reply(ABC):
    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]
    continues_prompt: ClassVar[bool]

    def __init__(
        self, options: Options, model: str, prompt: Tokens, vocabulary: Vocabulary
    ) -> None:
        self.output = as_tokens()
        self.echoes = options.echoes
        self.cached_tokens = 0
        self.finish_reason: str | None = None
        self._options, self._prompt, self._vocabulary = options, prompt, vocabulary
        self._head = {
            "id": f"{self.id_prefix}-{uuid.uuid4().hex}",
            "created": int(time.time()),
            "model": model,
        }
        context = (
            whole_characters_at_end(vocabulary.decode, prompt) if self.continues_prompt else ()
        )
        self._detokenizer = Detokenizer(vocabulary.decode, context)
        self._stops = StopStrings(options.stop)
        self._piece = Piece()
        self._characters = 0
        self._sent_chunk = False

    @property
    def unsent_logprobs(self) -> int:
        return len(self._piece.scored)

    def echo(self, scores: list[Logprobs] | None) -> None:
        detokenizer = Detokenizer(self._vocabulary.decode)
        for index, token in enumerate(self._prompt):
            text = detokenizer.push(token, last=index == len(self._prompt) - 1)
            self._record(token, scores[index - 1] if scores and index else None, text)
            self._piece.text.append(text)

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
            self._piece.text.append(self._stops.push(text, last=last))
            self.finish_reason = "stop" if self._stops.found else output.finish_reason
            if self.finish_reason:
                return

    def chunk(self) -> Json:
        """All that was added since the last chunk."""
        choice = self._choice(streamed=True)
        self._piece, self._sent_chunk = Piece(), True
        return {**self._head, "object": self.chunk_object, "choices": [choice]}

    def usage_chunk(self) -> Json:
        return {**self._head, "object": self.chunk_object, "choices": [], "usage": self._usage()}

    def whole(self) -> Json:
        choices = [self._choice(streamed=False)]
        return {
            **self._head,
            "object": self.whole_object,
            "choices": choices,
            "usage": self._usage(),
        }

    @abstractmethod
    def _content(self, text: str, streamed: bool) -> Json: ...

    @abstractmethod
    def _logprobs(self, piece: Piece, alternatives: int) -> Json: ...

    def _choice(self, streamed: bool) -> Json:
        alternatives = self._options.alternatives
        return {
            "index": 0,
            **self._content("".join(self._piece.text), streamed),
            "logprobs": None if alternatives is None else self._logprobs(self._piece, alternatives),
            "finish_reason": self.finish_reason,
        }

    def _usage(self) -> Json:
        return {
            "prompt_tokens": len(self._prompt),
            "completion_tokens": len(self.output),
            "total_tokens": len(self._prompt) + len(self.output),
            "prompt_tokens_details": {"cached_tokens": self.cached_tokens},
        }

    def _record(self, token: int, logprobs: Logprobs | None, text: str) -> None:
        if self._options.alternatives is not None:
            self._piece.scored.append((token, logprobs, self._characters))
            self._characters += len(text)


class ChatReply(Reply):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"
    continues_prompt = False

    def _content(self, text: str, streamed: bool) -> Json:
        role = {} if self._sent_chunk else {"role": "assistant"}
        return {"delta" if streamed else "message": {**role, "content": text}}

    def _logprobs(self, piece: Piece, alternatives: int) -> Json:
        def entry(token: int, logprob: float) -> Json:
            raw = self._vocabulary.bytes_of(token)
            return {"token": raw.decode(errors="replace"), "logprob": logprob, "bytes": list(raw)}

        content = [
            {
                **entry(token, scores.chosen),
                "top_logprobs": [entry(*other) for other in scores.top[:alternatives]],
            }
            for token, scores, _ in piece.scored
            if scores
        ]
        return {"content": content}


class TextReply(Reply):
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"
    continues_prompt = True

    def _content(self, text: str, streamed: bool) -> Json:
        return {"text": text}

    def _logprobs(self, piece: Piece, alternatives: int) -> Json:
        name = self._vocabulary.name_of

        def top(token: int, scores: Logprobs) -> dict[str, float]:
            listed = (*scores.top[:alternatives], (token, scores.chosen))
            return {name(other): logprob for other, logprob in listed}

        return {
            "tokens": [name(token) for token, _, _ in piece.scored],
            "token_logprobs": [scores and scores.chosen for _, scores, _ in piece.scored],
            "top_logprobs": [scores and top(token, scores) for token, scores, _ in piece.scored],
            "text_offset": [offset for _, _, offset in piece.scored],
        }
