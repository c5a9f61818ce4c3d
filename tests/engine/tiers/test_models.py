"""Prefixes restored into real models equal transformers, from every tier."""

import json
import shutil
import signal
from pathlib import Path

import pytest
import torch

from breakeven_core.errors import ConfigError
from breakeven_core.prompts import Prompter
from breakeven_engine.tiers import calls, holdings, lookups
from breakeven_engine.tiers.worth import Worth
from tests.engine.driver import Driver, tokens
from tests.support.kubernetes.processes import eventually
from tests.support.models import tiny_model
from tests.support.valkey import valkey

FAMILIES = pytest.mark.parametrize("family", ["llama", "nemotron_h", "qwen3_5"])
PROMPT = tokens(200)


@pytest.fixture(autouse=True)
def tiers_always_pay(monkeypatch):
    """A tiny model computes about as fast as a busy machine reads."""
    monkeypatch.setattr(Worth, "measured", lambda *_: None)
    monkeypatch.setattr(Worth, "spent", lambda *_: None)
    monkeypatch.setattr(lookups, "_LOOKUP_SECONDS", 5)
    monkeypatch.setattr(calls, "STALL_SECONDS", 5)


@pytest.fixture
def server(tmp_path):
    with valkey(tmp_path) as running:
        yield running


def restored_tokens(driver):
    return [tier.hit_tokens for tier in driver.engine.state().tiers]


@FAMILIES
@pytest.mark.parametrize("overlap", [False, True])
def test_a_prompt_evicted_to_host_memory_equals_cold_twice(tiny, family, overlap):
    driver = Driver(tiny(family), overlap=overlap, kv_cache_tokens=512, host_cache_size="16Mi")
    driver.checked(PROMPT)
    driver.checked(tokens(500, seed=1))
    assert driver.checked(PROMPT, salt="other").cached_tokens == 0
    assert [driver.checked(PROMPT).cached_tokens for _ in range(2)] == [192, 192]
    assert restored_tokens(driver) == [192]


@FAMILIES
@pytest.mark.parametrize("tier", ["disk", "shared"])
def test_a_new_engine_hits_what_another_stored_and_equals_cold(tiny, family, tier, request):
    where = {"disk_cache_path": str(request.getfixturevalue("tmp_path"))}
    if tier == "shared":
        where = {"shared_cache_url": request.getfixturevalue("server").url}
    first, second = Driver(tiny(family), **where), Driver(tiny(family), **where)
    reply = first.checked(PROMPT, max_tokens=30)
    assert second.checked(PROMPT, salt="other").cached_tokens == 0
    assert second.checked([*PROMPT, *reply.tokens, 1]).cached_tokens == 224
    assert second.checked(PROMPT).cached_tokens == 192
    assert restored_tokens(second)[0] >= 224


@pytest.mark.parametrize("family", ["llama", "nemotron_h"])
def test_concurrent_prompts_in_a_small_pool_with_offload_never_cross_over(tiny, family, tmp_path):
    tiers = {"host_cache_size": "4Mi", "disk_cache_path": str(tmp_path)}
    driver = Driver(tiny(family), overlap=True, kv_cache_tokens=800, **tiers)
    prompts = [tokens(48) + tokens(70, seed=number) for number in range(1, 17)]
    for _ in range(2):
        replies = [driver.submit(prompt, max_tokens=20) for prompt in prompts]
        driver.run()
        prompts = [[*driver.check(reply).prompt, *reply.tokens, 1] for reply in replies]
    if family == "llama":  # in so full a pool, a hybrid's checkpoints yield to requests
        assert [reply.cached_tokens for reply in replies] == [128] * 16
    assert sum(restored_tokens(driver)) > 500
    assert driver.engine.state().load.used_blocks == 0


def test_other_weights_or_another_dtype_at_the_same_path_hit_nothing(tmp_path):
    model, disk = tiny_model("llama", tmp_path / "model"), {"disk_cache_path": str(tmp_path)}
    cold = Driver(model, kv_cache_dtype="fp8", **disk).generate(PROMPT)
    warm = Driver(model, kv_cache_dtype="fp8", **disk).generate(PROMPT)
    assert (warm.cached_tokens, warm.tokens) == (192, cold.tokens)
    assert Driver(model, **disk).generate(PROMPT).cached_tokens == 0
    weights = bytearray((model / "model.safetensors").read_bytes())
    weights[-4] ^= 1
    (model / "model.safetensors").write_bytes(weights)
    assert Driver(model, **disk).generate(PROMPT).cached_tokens == 0


def test_a_corrupt_file_costs_only_the_rest_of_the_hit_and_is_mended(tiny, tmp_path):
    disk = {"disk_cache_path": str(tmp_path)}
    Driver(tiny("llama"), **disk).generate(PROMPT)
    by_depth = sorted(tmp_path.glob("v1/*/*"), key=lambda file: -file.stat().st_mtime_ns)
    by_depth[5].write_bytes(by_depth[5].read_bytes()[::-1])
    driver = Driver(tiny("llama"), **disk)
    assert driver.checked(PROMPT).cached_tokens == 5 * 16
    assert driver.engine.state().tiers[0].failures == 1
    assert Driver(tiny("llama"), **disk).checked(PROMPT).cached_tokens == 192


def test_a_flushed_frozen_or_dead_store_costs_only_a_miss(tiny, server, tmp_path, monkeypatch):
    monkeypatch.setattr(holdings, "FRESH_SECONDS", 1000)
    monkeypatch.setattr("breakeven_engine.tiers.shared._TIMEOUT_SECONDS", 1)
    driver = Driver(tiny("nemotron_h"), shared_cache_url=server.url)

    def hit_from_the_store():
        for enabled in (False, True):
            driver.engine.scheduler.set_caching(enabled)
        return driver.checked(PROMPT).cached_tokens

    assert [hit_from_the_store() for _ in range(2)] == [0, 192]
    server.client.flushall()
    assert [hit_from_the_store() for _ in range(2)] == [0, 192]
    server.process.send_signal(signal.SIGSTOP)
    assert hit_from_the_store() == 0
    server.kill()
    assert hit_from_the_store() == 0
    with valkey(tmp_path, port=server.port):
        assert eventually(hit_from_the_store) == 192


@pytest.mark.skipif(torch.cuda.is_available(), reason="a CPU wrote the files")
def test_a_disk_cache_of_format_1_still_hits_and_equals_cold(tmp_path, monkeypatch):
    """Never make these files again: they stand for what users have on their disks."""
    shutil.copytree(Path(__file__).with_name("format_1"), tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    assert Driver("model", disk_cache_path="cache").checked(PROMPT[:33]).cached_tokens == 32


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"host_cache_size": "64"}, "is 64 bytes.*such as 8Gi"),
        ({"host_cache_size": "900Ti"}, "of host memory to spare"),
        ({"disk_cache_size": "1Gi"}, "needs --disk-cache-path"),
        ({"shared_cache_url": "redis://localhost:port"}, "--shared-cache-url"),
    ],
)
def test_a_tier_that_cannot_work_is_refused_at_the_start(tiny, settings, message):
    with pytest.raises(ConfigError, match=message):
        Driver(tiny("llama"), **settings)


@pytest.mark.parametrize("family", ["llama", "nemotron_h"])
def test_a_pinned_prompt_hits_from_the_start_for_every_tenant_and_is_kept(tiny, family, tmp_path):
    system, pins = "Answer in rhyme, and briefly. " * 4, tmp_path / "pins.json"
    pins.write_text(json.dumps([system, "Too short."]))
    driver = Driver(tiny(family), pins=pins, kv_cache_tokens=1024)

    def chat(text, question="Why is the sky blue today, and not green?"):
        messages = [{"role": "system", "content": text}, {"role": "user", "content": question}]
        return list(Prompter(tiny(family)).chat({"messages": messages}).tokens)

    def hits():
        return [driver.checked(chat(system), salt=salt).cached_tokens for salt in "ab"]

    assert hits() == [128, 128]
    driver.checked(tokens(driver.engine.max_model_len - 8))
    assert hits() == [128, 128]
    assert driver.checked(chat(system[:100]), salt="c").cached_tokens == 0
    for enabled in (False, True):
        driver.engine.scheduler.set_caching(enabled)
    assert hits() == [0, 128]
    driver.checked(tokens(driver.engine.max_model_len - 8))
    assert hits() == [128, 128]


@pytest.mark.parametrize(
    ("text", "message"), [("be brief", "a JSON list"), (json.dumps(["x" * 600]), "over half")]
)
def test_pins_that_cannot_work_are_refused_at_the_start(tiny, tmp_path, text, message):
    (tmp_path / "pins").write_text(text)
    with pytest.raises(ConfigError, match=message):
        Driver(tiny("llama"), pins=tmp_path / "pins", kv_cache_tokens=768)
