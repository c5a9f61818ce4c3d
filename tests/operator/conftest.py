"""One control plane with the chart installed. Operators run beside it, with the chart's rights."""

import functools
import itertools

import pytest

from breakeven_operator.kinds import SERVED_MODEL
from tests.support.kubernetes.control_plane import ControlPlane
from tests.support.kubernetes.deployed import Deployed
from tests.support.kubernetes.pretend_node import PretendNode
from tests.support.kubernetes.processes import breakeven

_numbers = itertools.count(1)


def install(cluster):
    cluster.create_namespace("breakeven", on_node="none")  # the chart's own pod stays Pending
    cluster.install_chart()
    cluster.kubectl("wait", "crd", "--all", "--for=condition=Established")


def operator_for(cluster, *arguments, **account):
    env = {**cluster.env, "KUBECONFIG": str(cluster.operator_kubeconfig(**account))}
    log = cluster.folder / f"operator-{next(_numbers)}.log"
    return breakeven(log, "operator", *arguments, env=env)


@pytest.fixture(scope="package")
def cluster(tmp_path_factory):
    with ControlPlane(tmp_path_factory.mktemp("cluster")) as plane:
        yield plane.start(install)


@pytest.fixture(scope="package")
def start_operator(cluster):
    """Use its result in a `with` block."""
    return functools.partial(operator_for, cluster)


@pytest.fixture(scope="module")
def operator(start_operator):
    with start_operator() as operator:
        yield operator
        assert operator.stop() == 0
    assert "Traceback" not in operator.output


@pytest.fixture
def node(cluster):
    with PretendNode(cluster, f"test-{next(_numbers)}") as node:
        yield node
        cluster.http.delete(SERVED_MODEL.path(node.name))


@pytest.fixture
def model(cluster, node):
    """A ServedModel's place in the test's namespace. `model.apply(...)` creates it."""
    return Deployed(cluster, node.name, "llama", model="meta-llama/Llama-3.1-8B")
