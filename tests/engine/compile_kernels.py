"""Compiles each kernel for sm_90 at the sizes of real models. It needs no GPU.

Prints the kernels that it compiled, then the kernels that exist.
"""

import sys

import torch
import transformers
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime import driver

from breakeven_engine.kernels.gpu import TritonKernels, far_keys
from breakeven_engine.kernels.inputs import BatchShape
from breakeven_engine.models import build_model
from breakeven_engine.models.weights import RandomWeights
from breakeven_engine.runner.runner import Runner
from breakeven_engine.runner.staging import staged_size

H100_SHARED_BYTES = 232448
CONFIGS = [
    transformers.NemotronHConfig(hybrid_override_pattern="M-*E", moe_intermediate_size=1856),
    transformers.Qwen3_5TextConfig(num_hidden_layers=4),
    transformers.Qwen3MoeConfig(num_hidden_layers=1, use_sliding_window=True),
]


class OfflineH100:
    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", 90, 32)


def name_of(kernel):
    return f"{kernel.fn.__module__.rpartition('.')[2]}.{kernel.fn.__name__}"


def main():
    compiled = set()

    def compile_instead(kernel, grid):
        def launch(*arguments, **options):
            binary = kernel.run(*arguments, grid=grid, warmup=True, **options)
            assert binary.asm["cubin"] and binary.metadata.shared <= H100_SHARED_BYTES
            compiled.add(name_of(kernel))

        return launch

    driver.set_active(OfflineH100())
    triton.JITFunction.__getitem__ = compile_instead
    kernels, meta = TritonKernels(), torch.device("meta")
    for config, kv_dtype in zip(
        CONFIGS, (torch.bfloat16, torch.float8_e4m3fn, torch.bfloat16), strict=True
    ):
        model = build_model(config, RandomWeights(meta, torch.bfloat16, kernels))
        runner = Runner(model, model.needs.geometry(16, kv_dtype), 8, 512)
        for tokens in (256, 512):
            shape = BatchShape(tokens, decodes=8, prefills=2, readings=4)
            staged = torch.empty(staged_size(shape), dtype=torch.int32, device=meta)
            logits = model.logits(runner._forward(staged, shape))
    model.logits(torch.empty(1, model.hidden_size, dtype=torch.bfloat16, device=meta))
    floats = torch.empty(256, device=meta)
    far_keys._fold[(1,)](floats, floats, logits, floats, 0, 8, 32, 2048, 128, 128, 32)
    for scores in (logits, logits.float()):  # steered requests are sampled in float32
        kernels.floors(scores, floats, floats, floats.int())
        kernels.perturb(scores, floats, floats, floats.int())

    modules = [module for name, module in sys.modules.items() if ".kernels.gpu." in name]
    defined = {
        name_of(kernel)
        for module in modules
        for kernel in vars(module).values()
        if isinstance(kernel, triton.JITFunction) and kernel.fn.__annotations__["return"] is None
    }
    print(sorted(compiled), sorted(defined), sep="\n")


if __name__ == "__main__":
    main()
