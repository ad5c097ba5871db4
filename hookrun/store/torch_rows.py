"""A stored array as a torch `Dataset`. Imported only on demand, so that reading needs no torch."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import Dataset

_BLOCK_BYTES = 1 << 18  # a disk reads this much at once about as quickly as it reads in order
_FEWEST_BLOCKS = 256

Beside = Callable[[NDArray[np.int64]], NDArray[Any]]  # such as the labels of some rows


class RowDataset(Dataset[Any]):
    """An item is a row of the array, or a tuple of it and what goes beside it."""

    def __init__(self, values: Any, beside: Sequence[Beside] = ()) -> None:
        self.values, self._beside = values, beside

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, index: int) -> Any:
        return self.__getitems__([range(len(self))[index]])[0]

    def __getitems__(self, indices: Sequence[int]) -> list[Any]:
        """What a `DataLoader` calls: one read for a whole batch."""
        rows = np.asarray(indices, np.int64)
        values = torch.from_numpy(self.values[rows]).unbind()
        others = [each.tolist() if each.ndim == 1 else torch.from_numpy(each) for each in self._others(rows)]
        return list(zip(values, *others, strict=True)) if others else list(values)

    def shuffled(self, batch_size: int, *, seed: int = 0, buffer_bytes: int = 256 << 20) -> Iterator[Any]:
        """Every row once, in shuffled batches, at the speed at which the disk reads.

        Blocks of neighbouring rows are read in random order, and mixed in a buffer.

        Args:
            batch_size: The rows in a batch. The last may have fewer.
            seed: Another seed gives another order.
            buffer_bytes: How much is mixed at once. An array that fits is shuffled perfectly.
        """
        if batch_size < 1:
            raise ValueError(f"batch_size must be 1 or more, not {batch_size}.")
        generator, count = np.random.default_rng(seed), len(self)
        row_bytes = max(self.values.nbytes // max(count, 1), 1)
        block = max(min(_BLOCK_BYTES, buffer_bytes // _FEWEST_BLOCKS) // row_bytes, 1)
        starts = generator.permutation(np.arange(0, count, block))
        at_once = max(buffer_bytes // (block * row_bytes), -(-batch_size // block))
        buffer = np.empty((min(at_once * block + batch_size, count), *self.values.shape[1:]), self.values.dtype)
        rows, filled = np.empty(len(buffer), np.int64), 0
        for first in range(0, len(starts), at_once):
            for start in np.sort(starts[first : first + at_once]).tolist():
                stop = min(start + block, count)
                place = slice(filled, filled := filled + stop - start)
                self.values.read_into(buffer[place], start)
                rows[place] = np.arange(start, stop)
            order = generator.permutation(filled)
            served = filled if first + at_once >= len(starts) else filled - filled % batch_size
            for start in range(0, served, batch_size):
                yield self._batch(buffer, rows, order[start : start + batch_size])
            filled -= served
            buffer[:filled], rows[:filled] = buffer[order[served:]], rows[order[served:]]

    def _batch(self, buffer: NDArray[Any], rows: NDArray[np.int64], chosen: NDArray[np.int64]) -> Any:
        values: Tensor = torch.from_numpy(buffer.take(chosen, 0))
        return (values, *map(torch.from_numpy, self._others(rows[chosen]))) if self._beside else values

    def _others(self, rows: NDArray[np.int64]) -> list[NDArray[Any]]:
        return [read(rows) for read in self._beside]
