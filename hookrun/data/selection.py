"""`dataset.where` and `dataset.pick`: some of a dataset's samples, in the dataset's order."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hookrun.common.conditions import Classes, Condition
from hookrun.common.records import Identity
from hookrun.common.schema import Config, DatasetConfig
from hookrun.data.lazy import Mapped
from hookrun.data.samples import Lengths, Samples
from hookrun.errors import BadInput
from hookrun.tensors.batch import Sample


def selects(dataset: DatasetConfig) -> bool:
    """Whether the samples are other than the first `dataset.limit`."""
    if dataset.pick != "first" and dataset.limit is None:
        raise BadInput(f"dataset.pick={dataset.pick} chooses which samples dataset.limit takes. Set dataset.limit=.")
    return dataset.where is not None or dataset.pick != "first"


def select(whole: Samples, config: Config) -> Samples:
    """The samples of `whole`, which was opened with no limit, that the config asks for."""
    dataset, rows = config.dataset, np.arange(len(whole))
    if whole.provenance["kind"] == "synthetic":
        raise BadInput(
            "Synthetic samples are all alike, so dataset.where and dataset.pick have no effect. Remove them."
        )
    table = whole.table() if dataset.where is not None or dataset.pick == "per_class" else {}
    if dataset.where is not None:
        rows = rows[Condition(dataset.where, "dataset.where").holds(table, len(whole))]
        if not rows.size:
            raise BadInput(f"dataset.where {dataset.where!r}: none of the {len(whole):,} samples meets it.")
    if dataset.pick == "random":
        rows = np.random.default_rng(config.seed).permutation(rows)
    elif dataset.pick == "per_class":
        if "label" not in table:
            raise BadInput(
                "dataset.pick=per_class needs labels. Name dataset.label_column=, or use dataset.pick=random."
            )
        rows = rows[_class_by_class(np.asarray(table["label"].indices)[rows])]
    return Selection(whole, np.sort(rows[: dataset.limit]))


def _class_by_class(labels: NDArray[Any]) -> NDArray[np.int64]:
    """The first of every class, then the second of every class, and so on."""
    order = np.argsort(labels, kind="stable")
    places = np.arange(len(labels)) - np.searchsorted(labels[order], labels[order])
    return order[np.argsort(places, kind="stable")]


class Selection(Samples):
    """Each sample keeps the id, the label and the random seed that it has in the whole dataset."""

    def __init__(self, whole: Samples, rows: NDArray[np.int64]) -> None:
        self._whole, self._rows, self._count = whole, rows, len(rows)
        self._fingerprint, self._ids, self._cells, self._feeder = "", None, whole._cells, whole._feeder
        self.holds, self.preprocess_keys = whole.holds, whole.preprocess_keys
        self.thread_safe, self.runs_user_code = whole.thread_safe, whole.runs_user_code
        self.labels = None if whole.labels is None else [whole.labels[row] for row in rows]
        self.class_names, self.labels_are_text, self.caveats = whole.class_names, whole.labels_are_text, whole.caveats
        self.provenance = whole.provenance | {"samples": len(rows)}

    def load(self, index: int) -> Sample:
        return self._load(index)

    def _load(self, index: int) -> Sample:
        sample = self._whole.load(self._row(index))
        sample.index = index
        return sample

    def _row(self, index: int) -> int:
        return int(self._rows[index])

    def partner(self, sample: Sample, column: str) -> Sample:
        partner = self._whole.partner(replace(sample, index=self._row(sample.index)), column)
        partner.index = sample.index
        return partner

    def table(self) -> dict[str, Any]:
        def chosen(values: Any) -> Any:
            if isinstance(values, Classes):
                return Classes(chosen(values.indices), values.names)
            return Mapped(lambda index: values[self._row(index)], len(self))

        return {name: chosen(values) for name, values in self._whole.table().items()}

    def where(self, index: int) -> str:
        return self._whole.where(self._row(index))

    def identify(self, index: int) -> Identity:
        return self._whole.identify(self._row(index))

    def _table_row(self, index: int) -> int:
        return self._whole._table_row(self._row(index))

    def _measure(self, indices: Sequence[int]) -> Lengths:
        return self._whole._measure([self._row(index) for index in indices])

    def _extent(self) -> tuple[int, object]:
        total, summary = self._whole._extent()
        return total * len(self) // len(self._whole), (summary, self._rows.tobytes())
