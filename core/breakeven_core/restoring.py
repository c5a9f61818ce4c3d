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
    device: Match,
    below: Iterable[tuple[TierState, tuple[int, int]]],
    layout: CacheLayout,
    cost: CostModel,
) -> Restore:
    """An engine reads a tier only as far as that beats computing.

    `below` has each tier, fastest first, with a prompt's `Match` in it and those above it.
    """
    best: tuple[int, int] = device
    reached, furthest = device
    most_saved, best_read, best_level = cost.prefill(0, furthest * layout.block_size), 0.0, 0
    stretches: list[tuple[int, int, float]] = []
    for level, (tier, match) in enumerate(below, 1):
        (matched, resumed), pace = match, tier.read_seconds_per_block
        if matched > reached:
            stretches.append((reached, matched, pace))
            reached = matched
        if resumed > furthest:
            read = layout.checkpoint_blocks * pace
            for start, end, seconds_each in stretches:
                if start < resumed:
                    read += seconds_each * ((end if end < resumed else resumed) - start)
            if (saved := cost.prefill(0, resumed * layout.block_size) - read) > most_saved:
                best, furthest, most_saved, best_read, best_level = (
                    match,
                    resumed,
                    saved,
                    read,
                    level,
                )
    return Restore(Match(*best), best_read, best_level)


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
