"""Which parts of a dataset's item go to `forward()`, told from its signature."""

import inspect
from collections.abc import Collection, Mapping, Sequence
from inspect import Parameter
from typing import Any

import numpy as np
from PIL import Image
from torch import Tensor, nn

from hookrun.data import columns
from hookrun.data.collating import Whole
from hookrun.errors import BadInput
from hookrun.models.caveats import warn
from hookrun.tensors.batch import Arguments

_VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)
_WHOLE_ITEM_NAMES = ("batch", "sample", "item", "inputs", "data", "features")


class Router:
    """Turns a dict or a tuple into the arguments of a module's `forward`."""

    def __init__(self, module: nn.Module) -> None:
        self._model = type(module).__name__
        try:
            self._signature = inspect.signature(module.forward)
        except (TypeError, ValueError):  # a traced module has none
            self._signature = inspect.signature(lambda *args, **kwargs: None)
        every = self._signature.parameters.values()
        self._positional = [p for p in every if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
        self._named = {p.name: p for p in every if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)}
        self._required = [p.name for p in every if p.default is p.empty and p.kind not in _VARIADIC]
        self._any_args = any(p.kind is p.VAR_POSITIONAL for p in every)
        self._any_kwargs = any(p.kind is p.VAR_KEYWORD for p in every)

    def claimed(self, keys: Collection[str]) -> list[str]:
        """The keys that are inputs even if their names suggest a label or an id, as in `forward(x, y)`."""
        return [key for key in keys if key in self._required or (key in self._named and key in ("y", "ids"))]

    def named(self, call: Arguments) -> dict[str, Any]:
        return {parameter.name: arg for parameter, arg in zip(self._positional, call.args, strict=False)} | call.kwargs

    def from_value(self, value: Any) -> Arguments:
        """The call for what a transform made: one input, or several by name."""
        return self.from_mapping(value) if isinstance(value, Mapping) else Arguments((value,), {})

    def from_mapping(self, inputs: Mapping[str, Any]) -> Arguments:
        """The call for named `inputs`, which hold no label or id."""
        kwargs = {key: value for key, value in inputs.items() if key in self._named}
        others = [key for key in inputs if key not in kwargs]
        missing = [name for name in self._required if name not in kwargs]
        first = self._positional[0] if self._positional else None
        if first is not None and missing == [first.name] and not kwargs and _takes_whole_item(first, inputs):
            return Arguments((dict(inputs),), {})
        first_is_open = first is not None and first.name not in kwargs and (not kwargs or first.name in missing)
        only_passes_on = first is None and self._any_args and len(inputs) == 1
        main = _main_key(inputs, others) if first_is_open or only_passes_on else None
        if main is not None:
            others.remove(main)
            missing = [name for name in missing if first is None or name != first.name]
        if self._any_kwargs:
            kwargs |= {key: inputs[key] for key in others}
        if missing or not (kwargs or main):
            raise BadInput(
                f"The samples have {', '.join(inputs) or 'no tensors'}, and {self._model}.forward takes "
                f"({', '.join(self._signature.parameters)}). Name them alike, or pick one with dataset.input_column=."
            )
        return Arguments(() if main is None else (inputs[main],), kwargs)

    def attributes(self, value: object) -> dict[str, Tensor] | None:
        """Those of an object that `forward` names, if it takes them one by one, as in `forward(x, edge_index)`."""
        found = {name: getattr(value, name, None) for name in self._named}
        tensors = {name: tensor for name, tensor in found.items() if isinstance(tensor, Tensor)}
        return tensors if len(self._required) > 1 and tensors.keys() >= {*self._required} else None

    def from_sequence(self, item: Sequence[Any]) -> tuple[Arguments, Sequence[Any]]:
        """The call for a tuple, and what is left of it: first the label, if there is one."""
        required = sum(parameter.default is Parameter.empty for parameter in self._positional)
        if len(item) < required:
            raise BadInput(
                f"Each sample has {len(item)} part(s), and {self._model}.forward takes "
                f"({', '.join(self._signature.parameters)}). Yield them all, in that order or as a dict."
            )
        taken = certain = max(required, 1)
        # Optional parameters take what stands between the inputs and the last part, which is the label.
        while taken < len(item) - 1 and self._has_room(taken, item[taken]):
            taken += 1
        if self._any_args and taken == len(item) - 1 and is_numeric(item[taken]) and not _is_scalar(item[taken]):
            taken += 1
        in_doubt = taken < len(item) and not _is_scalar(item[taken]) and self._has_room(taken, item[taken])
        if taken > certain or in_doubt:
            detail = f"Of each sample's {len(item)} parts, the first {taken} go to {self._model}.forward."
            warn("input_assumed", detail, "Yield dicts to say otherwise.")
        return Arguments(tuple(item[:taken]), {}), item[taken:]

    def _has_room(self, position: int, value: Any) -> bool:
        if position >= len(self._positional):
            return self._any_args and is_numeric(value) and not _is_scalar(value)
        return is_numeric(value) and not (_is_scalar(value) and self._positional[position].name.endswith("mask"))


def is_numeric(value: Any) -> bool:
    """Whether `value` is, or becomes, nothing but tensors."""
    if isinstance(value, Mapping):
        return bool(value) and all(map(is_numeric, value.values()))
    if isinstance(value, list | tuple):
        return bool(value) and all(map(is_numeric, value))
    if isinstance(getattr(value, "dtype", None), np.dtype):
        return value.dtype.kind in "biufc"
    return isinstance(value, Tensor | Image.Image | int | float | Whole)


def _is_scalar(value: Any) -> bool:
    return isinstance(value, int | float) or getattr(value, "shape", None) in ((), (1,))


def _takes_whole_item(parameter: Parameter, inputs: Mapping[str, Any]) -> bool:
    if parameter.annotation is not Parameter.empty:
        return any(word in str(parameter.annotation).lower() for word in ("dict", "mapping"))
    return len(inputs) > 1 and parameter.name in _WHOLE_ITEM_NAMES


def _main_key(inputs: Mapping[str, Any], keys: list[str]) -> str | None:
    """The only key; else the only one with an input's usual name; else the only one that is no scalar."""
    larger = [key for key in keys if not _is_scalar(inputs[key])]
    usual = [key for key in keys if columns.simplify(key) in columns.ARRAY_INPUTS]
    return next((found[0] for found in (keys, usual, larger) if len(found) == 1), None)
