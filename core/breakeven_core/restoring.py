"""What a hit in the tiers below the device is worth. Routers and the shadow fleet share this."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from breakeven_core.cost import CostModel
from breakeven_core.index import Match
from breakeven_core.protocol import CacheLayout, TierState

# Whether a tier is of use at all is judged on a prefix this long.
_TYPICAL_TOKENS = 16_384


class Restore(NamedTuple):
    match: Match
    read_seconds: float = 0
    level: int = 0
    """How many tiers below the device it goes."""


def cheapest_restore(
    device: Match, below: Iterable[tuple[TierState, Match]], layout: CacheLayout, cost: CostModel
) -> Restore:
    """An engine reads a tier only as far as that beats computing.

    `below` has each tier, fastest first, with how far a prompt gets in it and those above it.
    """
    best = Restore(device)
    most_saved = cost.prefill(0, device.resumed * layout.block_size)
    stretches: list[tuple[int, int, float]] = []
    reached = device.matched
    for level, (tier, match) in enumerate(below, 1):
        if match.matched > reached:
            stretches.append((reached, match.matched, tier.read_seconds_per_block))
            reached = match.matched
        if match.resumed > best.match.resumed:
            read = layout.checkpoint_blocks * tier.read_seconds_per_block
            for start, end, seconds_each in stretches:
                read += seconds_each * max(min(end, match.resumed) - start, 0)
            if (saved := cost.prefill(0, match.resumed * layout.block_size) - read) > most_saved:
                best, most_saved = Restore(match, read, level), saved
    return best


def tier_capacities(device_blocks: int, tiers: Sequence[TierState]) -> list[int]:
    """How many blocks each tier can serve. The host's add to the device's; the rest are copies."""
    return [tier.capacity_blocks + device_blocks * (tier.name == "host") for tier in tiers]


def pooled_layout(
    layout: CacheLayout, engines: int, tiers: Sequence[TierState], cost: CostModel
) -> CacheLayout:
    """One cache that holds what a fleet does. `layout` is of all its devices."""
    blocks = _TYPICAL_TOKENS / layout.block_size + layout.checkpoint_blocks
    most = layout.capacity_blocks
    for tier, capacity in zip(tiers, tier_capacities(most // engines, tiers), strict=True):
        if tier.read_seconds_per_block * blocks < cost.prefill(0, _TYPICAL_TOKENS):
            most = max(most, capacity if tier.name == "shared" else capacity * engines)
    return replace(layout, capacity_blocks=most, plain_lru=layout.plain_lru or bool(tiers))
