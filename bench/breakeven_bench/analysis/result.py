"""What `breakeven analyze --json` prints. Rates are shares of all prompt tokens."""

from breakeven_core.diagnosis import Misses
from breakeven_core.settings import Schema


class Assumptions(Schema):
    engine: str
    """Whose speed prices the work."""
    replicas: int
    cache_tokens: int
    """Of each replica."""
    block_size: int
    checkpoint_tokens: int
    decode_batch: float
    objective: str
    window: str
    min_dwell: str


class BySize(Schema):
    cache_tokens: int
    """Of all replicas together."""
    hit_rate: float


class ByBlock(Schema):
    block_size: int
    hit_rate: float


class ByReplicas(Schema):
    replicas: int
    hit_rate: float
    round_robin_hit_rate: float
    one_cache_hit_rate: float
    load: float | None
    """The work over the time that the replicas have. Above 1 they cannot keep up."""


class Verdict(Schema):
    """What caching does at one tax. Gains are shares of the time with caching off."""

    tax: float
    pays: bool
    break_even_hit_rate: float
    always_on_gain: float
    auto_gain: float | None
    share_on: float | None
    """Of the requests, under `Auto`."""
    flips: int | None


class Moment(Schema):
    """The window that ends at `seconds`."""

    seconds: float
    hit_rate: float
    break_even_hit_rate: float | None
    enabled: bool | None


class Flip(Schema):
    seconds: float
    enabled: bool
    reason: str
    message: str


class Analysis(Schema):
    version: int = 1
    requests: int
    prompt_tokens: int
    output_tokens: int
    seconds: float | None
    ideal_hit_rate: float
    """With a cache that never evicts."""
    hit_rate: float
    """With the assumed replicas, behind the router."""
    prefill_share: float
    highest_repaid_tax: float
    message: str
    verdict: Verdict | None
    """For the tax that was given."""
    assumptions: Assumptions
    by_cache_size: list[BySize]
    by_block_size: list[ByBlock]
    by_replicas: list[ByReplicas]
    by_tax: list[Verdict]
    timeline: list[Moment]
    decisions: list[Flip]
    misses: Misses
    notes: list[str]
