"""A table's other columns: each gets one type, and a name in the file that is none of hookrun's own."""

import json
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from hookrun.common.schema import TENSORS

# Arrays and axes in the group `samples`, whether or not this run stores them.
_OWN_NAMES = re.compile(
    r"(id|digest|label|mask|input_size|confidence|response|fired|sample|preview|predicted_token|(target|prediction)(_unedited|_source)?"
    r"|(output_)?class|class_names|output_names|(decoder_)?(tokens?|mask|token_count)|words?|word_count"
    rf"|{'|'.join(TENSORS)})(_shape|_fired)?|(axis|token)(_[0-9]+)?|\.*"
)
_BATCH_FIELDS = ("id", "label", "mask", "input")  # of a target function's batch
_PREFIX = "column_"
_WHOLE = re.compile(r"[+-]?(0|[1-9][0-9]{0,18})")  # `007` is a name
_FRACTION = re.compile(r"[+-]?(((0|[1-9][0-9]*)?\.[0-9]+)([eE][+-]?[0-9]+)?|[1-9][eE][+-][0-9]+|inf)")
_THOUSANDS = re.compile(r"[+-]?[1-9][0-9]{0,2}\.[0-9]{3}")
_SPELT = {"true": True, "false": False, **dict.fromkeys(("", "na", "nan", "n/a", "#n/a", "null"))}


@dataclass(frozen=True)
class Cells:
    """One column, as booleans, whole numbers, floats with NaN where one is missing, or else text."""

    values: Sequence[Any]
    dtype: np.dtype[Any]
    stored_as: str  # its name under `samples`
    untyped: bool  # the file holds nothing but text, so a number in it may be meant as a word

    def __getitem__(self, row: int) -> Any:
        """The value that a target function gets. A list of numbers is a tensor."""
        value = self.values[row]
        if self.dtype != object:
            number = _parsed(value) if self.untyped else value
            return self.dtype.type(math.nan if number is None else number).item()
        if isinstance(value, list) and value and all(isinstance(item, int | float) for item in value):
            return torch.tensor(value)
        return value if isinstance(value, list | dict) else _as_text(value)

    def stored(self, rows: Iterable[int]) -> NDArray[Any]:
        """These rows as the file holds them. Lists and mappings are JSON."""
        if self.dtype == object:
            return np.array([_as_text(self.values[row]) for row in rows], object)
        return np.array([self[row] for row in rows], self.dtype)


def other_columns(columns: Mapping[str, Sequence[Any]], *, delimiter: str = "") -> dict[str, Cells]:
    """By the names that a target function's batch has for them. A table with a `delimiter` holds nothing but text."""
    untyped = bool(delimiter)
    found, taken = {}, set(columns)
    for name, values in columns.items():
        stored_as = re.sub(r"[\0/]", "_", name.encode(errors="replace").decode())
        while _OWN_NAMES.fullmatch(stored_as) or (stored_as != name and stored_as in taken):
            stored_as = _PREFIX + stored_as
        taken.add(stored_as)
        dtype = _dtype(map(_parsed, values) if untyped else values)
        pointed = [value for value in values if "." in (value or "")] if delimiter == ";" else []
        if pointed and all(map(_THOUSANDS.fullmatch, pointed)):  # where semicolons part cells, `1.200` may be 1200
            dtype = np.dtype(object)
        found[stored_as if name in _BATCH_FIELDS else name] = Cells(values, dtype, stored_as, untyped)
    return found


def _parsed(cell: str | None) -> Any:
    text = (cell or "").strip()
    if _WHOLE.fullmatch(text):
        return int(text)
    return float(text) if _FRACTION.fullmatch(text) else _SPELT.get(text.lower(), text)


def _dtype(values: Iterable[Any]) -> np.dtype[Any]:
    kinds, largest = set(), 0
    for value in values:
        if not isinstance(value, int | float | None):
            return np.dtype(object)
        kinds.add(type(value))
        if isinstance(value, int):
            largest = max(largest, abs(value))
    if kinds == {bool}:
        return np.dtype(bool)
    if kinds <= {bool, int} and largest < 2**63:
        return np.dtype(np.int64)
    return np.dtype(np.float64 if largest < 2**53 and kinds != {type(None)} else object)


def _as_text(value: Any) -> str:
    if isinstance(value, list | dict):
        return json.dumps(value, ensure_ascii=False, default=str)
    return "" if value is None else str(value)
