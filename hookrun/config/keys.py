"""What the schema does not say about its keys, and nested dicts of them."""

import re
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

from hookrun.common.schema import Config

Values = dict[str, Any]

GROUPS = ("model", "dataset", "hook", "modes")
JOB_WIDE = ("output", "shards", "shard", "overwrite")

# Values that are read as typed: neither YAML nor Hydra may turn `1.10` into 1.1, or choke on `(`.
PATHS = ("output", "dataset.path", "dataset.root", "model.checkpoint")
FUNCTIONS = ("target", "model.factory", "dataset.factory", "preprocess.factory")
NAMES = ("model", "model.name", "dataset.name", "dataset.split", "dataset.input_column", "dataset.label_column")
NAME_LISTS = ("layers", "dataset.classes")
TEXT = (*PATHS, *FUNCTIONS, *NAMES, *NAME_LISTS)


def defaults() -> Values:
    return asdict(Config())


def assign(values: Values, key: str, value: Any) -> None:
    """Set a dotted key. As in Hydra, a dict is merged into the one that is there."""
    *parents, last = key.split(".")
    for parent in parents:
        if not isinstance(values.get(parent), dict):
            values[parent] = {}
        values = values[parent]
    _merge(values, last, value)


def remove(values: Values, key: str) -> bool:
    """Delete a dotted key, and say whether it was there."""
    first, dot, rest = key.partition(".")
    if dot:
        return isinstance(values.get(first), dict) and remove(values[first], rest)
    found = key in values
    values.pop(key, None)
    return found


def _merge(values: Values, name: str, value: Any) -> None:
    if not isinstance(value, dict):
        values[name] = value
        return
    if not isinstance(values.get(name), dict):
        values[name] = {}
    for inner, item in value.items():
        _merge(values[name], inner, item)


def map_text(value: Any, change: Callable[[str], str]) -> Any:
    """A copy of nested dicts and lists, with each string changed."""
    if isinstance(value, dict):
        return {name: map_text(item, change) for name, item in value.items()}
    if isinstance(value, list):
        return [map_text(item, change) for item in value]
    return change(value) if isinstance(value, str) else value


def escape(text: str) -> str:
    """The string that OmegaConf resolves to `text`."""
    return re.sub(r"(?<!\\)(\\*)\$\{", r"\1\1\\${", text)


def disarm(text: str) -> str:
    """Escape each interpolation that is not escaped already."""
    return re.sub(r"(?<!\\)((?:\\\\)*)\$\{", r"\1\\${", text)
