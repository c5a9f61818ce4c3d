"""vLLM's whole cycle, and the tiers' resources.

The cycle mostly waits, so it runs on a thread of its own beside the other tests. vLLM is played by
tests/support/fake_vllm.py, whose speed and tax are planted here. All else is real.
"""

import errno
from concurrent.futures import ThreadPoolExecutor

import httpx
import psutil
import pytest

from breakeven_core import protocol
from breakeven_operator.kinds import CACHE_BENCHMARK, Kind
from breakeven_operator.workloads import is_ready
from tests.e2e.cluster.clients import SHARED, Traffic
from tests.e2e.cluster.conftest import set_gpus
from tests.e2e.cluster.models import (
    NAMESPACE,
    PATIENCE,
    SMALL,
    answers,
    ask_engine,
    claim,
    engine_token,
)
from tests.support.kubernetes import images
from tests.support.kubernetes.deployed import Deployed
from tests.support.kubernetes.processes import eventually
from tests.support.kubernetes.tools import ROOT

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")

PLANTED = {"TAX": 1, "PREFILL_SECONDS": 2e-4, "STEP_SECONDS": 1e-3}
PINNED = 'Answer "$(HOME)" in 日本語.\n' + "Be kind and brief. " * 20


@pytest.fixture(scope="module")
def vllm(cluster, preloaded):
    script = "#!/usr/bin/env python3\n" + (ROOT / "tests/support/fake_vllm.py").read_text()
    metadata = {"name": "fake-vllm", "namespace": NAMESPACE}
    cluster.apply(Kind("ConfigMap", "v1", "").new(metadata, data={"vllm": script}))
    engine = {
        "name": "engine",
        "env": [{"name": f"FAKE_VLLM_{name}", "value": str(n)} for name, n in PLANTED.items()],
        "volumeMounts": [{"name": "fake", "mountPath": "/usr/local/bin"}],
    }
    fake = {"name": "fake", "configMap": {"name": "fake-vllm", "defaultMode": 0o555}}
    set_gpus(cluster, 2)
    return Deployed(cluster, NAMESPACE, "stock", model="/models/tiny", runtime="VLLM").apply(
        image=f"{images.REGISTRY}/breakeven:{images.VERSION}",
        vllm={"args": ["--num-gpu-blocks-override=128"]},
        podTemplate={"spec": {"containers": [engine], "volumes": [fake]}},
        modelVolume=preloaded,
        resources={"requests": {"cpu": "50m", "memory": "256Mi"}},
        router={"replicas": 1},
        caching={"window": "2s", "minDwell": "0s"},
    )


@pytest.fixture(scope="module", autouse=True)
def cycle(vllm):
    with ThreadPoolExecutor() as threads:
        yield threads.submit(go_off_and_on_again, vllm)


def go_off_and_on_again(model):
    """Returns the engine's state from before the first toggle, and its successor's after each."""
    seen = []

    def state_of(pod):
        return ask_engine(pod, protocol.STATE_PATH, engine_token(model)).json()

    def next_engine():
        pod = ready_engine(model, but=seen)
        seen.append(pod["metadata"]["uid"])
        return pod

    model.wait_for("Ready", "Serving", PATIENCE)
    eventually(lambda: answers(model, None) == 200)
    with Traffic(model, tokens=2) as traffic:
        states = [state_of(next_engine())]
        print(model.wait_for("TaxKnown", "Measured", PATIENCE)["message"])
        # The prompts are about to get longer, which would be measured again.
        model.apply(caching={**model.spec["caching"], "benchmark": "Never"})
        model.wait_for("Progressing", "Toggling", PATIENCE)
        traffic.prefix = SHARED
        states.append(state_of(next_engine()))
        last = next_engine()
        eventually(lambda: seen[0] not in model.lifetimes("engine"))
        eventually(lambda: state_of(last)["counters"]["cached_tokens"], PATIENCE)
        return [*states, state_of(last)]


@pytest.fixture(scope="module")
def tiered(cluster, preloaded):
    folder = cluster.folder / "disk-cache"
    folder.mkdir()
    folder.chmod(0o777)  # a hostPath takes no fsGroup
    impatient = {"name": "engine", "livenessProbe": {"periodSeconds": 2, "failureThreshold": 2}}
    model = Deployed(cluster, NAMESPACE, "tiered", model="/models/tiny", gpus=0, **SMALL).apply(
        modelVolume=preloaded,
        diskCacheVolume=claim(cluster, "disk-cache", folder),
        caching={"mode": "Always"},
        pinnedPrefixes=[PINNED],
        podTemplate={"spec": {"containers": [impatient]}},
        router={"podTemplate": {"spec": {"schedulingGates": [{"name": "held"}]}}},
    )
    yield model
    cluster.delete(model.path)


def ready_engine(model, but=()):
    def find():
        return [p for p in model.pods("engine") if is_ready(p) and p["metadata"]["uid"] not in but]

    return eventually(find, PATIENCE)[0]


def cached_tokens(model, pod, system):
    messages = [{"role": "system", "content": system}, {"role": "user", "content": "Hi"}]
    reply = httpx.post(
        f"http://{pod['status']['podIP']}:8000/v1/chat/completions",
        json={"model": model.name, "messages": messages, "max_tokens": 1},
        headers={"Authorization": f"Bearer {engine_token(model)}"},
        trust_env=False,
        timeout=60,
    )
    return reply.raise_for_status().json()["usage"]["prompt_tokens_details"]["cached_tokens"]


def disk_tier(model, pod):
    [tier] = ask_engine(pod, protocol.STATE_PATH, engine_token(model)).json()["tiers"]
    return tier


def test_another_pod_reaches_the_adapter_but_no_port_of_vllm(vllm):
    """This node enforces no NetworkPolicy, so only the loopback address keeps them closed."""
    pod = ready_engine(vllm)
    script = (
        "import socket, sys\n"
        "for port in (8000, 8001, 5557): print(socket.socket().connect_ex((sys.argv[1], port)))"
    )
    probe = ["--", "python", "-c", script]

    inside = vllm.kubectl("exec", pod["metadata"]["name"], "-c", "adapter", *probe, "127.0.0.1")
    vllm.wait_for("Ready", "Serving", PATIENCE)
    outside = vllm.kubectl("exec", "deployment/stock-router", *probe, pod["status"]["podIP"])

    assert inside.split() == ["0", "0", "0"]
    assert outside.split() == ["0", *[str(errno.ECONNREFUSED)] * 2]


def test_an_engine_that_fails_its_health_check_is_restarted(tiered):
    uid = ready_engine(tiered)["metadata"]["uid"]
    [server] = [
        process
        for process in psutil.process_iter(["cmdline"])
        if {"engine", "--served-model-name=tiered"} <= set(process.info["cmdline"] or [])
    ]

    server.suspend()

    eventually(lambda: tiered.lifetimes("engine")[uid] != [0], PATIENCE)
    ready_engine(tiered)


def test_a_new_pinned_prefix_rolls_the_pods_and_the_disk_tier_outlives_them(tiered):
    old = ready_engine(tiered)
    assert cached_tokens(tiered, old, PINNED) > 300
    assert [cached_tokens(tiered, old, SHARED) > 700 for _ in range(2)] == [False, True]
    eventually(lambda: disk_tier(tiered, old)["used_blocks"] > 700 / 16)

    tiered.apply(pinnedPrefixes=[PINNED[::-1]])

    new = ready_engine(tiered, but=[old["metadata"]["uid"]])
    assert cached_tokens(tiered, new, PINNED[::-1]) > 300
    eventually(lambda: disk_tier(tiered, new)["used_blocks"] > 700 / 16)


def test_vllm_is_measured_turned_off_and_turned_on_again_and_no_request_fails(cluster, vllm, cycle):
    states = cycle.result()

    assert [state["caching"] for state in states] == [True, False, True]
    assert [toggle["enabled"] for toggle in vllm.status["toggles"]] == [False, True]
    print(*(toggle["message"] for toggle in vllm.status["toggles"]), sep="\n")
    own = cluster.list(CACHE_BENCHMARK, NAMESPACE, "breakeven.dev/model=stock")
    last = max(own, key=lambda benchmark: benchmark["metadata"]["creationTimestamp"])
    assert (last["spec"]["promptTokens"], last["spec"]["outputTokens"]) == (200, 2)
    result = last["status"]["result"]
    measured = result["results"][-1]["throughput"]["tax"]["value"]
    assert vllm.status["caching"]["tax"] == pytest.approx(measured, rel=0.01)
    assert states[-1]["cost"] == result["cost"]
