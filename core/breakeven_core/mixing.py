"""Hashing whole arrays of numbers at once, for keys that only predict and guard no secret."""

import numpy as np
from numpy.typing import NDArray

_ODD = np.uint64(0x9E3779B97F4A7C15)  # 2⁶⁴ over the golden ratio
_HALF = np.uint64(32)


def mixed(values: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """One to one, with every bit of a value affecting every bit of its result. Zero stays zero."""
    for _ in range(3):
        values = (values ^ values >> _HALF) * _ODD
    return values ^ values >> _HALF
