"""Writing rows that come out of order, as batches of like length do, in as few stretches as may be."""

from collections.abc import Callable, Hashable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

_HELD_BYTES = 16 << 20
_TEXT_BYTES = 64  # about what a short string takes


def stretches(rows: NDArray[np.int64]) -> Iterator[tuple[slice, int]]:
    """Each stretch of consecutive numbers in `rows`, as its slice and its first number."""
    starts = [0, *(np.flatnonzero(np.diff(rows) != 1) + 1).tolist()] if len(rows) else []
    for start, stop in zip(starts, [*starts[1:], len(rows)], strict=False):
        yield slice(start, stop), int(rows[start])


def ranges(starts: NDArray[np.int64], counts: NDArray[np.int64]) -> NDArray[np.int64]:
    """The numbers of each stretch, one stretch after the other."""
    return np.asarray(np.repeat(starts - (counts.cumsum() - counts), counts) + np.arange(counts.sum()), np.int64)


class Scatter:
    """Holds rows back until `flush`, or until they are many. `write` takes a target, a first row and the values."""

    def __init__(self, write: Callable[[Any, int, NDArray[Any]], object]) -> None:
        self._write, self._size = write, 0
        self._held: dict[Hashable, list[tuple[NDArray[np.int64], NDArray[Any]]]] = {}

    def add(self, target: Hashable, rows: NDArray[np.int64], values: NDArray[Any]) -> None:
        self._held.setdefault(target, []).append((rows, values))
        self._size += values.size * (_TEXT_BYTES if values.dtype == object else values.itemsize)
        if self._size >= _HELD_BYTES:
            self.flush()

    def flush(self) -> None:
        held, self._held, self._size = self._held, {}, 0
        for target, parts in held.items():
            rows, values = (np.concatenate(each) if len(each) > 1 else each[0] for each in zip(*parts, strict=True))
            if (np.diff(rows) < 0).any():
                order = np.argsort(rows)
                rows, values = rows[order], values[order]
            for part, first in stretches(rows):
                self._write(target, first, values[part])
