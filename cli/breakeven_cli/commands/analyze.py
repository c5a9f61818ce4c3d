"""`breakeven analyze`."""

import re
from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from breakeven_bench.defaults import MOONCAKE_BLOCK_SIZE, MOST_REPLICAS, OUTPUT_TOKENS
from breakeven_core.errors import ConfigError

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
        Literal["Throughput", "TTFT"] | None,
        Option(case_sensitive=False, help="What must improve, as in spec.caching."),
    ] = None,
    window: Annotated[
        str | None, Option(help="What a decision looks at, as in spec.caching.")
    ] = None,
    min_dwell: Annotated[str | None, Option(help="The least time on, as in spec.caching.")] = None,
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
    from breakeven_bench.analysis.deployment import Question, with_benchmark
    from breakeven_bench.analysis.report import as_report
    from breakeven_bench.report import check_writable, print_report, write_html
    from breakeven_cli.work.analyze import analyze_files, caching_spec
    from breakeven_core.decision import Taxes

    question = Question(
        caching=caching_spec(objective, window, min_dwell),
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

    analysis = analyze_files(files, question, model, trace_block_size, output_tokens)
    shown = as_report(analysis, ", ".join(path.name for path in files))
    if as_json:
        print(analysis.model_dump_json(indent=2))
    else:
        print_report(shown)
    if report:
        write_html(shown, report)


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
