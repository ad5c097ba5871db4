"""Resizing a map, with no torch."""

from typing import Any

import numpy as np
from numpy.typing import NDArray


def resize_axis(values: NDArray[np.float32], axis: int, length: int, kept: Any = slice(None)) -> NDArray[np.float32]:
    """Linear interpolation between pixel centres, as torch's with `align_corners=False`. `axis` is negative."""
    old = values.shape[axis]
    position = np.clip((np.arange(length)[kept] + 0.5) * old / length - 0.5, 0, old - 1)
    low, high = np.floor(position).astype(int), np.ceil(position).astype(int)
    weight = (position - low).astype(np.float32).reshape(-1, *[1] * (-axis - 1))
    return np.asarray(values.take(low, axis) * (1 - weight) + values.take(high, axis) * weight, np.float32)
