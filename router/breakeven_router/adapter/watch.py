"""Follows one vLLM through its starts and stops: its health, metrics and events."""

import asyncio
import contextlib
import logging
import math
import re
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import aiohttp
import msgspec
import zmq
import zmq.asyncio

from breakeven_core.errors import ConfigError, ModelError
from breakeven_router.adapter.boot import Boot, Description
from breakeven_router.adapter.events import GarbledBatch, read_batch
from breakeven_router.adapter.metrics import Metrics
from breakeven_router.adapter.publisher import Publisher
from breakeven_router.adapter.readings import Reading, read_metrics, state_blocks

log = logging.getLogger(__name__)

_READ_SECONDS = 1
_RETRY_SECONDS = 0.2
# vLLM's server tokenizes on its event loop, so under load it can be slow and still be well.
_HUNG_SECONDS = 60
_MAX_BATCH_BYTES = 256 << 20
# An older one may ignore the salt on some paths, which would let tenants share a cache.
OLDEST_VLLM = (0, 32)


@dataclass(frozen=True, slots=True)
class Target:
    url: str
    events: str
    """`tcp://HOST:PORT`. Rank r sends to the port r above it."""
    ranks: int
    model: str
    revision: str | None = None


class _Model(msgspec.Struct):
    id: str
    parent: str | None = None
    max_model_len: int | None = None


class _Models(msgspec.Struct):
    data: list[_Model]


class _Version(msgspec.Struct):
    version: str


class Watch:
    def __init__(self, target: Target, session: aiohttp.ClientSession, metrics: Metrics) -> None:
        self.boot: Boot | None = None
        self.publisher: Publisher | None = None
        self.failure: str | None = None
        """Why a vLLM that was up no longer is."""
        self.salts_every_path = False
        self.vllm_metrics = b""
        self.open_requests = 0
        self.last_request_ended = -math.inf
        self._target, self._session, self._metrics = target, session, metrics

    async def run(self) -> None:
        """Until cancelled."""
        with self._listening() as sockets:
            jobs = [self._poll(), *map(self._receive, range(len(sockets)), sockets)]
            tasks = [asyncio.create_task(job) for job in jobs]
            try:
                await asyncio.gather(*tasks)
            finally:
                for task in tasks:
                    task.cancel()
                self._end_boot()

    @contextlib.contextmanager
    def _listening(self) -> Iterator[list[zmq.asyncio.Socket]]:
        address, _, port = self._target.events.rpartition(":")
        context, sockets = zmq.asyncio.Context(), []
        try:
            for rank in range(self._target.ranks):
                sockets.append(socket := context.socket(zmq.SUB))
                socket.setsockopt(zmq.MAXMSGSIZE, _MAX_BATCH_BYTES)
                socket.subscribe(b"")
                try:
                    socket.bind(endpoint := f"{address}:{int(port) + rank}")
                except zmq.ZMQError as error:
                    raise ConfigError(f"cannot take vLLM's events: {endpoint}: {error}") from None
            yield sockets
        finally:
            context.destroy(linger=0)

    async def _receive(self, rank: int, socket: zmq.asyncio.Socket) -> None:
        while True:
            frames = await socket.recv_multipart()
            await asyncio.sleep(0)  # a full socket never makes the line above wait
            try:
                batch = read_batch(frames)
            except GarbledBatch:
                self._metrics.garbled.inc()  # the next batch shows the gap
                continue
            self._metrics.batches.inc()
            if self.boot and self.publisher:
                if not self.boot.apply(rank, batch, time.monotonic()):
                    self._metrics.gaps.inc()
                self.publisher.changed()

    async def _poll(self) -> None:
        while True:
            try:
                async with asyncio.timeout(_HUNG_SECONDS):
                    await self._read()
            except (aiohttp.ClientError, OSError, ValueError) as error:
                if self.boot:
                    self.failure = _describe(error)
                    log.warning("vLLM %s", self.failure)
                self._end_boot()
            await asyncio.sleep(_READ_SECONDS if self.boot else _RETRY_SECONDS)

    async def _read(self) -> None:
        await self._get("/health")
        began = time.monotonic()
        self.vllm_metrics = await self._get("/metrics")
        idle = not self.open_requests and self.last_request_ended < began
        if not (reading := read_metrics(self.vllm_metrics.decode())):
            raise ModelError("vLLM has no cache metrics: start it without --disable-log-stats")
        if self.boot:
            self.boot.read(reading, time.monotonic(), idle=idle)
            return
        if reading.ranks != self._target.ranks:
            raise ConfigError(f"vLLM has {reading.ranks} data-parallel ranks: set --ranks to that")
        facts = await self._description(reading)
        self.boot, self.failure = Boot(facts, reading, time.monotonic()), None
        self.publisher = Publisher(self.boot)
        log.info(
            "vLLM is ready (caching %s; blocks of %d tokens; cache of %d tokens; context of %d)",
            *("on" if facts.caching else "off", size := facts.layout.block_size),
            *(size * facts.layout.capacity_blocks * reading.ranks, facts.max_model_len),
        )

    async def _description(self, reading: Reading) -> Description:
        target = self._target
        version = msgspec.json.decode(await self._get("/version"), type=_Version).version
        self.salts_every_path = tuple(map(int, re.findall("[0-9]+", version)[:2])) >= OLDEST_VLLM
        models = msgspec.json.decode(await self._get("/v1/models"), type=_Models).data
        checkpoint = 0
        if reading.hybrid:
            checkpoint = state_blocks(await asyncio.to_thread(_layer_kinds, target))
        return Description(
            layout=reading.layout(f"vllm:{target.model}@{target.revision or ''}", checkpoint),
            caching=reading.caching,
            max_model_len=max(model.max_model_len or 0 for model in models),
            name=models[0].id,
            lora_names=[model.id for model in models if model.parent],
            device=_device(),
        )

    async def _get(self, path: str) -> bytes:
        async with self._session.get(self._target.url + path, raise_for_status=True) as reply:
            return await reply.read()

    def _end_boot(self) -> None:
        if self.publisher:
            self.publisher.close()
        self.boot = self.publisher = None
        self.vllm_metrics = b""


def _describe(error: Exception) -> str:
    if isinstance(error, TimeoutError):
        return f"has not answered for {_HUNG_SECONDS} s"
    if isinstance(error, aiohttp.ClientResponseError):
        return f"answers {error.request_info.url.path} with status {error.status}"
    return "cannot be reached" if isinstance(error, aiohttp.ClientError) else f"failed: {error}"


def _layer_kinds(target: Target) -> list[str]:
    from transformers import AutoConfig  # seconds to import, and only hybrids need it

    try:
        config = AutoConfig.from_pretrained(
            target.model, revision=target.revision, trust_remote_code=False
        ).get_text_config()
    except Exception as error:  # vLLM runs the model, so this must not stop it serving
        cause = str(error).partition("\n")[0]
        log.warning("a checkpoint is taken to fill one block: cannot read the config: %s", cause)
        return []
    kinds = getattr(config, "layers_block_type", None) or getattr(config, "layer_types", None)
    return list(kinds or ())


def _device() -> str:
    """The driver's files can be read even in a container that was given no GPU."""
    for file in sorted(Path("/proc/driver/nvidia/gpus").glob("*/information")):
        with contextlib.suppress(OSError):
            if name := re.search(r"Model:\s*(.+)", file.read_text()):
                return name[1].strip()
    return "cpu"
