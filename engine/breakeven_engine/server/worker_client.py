"""Starts the worker process and talks to it."""

import asyncio
import contextlib
import logging
import os
import socket
import subprocess
import sys
from collections import deque
from collections.abc import AsyncIterator, Iterator

import msgspec

from breakeven_core.errors import BreakevenError, ModelError, RequestError
from breakeven_core.protocol import CacheEvent, EngineState
from breakeven_engine import messages
from breakeven_engine.messages import LENGTH, Command, Launch, Ready, Report
from breakeven_engine.server.generation import Generation
from breakeven_engine.server.watchdog import Watchdog, longest_step

log = logging.getLogger(__name__)

_HUNG = "the engine's step loop has stopped answering"
# A subscriber that falls this many events behind is cut off, and starts again from a snapshot.
_MOST_UNSENT_EVENTS = 1024
_WORKER_ENVIRONMENT = {
    # By default a waiting OpenMP thread spins for milliseconds. On shared cores that starves the
    # thread that it waits for, and steps take several times as long.
    "GOMP_SPINCOUNT": "5000",
    # Or glibc hands a step's tensors back to the kernel, and the next step faults them in again.
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(256 << 20),
    # oneDNN and torch keep the code for each shape of product. Their 1,024 take over 500 MiB.
    "ONEDNN_PRIMITIVE_CACHE_CAPACITY": "256",
    "LRU_CACHE_CAPACITY": "256",
}


Events = asyncio.Queue[bytes | None]


class WorkerClient:
    ready: Ready
    state: EngineState

    def __init__(
        self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, pid: int
    ) -> None:
        self.loaded = asyncio.Event()
        self._reader, self._writer = reader, writer
        self._generations: dict[int, Generation] = {}
        self._subscribers: set[Events] = set()
        self._joining: set[Events] = set()
        self._switches: deque[asyncio.Event] = deque()
        self._pid = pid
        self._watchdog = Watchdog()
        self._sequence = 0

    @classmethod
    @contextlib.asynccontextmanager
    async def start(cls, launch: Launch) -> AsyncIterator["WorkerClient"]:
        ours, theirs = socket.socketpair()
        arguments = [str(theirs.fileno()), msgspec.json.encode(launch).decode()]
        with theirs:
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", "breakeven_engine.worker", *arguments],
                stdin=subprocess.DEVNULL,
                env=_WORKER_ENVIRONMENT | dict(os.environ),
                pass_fds=[theirs.fileno()],
                process_group=0,  # Ctrl-C and SIGTERM are the server's to handle
            )
        try:
            reader, writer = await asyncio.open_connection(sock=ours)
            with contextlib.closing(writer):
                yield cls(reader, writer, process.pid)
        finally:
            process.kill()
            process.wait()

    def require_alive(self) -> None:
        if self._watchdog.hung:
            raise RequestError(_HUNG, status=503)

    async def listen(self) -> None:
        """Runs until the worker is gone, and raises the cause."""
        decoder = msgspec.msgpack.Decoder(Report)
        try:
            while True:
                (length,) = LENGTH.unpack(await self._reader.readexactly(LENGTH.size))
                self._watchdog.heard()
                self._handle(decoder.decode(await self._reader.readexactly(length)))
        except (asyncio.IncompleteReadError, ConnectionError):
            raise BreakevenError(
                "the model's process died; unless it gave a cause above, it ran out of memory"
            ) from None
        finally:
            self._fail_all("the engine stopped before the reply was complete")

    async def beat(self) -> None:
        """Keeps events going during a long step, in which the worker says nothing.

        If that is no step but a hang, all who wait for the worker are let go.
        """
        import psutil  # of the engine extra, whose absence the command explains

        await self.loaded.wait()
        process = psutil.Process(self._pid)
        while True:
            sequence = self._sequence
            await asyncio.sleep(1)
            if sequence != self._sequence or self._watchdog.hung:
                continue
            lengths = [generation.longest for generation in self._generations.values()]
            self._watchdog.tick(
                runnable=process.status() in (psutil.STATUS_RUNNING, psutil.STATUS_DISK_SLEEP),
                cpu_seconds=sum(process.cpu_times()[:2]),
                longest_step=longest_step(self.state.cost, self.ready.step_tokens, lengths),
            )
            if self._watchdog.hung:
                log.error("%s; /healthz fails until it goes on", _HUNG)
                self._fail_all(_HUNG)
                self.end_subscriptions()
            else:
                self._publish(messages.Changed(self.state))

    @contextlib.contextmanager
    def generate(self, requests: list[messages.Submit]) -> Iterator[Generation]:
        """Leaving the block early, as when the client hangs up, stops the work."""
        self.require_alive()
        generation = Generation(requests, self._send)
        for request in requests:
            self._generations[request.id] = generation
            self._send(request)
        try:
            yield generation
        finally:
            for index, request in enumerate(requests):
                del self._generations[request.id]
                generation.end(index)

    async def set_caching(self, enabled: bool, fill: bool) -> EngineState:
        await self.ask(messages.SetCaching(enabled, fill))
        return self.state

    async def ask(self, command: Command) -> None:
        """Sends a command that `Switched` answers, and waits for that."""
        self.require_alive()
        switched = asyncio.Event()
        self._switches.append(switched)
        self._send(command)
        await switched.wait()
        self.require_alive()

    @contextlib.contextmanager
    def subscribe(self) -> Iterator[Events]:
        """Encoded `CacheEvent`s, a snapshot first. None means that the subscription is over."""
        events = Events()
        self._joining.add(events)
        self._send(messages.SendSnapshot())
        try:
            yield events
        finally:
            self._joining.discard(events)
            self._subscribers.discard(events)

    def end_subscriptions(self) -> None:
        for events in (*self._subscribers, *self._joining):
            events.put_nowait(None)

    def _fail_all(self, cause: str) -> None:
        for generation in self._generations.values():
            generation.fail(cause)
        for switched in self._switches:
            switched.set()

    def _send(self, command: Command) -> None:
        if not self._writer.is_closing():
            self._writer.write(messages.framed(command))

    def _handle(self, report: Report) -> None:
        match report:
            case messages.Outputs():
                for output in report.outputs:
                    if generation := self._generations.get(output.id):
                        generation.put(output)
            case messages.Changed():
                self._publish(report)
            case messages.Switched():
                self._switches.popleft().set()
            case Ready():
                self.ready = report
                self.loaded.set()
            case messages.Failed():
                raise ModelError(report.message)

    def _publish(self, changed: messages.Changed) -> None:
        self.state = changed.state
        self._sequence += not changed.requested
        audience = list(self._joining if changed.requested else self._subscribers)
        if changed.requested:
            self._subscribers.update(audience)
            self._joining.clear()
        event = CacheEvent(
            *(self._sequence, changed.state, changed.snapshot),
            *(changed.stored, changed.removed, changed.tiers),
        )
        data = msgspec.msgpack.encode(event) if audience else None
        for events in audience:
            behind = events.qsize() >= _MOST_UNSENT_EVENTS
            events.put_nowait(None if behind else data)
            if behind:
                self._subscribers.remove(events)
