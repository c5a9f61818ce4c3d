"""A cost model for vLLM until a benchmark gives a better one. Pure.

vLLM does not time its steps. The adapter knows how long it had requests open, and fits that to the
work that vLLM counted meanwhile.
"""

from breakeven_core.cost import CostModel, StepShape, attention_pairs
from breakeven_core.cost_fit import CostFit
from breakeven_core.protocol import Receipt
from breakeven_router.adapter.readings import Figures

# An 8B model on an H100. The ratio of prefill to decode is what matters, and it varies far less.
_FIRST_GUESS = CostModel(5.4e-3, 2.05e-5, 1.5e-9, 5e-6, 4.4e-8)
# vLLM counts a prompt only when its prefill ends, so a busy stretch must be long beside that.
_BUSY_SAMPLE_SECONDS = 3
_LEAST_SAMPLES = 8
_KEEP = 0.98  # of the requests' mean lengths, at each request


class Pricing:
    def __init__(self) -> None:
        self.measured: CostModel | None = None
        self._fit, self._samples = CostFit(), 0
        self._last: tuple[Figures, float] | None = None
        self._lengths = StepShape(0)

    @property
    def cost(self) -> CostModel:
        fitted = self._fit.model
        usable = self._samples >= _LEAST_SAMPLES and fitted.prefill(0, 1) and fitted.decode(1, 1, 1)
        return self.measured or (fitted if usable else _FIRST_GUESS)

    def count(self, receipt: Receipt) -> None:
        """Receipts say how much attention a token takes, which the metrics do not."""
        cached, prompt, output = receipt.cached_tokens, receipt.prompt_tokens, receipt.output_tokens
        prefill = prompt - cached, attention_pairs(cached, prompt)
        work = StepShape(0, *prefill, output, attention_pairs(prompt, prompt + output))
        faded = (old * _KEEP + new for old, new in zip(self._lengths, work, strict=True))
        self._lengths = StepShape(*faded)

    def read(self, now: Figures, busy_seconds: float, *, idle: bool) -> None:
        before, busy_before = self._last = self._last or (now, busy_seconds)
        seconds, steps = busy_seconds - busy_before, now.steps - before.steps
        if steps <= 0 or (not idle and seconds < _BUSY_SAMPLE_SECONDS) or self.measured:
            return
        self._last = now, busy_seconds
        hits = now.cached_tokens - before.cached_tokens
        prefill = max(now.prompt_tokens - before.prompt_tokens - hits, 0)
        decode, lengths = now.output_tokens - before.output_tokens, self._lengths
        if seconds > 0 and lengths.prefill_tokens and lengths.decode_tokens:
            prefill_pairs = prefill * lengths.prefill_pairs / lengths.prefill_tokens
            decode_pairs = decode * lengths.decode_pairs / lengths.decode_tokens
            work = StepShape(steps, prefill, prefill_pairs, decode, decode_pairs)
            self._fit.add(work, seconds)
            self._fit.refit()
            self._samples += 1
