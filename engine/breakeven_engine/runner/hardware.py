"""Which device runs the model, and how much of it the engine may take."""

from typing import TYPE_CHECKING

import psutil
import torch

from breakeven_core.errors import ConfigError
from breakeven_engine.kernels import Kernels
from breakeven_engine.limits import cpu_limit, memory_limit

if TYPE_CHECKING:
    from breakeven_engine.runner.runner import Runner

_GIB = 1 << 30
# The CUDA context, library workspaces and graphs, none of which torch's peak counts.
_GPU_OVERHEAD = 3 * _GIB // 2
# Requests, indexes and pages on their way to a store.
_HOST_OVERHEAD = _GIB // 4
# Host memory is shared with other programs, so a CPU engine does not take all that it could.
_CPU_DEFAULT_POOL = 4 * _GIB


def claim_device(threads: int | None) -> torch.device:
    torch.set_grad_enabled(False)
    if torch.cuda.is_available():
        torch.set_num_threads(threads or 1)
        return torch.device("cuda", 0)
    torch.set_num_threads(threads or min(cpu_limit(), torch.get_num_threads()))
    return torch.device("cpu")


def kernels_for(device: torch.device) -> Kernels:
    if device.type != "cuda":
        return Kernels()
    from breakeven_engine.kernels.gpu import TritonKernels  # a CPU install has no Triton

    return TritonKernels()


def choose_dtype(name: str, device: torch.device) -> torch.dtype:
    if name != "auto":
        dtype: torch.dtype = getattr(torch, name)
        return dtype
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
        return torch.bfloat16 if native else torch.float16
    # Without the instruction, bfloat16 is five times slower than float32.
    return torch.bfloat16 if torch.cpu._is_avx512_bf16_supported() else torch.float32


def choose_kv_dtype(name: str, dtype: torch.dtype, device: torch.device) -> torch.dtype:
    if name == "auto":
        return dtype
    if device.type == "cuda" and torch.cuda.get_device_capability() < (8, 9):
        raise ConfigError(f"--kv-cache-dtype {name} needs an Ada or Hopper GPU, or a later one")
    return torch.float8_e4m3fn


def describe(device: torch.device, dtype: torch.dtype) -> str:
    on_gpu = device.type == "cuda"
    name = (
        torch.cuda.get_device_name(device) if on_gpu else f"{torch.get_num_threads()} CPU threads"
    )
    return f"{name}, {str(dtype).removeprefix('torch.')}"


def programs_at_once(device: torch.device) -> int:
    """How many attention programs fill the GPU. Zero on a CPU."""
    if device.type != "cuda":
        return 0
    return 2 * int(torch.cuda.get_device_properties(device).multi_processor_count)


def require_memory(device: torch.device, weight_bytes: int, gpu_share: float) -> None:
    room = _gpu_room(gpu_share) if device.type == "cuda" else _host_room()
    if weight_bytes > room:
        memory = "memory to use"
        if device.type == "cuda":
            memory = "GPU memory to use: for several GPUs, use `runtime: VLLM` with more `gpus`"
        raise ConfigError(
            f"the model's weights need {weight_bytes / _GIB:.1f} GiB, but the engine has "
            f"{max(room, 0) / _GIB:.1f} GiB of {memory}"
        )


def require_host_cache(size: int) -> None:
    if size and size > (room := _host_room() - _HOST_OVERHEAD):
        raise ConfigError(
            f"--host-cache-size is {size / _GIB:.1f} GiB, but the engine has only "
            f"{max(room, 0) / _GIB:.1f} GiB of host memory to spare"
        )


def room_for_pool(runner: "Runner", gpu_share: float, host_cache_bytes: int) -> int:
    """Bytes left once the weights and the largest step have theirs."""
    if runner.device.type != "cuda":
        return int((_host_room() - host_cache_bytes) * 0.75)  # the rest is for activations
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    try:
        runner.run_largest_step()
    except torch.OutOfMemoryError:
        raise ConfigError(
            "one step does not fit in GPU memory: lower --max-num-batched-tokens or --max-num-seqs"
        ) from None
    torch.cuda.empty_cache()
    step_bytes = torch.cuda.max_memory_reserved() - torch.cuda.memory_reserved()
    return _gpu_room(gpu_share) - step_bytes


def default_pool_pages(runner: "Runner", room_pages: int, at_least_tokens: int) -> int:
    if runner.device.type == "cuda":
        return room_pages
    geometry = runner.geometry
    one_request = -(-at_least_tokens // geometry.block_size) + geometry.state_pages
    modest = min(room_pages * 2 // 3, _CPU_DEFAULT_POOL // geometry.page_bytes)
    return min(room_pages, max(modest, one_request))


def _host_room() -> int:
    worker = psutil.Process()
    used = sum(process.memory_info().rss for process in (worker, worker.parent()) if process)
    return int(min(psutil.virtual_memory().available, memory_limit() - used))


def _gpu_room(share: float) -> int:
    free, total = torch.cuda.mem_get_info()
    allowed = int(total * share) - torch.cuda.memory_reserved()
    return min(allowed, free) - _GPU_OVERHEAD
