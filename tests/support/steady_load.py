"""Streams that never pause, to show that something fails no request."""

import asyncio
import contextlib
import random

from breakeven_bench.client import Client, Request


class SteadyLoad:
    def __init__(self, shared_tokens, own_tokens, output_tokens):
        self.reuse = False
        self.replies = []
        self._sizes = shared_tokens, own_tokens, output_tokens
        self._random = random.Random(0)

    @contextlib.asynccontextmanager
    async def on(self, url, model, streams):
        running = True

        async def stream():
            while running:
                self.replies.append(await client.send(self._request()))

        async with Client(url, model) as client:
            tasks = [asyncio.create_task(stream()) for _ in range(streams)]
            try:
                yield self
            finally:
                running = False
                await asyncio.gather(*tasks)

    @property
    def errors(self):
        return [reply.error for reply in self.replies if reply.error]

    def _request(self):
        shared, own, output = self._sizes
        start = [40] * shared if self.reuse else self._random.choices(range(33, 127), k=shared)
        return Request(start + self._random.choices(range(33, 127), k=own), output)


async def caching_becomes(up, name, condition, seconds=180):
    """Returns the model's `status.caching` once `condition` holds for it."""
    async with asyncio.timeout(seconds):
        while not condition(caching := (await asyncio.to_thread(up.status, name))["caching"]):
            await asyncio.sleep(0.25)
    return caching
