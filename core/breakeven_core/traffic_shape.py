"""What a model's traffic looks like to one engine, so that a benchmark can imitate it."""

import math
from typing import NamedTuple

from breakeven_core.benchmark import BenchSettings

# Fewer would be somebody trying the endpoint out.
MIN_REQUESTS = 50
# Between one stream and eight, vLLM's tax on a small hybrid went from 7.5% to 25%.
FAR_RATIO = 3.0
_MEMORY_SECONDS = 86_400
# On an H100, a decode step of an 8B model takes as long as about 250 prompt tokens.
_PROMPT_TOKENS_PER_STEP = 250
_STEPS_PER_ARM, _MOST_REPEATS = 200, 3
_LIMITS = {"prompt_tokens": (32, 1 << 20), "output_tokens": (1, 1 << 16), "concurrency": (1, 4096)}


class TrafficShape(NamedTuple):
    prompt_tokens: int
    output_tokens: int
    concurrency: int

    @classmethod
    def of(cls, settings: BenchSettings) -> "TrafficShape":
        return cls(settings.prompt_tokens, settings.output_tokens, max(settings.concurrency))

    def as_settings(self) -> BenchSettings:
        """A single stream is measured too: a cost model needs two batch sizes."""
        # Short requests are repeated, or an arm would be over too soon to be timed well.
        steps = self.output_tokens + self.prompt_tokens // _PROMPT_TOKENS_PER_STEP
        return BenchSettings(
            requests_per_stream=min(math.ceil(_STEPS_PER_ARM / steps), _MOST_REPEATS),
            prompt_tokens=self.prompt_tokens,
            output_tokens=self.output_tokens,
            concurrency=sorted({1, self.concurrency}),
        )

    def is_far_from(self, other: "TrafficShape") -> bool:
        return any(max(a, b) > FAR_RATIO * min(a, b) for a, b in zip(self, other, strict=True))


class ShapeMeter:
    """Means over about a day, weighted by load, so that a quiet night does not move them."""

    def __init__(self) -> None:
        self._requests = self._prompt_tokens = self._output_tokens = 0.0
        self._open = self._open_squares = 0.0
        self._read_at = -math.inf
        self._counted = 0

    def serve(self, prompt_tokens: int, output_tokens: int) -> None:
        self._counted += 1
        self._requests += 1
        self._prompt_tokens += prompt_tokens
        self._output_tokens += output_tokens

    def read(self, open_requests: list[int], now: float) -> None:
        """Takes how many requests each engine has now."""
        keep = math.exp(-min(now - self._read_at, _MEMORY_SECONDS) / _MEMORY_SECONDS)
        self._read_at = now
        self._requests *= keep
        self._prompt_tokens *= keep
        self._output_tokens *= keep
        self._open = self._open * keep + sum(open_requests)
        self._open_squares = self._open_squares * keep + sum(n * n for n in open_requests)

    def shape(self) -> TrafficShape | None:
        if self._counted < MIN_REQUESTS or not self._requests:
            return None
        means = (
            self._prompt_tokens / self._requests,
            self._output_tokens / self._requests,
            self._open_squares / self._open if self._open else 1,  # as a request finds it
        )
        limited = zip(means, _LIMITS.values(), strict=True)
        return TrafficShape(*(min(max(round(mean), low), high) for mean, (low, high) in limited))
