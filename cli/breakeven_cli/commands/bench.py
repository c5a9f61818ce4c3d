"""`breakeven bench`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from breakeven_cli.flags import settings_flags
from breakeven_core.benchmark import BenchSettings


@settings_flags(BenchSettings)
def run(
    settings: BenchSettings,
    file: Annotated[
        Path | None, Option("--file", "-f", help="A manifest. One of its engines is started.")
    ] = None,
    model: Annotated[
        str | None, Option(help="The model's name, in a file of several or on the two servers.")
    ] = None,
    trace: Annotated[
        Path | None, Option(help="Take lengths and reuse from a file that `analyze` reads.")
    ] = None,
    off_url: Annotated[
        str | None, Option(help="In place of --file: any OpenAI-compatible server, caching off.")
    ] = None,
    on_url: Annotated[str | None, Option(help="The same server, caching on.")] = None,
    cache_tokens: Annotated[
        int | None, Option(min=0, help="The capacity of --on-url's cache, which is filled first.")
    ] = None,
    as_json: Annotated[bool, Option("--json", help="Print everything as JSON.")] = False,
    report: Annotated[Path | None, Option(help="Write an HTML report with charts here.")] = None,
    summary: Annotated[Path | None, Option(help="Write the results as short JSON here.")] = None,
) -> None:
    """Measure the tax and the benefit of prefix caching, and the hit rate at which it pays."""
    from breakeven_bench.report import check_writable
    from breakeven_cli.work.bench import measure, show

    for path in filter(None, (report, summary)):
        check_writable(path)
    findings = measure(settings, file, model, trace, off_url, on_url, cache_tokens)
    show(findings, as_json, report, summary)
