"""A request's body → its tokens and block keys, worked out off the event loop."""

import asyncio
from array import array
from collections.abc import Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from typing import NamedTuple

import msgspec

from breakeven_core.errors import RequestError
from breakeven_core.fleet import Job
from breakeven_core.hashing import Tokens, as_tokens, block_digests, block_keys, chain_start
from breakeven_core.prompts import Body, Prompt, Prompter, too_long
from breakeven_core.protocol import CacheLayout, EngineState, Handoff

# Large bodies queue in a lane of their own, so that ordinary requests never wait behind them.
_LARGE_BODY_BYTES = 1 << 20
_ordinary_lane = ThreadPoolExecutor(4, "tokenize")
_large_lane = ThreadPoolExecutor(1, "tokenize-large")
# Keys are remembered in runs, so that a conversation's earlier turns are not hashed again.
_RUN_TOKENS = 1024
_MOST_RUNS = 4096  # 20 MiB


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
        self._chains: dict[tuple[object, ...], _Chain] = {}

    @property
    def choices(self) -> int:
        choices = self.body.get("n")
        return choices if isinstance(choices, int) and choices > 1 else 1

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
        scheme = layout.seed, layout.block_size, layout.pinned
        if scheme not in self._chains:
            pinned, parent = chain_start(self.tokens, layout, self.salt)
            keys = array("Q", block_keys(pinned))
            length = max(_RUN_TOKENS // layout.block_size, 1) * layout.block_size
            for start in range(len(keys) * layout.block_size, len(self.tokens), length):
                run = self.tokens[start : start + length].tobytes()
                run_keys, parent = _hash_run(parent, run, layout.block_size)
                keys += run_keys
            self._chains[scheme] = _Chain(keys, parent)
        return self._chains[scheme]


@lru_cache(_MOST_RUNS)
def _hash_run(parent: bytes, tokens: bytes, block_size: int) -> _Chain:
    """`parent` covers the salt, so tenants share no entry."""
    digests = block_digests(as_tokens(tokens), block_size, parent)
    return _Chain(array("Q", block_keys(digests)), digests[-1] if digests else parent)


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
                hybrid = any(each.checkpoint_blocks and not each.plain_lru for each in layouts)
                ours = not all(engine.is_vllm for engine in engines)
                prompt = prompter.chat(
                    body, resume_points=hybrid, max_tokens=max_tokens, salt=salt, keep_calls=ours
                )
            else:
                prompt = prompter.completion(body, max_tokens=max_tokens, salt=salt)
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
