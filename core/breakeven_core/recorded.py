"""The trace that a router records and `breakeven analyze` reads: JSON Lines, with no text.

A header describes the requests that follow it. Files may be joined end to end.
"""

from typing import Annotated

import msgspec
from msgspec import Meta

from breakeven_core.cost import CostModel
from breakeven_core.protocol import Flaw

VERSION = 1
MOST_TOKENS = 1 << 27

_Count = Annotated[int, Meta(ge=0, le=MOST_TOKENS)]
_Size = Annotated[int, Meta(ge=1, le=MOST_TOKENS)]


class TraceHeader(msgspec.Struct, rename="camel"):
    breakeven_trace: int
    """The format's version."""
    block_size: _Size
    capacity_blocks: _Size
    """Of one engine."""
    checkpoint_blocks: _Count
    replicas: _Count
    cost: CostModel


class TracedRequest(msgspec.Struct, rename="camel", omit_defaults=True):
    time: Annotated[float, Meta(ge=0, le=1e12)]
    """Of its arrival, in seconds since 1970."""
    prompt_tokens: _Count
    output_tokens: _Count
    keys: bytes
    """Those of its `ServedRequest`, each hashed again under a secret."""
    resume_points: tuple[int, ...] = ()
    flaws: tuple[Flaw, ...] | None = None
