"""A cgroup subtree for the node, so that the kubelet never touches the machine's own."""

import contextlib
import os
import subprocess
from pathlib import Path

from tests.support.kubernetes.processes import eventually

_ROOT = Path("/sys/fs/cgroup")


def _hierarchies():
    """This process's cgroup in each version 1 hierarchy, by its controllers. Empty on version 2."""
    rows = [line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().splitlines()]
    return {controllers: path.lstrip("/") for _, controllers, path in rows if controllers}


def _mount_point(controllers):
    return _ROOT / controllers.removeprefix("name=")


def _parents():
    # In version 2 a cgroup that holds processes cannot share out its resources, but the root can.
    return [_mount_point(name) / path for name, path in _hierarchies().items()] or [_ROOT]


def are_writable():
    return all(os.access(parent, os.W_OK) for parent in _parents())


@contextlib.contextmanager
def own_cgroup(name):
    """Yields a function that moves the calling process into a new cgroup."""
    groups = [parent / name for parent in _parents()]

    def join():
        for group in groups:
            (group / "cgroup.procs").write_text("0")

    with contextlib.ExitStack() as stack:
        for group in groups:
            group.mkdir()
            stack.callback(eventually, lambda group=group: _remove(group), retrying=OSError)
            if (group / "cpuset.effective_cpus").exists():  # version 1 starts with no CPU at all
                for setting in ("cpuset.cpus", "cpuset.mems"):
                    (group / setting).write_text((group.parent / setting).read_text())
        yield join


def _remove(group):
    for folder, _, _ in os.walk(group, topdown=False):
        Path(folder).rmdir()
    return True


def mount_as_root():
    """Inside a cgroup namespace: shows our subtree as if it were the whole machine's."""
    if hierarchies := _hierarchies():
        subprocess.run(["mount", "-t", "tmpfs", "tmpfs", _ROOT], check=True)
        for controllers in hierarchies:
            folder = _mount_point(controllers)
            folder.mkdir()
            options = f"none,{controllers}" if controllers.startswith("name=") else controllers
            subprocess.run(["mount", "-t", "cgroup", "-o", options, "cgroup", folder], check=True)
        return
    subprocess.run(["mount", "-t", "cgroup2", "cgroup2", _ROOT], check=True)
    (_ROOT / "system").mkdir()
    (_ROOT / "system/cgroup.procs").write_text("0")
    available = (_ROOT / "cgroup.controllers").read_text().split()
    (_ROOT / "cgroup.subtree_control").write_text(" ".join(f"+{name}" for name in available))
