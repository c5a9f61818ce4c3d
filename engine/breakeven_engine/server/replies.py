"""A request's choices as an OpenAI reply, whole or as server-sent events."""

import asyncio
import time
import uuid
from collections.abc import Callable, Iterable, Sequence

import msgspec

from breakeven_core.serving import server_sent_event
from breakeven_engine.server.choices import Choice, Json


class Reply:
    def __init__(self, choices: Sequence[Choice], model: str, prompt_tokens: int) -> None:
        self.choices = choices
        self.prompt_tokens = prompt_tokens
        self._head = {
            "id": f"{choices[0].id_prefix}-{uuid.uuid4().hex}",
            "created": int(time.time()),
            "model": model,
        }

    async def chunks(self, indices: Iterable[int]) -> bytes:
        """An event for each of these choices, with all that it has gained since its last."""

        def build() -> bytes:
            taken = (self.choices[index].take(index, streamed=True) for index in indices)
            return b"".join(self._event(choices=[choice]) for choice in taken)

        return await self._built(build)

    def usage_chunk(self) -> bytes:
        return self._event(choices=[], usage=self._usage())

    async def whole(self) -> bytes:
        def build() -> bytes:
            choices = [each.take(index, streamed=False) for index, each in enumerate(self.choices)]
            head = {**self._head, "object": self.choices[0].whole_object}
            return msgspec.json.encode({**head, "choices": choices, "usage": self._usage()})

        return await self._built(build)

    async def _built(self, build: Callable[[], bytes]) -> bytes:
        """Thousands of logprobs take seconds to write, which other streams must not wait for."""
        heavy = sum(len(choice.scored) for choice in self.choices) > 256
        return await asyncio.to_thread(build) if heavy else build()

    def _event(self, **fields: object) -> bytes:
        return server_sent_event({**self._head, "object": self.choices[0].chunk_object, **fields})

    def _usage(self) -> Json:
        completion_tokens = sum(len(choice.output) for choice in self.choices)
        return {
            "prompt_tokens": self.prompt_tokens,
            "completion_tokens": completion_tokens,
            "total_tokens": self.prompt_tokens + completion_tokens,
            "prompt_tokens_details": {"cached_tokens": self.choices[0].cached_tokens},
        }
