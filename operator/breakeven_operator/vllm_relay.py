#!/usr/bin/env python3
"""Lets a benchmark in one container start vLLM in another.

vLLM's image has no Breakeven, and a pod's GPUs belong to one container. So this file is mounted in
both. With `--listen` it runs beside the real `vllm`. In the benchmark's container it takes that
command's place, and passes on its arguments, output, signals and exit code. It imports only the
standard library.
"""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time

_ADDRESS = f"{tempfile.gettempdir()}/vllm-relay.sock"
_MAX_ARGUMENT_BYTES = 1 << 20
_CONNECT_SECONDS = 120


def _listen() -> None:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())  # process 1 has no default handlers
    with contextlib.suppress(FileNotFoundError):
        os.unlink(_ADDRESS)  # noqa: PTH108
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
        listener.bind(_ADDRESS)
        listener.listen()
        while True:
            threading.Thread(target=_serve, args=[listener.accept()[0]], daemon=True).start()


def _serve(caller: socket.socket) -> None:
    message, descriptors, _, _ = socket.recv_fds(caller, _MAX_ARGUMENT_BYTES, 2)
    with caller, os.fdopen(descriptors[0], "w") as out, os.fdopen(descriptors[1], "w") as errors:
        command = ["vllm", *json.loads(message)]
        try:
            vllm = subprocess.Popen(command, stdout=out, stderr=errors, start_new_session=True)
        except OSError as error:
            print(f"error: spec.image cannot run `vllm`: {error.strerror}", file=errors)
            return
        threading.Thread(target=_obey, args=[caller, vllm], daemon=True).start()
        code = vllm.wait()
        _kill(vllm)  # a worker that outlived it would keep the GPU's memory
        with contextlib.suppress(OSError):
            caller.send(bytes([code if code >= 0 else 128 - code]))


def _obey(caller: socket.socket, vllm: "subprocess.Popen[bytes]") -> None:
    with contextlib.suppress(OSError):
        while number := caller.recv(1):
            vllm.send_signal(number[0])
    if vllm.poll() is None:
        _kill(vllm)


def _kill(vllm: "subprocess.Popen[bytes]") -> None:
    with contextlib.suppress(ProcessLookupError):
        os.killpg(vllm.pid, signal.SIGKILL)


def _call(arguments: list[str]) -> int:
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
        deadline = time.monotonic() + _CONNECT_SECONDS
        while listener.connect_ex(_ADDRESS):
            if time.monotonic() > deadline:
                sys.exit("error: vLLM's container does not answer: does spec.image have python3?")
            time.sleep(0.1)
        socket.send_fds(listener, [json.dumps(arguments).encode()], [1, 2])
        for each in (signal.SIGINT, signal.SIGTERM):
            signal.signal(each, lambda number, _: listener.send(bytes([number])))
        code = listener.recv(1)
    return code[0] if code else 1


if __name__ == "__main__":
    if sys.argv[1:] == ["--listen"]:
        _listen()
    sys.exit(_call(sys.argv[1:]))
