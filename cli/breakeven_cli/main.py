"""The entry point.

Only the command that is asked for is imported. Its module declares the flags, and imports what does
the work inside `run`, so that `--help` is quick.
"""

import importlib
import logging
import os
import signal
import sys

import typer

from breakeven_core.errors import BreakevenError

COMMANDS = {
    "up": "Serve a file's ServedModels on this machine.",
    "status": "Show each model's hit rate, tax and decision.",
    "demo": "Watch caching turn itself off and on under real traffic.",
    "bench": "Measure what prefix caching costs and saves.",
    "analyze": "Show what caching would do for a trace or a request log.",
    "engine": "Run one engine.",
    "adapter": "Make a running vLLM one of the engines.",
    "router": "Run one router in front of engines.",
    "operator": "Run the Kubernetes operator.",
}


def main() -> None:
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    # transformers imports torch wherever it finds it, which costs seconds and 200 MB. Only the
    # engine's worker process needs it.
    sys.modules["torch"] = None  # type: ignore[assignment]
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell ignores it for `command &`
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    for package in ("core", "engine", "router", "operator", "bench", "cli"):
        logging.getLogger(f"breakeven_{package}").setLevel(logging.INFO)

    app = typer.Typer(
        help="LLM serving that measures whether prefix caching pays.",
        no_args_is_help=True,
        add_completion=False,
        rich_markup_mode=None,  # rich would take a third of the time of `--help`
        pretty_exceptions_enable=False,  # its tracebacks print locals, which may be prompts
    )
    for name, summary in COMMANDS.items():
        if sys.argv[1:2] == [name]:
            command = importlib.import_module(f"breakeven_cli.commands.{name}")
            app.command(name, help=command.run.__doc__ or summary)(command.run)
        else:
            app.command(name, help=summary)(lambda: None)
    try:
        app(prog_name="breakeven")
    except BreakevenError as error:
        sys.exit(f"error: {error}")
