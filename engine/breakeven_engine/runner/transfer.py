"""Copies and clocks that never make the host wait for a GPU."""

import time
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor


def pinned(array: NDArray[Any], device: torch.device) -> Tensor:
    tensor = torch.from_numpy(array)
    return tensor.pin_memory() if device.type == "cuda" else tensor


def to_device(array: NDArray[Any], device: torch.device) -> Tensor:
    return pinned(array, device).to(device, non_blocking=True)


def to_host(tensor: Tensor) -> Tensor:
    """Valid once a later `Moment` has been waited for."""
    return tensor.to("cpu", non_blocking=True, copy=True)


class Moment:
    """The time at which the device finishes all that the current stream has launched so far."""

    def __init__(self, device: torch.device) -> None:
        self._time = time.perf_counter()
        self._event = None
        if device.type == "cuda":
            self._event = torch.cuda.Event(enable_timing=True)
            self._event.record()

    def wait(self) -> None:
        if self._event:
            self._event.synchronize()

    def has_passed(self) -> bool:
        return self._event is None or self._event.query()

    def hold_stream(self) -> None:
        """What the current stream launches from now on runs after this. The host does not wait."""
        if self._event:
            self._event.wait()

    def seconds_after(self, earlier: "Moment") -> float:
        if self._event and earlier._event:
            return float(earlier._event.elapsed_time(self._event)) / 1000
        return self._time - earlier._time
