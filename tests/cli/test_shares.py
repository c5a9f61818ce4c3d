from breakeven_cli.local.shares import Share, divide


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
