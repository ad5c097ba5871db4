"""What the kinds of file that hold one sample each have in common, and the two simplest: pictures and arrays."""

import importlib
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from hookrun.common.schema import Config
from hookrun.data import arrays, columns, pictures
from hookrun.data.feeding import Feeder, as_tensors
from hookrun.data.labels import whole_number
from hookrun.data.routing import is_numeric
from hookrun.data.samples import MAX_VALUES
from hookrun.errors import BadInput
from hookrun.models.loaded import Holds, LoadedModel, evaluating
from hookrun.tensors import trees
from hookrun.tensors.batch import Arguments, Sample

Form = Callable[[Tensor], Tensor]  # lays a sample's axes out in one way


class Medium(ABC):
    """Reads one kind of file, and makes the model's arguments of it."""

    holds: ClassVar[Holds]
    suffixes: ClassVar[tuple[str, ...]]
    keys: tuple[str, ...]  # of `preprocess`: those that have an effect

    def __init__(self, config: Config, loaded: LoadedModel, feeder: Feeder) -> None:
        self._keys, self._spec, self._feeder = config.preprocess, loaded.input_spec, feeder
        self.settings: dict[str, Any] = {}  # for the provenance
        feeder.require(self.holds)

    @abstractmethod
    def decode(self, path: str) -> Any:
        """The file's content. Whatever this raises makes the sample unreadable."""

    @abstractmethod
    def prepare(self, content: Any, sample: Sample) -> Arguments:
        """The call for the decoded `content`. What else the file says goes into `sample`."""

    def settle(self, contents: Iterable[Any], module: nn.Module) -> None:  # noqa: B027
        """Decide what the model leaves open, from the first of the dataset's `contents`."""

    def _call(self, made: Any) -> Arguments:
        return self._feeder.router.from_value(as_tensors(made, "preprocess.factory"))


class Pictures(Medium):
    holds: ClassVar[Holds] = "pictures"
    suffixes = pictures.SUFFIXES
    keys: tuple[str, ...] = pictures.KEYS

    def decode(self, path: str) -> Any:
        with open(path, "rb") as file:
            return pictures.decode(file)

    def prepare(self, content: Any, sample: Sample) -> Arguments:
        return Arguments((content,), {})


class ArrayFiles(Medium):
    """A file holds the sample's one array, or its arrays by name."""

    holds, suffixes, keys = "tensors", tuple(arrays.READERS), ("factory",)

    def decode(self, path: str) -> Any:
        content = arrays.read_arrays(Path(path))
        named = content if isinstance(content, Mapping) else {"": content}
        found = {name: array for name, array in named.items() if hasattr(array, "shape") and is_numeric(array)}
        if not found:
            raise ValueError("it holds no array of numbers")
        check_size((sum(math.prod(array.shape) for array in found.values()),))
        tensors = {name: as_tensors(array[...], path) for name, array in found.items()}
        return tensors.get("", tensors)

    def prepare(self, content: Any, sample: Sample) -> Arguments:
        if isinstance(content, Mapping):
            sample.extras |= content
            free = [name for name in content if name not in self._feeder.router.claimed(content)]
            label = columns.find(free, columns.LABELS, None, "dataset.label_column", sample.id)
            if label is not None and sample.label is None:
                sample.label = whole_number(content[label])
            content = {name: array for name, array in content.items() if name != label}
        if self._spec.transform_is_users:
            content = self._feeder.transform(trees.map_tensors(Tensor.clone, content), sample)
        return self._call(content)


def check_size(shape: Sequence[int]) -> None:
    if math.prod(shape) > MAX_VALUES:
        raise ValueError(
            f"at {' x '.join(f'{size:,}' for size in shape)} it is over the limit of {MAX_VALUES:,} values"
        )


def import_extra(module: str, extra: str, what: str) -> Any:
    """A library that only some users need."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise BadInput(f"Reading {what} needs {module}. In hookrun's folder: pip install '.[{extra}]'") from error


def accepted_form(module: nn.Module, example: Tensor, forms: Sequence[Form]) -> Form:
    """The first of `forms` in which the model runs on the example. If there is none, the dry runs will say why."""
    weight = next((p for p in module.parameters() if p.is_floating_point()), example)
    if not any(map(nn.parameter.is_lazy, module.parameters())):  # which would take their shapes from a wrong form
        for form in forms:
            try:
                with evaluating(module):
                    module(torch.stack([form(example)] * 2).to(weight))
            except Exception:
                continue
            return form
    return forms[0]
