"""An engine's tiers as one, joined to the device's cache."""

from collections.abc import Callable

from breakeven_core.cost import CostModel
from breakeven_core.protocol import TierChange, TierName, TierState
from breakeven_engine.cache import PrefixCache
from breakeven_engine.cache.lower import Lower
from breakeven_engine.sequence import NO_SLOT, Sequence
from breakeven_engine.tiers.host import HostTier
from breakeven_engine.tiers.restore import Restorer, Waiter
from breakeven_engine.tiers.stored import StoredTier
from breakeven_engine.tiers.tier import Name, Tier, Want, is_state, state_name
from breakeven_engine.tiers.writer import Path


class TierStack(Lower):
    def __init__(
        self,
        cache: PrefixCache,
        host: HostTier | None,
        stores: list[StoredTier],
        cost: Callable[[], CostModel],
        threads_compete: bool,
    ) -> None:
        self._pool, self._meter, self._layout = cache.pool, cache.meter, cache.layout
        self._host, self._stores = host, stores
        self._tiers: list[Tier] = [*filter(None, [host]), *stores]
        self._threads_compete, self._thread_seconds = threads_compete, 0.0
        self._restorer = Restorer(cache, host, stores, cost)

    @property
    def busy(self) -> bool:
        return self._restorer.busy or any(tier.busy for tier in self._tiers)

    def poll(self) -> None:
        """Reading is the price of a hit, so only writing is metered as tax."""
        for tier in self._tiers:
            tier.poll()
        self._restorer.poll()
        with self._meter:
            for store in self._stores:
                store.writer.poll(self._locate)

    def delays(
        self, sequence: Sequence, usable: int, matched: list[int], resumed: int, room: int | None
    ) -> bool:
        if resumed == usable:
            return False
        if not isinstance(waiter := sequence.restoring, Waiter):
            waiter = sequence.restoring = Waiter()
        want = Want(sequence.digests[:usable], len(matched), resumed)
        return self._restorer.joins(waiter, want) or (
            room is not None and self._restorer.begins(waiter, want, matched, room)
        )

    def evicting_blocks(self, digests: list[bytes], pages: list[int]) -> None:
        if self._host:
            self._host.take_evicted(digests, pages)

    def evicting_state(self, digest: bytes, pages: list[int]) -> None:
        if self._host:
            self._host.take_evicted([state_name(digest)], pages)

    def finished(self, sequence: Sequence) -> None:
        if not self._stores:
            return
        names = sequence.digests[: sequence.published]
        seen_twice = sequence.shared_tokens // self._layout.block_size
        if self._layout.checkpoint_blocks:
            depths, checkpoint = [], sequence.last_checkpoint
            while checkpoint:
                if checkpoint.slot != NO_SLOT and checkpoint.depth <= len(names):
                    depths.append(checkpoint.depth)
                checkpoint = checkpoint.below
            for depth in depths:  # deepest first
                names.insert(depth, state_name(names[depth - 1]))
            seen_twice += sum(depth <= seen_twice for depth in depths)
        for store in self._stores:
            store.writer.add(Path(names, seen_twice))

    def suspend(self) -> None:
        self._restorer.suspend()
        for tier in self._tiers:
            tier.suspend()

    def worked(self, engine_seconds: float) -> float:
        for tier in self._tiers:
            tier.worth.worked(engine_seconds)
        before = self._thread_seconds
        self._thread_seconds = sum(store.writer.thread_seconds for store in self._stores)
        return (self._thread_seconds - before) * self._threads_compete

    def states(self) -> list[TierState]:
        for tier in self._tiers:
            tier.state.read_seconds_per_block = tier.worth.read_seconds_per_page
            tier.state.writing = tier.worth.writes()
        return [tier.state for tier in self._tiers]

    def take_changes(self) -> dict[TierName, TierChange]:
        changes = {tier.state.name: tier.take_change() for tier in self._tiers}
        return {name: each for name, each in changes.items() if each.stored or each.removed}

    def snapshot(self) -> dict[TierName, TierChange]:
        return {tier.state.name: TierChange(tier.keys()) for tier in self._tiers}

    def _locate(self, name: Name) -> list[int] | None:
        if is_state(name):
            checkpoint = self._pool.checkpoints.get(name[:-1])
            return self._pool.slot_pages[checkpoint.slot] if checkpoint else None
        page = self._pool.page_of.get(name)
        return None if page is None else [page]
