"""Attention by matrix products, where half precision runs out of range."""

import torch

from breakeven_engine.kernels.cpu.products import causal, unmasked


def draw(keys):
    torch.manual_seed(0)
    return torch.randn(8, 2, 3, 64), *torch.randn(2, 1, 2, keys, 64)


def test_flat_attention_on_many_keys_does_not_overflow_float16():
    q, k, v = draw(4096)
    out = causal((q / 100).half(), k.half(), (v + 20).half(), 0.125)
    assert ((out - 20).abs() < 0.5).all()


def test_huge_scores_keep_their_precision_in_bfloat16():
    q, k, v = draw(512)
    q[..., 0], k[..., 0] = 600, 600
    rough = [tensor.bfloat16() for tensor in (q, k, v)]
    expected, _ = unmasked(*(tensor.float() for tensor in rough), 0.125)
    assert (unmasked(*rough, 0.125)[0] - expected).norm() < 0.02 * expected.norm()
