"""Tells a step loop that hangs from one that is in a long step. It reads no clock and no file."""

from breakeven_core.cost import CostModel, StepShape, attention_pairs

# A healthy worker reports twice a second when idle, and otherwise is computing.
MOST_STILL_SECONDS = 15
_LEAST_STEP_ALLOWANCE = 60
_SLOWDOWN = 50  # a CPU that others take, and a cost model that is off
_STILL_CPU_SECONDS = 0.01


class Watchdog:
    """Time is counted in ticks, so a pause of the whole machine is not laid to the worker."""

    def __init__(self) -> None:
        self.hung = False
        self._silent = self._still = 0
        self._cpu_seconds = 0.0

    def heard(self) -> None:
        self.hung = False
        self._silent = self._still = 0

    def tick(self, *, runnable: bool, cpu_seconds: float, longest_step: float) -> None:
        """Once a second, with the state of the worker's process."""
        working = runnable or cpu_seconds - self._cpu_seconds > _STILL_CPU_SECONDS
        self._cpu_seconds = cpu_seconds
        self._silent += 1
        self._still = 0 if working else self._still + 1
        allowance = max(_LEAST_STEP_ALLOWANCE, _SLOWDOWN * longest_step)
        self.hung |= self._still > MOST_STILL_SECONDS or self._silent > allowance


def longest_step(cost: CostModel, step_tokens: int, lengths: list[int]) -> float:
    """The price of the heaviest step that open requests of these lengths can make."""
    longest = max(lengths, default=0)
    tokens = min(step_tokens, sum(lengths))
    pairs = attention_pairs(longest, longest + tokens)
    return cost.seconds(StepShape(1, tokens, pairs, min(len(lengths), step_tokens), sum(lengths)))
