"""From the arms' times in each round to the tax, the benefit and the break-even, with intervals."""

import math
from collections.abc import Mapping, Sequence
from statistics import fmean, geometric_mean, stdev
from typing import Literal

from breakeven_core.benchmark import Effect, Interval

Times = Sequence[Mapping[str, float]]
"""For each round, each arm's time."""


def ratio_change(ratios: Sequence[float]) -> Interval:
    """Their geometric mean less one, with Student's 95% interval on their logarithms."""
    logs = [math.log(ratio) for ratio in ratios]
    mean, half = fmean(logs), _t_quantile(len(logs) - 1) * stdev(logs) / math.sqrt(len(logs))
    return _interval(*map(math.expm1, (mean, mean - half, mean + half)))


def control(times: Times) -> Interval:
    """Off against off. It should be zero."""
    return ratio_change([arm["control"] / arm["A"] for arm in times])


def effect(times: Times, hit_rate: float) -> Effect:
    tax = ratio_change([arm["B"] / geometric_mean((arm["A"], arm["control"])) for arm in times])
    change = ratio_change([arm["C"] / arm["B"] for arm in times])
    benefit = _interval(-change.value, -upper(change), -change.low)

    def break_even(tax: float, benefit: float) -> float:
        """The benefit is taken to grow in step with the hit rate."""
        return hit_rate * max(tax, 0) / (1 + tax) / benefit if benefit > 0 else math.inf

    needed = _interval(
        break_even(tax.value, benefit.value),
        break_even(tax.low, upper(benefit)),
        break_even(upper(tax), benefit.low),
    )
    return Effect(
        tax=tax,
        benefit=benefit,
        break_even_hit_rate=needed if benefit.value > 0 and hit_rate > 0 else None,
        verdict=_verdict(tax, control(times)),
    )


def upper(interval: Interval) -> float:
    return math.inf if interval.high is None else interval.high


def _verdict(
    tax: Interval, control: Interval
) -> Literal["TaxMeasured", "TaxWithinNoise", "ControlFailed"]:
    if tax.low <= 0 <= upper(tax):
        return "TaxWithinNoise"
    bias = 0 if control.low <= 0 <= upper(control) else abs(control.value)
    return "TaxMeasured" if tax.low > bias else "ControlFailed"


def _interval(value: float, low: float, high: float) -> Interval:
    bound = round(high, 5) if math.isfinite(high) else None
    return Interval(value=round(value, 5), low=round(low, 5), high=bound)


def _t_quantile(freedom: int) -> float:
    """The 97.5% point, by Fisher's expansion. It is within 1% from two degrees of freedom up."""
    return sum(
        term / freedom**power for power, term in enumerate((1.96, 2.372, 2.823, 2.556, 1.59))
    )
