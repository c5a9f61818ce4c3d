"""Fetches the programs that a cluster is made of into a cache folder. Nothing is installed."""

import asyncio
import contextlib
import fcntl
import hashlib
import os
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import rattler

ROOT = Path(__file__).parents[3]
CACHE = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")) / "breakeven-tests"

CONTROL_PLANE = [
    "etcd=3.4.16",
    "kubernetes-server=1.34.3",
    "kubernetes-client=1.34.3",
]
HELM = ["kubernetes-helm=4.2.0"]
NODE = [
    "kubernetes-node=1.34.3",
    "runc=1.4.1",
    "cni-plugins=1.3.0",
    "coredns=1.8.4",
    "buildah=1.43.0",
    "netavark=1.17.2",
]
PROMETHEUS = ["prometheus=2.34.0"]
DEBIAN = ["containerd", "nftables", "iproute2", "debootstrap", "debian-archive-keyring"]


def cached(name, inputs, fill):
    """The cache's folder for these inputs. `fill(folder)` runs until it has once succeeded."""
    digest = hashlib.sha256(repr(inputs).encode()).hexdigest()[:12]
    folder = CACHE / f"{name}-{digest}"
    complete = folder / ".complete"
    CACHE.mkdir(parents=True, exist_ok=True)
    with folder.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not complete.exists():
            with contextlib.suppress(FileNotFoundError):
                shutil.rmtree(folder)
            folder.mkdir()
            fill(folder)
            complete.touch()
    return folder


def from_conda_forge(specs):
    """A prefix that holds these packages, with their programs in `bin`."""

    async def install(prefix):
        platform = rattler.VirtualPackage.detect()
        records = await rattler.solve(["conda-forge"], specs, virtual_packages=platform)
        await rattler.install(records, prefix, show_progress=False)

    def fill(prefix):
        with ThreadPoolExecutor(1) as thread:  # the caller may be inside an event loop
            thread.submit(asyncio.run, install(prefix)).result()

    return cached("conda", specs, fill)


def from_debian(packages):
    """A folder with these packages unpacked, and the libraries that this machine lacks for them."""

    def fill(folder):
        for name in ("lists/partial", "archives/partial"):
            (folder / name).mkdir(parents=True)
        apt = ["apt-get", "-qq", "-o", f"Dir::State::lists={folder}/lists"]
        apt += ["-o", f"Dir::Cache={folder}", "-o", "APT::Sandbox::User=root"]
        subprocess.run([*apt, "update"], check=True)
        download = ["install", "--download-only", "--reinstall", "--no-install-recommends"]
        subprocess.run([*apt, *download, *packages], check=True)
        for archive in (folder / "archives").glob("*.deb"):
            subprocess.run(["dpkg", "--extract", archive, folder], check=True)

    return cached("debian", packages, fill)


def helm():
    return from_conda_forge(HELM) / "bin/helm"
