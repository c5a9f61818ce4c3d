"""Both ends of the relay as real processes, around a shell script that plays `vllm`."""

import os
import signal
import subprocess
import sys
import tempfile

import psutil
import pytest

from breakeven_operator import vllm_relay
from tests.support.kubernetes.processes import Program, eventually


@pytest.fixture
def vllm(tmp_path):
    (tmp_path / "vllm").write_text('#!/bin/sh\nexec /bin/sh -c "$@"\n')
    (tmp_path / "vllm").chmod(0o755)
    relay = [sys.executable, "-P", vllm_relay.__file__]
    with tempfile.TemporaryDirectory(dir="/tmp") as short:  # a socket's path has 107 bytes at most
        env = {"TMPDIR": short, "PATH": f"{tmp_path}:{os.defpath}"}
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, "env": env}
        with Program(tmp_path / "log", *relay, "--listen", env=env):
            yield lambda *arguments: subprocess.Popen([*relay, *arguments], **pipes)


def test_arguments_output_and_exit_code_pass_through(vllm):
    with vllm('echo "$0"; echo failed >&2; exit 3', '{"a b": "$(é)"}') as process:
        assert process.communicate() == ('{"a b": "$(é)"}\n', "failed\n")
        assert process.returncode == 3


@pytest.mark.parametrize(("ending", "code"), [(signal.SIGTERM, 7), (signal.SIGKILL, -9)])
def test_vllm_and_its_workers_end_with_the_caller(vllm, ending, code):
    with vllm("trap 'exit 7' TERM; sleep 600 & echo $!; wait") as process:
        worker = psutil.Process(int(process.stdout.readline()))

        process.send_signal(ending)

        assert process.wait() == code
    eventually(lambda: not worker.is_running() or worker.status() == psutil.STATUS_ZOMBIE)
