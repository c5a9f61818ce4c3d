"""Runs the arms in paired rounds."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import msgspec

from breakeven_bench.arms.subjects import Subject
from breakeven_bench.arms.workload import Shape, Workload
from breakeven_bench.client import Reply
from breakeven_bench.load import Summary, at_concurrency, summarize
from breakeven_core.benchmark import BenchSettings
from breakeven_core.protocol import EngineCounters

# The two off arms enclose the others, so a steady drift cancels out of the tax and shows in the
# control. The arms between them take turns at going first.
_ORDERS = (("A", "B", "C", "control"), ("A", "C", "B", "control"))
ARMS = _ORDERS[0]


@dataclass(frozen=True, slots=True)
class Run:
    """One arm of one round."""

    replies: Sequence[Reply]
    summary: Summary
    counters: EngineCounters | None
    """What the engine counted meanwhile."""


Round = dict[str, Run]


async def run_rounds(
    subject: Subject,
    workload: Workload,
    settings: BenchSettings,
    streams: int,
    progress: Callable[[int], None],
) -> list[Round]:
    """`progress` hears the number of each round as it starts. Round 0 only warms up."""
    shapes = workload.draw(streams * settings.requests_per_stream)
    progress(0)
    for arm in ("A", "C"):
        await _run(subject, workload, shapes, arm, streams)
    rounds = []
    for number in range(1, settings.rounds + 1):
        progress(number)
        order = _ORDERS[number % 2]
        rounds.append({arm: await _run(subject, workload, shapes, arm, streams) for arm in order})
    return rounds


async def _run(
    subject: Subject, workload: Workload, shapes: Sequence[Shape], arm: str, streams: int
) -> Run:
    batch = workload.batch(shapes, reuse=arm == "C")
    client = await subject.client(caching=arm in ("B", "C"))
    summarize(await at_concurrency(client, batch.primers, streams))
    before = await subject.state()
    replies = await at_concurrency(client, batch.requests, streams)
    summary, after, counters = summarize(replies), await subject.state(), None
    if before and after:
        readings = map(msgspec.structs.astuple, (after.counters, before.counters))
        counters = EngineCounters(*map(operator.sub, *readings))
    return Run(replies, summary, counters)
