"""`breakeven demo`: the product of `breakeven up`, under traffic that makes it decide twice."""

import asyncio
import logging
import shlex
import sys
import time
from collections.abc import Awaitable, Callable, Sequence
from pathlib import Path

from rich.console import Console

from breakeven_bench.client import Client, Reply, Request
from breakeven_bench.load import LoadError, converse, summarize
from breakeven_cli import demo_traffic
from breakeven_cli.local.backend import LocalBackend
from breakeven_cli.local.host import Host
from breakeven_core import serving
from breakeven_core.decision import percent
from breakeven_core.errors import ConfigError
from breakeven_core.manifest import read_models
from breakeven_core.resources import CachingStatus, duration_seconds
from breakeven_router.keys import ApiKeys

DEFAULT_MANIFEST = Path(__file__).with_name("demo.yaml")
_ROW = "{:>5}  {:<13}  {:>8}  {:>8}  {:>7}  {:>10}  {:>8}  {}"
_ROW_SECONDS = 2
_STREAMS = 2
# A fast machine would otherwise use up the documents before a window has passed.
_LEAST_SECONDS_PER_SEND = 0.4
_GRACE_SECONDS = 45
_REQUESTS_AFTER_ON = 24
_LONGEST_WAIT_SECONDS = 30


def demonstrate(file: Path, port: int) -> None:
    model, *others = read_models(file)
    spec, caching = model.spec, model.spec.caching
    wait = max(duration_seconds(caching.window), duration_seconds(caching.min_dwell))
    if others or caching.mode != "Auto" or spec.paused or not spec.replicas:
        raise ConfigError(f"{file}: the demo needs one running ServedModel in caching mode Auto")
    if wait > _LONGEST_WAIT_SECONDS:
        raise ConfigError(
            f"{file}: the demo needs spec.caching.window and minDwell of "
            f"{_LONGEST_WAIT_SECONDS}s or less, as in {DEFAULT_MANIFEST}"
        )
    for package in ("core", "router"):  # the table says what they would
        logging.getLogger(f"breakeven_{package}").setLevel(logging.WARNING)
    console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
    console.print(f"Starting a router and {spec.replicas} engines on {spec.model}.")
    with serving.listen("127.0.0.1", port) as listener:
        host = Host([model], listener, ApiKeys())
        demo = _Demo(host.backends[0], console, wait + _GRACE_SECONDS)
        if not host.serve(lambda: demo.show(host.url)):
            raise LoadError("the demo was stopped before its end")
    program = sys.argv[0] if Path(sys.argv[0]).name == "breakeven" else "breakeven"
    console.print("\nTo keep serving this model, with the OpenAI API at http://127.0.0.1:8000/v1:")
    console.print(f"  {shlex.join([program, 'up', '-f', str(file)])}", style="bold")


class _Demo:
    def __init__(self, backend: LocalBackend, console: Console, patience: float) -> None:
        self._backend, self._console, self._patience = backend, console, patience
        self._replies: list[Reply] = []
        self._shown = 0
        self._start = 0.0

    @property
    def _status(self) -> CachingStatus:
        assert self._backend.caching
        return self._backend.caching

    async def show(self, url: str) -> bool:
        documents, conversations = demo_traffic.documents(), demo_traffic.conversations()
        self._start = time.perf_counter()
        async with Client(url, self._backend.model.metadata.name) as client:

            async def complete() -> None:
                if (document := next(documents, None)) is None:
                    raise LoadError("the documents ran out before caching turned off")
                self._replies.append(await client.send(Request(document, max_tokens=4)))

            async def chat() -> None:
                turns = converse(client, demo_traffic.SYSTEM_PROMPT, next(conversations), 12)
                async for reply in turns:
                    self._replies.append(reply)

            self._heading("Unique documents: nothing can hit, so caching only costs its tax.")
            await self._drive("documents", complete, until_caching=False)
            sent = len(self._replies)
            self._heading("Conversations under one system prompt: hits are counted while off.")
            turned_on = await self._drive("conversations", chat, until_caching=True)
        self._summarize(sent, turned_on)
        return True

    async def _drive(
        self, traffic: str, send: Callable[[], Awaitable[None]], *, until_caching: bool
    ) -> float:
        """Sends until caching flips, and for a while after it turns on. Returns when it did."""
        ended = False

        async def stream() -> None:
            while not ended:
                await asyncio.gather(send(), asyncio.sleep(_LEAST_SECONDS_PER_SEND))

        mode = "on" if until_caching else "off"
        async with asyncio.TaskGroup() as streams:
            for _ in range(_STREAMS):
                streams.create_task(stream())
            deadline = time.perf_counter() + self._patience
            await self._watch(
                traffic,
                lambda: self._status.enabled == until_caching or time.perf_counter() > deadline,
            )
            if self._status.enabled != until_caching:
                raise LoadError(f"caching did not turn {mode}: {self._status.message}")
            flipped = time.perf_counter()
            self._console.print(f"Caching turned {mode}: {self._status.message}.", style="bold")
            if until_caching:
                enough = len(self._replies) + _REQUESTS_AFTER_ON
                await self._watch(traffic, lambda: len(self._replies) >= enough)
            ended = True
        return flipped

    async def _watch(self, traffic: str, done: Callable[[], bool]) -> None:
        next_row = time.perf_counter() + _ROW_SECONDS
        while not done():
            await asyncio.sleep(0.05)
            if time.perf_counter() > next_row and self._replies[self._shown :]:
                self._row(traffic)
                next_row = time.perf_counter() + _ROW_SECONDS
        self._row(traffic)

    def _heading(self, text: str) -> None:
        self._shown = len(self._replies)
        self._console.print(f"\n{text}")
        names = ("Time", "Traffic", "Requests", "Hit rate", "Tax", "Break-even", "TTFT", "Caching")
        self._console.print(_ROW.format(*names), style="bold")

    def _row(self, traffic: str) -> None:
        latest, self._shown = self._replies[self._shown :], len(self._replies)
        status = self._status
        shares = (status.hit_rate, status.tax, status.break_even_hit_rate)
        row = _ROW.format(
            f"{time.perf_counter() - self._start:.0f} s",
            traffic,
            len(self._replies),
            *("-" if share is None else percent(share) for share in shares),
            _median_ttft(latest),
            "on" if status.enabled else "off",
        )
        self._console.print(row, style="green" if status.enabled else "yellow")

    def _summarize(self, documents: int, turned_on: float) -> None:
        total = summarize(self._replies)
        chats = self._replies[documents:]
        while_off = [reply for reply in chats if reply.sent_at < turned_on]
        while_on = [reply for reply in chats if reply.sent_at >= turned_on]
        self._console.print(
            f"\n{total.requests} requests in {total.seconds:.0f} s, and none failed.\n"
            f"Caching turned itself off after {documents} documents, and on again after "
            f"{len(while_off)} conversation turns.\n"
            f"Median TTFT in conversations: {_median_ttft(while_off)} off, "
            f"{_median_ttft(while_on)} on, with {percent(summarize(while_on).hit_rate)} "
            "of prompt tokens from the cache."
        )


def _median_ttft(replies: Sequence[Reply]) -> str:
    """Raises if one of them failed."""
    return f"{summarize(replies).ttft_p50 * 1000:.0f} ms" if replies else "-"
