"""Nested inputs and outputs: tuples, lists, mappings, dataclasses and plain objects with tensors at the leaves."""

import copy
import dataclasses
from collections.abc import Callable, Mapping, MutableMapping
from functools import partial
from types import FunctionType, MethodType, ModuleType
from typing import Any

from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

_NOT_DATA = (Tensor, Mapping, nn.Module, type, ModuleType, FunctionType, MethodType, partial)
_OBJECT_DEPTH = 3  # of objects within objects


def map_leaves(change: Callable[[str, Any], Any], value: Any, path: str = "", *, in_objects: bool = False) -> Any:
    """`value` with each leaf replaced by `change(path, leaf)`, depth first. A path looks like `.1.hidden`.

    A container in which nothing changed is returned itself, so a model that relies on its identity keeps working.
    Plain objects are opened if there is no leaf outside them. Beside tensors, one is likely a cache or a context.
    """
    met = 0

    def counted(at: str, leaf: Any) -> Any:
        nonlocal met
        met += 1
        return change(at, leaf)

    mapped = value if in_objects else _mapped(counted, value, path, None)
    return mapped if met else _mapped(change, value, path, ())


def _mapped(change: Callable[[str, Any], Any], value: Any, path: str, opened: tuple[int, ...] | None) -> Any:
    """`opened` are the ids of the objects that `value` lies in, or None if no object is to be opened."""
    if isinstance(value, Tensor | PackedSequence):
        return change(path, value)
    items = _items(value)
    if opened is not None and not items and is_plain_object(value) and id(value) not in opened:
        items, opened = vars(value) if len(opened) < _OBJECT_DEPTH else {}, (*opened, id(value))
    mapped = {key: _mapped(change, item, f"{path}.{key}", opened) for key, item in items.items()}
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


def is_plain_object(value: Any) -> bool:
    """Whether it carries data in its attributes, and is neither code nor a layer."""
    return hasattr(value, "__dict__") and not isinstance(value, _NOT_DATA)


def map_tensors(change: Callable[[Tensor], Any], value: Any, *, in_objects: bool = False) -> Any:
    """`value` with `change` applied to each plain tensor."""
    return map_leaves(lambda _, leaf: change(leaf) if isinstance(leaf, Tensor) else leaf, value, in_objects=in_objects)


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
