"""One vLLM cache in our keys, kept from its events. Pure.

vLLM's hashes change with its version and settings, so they serve only as names. Each block is
hashed again from its tokens. The salt that vLLM is given is our chain's root, in hex, so an event
carries all that its hashing needs.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from hashlib import sha256

from breakeven_core.hashing import (
    as_tokens,
    block_digests,
    block_keys,
    checkpoint_key,
    root_digest,
)
from breakeven_core.protocol import CacheLayout
from breakeven_router.adapter.events import BlockHash, Cleared, Event, Removed, Stored
from breakeven_router.keys import lora_salt

_ROOT = re.compile("[0-9a-f]{64}")
_STATE_KIND = "mamba"


class HeldKeys:
    """A set that counts how often each key was added, and remembers how it has changed."""

    def __init__(self) -> None:
        self._counts: Counter[int] = Counter()
        self._changes: dict[int, bool] = {}

    def __iter__(self) -> Iterator[int]:
        return iter(self._counts)

    def __len__(self) -> int:
        return len(self._counts)

    def add(self, keys: Iterable[int]) -> None:
        for key in keys:
            self._counts[key] += 1
            if self._counts[key] == 1:
                self._changed(key, held=True)

    def remove(self, keys: Iterable[int]) -> None:
        for key in keys:
            if (count := self._counts.pop(key)) > 1:
                self._counts[key] = count - 1
            else:
                self._changed(key, held=False)

    def take_changes(self) -> tuple[list[int], list[int]]:
        """The keys that have come and those that have gone since the last call."""
        changes, self._changes = self._changes, {}
        gone = [key for key, held in changes.items() if not held]
        return [key for key, held in changes.items() if held], gone

    def _changed(self, key: int, *, held: bool) -> None:
        if self._changes.pop(key, None) is None:  # else it is back as it was
            self._changes[key] = held


@dataclass(slots=True)
class _Block:
    digest: bytes
    keys: list[int]
    """Several, where vLLM matches in units smaller than its blocks."""
    published: Sequence[int] = ()


class Mirror:
    """A block counts once every group of layers holds it: all of KV, or all of state."""

    def __init__(self, layout: CacheLayout) -> None:
        self.held = HeldKeys()
        self._layout = layout
        self._blocks: dict[BlockHash, _Block] = {}
        # vLLM may hold two copies of a block, and reports each.
        self._copies: defaultdict[int, Counter[BlockHash]] = defaultdict(Counter)
        self._kv_groups: set[int] = set()
        self._state_groups: set[int] = set()
        self._block_size = 0

    def apply(self, events: Iterable[Event], *, repeats: bool = False) -> int:
        """Returns how many events told of blocks whose parent is not known.

        `repeats`: vLLM has been asked to report the blocks that requests hit, as if new.
        """
        touched: set[BlockHash] = set()
        orphans = 0
        for event in events:
            match event:
                case Stored():
                    orphans += not self._store(event, repeats)
                case Removed():
                    copies = self._copies[event.group_idx or 0]
                    for name in event.block_hashes:
                        if (count := copies.pop(name, 0)) > 1:
                            copies[name] = count - 1
                case Cleared():
                    self.clear()
                    continue
            touched.update(event.block_hashes)
        for name in touched:
            self._publish(name)
        return orphans

    def clear(self) -> None:
        for block in self._blocks.values():
            self.held.remove(block.published)
        self._blocks.clear()
        self._copies.clear()

    def _store(self, event: Stored, repeats: bool) -> bool:
        group, names = event.group_idx or 0, event.block_hashes
        every_block = len(names) * event.block_size == len(event.token_ids)
        if event.kv_cache_spec_kind == _STATE_KIND:
            self._state_groups.add(group)
            if repeats and every_block:  # a repeat lists the whole path to its one state
                names = names[-1:]
        elif not every_block or not self._indexes(event):
            return True
        elif self._hash(event):
            self._kv_groups.add(group)
        else:
            return False
        copies = self._copies[group]
        for name in names:
            copies[name] = max(copies[name], 1) if repeats else copies[name] + 1
        return True

    def _indexes(self, event: Stored) -> bool:
        """A window drops its early blocks, and a partial block has a parent that has no event."""
        self._block_size = max(self._block_size, event.block_size)
        whole = event.block_size == self._block_size and not event.block_size % self._unit
        return whole and not re.search("window|local|cross", event.kv_cache_spec_kind or "")

    @property
    def _unit(self) -> int:
        return self._layout.block_size

    def _hash(self, event: Stored) -> bool:
        extras = [
            [key for key in keys or () if key != event.lora_name] for keys in event.extra_keys or ()
        ]
        if event.parent_block_hash is None:
            digest = self._root(event, extras[0] if extras else [])
        elif parent := self._blocks.get(event.parent_block_hash):
            digest = parent.digest
        else:
            return False
        tokens, size = as_tokens(event.token_ids), event.block_size
        for number, name in enumerate(event.block_hashes):
            if not (block := self._blocks.get(name)):
                if number < len(extras) and extras[number]:  # an image: its tokens are a blank
                    digest = sha256(digest + repr(extras[number]).encode()).digest()
                own = tokens[number * size : (number + 1) * size]
                digests = block_digests(own, self._unit, digest)
                block = self._blocks[name] = _Block(digests[-1], block_keys(digests))
            digest = block.digest
        return True

    def _root(self, event: Stored, extras: list[object]) -> bytes:
        """Takes the salt out of `extras`. Old releases do not report it."""
        for key in reversed(extras):
            if isinstance(key, str) and _ROOT.fullmatch(key):
                extras.remove(key)
                return bytes.fromhex(key)
        salt = lora_salt(event.lora_name, "") if event.lora_name else ""
        return root_digest(self._layout.seed, salt)

    def _publish(self, name: BlockHash) -> None:
        if not (block := self._blocks.get(name)):
            return
        holders = {group for group, copies in self._copies.items() if name in copies}
        keys = block.keys if self._kv_groups <= holders else []
        if self._state_groups and self._state_groups <= holders:
            keys = [*keys, checkpoint_key(block.keys[-1])]
        self.held.add(keys)
        self.held.remove(block.published)
        block.published = keys
        if not holders:
            del self._blocks[name]
