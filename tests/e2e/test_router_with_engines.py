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
