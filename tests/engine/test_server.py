"""`breakeven engine` as a process, through the `openai` client."""

import asyncio
import contextlib
import re
import signal
import socket
import subprocess

import aiohttp
import httpx
import msgspec
import openai
import psutil
import pytest
import transformers

from breakeven_core import protocol
from tests.engine.driver import oracle
from tests.support.models import SMOLLM
from tests.support.up import BREAKEVEN, alive, breakeven, until

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client on /v1/completions

QUESTION = [{"role": "user", "content": "Name three colours, in French, with an emoji each."}]
ENDLESS = {"model": "m", "max_tokens": 4000, "extra_body": {"ignore_eos": True}}


class Served:
    def __init__(self, process, url):
        self.process, self.url = process, url
        self.http = httpx.Client(base_url=url, headers={"Authorization": "Bearer t"}, timeout=120)
        self.openai = openai.OpenAI(base_url=f"{url}/v1", api_key="t", max_retries=0)

    def state(self):
        return self.http.get(protocol.STATE_PATH).json()


@contextlib.contextmanager
def engine(model, *flags):
    command = [*BREAKEVEN, "engine", f"--model={model}", "--served-model-name=m", "--port=0"]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(protocol.ENGINE_TOKEN_VARIABLE, "t")
        process = psutil.Popen([*command, *flags], stderr=subprocess.PIPE, text=True)
    with process:
        try:
            line = process.stderr.readline()
            port = re.search(r"port (\d+)", line)
            assert port, line + process.stderr.read()
            yield Served(process, f"http://127.0.0.1:{port[1]}")
        finally:
            if process.poll() is None:
                process.kill()


@pytest.fixture(scope="module")
def smollm():
    with engine(SMOLLM, "--dtype=float32", "--kv-cache-tokens=8192") as served:
        yield served


def test_a_chat_equals_transformers_whole_and_streamed(smollm):
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOLLM)
    inputs = tokenizer.apply_chat_template(
        QUESTION, add_generation_prompt=True, return_tensors="pt"
    )
    prompt = inputs["input_ids"][0].tolist()
    output = oracle(SMOLLM).generate(**inputs, max_new_tokens=24, do_sample=False)[0, len(prompt) :]
    request = {"model": "m", "messages": QUESTION, "temperature": 0, "max_completion_tokens": 24}

    whole = smollm.openai.chat.completions.create(**request, logprobs=True, top_logprobs=2)
    text, scored = whole.choices[0].message.content, whole.choices[0].logprobs.content
    assert text == tokenizer.decode(output, skip_special_tokens=True)
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (len(prompt), len(output))
    assert all(entry.top_logprobs[0].logprob == entry.logprob for entry in scored)
    assert bytes(byte for entry in scored for byte in entry.bytes).startswith(text[:-1].encode())

    usage = {"include_usage": True}
    *chunks, last = smollm.openai.chat.completions.create(
        **request, stream=True, stream_options=usage
    )
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == text
    assert chunks[0].choices[0].delta.role == "assistant"
    assert chunks[-1].choices[0].finish_reason == whole.choices[0].finish_reason
    assert last.usage.prompt_tokens_details.cached_tokens == (len(prompt) - 1) // 16 * 16


def test_a_reply_ends_at_its_end_token_unless_told_not_to(smollm):
    request = {"model": "m", "messages": [{"role": "user", "content": "Hi!"}], "temperature": 0}
    reply = smollm.openai.chat.completions.create(**request)
    assert reply.choices[0].finish_reason == "stop"
    assert "<|im_end|>" not in reply.choices[0].message.content
    limit = reply.usage.completion_tokens + 2
    longer = smollm.openai.chat.completions.create(
        **request, max_tokens=limit, extra_body={"ignore_eos": True}
    )
    assert (longer.choices[0].finish_reason, longer.usage.completion_tokens) == ("length", limit)


def test_a_stop_string_cuts_the_text_even_across_tokens(smollm):
    request = {"model": "m", "prompt": "1, 2, 3, 4,", "temperature": 0, "stop": ", 8"}
    choice = smollm.openai.completions.create(**request).choices[0]
    assert (choice.text, choice.finish_reason) == (" 5, 6, 7", "stop")
    chunks = smollm.openai.completions.create(**request, stream=True)
    assert "".join(chunk.choices[0].text for chunk in chunks) == choice.text


def test_a_seed_repeats_a_sample_and_no_seed_does_not(smollm):
    def text(**options):
        reply = smollm.openai.completions.create(
            model="m", prompt="Once", temperature=1.5, top_p=0.95, max_tokens=12, **options
        )
        return reply.choices[0].text

    assert text(seed=1) == text(seed=1) != text(seed=2)
    assert text() != text()
    assert text(extra_body={"top_k": 1}) == text(extra_body={"top_k": 1})


def test_an_echoed_prompt_is_scored_alike_twice(smollm):
    request = {"model": "m", "prompt": list(range(500, 533)), "echo": True, "logprobs": 1}
    first, second = (smollm.openai.completions.create(**request, max_tokens=0) for _ in range(2))
    scores = first.choices[0].logprobs.token_logprobs
    assert len(scores) == 33 and scores[0] is None and max(scores[1:]) < 0
    assert first.choices == second.choices
    assert first.usage.completion_tokens == 0


@pytest.mark.parametrize(
    ("body", "status", "cause"),
    [
        ({"prompt": [5] * 9000}, 400, "9000 tokens.*maximum context length is 8192"),
        ({"prompt": "word " * 2_000_000}, 400, "maximum context length is 8192"),
        ({"prompt": "a", "max_tokens": 8192}, 400, "max_tokens asks for 8192"),
        ({"prompt": ""}, 400, "empty"),
        ({"prompt": [49152]}, 400, "beyond the vocabulary"),
        ({"prompt": [-1]}, 400, "list of token ids"),
        ({"prompt": "a", "temperature": "hot"}, 400, "temperature"),
        ({"prompt": "a", "top_p": 2}, 400, "top_p"),
        ({"prompt": "a", "best_of": 2}, 400, "best_of is not supported"),
        ({"prompt": "a", "model": "other"}, 404, "'other' is not served"),
    ],
)
def test_a_bad_request_is_refused_with_its_cause(smollm, body, status, cause):
    reply = smollm.http.post("/v1/completions", json=body)
    assert reply.status_code == status
    assert re.search(cause, reply.json()["error"]["message"])


def test_only_probes_and_metrics_are_open_without_the_token(smollm):
    for path in ("/v1/models", protocol.STATE_PATH, protocol.EVENTS_PATH):
        assert httpx.get(smollm.url + path).status_code == 401
    assert httpx.get(f"{smollm.url}/readyz").is_success
    assert "breakeven_engine_caching_enabled 1.0" in httpx.get(f"{smollm.url}/metrics").text
    assert [model.id for model in smollm.openai.models.list()] == ["m"]


@pytest.mark.parametrize("prompt_tokens", [1, 4000], ids=["decode", "prefill"])
def test_work_stops_when_the_client_hangs_up(smollm, prompt_tokens):
    before = smollm.state()["counters"]["output_tokens"]
    body = msgspec.json.encode(
        {"prompt": [7] * prompt_tokens, "max_tokens": 4000, "ignore_eos": True}
    )
    head = "POST /v1/completions HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer t\r\n"
    head += f"Content-Length: {len(body)}\r\n\r\n"
    with socket.create_connection(("127.0.0.1", httpx.URL(smollm.url).port)) as connection:
        connection.sendall(head.encode() + body)
        until(lambda: smollm.state()["load"]["running"])
    until(lambda: not smollm.state()["load"]["used_blocks"])
    assert smollm.state()["counters"]["output_tokens"] - before < 2000


async def test_events_are_a_snapshot_then_numbered_changes_and_off_empties_the_cache(smollm):
    async def switch(enabled):
        reply = await asyncio.to_thread(
            smollm.http.put, protocol.CACHING_PATH, json={"enabled": enabled}
        )
        assert reply.json()["caching"] == enabled

    async def hit():
        reply = await asyncio.to_thread(
            smollm.openai.completions.create, model="m", prompt=[9] * 40, max_tokens=1
        )
        return reply.usage.prompt_tokens_details.cached_tokens

    async with (
        aiohttp.ClientSession(headers={"Authorization": "Bearer t"}) as session,
        session.ws_connect(smollm.url + protocol.EVENTS_PATH) as socket,
    ):
        seen = []

        async def read_until(condition):
            while not (seen and condition(seen[-1])):
                data = await socket.receive_bytes()
                seen.append(msgspec.msgpack.decode(data, type=protocol.CacheEvent))

        await read_until(lambda event: event.snapshot)
        assert [await hit(), await hit()] == [0, 32]
        await read_until(lambda event: len(event.stored) == 2 and not event.snapshot)
        await switch(False)
        await read_until(lambda event: event.snapshot and not event.stored)
        assert await hit() == 0
        await switch(True)
    assert [event.sequence - seen[0].sequence for event in seen] == list(range(len(seen)))
    counters = smollm.state()["counters"]
    assert 0 < counters["cache_seconds"] < counters["taxed_seconds"]


def test_sigterm_lets_open_requests_finish_and_refuses_new_ones(tiny):
    with engine(tiny("llama")) as served:
        family = [served.process, *served.process.children()]
        chunks = iter(served.openai.completions.create(prompt="a", stream=True, **ENDLESS))
        next(chunks)
        family[1].suspend()
        served.process.terminate()
        until(lambda: served.http.get("/readyz").status_code == 503)
        assert served.http.post("/v1/completions", json={"prompt": "a"}).status_code == 503
        family[1].resume()
        assert list(chunks)[-1].choices[0].finish_reason == "length"
        assert served.process.wait() == 0
    assert not alive(family)


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL])
def test_no_process_is_left_behind(tiny, how):
    with engine(tiny("llama")) as served:
        family = [served.process, *served.process.children()]
        served.process.send_signal(how)
        until(lambda: not alive(family))
        assert "Traceback" not in served.process.stderr.read()


def test_a_dead_worker_fails_open_streams_and_ends_the_engine(tiny):
    with engine(tiny("llama")) as served:
        chunks = iter(served.openai.completions.create(prompt="a", stream=True, **ENDLESS))
        next(chunks)
        served.process.children()[0].kill()
        with pytest.raises(openai.APIError, match="engine stopped"):
            list(chunks)
        assert served.process.wait() == 1
        assert served.process.stderr.read().startswith("error: the model's process died")


def test_dummy_weights_serve_from_a_bare_config(tiny, tmp_path):
    (tmp_path / "config.json").write_bytes((tiny("granite") / "config.json").read_bytes())
    with engine(tmp_path, "--load-format=dummy", "--no-enable-prefix-caching") as served:
        reply = served.openai.completions.create(prompt=[1] * 40, **ENDLESS | {"max_tokens": 3})
        assert re.fullmatch(r"( \d+){3}", reply.choices[0].text)
        assert not served.state()["caching"]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--model=./missing"], "does not exist"),
        (["--model=not a name"], "neither a folder nor a Hub model"),
        (["--model=m", "--block-size=7"], "--block-size 7"),
        (["--model=m", "--host=0.0.0.0"], "BREAKEVEN_ENGINE_TOKEN"),
    ],
)
def test_a_bad_start_is_one_line(flags, cause):
    done = breakeven("engine", "--port=0", *flags)
    (line,) = done.stderr.splitlines()
    assert done.returncode == 1 and line.startswith("error: ") and cause in line
