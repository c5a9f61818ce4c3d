"""Linear layers on weights that oneDNN has laid out once, which is 1.5 to 3 times as fast."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

Linear = Callable[[Tensor], Tensor]


def prepare_linear(weight: Tensor, bias: Tensor | None) -> Linear:
    if weight.device.type != "cpu" or not _can_prepack(weight.dtype):
        return lambda x: torch.nn.functional.linear(x, weight, bias)
    packed = torch.ops.mkldnn._reorder_linear_weight(weight, None)
    return lambda x: _by_onednn(x, packed, bias)


def multiply(x: Tensor, weight: Tensor) -> Tensor:
    """`x @ weight.T` in float32, where oneDNN is up to three times as fast as torch's default.

    On a weight that is not contiguous, it is hundreds of times slower.
    """
    if not _can_prepack(torch.float32):
        return x @ weight.T
    return _by_onednn(x, weight.contiguous(), None)


def _by_onednn(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    out: Tensor = torch.ops.mkldnn._linear_pointwise.default(x, weight, bias, "none", [], "")
    return out


@functools.cache
def _can_prepack(dtype: torch.dtype) -> bool:
    if not torch.backends.mkldnn.is_available():
        return False
    if dtype == torch.bfloat16:
        return bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())
    return dtype == torch.float32
