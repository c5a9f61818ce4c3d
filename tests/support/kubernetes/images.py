"""Builds the project's Dockerfile with buildah, on a Debian base made with debootstrap."""

import os
import shlex
import shutil
import subprocess
from pathlib import Path

import yaml

from tests.support.kubernetes import tools
from tests.support.kubernetes.cluster import CHART

REGISTRY = "localhost"
VERSION = yaml.safe_load((CHART / "Chart.yaml").read_text())["appVersion"]
NEXT_VERSION = "next"
"""A second tag of the same images, to upgrade to."""
PRODUCT_IMAGES = [f"{REGISTRY}/breakeven", f"{REGISTRY}/breakeven-engine"]
PAUSE_IMAGE = f"{REGISTRY}/pause:1"

_BASE_IMAGE = f"{REGISTRY}/debian:bookworm"
_PIP_SETTINGS = ["PIP_INDEX_URL", "PIP_EXTRA_INDEX_URL", "PIP_FIND_LINKS", "PIP_CERT"]


def build(folder):
    """Puts an archive of each image in `folder`. Layers are kept between runs."""
    buildah, flags = _buildah()
    base = tools.cached("base", "bookworm", _bootstrap)
    for target, name in (("base", _BASE_IMAGE), ("pause", PAUSE_IMAGE)):
        _run(*buildah, "build", *flags, "--quiet", "--target", target, "--tag", name, base)
    flags += ["--build-arg", f"BASE_IMAGE={_BASE_IMAGE}", *_pip_flags()]
    settings = [f"BUILDER={shlex.join(buildah)}", f"BUILD_FLAGS={shlex.join(flags)}", "REGISTRY="]
    _run("make", "--silent", "--directory", tools.ROOT, "images", *settings)

    folder.mkdir()
    for number, name in enumerate([PAUSE_IMAGE, *(f"{each}:{VERSION}" for each in PRODUCT_IMAGES)]):
        _run(*buildah, "push", "--quiet", name, f"docker-archive:{folder}/{number}.tar:{name}")
    _run(*buildah, "rmi", "--prune", stdout=subprocess.DEVNULL)


def _buildah():
    """A buildah that keeps its settings and files out of the machine's own, and its build flags."""
    prefix, home = tools.from_conda_forge(tools.NODE), tools.CACHE / "buildah"
    home.mkdir(exist_ok=True)
    settings = home / "containers.conf"
    settings.write_text(f'[engine]\nhelper_binaries_dir = ["{prefix}/lib/podman"]\n')
    # It reads its trust policy from HOME, and caches in /var/lib, which it gets a blank one of.
    shutil.copytree(prefix / "etc/containers", home / ".config/containers", dirs_exist_ok=True)
    hide = 'mount -t tmpfs tmpfs /var/lib && exec "$@"'
    script = home / "buildah"
    storage = ["--root", home / "images", "--runroot", home / "run", "--storage-driver", "overlay"]
    command = ["unshare", "--mount", "sh", "-c", hide, "sh", prefix / "bin/buildah", *storage]
    variables = [f"HOME={home}", f"CONTAINERS_CONF={settings}"]
    script.write_text(f'#!/bin/sh\nexec env {shlex.join(map(str, variables + command))} "$@"\n')
    script.chmod(0o755)
    limits = ["--ulimit", "nofile=4096:4096", "--ulimit", "nproc=4096:4096"]
    flags = ["--layers", "--pull=never", "--network=host", f"--runtime={prefix}/bin/runc", *limits]
    return [str(script)], flags


def _bootstrap(folder):
    debian = tools.from_debian(tools.DEBIAN)
    keyring = next((debian / "usr/share/keyrings").glob("debian-archive-keyring.*"))
    _run(
        *["env", f"DEBOOTSTRAP_DIR={debian}/usr/share/debootstrap", "unshare", "--mount"],
        *[debian / "usr/sbin/debootstrap", "--variant=minbase", f"--keyring={keyring}"],
        *["bookworm", folder / "root", "http://deb.debian.org/debian"],
        stdout=subprocess.DEVNULL,
    )
    for leftovers in ("var/cache/apt", "usr/share/doc", "usr/share/locale"):
        shutil.rmtree(folder / "root" / leftovers)
    (folder / "Dockerfile").write_text(
        "FROM scratch AS base\nCOPY root /\n"
        'FROM base AS pause\nUSER 65535:65535\nENTRYPOINT ["/bin/sleep", "infinity"]\n'
    )


def _pip_flags():
    """pip gets this machine's settings, and a view of the files that they name."""
    flags = []
    for name in _PIP_SETTINGS:
        if value := os.environ.get(name):
            if Path(value).exists():
                flags += ["--volume", f"{Path(value).resolve()}:/mnt/{name}:ro"]
                value = f"/mnt/{name}"
            flags += ["--build-arg", f"{name}={value}"]
    return flags


def _run(*command, **options):
    subprocess.run(list(map(str, command)), check=True, **options)
