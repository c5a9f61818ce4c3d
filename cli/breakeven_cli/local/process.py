"""A child process, which never outlives this one."""

import asyncio
import contextlib
import logging
import os
import signal
import sys
from collections.abc import Callable, Mapping, Sequence
from subprocess import PIPE, STDOUT

from breakeven_cli.local import child

log = logging.getLogger(__name__)

BREAKEVEN = (sys.executable, "-P", "-m", "breakeven_cli")
_VLLM_SERVES = "Application startup complete"


def own_error(line: str) -> str:
    return line.removeprefix("error: ") if line.startswith("error: ") else ""


class Process:
    def __init__(
        self, name: str, program: str, stop_seconds: float, error: Callable[[str], str] = own_error
    ) -> None:
        """`error` gives the fatal error that a line of output reports, if any."""
        self._name, self._program, self._error = name, program, error
        self._stop_seconds = stop_seconds
        self._process: asyncio.subprocess.Process | None = None

    async def run(self, command: Sequence[str], environment: Mapping[str, str]) -> str:
        """Runs it until it ends, and says why it did. Cancelling stops it."""
        process = self._process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-I", "-S", child.__file__, *command),
            env=environment,
            stdin=PIPE,
            stdout=PIPE,
            stderr=STDOUT,
            start_new_session=True,  # Ctrl-C reaches only the parent, which then stops it
            limit=1 << 20,
        )
        assert process.stdout
        relay = asyncio.create_task(self._relay(process.stdout))
        try:
            await process.wait()
        finally:
            await self._stop(process)
        code = await process.wait()
        error, last_line = await relay
        if code < 0:
            hint = ", as happens when memory runs out" if code == -signal.SIGKILL else ""
            return f"{self._program} was killed by {signal.Signals(-code).name}{hint}"
        exited = f"{self._program} exited with status {code}"
        return error or exited + f": {last_line}" * bool(code and last_line)

    def kill(self) -> None:
        if self._process:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)

    async def _stop(self, process: asyncio.subprocess.Process) -> None:
        try:
            if process.returncode is None:
                with contextlib.suppress(ProcessLookupError, TimeoutError):
                    process.terminate()
                    await asyncio.wait_for(process.wait(), self._stop_seconds)
        finally:
            self.kill()
            self._process = None
        await process.wait()

    async def _relay(self, output: asyncio.StreamReader) -> tuple[str, str]:
        """Logs its lines, but holds back a fatal error of ours for the caller to report."""
        error = line = ""
        ours, may_quote_prompts = self._error is own_error, False
        async for data in output:
            line = data.decode(errors="replace").rstrip()
            found = self._error(line)
            if may_quote_prompts:  # so only the kind of an error is kept
                line = found = ": ".join(found.split(": ")[:2])
            error = found or error
            may_quote_prompts |= not ours and _VLLM_SERVES in line
            if " INFO " in line or "INFO: " in line:  # vLLM has hundreds, and one for each request
                level = logging.INFO if ours else logging.DEBUG
                log.log(level, "%s: %s", self._name, line.partition("INFO")[2].strip())
            elif line and not own_error(line):
                log.warning("%s: %s", self._name, line)
        return error, line
