"""A request's body → its tokens and block keys, worked out off the event loop."""

import asyncio
from array import array
from collections.abc import Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import msgspec

from breakeven_core.errors import RequestError
from breakeven_core.fleet import Job
from breakeven_core.hashing import Tokens, as_tokens, block_digests, block_keys, root_digest
from breakeven_core.prompts import Body, Prompt, Prompter, too_long
from breakeven_core.protocol import CacheLayout, EngineState, Handoff

# Large bodies queue in a lane of their own, so that ordinary requests never wait behind them.
_LARGE_BODY_BYTES = 1 << 20
_ordinary_lane = ThreadPoolExecutor(4, "tokenize")
_large_lane = ThreadPoolExecutor(1, "tokenize-large")


class _Chain(NamedTuple):
    keys: "array[int]"
    last_digest: bytes


class HashedPrompt:
    """A prompt that could not be tokenized has no tokens, and is left to the engine."""

    def __init__(self, body: Body, prompt: Prompt, salt: str) -> None:
        self.body = body
        self.tokens = prompt.tokens
        self.resume_points = prompt.resume_points
        self.salt = salt
        self._chains: dict[tuple[str, int], _Chain] = {}

    def job(self) -> Job:
        return Job(len(self.tokens), self.keys, self.resume_points, _max_output_tokens(self.body))

    def handoff(self) -> bytes:
        handoff = Handoff(self.tokens.tobytes(), self.salt, self.resume_points)
        return msgspec.msgpack.encode(handoff)

    def keys(self, layout: CacheLayout) -> Sequence[int]:
        return self._chain(layout).keys

    def keys_with_reply(self, layout: CacheLayout, output: Tokens) -> "array[int]":
        """The last token of a reply is never run, so it is never cached."""
        keys, parent = self._chain(layout)
        rest = self.tokens[len(keys) * layout.block_size :] + output[:-1]
        return keys + array("Q", block_keys(block_digests(rest, layout.block_size, parent)))

    def _chain(self, layout: CacheLayout) -> _Chain:
        scheme = layout.seed, layout.block_size
        if scheme not in self._chains:
            root = root_digest(layout.seed, self.salt)
            digests = block_digests(self.tokens, layout.block_size, root)
            keys = array("Q", block_keys(digests))
            self._chains[scheme] = _Chain(keys, digests[-1] if digests else root)
        return self._chains[scheme]


async def hash_request(
    prompter: Prompter,
    body: Body,
    *,
    chat: bool,
    salt: str,
    body_bytes: int,
    engines: Collection[EngineState],
) -> HashedPrompt:
    layouts = {engine.layout for engine in engines}
    max_tokens = max(engine.max_model_len for engine in engines)

    def work() -> HashedPrompt:
        try:
            if chat:
                hybrid = any(layout.checkpoint_blocks for layout in layouts)
                prompt = prompter.chat(body, resume_points=hybrid, max_tokens=max_tokens, salt=salt)
            else:
                prompt = prompter.completion(body, max_tokens=max_tokens)
        except RequestError as error:
            if error.code == "context_length_exceeded":
                raise
            # The engine may know more than we do. If not, it names the fault.
            prompt = Prompt(as_tokens())
        if len(prompt.tokens) > max_tokens:
            raise too_long(len(prompt.tokens), max_tokens)
        hashed = HashedPrompt(body if chat else {**body, "messages": None}, prompt, salt)
        for layout in layouts:
            hashed.keys(layout)
        return hashed

    lane = _large_lane if body_bytes > _LARGE_BODY_BYTES else _ordinary_lane
    return await asyncio.get_running_loop().run_in_executor(lane, work)


def _max_output_tokens(body: Body) -> int | None:
    limit = body.get("max_completion_tokens") or body.get("max_tokens")
    return limit if isinstance(limit, int) and limit > 0 else None
