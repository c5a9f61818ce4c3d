"""Whether a model should cache: one pure function of the evidence, the last decision and the time.

With `h` the share of prefill that hits save, `s` prefill's share of all work and `τ` the tax,
caching pays when (1 + τ)(1 − h·s) < 1. Under the TTFT objective prefill is all the work.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from breakeven_core.ledger import Work
from breakeven_core.resources import CachingSpec, duration_seconds

MIN_REQUESTS = 10
# Turning on takes a gain above the tax by this share of it, or by this share of all work if that
# is less. The band between is where traffic may hover without a flip.
MARGIN_OF_TAX = 0.25
MARGIN_OF_WORK = 0.015
# ... and a run of hits that traffic at break-even would give by chance less often than this.
FALSE_ALARM = 1e-5
NEWEST_SPAN = 1 / 4
MUCH_WORSE_TTFT = 2.0
# A restart is made when the other mode would have saved this many: one there and one back.
RESTARTS_TO_REPAY = 2


class Taxes(NamedTuple):
    """The extra time that the same work takes with caching on and no hits."""

    throughput: float
    ttft: float

    def of(self, objective: str) -> float:
        return self.ttft if objective == "TTFT" else self.throughput


@dataclass(frozen=True, slots=True)
class Restart:
    """For engines that cannot toggle live."""

    seconds: float
    """The engine time that restarting all of them costs."""
    history: Work
    """The last day's traffic, in which a quiet night weighs as little as it carried."""


@dataclass(frozen=True, slots=True)
class Evidence:
    window: Work = field(default_factory=Work)
    """The window that ends at the last request, so that it does not thin out in a pause."""
    spans: Mapping[float, Work] = field(default_factory=dict)
    """Shorter and longer stretches that end there too, by their length in seconds."""
    quiet_seconds: float = math.inf
    """Since the last request."""
    flowing_seconds: float = 0
    """From the first request after a pause of a window or more, until the traffic stopped."""
    taxes: Taxes | None = None
    missing: bool = False
    """Some of the traffic, or every engine, is out of sight."""
    refilling: bool = False
    """The shadow cache has missed requests that the engines saw, so it reads low."""
    restart: Restart | None = None


@dataclass(frozen=True, slots=True)
class Decision:
    on: bool
    since: float
    """When `on` last changed."""
    reason: str = "Starting"
    message: str = "no request has been served yet"


@dataclass(frozen=True, slots=True)
class Balance:
    """Some work's gain from caching, against its tax."""

    work: Work
    objective: str
    tax: float

    @property
    def seconds(self) -> float:
        """All that the objective counts, with caching off."""
        decode = 0 if self.objective == "TTFT" else self.work.decode_seconds
        return self.work.prefill_seconds + decode

    @property
    def saved_seconds(self) -> float:
        decode = 0 if self.objective == "TTFT" else self.work.saved_decode_seconds
        return self.work.saved_seconds + decode

    @property
    def net_seconds(self) -> float:
        """What caching saves after its tax. Negative when it loses."""
        return self.seconds - (1 + self.tax) * (self.seconds - self.saved_seconds)

    @property
    def pays(self) -> bool:
        return self.saved_seconds > 0 and self.net_seconds >= 0

    @property
    def hit_rate(self) -> float:
        return max(0.0, _ratio(self.work.hit_tokens, self.work.prompt_tokens))

    @property
    def prefill_share(self) -> float:
        return _ratio(self.work.prefill_seconds, self.seconds)

    @property
    def break_even_hit_rate(self) -> float:
        """In tokens, like `hit_rate`: a hit covers a prompt's start, which is its cheap end."""
        saved_share = _ratio(self.saved_seconds, self.work.prefill_seconds)
        tokens_per_work = self.hit_rate / saved_share if min(saved_share, self.hit_rate) > 0 else 1
        return break_even(self.tax, self.prefill_share) * tokens_per_work

    @property
    def clearly_pays(self) -> bool:
        work = self.work
        if min(work.prefill_seconds, work.prefill_squares) <= 0:
            return False
        tax = self.tax + min(self.tax * MARGIN_OF_TAX, MARGIN_OF_WORK)
        # Prefill has to make up only what shared decodes do not.
        from_decode = (self.saved_seconds - work.saved_seconds) / work.prefill_seconds
        needed = max(break_even(tax, self.prefill_share) - from_decode, 1e-4)
        noise = 4 * math.sqrt(max(work.saved_variance, 0))
        seen = min((work.saved_seconds - noise) / work.prefill_seconds, 1 - 1e-9)
        if seen <= needed:
            return False
        # Chernoff's bound, which holds even if each request hits all or nothing.
        divergence = seen * math.log(seen / needed)
        divergence += (1 - seen) * math.log((1 - seen) / (1 - needed))
        return work.prefill_seconds**2 / work.prefill_squares * divergence > -math.log(FALSE_ALARM)

    def __str__(self) -> str:
        hit_rate = f"hit rate {percent(self.hit_rate)}"
        terms = f"tax {percent(self.tax)}"
        if self.objective == "TTFT":
            terms += " on time to first token"
        else:
            terms += f", prefill {self.prefill_share:.0%} of the work"
        if self.break_even_hit_rate > 1:
            return f"{hit_rate}, and no hit rate would repay the tax ({terms})"
        if percent(self.break_even_hit_rate) == percent(0) and not self.pays:
            return f"{hit_rate}, so caching gains nothing ({terms})"
        side = "above" if self.pays else "below"
        return (
            f"{hit_rate} is {side} the break-even of {percent(self.break_even_hit_rate)} ({terms})"
        )


def window_seconds(spec: CachingSpec) -> float:
    """Engines and routers are not read often enough for a window of under a second."""
    return max(duration_seconds(spec.window), 1)


def break_even(tax: float, prefill_share: float) -> float:
    """The share of prefill that hits must save. Above 1, nothing can repay the tax."""
    return _ratio(tax, (1 + tax) * prefill_share)


def percent(share: float) -> str:
    """Keeps the digits of a small tax."""
    size = abs(share)
    if not 5e-7 < size < 0.00995:
        return f"{share:z.1%}"
    return f"{share:.{2 if size >= 1e-4 else 3 if size >= 1e-5 else 4}%}"


def decide(evidence: Evidence, previous: Decision, now: float, spec: CachingSpec) -> Decision:
    """What `Auto` does now, and why."""
    on, reason, message = _judge(evidence, previous.on, now - previous.since, spec)
    return Decision(on, previous.since if on == previous.on else now, reason, message)


def _judge(evidence: Evidence, on: bool, held: float, spec: CachingSpec) -> tuple[bool, str, str]:
    window = window_seconds(spec)
    if evidence.quiet_seconds > window:
        return on, "Idle", f"no request in the last {spec.window}, so the mode holds"
    if evidence.missing:
        return on, "MissingData", "a router or every engine is out of reach, so the mode holds"

    taxes = evidence.taxes or Taxes(0, 0)
    latest = Balance(evidence.window, spec.objective, taxes.of(spec.objective))
    numbers = str(latest)
    if evidence.taxes is None:
        verdict = "(no tax is known until caching has run)" if latest.pays else "is below any tax"
        numbers = f"hit rate {percent(latest.hit_rate)} {verdict}"

    if evidence.restart:
        if on and evidence.taxes is None:
            hit_rate = percent(latest.hit_rate)
            return on, "TaxUnknown", f"hit rate {hit_rate}, but the tax is not known yet"
        history = Balance(evidence.restart.history, spec.objective, latest.tax)
        regret = -history.net_seconds if on else history.net_seconds
        change = regret > RESTARTS_TO_REPAY * evidence.restart.seconds
        if latest.pays != on and not change:
            return on, "RestartNotRepaid", f"{numbers}, but a day's gain would not repay a restart"
        change = change and latest.pays != on
    else:
        # A burst shows in a short span. A slight gain needs a long one, since the last flip.
        clear = any(
            Balance(work, spec.objective, latest.tax).clearly_pays
            for seconds, work in evidence.spans.items()
            if seconds <= window or (latest.pays and seconds <= held)
        )
        if clear and not latest.pays:
            return (
                True,
                "RecentHits",
                f"the latest requests clearly pay; over the window, {numbers}",
            )
        change = not latest.pays if on else clear
        if latest.pays and not on and not clear:
            return False, "NearBreakEven", f"{numbers}, but not yet clearly"

    if on and change and (objection := _objection(evidence, taxes, held, spec)):
        return True, objection[0], f"{numbers}, but {objection[1]}"
    return on != change, "AboveBreakEven" if latest.pays else "BelowBreakEven", numbers


def _objection(
    evidence: Evidence, taxes: Taxes, held: float, spec: CachingSpec
) -> tuple[str, str] | None:
    """Why caching stays on although the window's gain is below the tax."""
    work, window = evidence.window, window_seconds(spec)
    if work.requests < MIN_REQUESTS or min(evidence.flowing_seconds, held) < window:
        return "Measuring", f"turning off takes a full {spec.window} with {MIN_REQUESTS} requests"
    # Turning off empties the cache, which is a loss if it is only now warming up.
    newest = evidence.spans.get(window * NEWEST_SPAN, Work())
    if Balance(newest, spec.objective, taxes.of(spec.objective)).pays:
        return "RecentHits", "the latest requests pay"
    first_token = Balance(work, "TTFT", taxes.ttft)
    slowdown = _ratio(first_token.seconds, first_token.seconds - first_token.net_seconds)
    if slowdown >= MUCH_WORSE_TTFT:
        return "ProtectsTTFT", f"turning off would make time to first token {slowdown:.1f}× as long"
    if evidence.refilling and evidence.restart:
        return "Refilling", "a restart is judged on a day's traffic, and part of that was missed"
    if evidence.refilling:
        return "Refilling", "the estimate reads low until the shadow cache has refilled"
    if held < duration_seconds(spec.min_dwell):
        return "MinDwell", f"caching stays on for at least {spec.min_dwell}"
    return None


def _ratio(part: float, whole: float) -> float:
    return part / whole if whole > 0 else 0.0
