"""Tokens → block hashes, the same in engines, routers and the shadow cache.

A block's digest covers every token before it, the model and the salt. Engines look blocks up by
the whole digest, so nobody can craft a collision that reads another prompt's KV. Everything else
only predicts, and uses a digest's first 64 bits, its *key*.
"""

from array import array
from collections.abc import Iterable
from hashlib import sha256
from typing import TypeAlias

from breakeven_core.protocol import CacheLayout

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


def chain_start(tokens: Tokens, layout: CacheLayout, salt: str) -> tuple[list[bytes], bytes]:
    """The digests of a prompt's unsalted blocks, and what its next block chains from.

    A pinned prefix comes from the model's owner, so all tenants share it and their salt enters the
    chain after it. Only a whole one counts: a hit must not help anyone guess it block by block.
    """
    if salt and layout.pinned:
        leading = tokens[: layout.pinned[0][0] * layout.block_size]
        digests = block_digests(leading, layout.block_size, root_digest(layout.seed, ""))
        for blocks, key in layout.pinned:
            if blocks <= len(digests) and block_key(digests[blocks - 1]) == key:
                return digests[:blocks], root_digest(digests[blocks - 1].hex(), salt)
    return [], root_digest(layout.seed, salt)


def block_key(digest: bytes) -> int:
    """The lowest bit is clear, which leaves the odd numbers to checkpoints."""
    return int.from_bytes(digest[:8], "little") & ~1


def block_keys(digests: Iterable[bytes]) -> list[int]:
    return list(map(block_key, digests))


def checkpoint_key(key: int) -> int:
    """The key of a hybrid model's recurrent state at the end of the block `key`."""
    return key | 1
