"""Rollouts, scaling, pausing and node drains, with the real controllers and scheduler."""

import pytest

from breakeven_operator.kinds import DEPLOYMENT, POD, condition_of
from tests.support.kubernetes.pretend_node import minutes_ago
from tests.support.kubernetes.processes import eventually

pytestmark = pytest.mark.usefixtures("operator")


def pace(model):
    return model.child(DEPLOYMENT, "engine")["spec"]["strategy"]["rollingUpdate"]


def has_setting(pod, flag):
    return flag in pod["spec"]["containers"][0]["args"]


@pytest.mark.parametrize("replicas", [1, 3])
def test_a_rollout_completes_when_every_gpu_is_taken(model, node, replicas):
    node.set_gpus(replicas)
    model.apply(replicas=replicas).settle()

    model.apply(engine={"maxNumSeqs": 8}).settle()

    engines = model.pods("engine")
    assert [has_setting(pod, "--max-num-seqs=8") for pod in engines] == [True] * replicas
    assert len(node.started) == 2 + 2 * replicas
    assert node.fewest_engines == replicas - 1
    eventually(lambda: pace(model) == {"maxSurge": 1, "maxUnavailable": 0})


def test_with_a_spare_gpu_no_engine_stops_before_its_replacement_is_ready(model, node):
    node.set_gpus(2)
    model.apply().settle()

    model.apply(engine={"maxNumSeqs": 8}).settle()

    assert node.fewest_engines == 1


def test_a_rollout_completes_when_a_quota_holds_every_gpu(model):
    model.apply(replicas=2).settle()
    model.kubectl("create", "quota", "gpus", "--hard=requests.nvidia.com/gpu=2")
    eventually(lambda: "2/2" in model.kubectl("get", "quota"))

    model.apply(engine={"maxNumSeqs": 8}).settle()

    assert [has_setting(pod, "--max-num-seqs=8") for pod in model.pods("engine")] == [True] * 2


@pytest.mark.parametrize(
    "change",
    [
        {"nodeSelector": {"pool": "typo"}},
        {"resources": {"requests": {"memory": "64Ti"}}},
        {"rollout": "Surge", "engine": {"maxNumSeqs": 8}},
    ],
)
def test_no_engine_is_stopped_for_one_that_cannot_or_may_not_take_its_place(model, node, change):
    node.set_gpus(1)
    model.apply().settle()
    [serving] = model.lifetimes("engine")

    model.apply(**change)

    model.wait_for("Degraded", "Unschedulable")
    model.wait_for("Progressing", "RollingOut")
    model.apply(caching={"window": "1m"}).wait_for("Ready", "Serving")
    assert pace(model)["maxUnavailable"] == 0
    assert serving in model.lifetimes("engine")


def test_kubectl_scale_adds_and_removes_engines_and_restarts_none(model, node):
    model.apply().settle()

    model.kubectl("scale", "servedmodel/llama", "--replicas=3")
    assert model.settle().status["readyReplicas"] == 3
    scale = model.cluster.http.get(f"{model.path}/scale").json()["status"]
    assert scale["replicas"] == len(model.cluster.list(POD, node.name, scale["selector"])) == 3

    model.kubectl("scale", "servedmodel/llama", "--replicas=0")
    model.wait_for("Ready", "ScaledToZero")
    assert len(node.started) == 2 + 3


def test_caching_settings_and_new_names_restart_no_engine(model):
    model.apply().settle()
    engines = model.lifetimes("engine")

    model.apply(caching={"mode": "Never"}, servedNames=["chat"]).settle()

    assert model.lifetimes("engine") == engines


def test_a_paused_model_starts_but_holds_back_changes_until_it_is_resumed(model, node):
    model.apply(paused=True).wait_for("Ready", "Serving")
    eventually(lambda: model.child(DEPLOYMENT, "engine")["spec"]["paused"])

    model.apply(engine={"maxNumSeqs": 8}, caching={"mode": "Never"}, replicas=2)

    eventually(lambda: model.status["readyReplicas"] == 2)
    eventually(lambda: model.status["caching"]["enabled"])
    model.wait_for("Progressing", "Paused")
    assert len(node.started) == 2 + 2
    assert not any(has_setting(pod, "--max-num-seqs=8") for pod in model.pods("engine"))

    model.apply(paused=False).settle()
    assert all(has_setting(pod, "--max-num-seqs=8") for pod in model.pods("engine"))
    eventually(lambda: not model.status["caching"]["enabled"])


def test_a_drain_takes_one_engine_at_a_time_but_is_not_blocked_for_good(cluster, model, node):
    first, second = model.apply(replicas=2).settle().pods("engine")
    cluster.kubectl("cordon", node.name)

    def evict(pod):
        name = pod["metadata"]["name"]
        eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}}
        return cluster.http.post(f"{POD.path(node.name, name)}/eviction", json=eviction).is_success

    eventually(lambda: evict(first))
    model.wait_for("Degraded", "Unschedulable")
    assert not evict(second)

    def evict_much_later():
        conditions = [
            {**each, "lastTransitionTime": minutes_ago(11)} for each in model.status["conditions"]
        ]
        cluster.patch(f"{model.path}/status", {"status": {"conditions": conditions}})
        return evict(second)

    eventually(evict_much_later)


def test_a_pod_whose_volume_never_attaches_degrades_the_model_so_a_drain_can_end(model, node):
    model.apply().settle()
    node.starts_pods = False
    model.apply(replicas=2)

    def is_waiting(pod):
        return pod["status"]["phase"] == "Pending" and condition_of(pod, "PodScheduled")

    [pod] = eventually(lambda: list(filter(is_waiting, model.pods("engine"))))
    scheduled = {"type": "PodScheduled", "status": "True", "lastTransitionTime": minutes_ago(11)}
    path = POD.path(node.name, pod["metadata"]["name"])
    model.cluster.patch(f"{path}/status", {"status": {"conditions": [scheduled]}})

    model.wait_for("Degraded", "NotStarted", saying=pod["metadata"]["name"])


def test_an_eviction_is_reported_until_the_replacement_is_ready(model, node):
    [pod] = model.apply().settle().pods("engine")
    node.starts_pods = False
    cause = "The node was low on resource: ephemeral-storage."

    evicted = {"status": {"phase": "Failed", "reason": "Evicted", "message": cause}}
    model.cluster.patch(f"{POD.path(node.name, pod['metadata']['name'])}/status", evicted)

    model.wait_for("Ready", "Evicted", saying=cause)
    node.starts_pods = True
    model.wait_for("Degraded", "Healthy")


def test_a_new_engine_token_replaces_every_pod(cluster, model):
    old = model.apply().settle().lifetimes()

    model.kubectl("patch", "secret/llama-engine-token", "-p", '{"stringData": {"token": "new"}}')
    model.apply(caching={"window": "1m"}).settle()

    assert not old.keys() & model.lifetimes().keys()
