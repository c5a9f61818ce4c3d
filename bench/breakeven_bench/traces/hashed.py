"""The formats that hold hashes and no text: Mooncake's, and the one that routers record."""

from typing import Annotated, Any

import msgspec
import numpy as np

from breakeven_bench.traces.request import TraceRequest
from breakeven_core import recorded
from breakeven_core.errors import ConfigError
from breakeven_core.mixing import mixed

_CLEAR_LOWEST_BIT = ~np.uint64(1)


class _MooncakeLine(msgspec.Struct):
    input_length: Annotated[int, msgspec.Meta(ge=0, le=recorded.MOST_TOKENS)]
    output_length: Annotated[int, msgspec.Meta(ge=0, le=recorded.MOST_TOKENS)]
    hash_ids: list[int]
    timestamp: Annotated[float, msgspec.Meta(ge=0, le=1e15)] | None = None


def from_mooncake(line: dict[str, Any], block_size: int) -> tuple[float | None, TraceRequest]:
    parsed = msgspec.convert(line, _MooncakeLine, strict=False)
    tokens, blocks = parsed.input_length, len(parsed.hash_ids)
    if abs(blocks * block_size - tokens) >= block_size:
        raise ConfigError(
            f"{blocks} hash_ids do not fit an input_length of {tokens} in blocks of {block_size}: "
            "if the trace has another block size, give --trace-block-size"
        )
    # Some traces number blocks by their own content alone, so the ids are chained here.
    ids = np.fromiter(map(hash, parsed.hash_ids), np.int64, blocks).view(np.uint64)
    places = np.arange(1, blocks + 1, dtype=np.uint64) << np.uint64(40)
    keys = np.cumsum(mixed(ids + places)) & _CLEAR_LOWEST_BIT
    covered = blocks * block_size >= tokens
    request = TraceRequest(tokens, parsed.output_length, keys, block_size, ends_in_a_key=covered)
    return None if parsed.timestamp is None else parsed.timestamp / 1000, request


def read_header(line: dict[str, Any]) -> recorded.TraceHeader:
    if line["breakevenTrace"] not in range(1, recorded.VERSION + 1):
        raise ConfigError("this trace is of a later version: upgrade Breakeven to read it")
    return msgspec.convert(line, recorded.TraceHeader)


def from_recording(
    line: dict[str, Any], header: recorded.TraceHeader | None
) -> tuple[float, TraceRequest]:
    if header is None:
        raise ConfigError("a recorded trace must start with its breakevenTrace line")
    parsed = msgspec.convert(line, recorded.TracedRequest)
    if len(parsed.keys) % 8 or len(parsed.keys) // 8 < parsed.prompt_tokens // header.block_size:
        raise ConfigError(f"its keys do not fit {parsed.prompt_tokens} prompt tokens")
    return parsed.time, TraceRequest(
        parsed.prompt_tokens,
        parsed.output_tokens,
        np.frombuffer(parsed.keys, "<u8") & _CLEAR_LOWEST_BIT,
        header.block_size,
        resume_points=parsed.resume_points,
        flaws=parsed.flaws,
    )
