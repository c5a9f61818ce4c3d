"""vLLM's KV events, read from their ZeroMQ frames.

Releases before June 2026 send each event as an array, and later ones as a map. Both grow new
fields and new kinds of event, which are skipped.
"""

from collections.abc import Sequence
from typing import Annotated, Any, NamedTuple, TypeAlias

import msgspec

BlockHash: TypeAlias = int | bytes
_TokenId = Annotated[int, msgspec.Meta(ge=0, lt=1 << 32)]


class GarbledBatch(Exception):
    """It does not say why, because the frames hold prompts."""


class Stored(msgspec.Struct):
    """The fields are in the order of vLLM's arrays."""

    block_hashes: list[BlockHash]
    parent_block_hash: BlockHash | None
    token_ids: list[_TokenId]
    block_size: Annotated[int, msgspec.Meta(gt=0)]
    lora_id: int | None = None
    medium: str | None = None
    lora_name: str | None = None
    extra_keys: list[list[Any] | None] | None = None
    """For each block: the LoRA's name, any images, and in a prompt's first block the salt."""
    group_idx: int | None = None
    kv_cache_spec_kind: str | None = None


class Removed(msgspec.Struct):
    block_hashes: list[BlockHash]
    medium: str | None = None
    group_idx: int | None = None


class Cleared(msgspec.Struct):
    medium: str | None = None


Event: TypeAlias = Stored | Removed | Cleared
_KINDS: dict[str, type[Event]] = {
    "BlockStored": Stored,
    "BlockRemoved": Removed,
    "AllBlocksCleared": Cleared,
}


class Batch(NamedTuple):
    sequence: int
    events: list[Event]
    """Those of the device's cache. Offloaded blocks are left out."""


class _Payload(msgspec.Struct, array_like=True):
    time: float
    events: list[dict[str, Any] | list[Any]]


_decode_payload = msgspec.msgpack.Decoder(_Payload).decode


def read_batch(frames: Sequence[bytes]) -> Batch:
    try:
        _topic, sequence, payload = frames
        events = [_typed(event) for event in _decode_payload(payload).events]
    except (msgspec.DecodeError, ValueError, LookupError, TypeError, RecursionError):
        raise GarbledBatch from None
    if len(sequence) != 8:
        raise GarbledBatch
    on_device = [event for event in events if event and event.medium in (None, "GPU")]
    return Batch(int.from_bytes(sequence, "big"), on_device)


def _typed(event: dict[str, Any] | list[Any]) -> Event | None:
    kind = _KINDS.get(event["type"] if isinstance(event, dict) else event[0])
    if kind is None:
        return None
    if isinstance(event, list):
        event = dict(zip(kind.__struct_fields__, event[1:], strict=False))
    return msgspec.convert(event, kind)
