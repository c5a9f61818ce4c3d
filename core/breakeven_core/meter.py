"""Engine states and served requests in, the decision's evidence out. It does no I/O.

Times are seconds on any clock that does not go back.
"""

import math
from collections.abc import Mapping, Sequence

import msgspec
import numpy as np

from breakeven_core.cost import CostModel
from breakeven_core.decision import NEWEST_SPAN, Evidence, Restart, Taxes
from breakeven_core.ledger import Ledger, Work, other_choices, price
from breakeven_core.placement import mean_cost
from breakeven_core.protocol import (
    CacheLayout,
    EngineCounters,
    EngineState,
    ServedRequest,
    TierState,
)
from breakeven_core.shadow import Hit
from breakeven_core.shadow_fleet import ShadowFleet
from breakeven_core.traffic_shape import ShapeMeter

DAY_SECONDS = 86_400
# vLLM took 135 to 245 s to start cold on an H100.
RESTART_SECONDS = 200.0
# Light traffic may never fill the shadow cache, and old blocks then matter little.
REFILL_WINDOWS = 12
_SPANS = (1 / 16, 1 / 8, NEWEST_SPAN, 1 / 2, 1, 2, 4, 8)
_MARKS_PER_WINDOW = 32
_MARKS_PER_DAY = 96


class _RecentRatio:
    """Old readings fade only as new ones come, so the last figure stands when they stop."""

    def __init__(self) -> None:
        self._part = self._whole = 0.0

    def add(self, part: float, whole: float, keep: float) -> None:
        keep = keep if whole > 0 else 1
        self._part = self._part * keep + part
        self._whole = self._whole * keep + whole

    def value(self) -> float | None:
        return float(self._part / self._whole) if self._whole > 0 else None


class Meter:
    def __init__(self, window: float, taxes: Taxes | None = None) -> None:
        self.window = window
        self.taxes = taxes
        """Stands until the engines measure their own."""
        self.batch = 1.0
        """The mean decode batch, which sets a request's share of each step."""
        self.routers = 1
        self.shares_decode = False
        """Whether the engines read a prefix once for all the running requests that share it."""
        self.restart_seconds = RESTART_SECONDS
        self.layout: CacheLayout | None = None
        """Of all engines together."""
        self.caches = 1
        """How many separate caches make up `layout`."""
        self.tiers: Sequence[TierState] = ()
        """Of each of them."""
        self.cost: CostModel | None = None
        self.traffic = ShapeMeter()
        self._shadow: ShadowFleet | None = None
        self._restarts = 0
        self._engines: dict[str, EngineState] = {}
        self._tax, self._ttft_tax, self._batch = _RecentRatio(), _RecentRatio(), _RecentRatio()
        self._recent = Ledger(int(_SPANS[-1] * _MARKS_PER_WINDOW) + 1)
        self._daily = Ledger(_MARKS_PER_DAY + 1)
        self._last_reading = self._last_request = self._flowing_since = -math.inf
        self._gap_time = self._gap_turnover = -math.inf

    def model(
        self, layout: CacheLayout, cost: CostModel, *, engines: int = 1, restarts: int = 0
    ) -> None:
        """Sets the fleet's cache and prices, and how many engines a toggle would restart."""
        resized = self.layout and msgspec.structs.replace(
            self.layout, capacity_blocks=layout.capacity_blocks
        )
        if not self._shadow or resized != layout:  # another model, which starts empty too
            self._shadow = ShadowFleet(layout, engines)
            self._gap_turnover = min(self._gap_turnover, 0)
        self._shadow.resize(layout.capacity_blocks, engines, self.tiers)
        self.layout, self.caches, self.cost, self._restarts = layout, engines, cost, restarts

    def read_engines(self, states: Mapping[str, EngineState], now: float) -> None:
        """Takes the last known state of each engine in the fleet, by any stable name."""
        if not states:
            return
        moved = np.zeros(len(EngineCounters.__struct_fields__))
        for name, state in states.items():
            last = self._engines.get(name)
            change = np.array(msgspec.structs.astuple(state.counters), float)
            if last and last.boot_id == state.boot_id:
                change -= msgspec.structs.astuple(last.counters)
            if (change >= 0).all():  # else they were reset, and this reading is the new baseline
                moved += change
        self._count(EngineCounters(*moved), now)
        self._engines = dict(states)

        engines = list(states.values())
        self.traffic.read([state.load.running + state.load.waiting for state in engines], now)
        self.shares_decode = all(state.shares_decode for state in engines)
        capacity = sum(state.layout.capacity_blocks for state in engines)
        # In a rollout, follow the old layout until its last engine has gone.
        seed = self.layout and self.layout.seed
        lead = next((state for state in engines if state.layout.seed == seed), engines[0])
        self.tiers = lead.tiers
        self.model(
            msgspec.structs.replace(lead.layout, capacity_blocks=capacity),
            mean_cost([state.cost for state in engines]),
            engines=sum(state.ranks for state in engines),
            restarts=sum(not state.toggles_live for state in engines),
        )

    def _count(self, moved: EngineCounters, now: float) -> None:
        elapsed = min(max(now - self._last_reading, 0), self.window)
        self._last_reading = now
        keep = math.exp(-elapsed / self.window)
        self._tax.add(moved.cache_seconds, moved.taxed_seconds, keep)
        self._ttft_tax.add(moved.prefill_cache_seconds, moved.taxed_prefill_seconds, keep)
        self._batch.add(moved.decode_tokens, moved.decode_steps, keep)
        self.batch = self._batch.value() or self.batch
        if (tax := self._tax.value()) is not None:
            self.taxes = Taxes(tax, self._ttft_tax.value() or 0)

    def serve(self, request: ServedRequest, finished: float) -> Hit:
        """Counts a request. They come in the order in which they finished, after `model`."""
        assert self._shadow and self.cost and self.layout
        self._shadow.routers = self.routers
        hit = self._shadow.serve(request, max(finished, self._last_request), self.cost)
        if not self.shares_decode:
            hit = hit._replace(shared_tokens=0)
        work = price(self.cost, self.batch, request.prompt_tokens, request.output_tokens, hit)
        if request.choices > 1:
            work = work.plus(other_choices(self.cost, self.batch, request, self.layout.block_size))
        self.add(work, finished)
        self.traffic.serve(request.prompt_tokens, request.output_tokens)
        return hit

    def add(self, work: Work, finished: float) -> None:
        finished = max(finished, self._last_request)
        if finished - self._last_request > self.window:
            self._flowing_since = finished
        self._last_request = finished
        self._recent.add(finished, work, self.window / _MARKS_PER_WINDOW)
        self._daily.add(finished, work, DAY_SECONDS / _MARKS_PER_DAY)

    def forget_history(self) -> None:
        self._daily = Ledger(_MARKS_PER_DAY + 1)

    def lost_traffic(self, now: float) -> None:
        """The engines served requests that will never be counted here."""
        self._gap_time = now
        self._gap_turnover = self._shadow.turnover if self._shadow else 0

    def evidence(self, now: float, *, missing: bool = False) -> Evidence:
        end, window = self._last_request, self.window
        if self._shadow and self._shadow.turnover >= self._gap_turnover + 1:
            self._gap_turnover = -math.inf
        full = self._gap_turnover == -math.inf
        refilling = not full and now - self._gap_time < REFILL_WINDOWS * window
        restart = None
        if self._restarts:
            history = self._daily.since(end - DAY_SECONDS)
            restart = Restart(self._restarts * self.restart_seconds, history)
            refilling = now - self._gap_time < DAY_SECONDS  # the history was lost too
        flowed_until = min(now, end + window * _SPANS[0])  # a moment's gap is not yet a pause
        return Evidence(
            window=self._recent.since(end - window),
            spans={span * window: self._recent.since(end - span * window) for span in _SPANS},
            quiet_seconds=now - end,
            flowing_seconds=flowed_until - self._flowing_since if end > -math.inf else 0,
            taxes=self.taxes,
            missing=missing,
            refilling=refilling,
            restart=restart,
        )
