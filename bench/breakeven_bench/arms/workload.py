"""The requests of each arm. All arms of a round have the same lengths, and new tokens."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from breakeven_bench.client import Request
from breakeven_bench.load import TOKEN_IDS
from breakeven_bench.traces import TraceRequest
from breakeven_core.benchmark import BenchSettings
from breakeven_core.errors import ConfigError
from breakeven_core.protocol import CacheLayout, EngineState
from breakeven_core.shadow import ShadowCache

_MOST_SHAPES = 1 << 16
_LEAST_OF_A_TRACE = 16


class Shape(NamedTuple):
    prompt_tokens: int
    output_tokens: int
    shared_tokens: int
    """What it finds cached in the arm with reuse."""


class Batch(NamedTuple):
    primers: list[Request]
    """Sent first, and not timed. With reuse they cache the shared prefixes."""
    requests: list[Request]


def synthetic_shape(settings: BenchSettings) -> Shape:
    shared = settings.shared_tokens or settings.prompt_tokens * 7 // 8
    if shared >= settings.prompt_tokens:
        raise ConfigError(
            f"--shared-tokens {shared} must be less than --prompt-tokens {settings.prompt_tokens}"
        )
    return Shape(settings.prompt_tokens, settings.output_tokens, shared)


def traced_shapes(trace: Iterable[TraceRequest]) -> list[Shape]:
    """Each shares what it would hit in a cache with no bound. A long trace is thinned evenly."""
    shapes: list[Shape] = []
    cache, step = None, 1
    for number, request in enumerate(trace):
        cache = cache or ShadowCache(CacheLayout("", request.block_size, 1 << 60), 1 << 28)
        hit = min(cache.peek(request.keys).matched * request.block_size, request.prompt_tokens - 1)
        cache.serve(request.keys.tobytes(), request.prompt_tokens)
        if number % step == 0 and request.prompt_tokens > 0:
            shapes.append(Shape(request.prompt_tokens, max(request.output_tokens, 1), hit))
        if len(shapes) > _MOST_SHAPES:
            shapes, step = shapes[::2], step * 2
    if not shapes:
        raise ConfigError("the trace has no request with a prompt")
    return shapes


class Workload:
    """One shape stands for requests under one prefix. Of many, each has a prefix of its own."""

    def __init__(self, shapes: Sequence[Shape], token_ids: range = TOKEN_IDS) -> None:
        self.shapes = shapes
        self.one_prefix = len(shapes) == 1
        self._token_ids = token_ids
        # Not seeded, or a second run would hit what the first left in a server's cache.
        self._token_random = np.random.default_rng()

    def fit(self, engine: EngineState) -> None:
        """Leaves out the shapes that are too long for the engine."""
        limit = engine.max_model_len
        shortest = min(shape.prompt_tokens + shape.output_tokens for shape in self.shapes)
        if shortest > limit:
            raise ConfigError(
                f"a request of {shortest} tokens is over the engine's limit of {limit}: "
                "shorten the requests, or raise spec.engine.maxModelLen"
            )
        self.shapes = [s for s in self.shapes if s.prompt_tokens + s.output_tokens <= limit]

    def draw(self, count: int) -> list[Shape]:
        """At least `count`, spread evenly from the least reuse to the most, and always the same."""
        if not self.one_prefix:
            count = max(count, _LEAST_OF_A_TRACE)
        ranked = sorted(self.shapes, key=lambda shape: (shape.shared_tokens, shape))
        places = (np.random.default_rng(0).permutation(count) + 0.5) * len(ranked) / count
        return [ranked[int(place)] for place in places]

    def batch(self, shapes: Sequence[Shape], *, reuse: bool) -> Batch:
        """Without reuse, one primer of its own wakes the device as the others' do."""
        prefixes = [self._tokens(shape.shared_tokens) for shape in shapes]
        if reuse and self.one_prefix:
            prefixes = prefixes[:1] * len(shapes)
        requests = [
            Request(prefix + self._tokens(shape.prompt_tokens - len(prefix)), shape.output_tokens)
            for prefix, shape in zip(prefixes, shapes, strict=True)
        ]
        primed = prefixes[:1] if self.one_prefix else prefixes
        if not reuse:
            primed = [self._tokens(shapes[0].shared_tokens)]
        return Batch([Request(prefix + self._tokens(1), 1) for prefix in primed], requests)

    def filler(self, tokens: int) -> Iterator[Request]:
        length = max(shape.prompt_tokens for shape in self.shapes)
        return (Request(self._tokens(length), 1) for _ in range(-(-tokens // length)))

    def _tokens(self, count: int) -> list[int]:
        ids = self._token_ids
        return list(self._token_random.integers(ids.start, ids.stop, count).tolist())
