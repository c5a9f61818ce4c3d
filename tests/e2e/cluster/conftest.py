"""These tests run beside a real node, which `make test-cluster` starts."""

import os
from pathlib import Path

import pytest

from tests.e2e.cluster.models import NAMESPACE, claim, install
from tests.support.kubernetes import node
from tests.support.kubernetes.cluster import Cluster
from tests.support.models import tiny_model


def set_gpus(cluster, count):
    """Pods that ask for one are scheduled, find no GPU, and run on the CPU."""
    room = {field: {"nvidia.com/gpu": str(count)} for field in ("capacity", "allocatable")}
    cluster.patch(f"/api/v1/nodes/{node.NAME}/status", {"status": room})


@pytest.fixture(scope="package")
def cluster():
    if node.KUBECONFIG_VARIABLE not in os.environ:
        pytest.skip("needs the node of `make test-cluster`")
    cluster = Cluster(Path(os.environ[node.KUBECONFIG_VARIABLE]))
    set_gpus(cluster, 8)
    return cluster


@pytest.fixture(scope="package")
def model_files(cluster):
    folder = tiny_model("llama", cluster.folder / "volume/tiny")
    for path in folder.iterdir():
        path.chmod(0o644)
    return folder


@pytest.fixture(scope="package")
def installed(cluster):
    cluster.create_namespace("breakeven")
    cluster.create_namespace(NAMESPACE)
    install(cluster)


@pytest.fixture(scope="package")
def preloaded(cluster, installed, model_files):
    """A volume that holds `/models/tiny`."""
    return claim(cluster, "preloaded", model_files.parent)


@pytest.fixture(autouse=True)
def pods_on_failure(cluster, request):
    """The cluster ends with the run, so what it knows is printed while it lasts."""
    failed = request.session.testsfailed
    yield
    if request.session.testsfailed > failed:
        print(cluster.kubectl("get", "pods", "--all-namespaces", "--output=wide"))
        print(cluster.kubectl("get", "events", "--all-namespaces")[-6000:])
        for log in sorted(Path("/var/log/pods").glob("*/*/*.log")):
            print(f"{log}:\n{log.read_text()[-1500:]}")
