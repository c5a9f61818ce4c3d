"""`breakeven up` on real engines with tiny models."""

import json
import os
import signal
import socket
import uuid

import httpx
import openai
import pytest

from tests.support.models import tiny_model
from tests.support.up import Up, alive, breakeven, manifest, until

KEY = "a-key-for-tests"
PINNED = "You are a careful assistant. " * 4
SHARED = "The same long introduction, in every request. " * 10


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return str(tiny_model("llama", tmp_path_factory.mktemp("llama")))


@pytest.fixture(scope="module")
def up(llama, tmp_path_factory):
    folder = tmp_path_factory.mktemp("up")
    engine = {"maxModelLen": 1024, "kvCacheTokens": 65536}
    auto = {
        "model": llama,
        "replicas": 2,
        "servedNames": ["alias"],
        "caching": {"window": "4s", "minDwell": "1s"},
        "engine": engine,
    }
    hybrid = str(tiny_model("nemotron_h", folder / "hybrid"))
    never = {"model": hybrid, "caching": {"mode": "Never"}, "engine": engine}
    auto["pinnedPrefixes"] = [PINNED]
    with Up(manifest(folder, auto=auto, never=never), KEY) as up:
        yield up.wait_until_ready()


def complete(up, model, prompt):
    """The tokens that hit."""
    body = {"model": model, "prompt": prompt, "max_tokens": 2}
    usage = up.client.post("/v1/completions", json=body).raise_for_status().json()["usage"]
    return usage["prompt_tokens_details"]["cached_tokens"]


def drive(up, prefix, *, enabled):
    def flipped():
        complete(up, "auto", prefix + uuid.uuid4().hex * 4)
        return up.status("auto")["caching"]["enabled"] == enabled

    until(flipped)
    return up.status("auto")["caching"]


def test_every_model_is_ready_on_one_port_for_the_openai_client(up):
    assert up.client.get("/readyz").status_code == 200
    client = openai.OpenAI(base_url=up.status("auto")["endpoint"], api_key=KEY)
    assert {model.id for model in client.models.list()} == {"auto", "alias", "never"}
    hello = [{"role": "user", "content": "Hello"}]
    assert client.chat.completions.create(model="alias", messages=hello, max_tokens=2).choices
    statuses = up.client.get("/status").json()
    assert {name: s["readyReplicas"] for name, s in statuses.items()} == {"auto": 2, "never": 1}
    assert statuses["auto"]["conditions"][0]["status"] == "True"


def test_a_pinned_system_prompt_hits_on_the_first_request(up):
    messages = [{"role": "system", "content": PINNED}, {"role": "user", "content": "Hello"}]
    body = {"model": "auto", "messages": messages, "max_tokens": 1}
    usage = up.client.post("/v1/chat/completions", json=body).json()["usage"]
    assert usage["prompt_tokens_details"]["cached_tokens"] > len(PINNED) - 16


def test_caching_turns_off_and_on_and_a_dead_engine_is_replaced_in_the_current_mode(up):
    off = drive(up, "", enabled=False)
    assert off["reason"] == "BelowBreakEven"
    assert off["tax"] > 0
    assert off["hitRate"] < off["breakEvenHitRate"]

    for engine in (killed := up.engines("auto")):
        engine.kill()
    until(lambda: up.status("auto")["conditions"][0]["reason"] == "EngineFailed")
    assert "killed by SIGKILL" in up.status("auto")["conditions"][0]["message"]
    assert up.client.get("/readyz").status_code == 503
    until(lambda: up.client.get("/readyz").is_success)
    assert len(set(up.engines("auto")) - set(killed)) == 2
    assert [complete(up, "auto", SHARED) for _ in range(2)] == [0, 0]

    assert drive(up, SHARED, enabled=True)["hitRate"] > 0
    until(lambda: complete(up, "auto", SHARED) > 400)


def test_a_model_that_never_caches_still_knows_its_hit_rate(up):
    assert [complete(up, "never", SHARED) for _ in range(4)] == [0, 0, 0, 0]
    caching = up.status("never")["caching"]
    assert caching["hitRate"] > 0.4  # the router may not have logged the last one yet
    assert (caching["enabled"], caching["recommended"]) == (False, True)


def test_an_over_long_prompt_gets_one_clear_message(up):
    reply = up.client.post("/v1/completions", json={"model": "auto", "prompt": "x" * 2000})
    assert reply.status_code == 400
    assert "2000" in reply.json()["error"]["message"]
    assert "1024" in reply.json()["error"]["message"]


def test_the_status_needs_the_key_and_engines_take_only_their_generated_token(up):
    assert httpx.get(f"{up.url}/status").status_code == 401
    arguments = up.engines("never")[0].cmdline()
    port = next(word for word in arguments if word.startswith("--port=")).removeprefix("--port=")
    assert up.client.get(f"http://127.0.0.1:{port}/engine/state").status_code == 401


def test_the_status_command_prints_a_table_or_json(up):
    table = breakeven("status", "--url", up.url, BREAKEVEN_API_KEY=KEY).stdout
    assert table.split()[:3] == ["Model", "Ready", "Caching"]
    assert any(line.split()[:3] == ["never", "1/1", "off"] for line in table.splitlines())
    listed = breakeven("status", "--url", up.url, "--json", BREAKEVEN_API_KEY=KEY).stdout
    assert json.loads(listed).keys() == {"auto", "never"}
    assert "set BREAKEVEN_API_KEY" in breakeven("status", "--url", up.url).stderr


@pytest.mark.parametrize(
    ("stop", "ready", "code"),
    [
        (signal.SIGINT, True, 130),
        (signal.SIGINT, False, 130),
        (signal.SIGTERM, False, 0),
        (signal.SIGKILL, True, -9),
    ],
)
def test_no_process_is_left_behind(llama, tmp_path, stop, ready, code):
    with Up(manifest(tmp_path, m={"model": llama})) as up:
        until(lambda: len(up.process.children(recursive=True)) >= 2)
        if ready:
            up.wait_until_ready()
        family = up.process.children(recursive=True)
        os.killpg(up.process.pid, stop)  # as a terminal does
        assert up.process.wait(120) == code
        until(lambda: not alive(family), 30)
    assert "Traceback" not in up.log


def test_sigterm_lets_an_open_stream_finish(llama, tmp_path):
    body = {"prompt": "a", "max_tokens": 200, "ignore_eos": True, "stream": True}
    with Up(manifest(tmp_path, m={"model": llama})) as up:
        with up.wait_until_ready().client.stream("POST", "/v1/completions", json=body) as reply:
            family = up.process.children(recursive=True)
            up.process.terminate()
            text = reply.read().decode()
        assert '"finish_reason":"length"' in text
        assert text.endswith("data: [DONE]\n\n")
        assert up.process.wait(120) == 0
        until(lambda: not alive(family), 30)


def refusal(*arguments, **environment):
    result = breakeven("up", *arguments, **environment)
    *before, last = result.stderr.splitlines()
    assert result.returncode == 1
    assert all(" INFO " in line for line in before), result.stderr
    return last


def test_a_bad_manifest_gets_one_clear_message(tmp_path):
    file = manifest(tmp_path, m={"model": "org/model", "replica": 2})
    assert refusal("-f", file) == (
        f"error: {file} line 7: spec.replica is not a field; did you mean replicas?"
    )


def test_an_unknown_model_gets_one_clear_message(tmp_path):
    file = manifest(tmp_path, m={"model": "./no-such-model"})
    message = refusal("-f", file, "--port", 0)
    assert message == "error: m: model folder './no-such-model' does not exist"


def test_an_unsupported_architecture_gets_one_clear_message(tmp_path):
    folder = tiny_model("llama", tmp_path / "model")
    (folder / "config.json").write_text(json.dumps({"model_type": "gpt2"}))
    file = manifest(tmp_path, m={"model": str(folder), "replicas": 2})
    message = refusal("-f", file, "--port", 0)
    assert message.startswith("error: m: ")
    assert "gpt2" in message


def test_a_taken_port_gets_one_clear_message(llama, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        message = refusal("-f", manifest(tmp_path, m={"model": llama}), "--port", port)
    assert message == f"error: port {port} is already in use: choose another with --port"
