"""An analysis as tables and charts."""

from collections.abc import Iterator

from breakeven_bench.analysis.result import Analysis, Verdict
from breakeven_bench.report import (
    Axis,
    Bar,
    BarChart,
    Block,
    Figures,
    LineChart,
    Point,
    Report,
    Series,
    Table,
    Text,
)
from breakeven_core.decision import percent

_HIT_RATE = Axis("Hit rate", "{:.0%}".format)
_MOST_FLIPS_SHOWN = 12


def as_report(analysis: Analysis, name: str) -> Report:
    blocks = [
        _figures(analysis),
        *_charts(analysis),
        *_faults(analysis),
        _taxes(analysis),
        *_flips(analysis),
        *_hit_rates(analysis),
        _assumptions(analysis),
    ]
    return Report(f"Prefix caching for {name}", analysis.message, blocks)


def _figures(analysis: Analysis) -> Figures:
    values = {
        "Requests": f"{analysis.requests:,}",
        "Prompt tokens": _short(analysis.prompt_tokens),
        "Ideal hit rate": percent(analysis.ideal_hit_rate),
        "With these replicas": percent(analysis.hit_rate),
    }
    if verdict := analysis.verdict:
        values |= {"Break-even": _break_even(verdict), "Tax": percent(verdict.tax)}
    else:
        values["Highest tax repaid"] = percent(analysis.highest_repaid_tax)
    return Figures(values)


def _charts(analysis: Analysis) -> Iterator[Block]:
    if analysis.timeline:
        yield _timeline(analysis)
    shares = _destinations(analysis)
    bars = [Bar(name, share, colour=name != "delivered") for name, share in shares.items()]
    yield BarChart("Where the reuse went", Axis("Share of prompt tokens", percent), bars)

    sizes = [Point(row.cache_tokens, row.hit_rate) for row in analysis.by_cache_size]
    ideal = [Point(point.x, analysis.ideal_hit_rate) for point in sizes]
    yield LineChart(
        "Hit rate by cache size",
        Axis("Tokens in all replicas' caches", _short, log=True),
        _HIT_RATE,
        [Series("One cache", sizes), Series("Never evicting", ideal, dashed=True)],
    )
    fleets = analysis.by_replicas
    yield LineChart(
        "Hit rate by replicas",
        Axis("Replicas", log=True),
        _HIT_RATE,
        [
            Series("Breakeven", [Point(row.replicas, row.hit_rate) for row in fleets]),
            Series("Round robin", [Point(r.replicas, r.round_robin_hit_rate) for r in fleets]),
            Series("One cache", [Point(r.replicas, r.one_cache_hit_rate) for r in fleets], True),
        ],
    )
    blocks = [Point(row.block_size, row.hit_rate) for row in analysis.by_block_size]
    yield LineChart(
        "Hit rate by block size",
        Axis("Tokens per block", log=True),
        _HIT_RATE,
        [Series("One cache", blocks)],
    )
    gains = [Series("Always on", [Point(v.tax, v.always_on_gain) for v in analysis.by_tax])]
    if analysis.timeline:
        gains.append(Series("Auto", [Point(v.tax, v.auto_gain or 0) for v in analysis.by_tax]))
    yield LineChart(
        "Gain by tax", Axis("Tax", "{:.0%}".format), Axis("Time saved", "{:.0%}".format), gains
    )


def _timeline(analysis: Analysis) -> LineChart:
    moments, end = analysis.timeline, analysis.seconds or 0
    units = (("Days", 86_400), ("Hours", 3600), ("Minutes", 60), ("Seconds", 1))
    name, unit = next((pair for pair in units if end >= 3 * pair[1]), units[-1])
    series = [Series("Hit rate", [Point(m.seconds / unit, m.hit_rate) for m in moments])]
    if analysis.verdict:
        needed = [Point(m.seconds / unit, min(m.break_even_hit_rate or 0, 1)) for m in moments]
        series.append(Series("Break-even", needed, dashed=True))
    # Auto starts on, so its flips alternate from there.
    edges = [*(flip.seconds / unit for flip in analysis.decisions), end / unit]
    return LineChart(
        "Decisions over time" if analysis.verdict else "Hit rate over time",
        Axis(name),
        _HIT_RATE,
        series,
        shaded=list(zip(edges[::2], edges[1::2], strict=False)),
        shaded_name="Caching off",
    )


def _destinations(analysis: Analysis) -> dict[str, float]:
    misses = analysis.misses
    shares = misses.shares() | (
        {"other tenant": misses.other_tenant} if misses.other_tenant else {}
    )
    return shares | {f"prompt fault: {fault.kind}": fault.lost for fault in misses.faults}


def _faults(analysis: Analysis) -> Iterator[Block]:
    if faults := analysis.misses.faults:
        yield Table(
            "Prompts that break their own prefix",
            ["Place", "Lost", "Problem", "Fix"],
            [[fault.place, percent(fault.lost), fault.problem, fault.fix] for fault in faults],
            text_columns=(0, 2, 3),
        )


def _taxes(analysis: Analysis) -> Table:
    columns = ["Tax", "Pays", "Break-even", "Always on saves", "Auto saves", "Auto on", "Flips"]
    rows = [
        [
            percent(verdict.tax) + " (yours)" * (verdict == analysis.verdict),
            "yes" if verdict.pays else "no",
            _break_even(verdict),
            percent(verdict.always_on_gain),
            percent(verdict.auto_gain or 0),
            f"{verdict.share_on or 0:.0%}",
            str(verdict.flips),
        ]
        for verdict in analysis.by_tax
    ]
    shown = len(columns) if analysis.timeline else 4
    saved = "prefill time" if analysis.assumptions.objective == "TTFT" else "engine time"
    note = f"Savings are shares of the {saved} with caching off."
    return Table("Verdict by tax", columns[:shown], [row[:shown] for row in rows], note, (0, 1))


def _flips(analysis: Analysis) -> Iterator[Block]:
    flips = analysis.decisions[:_MOST_FLIPS_SHOWN]
    rows = [[_clock(f.seconds), "on" if f.enabled else "off", f.message] for f in flips]
    if rows:
        note = "The rest are in --json." * (len(flips) < len(analysis.decisions))
        yield Table("What Auto would do", ["After", "Turn", "Why"], rows, note, (0, 1, 2))


def _hit_rates(analysis: Analysis) -> Iterator[Block]:
    rows = [[name, percent(share)] for name, share in _destinations(analysis).items()]
    yield Table("Where the reuse went", ["", "Prompt tokens"], rows)
    sizes = [[_short(row.cache_tokens), percent(row.hit_rate)] for row in analysis.by_cache_size]
    sizes.append(["unbounded", percent(analysis.ideal_hit_rate)])
    yield Table("By cache size", ["Tokens in all", "Hit rate"], sizes)
    blocks = [[str(row.block_size), percent(row.hit_rate)] for row in analysis.by_block_size]
    yield Table("By block size", ["Tokens", "Hit rate"], blocks)
    fleets = [
        [
            str(row.replicas),
            *map(percent, (row.hit_rate, row.round_robin_hit_rate, row.one_cache_hit_rate)),
            "-" if row.load is None else percent(row.load),
        ]
        for row in analysis.by_replicas
    ]
    columns = ["Replicas", "Hit rate", "Round robin", "One cache", "Load"]
    yield Table("By replicas", columns, fleets, "Above a load of 100%, they could not keep up.")


def _assumptions(analysis: Analysis) -> Text:
    given = analysis.assumptions
    fleet = (
        f"{given.replicas} × {_short(given.cache_tokens)} tokens of cache (--replicas, "
        f"--cache-tokens), in blocks of {given.block_size}"
    )
    if given.checkpoint_tokens:
        fleet += f", with checkpoints as large as {given.checkpoint_tokens:,} tokens"
    work = (
        f"Work is priced for {given.engine} (--bench). At a mean decode batch of "
        f"{given.decode_batch:g}, prefill is {analysis.prefill_share:.0%} of it."
    )
    return Text("Assumptions", [f"{fleet}.", work, *analysis.notes])


def _break_even(verdict: Verdict) -> str:
    return percent(verdict.break_even_hit_rate) if verdict.break_even_hit_rate <= 1 else "never"


def _short(count: float) -> str:
    for size, suffix in ((1e9, "B"), (1e6, "M"), (1e3, "K")):
        if count >= size * 0.9995:
            return f"{count / size:.3g}{suffix}"
    return f"{count:g}"


def _clock(seconds: float) -> str:
    minutes = int(seconds // 60)
    return f"{minutes // 60}:{minutes % 60:02d}:{int(seconds % 60):02d}"
