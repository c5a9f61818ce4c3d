"""A stopwatch for the work that exists only because caching is on."""

from time import perf_counter


class Meter:
    """Adds up the time spent inside its `with` blocks, which may nest."""

    def __init__(self) -> None:
        self.seconds = 0.0
        self._depth = 0
        self._started = 0.0

    def __enter__(self) -> None:
        if not self._depth:
            self._started = perf_counter()
        self._depth += 1

    def __exit__(self, *_: object) -> None:
        self._depth -= 1
        if not self._depth:
            self.seconds += perf_counter() - self._started
