import pytest

from breakeven_cli.local.shares import Share, divide, divide_models
from breakeven_core.errors import ConfigError
from breakeven_core.resources import ServedModelSpec


def test_one_engine_on_a_cpu_chooses_its_own_threads():
    assert divide([True], 16, []) == [Share()]


def test_engines_divide_the_cpus_and_each_gets_at_least_one():
    assert [share.threads for share in divide([True] * 3, 16, [])] == [5, 5, 5]
    assert [share.threads for share in divide([True] * 3, 2, [])] == [1, 1, 1]


def test_engines_spread_over_the_gpus_and_divide_those_that_they_share():
    shares = divide([True] * 3, 16, ["0", "1"])
    assert [(share.gpu, share.engines_on_gpu) for share in shares] == [("0", 2), ("1", 1), ("0", 2)]


def test_a_model_that_asks_for_no_gpu_sees_none():
    assert divide([True, False], 8, ["0"]) == [Share(gpu="0"), Share(threads=7, gpu="")]


def test_a_parallel_engine_gets_as_many_gpus_as_it_asks_for():
    assert [share.gpu for share in divide([2, 2], 16, list("0123"))] == ["0,1", "2,3"]
    with pytest.raises(ConfigError, match="this machine has 1"):
        divide([2], 16, ["0"])


@pytest.mark.parametrize(
    ("gpus", "memory", "dealt"),
    [("", 0.9, [None, None]), ("0", 0.9, ["0"]), ("0", 0.45, ["0", "0"]), ("01", 0.9, ["0", "1"])],
)
def test_vllm_gets_a_spare_share_for_restarts_only_where_it_fits(gpus, memory, dealt):
    spec = ServedModelSpec(model="m", runtime="VLLM", engine={"gpuMemoryUtilization": memory})
    (shares,) = divide_models([spec], 16, list(gpus))
    assert [share.gpu for share in shares] == dealt
