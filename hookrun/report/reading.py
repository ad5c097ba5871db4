"""What the page's parts share in reading a run: the meaning of axes, real positions, and a limit on work."""

import re
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hookrun.store import Array, RunResults

MAX_ROW_BYTES = 256 << 20


@dataclass
class Allowance:
    """A number of bytes that may be spent, so that the page's size and time do not grow with the file."""

    left: int

    def spend(self, amount: int) -> bool:
        if amount > self.left:
            return False
        self.left -= amount
        return True


def meanings(array: Array) -> list[str]:
    """The axes after the sample's, without the number that tells apart two sizes of one meaning."""
    return [re.sub(r"_\d+$", "", axis) for axis in array.axes[1:]]


def row_bytes(array: Array) -> int:
    return array.nbytes // max(1, len(array))


def real_positions(run: RunResults, sample: int) -> NDArray[np.bool_] | None:
    """Which of a sample's tokens are not padding, where the run has a mask."""
    if "mask" not in run.samples or run.samples["mask"].ndim != 2:
        return None
    return np.asarray(run.samples["mask"][sample], bool)


def without_padding(values: NDArray[Any], axes: list[str], real: NDArray[np.bool_] | None) -> NDArray[Any]:
    for axis, meaning in enumerate(axes):
        if real is not None and meaning in ("token", "query", "key") and values.shape[axis] == len(real):
            values = values.compress(real, axis)
    return values
