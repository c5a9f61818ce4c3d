"""What `Auto` would have done over the course of the traffic, by the product's own decision."""

import math
from dataclasses import replace

from breakeven_bench.analysis.result import Flip, Moment, Verdict
from breakeven_core.decision import Balance, Decision, Evidence, Taxes, decide
from breakeven_core.ledger import Work
from breakeven_core.meter import Meter
from breakeven_core.resources import CachingSpec, duration_seconds

# From a tax that is all but free to the worst that has been measured for a small hybrid model.
WHAT_IF_TAXES = (0.003, 0.05, 0.15, 0.35)
_STEPS_PER_WINDOW = 20
_MOST_MOMENTS = 400
_MOST_FLIPS = 1000


class _Auto:
    def __init__(self, taxes: Taxes, spec: CachingSpec) -> None:
        self.tax = taxes.of(spec.objective)
        self.decision = Decision(on=True, since=0)
        self.flips: list[Flip] = []
        self._flip_count = 0
        self._work_while_on = Work()
        self._taxes, self._spec = taxes, spec

    def step(self, served: Work, evidence: Evidence, now: float) -> None:
        was_on = self.decision.on
        if was_on:
            self._work_while_on = self._work_while_on.plus(served)
        evidence = replace(evidence, taxes=self._taxes)
        new = self.decision = decide(evidence, self.decision, now, self._spec)
        self._flip_count += new.on != was_on
        if new.on != was_on and len(self.flips) < _MOST_FLIPS:
            flip = Flip(seconds=now, enabled=new.on, reason=new.reason, message=new.message)
            self.flips.append(flip)

    def verdict(self, total: Work, timed: bool) -> Verdict:
        always = Balance(total, self._spec.objective, self.tax)
        auto = Balance(self._work_while_on, self._spec.objective, self.tax)
        seconds = always.seconds or math.inf
        return Verdict(
            tax=self.tax,
            pays=always.pays,
            break_even_hit_rate=always.break_even_hit_rate,
            always_on_gain=always.net_seconds / seconds,
            auto_gain=auto.net_seconds / seconds if timed else None,
            share_on=self._work_while_on.requests / total.requests if timed else None,
            flips=self._flip_count if timed else None,
        )


class Decisions:
    """Follows the given tax, if there is one, and some others beside it."""

    def __init__(self, taxes: Taxes | None, spec: CachingSpec) -> None:
        self.total = Work()
        self.timeline: list[Moment] = []
        self.given = _Auto(taxes, spec) if taxes else None
        autos = {tax: _Auto(Taxes(tax, tax), spec) for tax in WHAT_IF_TAXES}
        self._autos = autos | ({self.given.tax: self.given} if self.given else {})
        self._objective = spec.objective
        self._meter = Meter(max(duration_seconds(spec.window), 1))
        self._served = Work()
        self._stepped_at = self._now = self._moment_gap = 0.0

    def add(self, work: Work, now: float) -> None:
        if now - self._stepped_at >= self._meter.window / _STEPS_PER_WINDOW:
            self.step()
            self._stepped_at = now
        self._meter.add(work, now)
        self._served, self._now = self._served.plus(work), now

    def step(self) -> None:
        """Decides as of the last request."""
        served, self._served = self._served, Work()
        self.total = self.total.plus(served)
        evidence = self._meter.evidence(self._now)
        for auto in self._autos.values():
            auto.step(served, evidence, self._now)
        if not self.timeline or self._now - self.timeline[-1].seconds >= self._moment_gap:
            self._note_moment(evidence.window)

    def verdicts(self, timed: bool) -> list[Verdict]:
        return [self._autos[tax].verdict(self.total, timed) for tax in sorted(self._autos)]

    def _note_moment(self, window: Work) -> None:
        given = self.given
        balance = Balance(window, self._objective, given.tax if given else 0)
        moment = Moment(
            seconds=self._now,
            hit_rate=balance.hit_rate,
            break_even_hit_rate=balance.break_even_hit_rate if given else None,
            enabled=given.decision.on if given else None,
        )
        self.timeline.append(moment)
        if len(self.timeline) > _MOST_MOMENTS:
            self.timeline = self.timeline[::2]
            self._moment_gap = self._now / len(self.timeline)
