"""The work of `breakeven bench`: it chooses the subject, measures it and writes the findings."""

import contextlib
import json
import logging
import os
from collections.abc import AsyncIterator, Sequence
from pathlib import Path

import msgspec
import uvloop

from breakeven_bench.arms.prices import measure_cost
from breakeven_bench.arms.report import as_report
from breakeven_bench.arms.results import Findings, find
from breakeven_bench.arms.rounds import run_rounds
from breakeven_bench.arms.subjects import ServerPair, Subject
from breakeven_bench.arms.workload import Workload, synthetic_shape, traced_shapes
from breakeven_bench.client import Client
from breakeven_bench.load import TOKEN_IDS, at_concurrency, summarize
from breakeven_bench.report import print_report, write_html
from breakeven_bench.traces import Trace
from breakeven_cli.local.subject import FILL_STREAMS, local_subject
from breakeven_core.benchmark import BenchSettings
from breakeven_core.errors import ConfigError
from breakeven_core.hub import model_folder
from breakeven_core.manifest import read_models
from breakeven_core.prompts import Prompter
from breakeven_core.protocol import API_KEY_VARIABLE
from breakeven_core.resources import ServedModel
from breakeven_core.urls import api_root

log = logging.getLogger(__name__)


def measure(
    settings: BenchSettings,
    file: Path | None,
    model: str | None,
    trace: Path | None,
    off_url: str | None,
    on_url: str | None,
    cache_tokens: int | None,
) -> Findings:
    shapes = [] if trace else [synthetic_shape(settings)]
    if file and not (off_url or on_url) and cache_tokens is None:
        served = _chosen(file, model)
        model, folder = served.metadata.name, model_folder(served.spec.model, served.spec.revision)
        if trace:
            shapes = traced_shapes(Trace([trace], prompter=Prompter(folder)))
        workload = Workload(shapes, _token_ids(folder))
        subject = local_subject(served, workload)
    elif not file and off_url and on_url and model and cache_tokens is not None:
        if api_root(off_url) == api_root(on_url):
            raise ConfigError("--off-url and --on-url are one server, which would show no tax")
        workload = Workload(traced_shapes(Trace([trace])) if trace else shapes)
        subject = _server_pair(off_url, on_url, model, workload, cache_tokens)
    else:
        raise ConfigError("give --file, or else --off-url, --on-url, --model and --cache-tokens")

    return uvloop.run(_measure(subject, workload, settings, model, trace))


def show(findings: Findings, as_json: bool, report: Path | None, summary: Path | None) -> None:
    if as_json:
        print(findings.model_dump_json(indent=2))
    else:
        print_report(as_report(findings))
    if report:
        write_html(as_report(findings), report)
    if summary:
        try:
            summary.write_text(findings.summary().model_dump_json(exclude_none=True), "utf-8")
        except OSError as error:
            raise ConfigError(f"cannot write the summary to {summary}: {error.strerror}") from None


async def _measure(
    running: contextlib.AbstractAsyncContextManager[Subject],
    workload: Workload,
    settings: BenchSettings,
    model: str,
    trace: Path | None,
) -> Findings:
    def progress(together: Sequence[int], number: int) -> None:
        step = f"round {number} of {settings.rounds}" if number else "warming up"
        log.info("concurrency %s: %s", ", ".join(map(str, together)), step)

    async with running as subject:
        if state := await subject.state():
            workload.fit(state)
        measured = await run_rounds(subject, workload, settings, progress)
        state, name = await subject.state(), trace.name if trace else None
        if state and subject.restarts:
            cost = await measure_cost(await subject.client(caching=False), workload, max(measured))
            state = msgspec.structs.replace(state, cost=cost)
        return find(measured, state, model=model, settings=settings, trace=name)


def _chosen(file: Path, name: str | None) -> ServedModel:
    models = read_models(file)
    matching = [model for model in models if name is None or name in model.names]
    if len(matching) != 1:
        names = ", ".join(model.metadata.name for model in models)
        raise ConfigError(f"choose one of the models in {file} with --model: {names}")
    return matching[0]


def _token_ids(folder: Path) -> range:
    """Special tokens sit at the ends of a vocabulary."""
    try:
        config = json.loads((folder / "config.json").read_bytes())
        size = int(config.get("text_config", config)["vocab_size"])
    except (ValueError, KeyError, TypeError, AttributeError):
        return TOKEN_IDS  # the engine says what is wrong with the config
    return range(min(TOKEN_IDS.start, size // 8), min(TOKEN_IDS.stop, size * 7 // 8))


@contextlib.asynccontextmanager
async def _server_pair(
    off_url: str, on_url: str, model: str, workload: Workload, cache_tokens: int
) -> AsyncIterator[Subject]:
    key = os.environ.get(API_KEY_VARIABLE, "").strip()
    async with Client(off_url, model, key) as off, Client(on_url, model, key) as on:
        if cache_tokens:
            log.info("filling the cache with %d tokens", cache_tokens)
            summarize(await at_concurrency(on, workload.filler(cache_tokens), FILL_STREAMS))
        yield ServerPair(off, on)
