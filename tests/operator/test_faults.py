"""The operator under a slow or refusing API server, and with rivals, restarts and no CRDs."""

import itertools
import os
import subprocess
import sys
import time
from datetime import datetime

import httpx
import pytest

from breakeven_operator.kinds import DEPLOYMENT, LEASE, SERVED_MODEL
from breakeven_operator.workloads import is_ready
from tests.operator.conftest import install, operator_for
from tests.operator.faulty_proxy import FaultyProxy
from tests.support.kubernetes.control_plane import ControlPlane
from tests.support.kubernetes.deployed import Deployed
from tests.support.kubernetes.pretend_node import PretendNode
from tests.support.kubernetes.processes import eventually, free_ports, in_background


@pytest.fixture(autouse=True)
def free_lease(cluster):
    """An operator that a test killed would make the next one wait."""
    yield
    cluster.http.delete(LEASE.path("breakeven", "breakeven-operator"))


@pytest.fixture(scope="module", autouse=True)
def left_alone(tmp_path_factory):
    """A cluster of its own, whose idle minute passes while the other tests run."""
    with ControlPlane(tmp_path_factory.mktemp("idle")) as plane:
        cluster = plane.start(install)
        operator = plane.enter_context(operator_for(cluster))
        with PretendNode(cluster, "idle"):
            Deployed(cluster, "idle", "healthy", model="m").apply().settle()
            stuck = Deployed(cluster, "idle", "stuck", model="m", nodeSelector={"no": "such"})
            stuck.apply().wait_for("Degraded", "Unschedulable")
            eventually(lambda: sum(map(is_ready, stuck.pods())) == 2)
        yield cluster, operator


@pytest.fixture
def proxy(cluster):
    with in_background(FaultyProxy(cluster)) as proxy:
        yield proxy


def test_one_changed_setting_under_a_lagging_watch_replaces_each_engine_once(
    start_operator, proxy, model, node
):
    with start_operator(server=proxy.url):
        model.apply(replicas=3).settle()
        proxy.watch_lag = 1.5

        model.apply(engine={"maxNumSeqs": 8}).settle()

        assert len(node.started) == 2 + 3 + 3
        assert len(model.kubectl("get", "replicasets", "--no-headers").splitlines()) == 3


def test_twenty_edits_during_a_slow_reconcile_end_at_the_last(start_operator, proxy, model):
    with start_operator(server=proxy.url):
        model.apply().settle()
        proxy.write_delay = 1

        for number in range(1, 21):
            edited = model.cluster.patch(model.path, {"spec": {"engine": {"maxNumSeqs": number}}})
            time.sleep(0.05)

        eventually(lambda: model.status["observedGeneration"] == edited["metadata"]["generation"])
        [engine] = model.child(DEPLOYMENT, "engine")["spec"]["template"]["spec"]["containers"]
        assert "--max-num-seqs=20" in engine["args"]


def test_after_a_while_of_401_an_edit_is_reconciled_or_the_operator_has_exited(
    start_operator, proxy, model
):
    with start_operator(server=proxy.url) as operator:
        model.apply().settle()
        proxy.refuse_with = 401
        eventually(lambda: proxy.refused > 20 or operator.process.poll() is not None)
        proxy.refuse_with = None

        model.apply(replicas=2)

        eventually(lambda: operator.process.poll() or model.status["readyReplicas"] == 2)
        assert operator.process.poll() is None or "error: lost Lease" in operator.output
        assert "Traceback" not in operator.output


def test_a_model_whose_deletion_the_watch_missed_is_let_go(cluster, start_operator, proxy, model):
    [port] = free_ports(1)

    def is_known():
        return (
            model.namespace in httpx.get(f"http://127.0.0.1:{port}/metrics", trust_env=False).text
        )

    with start_operator(f"--port={port}", server=proxy.url):
        model.apply().settle()
        assert is_known()
        proxy.loses_events = True

        cluster.delete(model.path)

        eventually(lambda: not is_known())
        eventually(lambda: not cluster.list(DEPLOYMENT, model.namespace))


def test_one_of_two_operators_writes_and_the_other_takes_over(cluster, start_operator, model):
    def writers():
        """The tokens that wrote to the model or its children, in order of appearance."""
        writes = [
            w for w in cluster.audited_writes() if model.namespace in w["requestURI"].split("/")
        ]
        ids = [w["user"]["extra"]["authentication.kubernetes.io/credential-id"][0] for w in writes]
        return [token for token, _ in itertools.groupby(ids)]

    with start_operator() as first:
        eventually(lambda: "active" in first.output)
        with start_operator() as second:
            eventually(lambda: "standing by" in second.output)
            model.apply().settle()
            assert len(writers()) == 1

            first.kill()
            model.apply(replicas=2).settle()

            assert len(writers()) == 2

            # An operator that finds its Lease taken stops.
            lease = LEASE.path("breakeven", "breakeven-operator")
            cluster.patch(lease, {"spec": {"holderIdentity": "another"}})
            assert second.process.wait(60) == 1
            assert second.output.splitlines()[-1].startswith("error: lost Lease")


def test_with_the_operator_stopped_nothing_blocks_a_namespaces_deletion(
    cluster, start_operator, model
):
    with start_operator() as operator:
        model.apply().settle()
        assert operator.stop() == 0
    assert "finalizers" not in model.child(SERVED_MODEL)["metadata"]

    cluster.kubectl("delete", "namespace", model.namespace, "--timeout=120s")

    assert not model.child(SERVED_MODEL)


def test_an_operator_that_starts_before_its_crds_reconciles_the_first_resource(
    cluster, start_operator, model
):
    cluster.kubectl("delete", "crds", "--all")
    with start_operator() as operator:
        eventually(lambda: "waiting for the CRDs" in operator.output)

        cluster.install_chart()
        cluster.kubectl("wait", "crd", "--all", "--for=condition=Established")

        model.apply().wait_for("Ready", "Serving")


@pytest.mark.parametrize("content", [None, "", "clusters: [\n"])
def test_a_missing_or_broken_kubeconfig_gets_one_line(tmp_path, content):
    kubeconfig = tmp_path / "kubeconfig"
    if content is not None:
        kubeconfig.write_text(content)
    command = [sys.executable, "-m", "breakeven_cli", "operator"]

    done = subprocess.run(
        command, env={**os.environ, "KUBECONFIG": str(kubeconfig)}, capture_output=True, text=True
    )

    assert done.returncode == 1
    [line] = done.stderr.splitlines()
    assert line.startswith("error: no cluster to connect to")


def test_an_idle_minute_has_no_write_and_no_log_line(left_alone):
    cluster, operator = left_alone

    def quiet_seconds():
        written = datetime.fromisoformat(cluster.audited_writes()[-1]["stageTimestamp"])
        logged = operator.log.stat().st_mtime
        return time.time() - max(written.timestamp(), logged)

    eventually(lambda: quiet_seconds() > 60, 120)
    assert operator.process.poll() is None
