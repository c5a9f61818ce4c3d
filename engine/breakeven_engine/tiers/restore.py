"""Brings what a waiting request lacks into the device's cache, where that beats computing it."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import NamedTuple

from breakeven_core.cost import CostModel
from breakeven_engine.cache import PrefixCache
from breakeven_engine.sequence import Checkpoint
from breakeven_engine.tiers import calls
from breakeven_engine.tiers.host import HostTier
from breakeven_engine.tiers.lookups import Lookup
from breakeven_engine.tiers.stored import StoredTier
from breakeven_engine.tiers.tier import Offer, Reading, Tier, Want, state_name


class _Route(NamedTuple):
    """Blocks come from the host tier up to `host_end`, and then from `store`."""

    host_end: int
    end: int
    store: StoredTier | None
    state_from: Tier | None


@dataclass(slots=True, eq=False)
class _Fetch:
    want: Want
    end: int
    held: list[int]
    """The pages of the cached path, then those to fill, then room for the rest of the request."""
    blocks: list[tuple[Tier, Reading]] = field(default_factory=list)
    state: tuple[Tier, Reading] | None = None
    done: bool = False
    wanted: bool = True

    @property
    def readings(self) -> list[tuple[Tier, Reading]]:
        return [*self.blocks, self.state] if self.state else self.blocks


@dataclass(slots=True)
class Waiter:
    lookups: list[Lookup] | None = None
    fetch: _Fetch | None = None
    fetched: bool = False
    """It gets one fetch of its own, so it always makes progress."""

    @property
    def waits(self) -> bool:
        if self.fetch:
            return not self.fetch.done
        return any(lookup.result() is None for lookup in self.lookups or ())


class Restorer:
    def __init__(
        self,
        cache: PrefixCache,
        host: HostTier | None,
        stores: list[StoredTier],
        cost: Callable[[], CostModel],
    ) -> None:
        self._layout, self._pool, self._meter = cache.layout, cache.pool, cache.meter
        self._host, self._stores, self._cost = host, stores, cost
        self._fetches: list[_Fetch] = []

    @property
    def busy(self) -> bool:
        return bool(self._fetches)

    def joins(self, waiter: Waiter, want: Want) -> bool:
        """Has it wait for a fetch that is under way, if that brings part of what it lacks."""
        for fetch in self._fetches:
            depth = want.first + 1 if fetch.want.first <= want.first < fetch.end else fetch.end
            useful = want.resumed < depth <= len(want.digests)
            if useful and want.digests[depth - 1] == fetch.want.digests[depth - 1]:
                waiter.fetch = fetch
                return True
        return False

    def begins(self, waiter: Waiter, want: Want, matched: list[int], room: int) -> bool:
        """Whether it now waits for a lookup or a fetch. `room` more pages are available for it."""
        if waiter.fetched:
            return False
        waiter.fetch = None
        with self._meter:
            near = self._host.offer(want) if self._host else Offer(want.first)
            if waiter.lookups is None:
                rest = want._replace(first=near.end, resumed=self._reach(near, want.resumed))
                seconds = self._prefill(rest.resumed, len(want.digests))
                waiter.lookups = [s.lookups.find(rest, seconds) for s in self._stores if seconds]
            offers = [lookup.result() for lookup in waiter.lookups]
            if None in offers:
                return True
            route = self._choose(want, near, [offer for offer in offers if offer is not None])
            self._note_misses(want, near, route)
        if route:
            waiter.fetch, waiter.fetched = self._start(want, route, matched, room), True
        return route is not None

    def suspend(self) -> None:
        for fetch in self._fetches:
            fetch.wanted = False

    def poll(self) -> None:
        for fetch in [f for f in self._fetches if all(each.done for _, each in f.readings)]:
            self._fetches.remove(fetch)
            self._finish(fetch)

    def _reach(self, offer: Offer, resumed: int) -> int:
        return max(offer.state if self._layout.checkpoint_blocks else offer.end, resumed)

    def _prefill(self, first: int, end: int) -> float:
        size = self._layout.block_size
        return self._cost().prefill(first * size, end * size)

    def _choose(self, want: Want, near: Offer, offers: list[Offer]) -> _Route | None:
        hybrid, end = self._layout.checkpoint_blocks > 0, self._reach(near, want.resumed)
        routes = []
        if end > want.resumed:
            routes.append(_Route(max(end, want.first), end, None, self._host if hybrid else None))
        for store, offer in zip(self._stores, offers, strict=False):
            if end < (far := self._reach(offer, 0)) <= len(want.digests):
                host_end = max(min(near.end, far), want.first)
                routes.append(_Route(host_end, far, store, store if hybrid else None))

        def gain(route: _Route) -> float:
            pages = [
                (self._host, route.host_end - want.first),
                (route.store, max(route.end - route.host_end, 0)),
                (route.state_from, self._layout.checkpoint_blocks),
            ]
            reading = sum(tier.worth.read_seconds_per_page * n for tier, n in pages if tier)
            return self._prefill(want.resumed, route.end) - reading

        best = max(routes, key=gain, default=None)
        if best and gain(best) <= 0 and (tier := best.store or self._host):
            seconds = self._prefill(want.resumed, best.end)
            # A read that goes badly is given up, so it loses no more than this.
            loss = min(-gain(best), max(seconds, calls.STALL_SECONDS))
            return best if tier.worth.retries(seconds, loss) else None
        return best

    def _note_misses(self, want: Want, near: Offer, route: _Route | None) -> None:
        first = max(route.end if route else 0, near.end)
        if missed := want.digests[first:]:
            for tier in filter(None, (self._host, *self._stores)):
                tier.worth.missed(missed, self._prefill(first, len(want.digests)))
            for store in self._stores:
                store.lacks(missed)

    def _start(self, want: Want, route: _Route, matched: list[int], room: int) -> _Fetch:
        digests, state_pages = want.digests, self._layout.checkpoint_blocks
        state = [state_name(digests[route.end - 1])] if route.state_from else []
        near = digests[want.first : route.host_end]
        claimed = near + state * (route.state_from is self._host)
        size = max(route.end - want.first, 0) + state_pages
        pace = self._prefill(want.resumed, route.end) / size
        self._pool.share_pages(matched)
        with self._host.claiming(claimed) if self._host else nullcontext():
            pages = matched + self._pool.take_pages(room - state_pages)
            fetch = _Fetch(want, route.end, pages)
            spans = (
                (self._host, want.first, route.host_end),
                (route.store, route.host_end, route.end),
            )
            for tier, first, end in spans:
                if tier and first < end:
                    fetch.blocks.append((tier, Reading(digests[first:end], pages[first:end], pace)))
            if route.state_from:
                reading = Reading(state, self._pool.take_pages(state_pages), pace)
                fetch.state = route.state_from, reading
            for source, reading in fetch.readings:
                source.read(reading)
        self._fetches.append(fetch)
        return fetch

    def _finish(self, fetch: _Fetch) -> None:
        pool, want = self._pool, fetch.want
        fetch.done = True
        end = want.first + sum(reading.arrived for _, reading in fetch.blocks)
        if fetch.wanted:
            # The whole path, because a twin request may have taken part of it over meanwhile.
            pool.publish_pages(want.digests[:end], fetch.held[:end])
        pool.release_pages(fetch.held, served=False)
        if fetch.state:
            reading, digest = fetch.state[1], want.digests[fetch.end - 1]
            usable = fetch.wanted and reading.arrived and end >= fetch.end
            if not usable or digest in pool.checkpoints:
                pool.release_pages(reading.pages, served=False)
                return
            slot = pool.make_slot(reading.pages)
            pool.offer_checkpoint(Checkpoint(digest, fetch.end, slot, None))
        if fetch.wanted:
            self._credit(fetch, min(end, fetch.end))

    def _credit(self, fetch: _Fetch, end: int) -> None:
        """A checkpoint's tier also gets the blocks that the device had, and could not use."""
        gained = end - fetch.want.resumed
        for tier, reading in fetch.readings:
            blocks = reading.arrived
            if fetch.state and reading is fetch.state[1]:
                blocks = min(fetch.want.first, end) - fetch.want.resumed
            saved = self._prefill(fetch.want.resumed, end) * blocks / max(gained, 1)
            tier.worth.saved(saved - tier.worth.read_seconds_per_page * len(reading.pages))
            tier.state.hit_tokens += blocks * self._layout.block_size
