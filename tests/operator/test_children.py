"""What a ServedModel becomes on a real API server, and that it stays so."""

import json

import pytest

from breakeven_operator.kinds import (
    BUDGET,
    DEPLOYMENT,
    NETWORK_POLICY,
    SECRET,
    SERVED_MODEL,
    SERVICE,
)
from tests.support.kubernetes.deployed import Deployed
from tests.support.kubernetes.processes import eventually

pytestmark = pytest.mark.usefixtures("operator")

WATCHED_CHILDREN = [
    (SERVICE, None),
    (SERVICE, "engine"),
    (NETWORK_POLICY, "engine"),
    (BUDGET, "engine"),
    (BUDGET, "router"),
    (DEPLOYMENT, "engine"),
    (DEPLOYMENT, "router"),
]


def container(pod):
    return pod["spec"]["containers"][0]


def test_a_model_with_only_a_name_gets_a_gpu_engine_and_two_routers(model):
    model.apply().settle()

    [engine] = model.pods("engine")
    assert container(engine)["resources"]["limits"] == {"nvidia.com/gpu": "1"}
    assert "--model=meta-llama/Llama-3.1-8B" in container(engine)["args"]
    assert len(model.pods("router")) == 2
    assert model.status["endpoint"] == f"http://llama.{model.namespace}.svc:8000/v1"
    assert model.status["readyReplicas"] == 1
    header, row = model.kubectl("get", "servedmodels").splitlines()
    assert (
        " ".join(header.split()) == "NAME READY ENGINES CACHING HIT RATE TAX BREAK-EVEN HEALTH AGE"
    )
    assert row.split()[:4] == ["llama", "True", "1/1", "On"]


def test_every_setting_reaches_the_pods(model):
    gpu_pool = {"key": "pool", "operator": "Equal", "value": "gpu", "effect": "NoSchedule"}
    model.apply(
        revision="abc123",
        servedNames=["gpt-4o", "$(BREAKEVEN_ENGINE_TOKEN)"],
        image="registry.example.com/engine:7",
        imagePullSecrets=[{"name": "registry"}],
        resources={"limits": {"memory": "64Gi", "cpu": 8}},
        nodeSelector={"zone": "a"},
        tolerations=[gpu_pool],
        hub={"tokenSecret": {"name": "hub"}, "endpoint": "https://mirror.example.com"},
        modelVolume={"claimName": "models"},
        engine={"maxModelLen": 4096},
        router={"replicas": 3},
        podTemplate={
            "metadata": {"labels": {"team": "search", "breakeven.dev/model": "other"}},
            "spec": {"containers": [{"name": "engine", "env": [{"name": "TZ", "value": "UTC"}]}]},
        },
    )

    engine = eventually(lambda: model.pods("engine"))[0]
    assert engine["metadata"]["labels"]["team"] == "search"
    assert engine["spec"]["imagePullSecrets"] == [{"name": "registry"}]
    assert engine["spec"]["nodeSelector"]["zone"] == "a"
    assert gpu_pool in engine["spec"]["tolerations"]
    assert {"name": "models", "persistentVolumeClaim": {"claimName": "models"}} in engine["spec"][
        "volumes"
    ]
    assert container(engine)["image"] == "registry.example.com/engine:7"
    assert container(engine)["resources"]["limits"] == {
        "memory": "64Gi",
        "cpu": "8",
        "nvidia.com/gpu": "1",
    }
    assert {"--revision=abc123", "--max-model-len=4096"} <= set(container(engine)["args"])
    env = {
        each["name"]: each.get("value") or each["valueFrom"] for each in container(engine)["env"]
    }
    assert env["TZ"] == "UTC"
    assert env["HF_HOME"] == "/models/huggingface"
    assert env["HF_TOKEN"] == {"secretKeyRef": {"name": "hub", "key": "token"}}
    eventually(lambda: len(model.pods("router")) == 3)
    router = container(model.pods("router")[0])
    assert {"name": "HF_ENDPOINT", "value": "https://mirror.example.com"} in router["env"]
    assert "--served-model-name=gpt-4o" in router["args"]
    assert "--served-model-name=$$(BREAKEVEN_ENGINE_TOKEN)" in router["args"]


def test_a_name_with_dots_is_served_as_it_is_written(cluster, node):
    model = Deployed(cluster, node.name, "qwen2.5", model="Qwen/Qwen2.5-7B").apply().settle()

    assert model.status["endpoint"] == f"http://qwen2-5.{node.name}.svc:8000/v1"
    assert "--served-model-name=qwen2.5" in container(model.pods("router")[0])["args"]


def test_only_its_routers_and_the_operator_may_reach_an_engine(cluster, model):
    model.apply().settle()
    policy = model.child(NETWORK_POLICY, "engine")["spec"]

    def selected(selector, namespace=model.namespace):
        labels = ",".join(map("=".join, selector["matchLabels"].items()))
        pods = cluster.kubectl("get", "pods", "-n", namespace, "-l", labels, "-o", "name").split()
        return [name.removeprefix("pod/").rsplit("-", 2)[0] for name in pods]

    [rule] = policy["ingress"]
    routers, operator = rule["from"]
    assert selected(policy["podSelector"]) == ["llama-engine"]
    assert "namespaceSelector" not in routers
    assert selected(routers["podSelector"]) == ["llama-router"] * 2
    [namespace] = operator["namespaceSelector"]["matchLabels"].values()
    assert selected(operator["podSelector"], namespace) == ["breakeven-operator"]


def test_deleted_children_are_put_back(cluster, model):
    model.apply().settle()
    token = cluster.secret(model.namespace, "llama-engine-token")
    uids = {child: model.child(*child)["metadata"]["uid"] for child in WATCHED_CHILDREN}

    model.kubectl("delete", "deployments,services,pdb,networkpolicies,secrets", "--all")
    model.apply(drainTimeout="300s")  # else Secrets are noticed at their next periodic check

    for child, uid in uids.items():
        eventually(lambda child=child, uid=uid: model.child(*child)["metadata"]["uid"] != uid)
    assert eventually(lambda: cluster.secret(model.namespace, "llama-engine-token")) == token
    assert eventually(lambda: cluster.secret(model.namespace, "llama-api-keys"))["default"]


def test_edited_children_are_put_back(model):
    model.apply().settle()
    before = {child: model.child(*child) for child in WATCHED_CHILDREN}
    open_to_all = json.dumps({"spec": {"ingress": [{}]}})
    other_port = json.dumps([{"op": "replace", "path": "/spec/ports/0/port", "value": 9000}])
    disown = json.dumps({"metadata": {"ownerReferences": None}})

    model.kubectl("set", "image", "deployment/llama-engine", "engine=busybox")
    model.kubectl("set", "env", "deployment/llama-router", "ADDED=by hand")
    model.kubectl("scale", "deployment/llama-router", "--replicas=7")
    model.kubectl("patch", "networkpolicy/llama-engine", "--type=merge", "--patch", open_to_all)
    model.kubectl("patch", "service/llama", "--type=json", "--patch", other_port)
    model.kubectl("label", "service/llama-engine", "app.kubernetes.io/managed-by-")
    model.kubectl("patch", "pdb/llama-engine", "--type=merge", "--patch", disown)

    def restored():
        for child, old in before.items():
            new = model.child(*child)
            assert new["spec"] == old["spec"]
            for field in ("uid", "labels", "ownerReferences"):
                assert new["metadata"][field] == old["metadata"][field]
        return True

    eventually(restored)


def test_a_rollout_restart_is_not_undone(model, node):
    model.apply().settle()
    old = model.lifetimes("router").keys()

    model.kubectl("rollout", "restart", "deployment/llama-router")
    model.kubectl("rollout", "status", "deployment/llama-router", "--timeout=90s")
    model.settle()

    assert not old & model.lifetimes("router").keys()
    assert len(node.started) == 3 + 2


@pytest.mark.parametrize(
    ("kind", "name", "content"),
    [
        (SERVICE, "llama", {"spec": {"ports": [{"port": 80}]}}),
        (SECRET, "llama-api-keys", {"stringData": {"password": "someone else's"}}),
    ],
)
def test_an_object_of_the_same_name_is_left_alone_and_reported(cluster, model, kind, name, content):
    theirs = cluster.create(kind.path(model.namespace), kind.new({"name": name}, **content))

    model.apply()

    assert f"{kind.name} {name} exists" in model.wait_for("Ready", "NameTaken")["message"]
    assert cluster.get(kind, model.namespace, name) == theirs
    assert "endpoint" not in model.status
    assert not model.pods()

    cluster.delete(kind.path(model.namespace, name))
    model.wait_for("Ready", "Serving")


def test_keys_are_the_users_to_add_and_rotate(cluster, model):
    model.apply().settle()
    pods = model.lifetimes()
    assert len(cluster.secret(model.namespace, "llama-api-keys")["default"]) > 40

    tenants = {"data": {"default": None}, "stringData": {"search": "one", "support": "two"}}
    cluster.patch(SECRET.path(model.namespace, "llama-api-keys"), tenants)
    model.apply(caching={"window": "1m"}).settle()

    assert cluster.secret(model.namespace, "llama-api-keys") == tenants["stringData"]
    assert model.lifetimes() == pods


def test_a_rotated_token_loses_its_newline_and_the_old_one_never_comes_back(cluster, model):
    def stored_after(token, window):
        secret = {"stringData": {"token": token}}
        cluster.patch(SECRET.path(model.namespace, "llama-engine-token"), secret)
        model.apply(caching={"window": window}).settle()
        return cluster.secret(model.namespace, "llama-engine-token")["token"]

    model.apply().settle()

    assert stored_after("from-a-file\n", "1m") == "from-a-file"
    assert stored_after("no header takes thïs", "2m") not in ("from-a-file", "no header takes thïs")


def test_an_existing_secret_of_keys_is_used_and_its_absence_reported(cluster, model):
    model.apply(apiKeysSecret="ours")
    assert "Secret ours" in model.wait_for("Ready", "KeysMissing")["message"]

    model.kubectl("create", "secret", "generic", "ours", "--from-literal=search=one")
    model.settle()

    [keys] = [each for each in model.pods("router")[0]["spec"]["volumes"] if "secret" in each]
    assert keys["secret"]["secretName"] == model.status["apiKeysSecret"] == "ours"
    assert not model.child(SECRET, "api-keys")


def test_children_go_with_their_model(cluster, model):
    model.apply().settle()

    cluster.delete(model.path)

    for kind in (DEPLOYMENT, SERVICE, BUDGET, NETWORK_POLICY, SECRET):
        eventually(lambda kind=kind: not cluster.list(kind, model.namespace))


def test_a_model_that_is_deleted_and_made_again_at_once_starts_afresh(cluster, model):
    model.apply().settle()
    keys = cluster.secret(model.namespace, "llama-api-keys")

    cluster.delete(model.path)
    model.apply().settle()

    [owner] = model.child(DEPLOYMENT, "engine")["metadata"]["ownerReferences"]
    assert owner["uid"] == model.child(SERVED_MODEL)["metadata"]["uid"]
    assert cluster.secret(model.namespace, "llama-api-keys") != keys


def test_a_patch_cannot_get_past_the_namespaces_security_level(model):
    model.apply(podTemplate={"spec": {"hostNetwork": True}})

    assert "violates PodSecurity" in model.wait_for("Degraded", "PodsRefused")["message"]
    assert not model.pods("engine")


@pytest.mark.parametrize("patch", [{"nodeSelectr": {"a": "b"}}, {"containers": "engine"}])
def test_a_wrong_patch_is_reported_and_the_old_pods_serve_on(model, patch):
    model.apply().settle()
    pods = model.lifetimes()

    model.apply(podTemplate={"spec": patch})

    assert next(iter(patch)) in model.wait_for("Degraded", "Rejected")["message"]
    model.wait_for("Ready", "Serving")
    assert model.lifetimes() == pods
