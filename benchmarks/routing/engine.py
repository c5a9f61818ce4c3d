"""Llama-3.1-8B on an H100, simulated: the real scheduler and cache, with priced steps."""

from types import SimpleNamespace

from breakeven_bench.analysis.deployment import DEFAULT_ENGINE
from breakeven_core.hashing import as_tokens
from breakeven_core.protocol import CacheLayout
from breakeven_engine.cache import PrefixCache
from breakeven_engine.engine import Engine, StepResult
from breakeven_engine.scheduler import Scheduler

COST = DEFAULT_ENGINE.cost
CACHE_TOKENS = 400_000


class _NoModel:
    overlaps, description, graphs = False, "simulated", 0

    def launch(self, plan):
        samples = sum(chunk.samples for chunk in (*plan.decodes, *plan.prefills))
        result = StepResult([0] * samples, None, {}, 0, 0)
        return SimpleNamespace(result=lambda: result)


class SimulatedEngine(Engine):
    def __init__(self, block_size):
        cache = PrefixCache(CacheLayout("", block_size, CACHE_TOKENS // block_size), True)
        super().__init__(Scheduler(cache, 256, 8192), _NoModel(), 1 << 17)
        self.costs = SimpleNamespace(model=COST, add=self._price)
        self._seconds = 0
        self._settled = False

    def submit(self, request):
        super().submit(request)
        self._settled = False

    def advance(self, horizon):
        """Takes a step, and gives its outputs and its seconds.

        Decode steps in which nothing can change are taken as one, for up to `horizon` seconds.
        """
        running, skipped = self.scheduler.running, 0
        if self._settled and self.cache.pool.available >= len(running):
            left = min(each.sampling.max_tokens - each.output_tokens for each in running)
            steps = min(left, self.cache.layout.block_size, int(horizon / self._seconds))
            skipped = max(steps - 1, 0)
            for sequence in running:
                sequence.tokens += as_tokens(bytes(4 * skipped))
                sequence.computed += skipped
        outputs = self.step()
        self.counters.step_seconds += (seconds := self._seconds * (1 + skipped))
        self._settled &= not any(output.finish_reason for output in outputs)
        return outputs, seconds

    def _price(self, shape, _):
        self._seconds, self._settled = COST.seconds(shape), not shape.prefill_tokens
