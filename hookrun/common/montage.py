"""A few slices of a volume, or frames of a video, side by side. A preview and the maps over it are cut alike."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

ACROSS = 2


def shown_slices(count: int) -> list[int]:
    """The middle one of each of a few equal parts."""
    return [(2 * part + 1) * count // (2 * ACROSS**2) for part in range(ACROSS**2)]


def montage(slices: NDArray[Any]) -> NDArray[Any]:
    """From (slice, ..., height, width) to (..., height, width), in reading order."""
    return np.block([list(slices[start : start + ACROSS]) for start in range(0, len(slices), ACROSS)])
