"""Loopback ports that are kept for child processes, through all of their restarts."""

import socket

from breakeven_core.errors import ConfigError

_TRIES = 100


class Ports:
    """Bound but not listening, so a child can bind them too, and nothing else is given them."""

    def __init__(self, count: int = 1) -> None:
        self._sockets: list[socket.socket] = []
        for _ in range(_TRIES):
            try:
                self.first = self._reserve(0)
                """The others follow it."""
                for offset in range(1, count):
                    self._reserve(self.first + offset)
                return
            except (OSError, OverflowError):
                self.close()
        raise ConfigError(f"found no {count} free ports in a row on loopback")

    def close(self) -> None:
        while self._sockets:
            self._sockets.pop().close()

    def _reserve(self, port: int) -> int:
        self._sockets.append(reservation := socket.socket())
        reservation.bind(("127.0.0.1", port))  # not yet reusable, so that a taken port fails
        reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        return int(reservation.getsockname()[1])
