"""vLLM's toggles, upgrades and benchmarks, with the real controllers and scheduler."""

import json

import pytest

from breakeven_operator.kinds import CACHE_BENCHMARK, DEPLOYMENT, JOB, POD
from breakeven_operator.workloads import is_ready
from tests.operator.served import Served
from tests.support.kubernetes.deployed import Deployed
from tests.support.kubernetes.processes import eventually
from tests.support.summaries import planted_summary


@pytest.fixture
def model(model):
    model.spec["runtime"] = "VLLM"
    return model


@pytest.fixture(scope="class")
def operator(start_operator):
    """Not for the whole module, where one test starts operators of its own."""
    with start_operator() as operator:
        yield operator
        assert operator.stop() == 0
    assert "Traceback" not in operator.output


def modes(model):
    return [pod["spec"]["containers"][0]["args"][-1] for pod in model.pods("engine")]


def images(model):
    return {each["image"] for pod in model.pods("engine") for each in pod["spec"]["containers"]}


def end(model, pod, container, **how):
    state = {"name": container, "ready": False, "restartCount": 0, "state": {"terminated": how}}
    path = POD.path(model.namespace, pod["metadata"]["name"])
    model.cluster.patch(f"{path}/status", {"status": {"containerStatuses": [state]}})


def begin_toggle(model, node):
    """Returns the new pod, which does not get ready."""
    node.starts_pods = False
    model.apply(caching={"mode": "Never"}).wait_for("Progressing", "Toggling")
    [new] = eventually(lambda: [pod for pod in model.pods("engine") if not is_ready(pod)])
    return new


def test_an_upgrade_restarts_no_vllm_and_a_rollback_outlives_the_operator(
    start_operator, model, node
):
    with start_operator("--router-image=breakeven:old") as operator:
        engines = model.apply().settle().lifetimes("engine")
        assert operator.stop() == 0

    with start_operator("--router-image=breakeven:new") as operator:
        model.apply(caching={"window": "1m"}, servedNames=["chat"]).settle()
        assert model.lifetimes("engine") == engines
        new = begin_toggle(model, node)
        assert new["spec"]["containers"][1]["image"] == "breakeven:new"
        assert operator.stop() == 0

    end(model, new, "engine", exitCode=1)
    with start_operator("--router-image=breakeven:new") as operator:
        eventually(lambda: model.status["caching"]["reason"] == "RolledBack")
        assert model.settle().lifetimes("engine") == engines
        assert "exited with code 1" in model.status["caching"]["message"]

        node.starts_pods = True
        model.kubectl("rollout", "restart", "deployment/llama-engine")
        eventually(lambda: images(model) == {"vllm/vllm-openai:v0.36.0", "breakeven:new"})
        assert operator.stop() == 0


@pytest.mark.usefixtures("operator")
class TestWithOneOperator:
    def test_with_no_spare_gpu_a_toggle_stops_one_engine_at_a_time(self, model, node):
        node.set_gpus(2)
        model.apply(replicas=2).settle()

        model.apply(caching={"mode": "Never"})

        eventually(lambda: modes(model) == ["--no-enable-prefix-caching"] * 2)
        assert "restart" not in model.settle().status["caching"]
        assert (node.fewest_engines, len(node.started)) == (1, 2 + 2 + 2)

    def test_a_toggle_never_stops_the_only_engine(self, model, node):
        node.set_gpus(1)
        engines = model.apply(startupTimeout="3s", drainTimeout="0s").settle().lifetimes("engine")

        model.apply(caching={"mode": "Never", "window": "2s"})

        eventually(lambda: model.status["caching"]["reason"] == "RolledBack")
        assert model.settle().lifetimes("engine") == engines

    def test_a_toggle_waits_for_another_rollout(self, model, node):
        model.apply().settle()
        node.starts_pods = False
        model.apply(image="vllm:next").wait_for("Progressing", "RollingOut")

        model.apply(caching={"mode": "Never"})

        eventually(lambda: model.status["caching"]["reason"] == "RolloutInProgress")
        node.starts_pods = True
        eventually(lambda: modes(model) == ["--no-enable-prefix-caching"])

    def test_a_hand_edit_is_undone_and_arguments_that_miss_the_gpus_are_named(self, model):
        model.apply(gpus=2).settle()
        template = model.child(DEPLOYMENT, "engine")["spec"]["template"]
        assert "--tensor-parallel-size=2" in template["spec"]["containers"][0]["args"]

        model.kubectl("set", "image", "deployment/llama-engine", "engine=other:1")
        eventually(lambda: model.child(DEPLOYMENT, "engine")["spec"]["template"] == template)

        model.apply(vllm={"args": ["--tensor-parallel-size=4"]})
        model.wait_for("Degraded", "InvalidSpec", saying="spec.gpus is 2")

    def test_benchmarks_take_turns_use_only_a_spare_gpu_and_feed_the_decision(
        self, cluster, model, node, tmp_path
    ):
        def benchmarks():
            return cluster.list(CACHE_BENCHMARK, node.name)

        def running_pod():
            [pod] = filter(is_ready, cluster.list(POD, node.name, "breakeven.dev/benchmark"))
            return pod

        node.set_gpus(1)
        ours = {"app.kubernetes.io/managed-by": "breakeven"}
        other = Deployed(cluster, node.name, "other", model="a/b", replicas=0, paused=True).apply()
        earlier = {"name": "earlier", "namespace": node.name, "labels": ours}
        cluster.apply(CACHE_BENCHMARK.new(earlier, spec={"servedModel": "other"}))
        model.apply().settle().wait_for("TaxKnown", "AwaitingTraffic")
        with Served(model, tmp_path, toggles_live=False) as served:
            for _ in range(10):
                served.send()
            model.apply(caching={"window": "1m"}).wait_for("TaxKnown", "Queued")

            cluster.delete(other.path)
            eventually(lambda: benchmarks()[0]["status"]["phase"] == "Failed")
            model.apply(caching={"window": "2m"})
            model.wait_for("TaxKnown", "NoSpareGPU", saying="spec.caching.tax")
            assert model.status["caching"]["enabled"]
            node.set_gpus(2)
            eventually(running_pod, retrying=ValueError)

            model.apply(replicas=2).settle()
            model.wait_for("TaxKnown", "NoSpareGPU", saying="an engine needs its room")
            assert not cluster.list(JOB, node.name)

            node.set_gpus(3)
            model.kubectl("delete", "cachebenchmarks", "--all")
            pod = eventually(running_pod, retrying=ValueError)
            end(model, pod, "adapter", exitCode=0, message=json.dumps(planted_summary(0.25)))
            model.wait_for("TaxKnown", "Measured", saying="25.0%")
            eventually(lambda: served.engine.cost.step == 0.125)
            eventually(lambda: model.status["caching"]["tax"] == 0.25)

        [benchmark] = benchmarks()
        assert (benchmark["spec"]["promptTokens"], benchmark["spec"]["outputTokens"]) == (400, 1)
