"""The trace that a router records and `breakeven analyze` reads: JSON Lines, with no text.

A header describes the requests that follow it. Files may be joined end to end.
"""

import msgspec

from breakeven_core.cost import CostModel
from breakeven_core.protocol import Flaw

VERSION = 1


class TraceHeader(msgspec.Struct, rename="camel"):
    breakeven_trace: int
    """The format's version."""
    block_size: int
    capacity_blocks: int
    """Of one engine."""
    checkpoint_blocks: int
    replicas: int
    cost: CostModel


class TracedRequest(msgspec.Struct, rename="camel", omit_defaults=True):
    time: float
    """Of its arrival, in seconds since 1970."""
    prompt_tokens: int
    output_tokens: int
    keys: bytes
    """Those of its `ServedRequest`, each hashed again under a secret."""
    resume_points: tuple[int, ...] = ()
    flaws: tuple[Flaw, ...] | None = None
