"""A long prompt's attention to whole runs of earlier keys, by cuDNN.

On Hopper that is half again as fast as Triton, but it takes up to 600 ms to plan each new shape.
So every call has one shape: a tile of queries on a run of keys, with no mask. It is tried once at
the start, and Triton keeps the work if it fails or its result is wrong.
"""

import functools
import logging
import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from breakeven_engine.kernels.gpu.softmax import joined
from breakeven_engine.kernels.gpu.tiles import padded
from breakeven_engine.kernels.inputs import Batch, HostChunk, Memory

log = logging.getLogger(__name__)

RUN = 8192
_TILE = 2048
# A shorter chunk would be mostly padding.
LEAST_TOKENS = 3072
_FOLD_ROWS = 32


@triton.jit(do_not_specialize=["first", "count"])
def _fold(
    outs: tl.tensor,
    log_masses: tl.tensor,
    part: tl.tensor,
    part_masses: tl.tensor,
    first: int,
    count: int,
    HEADS: tl.constexpr,
    TOKENS: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_M: tl.constexpr,
) -> None:
    """Joins a [heads, TOKENS] part, whose masses are natural logs, to `count` tokens' results."""
    head, token = tl.program_id(0), tl.program_id(1) * BLOCK_M + tl.arange(0, BLOCK_M)
    real, channel = token < count, tl.arange(0, BLOCK_D)[None, :]
    live = real[:, None] & (channel < DIM)
    place, source = (first + token).to(tl.int64) * HEADS + head, head * TOKENS + token
    out, log_mass = joined(
        tl.load(outs + place[:, None] * DIM + channel, live, 0.0),
        tl.load(log_masses + place, real, 0.0),
        tl.load(part + source[:, None] * DIM + channel, live, 0.0).to(tl.float32),
        tl.load(part_masses + source, real, 0.0) * 1.4426950408889634,
    )
    tl.debug_barrier()  # other threads of this program read the masses that these replace
    tl.store(outs + place[:, None] * DIM + channel, out, live)
    tl.store(log_masses + place, log_mass, real)


def chunks_with_far_keys(q: Tensor, batch: Batch, scale: float) -> list[HostChunk]:
    shape = q.shape[1], batch.memory.geometry.kv_heads, q.shape[2]
    if batch.chunks is None or not _library_works(q.device, q.dtype, *shape, scale):
        return []
    return [c for c in batch.chunks if c.tokens >= LEAST_TOKENS and c.first_position >= RUN]


def absorb_far_keys(
    q: Tensor,
    outs: Tensor,
    log_masses: Tensor,
    memory: Memory,
    chunk: HostChunk,
    layer: int,
    scale: float,
) -> None:
    geometry, (_, heads, dim) = memory.geometry, q.shape
    tiles = []
    for first in range(chunk.first_token, chunk.first_token + chunk.tokens, _TILE):
        count = min(_TILE, chunk.first_token + chunk.tokens - first)
        tile = q.new_zeros(heads, _TILE, dim)
        tile[:, :count] = q[first : first + count].transpose(0, 1)
        tiles.append((tile, first, count))
    # As integers, since torch cannot index fp8, and wide ones, since it copies them one by one.
    pages = memory.kv.view(-1, geometry.kv_layers, geometry.layer_elements)
    pages = pages.view(torch.int64)[:, layer]
    run_pages = RUN // geometry.block_size
    for page in range(0, chunk.first_position // RUN * run_pages, run_pages):
        run = pages[memory.page_table[chunk.row, page : page + run_pages]].view(geometry.dtype)
        run = run.to(q.dtype).view(run_pages, 2, geometry.block_size, geometry.kv_heads, dim)
        keys, values = run.permute(1, 3, 0, 2, 4).contiguous().view(2, 1, -1, RUN, dim)
        for tile, first, count in tiles:
            _absorb(outs, log_masses, tile, first, count, keys, values, scale)


def _absorb(
    outs: Tensor,
    log_masses: Tensor,
    tile: Tensor,
    first: int,
    count: int,
    keys: Tensor,
    values: Tensor,
    scale: float,
) -> None:
    """The query heads that share a KV head stand in for more query positions."""
    heads, _, dim = tile.shape
    grouped = tile.view(1, keys.shape[1], -1, dim)
    part, masses = _library_attention(grouped, keys, values, scale * math.log(2))
    _fold[heads, triton.cdiv(count, _FOLD_ROWS)](
        *(outs, log_masses, part.contiguous(), masses.contiguous(), first, count),
        *(heads, _TILE, dim, padded(dim), _FOLD_ROWS),
    )


def _library_attention(q: Tensor, k: Tensor, v: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    results = torch.ops.aten._scaled_dot_product_cudnn_attention(q, k, v, None, True, scale=scale)
    return results[0], results[1]


def _has_library(device: torch.device, dtype: torch.dtype) -> bool:
    on_hopper = device.type == "cuda" and torch.cuda.get_device_capability(device) >= (9, 0)
    return on_hopper and dtype.itemsize == 2


@functools.cache
def _library_works(
    device: torch.device, dtype: torch.dtype, heads: int, kv_heads: int, dim: int, scale: float
) -> bool:
    if not _has_library(device, dtype):
        return False
    draw = functools.partial(torch.randn, dtype=dtype, device=device)
    tile, (keys, values), count = draw(heads, _TILE, dim), draw(2, 1, kv_heads, RUN, dim), 8
    outs = torch.zeros(count, heads, dim, device=device)
    log_masses = torch.zeros(count, heads, device=device)
    try:
        _absorb(outs, log_masses, tile, 0, count, keys, values, scale)
    except RuntimeError as error:
        log.warning("long prompts do without cuDNN: %s", str(error).partition("\n")[0])
        return False
    scores = tile[:, :count].reshape(kv_heads, -1, dim).float() @ keys[0].float().mT
    # What was there counts as one more key, with a score and a value of zero.
    weights = torch.nn.functional.pad(scores * (scale * math.log(2)), (0, 1))
    expected = (weights.softmax(-1)[..., :-1] @ values[0].float()).view(heads, count, dim)
    expected_masses = weights.logsumexp(-1).view(heads, count) / math.log(2)
    error_share = (outs - expected.transpose(0, 1)).norm() / expected.norm()
    right = bool(error_share < 0.03) and torch.allclose(log_masses, expected_masses.T, atol=0.03)
    if not right:
        log.warning("long prompts do without cuDNN, whose attention gave a wrong result")
    return right
