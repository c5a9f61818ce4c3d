"""The control loop inside the operator, over a real router and scripted engines."""

import contextlib
import random
import re
import socket

import httpx
import pytest

from breakeven_core.protocol import API_KEY_VARIABLE, ENGINE_TOKEN_VARIABLE
from breakeven_operator.kinds import POD
from tests.support.kubernetes.deployed import Deployed
from tests.support.kubernetes.pretend_node import running
from tests.support.kubernetes.processes import breakeven, eventually, free_ports, in_background
from tests.support.scripted_engine import ScriptedEngine
from tests.support.tokenizer import byte_tokenizer

_random = random.Random(0)


def stand_in(model, component, port):
    """A pod of the model whose address leads to a server of the test's own."""
    [real, *_] = eventually(lambda: model.pods("router"))
    labels = {**real["metadata"]["labels"], "app.kubernetes.io/component": component}
    del labels["pod-template-hash"]
    real["spec"]["containers"][0]["ports"][0]["containerPort"] = port
    pod = POD.new({"name": f"{component}-{port}", "labels": labels}, spec=real["spec"])
    model.cluster.create(POD.path(model.namespace), pod)
    address = {"podIP": "127.0.0.1", "podIPs": [{"ip": "127.0.0.1"}]}
    path = POD.path(model.namespace, pod["metadata"]["name"])
    model.cluster.patch(f"{path}/status", running(**address))


class Served(contextlib.ExitStack):
    """Gives a model with no pods of its own an engine and a router."""

    def __init__(self, model, folder):
        super().__init__()
        self.model, self._folder = model, folder

    def __enter__(self):
        model = self.model
        secret = eventually(lambda: model.cluster.secret(model.namespace, "llama-engine-token"))
        self._token = secret["token"]
        self.engine = self.add_engine()
        [port] = free_ports(1)
        env = {**model.cluster.env, ENGINE_TOKEN_VARIABLE: self._token, API_KEY_VARIABLE: "key"}
        flags = [f"--model={byte_tokenizer(self._folder)}", "--served-model-name=llama"]
        flags += [f"--engine={self.engine.url}", f"--port={port}"]
        self.enter_context(breakeven(self._folder / "router.log", "router", *flags, env=env))
        client = httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=60)
        client.headers["Authorization"] = "Bearer key"
        self._client = self.enter_context(client)
        eventually(
            lambda: client.get("/readyz").is_success,
            retrying=(AssertionError, httpx.TransportError),
        )
        stand_in(model, "router", port)
        return self

    def add_engine(self):
        engine = self.enter_context(in_background(ScriptedEngine(tax=0.05, token=self._token)))
        stand_in(self.model, "engine", engine.port)
        return engine

    def send(self, shared=""):
        for _ in range(5):
            body = {"prompt": shared + _random.randbytes(200).hex(), "max_tokens": 1}
            self._client.post("/v1/completions", json=body).raise_for_status()

    def send_until(self, enabled, shared=""):
        def decided():
            self.send(shared)
            return self.model.status["caching"]["enabled"] == self.engine.caching == enabled

        eventually(decided)


@pytest.fixture
def model(model):
    model.spec |= {"replicas": 0, "caching": {"window": "2s", "minDwell": "0s"}}
    return model


def test_caching_follows_the_traffic_and_outlives_the_operator(start_operator, model, tmp_path):
    [port] = free_ports(1)
    with start_operator(f"--port={port}") as first, Served(model.apply(), tmp_path) as served:
        served.send_until(False)

        [row] = model.kubectl("get", "servedmodels", "--no-headers").splitlines()
        assert re.fullmatch(r"llama +True +1/0 +Off +0\.0% +5\.0% +[0-9.]+% +Healthy +\w+", row)
        [event] = eventually(model.events)
        assert event["reason"] == "CachingOff"
        assert "tax 5.0%" in event["message"]
        metrics = httpx.get(f"http://127.0.0.1:{port}/metrics", trust_env=False).text
        assert (
            f'breakeven_model_tax{{model="llama",model_namespace="{model.namespace}"}} 0.05'
            in metrics
        )
        newcomer = served.add_engine()
        eventually(lambda: not newcomer.caching)
        before = model.status
        assert first.stop() == 0

        newcomer = served.add_engine()
        with start_operator() as second:
            eventually(lambda: not newcomer.caching)
            for field in ("enabled", "lastTransitionTime", "tax"):
                assert model.status["caching"][field] == before["caching"][field]
            served.send_until(True, shared="You are a helpful assistant. " * 40)

            assert [toggle["enabled"] for toggle in model.status["toggles"]] == [False, True]
            assert second.stop() == 0
    assert len(re.findall("caching off", first.output)) == 1


def test_status_keeps_the_last_ten_toggles_and_each_is_an_event(start_operator, model):
    with start_operator() as operator:
        model.apply().settle()
        for count in range(1, 13):
            mode = "Never" if count % 2 else "Always"
            model.cluster.patch(model.path, {"spec": {"caching": {"mode": mode}}})
            eventually(lambda count=count: len(model.events()) == count)

        eventually(
            lambda: [each["enabled"] for each in model.status["toggles"]] == [False, True] * 5
        )
        operator.stop()


def test_a_model_whose_pods_hang_delays_no_other(start_operator, cluster, model):
    with start_operator() as operator, contextlib.ExitStack() as stack:
        hanging = Deployed(cluster, model.namespace, "hanging", **model.spec).apply()
        listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))  # never accepts
        stand_in(hanging, "engine", listener.getsockname()[1])
        model.apply(caching={"mode": "Never"})
        engine = stack.enter_context(in_background(ScriptedEngine()))
        stand_in(model, "engine", engine.port)

        eventually(lambda: not engine.caching)
        model.wait_for("Degraded", "Healthy")
        assert "cannot read pod engine-" in hanging.wait_for("Degraded", "Unreachable")["message"]
        operator.stop()
