"""The load generator: many requests at a set concurrency or on a schedule, and their summary.

async with Client("http://127.0.0.1:8000", "smollm") as client:
    requests = synthetic(64, prompt_tokens=2048, output_tokens=64, shared_tokens=1024, seed=1)
    print(summarize(await at_concurrency(client, requests, 8)))
"""

import asyncio
import time
from collections.abc import AsyncIterator, Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from breakeven_bench.client import Client, Message, Reply, Request
from breakeven_core.errors import BreakevenError

# Ordinary tokens in every real vocabulary.
TOKEN_IDS = range(1000, 30_000)


class LoadError(BreakevenError):
    """A request failed, so the run's figures would mislead."""


@dataclass(frozen=True, slots=True)
class Summary:
    requests: int
    seconds: float
    """From the first request to the last token."""
    prompt_tokens: int
    output_tokens: int
    hit_rate: float
    output_tokens_per_second: float
    ttft_mean: float
    ttft_p50: float
    ttft_p95: float
    tpot_p50: float | None


def synthetic(
    count: int,
    *,
    prompt_tokens: int,
    output_tokens: int,
    shared_tokens: int = 0,
    seed: int,
    prefixes: int = 1,
    prefix_seed: int = 0,
    token_ids: range = TOKEN_IDS,
) -> list[Request]:
    """Random ids. The first `shared_tokens` of each prompt depend only on `prefix_seed`."""

    def draw(stream: list[int], rows: int, length: int) -> list[list[int]]:
        ids = np.random.default_rng(stream).integers(
            token_ids.start, token_ids.stop, (rows, length)
        )
        return list(ids.tolist())

    starts = draw([0, prefix_seed], prefixes, shared_tokens)
    ends = draw([1, seed], count, prompt_tokens - shared_tokens)
    return [Request(starts[n % prefixes] + end, output_tokens) for n, end in enumerate(ends)]


async def at_concurrency(client: Client, requests: Iterable[Request], streams: int) -> list[Reply]:
    """Each of `streams` sends its next request as soon as its last has ended."""
    waiting = enumerate(requests)
    replies: dict[int, Reply] = {}

    async def stream() -> None:
        for number, request in waiting:
            replies[number] = await client.send(request)

    await asyncio.gather(*(stream() for _ in range(streams)))
    return [replies[number] for number in sorted(replies)]


async def on_schedule(client: Client, requests: Iterable[tuple[float, Request]]) -> list[Reply]:
    """Sends each request at its time, in seconds from now, however the server is coping."""
    start, sending = time.perf_counter(), []
    async with asyncio.TaskGroup() as group:
        for due, request in requests:
            await asyncio.sleep(start + due - time.perf_counter())
            sending.append(group.create_task(client.send(request)))
    return [task.result() for task in sending]


async def converse(
    client: Client, system: str, questions: Iterable[str], max_tokens: int
) -> AsyncIterator[Reply]:
    """One chat, in which every turn carries the real replies so far. It stops at a failure."""
    messages: list[Message] = [{"role": "system", "content": system}]
    for question in questions:
        messages.append({"role": "user", "content": question})
        reply = await client.send(Request(messages=messages, max_tokens=max_tokens))
        yield reply
        if reply.error:
            break
        messages.append({"role": "assistant", "content": reply.text})


def summarize(replies: Sequence[Reply]) -> Summary:
    if errors := [reply.error for reply in replies if reply.error]:
        raise LoadError(f"{len(errors)} of {len(replies)} requests failed; the first: {errors[0]}")
    seconds = max(r.ended_at for r in replies) - min(r.sent_at for r in replies)
    prompt_tokens = sum(reply.prompt_tokens for reply in replies)
    output_tokens = sum(reply.output_tokens for reply in replies)
    ttfts = [reply.ttft for reply in replies]
    tpots = [reply.tpot for reply in replies if reply.tpot is not None]
    return Summary(
        requests=len(replies),
        seconds=seconds,
        prompt_tokens=prompt_tokens,
        output_tokens=output_tokens,
        hit_rate=sum(reply.cached_tokens for reply in replies) / max(prompt_tokens, 1),
        output_tokens_per_second=output_tokens / seconds,
        ttft_mean=float(np.mean(ttfts)),
        ttft_p50=float(np.median(ttfts)),
        ttft_p95=float(np.percentile(ttfts, 95)),
        tpot_p50=float(np.median(tpots)) if tpots else None,
    )
