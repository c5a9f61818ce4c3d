"""Kernels that run both twins on every call that a real engine makes, and compare them."""

import copy
import dataclasses

import torch

from breakeven_engine.kernels import Kernels
from breakeven_engine.kernels.gpu import TritonKernels
from breakeven_engine.kernels.inputs import Batch, Memory

OPERATIONS = [name for name in vars(TritonKernels) if not name.startswith(("_", "prepare_"))]


def copy_to_cpu(value):
    if isinstance(value, torch.Tensor):
        return value.to("cpu", copy=True)
    if isinstance(value, Batch):
        fields = [getattr(value, field.name) for field in dataclasses.fields(value) if field.init]
        return Batch(*map(copy_to_cpu, fields))
    if isinstance(value, Memory):
        twin = copy.copy(value)
        vars(twin).update({name: copy_to_cpu(part) for name, part in vars(value).items()})
        twin.layer_rows = [twin.kv[-rows.numel() :].view(rows.shape) for rows in value.layer_rows]
        twin.states = twin.kv.view(torch.float32).view(value.states.shape)
        return twin
    if isinstance(value, tuple) and hasattr(value, "_make"):
        return value._make(map(copy_to_cpu, value))
    return value


class ComparedKernels(TritonKernels):
    def __init__(self, tolerance):
        self.tolerance = tolerance
        self.comparing = False
        self.compared = set()
        for name in OPERATIONS:
            setattr(self, name, self._compared(name))

    def _compared(self, name):
        def both(*arguments):
            if not self.comparing:
                return getattr(TritonKernels, name)(*arguments)
            copies = [copy_to_cpu(argument) for argument in arguments]
            expected = getattr(Kernels, name)(*copies)
            result = getattr(TritonKernels, name)(*arguments)
            self._assert_close(name, result, expected)
            for ours, theirs in zip(arguments, copies, strict=True):
                if isinstance(ours, Batch):
                    part = "states" if name in ("convolve", "scan") else "kv"
                    self._assert_same_writes(
                        name, *(getattr(b.memory, part) for b in (ours, theirs))
                    )
            self.compared.add(name)
            return result

        return both

    def _assert_same_writes(self, name, ours, theirs):
        fp8 = ours.itemsize == 1
        if fp8 and not ours.is_cuda:
            return  # the interpreter drops the carry when it rounds to fp8
        ours, theirs = ours.cpu().float(), theirs.float()
        differs = (ours != theirs) & ~(ours.isnan() & theirs.isnan())
        if fp8:  # neighbouring values lie up to an eighth apart
            torch.testing.assert_close(ours[differs], theirs[differs], rtol=0.15, atol=0.01)
        elif differs.any():
            self._assert_close(f"{name}'s writes", ours[differs], theirs[differs])

    def _assert_close(self, name, result, expected):
        scale = max(expected.float().nan_to_num(0, 0, 0).abs().max().item(), 1)
        torch.testing.assert_close(
            result.cpu(),
            expected,
            atol=self.tolerance * scale,
            rtol=0,
            msg=lambda message: f"{name}: {message}",
        )
