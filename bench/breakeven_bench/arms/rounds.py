"""Runs the arms in paired rounds."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import msgspec

from breakeven_bench.arms.subjects import Subject
from breakeven_bench.arms.workload import Shape, Workload
from breakeven_bench.client import Client, Reply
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
    progress: Callable[[Sequence[int], int], None],
) -> dict[int, list[Round]]:
    """By concurrency. `progress` hears of each round as it starts. Round 0 only warms up."""
    every = sorted(set(settings.concurrency))
    shapes = {streams: workload.draw(streams * settings.requests_per_stream) for streams in every}
    rounds: dict[int, list[Round]] = {n: [{} for _ in range(settings.rounds)] for n in every}
    warm: Client | None = None

    async def run_arm(arm: str, together: Sequence[int]) -> list[Run]:
        nonlocal warm
        if subject.restarts and warm is not (client := await subject.client(caching=_caches(arm))):
            warm = client
            await run_arm("C" if _caches(arm) else arm, together)
        return [await _run(subject, workload, shapes[n], arm, n) for n in together]

    # Arms that are compared should be close in time, unless that takes more restarts.
    for together in [every] if subject.restarts else [[streams] for streams in every]:
        if not subject.restarts:
            progress(together, 0)
            for arm in ("A", "C"):
                await run_arm(arm, together)
        for number in range(1, settings.rounds + 1):
            progress(together, number)
            for arm in _ORDERS[number % 2]:
                for streams, run in zip(together, await run_arm(arm, together), strict=True):
                    rounds[streams][number - 1][arm] = run
    return rounds


def _caches(arm: str) -> bool:
    return arm in ("B", "C")


async def _run(
    subject: Subject, workload: Workload, shapes: Sequence[Shape], arm: str, streams: int
) -> Run:
    batch = workload.batch(shapes, reuse=arm == "C")
    client = await subject.client(caching=_caches(arm))
    summarize(await at_concurrency(client, batch.primers, streams))
    before = await subject.state()
    replies = await at_concurrency(client, batch.requests, streams)
    summary, after, counters = summarize(replies), await subject.state(), None
    if before and after and not subject.restarts:
        readings = map(msgspec.structs.astuple, (after.counters, before.counters))
        counters = EngineCounters(*map(operator.sub, *readings))
    return Run(replies, summary, counters)
