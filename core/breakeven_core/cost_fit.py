"""Fits the cost model to timed pieces of work, such as the steps of an engine."""

import numpy as np
from numpy.typing import NDArray

from breakeven_core.cost import CostModel, StepShape

# Steps of about the same shape are averaged into one sample. A day of decoding therefore does not
# wash out what is known of prefill, and each sample follows the hardware over this many steps.
_MEMORY_STEPS = 32


class CostFit:
    def __init__(self) -> None:
        self._samples: dict[tuple[int, ...], list[float]] = {}
        self._model = CostModel(0, 0, 0, 0, 0)
        self._stale = False

    def add(self, shape: StepShape, seconds: float) -> None:
        size_class = tuple((int(amount).bit_length() + 1) // 2 for amount in shape)
        values = [*shape, seconds]
        *means, count = self._samples.get(size_class) or [*values, 0]
        count = min(count + 1, _MEMORY_STEPS)
        means = [mean + (value - mean) / count for mean, value in zip(means, values, strict=True)]
        self._samples[size_class] = [*means, count]
        self._stale = True

    @property
    def model(self) -> CostModel:
        """As of the last `refit`."""
        return self._model

    def refit(self) -> None:
        if self._stale:
            samples = np.array(list(self._samples.values()))
            shapes, seconds, counts = samples[:, :-2], samples[:, -2], samples[:, -1]
            weights = np.sqrt(counts) / np.maximum(seconds, 1e-6)  # relative errors
            fitted = _non_negative_fit(shapes * weights[:, None], seconds * weights)
            if (prompts := shapes[:, 1] > 0).any() and not fitted[1:3].any():
                # A few noisy timings can make prefill look free, and then no hit would seem to pay.
                fitted[1] = (seconds[prompts] / shapes[prompts, 1]).min()
            self._model = CostModel(*fitted.tolist())
            self._stale = False


def _non_negative_fit(x: NDArray[np.float64], y: NDArray[np.float64]) -> NDArray[np.float64]:
    """Least squares, dropping the most negative term until none is left."""
    scale = np.maximum(np.linalg.norm(x, axis=0), 1e-30)
    x = x / scale
    gram, moments = x.T @ x + 1e-9 * np.eye(len(scale)), x.T @ y
    terms = list(range(len(scale)))
    while (solved := np.linalg.solve(gram[np.ix_(terms, terms)], moments[terms])).min() < 0:
        del terms[int(solved.argmin())]
    fitted = np.zeros(len(scale))
    fitted[terms] = solved / scale[terms]
    return fitted
