"""`breakeven up` and the other commands as users run them: in a process of their own."""

import contextlib
import os
import re
import shlex
import subprocess
import sys
import time
from pathlib import Path

import httpx
import psutil
import yaml

BREAKEVEN = [sys.executable, "-m", "breakeven_cli"]


def breakeven(*arguments, timeout=400, **environment):
    return subprocess.run(
        [*BREAKEVEN, *map(str, arguments)],
        capture_output=True,
        text=True,
        env=os.environ | environment,
        timeout=timeout,
    )


def manifest(folder, **specs):
    """A file with one ServedModel for each keyword."""
    head = {"apiVersion": "breakeven.dev/v1alpha1", "kind": "ServedModel"}
    models = [head | {"metadata": {"name": name}, "spec": spec} for name, spec in specs.items()]
    path = folder / "models.yaml"
    path.write_text(yaml.safe_dump_all(models))
    return path


def until(condition, seconds=180):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.05)
    return value


def alive(processes):
    def is_alive(process):
        with contextlib.suppress(psutil.NoSuchProcess):
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE

    return [process for process in processes if is_alive(process)]


class Up:
    def __init__(self, file, key=None, environment=()):
        self._log = file.with_suffix(".log")
        with self._log.open("w") as log:
            self.process = psutil.Popen(
                [*BREAKEVEN, "up", "-f", file, "--port", "0"],
                stderr=log,
                env=os.environ | dict(environment) | ({"BREAKEVEN_API_KEY": key} if key else {}),
                start_new_session=True,
            )
        self.client = httpx.Client(
            headers={"Authorization": f"Bearer {key}"} if key else {}, timeout=120
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.client.close()
        if self.process.poll() is None:
            self.process.kill()
        self.process.wait()

    @property
    def log(self):
        return self._log.read_text()

    def wait_until_ready(self, seconds=180):
        def announced():
            assert self.process.poll() is None, self.log
            return re.search(r"at (http://\S+)/v1", self.log)

        self.client.base_url = self.url = until(announced, seconds)[1]
        return self

    def status(self, name):
        return self.client.get("/status").raise_for_status().json()[name]

    def engines(self, name):
        flag = f"--served-model-name={name}"
        return [child for child in alive(self.process.children()) if flag in child.cmdline()]


def fake_vllm(folder, **settings):
    """The environment in which `vllm` is the stand-in, with these `FAKE_VLLM_` settings."""
    script = folder / "vllm"
    source = Path(__file__).with_name("fake_vllm.py")
    script.write_text(f'#!/bin/sh\nexec {shlex.join([sys.executable, "-P", str(source)])} "$@"\n')
    script.chmod(0o755)
    variables = {f"FAKE_VLLM_{name.upper()}": str(value) for name, value in settings.items()}
    return {"PATH": f"{folder}{os.pathsep}{os.environ['PATH']}", **variables}
