"""The schema's keys by trait, and nested dicts of their values."""

import re
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

from hookrun.common.schema import Config, Trait, keys_with

Values = dict[str, Any]

GROUPS = keys_with(Trait.GROUP)
JOB_WIDE = keys_with(Trait.JOB_WIDE)
NOT_STORED = keys_with(Trait.NOT_STORED)
LISTS = keys_with(Trait.LIST)
TEXT = keys_with(Trait.TEXT)
PATHS = keys_with(Trait.PATH)
FUNCTIONS = keys_with(Trait.FUNCTION)
NAME_LISTS = keys_with(Trait.NAME_LIST)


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
