"""What cannot run is refused with its cause, and the engine stays within its container."""

import json
import math
import os
import shutil

import pytest

from breakeven_core.errors import BreakevenError
from breakeven_engine.limits import cpu_limit, memory_limit
from breakeven_engine.runner import hardware
from tests.engine.driver import Driver, tokens


def edited(model, folder, **changes):
    shutil.copytree(model, folder, dirs_exist_ok=True)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | changes))
    return folder


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"model_type": "gpt2", "architectures": ["GPT2LMHeadModel"]}, "architecture 'GPT2LMHead"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "unsupported architecture"),
        ({"quantization_config": {"quant_method": "awq"}}, "is quantized.*`runtime: VLLM`"),
        ({"text_config": {"quantization_config": {"quant_method": "fp8"}}}, "is quantized"),
        ({"hidden_act": "gelu"}, "activation 'gelu'"),
        ({"hidden_size": "large"}, "config.json .* is not valid.*hidden_size"),
        ({"num_hidden_layers": 3}, "lack layers.2"),
        ({"intermediate_size": 128}, r"has shape \(96, 64\), but the config needs \(128, 64\)"),
        ({"vocab_size": 1 << 33}, "weights need .* GiB"),
    ],
)
def test_a_model_that_cannot_run_is_refused_with_the_cause(tiny, tmp_path, changes, cause):
    with pytest.raises(BreakevenError, match=cause):
        Driver(edited(tiny("llama"), tmp_path, **changes))


@pytest.mark.parametrize("file", ["model.safetensors", "config.json", "generation_config.json"])
def test_a_cut_off_file_is_named(tiny, tmp_path, file):
    os.truncate(edited(tiny("llama"), tmp_path) / file, 20)
    with pytest.raises(BreakevenError, match=file.replace("model.", "")):
        Driver(tmp_path)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"max_model_len": 9000}, "beyond the model's 8192 positions"),
        ({"max_model_len": 4096, "kv_cache_tokens": 1024}, "does not fit a cache of 1024 tokens"),
        ({"kv_cache_tokens": 1 << 40}, "there is memory for"),
    ],
)
def test_settings_that_do_not_fit_are_refused(tiny, settings, cause):
    with pytest.raises(BreakevenError, match=cause):
        Driver(tiny("llama"), **settings)


def test_the_context_shrinks_to_a_small_cache_and_fills_it(tiny):
    driver = Driver(tiny("nemotron_h"), kv_cache_tokens=64)
    assert driver.engine.max_model_len == 64
    for _ in range(2):
        driver.checked(tokens(40), 24)
    driver.checked(tokens(64), 1, score_prompt=True)


def test_a_model_without_positions_may_run_past_its_config(tiny, tmp_path):
    model = edited(tiny("nemotron_h"), tmp_path, max_position_embeddings=64)
    Driver(model, max_model_len=256).checked(tokens(200))
    with pytest.raises(BreakevenError, match="does not fit"):
        Driver(model, max_model_len=10**12)


def test_dummy_weights_need_only_the_config(tiny, tmp_path):
    shutil.copy(tiny("qwen3_5_moe") / "config.json", tmp_path)
    reply = Driver(tmp_path, load_format="dummy").generate(tokens(40))
    assert all(math.isfinite(output.logprobs.chosen) for output in reply.outputs)


def test_the_pool_stays_within_the_containers_memory(tiny, monkeypatch):
    monkeypatch.setattr(hardware.torch.cuda, "is_available", lambda: False)
    taken = hardware.psutil.Process().memory_info().rss
    taken += hardware.psutil.Process().parent().memory_info().rss
    monkeypatch.setattr(hardware, "memory_limit", lambda: taken + (400 << 20))
    pool = Driver(tiny("llama"), kv_cache_tokens=None).engine.runner.memory.kv
    assert 0 < pool.nbytes < 300 << 20


@pytest.mark.parametrize(
    ("files", "cpus", "memory"),
    [
        ({"cpu.max": "150000 100000", "memory.max": "1024"}, 1, 1024),
        ({"cpu.max": "20000 100000", "memory.max": "max"}, 1, math.inf),
        ({"cpu.max": "max 100000"}, 8, math.inf),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 8, math.inf),
        ({"cpu/cpu.cfs_quota_us": "400000", "cpu/cpu.cfs_period_us": "100000"}, 4, math.inf),
        ({"memory/memory.limit_in_bytes": "2048"}, 8, 2048),
    ],
)
def test_cgroup_limits_are_read_in_both_versions(tmp_path, monkeypatch, files, cpus, memory):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(8))
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert (cpu_limit(tmp_path), memory_limit(tmp_path)) == (cpus, memory)
