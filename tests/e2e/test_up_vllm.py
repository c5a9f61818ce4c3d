"""`breakeven up` and `bench` with `runtime: VLLM`, on a stand-in with a planted tax."""

import json

import pytest

from tests.support.steady_load import SteadyLoad, caching_becomes
from tests.support.tokenizer import byte_tokenizer
from tests.support.up import Up, alive, breakeven, fake_vllm, manifest, until

SPEED = {"prefill_seconds": 4e-5, "step_seconds": 5e-3, "tax": 1}


@pytest.fixture
def file(tmp_path):
    caching = {"window": "2s", "minDwell": "1s", "tax": 1}
    spec = {"model": str(byte_tokenizer(tmp_path / "model")), "runtime": "VLLM", "gpus": 0}
    return manifest(tmp_path, m={**spec, "caching": caching})


def vllms(up):
    return [child for child in alive(up.process.children()) if "serve" in child.cmdline()]


async def test_a_toggle_restarts_vllm_under_load_and_fails_no_request(file):
    with Up(file, environment=fake_vllm(file.parent, **SPEED)) as up:
        up.wait_until_ready()
        async with SteadyLoad(496, 16, 8).on(up.url, "m", streams=4) as load:
            off = await caching_becomes(up, "m", lambda c: not c["enabled"] and "restart" not in c)
        assert load.errors == [] and len({reply.engine for reply in load.replies}) == 2
        assert (off["reason"], off["hitRate"]) == ("BelowBreakEven", 0)
        until(lambda: len(vllms(up)) == 1)
        assert "--no-enable-prefix-caching" in vllms(up)[0].cmdline()
        family = up.process.children(recursive=True)
        up.process.kill()
        until(lambda: not alive(family))


async def test_a_toggle_is_rolled_back_if_the_new_vllm_does_not_start(file):
    with Up(file, environment=fake_vllm(file.parent, crash="off", **SPEED)) as up:
        (first,) = vllms(up.wait_until_ready())
        async with SteadyLoad(496, 16, 8).on(up.url, "m", streams=4) as load:
            caching = await caching_becomes(up, "m", lambda c: c["reason"] == "RolledBack")
        assert caching["enabled"] and "no memory is left for the KV cache" in caching["message"]
        assert load.errors == []
        until(lambda: up.status("m")["replicas"] == 1 and vllms(up) == [first])


def test_bench_restarts_one_vllm_between_arms_and_prices_its_work(file):
    shape = ["--prompt-tokens=512", "--output-tokens=4", "--concurrency=2", "--rounds=3"]
    file.write_text(file.read_text() + "  vllm: {args: [--num-gpu-blocks-override=128]}\n")
    done = breakeven("bench", "-f", file, *shape, "--json", **fake_vllm(file.parent, **SPEED))
    assert done.returncode == 0, done.stderr
    found = json.loads(done.stdout)
    rates = {name: arm["hitRate"] for name, arm in found["details"][0]["arms"].items()}
    assert rates == {"A": 0, "B": 0, "C": 0.875, "control": 0}
    assert done.stderr.count("starting an engine") == 7
    assert found["layout"]["plain_lru"] and sum(found["cost"].values()) > 0


@pytest.mark.parametrize(
    ("installed", "cause"),
    [(False, "no `vllm` on PATH"), (True, "vLLM failed: ValueError: no memory")],
)
def test_a_vllm_that_cannot_start_is_one_clear_error(file, installed, cause):
    environment = fake_vllm(file.parent, crash="on") if installed else {"PATH": str(file.parent)}
    done = breakeven("up", "-f", file, "--port=0", **environment)
    assert done.returncode == 1 and "Traceback" not in done.stderr
    assert cause in done.stderr.splitlines()[-1]
