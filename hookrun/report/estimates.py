"""Means over the samples with their standard errors, and a run's accuracy."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from hookrun.common.messages import count
from hookrun.common.records import NO_LABEL
from hookrun.store import RunResults


class Estimate(NamedTuple):
    """A mean over the samples whose value is finite."""

    mean: float
    error: float  # the standard error; NaN with fewer than two samples
    samples: int
    left_out: int

    @classmethod
    def of(cls, values: ArrayLike) -> "Estimate":
        values = np.asarray(values, np.float64)
        finite = values[np.isfinite(values)]
        mean = float(finite.mean()) if finite.size else math.nan
        error = float(finite.std(ddof=1)) / math.sqrt(finite.size) if finite.size > 1 else math.nan
        return cls(mean, error, finite.size, values.size - finite.size)

    @property
    def is_clear(self) -> bool:
        """Whether it differs from zero, by Student's two-sided test at 5%."""
        from scipy.special import stdtrit

        return self.samples > 1 and bool(abs(self.mean) > stdtrit(self.samples - 1, 0.975) * self.error)

    def text(self, sign: str = "") -> str:
        """`1.19 ± 0.21`, with three digits of the larger. `sign` may be `+`."""
        if not self.samples:
            return "not finite"
        size = max(abs(self.mean), self.error if self.samples > 1 else 0)
        form = f".{max(0, 2 - math.floor(math.log10(size)))}f" if 1e-4 <= size < 1e6 else ".3g"
        return f"{self.mean:{sign}{form}}" + (f" ± {self.error:{form}}" if self.samples > 1 else "")


class Accuracy(NamedTuple):
    """The share of the labelled samples that were predicted rightly."""

    right: int = 0
    samples: int = 0
    objection: str = ""  # why the labels cannot be compared with the predictions

    def __str__(self) -> str:
        return f"{self.right / self.samples:.1%}" if self.samples else "unknown"

    @property
    def in_words(self) -> str:
        return (
            f"{self} ({self.right:,} of {count(self.samples, 'sample')})"
            if self.samples
            else f"unknown, {self.objection}"
        )


class Columns:
    """Reads columns of `samples`, once for all the runs that share one."""

    def __init__(self) -> None:
        self._read: dict[int | None, NDArray[Any]] = {}

    def get(self, run: RunResults, name: str) -> NDArray[Any] | None:
        """None unless the run has that column, with one value a row."""
        if name not in run.samples:
            return None
        array = run.samples[name]
        if (address := array.address) not in self._read:
            if sum(values.nbytes for values in self._read.values()) > 64 << 20 or len(self._read) > 64:
                self._read.clear()
            self._read[address] = np.asarray(array)
        return self._read[address] if self._read[address].ndim == 1 else None

    def accuracy(self, run: RunResults, column: str = "prediction") -> Accuracy | None:
        """None if the run has no labels or no predictions."""
        rights = self.rights(run, column)
        if isinstance(rights, np.ndarray):
            return Accuracy(int(np.nansum(rights)), int(np.isfinite(rights).sum()))
        return None if rights is None else Accuracy(objection=rights)

    def rights(self, run: RunResults, column: str = "prediction") -> NDArray[np.float64] | str | None:
        """1 for a right prediction, 0 for a wrong one, and NaN without a label; or why they cannot be compared."""
        labels = self.get(run, "label")
        if labels is None or labels.dtype.kind not in "iuf" or (predictions := self.get(run, column)) is None:
            return None
        known = np.isfinite(labels) & (labels != NO_LABEL)
        if not known.any():
            return None
        labels, predictions = labels[known].astype(np.int64), predictions[known]
        names, outputs = self.get(run, "class_names"), self.get(run, "output_names")
        if names is not None and outputs is not None and not np.array_equal(names, outputs):
            places = {name: place for place, name in enumerate(outputs)}
            if len(places) == len(outputs) and places.keys() >= set(names) and labels.max() < len(names):
                labels = np.array([places[name] for name in names])[labels]
            elif len(names) != len(outputs):
                return "as the data's classes are not the model's (see dataset.classes)"
        elif names is not None and max(predictions.max() + 1, run.provenance.get("classes") or 0) > len(names):
            return "as the model has more classes than the data (see dataset.classes)"
        rights = np.full(len(known), np.nan)
        rights[known] = labels == predictions
        if "predicted_token" in run.samples and names is None and not rights[known].any():
            return "as no label is the id of the predicted token"
        return rights
