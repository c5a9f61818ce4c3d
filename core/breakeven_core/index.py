"""What one engine has cached, as far as a router can know.

The engine's events say what it *holds*. They come too late for a burst on a new prefix, or for a
turn that follows a reply at once, so a routed request also *promises* the blocks it will store.
"""

from bisect import bisect_left
from collections import Counter, defaultdict, deque
from collections.abc import Container, Iterator, Sequence
from typing import NamedTuple

from breakeven_core.hashing import checkpoint_key
from breakeven_core.protocol import CacheEvent, EngineState, TierName, TierState
from breakeven_core.reuse import resumable_blocks

# When a reply ends, one event made before it may be on its way. The next one has its blocks.
_EVENTS_TO_CONFIRM = 2


class Match(NamedTuple):
    matched: int = 0
    """Leading blocks whose KV is cached."""
    resumed: int = 0
    """How many of them a prefill can skip. For a hybrid model, up to the deepest checkpoint."""


class Store(NamedTuple):
    """What is known of the shared store, for one prompt."""

    keys: Container[int] = ()
    reach: int = 0
    """How many of the prompt's blocks it has. That spares each engine the same search."""


class EngineIndex:
    def __init__(self) -> None:
        self.state: EngineState | None = None
        self._sequence = 0
        self._held: set[int] = set()
        self._tiers: defaultdict[TierName, set[int]] = defaultdict(set)
        self._promised: set[int] = set()
        self._promised_again: Counter[int] = Counter()
        self._expiring: deque[list[Sequence[int]]] = deque([] for _ in range(_EVENTS_TO_CONFIRM))

    def __len__(self) -> int:
        return len(self._held)

    def __contains__(self, key: object) -> bool:
        return key in self._held or key in self._promised

    def apply(self, event: CacheEvent) -> bool:
        """False, with nothing changed, if events were missed: the caller must get a snapshot."""
        same_boot = self.state is not None and self.state.boot_id == event.state.boot_id
        if not event.snapshot and not (same_boot and event.sequence == self._sequence + 1):
            return False
        if event.snapshot or not event.state.caching:
            self._held = set()
        if event.state.caching:
            self._held.difference_update(event.removed)
            self._held.update(event.stored)
        self._follow_tiers(event)
        # A snapshot settles every finished request, and so does the death of their engine.
        for _ in range(_EVENTS_TO_CONFIRM if event.snapshot else 1):
            for keys in self._expiring.popleft():
                self.withdraw(keys)
            self._expiring.append([])
        self.state, self._sequence = event.state, event.sequence
        return True

    def match(self, keys: Sequence[int], blocks: int, *, promised: bool = True) -> Match:
        """How much of the first `blocks` of a prompt's `keys` would hit."""
        if self.state is None or not self.state.caching:
            return Match()
        held = self._held
        extra = self._promised if promised else ()
        # A cache evicts leaves first, so what it has of a prompt is a prefix, found by bisection.
        matched = bisect_left(
            keys, True, hi=blocks, key=lambda key: key not in held and key not in extra
        )
        if not self.state.layout.checkpoint_blocks:
            return Match(matched, matched)
        return Match(matched, resumable_blocks(keys, matched, self if promised else held))

    def match_below(
        self, keys: Sequence[int], blocks: int, device: Match, store: Store
    ) -> Iterator[tuple[TierState, tuple[int, int]]]:
        """How far each tier takes the `device`'s match on. `store` stands for the shared one."""
        assert self.state is not None
        matched, resumed = device
        above: list[Container[int]] = [self._held, self._promised]
        for tier in self.state.tiers:
            earlier, held = matched, store.keys if tier.name == "shared" else self._tiers[tier.name]
            if (
                held is store.keys
                and matched < store.reach <= blocks
                and keys[store.reach - 1] in held
            ):
                matched = store.reach
            matched = leading_run(keys, matched, blocks, held)
            if not self.state.layout.checkpoint_blocks:
                resumed = matched
            else:
                resumed = _deepest_checkpoint(keys, resumed, matched, held) or resumed
                for other in above:  # their checkpoints may have lacked only the KV
                    resumed = (
                        _deepest_checkpoint(keys, max(earlier, resumed), matched, other) or resumed
                    )
                above.append(held)
            yield tier, (matched, resumed)

    @property
    def store(self) -> Container[int]:
        """What this engine has put in the shared store, or found there."""
        return self._tiers["shared"]

    def promise(self, keys: Sequence[int]) -> None:
        """Credits `keys`, all different, until they are passed to `withdraw` or `hand_over`."""
        if self._promised:
            self._promised_again.update(self._promised.intersection(keys))
        self._promised.update(keys)

    def withdraw(self, keys: Sequence[int]) -> None:
        self._promised.difference_update(keys)
        if again := self._promised_again:
            self._promised.update(kept := again.keys() & keys)
            for key in kept:
                if (count := again.pop(key)) > 1:
                    again[key] = count - 1

    def hand_over(self, keys: Sequence[int]) -> None:
        """Ends a promise that was kept, once the engine's events have had time to say so."""
        self._expiring[-1].append(keys)

    def _follow_tiers(self, event: CacheEvent) -> None:
        if event.snapshot:
            self._tiers.clear()
        for name, change in event.tiers.items():
            self._tiers[name].difference_update(change.removed)
            self._tiers[name].update(change.stored)
        if not event.state.caching:  # memory is given back, while disk and store keep theirs
            self._tiers.pop("host", None)


def leading_run(keys: Sequence[int], start: int, end: int, held: Container[int]) -> int:
    """Where the keys from `start` on stop being `held`."""
    if start >= end or keys[start] not in held:
        return start
    return bisect_left(keys, True, start + 1, end, key=lambda key: key not in held)


def _deepest_checkpoint(keys: Sequence[int], after: int, most: int, held: Container[int]) -> int:
    places = range(most, after, -1) if held else ()
    return next((place for place in places if checkpoint_key(keys[place - 1]) in held), 0)
