"""Breakeven on a real vLLM, which must be on PATH. `make test-vllm` installs its CPU build."""

import json
import re
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from tests.e2e.vllm import models
from tests.support import conversations
from tests.support.steady_load import SteadyLoad, caching_becomes
from tests.support.up import Up, breakeven, manifest

pytestmark = pytest.mark.timeout(3600)
START_SECONDS = 900
_LOGGED = re.compile(r"predicted_tokens=(\d+) cached_tokens=(\d+) prompt_tokens=(\d+)")


def up_in(folder, spec, **caching):
    file = manifest(folder, m={**spec, "caching": {"window": "1h", **caching}})
    return Up(file, "a-key", models.ENVIRONMENT)


def converse(up, words, model="m"):
    """(predicted, cached, prompt) tokens of each request, and the shadow cache's hit rate."""
    before, requests = len(_LOGGED.findall(up.log)), list(conversations.requests(words))
    for path, body in requests:
        reply = up.client.post(path, json={"model": model, **body})
        assert reply.status_code == 200, reply.text
    counters = up.client.get(reply.headers["x-breakeven-engine"] + "/metrics").text
    assert "breakeven_adapter_retokenized_prompts_total 0.0" in counters
    shadow = up.status("m")["caching"]["hitRate"]
    logged = [tuple(map(int, line)) for line in _LOGGED.findall(up.log)][before:]
    assert len(logged) == len(requests)
    return logged, shadow


def check_hits(spec, logged, *shadows):
    real = sum(cached for _, cached, _ in logged) / sum(prompt for _, _, prompt in logged)
    worst = max(abs(predicted - cached) for predicted, cached, _ in logged)
    print(f"\n{len(logged)} requests, worst prediction {worst} tokens off; {real=:.3f} {shadows=}")
    assert real > 0.2 and worst <= spec["engine"]["blockSize"], logged
    assert shadows == pytest.approx([real] * len(shadows), abs=0.02), logged


def test_hits_are_predicted_and_the_shadow_rate_is_right_with_caching_on_and_off(tmp_path):
    spec = models.smollm(tmp_path)
    with up_in(tmp_path, spec, mode="Always") as up:
        logged, while_on = converse(up.wait_until_ready(START_SECONDS), 150)
        client = openai.OpenAI(base_url=up.status("m")["endpoint"], api_key="a-key")
        assert client.responses.create(model="m", input="Hello", max_output_tokens=8).output_text
        assert up.client.post("/tokenize", json={"model": "m", "prompt": "hi"}).json()["count"] == 1
        with pytest.raises(openai.NotFoundError, match="for this kind of model"):
            client.embeddings.create(model="m", input="Hello")
    with up_in(tmp_path, spec, mode="Never") as up:
        uncached, while_off = converse(up.wait_until_ready(START_SECONDS), 150)
    assert not any(cached for _, cached, _ in uncached)
    check_hits(spec, logged, while_on, while_off)


def test_a_hybrids_checkpoints_are_predicted(tmp_path):
    spec = models.hybrid(tmp_path)
    with up_in(tmp_path, spec, mode="Always") as up:
        check_hits(spec, *converse(up.wait_until_ready(START_SECONDS), 30))


def test_tool_calls_are_predicted_and_a_lora_has_a_cache_of_its_own(tmp_path):
    spec = models.with_lora(tmp_path)
    with up_in(tmp_path, spec, mode="Always") as up:
        base, _ = converse(up.wait_until_ready(START_SECONDS), 30)
        lora, shadow = converse(up, 30, model="sql")
    assert lora[0][:2] == (0, 0)
    check_hits(spec, base + lora, shadow)


def test_bench_measures_a_tax_and_a_benefit(tmp_path):
    file = manifest(tmp_path, m=models.hybrid(tmp_path))
    shape = ["--prompt-tokens=1024", "--output-tokens=8", "--concurrency=1", "--rounds=3"]
    shape.append("--requests-per-stream=12")
    done = breakeven("bench", "-f", file, *shape, "--json", timeout=3000, **models.ENVIRONMENT)
    assert done.returncode == 0, done.stderr
    found = json.loads(done.stdout)
    (result,) = found["results"]
    print("\n", found["message"], result["throughput"], found["cost"])
    assert result["hitRate"] == 0.875 and found["details"][0]["arms"]["B"]["hitRate"] == 0
    tax = result["throughput"]["tax"]
    assert tax["low"] <= tax["value"] <= tax["high"]
    assert found["layout"]["checkpoint_blocks"] == 2


async def test_a_toggle_under_load_fails_no_request(tmp_path):
    """The supplied tax is as high as it can be, so that a restart is soon repaid."""
    caching = {"window": "30s", "minDwell": "1s", "tax": 1}
    file = manifest(tmp_path, m={**models.smollm(tmp_path), "caching": caching})
    with Up(file, environment=models.ENVIRONMENT) as up:
        up.wait_until_ready(START_SECONDS)
        async with SteadyLoad(96, 32, 8).on(up.url, "m", streams=8) as load:
            await caching_becomes(up, "m", lambda c: not c["enabled"] and "restart" not in c, 2400)
            served = len(load.replies)
            await caching_becomes(up, "m", lambda _: len(load.replies) > served + 32)
    print(f"\n{len(load.replies)} requests, {len(load.errors)} failed")
    assert load.errors == [] and len({reply.engine for reply in load.replies}) == 2


def test_a_prompt_goes_back_to_its_data_parallel_rank(tmp_path):
    spec = models.with_lora(tmp_path)
    spec["vllm"]["args"].append("--data-parallel-size=2")
    prompts = [f"{number} " * 160 for number in range(8)]
    with up_in(tmp_path, spec, mode="Always") as up, ThreadPoolExecutor(8) as pool:

        def hit(prompt):
            body = {"model": "m", "prompt": prompt + "?", "max_tokens": 4}
            reply = up.client.post("/v1/completions", json=body).raise_for_status()
            return reply.json()["usage"]["prompt_tokens_details"]["cached_tokens"], reply.headers

        up.wait_until_ready(START_SECONDS)
        assert [cached for cached, _ in pool.map(hit, prompts)] == [0] * 8
        assert [cached for cached, _ in map(hit, prompts)] == [320] * 8
        counters = up.client.get(hit("")[1]["x-breakeven-engine"] + "/metrics").text
    assert re.search('prefix_cache_hits_total{engine="1".*} [1-9]', counters)
    assert "cache of 8128 tokens" in up.log


def test_embeddings_pass_through(tmp_path):
    spec = {"model": models.EMBEDDER, "runtime": "VLLM", "gpus": 0}
    with up_in(tmp_path, {**spec, "vllm": {"args": ["--enforce-eager"]}}, mode="Never") as up:
        endpoint = up.wait_until_ready(START_SECONDS).status("m")["endpoint"]
        client = openai.OpenAI(base_url=endpoint, api_key="a-key")
        reply = client.embeddings.create(model="m", input=["a cat", "a dog"])
    assert [len(item.embedding) for item in reply.data] == [384, 384]
