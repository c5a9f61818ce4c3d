"""One request's outputs, as they arrive from the worker."""

import asyncio
from collections.abc import Callable

from breakeven_core.errors import RequestError
from breakeven_engine.messages import Output, Stop, Submit


class Generation:
    """The request's replies are known by their index in `requests`."""

    def __init__(self, requests: list[Submit], send: Callable[[Stop], None]) -> None:
        self.longest = len(requests[0].tokens) // 4 + requests[0].sampling.max_tokens
        """The most tokens that one of its sequences can reach."""
        self._ids = [request.id for request in requests]
        self._open = {request.id: index for index, request in enumerate(requests)}
        self._running = set(self._ids)
        self._send = send
        self._outputs: dict[int, list[Output]] = {}
        self._arrived = asyncio.Event()
        self._failure: str | None = None

    @property
    def over(self) -> bool:
        return not self._open

    def put(self, output: Output) -> None:
        if output.finish_reason:
            self._running.discard(output.id)
        if output.id in self._open:
            self._outputs.setdefault(self._open[output.id], []).append(output)
            self._arrived.set()

    def fail(self, cause: str) -> None:
        self._failure = cause
        self._arrived.set()

    def end(self, index: int, kept_tokens: int | None = None) -> None:
        """A reader that stops early on purpose says how many tokens it has kept."""
        request_id = self._ids[index]
        self._open.pop(request_id, None)
        self._outputs.pop(index, None)
        if request_id in self._running:
            self._running.remove(request_id)
            self._send(Stop(request_id, kept_tokens))

    async def next_outputs(self) -> dict[int, list[Output]]:
        """All that has arrived, so that a slow client gets fewer and larger chunks."""
        while not (self._outputs or self._failure):
            self._arrived.clear()
            await self._arrived.wait()
        if self._failure:
            # Not 503, which tells a router that the request never ran and can go anywhere.
            raise RequestError(self._failure, status=500, code="engine_failed")
        outputs, self._outputs = self._outputs, {}
        return outputs
