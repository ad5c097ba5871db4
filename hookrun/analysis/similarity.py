"""CKA and RSA. Both are the cosine between two matrices over the pairs of samples, which are made a stripe at a time.

Each sample's share of the sums is kept, and gives the standard error without a second computation.
"""

from collections.abc import Sequence
from itertools import product
from typing import IO, Protocol

import numpy as np

from hookrun.analysis.features import Features, Floats, Rows, Unusable

STRIPE_BYTES = 256 << 20


class Pairs(Protocol):
    """A symmetric matrix over the samples, centred, with zeros on its diagonal."""

    def stripe(self, rows: slice) -> Floats: ...


class _Products:
    """The inner products of a layer's rows, after `_centre`. The rows are held in memory only if `keep`."""

    def __init__(self, features: Features, rows: Rows, keep: bool) -> None:
        self._rows, self._kept = rows, features.read(rows) if keep else None
        self._slabs = [features] if keep else features.slabs(len(rows))
        self._blocks = [slice(0, len(rows))] if keep else self._slabs[0].blocks(len(rows))
        self._survey()
        if self._kept is not None:
            self._centre(self._kept, 0, self._blocks[0])
        self._squares = np.zeros(len(rows))
        for slab, block in product(range(len(self._slabs)), self._blocks):
            values = self._read(slab, block)
            self._squares[block] += np.einsum("ij,ij->i", values, values)

    def _survey(self) -> None:
        """Finds the means for `_centre`."""
        raise NotImplementedError

    def _centre(self, values: Floats, slab: int, block: slice) -> None:
        raise NotImplementedError

    def _raw(self, slab: int, block: slice) -> Floats:
        return self._slabs[slab].read(self._rows[block]) if self._kept is None else self._kept[block]

    def _read(self, slab: int, block: slice) -> Floats:
        values = self._raw(slab, block)
        if self._kept is None:
            self._centre(values, slab, block)
        return values

    def products(self, rows: slice) -> Floats:
        if self._kept is not None:
            return self._kept[rows] @ self._kept.T
        found = np.zeros((rows.stop - rows.start, len(self._rows)))
        for slab, part in product(range(len(self._slabs)), self._slabs[0].blocks(len(found))):
            place = slice(rows.start + part.start, rows.start + part.stop)
            own = self._read(slab, place)
            for block in self._blocks:
                found[part, block] += own @ (own if block == place else self._read(slab, block)).T
        return found


class CentredGram(_Products):
    """The U-centred linear kernel (Székely and Rizzo 2014), whose inner products are the unbiased HSIC."""

    def __init__(self, features: Features, rows: Rows, keep: bool) -> None:
        super().__init__(features, rows, keep)
        count, squares = len(rows), self._squares
        if not squares.any():
            raise Unusable("it is the same for every sample")
        # The features are centred, so a row of the kernel sums to minus its diagonal entry.
        self._margins = squares / (count - 2) - squares.sum() / (2 * (count - 1) * (count - 2))

    def _survey(self) -> None:
        self._means = []
        for slab in range(len(self._slabs)):
            first = self._raw(slab, slice(0, 1))[0]  # from which a constant feature differs by exactly zero
            offsets = sum((self._raw(slab, block) - first).sum(0) for block in self._blocks)
            self._means.append(first + offsets / len(self._rows))

    def _centre(self, values: Floats, slab: int, block: slice) -> None:
        values -= self._means[slab]

    def stripe(self, rows: slice) -> Floats:
        found = self.products(rows)
        found += self._margins[rows, None]
        found += self._margins
        np.fill_diagonal(found[:, rows], 0)
        return found


class Correlations(_Products):
    def _survey(self) -> None:
        first = np.concatenate([self._raw(0, block)[:, :1].copy() for block in self._blocks])
        offsets = np.zeros_like(first)
        for slab, block in product(range(len(self._slabs)), self._blocks):
            offsets[block] += (self._raw(slab, block) - first[block]).sum(1, keepdims=True)
        self._means = first + offsets / sum(slab.width for slab in self._slabs)

    def _centre(self, values: Floats, slab: int, block: slice) -> None:
        values -= self._means[block]

    def distances(self) -> Floats:
        """One minus the correlation, for each pair above the diagonal."""
        if not self._squares.all():
            raise Unusable("a sample's features are all equal, so it has no correlation with another")
        parts, norms = [], np.sqrt(self._squares)
        for rows in _stripes(len(self._rows), 4):
            stripe = self.products(rows) / norms[rows, None] / norms
            parts.append(1 - stripe[~np.tri(len(stripe), len(norms), rows.start, bool)])
        return np.concatenate(parts).round(12)  # so that rounding breaks no tie


class CentredRanks:
    """The ranks of the pairs' distances. They wait in the file `scratch`, since every layer's would not fit."""

    def __init__(self, distances: Floats, scratch: IO[bytes]) -> None:
        from scipy.spatial.distance import squareform
        from scipy.stats import rankdata

        if not np.ptp(distances):
            raise Unusable("all its samples are equally far apart")
        square = squareform((rankdata(distances) - (len(distances) + 1) / 2).astype(np.float32))
        self._scratch, self._start, self._count = scratch, scratch.seek(0, 2), len(square)
        scratch.write(square.data)

    def stripe(self, rows: slice) -> Floats:
        self._scratch.seek(self._start + 4 * self._count * rows.start)
        stored = self._scratch.read(4 * self._count * (rows.stop - rows.start))
        return np.frombuffer(stored, np.float32).reshape(-1, self._count).astype(np.float64)


class Cosines:
    """The cosine of each of one list of `Pairs` with each of another, summed over batches and divided once."""

    def __init__(self, rows: int, columns: int) -> None:
        self._samples = 0
        self._sums = np.zeros((3, rows, columns))  # of a·b, a·a and b·b
        self._moments = np.zeros((3, 3, rows, columns))  # of the products of each sample's shares of those

    def add(self, first: Sequence[Pairs | None], second: Sequence[Pairs | None], samples: int) -> None:
        """One batch. None stands for a layer that has no score."""
        self._samples += samples
        for rows in _stripes(samples, len(first) + (0 if second is first else len(second))):
            left = _stack(first, rows, samples)
            right = left if second is first else _stack(second, rows, samples)
            for one, other in zip(left, right, strict=True):
                squares = (np.einsum("ij,ij->i", each, each) for each in (one, other))
                shares = np.array(np.broadcast_arrays(one @ other.T, next(squares)[:, None], next(squares)))
                self._sums += shares
                self._moments += shares[:, None] * shares
            del left, right, one, other  # before the next stripes are made

    def result(self) -> tuple[Floats, Floats]:
        """The cosines, and their standard errors by the linearised jackknife over samples."""
        both, first, second = self._sums
        with np.errstate(all="ignore"):
            scale = 1 / (np.sqrt(first) * np.sqrt(second))
            values = both * scale
            slopes = np.array([scale, -values / (2 * first), -values / (2 * second)])
            spread = np.einsum("iab,jab,ijab->ab", slopes, slopes, self._moments)
        count = self._samples
        # A sample is in a row and in a column, and the centring has fitted one number to it.
        variances = (2 * (count - 2) / (count - 3)) ** 2 * spread * (count - 1) / count
        return np.clip(values, -1, 1), np.sqrt(np.maximum(variances, 0))


def _stripes(samples: int, matrices: int) -> list[slice]:
    step = max(1, STRIPE_BYTES // (8 * samples * matrices))
    return [slice(start, min(start + step, samples)) for start in range(0, samples, step)]


def _stack(matrices: Sequence[Pairs | None], rows: slice, samples: int) -> Floats:
    stacked = np.empty((rows.stop - rows.start, len(matrices), samples))
    for place, matrix in enumerate(matrices):
        stacked[:, place] = np.nan if matrix is None else matrix.stripe(rows)
    return stacked
