"""The process that holds the model. The server stays apart, so neither waits for the other's GIL.

Run as `python -m breakeven_engine.worker SOCKET_FD LAUNCH_JSON`.
"""

import gc
import os
import select
import socket
import sys
import threading
import time
import traceback

import msgspec

from breakeven_core.errors import BreakevenError
from breakeven_engine import messages
from breakeven_engine.engine import TIER_POLL_SECONDS, Engine
from breakeven_engine.messages import LENGTH, Command, Outputs, Report

_BUSY_EVENT_SECONDS = 0.05
_IDLE_EVENT_SECONDS = 0.5


class _Link:
    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        self._buffer = bytearray()
        self._decoder = msgspec.msgpack.Decoder(Command)
        self._readable = select.poll()
        self._readable.register(connection, select.POLLIN)

    def send(self, report: Report) -> None:
        self._connection.sendall(messages.framed(report))

    def receive(self, wait_seconds: float) -> list[Command]:
        while self._readable.poll(wait_seconds * 1000):
            data = self._connection.recv(1 << 16)
            if not data:
                raise ConnectionError
            self._buffer += data
            wait_seconds = 0
        commands = []
        while len(self._buffer) >= LENGTH.size:
            end = LENGTH.size + LENGTH.unpack_from(self._buffer)[0]
            if len(self._buffer) < end:
                break
            commands.append(self._decoder.decode(self._buffer[LENGTH.size : end]))
            del self._buffer[:end]
        return commands

    def exit_when_closed(self) -> None:
        """Even a killed server leaves no worker behind, also in the middle of a long load."""
        closed = select.poll()
        closed.register(self._connection, select.POLLHUP)
        closed.poll()
        os._exit(0)


def _obey(engine: Engine, link: _Link, command: Command) -> None:
    match command:
        case messages.Submit():
            engine.submit(command)
        case messages.Stop():
            engine.stop(command.id, command.output_tokens)
        case messages.SetCaching():
            engine.scheduler.set_caching(command.enabled)
            if command.enabled and command.fill:
                engine.cache.fill()
            link.send(engine.changes() if command.enabled else engine.snapshot())
            link.send(messages.Switched())
        case messages.UseTokenizer():
            engine.guides.prepare(command)
            link.send(messages.Switched())
        case messages.SendSnapshot():
            link.send(engine.changes())
            link.send(msgspec.structs.replace(engine.snapshot(), requested=True))
        case messages.Flush():
            while engine.cache.lower.busy:
                engine.cache.lower.poll()
                time.sleep(TIER_POLL_SECONDS)
            link.send(messages.Switched())


def _serve(engine: Engine, link: _Link) -> None:
    last_event = last_fit = time.monotonic()
    while True:
        patience = TIER_POLL_SECONDS * engine.waits_for_tiers
        for command in link.receive(patience if engine.busy else _IDLE_EVENT_SECONDS):
            _obey(engine, link, command)
        outputs = engine.step()
        now = time.monotonic()
        if outputs:
            link.send(Outputs(outputs))
        if now - last_fit > 1:
            engine.costs.refit()
            last_fit = now
        if now - last_event > _BUSY_EVENT_SECONDS or not engine.busy:
            link.send(engine.changes())
            last_event = now


def main() -> None:
    link = _Link(socket.socket(fileno=int(sys.argv[1])))
    threading.Thread(target=link.exit_when_closed, daemon=True).start()
    from breakeven_engine.loading import load_engine  # imports torch, which takes seconds

    try:
        try:
            engine, ready = load_engine(msgspec.json.decode(sys.argv[2], type=messages.Launch))
        except BreakevenError as error:
            link.send(messages.Failed(str(error)))
            return
        gc.set_threshold(700, 10, 100_000)  # a full collection also walks every cached block
        gc.freeze()  # or full collections walk the model and the pool in the middle of a step
        link.send(engine.changes())
        link.send(ready)
        _serve(engine, link)
    except ConnectionError:
        return
    except Exception:
        traceback.print_exc()
        os._exit(1)  # an orderly exit would wait for other threads, and look like a hang


if __name__ == "__main__":
    main()
