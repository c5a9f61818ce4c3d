import json

import pytest

from breakeven_core import vllm
from breakeven_core.errors import ConfigError
from breakeven_core.resources import ServedModelSpec


def spec(*args, **fields):
    return ServedModelSpec(model="org/m", runtime="VLLM", vllm={"args": list(args)}, **fields)


def arguments(spec, names=("m",), caching=True):
    ports = {"port": 8001, "events_port": 5557}
    return vllm.server_arguments(spec, names, caching=caching, drain_seconds=0.5, **ports)


def test_vllm_stays_on_loopback_and_our_flags_come_last():
    given = arguments(spec("-q", "awq", revision="v1", engine={"maxModelLen": 99}), caching=False)
    assert given[:2] == ["org/m", "--max-model-len=99"]
    assert given[3:6] == ["-q", "awq", "--revision=v1"]
    assert {"--host=127.0.0.1", "--shutdown-timeout=1", "--no-enable-prefix-caching"} <= {*given}
    (events,) = (flag.partition("=")[2] for flag in given if flag.startswith("--kv-events"))
    assert json.loads(events)["endpoint"] == "tcp://127.0.0.1:5557"


@pytest.mark.parametrize(
    "argument",
    [
        "--host",
        "--hos=0.0.0.0",
        "--port=1",
        "--api_key=k",
        "--api-k",
        "--kv-events-config.endpoint=tcp://*:1",
        "--kv_events_config.topic+=a",
        "--no-enable-prefix-cach",
        "--enable_prefix_caching",
        "--trust-remote-code",
        "--trust_remote",
        "--config=other.yaml",
        "--disable-log-stats",
        "--",
        "-n2",
        "-dpn=1",
    ],
)
def test_a_flag_that_would_get_round_the_adapter_is_refused_in_every_spelling(argument):
    with pytest.raises(ConfigError, match="may not hold"):
        vllm.check_arguments(["--enforce-eager", argument])


def test_flags_that_only_look_like_ours_are_passed_on():
    extra = ["--config-format=hf", "--model-impl", "vllm", "--max-logprobs", "-1", "-O3"]
    extra += ["-cc.mode=0", "--trust-request-chat-template", '--hf-overrides={"a": 1.5}']
    assert arguments(spec(*extra))[2 : len(extra) + 2] == extra


@pytest.mark.parametrize(
    ("extra", "cause"),
    [
        (["serve", "org/m"], "must start with a flag"),
        (["--max-model-len 4096"], "as two items"),
        (["-dp", "two"], "must be from 1 to 64"),
    ],
)
def test_a_slip_in_the_arguments_is_named(extra, cause):
    with pytest.raises(ConfigError, match=cause):
        vllm.check_arguments(extra)


def test_a_served_name_cannot_become_a_flag():
    with pytest.raises(ConfigError, match="as a flag"):
        arguments(spec(), names=["m", "--trust-remote-code"])


@pytest.mark.parametrize("extra", [["-dp", "2"], ["-dp=2"], ["--data_parallel_size=2"]])
def test_gpus_that_the_ranks_leave_over_go_to_tensor_parallelism(extra):
    parallel = spec(*extra, gpus=8)
    assert "--tensor-parallel-size=4" in arguments(parallel)
    ports = {"vllm_port": 1, "events_port": 2, "port": 3}
    assert "--ranks=2" in vllm.adapter_arguments(parallel, drain_seconds=1, **ports)


def test_parallel_sizes_must_fit_the_gpus():
    with pytest.raises((ConfigError, ValueError), match=r"on 4 GPUs, but spec\.gpus is 2"):
        arguments(spec("-tp", "4", gpus=2))
