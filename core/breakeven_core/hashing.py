"""Tokens → block hashes, the same in engines, routers and the shadow cache.

A block's digest covers every token before it, the model and the salt. Engines look blocks up by
the whole digest, so nobody can craft a collision that reads another prompt's KV. Everything else
only predicts, and uses a digest's first 64 bits, its *key*.
"""

from array import array
from collections.abc import Iterable
from hashlib import sha256
from typing import TypeAlias

Tokens: TypeAlias = "array[int]"


def as_tokens(ids: Iterable[int] | bytes = ()) -> Tokens:
    """Token ids as unsigned 32-bit numbers, from ints or from an earlier `tobytes()`."""
    return array("I", ids)


def root_digest(seed: str, salt: str) -> bytes:
    """What a prompt's first block chains from. `seed` is the model's identity."""
    return sha256(sha256(seed.encode()).digest() + salt.encode()).digest()


def block_digests(tokens: Tokens, block_size: int, parent: bytes, first: int = 0) -> list[bytes]:
    """The digests of the whole blocks from number `first` on, given the digest before it."""
    width = block_size * tokens.itemsize
    data = tokens[first * block_size :].tobytes()
    return [
        parent := sha256(parent + data[start : start + width]).digest()
        for start in range(0, len(data) - width + 1, width)
    ]


def block_key(digest: bytes) -> int:
    """The lowest bit is clear, which leaves the odd numbers to checkpoints."""
    return int.from_bytes(digest[:8], "little") & ~1


def block_keys(digests: Iterable[bytes]) -> list[int]:
    return list(map(block_key, digests))


def checkpoint_key(key: int) -> int:
    """The key of a hybrid model's recurrent state at the end of the block `key`."""
    return key | 1
