"""Which engine gets a request: the one where it costs everybody the fewest seconds."""

from collections import Counter
from collections.abc import Sequence
from math import ceil
from statistics import fmean
from typing import NamedTuple, Protocol

from breakeven_core.cost import CostModel
from breakeven_core.shadow import Keys

# On a quiet fleet a fair share is under one request, and a cap that low would only forfeit hits.
_LEAST_CAP = 4
# A hit of under this share of the prefill, such as a template's header, attracts no request.
# Otherwise a quiet fleet would fill one engine's cache and leave the others empty.
_NEGLIGIBLE_PREFILL = 0.05
# Prefill that another engine has cached is work that the fleet need not have done. It also leaves a
# stale copy behind, and evicts other prompts, which miss in turn. The figure is from replays.
_LOST_HIT_WEIGHT = 4
# A delay that is spread over a reply is felt less than a wait for its first token.
_DECODE_WEIGHT = 1 / 3
_FILLING_SECONDS = 1.0
# Turnovers are compared in steps this coarse, so that routers agree despite a late event.
_TURNOVER_STEP = 1 / 8
_CROWDING_LEAD = 0.5
# A new engine need not catch up on more of the others' history than fills its cache.
_LONGEST_LAG = 1.0
# A conversation is continued once, or retried. A prefix that is left this often is shared.
_BRANCHES_WHEN_SHARED = 8
_MOST_BRANCH_POINTS = 1 << 14
_FIRST_GUESS_OF_OUTPUT = 128.0
_OUTPUT_SMOOTHING = 0.05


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
    turnover: float = 0
    """How many times its cache has been filled. Where that is least, evictions are oldest."""
    read_seconds: float = 0
    """To bring its hit up from the tiers below the device."""

    @property
    def hit(self) -> tuple[int, float]:
        """Of two, the greater is the better."""
        return self.cached_tokens, -self.read_seconds

    def prefill_seconds(self, prompt_tokens: int, cost: CostModel) -> float:
        return self.read_seconds + cost.prefill(self.cached_tokens, prompt_tokens)


class Placer:
    """Chooses, with what it has learnt of the traffic. Routers and the shadow fleet share it."""

    def __init__(self) -> None:
        self._output_tokens = _FIRST_GUESS_OF_OUTPUT
        self._replies = 0
        self._branches: Counter[int] = Counter()

    def place(
        self,
        candidates: Sequence[Candidate],
        prompt_tokens: int,
        max_output_tokens: int | None,
        last_cached: int | None,
        cost: CostModel,
    ) -> int:
        """`last_cached` is the key of the prompt's last block that any engine has."""
        shared = False
        if last_cached is not None:
            if len(self._branches) >= _MOST_BRANCH_POINTS:
                self._branches.clear()
            self._branches[last_cached] += 1
            if shared := self._branches[last_cached] >= _BRANCHES_WHEN_SHARED:
                candidates = _with_prefix_shared(candidates)
        output_tokens = min(self._output_tokens, max_output_tokens or self._output_tokens)
        return choose(candidates, prompt_tokens, output_tokens, cost, shared=shared)

    def finished(self, output_tokens: int) -> None:
        self._replies += 1
        weight = max(_OUTPUT_SMOOTHING, 1 / self._replies)
        self._output_tokens += weight * (output_tokens - self._output_tokens)


class _Filling(Protocol):
    turnover: float


def level_turnovers(engines: Sequence[_Filling]) -> None:
    least = max(engine.turnover for engine in engines) - _LONGEST_LAG
    for engine in engines:
        engine.turnover = max(engine.turnover, least)


def branch_point(keys: Sequence[int] | Keys, matched: int) -> tuple[int | None, int]:
    """The last key that some engine has, and the first that none has.

    Prompts that share the second will want the same engine, so it draws their lot.
    """
    if not len(keys):
        return None, 0
    return int(keys[matched - 1]) if matched else None, int(keys[min(matched, len(keys) - 1)])


def request_cap(requests: int, engines: int) -> int:
    """The most that one engine may have of `requests`: twice its fair share."""
    return max(_LEAST_CAP, ceil(2 * requests / engines))


def choose(
    candidates: Sequence[Candidate],
    prompt_tokens: int,
    output_tokens: float,
    cost: CostModel,
    *,
    shared: bool = False,
) -> int:
    """The position of the best candidate. A `shared` prefix is worth a copy on another engine."""
    total = sum(candidate.requests for candidate in candidates)
    # Prefill delays the request and everyone beside it. The fleet's mean load counts them better
    # than an engine's own, which has changed by the time that the prefill runs. But an engine far
    # below the mean will not reach it by then, and must not look busy while it stands idle.
    mean_load = total / len(candidates)
    # Each step of the reply is slowed by the others in the batch, and slows each of them.
    per_neighbour = 2 * cost.decode_token + cost.decode_pair * prompt_tokens
    steps = _DECODE_WEIGHT * output_tokens
    waste = 0 if shared else _LOST_HIT_WEIGHT

    prefills = {
        position: candidates[position].prefill_seconds(prompt_tokens, cost)
        for position in _with_room(candidates, total)
    }
    least_prefill = min(prefills.values())
    seconds = {}
    for position, prefill in prefills.items():
        _, requests, context_tokens, queue_seconds, *_ = candidates[position]
        neighbours = min(mean_load, 2 * (requests + 1))
        step = per_neighbour * requests + cost.decode_pair * context_tokens
        delay = prefill + waste * (prefill - least_prefill)
        seconds[position] = queue_seconds + prefill + neighbours * delay + step * steps
    good_enough = min(seconds.values()) + _NEGLIGIBLE_PREFILL * least_prefill
    return min(
        (position for position, price in seconds.items() if price <= good_enough),
        key=lambda position: _tie_break(candidates[position]),
    )


def _with_room(candidates: Sequence[Candidate], requests: int) -> list[int]:
    """Leaves out engines that have too many requests, or that are being filled too fast.

    An engine that has just joined is the cheapest for everything until it has caught up. It can do
    that only at the pace of its prefill, so it gets requests no faster, unless they hit there.
    """
    cap = request_cap(requests + 1, len(candidates))
    under_cap = {at: each for at, each in enumerate(candidates) if each.requests < cap}
    half_load = requests / len(candidates) / 2
    longest_queue = min(each.queue_seconds for each in under_cap.values()) + _FILLING_SECONDS
    hits = {at: each.hit for at, each in under_cap.items()}
    best_hit = max(hits.values())
    best = [at for at, hit in hits.items() if hit == best_hit]
    return [
        at
        for at, each in under_cap.items()
        if each.requests >= half_load or each.queue_seconds <= longest_queue or best == [at]
    ]


def _tie_break(candidate: Candidate) -> tuple[float, ...]:
    return candidate.requests, candidate.turnover // _TURNOVER_STEP, candidate.lot


def _with_prefix_shared(candidates: Sequence[Candidate]) -> Sequence[Candidate]:
    """For a prefix that many prompts branch from, such as a system prompt.

    On a quiet fleet it draws them all to the engine that has it, which then evicts while other
    caches stand idle. From then on a copy elsewhere repays itself, so it is priced as made.
    """
    best = max(candidates, key=lambda candidate: (candidate.hit, -candidate.turnover))
    if best.turnover < max(1, min(each.turnover for each in candidates) + _CROWDING_LEAD):
        return candidates
    return [
        each._replace(cached_tokens=best.cached_tokens, read_seconds=best.read_seconds)
        for each in candidates
    ]


def mean_cost(costs: Sequence[CostModel]) -> CostModel:
    """One price list for a fleet, so that noise in an engine's own fit attracts no traffic."""
    return CostModel(
        *(fmean([getattr(cost, name) for cost in costs]) for name in CostModel.__struct_fields__)
    )
