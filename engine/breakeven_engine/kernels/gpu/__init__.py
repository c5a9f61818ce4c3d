"""The Triton twins of `breakeven_engine.kernels.Kernels`.

A kernel's grid and constants depend only on the model and the batch's shape. All else is read from
the batch's tables on the device, so any step can be captured in a CUDA graph.
"""

from breakeven_engine.kernels import Kernels
from breakeven_engine.kernels.gpu import (
    attention,
    convolution,
    experts,
    linear,
    pointwise,
    rotary,
    sampling,
    scan,
)


class TritonKernels(Kernels):
    prepare_linear = staticmethod(linear.prepare_linear)
    add_norm = staticmethod(pointwise.add_norm)
    gated_norm = staticmethod(pointwise.gated_norm)
    activate = staticmethod(pointwise.activate)
    floors = staticmethod(sampling.floors)
    perturb = staticmethod(sampling.perturb)
    rotate_and_store = staticmethod(rotary.rotate_and_store)
    attend = staticmethod(attention.attend)
    convolve = staticmethod(convolution.convolve)
    scan = staticmethod(scan.scan)
    mix_experts = staticmethod(experts.mix_experts)
