"""Why a hit rate is what it is: the reuse that the traffic had, and where the rest of it went."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from msgspec.structs import replace

from breakeven_core.protocol import CacheLayout, Flaw, FlawKind, ServedRequest
from breakeven_core.settings import Schema
from breakeven_core.shadow import ShadowCache

# Below these, a flaw is chance, or not worth anybody's time.
_LEAST_SHARE = 0.01
_LEAST_REQUESTS = 1.5
_MOST_PLACES = 64
# Live, reuse that even a cache this many times as large would miss is not looked for.
_HORIZON = 16
_HORIZON_BYTES = 16 << 20

_FIXES: dict[FlawKind, tuple[str, str]] = {
    "Timestamp": (
        "a timestamp changes between requests",
        "move it to the end of the last message, or keep only the date",
    ),
    "Identifier": (
        "an id or number changes between requests",
        "move it to the end of the last message, or leave it out",
    ),
    "ReorderedTools": (
        "the same tools, or their fields, come in changing order",
        "sort the tools by name, and their JSON by key",
    ),
    "ReorderedExamples": (
        "the same messages, such as examples, come in changing order",
        "send them in one fixed order",
    ),
    "ReorderedChunks": (
        "the same passages, such as retrieved chunks or examples, come in changing order",
        "sort them by a fixed id, not by score",
    ),
    "Whitespace": (
        "the same text comes with changing whitespace",
        "build it in one place, or normalize its spaces and line ends",
    ),
}


class PromptFault(Schema):
    """One way in which prompts break their own prefix."""

    kind: str
    """Such as `Timestamp`, `Identifier`, `ReorderedTools` or `Whitespace`."""
    place: str
    """Where in the request it most often is."""
    lost: float
    """The share of all prompt tokens that would hit without it."""
    problem: str
    """What happens, in words."""
    fix: str
    """What to change."""


class Misses(Schema):
    """Where the traffic's reuse went. Every figure is a share of all prompt tokens."""

    reuse: float
    """What repeats an earlier prompt of its tenant. The next five add up to it."""
    delivered: float
    """What the engines really hit."""
    evicted: float
    """What a larger cache would have hit."""
    other_engine: float
    """What was cached, but on another engine than the one that got the request."""
    no_checkpoint: float
    """What a hybrid model had the KV for, but no recurrent state."""
    caching_off: float
    """What would have hit if caching had been on."""
    other_tenant: float
    """What repeats only another tenant's prompt. Tenants never share a cache."""
    faults: list[PromptFault] = []
    """Prompts that break their own prefix, the costliest first."""

    def shares(self) -> dict[str, float]:
        """The parts of `reuse` that are worth showing, under their names for people."""
        lost = {
            "evicted": self.evicted,
            "sent to another engine": self.other_engine,
            "without a checkpoint": self.no_checkpoint,
            "while caching was off": self.caching_off,
        }
        return {"delivered": self.delivered} | {k: v for k, v in lost.items() if v >= 0.0005}


class Hits(NamedTuple):
    """The tokens that a request hits in caches that are each a step closer to the real ones."""

    unbounded: float
    resumable: float
    """Unbounded, but only at checkpoints."""
    pooled: float
    """In one cache as large as all the engines' together."""
    delivered: float
    lost_while_off: float = 0
    """The part of `pooled` that was last computed before caching came on."""


class Diagnosis:
    def __init__(self) -> None:
        self._tokens: dict[str, float] = defaultdict(float)
        self._flawed_requests: dict[str, float] = defaultdict(float)
        self._places: dict[FlawKind, dict[str, float]] = {}

    def add(self, prompt_tokens: int, hits: Hits, flaws: Sequence[Flaw] | None, miss: str) -> None:
        """`miss` names the field of `Misses` for what the pooled cache hit and the engine not."""
        tokens = self._tokens
        tokens["prompt"] += prompt_tokens
        tokens["delivered"] += hits.delivered
        tokens["no_checkpoint"] += hits.unbounded - hits.resumable
        tokens["evicted"] += hits.resumable - hits.pooled
        tokens["caching_off"] += hits.lost_while_off
        tokens[miss] += hits.pooled - hits.lost_while_off - hits.delivered
        if flaws is None:
            return
        tokens["inspected"] += prompt_tokens
        # A router sees only its share of the traffic, and may call lost what did hit.
        room = prompt_tokens - min(max(hits.unbounded, hits.delivered), prompt_tokens)
        for flaw in flaws:
            lost = min(flaw.tokens, room)
            room -= lost
            tokens[flaw.kind] += lost
            self._flawed_requests[flaw.kind] += 1
            places = self._places.setdefault(flaw.kind, defaultdict(float))
            places[flaw.place] += lost
            if len(places) > _MOST_PLACES:
                del places[min(places, key=places.__getitem__)]

    def fade(self, keep: float) -> None:
        for sums in (self._tokens, self._flawed_requests, *self._places.values()):
            for name in sums:
                sums[name] *= keep

    def misses(self) -> Misses | None:
        tokens = self._tokens
        if tokens["prompt"] <= 0:
            return None
        causes = ("evicted", "other_engine", "no_checkpoint", "caching_off")
        # Engines may beat a simulated cache. That makes one cause negative, at the others' cost.
        gross = sum(max(tokens[cause], 0) for cause in causes)
        net = max(sum(tokens[cause] for cause in causes), 0)
        parts = {cause: max(tokens[cause], 0) * net / (gross or 1) for cause in causes}
        parts |= {"delivered": tokens["delivered"], "reuse": tokens["delivered"] + net}
        inspected = tokens["inspected"] or math.inf
        faults = [
            PromptFault(
                kind=kind,
                place=max(self._places[kind], key=self._places[kind].__getitem__),
                lost=round(tokens[kind] / inspected, 4),
                problem=problem,
                fix=fix,
            )
            for kind, (problem, fix) in _FIXES.items()
            if tokens[kind] / inspected >= _LEAST_SHARE
            and self._flawed_requests[kind] >= _LEAST_REQUESTS
        ]
        return Misses(
            **{name: round(part / tokens["prompt"], 4) for name, part in parts.items()},
            other_tenant=round(tokens["OtherTenant"] / inspected, 4),
            faults=sorted(faults, key=lambda fault: -fault.lost),
        )


class LiveDiagnosis:
    """Of about the last window of traffic. It changes only when a request comes."""

    def __init__(self) -> None:
        self._diagnosis = Diagnosis()
        self._layout: CacheLayout | None = None
        self._caches: list[ShadowCache] = []
        """Far larger than the engines', without and then with checkpoints; last, their size."""
        self._since_on: ShadowCache | None = None
        """Like the last, but emptied whenever caching is off. None until it first is."""
        self._pooled_layout = CacheLayout("", 1, 0)
        self._engines = 0
        self._window = math.inf
        self._faded_at = -math.inf

    def model(self, layout: CacheLayout, engines: int, window: float) -> None:
        """`layout` has the capacity of all engines together."""
        unsized = replace(layout, capacity_blocks=0)
        if unsized != self._layout:
            layouts = [*dict.fromkeys([replace(unsized, checkpoint_blocks=0), unsized]), unsized]
            self._caches = [ShadowCache(each, _HORIZON_BYTES) for each in layouts]
            self._since_on = None
        for cache in self._caches[:-1]:
            cache.resize(_HORIZON * layout.capacity_blocks)
        self._caches[-1].resize(layout.capacity_blocks)
        if self._since_on is not None:
            self._since_on.resize(layout.capacity_blocks)
        self._pooled_layout = layout
        self._layout, self._engines, self._window = unsized, engines, window

    def serve(self, request: ServedRequest, finished: float) -> None:
        if (elapsed := finished - self._faded_at) > self._window / 32:
            self._diagnosis.fade(math.exp(-2 * elapsed / self._window))
            self._faded_at = finished
        prompt = request.keys, request.prompt_tokens, request.resume_points
        *ideal, pooled = [cache.serve(*prompt).tokens for cache in self._caches]
        if not request.caching:
            self._since_on, kept = ShadowCache(self._pooled_layout, _HORIZON_BYTES), 0.0
        else:
            kept = pooled if self._since_on is None else self._since_on.serve(*prompt).tokens
        lost = max(pooled - max(kept, request.cached_tokens), 0)
        hits = Hits(ideal[0], ideal[-1], pooled, request.cached_tokens, lost)
        miss = miss_cause(self._engines)
        self._diagnosis.add(request.prompt_tokens, hits, request.flaws, miss)

    def misses(self) -> Misses | None:
        return self._diagnosis.misses()


def miss_cause(engines: int) -> str:
    """Why an engine would miss what a pooled cache hits."""
    return "other_engine" if engines > 1 else "evicted"
