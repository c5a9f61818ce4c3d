"""What a benchmark tells the control loop about engines that cannot measure themselves."""

from typing import NamedTuple

from breakeven_core.benchmark import BenchSummary, Effect
from breakeven_core.cost import CostModel
from breakeven_core.decision import Taxes

# Noise that could hide more than this says nothing, and the benchmark must be run again.
_MOST_HIDDEN_TAX = 0.1


class Measurement(NamedTuple):
    taxes: Taxes
    cost: CostModel | None = None

    @classmethod
    def of(cls, summary: BenchSummary, objective: str = "Throughput") -> "Measurement | None":
        """At the highest concurrency. None if the run was too disturbed to tell that tax."""
        result = max(summary.results, key=lambda each: each.concurrency, default=None)
        if not result or not _is_conclusive(
            result.ttft if objective == "TTFT" else result.throughput
        ):
            return None
        cost = CostModel(**summary.cost.model_dump()) if summary.cost else None
        return cls(Taxes(_tax(result.throughput), _tax(result.ttft)), cost)


def _is_conclusive(effect: Effect) -> bool:
    if effect.verdict == "TaxWithinNoise":
        return effect.tax.high is not None and effect.tax.high <= _MOST_HIDDEN_TAX
    return effect.verdict == "TaxMeasured"


def _tax(effect: Effect) -> float:
    """No engine is restarted to save a tax that may be noise."""
    return max(effect.tax.value, 0) if effect.verdict == "TaxMeasured" else 0
