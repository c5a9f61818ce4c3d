"""The Triton kernels: on a GPU if there is one, and otherwise in Triton's interpreter."""

import os
import subprocess
import sys
from functools import cache, partial
from types import SimpleNamespace

import pytest
import torch

from breakeven_engine.engine import Engine
from breakeven_engine.kernels import Kernels
from breakeven_engine.kernels.gpu import TritonKernels, far_keys, prefill
from breakeven_engine.runner.graphs import Graphs
from tests.engine.driver import Driver, tokens
from tests.engine.twins import OPERATIONS, ComparedKernels

ON_GPU = torch.cuda.is_available()
# Between them: every kernel, and every branch that a constant selects.
FAMILIES = ["mistral", "nemotron_h_moe", "qwen3_5_moe"]

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's masked lanes


def compared_driver(model, monkeypatch, dtype, tolerance, splits=1, **settings):
    monkeypatch.setattr(Engine, "calibrate", lambda *_, **__: None)  # slow in the interpreter
    monkeypatch.setattr(Graphs, "capture", lambda *_: None)  # a replay would bypass the comparison
    monkeypatch.setattr(prefill, "_SPLITS", splits)  # even an idle program is slow there
    kernels = ComparedKernels(tolerance)
    driver = Driver(
        model,
        kernels=kernels,
        overlap=True,
        dtype=dtype,
        kv_cache_tokens=4096,
        max_num_batched_tokens=144,
        **settings,
    )
    driver.engine.runner.memory.kv.fill_(torch.nan)
    kernels.comparing = True
    return driver, kernels


def mixed_work(driver):
    """Chunks, tiles, exports, a hit, a one-token prompt, and a decode that crosses a block."""
    replies = [driver.submit(tokens(1), 3), driver.submit(tokens(159), 3, resume_points=(40,))]
    driver.run()
    replies.append(driver.generate(tokens(159)[:34], 2))
    assert replies[-1].cached_tokens == 32
    return replies


@pytest.mark.parametrize("family", FAMILIES)
def test_each_kernel_equals_its_twin_and_the_tokens_are_right(tiny, monkeypatch, family):
    driver, kernels = compared_driver(tiny(family), monkeypatch, "float32", 1e-4)
    for reply in mixed_work(driver):
        driver.check(reply)
    driver.generate(tokens(3), 1, temperature=0.8, top_p=0.9, top_k=50, seed=5)
    absent = {"convolve", "scan", "gated_norm", "mix_experts"} if family == "mistral" else set()
    assert kernels.compared == set(OPERATIONS) - absent


@pytest.mark.skipif(not ON_GPU, reason="the interpreter has no bfloat16")
@pytest.mark.parametrize("family", FAMILIES)
def test_each_kernel_equals_its_twin_in_bfloat16(tiny, monkeypatch, family):
    driver, kernels = compared_driver(tiny(family), monkeypatch, "bfloat16", 3e-2)
    mixed_work(driver)
    assert "attend" in kernels.compared


@pytest.mark.parametrize("kv_cache_dtype", ["auto", "fp8"])
def test_shared_prefixes_are_read_alike_by_both_twins(tiny, monkeypatch, kv_cache_dtype):
    model = tiny("qwen3")
    driver, _ = compared_driver(model, monkeypatch, "float32", 1e-4, kv_cache_dtype=kv_cache_dtype)
    driver.engine.scheduler.least_shared_saving = 1
    driver.engine.runner._programs = 64
    prefixes = [tokens(330), tokens(260, 1), tokens(330), [], tokens(260, 1), tokens(330)]
    replies = [driver.submit([*prefix, n, n], 8) for n, prefix in enumerate(prefixes)]
    driver.run()
    assert [(2, 256), (3, 320)] in driver.groupings
    if kv_cache_dtype == "auto":
        for reply in replies:
            driver.check(reply)


@pytest.mark.parametrize(
    ("library", "kv_cache_dtype"),
    [("right", "auto"), ("right", "fp8"), ("wrong", "auto"), ("missing", "auto")],
)
def test_earlier_keys_go_to_the_library_only_if_it_works(
    tiny, monkeypatch, library, kv_cache_dtype
):
    calls = []

    def library_attention(q, k, v, scale):
        calls.append((q.shape, k.shape))
        if library == "missing":
            raise RuntimeError("no execution plan")
        scores = q @ k.mT * scale
        return scores.softmax(-1) @ v, scores.logsumexp(-1, keepdim=True) + (library == "wrong")

    sizes = {"RUN": 128, "_TILE": 64, "LEAST_TOKENS": 70}
    stand_ins = {"_has_library": lambda *_: True, "_library_attention": library_attention}
    stand_ins["_library_works"] = cache(far_keys._library_works.__wrapped__)
    for name, value in (sizes | stand_ins).items():
        monkeypatch.setattr(far_keys, name, value)
    model = tiny("qwen3")
    driver, _ = compared_driver(model, monkeypatch, "float32", 1e-4, kv_cache_dtype=kv_cache_dtype)
    lengths = (3, 360, 20) if library == "right" else (220,)
    replies = [driver.submit(tokens(length, length), 2) for length in lengths]
    driver.run()
    assert len(set(calls)) == 1 and (len(calls) > 1) == (library == "right")
    if kv_cache_dtype == "auto":
        for reply in replies:
            driver.check(reply)


def test_a_short_step_on_a_long_context_splits_its_keys_and_equals_its_twin(tiny, monkeypatch):
    driver, kernels = compared_driver(tiny("qwen3"), monkeypatch, "float32", 1e-4, splits=8)
    kernels.comparing = False
    with monkeypatch.context() as patch:
        for name in () if ON_GPU else OPERATIONS:  # the interpreter would take long to get there
            patch.setattr(TritonKernels, name, getattr(Kernels, name))
        driver.generate(tokens(2400), 1)
    kernels.comparing = True
    replies = [driver.submit([*tokens(known), *tokens(9, 1)], 1) for known in (2340, 800)]
    driver.run()
    assert [driver.check(reply).cached_tokens for reply in replies] == [2336, 800]


@pytest.mark.parametrize("family", ["llama", "granite"])
def test_padding_a_step_to_a_graph_shape_changes_nothing(tiny, monkeypatch, family):
    driver = Driver(tiny(family), max_num_batched_tokens=144, overlap=True)
    if not ON_GPU:

        def capture(graphs, shapes, pad, run):
            graphs._graphs = {
                shape: SimpleNamespace(replay=partial(run, shape)) for shape in shapes
            }

        monkeypatch.setattr(Graphs, "capture", capture)
        driver.engine.runner.capture_graphs()
    for reply in mixed_work(driver):
        driver.check(reply)


@pytest.mark.skipif(ON_GPU, reason="the other tests have compiled them")
def test_every_kernel_compiles_for_an_h100(tmp_path):
    environment = {**os.environ, "TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-m", "tests.engine.compile_kernels"]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]
    compiled, defined = done.stdout.splitlines()[-2:]
    assert compiled == defined


@pytest.mark.parametrize(("outputs", "inputs"), [(5, 4100), (301, 48)])
def test_a_linear_layer_equals_its_twin_for_one_token(outputs, inputs):
    tensors = torch.randn(outputs, inputs), torch.randn(outputs), torch.randn(1, inputs)
    weight, bias, x = (tensor.cuda() if ON_GPU else tensor for tensor in tensors)
    expected = Kernels.prepare_linear(*tensors[:2])(tensors[2])
    result = TritonKernels.prepare_linear(weight, bias)(x)
    torch.testing.assert_close(result.cpu(), expected, atol=1e-3, rtol=0)
