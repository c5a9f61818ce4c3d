"""Starts the worker process and talks to it."""

import asyncio
import contextlib
import socket
import subprocess
import sys
import time
from collections import deque
from collections.abc import AsyncIterator, Iterator

import msgspec

from breakeven_core.errors import BreakevenError, ModelError, RequestError
from breakeven_core.protocol import CacheEvent, EngineState
from breakeven_engine import messages
from breakeven_engine.messages import LENGTH, Command, Launch, Output, Ready, Report

# The worker reports after every step. No step takes this long, even on a small CPU.
_HUNG_SECONDS = 300
# A subscriber that falls this many events behind is cut off, and starts again from a snapshot.
_MOST_UNSENT_EVENTS = 1024


class Generation:
    """One request's outputs, as they arrive."""

    def __init__(self) -> None:
        self._outputs: list[Output] = []
        self._arrived = asyncio.Event()
        self._failed = False
        self.finished = False
        self.kept_tokens: int | None = None
        """Set by a reader that stops early on purpose."""

    def put(self, output: Output) -> None:
        self._outputs.append(output)
        self.finished = output.finish_reason is not None
        self._arrived.set()

    def fail(self) -> None:
        self._failed = True
        self._arrived.set()

    async def next_outputs(self) -> list[Output]:
        """All that has arrived, so that a slow client gets fewer and larger chunks."""
        await self._arrived.wait()
        if self._failed:
            raise RequestError("the engine stopped before the reply was complete", status=503)
        self._arrived.clear()
        outputs, self._outputs = self._outputs, []
        return outputs


Events = asyncio.Queue[bytes | None]


class WorkerClient:
    ready: Ready
    state: EngineState

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self.loaded = asyncio.Event()
        self._reader, self._writer = reader, writer
        self._generations: dict[int, Generation] = {}
        self._subscribers: set[Events] = set()
        self._joining: set[Events] = set()
        self._switches: deque[asyncio.Event] = deque()
        self._last_report = time.monotonic()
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
                pass_fds=[theirs.fileno()],
                process_group=0,  # Ctrl-C and SIGTERM are the server's to handle
            )
        try:
            reader, writer = await asyncio.open_connection(sock=ours)
            with contextlib.closing(writer):
                yield cls(reader, writer)
        finally:
            process.kill()
            process.wait()

    @property
    def hung(self) -> bool:
        return self.loaded.is_set() and time.monotonic() - self._last_report > _HUNG_SECONDS

    @property
    def open_requests(self) -> int:
        return len(self._generations)

    async def listen(self) -> None:
        """Runs until the worker is gone, and raises the cause."""
        decoder = msgspec.msgpack.Decoder(Report)
        try:
            while True:
                (length,) = LENGTH.unpack(await self._reader.readexactly(LENGTH.size))
                self._handle(decoder.decode(await self._reader.readexactly(length)))
                self._last_report = time.monotonic()
        except (asyncio.IncompleteReadError, ConnectionError):
            raise BreakevenError(
                "the model's process died; unless it gave a cause above, it ran out of memory"
            ) from None
        finally:
            for generation in self._generations.values():
                generation.fail()

    async def beat(self) -> None:
        """Keeps events going during a long step, in which the worker says nothing."""
        await self.loaded.wait()
        while True:
            sequence = self._sequence
            await asyncio.sleep(1)
            if sequence == self._sequence:
                self._publish(messages.Changed(self.state))

    @contextlib.contextmanager
    def generate(self, request: messages.Submit) -> Iterator[Generation]:
        """Leaving the block early, as when the client hangs up, stops the work."""
        generation = self._generations[request.id] = Generation()
        self._send(request)
        try:
            yield generation
        finally:
            del self._generations[request.id]
            if not generation.finished:
                self._send(messages.Stop(request.id, generation.kept_tokens))

    async def set_caching(self, enabled: bool, fill: bool) -> EngineState:
        switched = asyncio.Event()
        self._switches.append(switched)
        self._send(messages.SetCaching(enabled, fill))
        await switched.wait()
        return self.state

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
            self._sequence, changed.state, changed.snapshot, changed.stored, changed.removed
        )
        data = msgspec.msgpack.encode(event) if audience else None
        for events in audience:
            behind = events.qsize() >= _MOST_UNSENT_EVENTS
            events.put_nowait(None if behind else data)
            if behind:
                self._subscribers.remove(events)
