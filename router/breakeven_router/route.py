"""One model behind the router: its names, its tokenizer, and its engines as they come and go."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Collection, Iterable, Sequence

import aiohttp

from breakeven_core.errors import RequestError
from breakeven_core.fleet import Booking, Fleet, Job
from breakeven_core.prompts import Prompter
from breakeven_router.backlog import Backlog
from breakeven_router.defaults import MAX_QUEUED_PER_ENGINE
from breakeven_router.link import EngineLink
from breakeven_router.metrics import RouteMetrics
from breakeven_router.recording import TraceRecorder
from breakeven_router.study import Study
from breakeven_router.traffic import TrafficLog

_RETIRE_POLL_SECONDS = 0.25


class Route:
    def __init__(
        self,
        names: Sequence[str],
        prompter: Prompter,
        *,
        stall_seconds: float = 60,
        wait_seconds: float = 10,
        max_queued: int = MAX_QUEUED_PER_ENGINE,
        recorder: TraceRecorder | None = None,
    ) -> None:
        self.names = list(names)
        self.prompter = prompter
        self.stall_seconds = stall_seconds
        """How long a request may go without progress before it is given up."""
        self.wait_seconds = wait_seconds
        """How long a request waits for an engine. It bridges the gaps of a rollout."""
        self.links: dict[str, EngineLink] = {}
        self.fleet = Fleet()
        self.traffic = TrafficLog()
        self.study = Study(recorder)
        self.backlog = Backlog(self.links, max_queued)
        self.metrics = RouteMetrics(self.names[0], self.links, self.backlog)
        self._session: aiohttp.ClientSession | None = None
        self._followers: dict[EngineLink, asyncio.Task[None]] = {}
        self._changed = asyncio.Event()

    @property
    def ready_engines(self) -> list[str]:
        return [url for url, link in self.links.items() if link.ready]

    def set_engines(self, urls: Iterable[str]) -> None:
        """They may be down or loading. One that is dropped finishes its open requests."""
        wanted = dict.fromkeys(urls)
        for url in self.links.keys() - wanted:
            del self.links[url]
        for url in wanted:
            if url not in self.links:
                self.links[url] = EngineLink(url, self._changed.set, self.metrics.count_resync)
        self._follow_new_links()

    @contextlib.asynccontextmanager
    async def connected(self, session: aiohttp.ClientSession) -> AsyncIterator[None]:
        """Follows the engines while the block runs."""
        self._session = session
        self._follow_new_links()
        try:
            yield
        finally:
            self._session = None
            for task in self._followers.values():
                task.cancel()
            await asyncio.gather(*self._followers.values(), return_exceptions=True)
            await asyncio.to_thread(self.study.close)

    async def ready_links(
        self, deadline: float, avoid: Collection[EngineLink] = ()
    ) -> list[EngineLink]:
        """At least one, waiting until `deadline` for it."""
        while not (links := [x for x in self.links.values() if x.ready and x not in avoid]):
            self._changed.clear()
            try:
                await asyncio.wait_for(self._changed.wait(), deadline - time.monotonic())
            except TimeoutError:
                raise self.unavailable() from None
        return links

    def book(self, job: Job, links: Sequence[EngineLink]) -> tuple[EngineLink, Booking]:
        """Engines whose context is too short get the job only if all are, to refuse it."""
        now = time.monotonic()
        fitting = [link for link in links if job.prompt_tokens < link.replica.state.max_model_len]
        trusted = [link for link in fitting if link.shunned_until <= now]
        booking = self.fleet.book(job, [link.replica for link in trusted or fitting or links], now)
        return self.links[booking.replica.name], booking

    def unavailable(self) -> RequestError:
        problems = (f"{url} {link.problem}" for url, link in self.links.items() if link.problem)
        cause = next(problems, "none is known" if not self.links else "all refuse requests")
        return RequestError(
            f"no engine is ready for model {self.names[0]!r}: {cause}",
            status=503,
            code="no_engine_ready",
        )

    def _follow_new_links(self) -> None:
        for link in self.links.values():
            if self._session and link not in self._followers:
                self._followers[link] = asyncio.create_task(self._follow(link, self._session))

    async def _follow(self, link: EngineLink, session: aiohttp.ClientSession) -> None:
        try:
            async with asyncio.TaskGroup() as tasks:
                running = tasks.create_task(link.run(session))
                while self.links.get(link.url) is link or link.replica.open_requests:
                    await asyncio.sleep(_RETIRE_POLL_SECONDS)
                running.cancel()
        finally:
            del self._followers[link]
