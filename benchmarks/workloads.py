"""The measurements of the engine benchmarks. Each takes a server and a seed, and gives a figure.

Every server gets the same requests for the same seed. Different seeds share no prefix.
"""

import itertools
import random
import re
import statistics
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from functools import partial

from breakeven_bench.client import Client, Request
from breakeven_bench.load import Summary, at_concurrency, summarize, synthetic

_WORDS = re.findall(r"[a-z]{3,}", f"{re.__doc__} {random.__doc__}")
seeds = itertools.count(1)


@dataclass(frozen=True)
class Work:
    name: str
    unit: str
    measure: Callable[[Client, int], Awaitable[float]]

    def advantage(self, ours: float, theirs: float) -> float:
        return theirs / ours if self.unit == "ms" else ours / theirs


async def table(title: str, clients: dict[str, Client], works: list[Work], rounds: int) -> None:
    """Prints each server's median. With two servers, also how many times better the first is."""
    columns = [title, *clients, *["Advantage"] * (len(clients) - 1)]
    print(f"\n| {' | '.join(columns)} |\n{'|---' * len(columns)}|")
    for work in works:
        runs = [
            [await work.measure(client, seed) for client in clients.values()]
            for seed in itertools.islice(seeds, rounds)
        ]
        ours, *others = figures = [statistics.median(run) for run in zip(*runs, strict=True)]
        cells = [f"{figure:,.1f}" for figure in figures]
        cells += [f"{work.advantage(ours, theirs):.2f}×" for theirs in others]
        print(f"| {work.name}, {work.unit} | {' | '.join(cells)} |", flush=True)


async def burst(
    client: Client,
    seed: int,
    streams: int,
    prompt: int,
    output: int,
    *,
    shared: int = 0,
    prefixes: int = 1,
    **sampling: float,
) -> Summary:
    """`streams` requests at once. Their shared prefixes are cached first."""
    draw = partial(
        synthetic, prompt_tokens=prompt, shared_tokens=shared, prefixes=prefixes, prefix_seed=seed
    )
    if shared:
        await at_concurrency(client, draw(2 * prefixes, output_tokens=1, seed=2 * seed), 1)
    requests = draw(streams, output_tokens=output, seed=2 * seed + 1)
    requests = [replace(request, extra=sampling) for request in requests]
    return summarize(await at_concurrency(client, requests, streams))


def throughput(name: str, streams: int, prompt: int, output: int, **options: float) -> Work:
    """Output tokens over the whole time, prefill included."""

    async def measure(client: Client, seed: int) -> float:
        summary = await burst(client, seed, streams, prompt, output, **options)
        return summary.output_tokens_per_second

    return Work(name, "tok/s", measure)


def decode(name: str, streams: int, prompt: int, output: int, **options: float) -> Work:
    """The streams over their median time per output token."""

    async def measure(client: Client, seed: int) -> float:
        return streams / (await burst(client, seed, streams, prompt, output, **options)).tpot_p50

    return Work(name, "tok/s", measure)


def first_token(name: str, prompt: int, shared: int = 0, requests: int = 9) -> Work:
    """The median of requests sent one by one. With `shared`, two go first to warm the cache."""

    async def measure(client: Client, seed: int) -> float:
        warming = 2 * bool(shared)
        sizes = {"prompt_tokens": prompt, "output_tokens": 1, "shared_tokens": shared}
        drawn = synthetic(requests + warming, **sizes, seed=seed, prefix_seed=seed)
        return summarize((await at_concurrency(client, drawn, 1))[warming:]).ttft_p50 * 1000

    return Work(name, "ms", measure)


def chat(name: str, conversations: int = 3, turns: int = 8) -> Work:
    """Mean TTFT under one system prompt of about 400 tokens, with turns of about 130.

    Random weights write no usable text, so the history holds scripted replies instead.
    """

    async def measure(client: Client, seed: int) -> float:
        rng, ttfts = random.Random(seed), []

        def says(role: str, words: int) -> dict[str, str]:
            return {"role": role, "content": " ".join(rng.choices(_WORDS, k=words))}

        system = says("system", 390)
        for _ in range(conversations):
            messages = [system]
            for _ in range(turns):
                messages.append(says("user", 56))
                reply = await client.send(Request(messages=messages, max_tokens=4))
                ttfts.append(summarize([reply]).ttft_mean)
                messages.append(says("assistant", 62))
        return statistics.mean(ttfts) * 1000

    return Work(name, "ms", measure)
