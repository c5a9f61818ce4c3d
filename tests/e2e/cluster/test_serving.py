"""Real images, pods and Services. Pods take long to start, so the tests share two models."""

import re

import pytest

from breakeven_core import protocol
from breakeven_operator.kinds import CACHE_BENCHMARK, POD, SECRET
from tests.e2e.cluster.clients import SHARED, Traffic, client_of
from tests.e2e.cluster.conftest import set_gpus
from tests.e2e.cluster.hub import Hub
from tests.e2e.cluster.models import (
    NAMESPACE,
    PATIENCE,
    SMALL,
    answers,
    ask_engine,
    caches,
    claim,
    install,
)
from tests.e2e.cluster.prometheus import Prometheus
from tests.support.kubernetes import images, node
from tests.support.kubernetes.deployed import Deployed
from tests.support.kubernetes.processes import eventually, in_background
from tests.support.kubernetes.tools import ROOT

# The client has marked plain completions as deprecated.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated")


@pytest.fixture(scope="module")
def hub(model_files):
    with in_background(Hub(node.ADDRESS, "acme/tiny", model_files, token="hf_private")) as hub:
        yield hub


@pytest.fixture(scope="module")
def models(cluster, installed, preloaded, hub):
    """`chat` comes from a private Hub model and keeps its download. `docs` never asks a Hub."""
    cluster.apply(
        SECRET.new({"name": "hub", "namespace": NAMESPACE}, stringData={"token": "hf_private"})
    )
    downloads = cluster.folder / "downloads"
    downloads.mkdir()
    downloads.chmod(0o777)  # a hostPath takes no fsGroup
    chat = Deployed(cluster, NAMESPACE, "chat", model="acme/tiny", **SMALL).apply(
        hub={"endpoint": hub.url, "tokenSecret": {"name": "hub"}},
        modelVolume=claim(cluster, "downloads", downloads),
        servedNames=["acme/tiny"],
    )
    docs = Deployed(cluster, NAMESPACE, "docs", model="/models/tiny", gpus=0, **SMALL).apply(
        modelVolume=preloaded, router={"replicas": 1}
    )
    for model in (chat, docs):
        model.wait_for("Ready", "Serving", PATIENCE)
        eventually(lambda model=model: answers(model, None) == 200)
    yield chat, docs
    cluster.delete(chat.path)


@pytest.fixture(scope="module")
def chat(models):
    return models[0]


@pytest.fixture(scope="module")
def prometheus(cluster):
    with Prometheus(cluster) as prometheus:
        yield prometheus


def test_two_models_decide_for_themselves_and_no_pod_restarts(prometheus, models):
    chat, docs = models
    before = chat.lifetimes() | docs.lifetimes()

    with Traffic(chat, SHARED, users=1) as to_chat, Traffic(docs, users=1) as to_docs:
        eventually(lambda: caches(docs, False))
        eventually(lambda: chat.status["caching"]["hitRate"] > 0.5)
        assert "toggles" not in chat.status

        to_chat.prefix, to_docs.prefix = "", SHARED
        eventually(lambda: caches(docs, True) and caches(chat, False))

    assert chat.lifetimes() | docs.lifetimes() == before
    eventually(lambda: {"CachingOff", "CachingOn"} <= {event["reason"] for event in docs.events()})
    table = chat.kubectl("get", "servedmodels")
    print(table)
    assert re.search(r"^chat +True +1/1 +Off +[0-9.]+% +[0-9.]+% ", table, re.MULTILINE)


def test_every_panel_and_alert_finds_its_series_in_prometheus(prometheus, chat):
    values = {"$namespace": NAMESPACE, "$model": "chat", "$__rate_interval": "5m"}
    with Traffic(chat, users=1):
        for panel in prometheus.dashboard["panels"]:
            for target in panel["targets"]:
                query = re.sub(r"\$\w+", lambda variable: values[variable[0]], target["expr"])
                [first, *_] = eventually(lambda query=query: prometheus.query(query))
                assert first["value"][1] != "NaN", query

    for name, alert in prometheus.alerts().items():
        assert alert["health"] == "ok", name
        for series in re.findall(r"breakeven_\w+", alert["query"]):
            assert prometheus.query(series), f"{name} reads {series}"
        assert alert["state"] == "inactive", name
    autoscaling = (ROOT / "manifests/examples/autoscaling.yaml").read_text()
    [queue_depth] = set(re.findall(r"breakeven_\w+", autoscaling))
    assert prometheus.query(f'{queue_depth}{{namespace="{NAMESPACE}", model="chat"}}')
    scraped = {each["metric"]["pod"].rsplit("-", 2)[0] for each in prometheus.query("up == 1")}
    assert {"breakeven-operator", "chat-router", "chat-engine"} <= scraped


def test_keys_are_tenants_and_rotate_without_a_restart(cluster, models):
    _, docs = models
    docs.apply(caching={"mode": "Always"})
    before, old = docs.lifetimes(), cluster.secret(NAMESPACE, "docs-api-keys")["default"]
    assert answers(docs, "not-a-key") == 401
    [engine] = docs.pods("engine")
    assert ask_engine(engine, protocol.STATE_PATH, old).status_code == 401

    keys = {"default": "sk-rotated-0123456789abcdef", "search": "sk-search-0123456789abcdef"}
    cluster.patch(SECRET.path(NAMESPACE, "docs-api-keys"), {"stringData": keys})
    eventually(lambda: answers(docs, keys["search"]) == 200)

    def cached_tokens(key):
        with client_of(docs, key) as client:
            reply = client.completions.create(model="docs", prompt="private " * 40, max_tokens=1)
        return reply.usage.prompt_tokens_details.cached_tokens

    assert answers(docs, old) == 401
    assert cached_tokens(keys["default"]) == 0
    assert cached_tokens(keys["default"]) > 0
    assert cached_tokens(keys["search"]) == 0
    assert docs.lifetimes() == before


def test_an_engine_pod_can_compile_and_load_c_as_triton_does(chat):
    script = """
        echo '#include <Python.h>' > /tmp/launcher.c
        include=$(python -c 'import sysconfig; print(sysconfig.get_paths()["include"])')
        gcc -shared -fPIC -I"$include" -o /tmp/launcher.so /tmp/launcher.c
        python -c 'import ctypes, os; ctypes.CDLL("/tmp/launcher.so"); print(os.getuid())'
    """
    assert chat.kubectl("exec", "deployment/chat-engine", "--", "sh", "-ec", script) == "65532\n"


def test_a_benchmark_runs_away_from_the_live_traffic_and_reports(cluster, models):
    _, docs = models
    before = docs.lifetimes()
    shape = {"promptTokens": 256, "outputTokens": 4, "concurrency": [2], "rounds": 3}
    metadata = {"name": "trial", "namespace": NAMESPACE}

    cluster.apply(CACHE_BENCHMARK.new(metadata, spec={"servedModel": "docs", **shape}))

    def status():
        return cluster.get(CACHE_BENCHMARK, NAMESPACE, "trial")["status"]

    eventually(lambda: status()["completionTime"], PATIENCE)
    assert status()["phase"] == "Succeeded", status()
    [result] = status()["result"]["results"]
    assert result["hitRate"] == pytest.approx(7 / 8, abs=0.07)
    assert docs.lifetimes() == before
    print(docs.kubectl("get", "cachebenchmarks"))


def test_a_model_that_was_downloaded_once_serves_with_no_hub(cluster, chat):
    offline = Deployed(cluster, NAMESPACE, "offline", **chat.spec)
    offline.apply(hub={"offline": True}, router={"replicas": 1})

    offline.wait_for("Ready", "Serving", PATIENCE)
    eventually(lambda: answers(offline, None) == 200)
    with client_of(offline) as client:
        reply = client.completions.create(model="acme/tiny", prompt="Hello", max_tokens=1)
    assert reply.usage.completion_tokens == 1
    cluster.delete(offline.path)


def test_each_cause_of_failure_shows_in_the_status(cluster, models, hub, prometheus):
    _, docs = models
    cluster.delete(docs.path)
    causes = {
        "Unschedulable": ({"resources": {"requests": {"memory": "64Ti"}}}, "Insufficient memory"),
        "ImagePullFailed": ({"image": f"{images.REGISTRY}/missing:1"}, "missing:1"),
        "StartFailed": (
            {"model": "acme/tyni", "hub": {"endpoint": hub.url}},
            "'acme/tyni' is neither",
        ),
        "OutOfMemory": (
            {"resources": {"limits": {"cpu": "500m", "memory": "24Mi"}}},
            "memory limit",
        ),
    }
    no_routers = {"replicas": 1, "podTemplate": {"spec": {"schedulingGates": [{"name": "held"}]}}}
    broken = {
        reason: Deployed(cluster, NAMESPACE, reason.lower(), **docs.spec).apply(
            router=no_routers, **fault
        )
        for reason, (fault, _) in causes.items()
    }

    for reason, (_, words) in causes.items():
        broken[reason].wait_for("Ready", reason, PATIENCE, saying=words)
    eventually(lambda: len(prometheus.alerts()["BreakevenModelDown"]["alerts"]) == len(causes))
    for model in broken.values():
        cluster.delete(model.path)


def test_serving_goes_on_without_the_operator_and_the_dwell_time_outlives_it(cluster, chat):
    chat.apply(caching={"window": "4s", "minDwell": "1h"})
    with Traffic(chat, SHARED, users=1) as traffic:
        eventually(lambda: caches(chat, True))
        before, pods = chat.status["caching"], chat.lifetimes()

        cluster.run("helm", "uninstall", "breakeven", "--namespace=breakeven", "--wait")
        eventually(lambda: not cluster.list(POD, "breakeven"))
        traffic.prefix, served = "", traffic.served
        eventually(lambda: traffic.served > served + 20)
        install(cluster)

        eventually(lambda: chat.status["caching"]["reason"] == "MinDwell")
        assert chat.status["caching"]["lastTransitionTime"] == before["lastTransitionTime"]
        assert caches(chat, True)
        assert chat.lifetimes() == pods

        chat.apply(caching=SMALL["caching"])
        eventually(lambda: caches(chat, False))


def test_changes_under_load_fail_no_request(cluster, chat, hub):
    """The node's DNS caches for 30 s, so routers learn of engines late."""

    def replaced(component, change):
        old = chat.lifetimes(component).keys()
        change()
        eventually(lambda: not old & chat.lifetimes(component).keys(), PATIENCE)

    def engines_are_ready(count):
        return chat.status["readyReplicas"] == len(chat.pods("engine")) == count

    set_gpus(cluster, 2)
    chat.apply(caching={"mode": "Never"})
    with Traffic(chat, users=3, tokens=48):
        chat.kubectl("scale", "servedmodel/chat", "--replicas=2")
        replaced("router", lambda: chat.kubectl("rollout", "restart", "deployment/chat-router"))
        chat.settle(PATIENCE)

        # Every GPU is taken, so an old engine stops first.
        replaced("engine", lambda: chat.apply(engine={"kvCacheTokens": 8192}))
        eventually(lambda: engines_are_ready(2), PATIENCE)
        eventually(lambda: caches(chat, False))

        chat.kubectl("scale", "servedmodel/chat", "--replicas=1")
        chat.settle(PATIENCE)

        # Now one is spare, and the only engine is replaced with no gap.
        replaced(None, lambda: install(cluster, f"image.tag={images.NEXT_VERSION}", "replicas=2"))

    assert {pod["spec"]["containers"][0]["image"][-5:] for pod in chat.pods()} == {":next"}
    assert hub.downloads.count("model.safetensors") == 1
