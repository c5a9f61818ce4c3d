"""Where layers get their tensors: a safetensors checkpoint, or random numbers."""

import re
from abc import ABC, abstractmethod
from collections.abc import Mapping
from functools import lru_cache, partial
from pathlib import Path

import msgspec
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from breakeven_core.errors import ModelError
from breakeven_engine.kernels import Kernels
from breakeven_engine.kernels.cpu.linear import Linear


class Weights(ABC):
    """Names leave out the checkpoint's root, such as `model.` or `backbone.`."""

    def __init__(self, device: torch.device, dtype: torch.dtype, kernels: Kernels) -> None:
        self.device = device
        self.dtype = dtype
        self.kernels = kernels
        self.bytes_read = 0

    @abstractmethod
    def __contains__(self, name: str) -> bool: ...

    @abstractmethod
    def _read(self, name: str, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor: ...

    def tensor(self, name: str, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        tensor = self._read(name, shape, dtype or self.dtype)
        self.bytes_read += tensor.nbytes
        return tensor

    def floats(self, name: str, *shape: int) -> Tensor:
        return self.tensor(name, *shape, dtype=torch.float32)

    def linear(self, inputs: int, outputs: Mapping[str, int], bias: bool = False) -> Linear:
        """The named layers as one, with their outputs side by side."""
        weights = [self.tensor(f"{name}.weight", size, inputs) for name, size in outputs.items()]
        biases = [self.tensor(f"{name}.bias", size) for name, size in outputs.items() if bias]
        return self.kernels.prepare_linear(torch.cat(weights), torch.cat(biases) if bias else None)


class RandomWeights(Weights):
    """Scaled so that activations stay finite, and the same at every start."""

    def __init__(self, device: torch.device, dtype: torch.dtype, kernels: Kernels) -> None:
        super().__init__(device, dtype, kernels)
        self._generator = None if device.type == "meta" else torch.Generator(device).manual_seed(0)

    def __contains__(self, name: str) -> bool:
        return True

    def _read(self, name: str, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        tensor = torch.empty(shape, dtype=dtype, device=self.device)
        if self._generator is None:
            return tensor
        if name.endswith("weight") and len(shape) == 1:
            return tensor.fill_(1)
        bound = (3 / shape[-1]) ** 0.5
        return tensor.uniform_(-bound, bound, generator=self._generator)


class _Index(msgspec.Struct):
    weight_map: dict[str, str]


class SavedWeights(Weights):
    def __init__(
        self, folder: Path, device: torch.device, dtype: torch.dtype, kernels: Kernels
    ) -> None:
        super().__init__(device, dtype, kernels)
        self._folder = folder
        self._opened = lru_cache(maxsize=2)(partial(safe_open, framework="pt"))
        self._places: dict[str, tuple[Path, str]] = {}
        index = folder / "model.safetensors.index.json"
        try:
            files = {"model.safetensors"}
            if index.is_file():
                files = set(
                    msgspec.json.decode(index.read_bytes(), type=_Index).weight_map.values()
                )
            self.files = [folder / file for file in sorted(files)]
            for file in self.files:
                for name in self._opened(file).keys():  # noqa: SIM118
                    short = re.sub(r"^((model|language_model|backbone)\.)+", "", name)
                    self._places[short] = file, name
        except (OSError, SafetensorError, msgspec.DecodeError) as error:
            raise ModelError(f"cannot read safetensors weights in {folder}: {error}") from error

    def close(self) -> None:
        """Unmaps the files, whose pages would otherwise count as this process's memory."""
        self._opened.cache_clear()

    def __contains__(self, name: str) -> bool:
        return name in self._places

    def _read(self, name: str, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        if name not in self._places:
            raise ModelError(f"the weights in {self._folder} lack {name}, which the config needs")
        file, full_name = self._places[name]
        tensor: Tensor = self._opened(file).get_tensor(full_name)
        if tensor.shape != shape:
            raise ModelError(
                f"{full_name} in {file} has shape {tuple(tensor.shape)}, "
                f"but the config needs {shape}"
            )
        return tensor.to(self.device, dtype, copy=True)
