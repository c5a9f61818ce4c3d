"""Plays back what a real vLLM answered to `conversations.requests`, and the events that it sent.

`python -m tests.e2e.vllm.record` makes the recording.
"""

import gzip
import json
from pathlib import Path

import msgspec
from aiohttp import web

from tests.support.fake_vllm import FakeVllm

RECORDING = Path(__file__).with_name("vllm_recording.json.gz")
ROOT = "5a" * 32
"""The salt in the recording. It is played back as that of the request."""
WORDS = 30


def recorded(name):
    return json.loads(gzip.decompress(RECORDING.read_bytes()))[name]


class ReplayedVllm(FakeVllm):
    def __init__(self, recording, reshape, options):
        """`reshape` changes each event before it is sent."""
        super().__init__(options)
        self._recording, self._reshape = recording, reshape
        self._exchanges = iter(recording["exchanges"])

    async def describe(self, request):
        return web.Response(text=self._recording["described"].get(request.path, ""))

    async def complete(self, request):
        exchange, salt = next(self._exchanges), (await request.json())["cache_salt"]
        for _, _, payload in exchange["batches"]:
            payload = bytes.fromhex(payload).replace(ROOT.encode(), salt.encode())
            time, events, *rest = msgspec.msgpack.decode(payload)
            batch = [time, list(map(self._reshape, events)), *rest]
            self.ranks[0].send(msgspec.msgpack.encode(batch))
        return web.Response(
            body=exchange["reply"].encode(), headers={"Content-Type": exchange["type"]}
        )

    acknowledge = complete
