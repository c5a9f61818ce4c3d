"""The `openai` client, a router and two real engines, each in a process of its own."""

import contextlib
import json
import os
import re
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import openai
import pytest

from breakeven_core.protocol import ENGINE_HEADER
from tests.support.models import tiny_model
from tests.support.up import until

SYSTEM = {"role": "system", "content": "You answer questions about the weather. " * 8}
SHORT = {"model": "tiny", "max_tokens": 8, "temperature": 0}


def launch(stack, command, folder, *flags):
    process = subprocess.Popen(
        [sys.executable, "-m", "breakeven_cli", command, f"--model={folder}", "--port=0", *flags],
        env={**os.environ, "BREAKEVEN_ENGINE_TOKEN": "internal", "BREAKEVEN_API_KEY": "client"},
        stderr=subprocess.PIPE,
        text=True,
    )
    stack.enter_context(process)
    stack.callback(process.terminate)
    return process


def url_of(process):
    lines = []
    for line in process.stderr:
        if port := re.search(r"port (\d+)", line):
            return f"http://127.0.0.1:{port[1]}"
        lines.append(line)
    raise AssertionError("".join(lines))


def metric(router, name):
    text = httpx.get(f"{router}/metrics", timeout=60).text
    return float(re.search(rf"^breakeven_router_{name} (\S+)", text, re.MULTILINE)[1])


@pytest.mark.parametrize("family", ["llama", "nemotron_h"])
def test_conversations_hit_as_predicted_and_outlive_an_engine(family, tmp_path):
    folder = tiny_model(family, tmp_path)
    with contextlib.ExitStack() as stack:
        flags = ("--threads=1", "--kv-cache-tokens=32768")
        processes = [launch(stack, "engine", folder, *flags) for _ in range(2)]
        engines = {url_of(process): process for process in processes}
        flags = ("--served-model-name=tiny", *(f"--engine={url}" for url in engines))
        router = url_of(launch(stack, "router", folder, *flags))
        while httpx.get(f"{router}/readyz", timeout=60).is_error:
            time.sleep(0.05)
        client = openai.OpenAI(base_url=f"{router}/v1", api_key="client", max_retries=0)
        chat = stack.enter_context(client).chat.completions

        messages, previous, hits = [SYSTEM], 0, 0
        for turn in range(4):
            messages.append({"role": "user", "content": f"And in city number {turn}?"})
            reply = chat.with_raw_response.create(messages=messages, **SHORT)
            usage = reply.parse().usage
            assert usage.prompt_tokens_details.cached_tokens >= previous - 16
            previous, hits = usage.prompt_tokens, hits + usage.prompt_tokens_details.cached_tokens
            assert metric(router, r"predicted_cached_tokens_total\S+") == hits
            call = {"name": "weather", "arguments": json.dumps({"city": turn})}
            calls = [{"id": "1", "type": "function", "function": call}]
            messages += [
                {"role": "assistant", "tool_calls": calls},
                {"role": "tool", "tool_call_id": "1", "content": "rain"},
            ]

        with pytest.raises(openai.BadRequestError, match="temperature"):
            chat.create(messages=messages, **{**SHORT, "temperature": -1})

        def streamed(_):
            chunks = chat.create(messages=messages, stream=True, **SHORT)
            return "".join(chunk.choices[0].delta.content or "" for chunk in chunks)

        whole = chat.create(messages=messages, **SHORT).choices[0].message.content
        with ThreadPoolExecutor(4) as pool:
            texts = pool.map(streamed, range(24))
            assert next(texts) == whole
            engines[reply.headers[ENGINE_HEADER]].terminate()
            assert set(texts) == {whole}


@pytest.mark.parametrize(("family", "tier"), [("llama", "disk"), ("nemotron_h", "host")])
def test_a_hit_in_a_tier_is_predicted(family, tier, tmp_path):
    folder = tiny_model(family, tmp_path / "model")
    setting = "--host-cache-size=64Mi" if tier == "host" else f"--disk-cache-path={tmp_path}/cache"
    with contextlib.ExitStack() as stack:
        flags = ("--threads=1", "--kv-cache-tokens=1400", setting)
        engine = url_of(launch(stack, "engine", folder, *flags))
        flags = ("--served-model-name=tiny", f"--engine={engine}")
        router = url_of(launch(stack, "router", folder, *flags))
        until(lambda: httpx.get(f"{router}/readyz", timeout=60).is_success)

        def hit(token):
            body, key = {"prompt": [token] * 801, **SHORT}, {"Authorization": "Bearer client"}
            reply = httpx.post(f"{router}/v1/completions", json=body, headers=key, timeout=60)
            return reply.json()["usage"]["prompt_tokens_details"]["cached_tokens"]

        def of_tier(counter):
            text = httpx.get(f"{engine}/metrics", timeout=60).text
            return float(re.search(rf'tier_{counter}_total{{tier="{tier}"}} (\S+)', text)[1])

        assert hit(10) == 0
        until(lambda: tier == "host" or of_tier("written_blocks") >= 50)
        assert hit(11) == 0
        time.sleep(2.5)  # for two events, after which no prediction rests on a promise
        assert hit(10) == 800
        assert metric(router, r"predicted_cached_tokens_total\S+") == 800
        assert of_tier("hit_tokens") > 0
