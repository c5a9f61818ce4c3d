"""Compiles each new grammar in a process that may die of it, before the worker gets it.

A few kilobytes of schema can take minutes, gigabytes or the whole stack, and a thread cannot be
stopped. Run as a module, this answers each JSON line of grammar with a JSON line of error or "".
"""

import asyncio
import contextlib
import hashlib
import json
import resource
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

from breakeven_core.errors import RequestError

MOST_CPU_SECONDS = 2
_MOST_BYTES = 1 << 30
_MOST_VERDICTS = 4096
_TOO_COMPLEX = f"it is too complex to compile in {MOST_CPU_SECONDS} s and 1 GiB"


class Vetting:
    def __init__(self) -> None:
        self._verdicts: dict[bytes, str] = {}
        self._lane = ThreadPoolExecutor(1, "vetting")
        self._process: subprocess.Popen[bytes] | None = None

    async def require_sound(self, grammar: str, salt: str, param: str) -> None:
        key = hashlib.sha256(json.dumps([salt, grammar]).encode()).digest()
        verdict = self._verdicts.pop(key, None)
        if verdict is None:
            loop = asyncio.get_running_loop()
            verdict = await loop.run_in_executor(self._lane, self._ask, grammar)
        self._verdicts[key] = verdict
        if len(self._verdicts) > _MOST_VERDICTS:
            del self._verdicts[next(iter(self._verdicts))]
        if verdict:
            raise RequestError(f"{param}: the schema cannot be enforced: {verdict}", param=param)

    def _ask(self, grammar: str) -> str:
        if not self._process or self._process.poll() is not None:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,  # it could quote the schema
                process_group=0,
            )
        process = self._process
        assert process.stdin and process.stdout
        with contextlib.suppress(BrokenPipeError):
            process.stdin.write(json.dumps(grammar).encode() + b"\n")
            process.stdin.flush()
        if line := process.stdout.readline():
            return str(json.loads(line))
        process.communicate()
        return _TOO_COMPLEX


def _main() -> None:
    """Ends with its input, so also when the server is killed."""
    from llguidance import LLMatcher

    resource.setrlimit(resource.RLIMIT_DATA, (_MOST_BYTES, _MOST_BYTES))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    for line in sys.stdin:
        signal.setitimer(signal.ITIMER_PROF, MOST_CPU_SECONDS)  # its signal ends the process
        first, *rest = LLMatcher.validate_grammar(json.loads(line)).split("\n")
        # A regex's fault is named below a drawing of where it is.
        causes = [each.removeprefix("error:") for each in rest if each.startswith("error: ")]
        error = first.rpartition("JSON schema: ")[2] + "".join(causes[:1])
        print(json.dumps(error[:300]), flush=True)


if __name__ == "__main__":
    _main()
