"""Which engine gets a request: the one where it costs everybody the fewest seconds."""

from collections.abc import Sequence
from math import ceil
from statistics import fmean
from typing import NamedTuple

from breakeven_core.cost import CostModel

# On a quiet fleet a fair share is under one request, and a cap that low would only forfeit hits.
_LEAST_CAP = 4
# A hit of under this share of the prefill, such as a template's header, attracts no request.
# Otherwise a quiet fleet would fill one engine's cache and leave the others empty.
_NEGLIGIBLE_PREFILL = 0.05


class Candidate(NamedTuple):
    """One engine, as it would be for one request."""

    cached_tokens: int
    requests: int
    """Running and waiting there."""
    context_tokens: float
    queue_seconds: float
    """The prefill that is ahead."""
    lot: int
    """Settles ties. It is a hash of engine and prompt, so every router settles them alike."""


def request_cap(requests: int, engines: int) -> int:
    """The most that one engine may have of `requests`: twice its fair share."""
    return max(_LEAST_CAP, ceil(2 * requests / engines))


def choose(
    candidates: Sequence[Candidate], prompt_tokens: int, output_tokens: float, cost: CostModel
) -> int:
    """The position of the best candidate."""
    total = sum(candidate.requests for candidate in candidates)
    cap = request_cap(total + 1, len(candidates))
    # Prefill delays the request and everyone beside it. The fleet's mean load counts them better
    # than an engine's own, which has changed by the time that the prefill runs.
    delayed = 1 + total / len(candidates)
    # Each step of the reply is slowed by the others in the batch, and slows each of them.
    per_neighbour = 2 * cost.decode_token + cost.decode_pair * prompt_tokens

    seconds = {}
    least_prefill = cost.prefill(0, prompt_tokens)
    for position, candidate in enumerate(candidates):
        if candidate.requests < cap:
            prefill = cost.prefill(candidate.cached_tokens, prompt_tokens)
            least_prefill = min(least_prefill, prefill)
            step = per_neighbour * candidate.requests + cost.decode_pair * candidate.context_tokens
            seconds[position] = candidate.queue_seconds + prefill * delayed + step * output_tokens
    good_enough = min(seconds.values()) + _NEGLIGIBLE_PREFILL * least_prefill
    return min(
        (position for position, price in seconds.items() if price <= good_enough),
        key=lambda position: (candidates[position].requests, candidates[position].lot),
    )


def mean_cost(costs: Sequence[CostModel]) -> CostModel:
    """One price list for a fleet, so that noise in an engine's own fit attracts no traffic."""
    return CostModel(
        *(fmean([getattr(cost, name) for cost in costs]) for name in CostModel.__struct_fields__)
    )
