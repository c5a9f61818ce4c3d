"""The benchmark's findings as tables and charts."""

from collections.abc import Callable, Iterator

from breakeven_bench.arms.intervals import upper
from breakeven_bench.arms.results import ArmFigures, Checks, Findings, with_range
from breakeven_bench.report import Axis, Block, Figures, LineChart, Point, Report, Series, Table
from breakeven_core.benchmark import Effect, Interval
from breakeven_core.decision import percent

_ARM_NAMES = {"A": "A: off", "control": "A again", "B": "B: on, no reuse", "C": "C: on, reuse"}
_OBJECTIVES = {"throughput": "Throughput", "ttft": "TTFT"}
_VERDICTS = {
    "TaxMeasured": "tax measured",
    "TaxWithinNoise": "noise hides the tax",
    "ControlFailed": "control failed",
}
_STREAMS = Axis("Concurrency", log=True)


def as_report(findings: Findings) -> Report:
    blocks: list[Block] = [
        _headline(findings),
        _effects(findings),
        _interval_chart(findings, "Tax", lambda effect: effect.tax),
        _interval_chart(findings, "Benefit", lambda effect: effect.benefit),
        _arm_chart(findings, "Output tokens per second", lambda arm: arm.output_tokens_per_second),
        _arm_chart(findings, "Mean TTFT, ms", lambda arm: arm.ttft_mean * 1000),
        _checks(findings),
        _arms(findings),
        _setup(findings),
    ]
    return Report(
        f"What prefix caching costs and saves: {findings.model}", findings.message, blocks
    )


def _headline(findings: Findings) -> Figures:
    busiest = findings.results[-1]
    effect, needed = busiest.throughput, busiest.throughput.break_even_hit_rate
    hidden = effect.verdict == "TaxWithinNoise"
    if needed and (upper(needed) if hidden else needed.value) >= 1:
        needed = None  # no hit rate is over 100%, and the message says what that means

    def figure(interval: Interval | None) -> str:
        if hidden:
            return f"under {percent(interval.high)}" if interval and interval.high else "-"
        return _share(interval.value if interval and effect.verdict == "TaxMeasured" else None)

    return Figures(
        {
            f"Tax at concurrency {busiest.concurrency}": figure(effect.tax),
            f"Time saved at {busiest.hit_rate:.0%} hits": percent(effect.benefit.value),
            "Break-even hit rate": figure(needed),
        }
    )


def _setup(findings: Findings) -> Table:
    settings = findings.settings
    synthetic = f"{settings.prompt_tokens:,} tokens in, {settings.output_tokens:,} out"
    values = {"Traffic": findings.trace or synthetic, "Rounds": str(settings.rounds)}
    if engine := findings.engine:
        values |= {
            "Device": findings.device,
            "Usable cache": f"{engine.usable_cache_tokens:,} tokens",
            "Block": f"{engine.attention_block_tokens} tokens",
            "State cache": engine.state_cache_mode,
            "CUDA graphs": engine.cuda_graph_mode,
        }
    return Table("Set-up", ["Setting", "Value"], list(values.items()), text_columns=(0, 1))


def _rows(findings: Findings) -> Iterator[tuple[str, str, Effect, Checks]]:
    for result, detail in zip(findings.results, findings.details, strict=True):
        for field, name in _OBJECTIVES.items():
            yield name, str(result.concurrency), getattr(result, field), getattr(detail, field)


def _effects(findings: Findings) -> Table:
    rows = [
        [
            name,
            streams,
            *map(_range, (e.tax, e.benefit, e.break_even_hit_rate)),
            _VERDICTS[e.verdict],
        ]
        for name, streams, e, _ in _rows(findings)
    ]
    note = "95% intervals. The benefit is at arm C's hit rate."
    if not any(result.hit_rate for result in findings.results):
        note += " No reply reported a hit"
        if findings.engine:
            note += f": that takes {findings.engine.attention_block_tokens} shared tokens or more."
        else:
            note += "; vLLM needs --enable-prompt-tokens-details for that."
    columns = ["Objective", "Streams", "Tax", "Benefit", "Break-even hit rate", "Verdict"]
    return Table("Results", columns, rows, note, text_columns=(0, 5))


def _checks(findings: Findings) -> Table:
    rows = [
        [name, streams, _range(c.control), _share(c.engine_tax), _share(c.predicted_benefit)]
        for name, streams, _, c in _rows(findings)
    ]
    columns = ["Objective", "Streams", "Off against off", "Engine's own tax", "Predicted benefit"]
    note = "Off against off should include zero. The other two are what the live decision goes by."
    return Table("Checks", columns, rows, note)


def _arms(findings: Findings) -> Table:
    rows = [
        [
            name,
            str(detail.concurrency),
            f"{arm.output_tokens_per_second:,.1f}",
            *map(_milliseconds, (arm.ttft_mean, arm.ttft_p95, arm.tpot)),
            _share(arm.hit_rate),
            "-" if arm.preemptions is None else str(arm.preemptions),
            _share(arm.device_idle_share),
        ]
        for detail in findings.details
        for name, arm in ((name, detail.arms[key]) for key, name in _ARM_NAMES.items())
    ]
    columns = [
        "Arm",
        "Streams",
        "Tokens/s",
        "TTFT ms",
        "p95",
        "TPOT ms",
        "Hits",
        "Preempted",
        "Idle",
    ]
    return Table("Arms", columns, rows, "Idle is the share of time that the device waited.")


def _interval_chart(
    findings: Findings, title: str, pick: Callable[[Effect], Interval]
) -> LineChart:
    series = []
    for field, name in _OBJECTIVES.items():
        found = ((result.concurrency, pick(getattr(result, field))) for result in findings.results)
        series.append(Series(name, [Point(x, y.value, y.low, y.high) for x, y in found]))
    return LineChart(title, _STREAMS, Axis(title, percent), series, "With 95% intervals.")


def _arm_chart(findings: Findings, title: str, pick: Callable[[ArmFigures], float]) -> LineChart:
    series = [
        Series(_ARM_NAMES[arm], [Point(d.concurrency, pick(d.arms[arm])) for d in findings.details])
        for arm in "ABC"
    ]
    return LineChart(title, _STREAMS, Axis(title, "{:,g}".format), series)


def _range(interval: Interval | None) -> str:
    return "-" if interval is None else with_range(interval)


def _share(share: float | None) -> str:
    return "-" if share is None else percent(share)


def _milliseconds(seconds: float | None) -> str:
    return "-" if seconds is None else f"{seconds * 1000:,.1f}"
