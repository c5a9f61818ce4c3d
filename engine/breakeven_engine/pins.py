"""System prompts that the engine computes before it is ready, and never evicts."""

import os
from pathlib import Path

import msgspec

from breakeven_core.errors import ConfigError, RequestError
from breakeven_core.hashing import Tokens, as_tokens, block_digests, block_key, root_digest
from breakeven_core.prompts import Prompter
from breakeven_core.protocol import CacheLayout


def pinned_tokens(file: Path, model_folder: Path, block_size: int) -> list[Tokens]:
    """The whole blocks with which every chat under each system prompt begins, longest first."""
    try:
        prompts = msgspec.json.decode(file.read_text("utf-8-sig"), type=list[str])
    except (OSError, ValueError, RecursionError) as error:
        raise ConfigError(
            f"--pinned-prefixes {file} must be a JSON list of texts: {error}"
        ) from None
    prompter = Prompter(model_folder)

    def chat(system: str) -> list[int]:
        messages = [{"role": "system", "content": system}, {"role": "user", "content": "."}]
        try:
            return list(prompter.chat({"messages": messages}).tokens)
        except RequestError as error:
            raise ConfigError(f"a system prompt cannot be pinned: {error}") from None

    pins = []
    for prompt in prompts:
        # Templates and clients append to a system prompt: tools, or the user's name.
        variants = [chat(prompt + more) for more in ("", "\n\n#", " a")]
        common = os.path.commonprefix(variants)  # noqa: RUF071
        pins.append(as_tokens(common[: len(common) // block_size * block_size]))
    return sorted(filter(None, pins), key=len, reverse=True)


def pinned_paths(pins: list[Tokens], seed: str, block_size: int) -> list[list[bytes]]:
    return [block_digests(tokens, block_size, root_digest(seed, "")) for tokens in pins]


def with_pins(layout: CacheLayout, paths: list[list[bytes]]) -> CacheLayout:
    ends = dict.fromkeys((len(path), block_key(path[-1])) for path in paths)
    return msgspec.structs.replace(layout, pinned=tuple(ends))
