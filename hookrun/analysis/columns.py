"""A run's samples as a table: what a condition, a label or a group can name."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hookrun.common.conditions import Classes
from hookrun.common.messages import did_you_mean, some
from hookrun.errors import BadInput
from hookrun.report.estimates import Columns
from hookrun.store import RunResults


class SampleTable(Mapping[str, Any]):
    """The samples' and the metrics' arrays that have one value a sample, read when they are asked for."""

    def __init__(self, run: RunResults) -> None:
        self.run, self.rows = run, len(run.samples.id)
        stored = {**run.samples, **run.metrics}
        self._arrays = {name: array for name, array in stored.items() if array.axes == ("sample",)}

    def __iter__(self) -> Iterator[str]:
        return iter(self._arrays)

    def __len__(self) -> int:
        return len(self._arrays)

    def __contains__(self, name: object) -> bool:
        return name in self._arrays

    def __getitem__(self, name: str) -> Any:
        """An array, or `Classes` for labels and predictions."""
        values = self._arrays[name][:]
        if name not in ("label", "prediction", "prediction_unedited") or values.dtype.kind not in "iuf":
            return values
        return Classes(values, self.class_names(of_labels=name == "label"))

    def named(self, name: str, flag: str) -> Any:
        """The column that the user typed after `flag`."""
        if name not in self:
            raise BadInput(
                f"{flag} {name}: the samples have no such column.{did_you_mean(name, self, 1)} "
                f"They have: {some(self, 20)}."
            )
        return self[name]

    def class_names(self, of_labels: bool) -> list[str]:
        """Where only the labels or only the outputs have names, a number means the same class in both."""
        order = ("class_names", "output_names") if of_labels else ("output_names", "class_names")
        return next((self.run.samples[name][:].tolist() for name in order if name in self.run.samples), [])

    def rights(self) -> NDArray[np.float64] | None:
        """1 for a right prediction, 0 for a wrong one, and NaN without a label. None if they cannot be compared."""
        rights = Columns().rights(self.run)
        return rights if isinstance(rights, np.ndarray) else None
