"""One engine on this machine: ours, or a vLLM with its adapter. It keeps its address."""

import asyncio
import json
import os
import re
import shutil
import tempfile
from abc import ABC, abstractmethod
from pathlib import Path

from breakeven_cli.extras import require_engine
from breakeven_cli.local.ports import Ports
from breakeven_cli.local.process import BREAKEVEN, Process
from breakeven_cli.local.shares import Share
from breakeven_core import vllm
from breakeven_core.errors import ConfigError
from breakeven_core.protocol import API_KEY_VARIABLE, ENGINE_TOKEN_VARIABLE
from breakeven_core.resources import ServedModel, duration_seconds

_STOP_SECONDS = 20  # our engine may take 15 s to finish writing to its lower tiers
# vLLM ends with a few errors that only point at the one before.
_VLLM_ERROR = re.compile(r"\b(\w*(Error|Exception)|error): (?!.*See (root cause|stack trace)).+")


class LocalEngine(ABC):
    def __init__(self, name: str, model: ServedModel, share: Share, token: str, ports: int) -> None:
        self.name, self.share = name, share
        spec = model.spec
        if (
            share.engines_on_gpu > 1
            and "gpu_memory_utilization" not in spec.engine.model_fields_set
        ):
            part = spec.engine.gpu_memory_utilization / share.engines_on_gpu
            engine = spec.engine.model_copy(update={"gpu_memory_utilization": part})
            spec = spec.model_copy(update={"engine": engine})
        self._spec, self._names, self._token = spec, model.names, token
        self._ports = Ports(ports)
        self.url = f"http://127.0.0.1:{self._ports.first}"
        self._processes: list[Process] = []

    @abstractmethod
    async def run(self, *, caching: bool) -> str:
        """Runs the engine until it ends, and says why it did. Cancelling stops it."""

    def kill(self) -> None:
        for process in self._processes:
            process.kill()

    def close(self) -> None:
        self._ports.close()

    def _environment(self) -> dict[str, str]:
        environment = {**os.environ, ENGINE_TOKEN_VARIABLE: self._token}
        environment.pop(API_KEY_VARIABLE, None)
        if self.share.gpu is not None:
            environment["CUDA_VISIBLE_DEVICES"] = self.share.gpu
        return environment


def local_engine(name: str, model: ServedModel, share: Share, token: str) -> LocalEngine:
    return (_Vllm if model.spec.runtime == "VLLM" else _OwnEngine)(name, model, share, token)


class _OwnEngine(LocalEngine):
    def __init__(self, name: str, model: ServedModel, share: Share, token: str) -> None:
        require_engine()
        super().__init__(name, model, share, token, ports=1)
        self._processes = [Process(name, "the engine", _STOP_SECONDS)]

    async def run(self, *, caching: bool) -> str:
        spec, threads = self._spec, self.share.threads
        command = [
            *BREAKEVEN,
            "engine",
            f"--model={spec.model}",
            *([f"--revision={spec.revision}"] if spec.revision else []),
            *(f"--served-model-name={name}" for name in self._names),
            f"--port={self._ports.first}",
            "--enable-prefix-caching" if caching else "--no-enable-prefix-caching",
            *([f"--threads={threads}"] if threads else []),
            *spec.engine.as_flags(),
        ]
        if not spec.pinned_prefixes:
            return await self._processes[0].run(command, self._environment())
        with tempfile.TemporaryDirectory(prefix="breakeven-") as folder:
            pinned = Path(folder, "pinned.json")
            pinned.write_text(json.dumps(spec.pinned_prefixes))
            command.append(f"--pinned-prefixes={pinned}")
            return await self._processes[0].run(command, self._environment())


class _Vllm(LocalEngine):
    def __init__(self, name: str, model: ServedModel, share: Share, token: str) -> None:
        if not (program := shutil.which("vllm")):
            raise ConfigError(
                f"{model.metadata.name} has runtime: VLLM, but there is no `vllm` on PATH: "
                "install vLLM, in this environment or one of its own"
            )
        super().__init__(name, model, share, token, 2 + vllm.data_parallel_ranks(model.spec))
        self._program = program
        self._drain_seconds = duration_seconds(model.spec.drain_timeout)
        self._processes = [
            Process(name, "the adapter", self._drain_seconds + _STOP_SECONDS),
            Process(name, "vLLM", _STOP_SECONDS, _vllm_error),
        ]

    async def run(self, *, caching: bool) -> str:
        spec, (adapter, server) = self._spec, self._processes
        own, port, events = range(self._ports.first, self._ports.first + 3)
        adapter_arguments = vllm.adapter_arguments(
            spec, vllm_port=port, events_port=events, port=own, drain_seconds=self._drain_seconds
        )
        # It is stopped only once the adapter has drained.
        server_arguments = vllm.server_arguments(
            spec, self._names, caching=caching, port=port, events_port=events, drain_seconds=0
        )
        runs = [
            adapter.run([*BREAKEVEN, *adapter_arguments], self._environment()),
            server.run([self._program, "serve", *server_arguments], self._vllm_environment()),
        ]
        tasks = [asyncio.create_task(run) for run in runs]
        try:
            ended, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            return ended.pop().result()
        finally:
            try:
                for task in tasks:
                    task.cancel()
                    await asyncio.wait([task])
            finally:  # cancelled again, while it drained
                self.kill()

    def _vllm_environment(self) -> dict[str, str]:
        environment = self._environment() | vllm.ENVIRONMENT
        del environment[ENGINE_TOKEN_VARIABLE]
        if threads := self.share.threads:  # or each vLLM would pin its threads to the same cores
            own = {"OMP_NUM_THREADS": str(threads), "VLLM_CPU_OMP_THREADS_BIND": "nobind"}
            return own | environment
        return environment


def _vllm_error(line: str) -> str:
    found = _VLLM_ERROR.search(line)
    hint = " A model with no KV cache needs caching.mode: Never." * ("cacheable group" in line)
    return f"vLLM failed: {found[0][:500]}{hint}" if found else ""
