"""Priced traffic, summed over recent spans of time."""

import operator
from bisect import bisect_right
from collections import deque
from typing import NamedTuple

from breakeven_core.cost import CostModel
from breakeven_core.protocol import ServedRequest
from breakeven_core.reuse import reusable_blocks
from breakeven_core.shadow import Hit


class Work(NamedTuple):
    """Sums over requests. Seconds are the cost model's, as if caching were off."""

    requests: float = 0
    prompt_tokens: float = 0
    hit_tokens: float = 0
    prefill_seconds: float = 0
    decode_seconds: float = 0
    saved_seconds: float = 0
    """The part of `prefill_seconds` that hits save."""
    prefill_squares: float = 0
    """Of each request's prefill. A few long prompts say less than many short ones."""
    saved_variance: float = 0
    """From the shadow cache's sampling."""
    saved_decode_seconds: float = 0
    """What running requests save by reading the blocks that they share only once."""

    def plus(self, other: "Work") -> "Work":
        return Work(*map(operator.add, self, other))

    def minus(self, other: "Work") -> "Work":
        return Work(*map(operator.sub, self, other))


def price(cost: CostModel, batch: float, prompt_tokens: int, output_tokens: int, hit: Hit) -> Work:
    prefill = cost.prefill(0, prompt_tokens)
    decoded = max(output_tokens - 1, 0)  # the first token comes from the prefill
    skipped = cost.prefill_token * hit.tokens + cost.prefill_pair * hit.squares / 2
    return Work(
        requests=1,
        prompt_tokens=prompt_tokens,
        hit_tokens=hit.tokens,
        prefill_seconds=prefill,
        decode_seconds=cost.decode(prompt_tokens, decoded, batch),
        saved_seconds=skipped - hit.read_seconds,
        prefill_squares=prefill**2,
        saved_variance=hit.variance * (prefill / max(prompt_tokens, 1)) ** 2,
        saved_decode_seconds=cost.decode_pair * hit.shared_tokens * decoded,
    )


def other_choices(cost: CostModel, batch: float, request: ServedRequest, block_size: int) -> Work:
    """With `n` above 1, each later choice hits the first one's prompt, or computes it again."""
    tokens = reusable_blocks(request.prompt_tokens, block_size) * block_size
    each = price(cost, batch, request.prompt_tokens, request.output_tokens, Hit(tokens, tokens**2))
    return Work(*((request.choices - 1) * figure for figure in each))._replace(requests=0)


class Ledger:
    """A running total with a bounded number of marks, so that any span is one subtraction."""

    def __init__(self, marks: int) -> None:
        self._total = Work()
        self._marks: deque[tuple[float, Work]] = deque(maxlen=marks)

    def add(self, time: float, work: Work, resolution: float) -> None:
        """Times never go back. A mark holds the total before its time."""
        if not self._marks or time - self._marks[-1][0] >= resolution:
            self._marks.append((time, self._total))
        self._total = self._total.plus(work)

    def since(self, time: float) -> Work:
        """The work from the first mark after `time`."""
        index = bisect_right(self._marks, time, key=operator.itemgetter(0))
        return self._total.minus(self._marks[index][1]) if index < len(self._marks) else Work()
