"""The engines that the traffic is replayed on, and where each fact about them comes from."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import msgspec
from pydantic import ValidationError

from breakeven_bench.defaults import MOST_REPLICAS
from breakeven_bench.traces import TraceRequest
from breakeven_core.benchmark import BenchSummary, Effect
from breakeven_core.cost import CostModel
from breakeven_core.decision import Taxes
from breakeven_core.errors import ConfigError
from breakeven_core.protocol import CacheLayout
from breakeven_core.resources import CachingSpec

MOST_RUNNING = 256
TARGET_LOAD = 0.7


@dataclass(frozen=True)
class EngineModel:
    source: str
    cost: CostModel
    layout: CacheLayout


# From kernel timings of that shape in bfloat16: the linear layers take 5.4 ms for one token,
# 6.7 ms for 256 and 168 ms for 8,192; attention runs at 355 TFLOP/s in prefill, 3 TB/s in decode.
DEFAULT_ENGINE = EngineModel(
    "Llama-3.1-8B on an H100",
    CostModel(
        step=5.4e-3,
        prefill_token=2.05e-5,
        prefill_pair=1.5e-9,
        decode_token=5e-6,
        decode_pair=4.4e-8,
    ),
    CacheLayout("", block_size=16, capacity_blocks=400_000 // 16),
)


@dataclass(frozen=True)
class Question:
    """What the user has said. The rest comes from the trace, or from defaults."""

    caching: CachingSpec = field(default_factory=CachingSpec)
    taxes: Taxes | None = None
    tax_is_a_bound: bool = False
    """Noise hid it in the benchmark, so it is the most that it could be."""
    engine: EngineModel | None = None
    replicas: int | None = None
    cache_tokens: int | None = None
    block_size: int | None = None
    checkpoint_tokens: int | None = None


@dataclass(frozen=True)
class Deployment:
    source: str
    cost: CostModel
    replicas: int
    cache_tokens: int
    """Of one replica."""
    block_size: int
    checkpoint_tokens: int
    """The memory that a hybrid model's state takes, in tokens of KV."""

    def layout(self, cache_tokens: float, block_size: int | None = None) -> CacheLayout:
        size = block_size or self.block_size
        return CacheLayout("", size, int(cache_tokens // size), -(-self.checkpoint_tokens // size))

    def seconds_at_full_load(self, request: TraceRequest, hit_tokens: float = 0) -> float:
        prompt, output = request.prompt_tokens, request.output_tokens
        batch = min(MOST_RUNNING, self.cache_tokens / max(prompt + output, 1))
        return self.cost.prefill(hit_tokens, prompt) + self.cost.decode(prompt, output, batch)

    def replicas_for(self, requests: Sequence[TraceRequest]) -> int:
        """Enough to serve them with caching off."""
        seconds = requests[-1].time - requests[0].time
        work = sum(map(self.seconds_at_full_load, requests[1:]))
        return max(1, min(math.ceil(work / seconds / TARGET_LOAD), MOST_REPLICAS)) if seconds else 1


def with_benchmark(question: Question, path: Path) -> Question:
    """From the output of `breakeven bench --json`, at its highest concurrency."""
    try:
        found = msgspec.json.decode(path.read_text("utf-8-sig"), type=dict)
        summary = BenchSummary.model_validate(found, extra="ignore")
        result = max(summary.results, key=lambda result: result.concurrency)
        cost = msgspec.convert(found.get("cost"), CostModel | None)
        layout = msgspec.convert(found.get("layout"), CacheLayout | None)
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from None
    except (msgspec.DecodeError, ValidationError, ValueError, RecursionError):
        raise ConfigError(f"{path} is not the output of `breakeven bench --json`") from None
    if result.throughput.verdict == "ControlFailed":
        raise ConfigError(f"the control in {path} failed, so its tax is unsound: run it again")
    source = f"{found.get('model')} on {summary.device}"
    engine = EngineModel(source, cost, layout) if cost and layout else None
    if question.taxes:
        return replace(question, engine=engine)
    effect = result.ttft if question.caching.objective == "TTFT" else result.throughput
    taxes = Taxes(_tax(result.throughput), _tax(result.ttft))
    return replace(
        question, engine=engine, taxes=taxes, tax_is_a_bound=effect.verdict != "TaxMeasured"
    )


def _tax(effect: Effect) -> float:
    hidden = effect.verdict != "TaxMeasured" and effect.tax.high
    return max(hidden or effect.tax.value, 0)
