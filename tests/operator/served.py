"""A real router and scripted engines, standing in for a model's pods."""

import contextlib
import random

import httpx

from breakeven_core.protocol import API_KEY_VARIABLE, ENGINE_TOKEN_VARIABLE
from breakeven_operator.kinds import POD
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

    def __init__(self, model, folder, **script):
        super().__init__()
        self.model, self._folder, self._script = model, folder, script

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
        scripted = ScriptedEngine(tax=0.05, token=self._token, **self._script)
        engine = self.enter_context(in_background(scripted))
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
