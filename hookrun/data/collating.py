"""What the user's `collate_fn` makes of one item, taken apart into a sample where it has an axis for the sample."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from hookrun.tensors import trees
from hookrun.tensors.batch import Arguments


@dataclass
class Whole:
    """A part of a batch that has no such axis: joined graphs, or a tensor with time first."""

    value: Any


def first_of_batch(batch: Any, item: Any, *, keeps_lists: bool) -> Any:
    """The one sample of `batch`, which was made of `item`. A list of its one tensor is `Whole` if `keeps_lists`."""
    own = {id(tensor) for tensor in trees.tensors(item)}

    def first(part: Any) -> Any:
        if isinstance(part, Tensor | np.ndarray):
            return part[0] if part.shape[:1] == (1,) else Whole(torch.as_tensor(part))
        if isinstance(part, Mapping):
            return {key: first(value) for key, value in part.items()}
        if not isinstance(part, list | tuple):
            return as_item(part)
        if len(part) == 1 and (id(part[0]) in own or getattr(part[0], "shape", ())[:1] != (1,)):  # an entry a sample
            return Whole(part) if keeps_lists and isinstance(part[0], Tensor) else as_item(part[0])
        return tuple(map(first, part))

    return first(batch)


def as_item(value: Any) -> Any:
    """An object that holds tensors cannot be stacked, so the model gets it as it is."""
    is_object = trees.is_plain_object(value) and not isinstance(value, Image.Image | Whole | tuple | list)
    return Whole(value) if is_object and trees.tensors(value) else value


def unmarked(value: Any) -> Any:
    """`value` with each `Whole` in it opened."""
    if isinstance(value, Mapping):
        return {key: unmarked(part) for key, part in value.items()}
    if type(value) in (tuple, list):
        return type(value)(map(unmarked, value))
    return value.value if isinstance(value, Whole) else value


def has_whole(value: Any) -> bool:
    parts = value.values() if isinstance(value, Mapping) else value if isinstance(value, tuple | list) else ()
    return isinstance(value, Whole) or any(map(has_whole, parts))


def as_batch(call: Arguments) -> Arguments:
    """The arguments as the `collate_fn` made them."""

    def restore(part: Any) -> Any:
        if isinstance(part, Mapping):
            return {key: restore(value) for key, value in part.items()}
        if type(part) is tuple:
            return tuple(map(restore, part))
        part = torch.as_tensor(part) if isinstance(part, np.ndarray | np.generic) else part
        return part[None] if isinstance(part, Tensor) else unmarked(part)

    return Arguments(restore(call.args), restore(call.kwargs))
