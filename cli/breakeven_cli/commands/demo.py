"""`breakeven demo`."""

from pathlib import Path
from typing import Annotated

from typer import Option


def run(
    file: Annotated[
        Path | None,
        Option("--file", "-f", help="A manifest with one ServedModel. By default, SmolLM2-135M."),
    ] = None,
    port: Annotated[int, Option(min=0, max=65535, help="By default, any free one.")] = 0,
) -> None:
    """Watch caching turn itself off under unique documents, and on again under conversations."""
    from breakeven_cli.work.demo import DEFAULT_MANIFEST, demonstrate

    demonstrate(file or DEFAULT_MANIFEST, port)
