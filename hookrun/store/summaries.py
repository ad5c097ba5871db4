"""Arrays whose rows are merged in place of being stored. Each segment keeps the summary of its own samples."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from hookrun.common.causes import Tally
from hookrun.common.records import Column, Key

STATS = "stats"
# A sample's row of `stats` is (field, unit), over its own real positions. `squares` are of the distances to its mean.
FIELDS = ("count", "mean", "squares", "active", "max", "position")
NO_SAMPLE = -1

Floats = NDArray[np.float64]
Indices = NDArray[np.integer[Any]]


def is_summarised(key: Key) -> bool:
    return key.group == "layers" and key.kind == STATS


def sketch(rows: Floats) -> Floats:
    """(sample, 8): enough of each row to tell, before a stopped job goes on, that the model still gives it."""
    count, mean, squares = rows[:, :3].swapaxes(0, 1)
    weights = np.cos(np.arange(rows.shape[2])[:, None] * [0, 1, 2.3, 3.7])
    with np.errstate(invalid="ignore", over="ignore"):
        sizes = np.sqrt(mean**2 + squares / np.maximum(count, 1))
        return np.concatenate([mean @ weights, sizes @ weights], 1)


@dataclass(frozen=True)
class Summary:
    """Of each unit, over some samples. Merging gives the same in any order, to the rounding of float64."""

    attrs: dict[str, Any]  # `stats` and `stats_top`, as they were asked for
    samples: Indices  # how many there are, and how many of them hold an infinity or a NaN
    moments: Floats  # (field, unit), without `position`
    top_value: Floats  # (unit, top), best first; NaN where there are too few samples
    top_sample: Indices
    top_position: Indices

    @classmethod
    def of(cls, column: Column, indices: Sequence[int]) -> Self:
        """`indices` number the column's samples."""
        rows = column.values
        broken = ~np.isfinite(rows[:, 1:3]).all((1, 2)) & rows[:, 0].any(1)
        peaks, positions = np.where(rows[:, 0] > 0, rows[:, 4], np.nan).T, rows[:, 5].T.astype(np.int32)
        top = _best(peaks, np.broadcast_to(np.array(indices), peaks.shape), positions, _top_count(column.attrs))
        return cls(column.attrs, np.array([len(rows), broken.sum()]), _pooled(rows[:, :5]), *top)

    @property
    def arrays(self) -> dict[str, NDArray[Any]]:
        """All that a segment must keep of it, beside `attrs`."""
        return {name: values for name, values in vars(self).items() if name != "attrs"}

    @property
    def tally(self) -> Tally:
        return Tally(int(self.samples[0]), nonzero=True, not_finite=int(self.samples[1]))

    def merged(self, other: Self | None) -> Self:
        if other is None:
            return self
        values, samples, positions = (
            np.concatenate([self.arrays[name], other.arrays[name]], 1)
            for name in ("top_value", "top_sample", "top_position")
        )
        moments = _pooled(np.stack([self.moments, other.moments]))
        top = _best(values, samples, positions, _top_count(self.attrs))
        return type(self)(self.attrs, self.samples + other.samples, moments, *top)

    def renumbered(self, numbers: Mapping[int, int] | Sequence[int]) -> Self:
        """With sample i now called `numbers[i]`."""
        known, places = np.unique(self.top_sample, return_inverse=True)
        new = np.array([NO_SAMPLE if old == NO_SAMPLE else numbers[old] for old in known.tolist()], np.int32)
        return replace(self, top_sample=new[places].reshape(self.top_sample.shape))

    def finished(self) -> dict[str, NDArray[Any]]:
        """The arrays that were asked for, as they are stored."""
        count, mean, squares, active, peak = np.where(self.moments[0] > 0, self.moments, np.nan)
        found = {"mean": mean, "std": np.sqrt(squares / count), "max": peak, "active": active / count}
        found = {name: values for name, values in found.items() if name in self.attrs["stats"]}
        if top := _top_count(self.attrs):
            lacking = [(0, 0), (0, top - self.top_value.shape[1])]
            found["top_value"] = np.pad(self.top_value, lacking, constant_values=np.nan)
            for name in ("top_sample", "top_position"):
                found[name] = np.pad(self.arrays[name].astype(np.int64), lacking, constant_values=NO_SAMPLE)
        return found


def _top_count(attrs: Mapping[str, Any]) -> int:
    return int(attrs["stats_top"]) if "top" in attrs["stats"] else 0


def _pooled(parts: Floats) -> Floats:
    """The moments of the union of (part, field, unit), by the formula of Chan, Golub and LeVeque."""
    counts, means, squares, active, peaks = parts.swapaxes(0, 1)
    count = counts.sum(0)
    with np.errstate(invalid="ignore", over="ignore"):
        mean = (counts * means).sum(0) / np.maximum(count, 1)
        spread = (squares + counts * (means - mean) ** 2).sum(0)
    return np.array([count, mean, spread, active.sum(0), peaks.max(0)])


def _best(values: Floats, samples: Indices, positions: Indices, top: int) -> tuple[Floats, Indices, Indices]:
    """Of equal values the earlier sample wins, so that the order of merging does not matter."""
    order = np.lexsort((samples, -values))[:, :top] if top else np.empty((len(values), 0), int)
    values = np.take_along_axis(values, order, 1)
    samples, positions = (np.take_along_axis(each, order, 1) for each in (samples, positions))
    return values, np.where(np.isnan(values), NO_SAMPLE, samples), np.where(np.isnan(values), NO_SAMPLE, positions)
