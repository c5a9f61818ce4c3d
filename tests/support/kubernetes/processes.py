"""Programs that run beside a test, and waiting for what they do."""

import asyncio
import contextlib
import socket
import subprocess
import sys
import threading
import time


class Program:
    """A background process whose output goes to a file. It is killed when its block ends."""

    def __init__(self, log, *command, env=None):
        self.log = log
        with log.open("wb") as output:
            self.process = subprocess.Popen(
                list(map(str, command)),
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
                env=env,
            )

    def __enter__(self):
        return self

    def __exit__(self, failure, *_):
        self.kill()
        if failure:
            print(f"the end of {self.log}:\n{self.output[-4000:]}", file=sys.stderr)

    def kill(self):
        self.process.kill()
        self.process.wait()

    def stop(self):
        """Asks it to end, and returns its exit code."""
        self.process.terminate()
        return self.process.wait(60)

    @property
    def output(self):
        return self.log.read_text(errors="replace")


def breakeven(log, *arguments, env):
    return Program(log, sys.executable, "-m", "breakeven_cli", *arguments, env=env)


@contextlib.contextmanager
def in_background(server):
    """Runs an asynchronous context manager on a thread of its own, while the test blocks."""
    loop = asyncio.new_event_loop()
    thread = threading.Thread(target=loop.run_forever, daemon=True)
    thread.start()

    def call(coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, loop).result(60)

    entered = call(server.__aenter__())
    try:
        yield entered
    finally:
        call(server.__aexit__(None, None, None))
        call(asyncio.sleep(0))  # lets what was cancelled end
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()


def flags(**values):
    """`secure_port=0` becomes `--secure-port=0`."""
    return [f"--{name.replace('_', '-')}={value}" for name, value in values.items()]


def free_ports(count):
    with contextlib.ExitStack() as stack:
        sockets = [stack.enter_context(socket.socket()) for _ in range(count)]
        for each in sockets:
            each.bind(("127.0.0.1", 0))
        return [each.getsockname()[1] for each in sockets]


def eventually(check, seconds=90, *, retrying=(AssertionError, LookupError)):
    """The first true result of `check`. What is not there yet may raise a KeyError meanwhile."""
    deadline = time.monotonic() + seconds
    while True:
        try:
            result = check()
            assert result, f"still {result!r} after {seconds} s"
            return result
        except retrying:
            if time.monotonic() > deadline:
                raise
        time.sleep(0.2)
