"""The operations that models are made of.

`Kernels` is plain torch: it runs the CPU, and is the reference for `gpu.TritonKernels`, which
overrides each operation with a twin that has the same signature.
"""

from breakeven_engine.kernels.cpu import attention, experts, linear, pointwise, recurrent, sampling


class Kernels:
    prepare_linear = staticmethod(linear.prepare_linear)
    add_norm = staticmethod(pointwise.add_norm)
    gated_norm = staticmethod(pointwise.gated_norm)
    activate = staticmethod(pointwise.activate)
    floors = staticmethod(sampling.floors)
    perturb = staticmethod(sampling.perturb)
    rotate_and_store = staticmethod(attention.rotate_and_store)
    attend = staticmethod(attention.attend)
    convolve = staticmethod(recurrent.convolve)
    scan = staticmethod(recurrent.scan)
    mix_experts = staticmethod(experts.mix_experts)
