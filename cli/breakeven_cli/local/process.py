"""One engine as a child process, which never outlives this one."""

import asyncio
import contextlib
import logging
import os
import signal
import socket
import sys
from collections.abc import Mapping, Sequence
from subprocess import DEVNULL, PIPE

from breakeven_cli.local.shares import Share
from breakeven_core.protocol import API_KEY_VARIABLE, ENGINE_TOKEN_VARIABLE
from breakeven_core.resources import ServedModel

log = logging.getLogger(__name__)

_STOP_SECONDS = 10


class EngineProcess:
    """It keeps its address when it is run again."""

    def __init__(self, name: str, model: ServedModel, share: Share, token: str) -> None:
        self.name = name
        self._model, self._share, self._token = model, share, token
        # Bound but not listening, so the engine can bind it too, and nothing else is given it.
        self._reservation = socket.socket()
        self._reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self._reservation.bind(("127.0.0.1", 0))
        self._port = self._reservation.getsockname()[1]
        self.url = f"http://127.0.0.1:{self._port}"
        self._process: asyncio.subprocess.Process | None = None

    async def run(self, *, caching: bool) -> str:
        """Runs the engine until it ends, and says why it did. Cancelling stops it."""
        process = self._process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-P", "-m", "breakeven_cli.local.child", *self._arguments(caching)),
            env=self._environment(),
            stdin=PIPE,
            stdout=DEVNULL,
            stderr=PIPE,
            start_new_session=True,  # Ctrl-C reaches only the parent, which then stops it
            limit=1 << 20,
        )
        assert process.stderr
        relay = asyncio.create_task(self._relay(process.stderr))
        try:
            await process.wait()
        finally:
            await self._stop(process)
        code = await process.wait()
        error, last_line = await relay
        if error:
            return error
        if code < 0:
            hint = ", as happens when memory runs out" if code == -signal.SIGKILL else ""
            return f"the engine was killed by {signal.Signals(-code).name}{hint}"
        return f"the engine exited with status {code}" + f": {last_line}" * bool(code and last_line)

    def kill(self) -> None:
        if self._process:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)

    def close(self) -> None:
        self._reservation.close()

    async def _stop(self, process: asyncio.subprocess.Process) -> None:
        try:
            if process.returncode is None:
                with contextlib.suppress(ProcessLookupError, TimeoutError):
                    process.terminate()
                    await asyncio.wait_for(process.wait(), _STOP_SECONDS)
        finally:
            self.kill()
            self._process = None
        await process.wait()

    async def _relay(self, stderr: asyncio.StreamReader) -> tuple[str, str]:
        """Logs the engine's lines, but holds back its fatal error for the caller to report."""
        error = line = ""
        async for data in stderr:
            line = data.decode(errors="replace").rstrip()
            if line.startswith("error: "):
                error = line.removeprefix("error: ")
            elif " INFO " in line:
                log.info("%s: %s", self.name, line.partition(" INFO ")[2])
            elif line:
                log.warning("%s: %s", self.name, line)
        return error, line

    def _arguments(self, caching: bool) -> Sequence[str]:
        spec, share = self._model.spec, self._share
        settings = spec.engine
        if "gpu_memory_utilization" not in settings.model_fields_set:
            part = settings.gpu_memory_utilization / share.engines_on_gpu
            settings = settings.model_copy(update={"gpu_memory_utilization": part})
        return [
            "engine",
            f"--model={spec.model}",
            *([f"--revision={spec.revision}"] if spec.revision else []),
            *(f"--served-model-name={name}" for name in self._model.names),
            f"--port={self._port}",
            "--enable-prefix-caching" if caching else "--no-enable-prefix-caching",
            *([f"--threads={share.threads}"] if share.threads else []),
            *settings.as_flags(),
        ]

    def _environment(self) -> Mapping[str, str]:
        environment = {**os.environ, ENGINE_TOKEN_VARIABLE: self._token}
        environment.pop(API_KEY_VARIABLE, None)
        if self._share.gpu is not None:
            environment["CUDA_VISIBLE_DEVICES"] = self._share.gpu
        return environment
