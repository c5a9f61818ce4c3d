"""Appending served requests to a trace file, for teams that log no prompts."""

import logging
import os
import secrets
import time
from hashlib import blake2b, sha256
from pathlib import Path

import msgspec

from breakeven_core.errors import ConfigError
from breakeven_core.hashing import block_key
from breakeven_core.protocol import EngineState, ServedRequest
from breakeven_core.recorded import VERSION, TracedRequest, TraceHeader

log = logging.getLogger(__name__)

_MAX_BYTES = 1 << 30
_KEY_BYTES = 8
_HEADER_SECONDS = 600  # the cost model goes on improving, and replicas come and go


class TraceRecorder:
    """Its calls block. Routers with the same `secret` write traces that can be read together."""

    def __init__(self, path: Path, secret: str | None, max_bytes: int = _MAX_BYTES) -> None:
        # Plain block keys would let whoever holds the trace confirm a guess at a prompt.
        key = sha256(b"trace:" + (secret or secrets.token_hex()).encode()).digest()
        self._hash = blake2b(key=key, digest_size=_KEY_BYTES)
        self._path = path
        self._described: tuple[object, ...] = ()
        try:
            self._file = os.open(path, os.O_RDWR | os.O_APPEND | os.O_CREAT, 0o600)
            self._room = max_bytes - os.fstat(self._file).st_size
            start = os.pread(self._file, 64, 0)
        except OSError as error:
            raise ConfigError(f"cannot record a trace in {path}: {error.strerror}") from None
        if start and not start.startswith(b'{"breakevenTrace":'):
            self.close()
            raise ConfigError(f"{path} exists and is not a trace: choose another file")

    def record(
        self, request: ServedRequest, arrived: float, engine: EngineState, replicas: int
    ) -> None:
        if self._room < 0:
            return
        layout, lines = engine.layout, list[msgspec.Struct]()
        if self._described != (now := (layout, time.monotonic() // _HEADER_SECONDS)):
            self._described = now
            blocks = layout.block_size, layout.capacity_blocks, layout.checkpoint_blocks
            lines.append(TraceHeader(VERSION, *blocks, replicas, engine.cost))
        sizes = request.prompt_tokens, request.output_tokens
        keys = self._salted(request.keys)
        lines.append(
            TracedRequest(round(arrived, 3), *sizes, keys, request.resume_points, request.flaws)
        )
        self._append(msgspec.json.Encoder().encode_lines(lines))

    def close(self) -> None:
        self._room = -1
        os.close(self._file)

    def _salted(self, keys: bytes) -> bytes:
        salted = bytearray()
        for start in range(0, len(keys), _KEY_BYTES):
            keyed = self._hash.copy()
            keyed.update(keys[start : start + _KEY_BYTES])
            salted += block_key(keyed.digest()).to_bytes(_KEY_BYTES, "little")
        return bytes(salted)

    def _append(self, data: bytes) -> None:
        """A trace that cannot grow ends on a whole line, and serving goes on."""
        self._room -= len(data)
        cause: str | None = "it has reached its size limit"
        try:
            if self._room >= 0:
                if (written := os.write(self._file, data)) == len(data):
                    return
                os.ftruncate(self._file, os.fstat(self._file).st_size - written)
                cause = "the disk is full"
        except OSError as error:
            cause = error.strerror
        self._room = -1
        log.warning("no more is recorded in %s: %s", self._path, cause)
