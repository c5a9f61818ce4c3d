"""Runs a command beside a one-node cluster that has the project's images.

    python -m tests.support.kubernetes.sandbox COMMAND...

The cluster and the command get their own network, mounts, processes and cgroups. Nothing in there
can reach the network or change the machine's settings, and everything ends with the command.
"""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tests.support.kubernetes import cgroups, images, tools

_NAMESPACES = ["--net", "--mount", "--pid", "--uts", "--ipc", "--cgroup"]


def obstacle():
    """Why this machine cannot run a node, or None."""
    if sys.platform != "linux" or os.geteuid() != 0:
        return "it needs root on Linux: try `sudo --preserve-env make test-cluster`"
    for program in ("unshare", "mount", "apt-get", "dpkg"):
        if not shutil.which(program):
            return f"it needs `{program}`, as on Debian and Ubuntu"
    trial = subprocess.run(["unshare", *_NAMESPACES, "--fork", "true"], capture_output=True)
    if trial.returncode:
        return f"it may not make namespaces here ({trial.stderr.decode().strip()})"
    if not cgroups.are_writable():
        return "it may not make cgroups here, as in an unprivileged container"
    return None


def main(command):
    if reason := obstacle():
        sys.exit(f"error: cannot run a Kubernetes node: {reason}. `make test` needs no node.")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    started = time.monotonic()
    # There is no network inside.
    for packages in (tools.CONTROL_PLANE, tools.HELM, tools.NODE, tools.PROMETHEUS):
        tools.from_conda_forge(packages)
    tools.from_debian(tools.DEBIAN)
    with (
        tempfile.TemporaryDirectory(prefix="node-", dir=tools.CACHE) as name,
        cgroups.own_cgroup(Path(name).name) as join,
    ):
        images.build(Path(name) / "images")
        print(f"tools and images took {time.monotonic() - started:.0f} s", flush=True)
        unshare = ["unshare", *_NAMESPACES, "--fork", "--kill-child", "--mount-proc"]
        node = [sys.executable, "-m", "tests.support.kubernetes.node", name, *command]
        return subprocess.run(unshare + node, preexec_fn=join).returncode


if __name__ == "__main__":
    with contextlib.suppress(KeyboardInterrupt):
        sys.exit(main(sys.argv[1:]))
    sys.exit(130)
