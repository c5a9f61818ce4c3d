"""What a benchmark tells the control loop about engines that cannot measure themselves."""

from typing import NamedTuple

from breakeven_core.benchmark import BenchSummary, Effect
from breakeven_core.cost import CostModel
from breakeven_core.decision import Taxes


class Measurement(NamedTuple):
    taxes: Taxes
    cost: CostModel | None = None

    @classmethod
    def of(cls, summary: BenchSummary) -> "Measurement | None":
        """At the highest concurrency. None if something other than caching moved the times."""
        result = max(summary.results, key=lambda each: each.concurrency, default=None)
        if not result or result.throughput.verdict == "ControlFailed":
            return None
        cost = summary.cost and CostModel(**summary.cost.model_dump(by_alias=False))
        return cls(Taxes(_tax(result.throughput), _tax(result.ttft)), cost)


def _tax(effect: Effect) -> float:
    """No engine is restarted to save a tax that may be noise."""
    return max(effect.tax.value, 0) if effect.verdict == "TaxMeasured" else 0
