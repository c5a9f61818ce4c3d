"""Records a real vLLM for the tests that replay it: `python -m tests.e2e.vllm.record`."""

import asyncio
import contextlib
import gzip
import json
import os
import tempfile
from pathlib import Path

import httpx
import zmq.asyncio

from breakeven_cli.local.ports import Ports
from breakeven_cli.local.process import Process
from breakeven_core import vllm
from breakeven_core.resources import ServedModelSpec
from breakeven_router.adapter.bodies import prepare
from tests.e2e.vllm import models
from tests.support import conversations
from tests.support.replayed_vllm import RECORDING, ROOT, WORDS


async def record(spec, http, events):
    described = {}
    for path in ("/version", "/v1/models", "/metrics"):
        described[path] = (await http.get(path)).text.replace(spec.model, "MODEL")
    exchanges = []
    for path, body in conversations.requests(WORDS):
        prepare(path, body, bytes.fromhex(ROOT), want_ids=True, report_hits=False)
        reply = (await http.post(path, json={"model": "tiny", **body})).raise_for_status()
        batches = []
        while await events.poll(500):
            batches.append([frame.hex() for frame in await events.recv_multipart()])
        kind = reply.headers["Content-Type"]
        exchanges.append({"type": kind, "reply": reply.text, "batches": batches})
    config = json.loads(Path(spec.model, "config.json").read_text())
    return {"config": config, "described": described, "exchanges": exchanges}


async def serve_and_record(spec):
    with contextlib.closing(Ports(2)) as ports, zmq.asyncio.Context().socket(zmq.SUB) as events:
        port, events_port = ports.first, ports.first + 1
        events.subscribe(b"")
        events.bind(f"tcp://127.0.0.1:{events_port}")
        arguments = vllm.server_arguments(
            spec, ["tiny"], caching=True, port=port, events_port=events_port, drain_seconds=0
        )
        command = ["/usr/bin/env", "vllm", "serve", *arguments]
        environment = os.environ | vllm.ENVIRONMENT | models.ENVIRONMENT
        running = asyncio.create_task(Process("vllm", "vLLM", 20).run(command, environment))
        async with httpx.AsyncClient(base_url=f"http://127.0.0.1:{port}", timeout=300) as http:
            try:
                while not running.done():
                    await events.poll(1000)  # only a socket that is in use sends its subscription
                    with contextlib.suppress(httpx.ConnectError):
                        return await record(spec, http, events)
                raise SystemExit(running.result())
            finally:
                running.cancel()
                await asyncio.wait([running])


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        specs = {"dense": models.with_lora(Path(folder)), "hybrid": models.hybrid(Path(folder))}
        recorded = {
            name: asyncio.run(serve_and_record(ServedModelSpec(**spec)))
            for name, spec in specs.items()
        }
        text = json.dumps(recorded).replace(folder, "FOLDER")
    RECORDING.write_bytes(gzip.compress(text.encode(), mtime=0))
