"""`breakeven analyze`."""

import re
from functools import partial
from pathlib import Path
from typing import Annotated, Literal

from pydantic import ValidationError
from rich.console import Console
from rich.progress import Progress
from typer import Argument, Option

from breakeven_bench.analysis.deployment import MOST_REPLICAS, Question, with_benchmark
from breakeven_bench.analysis.replay import analyze
from breakeven_bench.analysis.report import as_report
from breakeven_bench.report import check_writable, print_report, write_html
from breakeven_bench.traces import Trace
from breakeven_bench.traces.hashed import MOONCAKE_BLOCK_SIZE
from breakeven_bench.traces.logged import OUTPUT_TOKENS
from breakeven_core.decision import Taxes
from breakeven_core.errors import ConfigError
from breakeven_core.prompts import Prompter
from breakeven_core.resources import CachingSpec

_DEFAULTS = CachingSpec()
_NUMBER = r"\s*(\d{1,15}(?:\.\d*)?|\.\d+)\s*"
_SUFFIXES = {"": 1, "k": 10**3, "m": 10**6, "b": 10**9}


def run(
    files: Annotated[
        list[Path],
        Argument(help="OpenAI requests, or a Mooncake or recorded trace, as JSON Lines or gzip."),
    ],
    tax: Annotated[str | None, Option(help="The tax of caching, as 5% or 0.05.")] = None,
    bench: Annotated[
        Path | None, Option(help="`breakeven bench --json` output, for tax, speed and cache.")
    ] = None,
    model: Annotated[
        str | None, Option(help="The Hub id or folder whose tokenizer reads the requests.")
    ] = None,
    replicas: Annotated[
        int | None, Option(min=1, max=MOST_REPLICAS, help="By default, enough for the traffic.")
    ] = None,
    cache_tokens: Annotated[
        str | None, Option(help="Each replica's cache, such as 400K or 1.5M.")
    ] = None,
    block_size: Annotated[int | None, Option(min=1, help="Tokens per cache block.")] = None,
    checkpoint_tokens: Annotated[
        int | None, Option(min=0, help="A hybrid model's state size over its KV size per token.")
    ] = None,
    objective: Annotated[
        Literal["Throughput", "TTFT"], Option(case_sensitive=False, help="What must improve.")
    ] = _DEFAULTS.objective,
    window: Annotated[str, Option(help="What a decision looks at.")] = _DEFAULTS.window,
    min_dwell: Annotated[str, Option(help="The least time on.")] = _DEFAULTS.min_dwell,
    output_tokens: Annotated[
        int, Option(min=1, help="The length of replies that the log does not give.")
    ] = OUTPUT_TOKENS,
    trace_block_size: Annotated[
        int, Option(min=1, help="Tokens per hash id in a Mooncake trace.")
    ] = MOONCAKE_BLOCK_SIZE,
    as_json: Annotated[bool, Option("--json", help="Print everything as JSON.")] = False,
    report: Annotated[Path | None, Option(help="Write an HTML report with charts here.")] = None,
) -> None:
    """Show what caching would do for a trace or a request log."""
    question = Question(
        caching=_caching(objective, window, min_dwell),
        taxes=None if tax is None else Taxes(_share(tax), _share(tax)),
        replicas=replicas,
        cache_tokens=None if cache_tokens is None else _count(cache_tokens),
        block_size=block_size,
        checkpoint_tokens=checkpoint_tokens,
    )
    if bench:
        question = with_benchmark(question, bench)
    if report:
        check_writable(report)
        if report.resolve() in {path.resolve() for path in [*files, *([bench] if bench else [])]}:
            raise ConfigError(f"--report {report} would overwrite an input")

    console = Console(stderr=True)
    with Progress(console=console, transient=True, disable=not console.is_terminal) as progress:
        size = sum(path.stat().st_size for path in files if path.is_file())
        trace = Trace(
            files,
            prompter=_prompter(model) if model else None,
            mooncake_block_size=trace_block_size,
            output_tokens=output_tokens,
            advance=partial(progress.advance, progress.add_task("Replaying", total=size or None)),
        )
        analysis = analyze(trace, question)

    shown = as_report(analysis, ", ".join(path.name for path in files))
    if as_json:
        print(analysis.model_dump_json(indent=2))
    else:
        print_report(shown)
    if report:
        write_html(shown, report)


def _prompter(model: str) -> Prompter:
    from breakeven_core.hub import model_folder  # slow to import, and often not needed

    return Prompter(model_folder(model))


def _caching(objective: str, window: str, min_dwell: str) -> CachingSpec:
    given = {"objective": objective, "window": window, "minDwell": min_dwell}
    try:
        return CachingSpec.model_validate(given)
    except ValidationError:
        raise ConfigError("--window and --min-dwell must be like 90s, 5m or 1h30m") from None


def _share(text: str) -> float:
    found = re.fullmatch(f"{_NUMBER}(%?)\\s*", text)
    if not found or (not found[2] and float(found[1]) >= 1):
        raise ConfigError(f"--tax {text} must be a percentage or a share, such as 5% or 0.05")
    return float(found[1]) / (100 if found[2] else 1)


def _count(text: str) -> int:
    found = re.fullmatch(f"{_NUMBER}([kmb]?)\\s*", text.lower().replace("_", ""))
    if not found or (count := int(float(found[1]) * _SUFFIXES[found[2]])) < 16:
        raise ConfigError(f"--cache-tokens {text} must be 16 or more, such as 400K or 1.5M")
    return count
