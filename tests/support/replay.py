"""Replays traffic on a virtual clock, and prices the product's decisions beside other policies."""

from collections import defaultdict
from dataclasses import dataclass
from functools import partial

import numpy as np

from breakeven_core.decision import Balance, Decision, Taxes, decide
from breakeven_core.ledger import price
from breakeven_core.meter import Meter
from breakeven_core.resources import CachingSpec, duration_seconds
from breakeven_core.shadow import ShadowCache
from tests.support.scripted_engine import COST

BATCH = 32


@dataclass
class Outcome:
    seconds: float
    """Priced work, restarts included."""
    flips: int
    ttft_p95: float


class Replay:
    """`requests` are (time, request) in order. `layout` is that of all engines together."""

    def __init__(self, requests, layout, *, engines=8, restart_seconds=0, step_seconds=5):
        self.layout, self.engines, self.restart_seconds = layout, engines, restart_seconds
        self.spec, self.step_seconds = CachingSpec(), step_seconds
        self.window = duration_seconds(self.spec.window)
        shadow = ShadowCache(layout)
        self.requests = [(time, request, _priced(shadow, request)) for time, request in requests]

    def auto(self, tax, *, new=False):
        """A `new` model has yet to serve its dwell time. Either way its cache starts empty."""
        since = 0 if new else -duration_seconds(self.spec.min_dwell)
        return self._run(tax, partial(decide, spec=self.spec), since=since)

    def fixed(self, tax, on):
        return self._run(tax, None, on)

    def off_below(self, tax, hit_rate):
        """The common advice, checked once a window."""

        def rule(evidence, last, now):
            if now - last.since < self.window:
                return last
            return Decision(Balance(evidence.window, "Throughput", tax).hit_rate >= hit_rate, now)

        return self._run(tax, rule)

    def best_in_hindsight(self, tax):
        """The cheaper mode for each window. Its cache is always warm, which flatters it."""
        totals = defaultdict(lambda: np.zeros(2))
        for time, _, work in self.requests:
            off = work.prefill_seconds + work.decode_seconds
            totals[time // self.window] += (off, (1 + tax) * (off - work.saved_seconds))
        return float(sum(pair.min() for pair in totals.values()))

    def _run(self, tax, policy, on=True, since=0):
        meter = Meter(self.window, Taxes(tax, tax))
        meter.model(self.layout, COST, restarts=self.engines * bool(self.restart_seconds))
        meter.restart_seconds = self.restart_seconds
        decision, cold_cache = Decision(on, since), None
        queue = _Queue(self.engines)
        seconds = flips = next_step = 0
        for time, request, work in self.requests:
            while policy and next_step <= time:
                last, decision = decision, policy(meter.evidence(next_step), decision, next_step)
                if decision.on != last.on:
                    flips += 1
                    seconds += self.engines * self.restart_seconds
                    queue.one_down_until = next_step + self.engines * self.restart_seconds
                    cold_cache = ShadowCache(self.layout)
                next_step += self.step_seconds
            prefill, decode = work.prefill_seconds, work.decode_seconds
            if decision.on:
                saved = (_priced(cold_cache, request) if cold_cache else work).saved_seconds
                prefill, decode = (1 + tax) * (prefill - saved), (1 + tax) * decode
            seconds += prefill + decode
            queue.add(time, prefill, decode)
            if policy:
                meter.add(work, time)
        return Outcome(seconds, flips, float(np.percentile(queue.ttfts, 95)))


class _Queue:
    """The fleet as one queue of priced work. A rolling restart takes one engine at a time."""

    def __init__(self, engines):
        self.engines, self.one_down_until = engines, 0
        self.time = self.backlog = 0
        self.ttfts = []

    def add(self, time, prefill, decode):
        engines = self.engines - (time < self.one_down_until)
        self.backlog = max(self.backlog - (time - self.time) * engines, 0)
        self.ttfts.append(self.backlog / engines + prefill)
        self.time, self.backlog = time, self.backlog + prefill + decode


def _priced(cache, request):
    hit = cache.serve(request.keys, request.prompt_tokens, request.resume_points)
    return price(COST, BATCH, request.prompt_tokens, request.output_tokens, hit)
