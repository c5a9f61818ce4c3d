"""The work of `breakeven analyze`: files are replayed under a progress bar."""

from functools import partial
from pathlib import Path

from pydantic import ValidationError
from rich.console import Console
from rich.progress import Progress

from breakeven_bench.analysis.deployment import Question
from breakeven_bench.analysis.replay import analyze
from breakeven_bench.analysis.result import Analysis
from breakeven_bench.traces import Trace
from breakeven_core.errors import ConfigError
from breakeven_core.prompts import Prompter
from breakeven_core.resources import CachingSpec


def caching_spec(objective: str | None, window: str | None, min_dwell: str | None) -> CachingSpec:
    flags = {"objective": objective, "window": window, "minDwell": min_dwell}
    try:
        return CachingSpec.model_validate({k: v for k, v in flags.items() if v is not None})
    except ValidationError:
        raise ConfigError("--window and --min-dwell must be like 90s, 5m or 1h30m") from None


def analyze_files(
    files: list[Path], question: Question, model: str | None, block_size: int, output_tokens: int
) -> Analysis:
    console = Console(stderr=True)
    with Progress(console=console, transient=True, disable=not console.is_terminal) as progress:
        size = sum(path.stat().st_size for path in files if path.is_file())
        trace = Trace(
            files,
            prompter=_prompter(model) if model else None,
            mooncake_block_size=block_size,
            output_tokens=output_tokens,
            advance=partial(progress.advance, progress.add_task("Replaying", total=size or None)),
        )
        return analyze(trace, question)


def _prompter(model: str) -> Prompter:
    from breakeven_core.hub import model_folder  # slow to import, and often not needed

    return Prompter(model_folder(model))
