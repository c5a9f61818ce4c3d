"""CUDA graphs for every decode step and every short prefill, so the host is never the limit."""

import gc
from collections.abc import Callable
from operator import ge

import torch

from breakeven_engine.kernels.inputs import BatchShape

# A longer step takes the device longer than the host needs to launch it.
_MOST_TOKENS = 2048

OnShape = Callable[[BatchShape], None]


def _sizes(first: int, most: int) -> list[int]:
    """Spaced so that padding is at most a third, and far less where it costs compute."""
    sizes = [first]
    while sizes[-1] < most:
        size = sizes[-1]
        sizes.append(size + max(min(size, 8), (1 << size.bit_length()) // (4 if size < 128 else 8)))
    return sorted({min(size, most) for size in sizes})


def graph_shapes(max_sequences: int, token_budget: int, readings: int) -> list[BatchShape]:
    """In ascending order, so the first that fits a step is the best.

    Shared prefixes take about `readings` readings, and one more for each group.
    """
    rows = min(max_sequences, token_budget)
    shapes = [BatchShape(1, 1, 0)]
    for size in _sizes(1, rows)[1:]:
        shapes += BatchShape(size, size, 0), BatchShape(size, size, 0, readings + size // 2)
    for tokens in _sizes(32, min(_MOST_TOKENS, token_budget)):
        for decodes in sorted({min(size, rows, tokens) for size in (0, 32, rows)}):
            shared = readings + decodes // 2 if decodes > 1 else 0
            prefills = min(max(tokens // 16, 8), 32)  # an unused one still costs programs
            shapes.append(BatchShape(tokens, decodes, prefills, shared))
    return shapes


class Graphs:
    def __init__(self) -> None:
        self._graphs: dict[BatchShape, torch.cuda.CUDAGraph] = {}

    def __len__(self) -> int:
        return len(self._graphs)

    def capture(self, shapes: list[BatchShape], pad: OnShape, run: OnShape) -> None:
        """`run` must read its inputs from fixed memory, which `pad` fills with an empty step."""
        pool, stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        self._graphs = {shape: torch.cuda.CUDAGraph() for shape in shapes}
        gc.disable()  # freeing some other graph would spoil a capture
        try:
            with torch.cuda.stream(stream):
                for shape in reversed(shapes):  # smaller graphs reuse the memory of the largest
                    pad(shape)
                    run(shape)  # compiles what the capture will launch
                    self._graphs[shape].capture_begin(pool)
                    run(shape)
                    self._graphs[shape].capture_end()
                    self.replay(shape)  # the first replay is slow
        finally:
            gc.enable()
        torch.cuda.synchronize()
        torch.cuda.empty_cache()

    def fitting(self, needed: BatchShape) -> BatchShape | None:
        return next((shape for shape in self._graphs if all(map(ge, shape, needed))), None)

    def replay(self, shape: BatchShape) -> None:
        self._graphs[shape].replay()
