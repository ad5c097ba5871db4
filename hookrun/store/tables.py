"""The samples and the swept keys of a results file as flat columns, for pandas."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hookrun.common.records import SEQUENCES
from hookrun.common.schema import Trait, keys_with
from hookrun.errors import optional
from hookrun.store.array import Array

Columns = dict[str, NDArray[Any]]

_NAMES = keys_with(Trait.NAME | Trait.NAME_LIST | Trait.PATH)
_WORDS = {"true": True, "false": False, "null": None}


def is_by_sample(array: Array) -> bool:
    """Whether `array.row(i)` is of sample i. A summary's is not, nor a list of class names."""
    return array.axes[0] in ("sample", *SEQUENCES)


def read_columns(tensors: Mapping[str, Array], known: dict[int | None, NDArray[Any] | None]) -> Columns:
    """The arrays that have a row for each sample. `known` holds those read before, which runs may share."""
    columns = {}
    for name, array in tensors.items():
        if (address := array.address) not in known:
            is_sizes = name.endswith("_shape") and name.removesuffix("_shape") in tensors and array.ndim > 1
            known[address] = _cells(array) if is_by_sample(array) and not is_sizes else None
        if (column := known[address]) is not None:
            columns[name] = column
    return columns


def _cells(array: Array) -> NDArray[Any]:
    if array.ndim == 1 and array.starts is None:
        return np.asarray(array)
    return np.fromiter(map(array.row, range(array.samples)), object, array.samples)


def swept_values(overrides: Sequence[Sequence[str]], declared: Iterable[str] = ()) -> dict[str, list[Any]]:
    """Each run's value of the keys that differ between runs, and of those `declared` as swept."""
    typed = [dict(text.lstrip("+").partition("=")[::2] for text in texts) for texts in overrides]
    columns = {key: [run.get(key, "null") for run in typed] for key in {key: None for run in typed for key in run}}
    swept = {*declared, *(key for key, texts in columns.items() if len(set(texts)) > 1)}
    return {key: [_value(key, text) for text in texts] for key, texts in columns.items() if key in swept}


def _value(key: str, text: str) -> Any:
    """A number or a flag as itself. Anything else stays text, also a list, so that rows can be grouped by it."""
    if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"":
        return text[1:-1]
    if key in _NAMES:
        return None if text == "null" else text
    for number in (int, float):
        with suppress(ValueError):
            return number(text)
    return _WORDS.get(text.lower(), text)


def stack_runs(keys: Mapping[str, Sequence[Any]], runs: Sequence[Columns]) -> Any:
    """A `DataFrame` with a row for each run and sample. A column that has a key's name becomes `samples/<name>`."""
    pandas = optional("pandas")
    lengths = [len(next(iter(columns.values()), ())) for columns in runs]
    table = {key: pandas.Series(values).repeat(lengths).reset_index(drop=True) for key, values in keys.items()}
    for name in {name: None for columns in runs for name in columns}:
        parts = [run[name] if name in run else np.full(rows, np.nan) for run, rows in zip(runs, lengths, strict=True)]
        table[f"samples/{name}" if name in keys else name] = np.concatenate(parts)
    return pandas.DataFrame(table)
