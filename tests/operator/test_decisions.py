"""The control loop inside the operator, over a real router and scripted engines."""

import contextlib
import re
import socket

import httpx
import pytest

from tests.operator.served import Served, stand_in
from tests.support.kubernetes.deployed import Deployed
from tests.support.kubernetes.processes import eventually, free_ports, in_background
from tests.support.scripted_engine import ScriptedEngine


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
