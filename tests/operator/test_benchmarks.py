"""A CacheBenchmark's Job and status. tests/e2e/cluster runs a real one."""

import pytest

from breakeven_operator.kinds import CACHE_BENCHMARK, JOB, NETWORK_POLICY, POD
from tests.support.kubernetes.processes import eventually

pytestmark = pytest.mark.usefixtures("operator")


def start(model, **spec):
    metadata = {"name": "trial", "namespace": model.namespace}
    model.cluster.apply(CACHE_BENCHMARK.new(metadata, spec={"servedModel": "llama", **spec}))


def wait_for(model, phase, words):
    def check():
        status = model.cluster.get(CACHE_BENCHMARK, model.namespace, "trial")["status"]
        assert status["phase"] == phase
        assert words in status["message"]
        return status

    return eventually(check)


def test_a_benchmark_waits_for_its_model_to_exist_and_to_be_resumed(cluster, model):
    start(model)
    wait_for(model, "Waiting", "no ServedModel llama")

    model.apply(paused=True)
    wait_for(model, "Waiting", "is paused")
    assert not cluster.list(JOB, model.namespace)

    model.apply(paused=False)
    eventually(lambda: cluster.list(JOB, model.namespace))


def test_a_benchmark_takes_no_serving_gpu_and_says_so_at_its_deadline(model, node):
    node.set_gpus(1)
    pods = model.apply().settle().lifetimes()

    start(model, deadline="12s")

    wait_for(model, "Failed", "Insufficient nvidia.com/gpu")
    assert model.lifetimes() == pods


def test_a_failed_benchmark_gives_the_cause_and_is_not_run_again(cluster, model, node):
    node.starts_pods = False
    probe = {"name": "engine", "startupProbe": {"periodSeconds": 9}}
    model.apply(podTemplate={"spec": {"containers": [probe]}})
    start(model, concurrency=[2, 4])
    [pod] = eventually(lambda: cluster.list(POD, model.namespace, "breakeven.dev/benchmark=trial"))
    assert "breakeven.dev/model" not in pod["metadata"]["labels"]
    fence = cluster.get(NETWORK_POLICY, model.namespace, "trial-bench")["spec"]
    assert fence["podSelector"]["matchLabels"].items() <= pod["metadata"]["labels"].items()
    assert (fence["policyTypes"], fence.get("ingress")) == (["Ingress"], None)
    assert pod["spec"]["containers"][0]["args"][-2:] == ["--concurrency=2", "--concurrency=4"]

    ended = {"exitCode": 1, "message": "loading\nerror: the prompts do not fit\n"}
    engine = {"name": "engine", "ready": False, "restartCount": 0, "state": {"terminated": ended}}
    path = POD.path(model.namespace, pod["metadata"]["name"])
    cluster.patch(f"{path}/status", {"status": {"phase": "Failed", "containerStatuses": [engine]}})

    wait_for(model, "Failed", "the prompts do not fit")
    model.kubectl("delete", "job/trial-bench")
    node.starts_pods = True
    model.apply(replicas=2).settle()
    assert not cluster.list(JOB, model.namespace)


def test_a_models_other_containers_do_not_keep_its_benchmark_running(cluster, model):
    fetch, logs = ({"name": name, "image": "tool:1"} for name in ("fetch", "logs"))
    model.apply(podTemplate={"spec": {"initContainers": [fetch], "containers": [logs]}})
    start(model)

    [job] = eventually(lambda: cluster.list(JOB, model.namespace))

    pod = job["spec"]["template"]["spec"]
    assert [each["name"] for each in pod["containers"]] == ["engine"]
    started = [(each["name"], each.get("restartPolicy")) for each in pod["initContainers"]]
    assert started == [("fetch", None), ("logs", "Always")]


def test_a_benchmark_whose_init_container_fails_does_not_wait_for_ever(cluster, model, node):
    node.starts_pods = False
    model.apply()
    start(model)
    [pod] = eventually(lambda: cluster.list(POD, model.namespace, "breakeven.dev/benchmark=trial"))

    ended = {"terminated": {"exitCode": 7}}
    fetch = {"name": "fetch", "ready": False, "restartCount": 0, "state": ended}
    failed = {"status": {"phase": "Failed", "initContainerStatuses": [fetch]}}
    cluster.patch(f"{POD.path(model.namespace, pod['metadata']['name'])}/status", failed)

    wait_for(model, "Failed", "exited with code 7")
