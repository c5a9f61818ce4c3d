"""The cost model: what a piece of work takes, in engine seconds.

Placement, the decision and the simulator all price work with it, so none of them depends on
whether caching happens to be on.
"""

from typing import NamedTuple

import msgspec
import numpy as np


class StepShape(NamedTuple):
    """What one engine step computes. The fields pair up with those of `CostModel`."""

    steps: float = 1
    prefill_tokens: float = 0
    prefill_pairs: float = 0
    decode_tokens: float = 0
    decode_pairs: float = 0


def attention_pairs(start: float, end: float) -> float:
    """How many (query, key) pairs causal attention visits for positions `start` to `end`."""
    return (end * end - start * start) / 2


class CostModel(msgspec.Struct, frozen=True):
    """Seconds per unit of work. A step's time is linear in its shape."""

    step: float
    prefill_token: float
    prefill_pair: float
    decode_token: float
    decode_pair: float

    def prefill(self, start: float, end: float) -> float:
        """Computing prompt positions `start` to `end`. A hit of n tokens saves `prefill(0, n)`."""
        return self.prefill_token * (end - start) + self.prefill_pair * attention_pairs(start, end)

    def decode(self, context: float, tokens: float, batch: float) -> float:
        """One request's share of making `tokens` tokens after `context`, in batches of `batch`."""
        per_token = self.step / max(batch, 1) + self.decode_token
        return per_token * tokens + self.decode_pair * attention_pairs(context, context + tokens)

    def seconds(self, shape: StepShape) -> float:
        return float(np.dot(msgspec.structs.astuple(self), shape))
