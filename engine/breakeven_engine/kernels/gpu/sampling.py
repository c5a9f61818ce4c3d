"""Top-k and top-p without a sort, and the noise that turns an argmax into a sample."""

import torch
import triton
import triton.language as tl
from torch import Tensor

_SPAN = 2048


@triton.jit
def _as_float(order: tl.tensor) -> tl.tensor:
    """Maps uint32 onto float32, keeping their order."""
    bits = tl.where(order >> 31 == 1, order & 0x7FFFFFFF, order ^ 0xFFFFFFFF)
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def _weight_from(
    logits: tl.tensor,
    floor: tl.tensor,
    peak: tl.tensor,
    sharpness: tl.tensor,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """The summed weight of the logits at or above `floor`. With no sharpness, their count."""
    total = tl.zeros((BLOCK,), tl.float32)
    for start in tl.range(0, VOCAB, BLOCK, num_stages=3):
        token = start + tl.arange(0, BLOCK)
        logit = tl.load(logits + token, token < VOCAB, 0.0).to(tl.float32)
        total += tl.where(
            (token < VOCAB) & (logit >= floor), tl.exp((logit - peak) * sharpness), 0.0
        )
    return tl.sum(total)


@triton.jit
def _highest_floor(
    logits: tl.tensor,
    needed: tl.tensor,
    peak: tl.tensor,
    sharpness: tl.tensor,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
    BITS: tl.constexpr,
) -> tl.tensor:
    """Finds the floor that keeps `needed` weight, one bit of it at a time."""
    order, bit = tl.full((), 0, tl.uint32), tl.full((), 1 << 31, tl.uint32)
    for _ in range(BITS):
        weight = _weight_from(logits, _as_float(order | bit), peak, sharpness, VOCAB, BLOCK)
        order = tl.where(weight >= needed, order | bit, order)
        bit >>= 1
    return _as_float(order)


@triton.jit
def _floors(
    logits: tl.tensor,
    temperatures: tl.tensor,
    top_ps: tl.tensor,
    top_ks: tl.tensor,
    out: tl.tensor,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
    BITS: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    logits += row.to(tl.int64) * VOCAB
    top_p, top_k = tl.load(top_ps + row), tl.load(top_ks + row)
    floor = tl.full((), float("-inf"), tl.float32)
    if top_k < VOCAB:
        floor = _highest_floor(logits, top_k.to(tl.float32), 0.0, 0.0, VOCAB, BLOCK, BITS)
    if top_p < 1:
        peaks = tl.full((BLOCK,), float("-inf"), tl.float32)
        for start in range(0, VOCAB, BLOCK):
            token = start + tl.arange(0, BLOCK)
            peaks = tl.maximum(peaks, tl.load(logits + token, token < VOCAB, float("-inf")))
        peak, sharpness = tl.max(peaks), 1 / tl.load(temperatures + row)
        # The best token weighs 1, and always stays.
        needed = tl.maximum(top_p * _weight_from(logits, floor, peak, sharpness, VOCAB, BLOCK), 0.5)
        floor = _highest_floor(logits, needed, peak, sharpness, VOCAB, BLOCK, BITS)
    tl.store(out + row, floor)


def floors(logits: Tensor, temperatures: Tensor, top_p: Tensor, top_k: Tensor) -> Tensor:
    (rows, vocab), out = logits.shape, torch.empty_like(temperatures)
    bits = {torch.bfloat16: 16, torch.float16: 19}.get(logits.dtype, 32)  # that tell two apart
    _floors[(rows,)](logits, temperatures, top_p, top_k, out, vocab, 8192, bits, num_warps=16)
    return out


@triton.jit
def _mix(x: tl.tensor) -> tl.tensor:
    x = (x ^ (x >> 16)) * 0x21F0AAAD
    x = (x ^ (x >> 15)) * 0x735A2D97
    return x ^ (x >> 15)


@triton.jit
def _perturb(
    logits: tl.tensor,
    temperatures: tl.tensor,
    floors: tl.tensor,
    seeds: tl.tensor,
    out: tl.tensor,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    token = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    logit = tl.load(logits + row * VOCAB + token, token < VOCAB).to(tl.float32)
    bits = _mix(_mix(token.to(tl.uint32)) ^ tl.load(seeds + row).to(tl.uint32))
    uniform = ((bits & 0x7FFFFF).to(tl.float32) + 0.5) / (1 << 23)
    score = logit - tl.load(temperatures + row) * tl.log(-tl.log(uniform))
    score = tl.where(logit < tl.load(floors + row), float("-inf"), score)
    tl.store(out + row * VOCAB + token, score, token < VOCAB)


def perturb(logits: Tensor, temperatures: Tensor, floors: Tensor, seeds: Tensor) -> Tensor:
    rows, vocab = logits.shape
    out = torch.empty_like(logits, dtype=torch.float32)
    _perturb[rows, triton.cdiv(vocab, _SPAN)](
        logits, temperatures, floors, seeds, out, vocab, _SPAN
    )
    return out
