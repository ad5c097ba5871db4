"""Attention that comes window by window, laid out as one map."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

_MASKED = 1e-9  # an attention weight below this is one that a mask has shut off


class Tiling(NamedTuple):
    """Square windows in rows and columns, cut from a grid that was first rolled back by `shift`."""

    rows: int
    columns: int
    side: int
    shift: int = 0

    def assemble(self, values: NDArray[Any]) -> NDArray[Any]:
        """From (window, token) to (height, width)."""
        tiles = values.reshape(self.rows, self.columns, self.side, self.side).swapaxes(1, 2)
        return np.roll(tiles.reshape(self.rows * self.side, -1), (self.shift, self.shift), (0, 1))


def find_tiling(attention: NDArray[Any], picture: tuple[int, int]) -> Tiling | None:
    """For one sample's (window, head, query, key), in a picture of this height and width.

    A shifted window's mask keeps apart what came from opposite edges, which shows both the shift and the grid.
    """
    windows, _, queries, keys = attention.shape
    side = math.isqrt(keys)
    if queries != keys or side * side != keys or not attention.size:
        return None
    grids = [(rows, windows // rows) for rows in range(1, windows + 1) if windows % rows == 0]
    grids.sort(key=lambda grid: abs(math.log(grid[0] * picture[1] / (grid[1] * picture[0]))))
    shut = attention.max(1) < _MASKED
    if shut.any():
        for tiling in (Tiling(*grid, side, shift) for grid in grids for shift in range(1, side)):
            if _has_mask(shut, tiling):
                return tiling
    return Tiling(*grids[0], side)


def _has_mask(shut: NDArray[np.bool_], tiling: Tiling) -> bool:
    wrapped = np.arange(tiling.side) >= tiling.side - tiling.shift
    across_rows, across_columns = (
        part[:, None] != part for part in (np.repeat(wrapped, tiling.side), np.tile(wrapped, tiling.side))
    )
    grid = shut.reshape(tiling.rows, tiling.columns, *shut.shape[1:])
    return bool(grid[-1][:, across_rows].all() and grid[:, -1][:, across_columns].all())


def covers(tiling: Tiling, picture: tuple[int, int]) -> bool:
    """Whether each token is one square of the picture, so that no window holds padding."""
    stride, rest = divmod(picture[0], tiling.rows * tiling.side)
    return not rest and picture[1] == stride * tiling.columns * tiling.side
