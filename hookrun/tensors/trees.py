"""Nested inputs and outputs: tuples, lists, mappings and dataclasses with tensors at the leaves."""

import copy
import dataclasses
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

from torch import Tensor
from torch.nn.utils.rnn import PackedSequence


def map_leaves(change: Callable[[str, Any], Any], value: Any, path: str = "") -> Any:
    """`value` with each leaf replaced by `change(path, leaf)`, depth first. A path looks like `.1.hidden`.

    A container in which nothing changed is returned itself, so a model that relies on its identity keeps working.
    """
    if isinstance(value, Tensor | PackedSequence):
        return change(path, value)
    items = _items(value)
    mapped = {key: map_leaves(change, item, f"{path}.{key}") for key, item in items.items()}
    changed = {key: item for key, item in mapped.items() if item is not items[key]}
    if not changed:
        return value
    if isinstance(value, tuple):
        return getattr(value, "_make", type(value))(list(mapped.values()))
    if isinstance(value, Mapping) and not isinstance(value, MutableMapping):
        return mapped
    value = copy.copy(value)
    for key, item in changed.items():
        if isinstance(value, list | MutableMapping):
            value[key] = item
        else:
            object.__setattr__(value, key, item)  # also for a frozen dataclass
    return value


def map_tensors(change: Callable[[Tensor], Any], value: Any) -> Any:
    """`value` with `change` applied to each plain tensor."""
    return map_leaves(lambda _, leaf: change(leaf) if isinstance(leaf, Tensor) else leaf, value)


def leaves(value: Any) -> dict[str, Any]:
    """The tensors and packed sequences in `value`, by path."""
    found: dict[str, Any] = {}
    map_leaves(found.setdefault, value)
    return found


def tensors(value: Any) -> list[Tensor]:
    """The tensors in `value`. A packed sequence counts as its data."""
    return [leaf if isinstance(leaf, Tensor) else leaf.data for leaf in leaves(value).values()]


def _items(value: Any) -> dict[Any, Any]:
    if isinstance(value, tuple | list):
        return dict(enumerate(value))
    if isinstance(value, Mapping):
        return dict(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    return {}
