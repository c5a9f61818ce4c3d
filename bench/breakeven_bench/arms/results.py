"""Everything that the benchmark records. A `Findings` is also a `BenchSummary`."""

from collections.abc import Callable, Mapping, Sequence
from statistics import fmean
from typing import Any

import msgspec

from breakeven_bench.arms import intervals
from breakeven_bench.arms.rounds import ARMS, Round, Run
from breakeven_core.benchmark import BenchResult, BenchSettings, BenchSummary, Interval, Prices
from breakeven_core.decision import Balance, percent
from breakeven_core.ledger import Work, price
from breakeven_core.protocol import EngineCounters, EngineState
from breakeven_core.settings import Schema
from breakeven_core.shadow import Hit


class ArmFigures(Schema):
    """Means over the rounds. Times are in seconds."""

    output_tokens_per_second: float
    ttft_mean: float
    ttft_p95: float
    tpot: float | None
    hit_rate: float
    preemptions: int | None
    device_idle_share: float | None
    """Of the time with requests open, how much the device spent waiting for the host."""
    round_seconds: list[float]


class Checks(Schema):
    """One objective's control, and what the live decision would have gone by."""

    control: Interval
    engine_tax: float | None = None
    predicted_benefit: float | None = None


class Detail(Schema):
    concurrency: int
    arms: dict[str, ArmFigures]
    throughput: Checks
    ttft: Checks


class EngineFacts(Schema):
    usable_cache_tokens: int
    attention_block_tokens: int
    state_block_tokens: int | None
    """A checkpoint can be taken at any multiple of this."""
    state_cache_mode: str
    cuda_graph_mode: str


class Findings(BenchSummary):
    model: str
    settings: BenchSettings
    trace: str | None
    details: list[Detail]
    engine: EngineFacts | None
    layout: dict[str, Any] | None

    def summary(self) -> BenchSummary:
        return BenchSummary(**{name: getattr(self, name) for name in BenchSummary.model_fields})


def find(
    measured: Mapping[int, Sequence[Round]],
    state: EngineState | None,
    *,
    model: str,
    settings: BenchSettings,
    trace: str | None = None,
) -> Findings:
    results = [_result(streams, rounds) for streams, rounds in measured.items()]
    busiest = max(results, key=lambda result: result.concurrency)
    return Findings(
        device=state.device if state else "unknown",
        message=f"At concurrency {busiest.concurrency}, {in_words(busiest)}.",
        results=results,
        model=model,
        settings=settings,
        trace=trace,
        details=[
            _detail(streams, rounds, state, not trace) for streams, rounds in measured.items()
        ],
        engine=_facts(state) if state else None,
        cost=Prices(**msgspec.structs.asdict(state.cost)) if state else None,
        layout=msgspec.structs.asdict(state.layout) if state else None,
    )


def with_range(interval: Interval) -> str:
    high = "any" if interval.high is None else percent(interval.high)
    return f"{percent(interval.value)} ({percent(interval.low)} to {high})"


def in_words(result: BenchResult) -> str:
    effect = result.throughput
    tax, needed = effect.tax, effect.break_even_hit_rate
    if effect.verdict == "ControlFailed":
        return "something other than caching moved the times: run it again on a quiet machine"
    if effect.verdict == "TaxWithinNoise":
        words = f"noise hides the tax, which is below {percent(intervals.upper(tax))}"
        if needed and intervals.upper(needed) < 1:
            words += f", so caching pays at any hit rate above {percent(intervals.upper(needed))}"
        return f"{words}; more rounds would narrow that"
    words = f"the tax is {with_range(tax)}"
    if needed and needed.value < 1:
        return f"{words}, and caching pays above a hit rate of {with_range(needed)}"
    if not result.hit_rate:
        return f"{words}, but no reply reported a hit, so the break-even is unknown"
    if (needed.low < 1) if needed else (intervals.upper(effect.benefit) > 0):
        return f"{words}, and noise hides whether hits repay it; more rounds would tell"
    return f"{words}, and no hit rate repays it"


def _seconds(run: Run) -> float:
    return run.summary.seconds


def _ttft(run: Run) -> float:
    return run.summary.ttft_mean


def _times(rounds: Sequence[Round], time: Callable[[Run], float]) -> intervals.Times:
    return [{arm: time(run) for arm, run in runs.items()} for runs in rounds]


def _result(streams: int, rounds: Sequence[Round]) -> BenchResult:
    hit_rate = _hit_rate([runs["C"] for runs in rounds])
    return BenchResult(
        concurrency=streams,
        hit_rate=round(hit_rate, 4),
        throughput=intervals.effect(_times(rounds, _seconds), hit_rate),
        ttft=intervals.effect(_times(rounds, _ttft), hit_rate),
    )


def _hit_rate(runs: Sequence[Run]) -> float:
    replies = [reply for run in runs for reply in run.replies]
    return sum(r.cached_tokens for r in replies) / max(sum(r.prompt_tokens for r in replies), 1)


def _detail(
    streams: int, rounds: Sequence[Round], state: EngineState | None, one_prefix: bool
) -> Detail:
    by_arm = {arm: [runs[arm] for runs in rounds] for arm in ARMS}
    throughput = Checks(control=intervals.control(_times(rounds, _seconds)))
    ttft = Checks(control=intervals.control(_times(rounds, _ttft)))
    if state and (counted := _counted(by_arm["B"])) and counted.taxed_prefill_seconds:
        throughput.engine_tax = counted.cache_seconds / counted.taxed_seconds
        ttft.engine_tax = counted.prefill_cache_seconds / counted.taxed_prefill_seconds
        batch = counted.decode_tokens / max(counted.decode_steps, 1)
        sharing = 1 - 1 / streams if state.shares_decode and one_prefix else 0
        work = _priced(by_arm["C"], state, batch, sharing)
        for checks, objective in ((throughput, "Throughput"), (ttft, "TTFT")):
            untaxed = Balance(work, objective, tax=0)
            checks.predicted_benefit = untaxed.net_seconds / untaxed.seconds
    arms = {arm: _figures(runs) for arm, runs in by_arm.items()}
    return Detail(concurrency=streams, arms=arms, throughput=throughput, ttft=ttft)


def _priced(runs: Sequence[Run], state: EngineState, batch: float, sharing: float) -> Work:
    """`sharing` is the share of the reads of a cached prefix that its other readers save."""
    work = Work()
    for reply in (reply for run in runs for reply in run.replies):
        hit = Hit(tokens := reply.cached_tokens, tokens**2, shared_tokens=tokens * sharing)
        work = work.plus(price(state.cost, batch, reply.prompt_tokens, reply.output_tokens, hit))
    return work


def _counted(runs: Sequence[Run]) -> EngineCounters | None:
    readings = [msgspec.structs.astuple(run.counters) for run in runs if run.counters]
    return EngineCounters(*map(sum, zip(*readings, strict=True))) if readings else None


def _figures(runs: Sequence[Run]) -> ArmFigures:
    summaries, counted = [run.summary for run in runs], _counted(runs)
    tpots = [summary.tpot_p50 for summary in summaries if summary.tpot_p50 is not None]
    idle = counted.idle_seconds / (counted.idle_seconds + counted.step_seconds) if counted else None
    return ArmFigures(
        output_tokens_per_second=fmean(summary.output_tokens_per_second for summary in summaries),
        ttft_mean=fmean(map(_ttft, runs)),
        ttft_p95=fmean(summary.ttft_p95 for summary in summaries),
        tpot=fmean(tpots) if tpots else None,
        hit_rate=_hit_rate(runs),
        preemptions=counted.preemptions if counted else None,
        device_idle_share=idle,
        round_seconds=[round(_seconds(run), 6) for run in runs],
    )


def _facts(state: EngineState) -> EngineFacts:
    layout = state.layout
    hybrid = layout.checkpoint_blocks > 0
    state_size = f"checkpoints of {layout.checkpoint_blocks} blocks each"
    graphs = f"{state.cuda_graphs} whole-step graphs" if state.cuda_graphs else "none"
    return EngineFacts(
        usable_cache_tokens=(layout.capacity_blocks - layout.checkpoint_blocks) * layout.block_size,
        attention_block_tokens=layout.block_size,
        state_block_tokens=layout.block_size if hybrid else None,
        state_cache_mode=state_size if hybrid else "none",
        cuda_graph_mode="vLLM's own" if state.is_vllm else graphs,
    )
