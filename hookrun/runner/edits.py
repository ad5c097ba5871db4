"""What an edit is: its changes to layers, and the part of a tensor that each one takes."""

import inspect
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, fields
from functools import reduce
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hookrun.capturing.layers import Layers
from hookrun.common.records import Key
from hookrun.common.schema import ChangeConfig, EditConfig
from hookrun.common.textfiles import existing_path
from hookrun.common.usercode import blame, load_function
from hookrun.diagnosis import Diagnosis
from hookrun.errors import BadInput, explain
from hookrun.tensors import positions, trees
from hookrun.tensors.axes import POSITIONS, Layout, SampleTensor
from hookrun.tensors.batch import Sample
from hookrun.tensors.files import load_tensor_file
from hookrun.tensors.reductions import naming_hint


@dataclass(frozen=True)
class Change:
    """One kind of change, to the same part of each of its layers."""

    kind: str
    layers: tuple[tuple[str, str], ...]  # the name to report under, and `Key.layer`
    tensor: str  # `activation`, `input` or `heads`
    unit: tuple[int, ...] | None = None
    head: tuple[int, ...] | None = None
    at: str = "all"
    source: str | None = None
    vector: str | None = None
    scale: float = 1.0
    factory: str | None = None

    @classmethod
    def of(cls, config: ChangeConfig, model: Layers) -> "Change":
        tensor = "heads" if config.head is not None else "input" if config.site == "input" else "activation"
        unit, head = (None if numbers is None else tuple(numbers) for numbers in (config.unit, config.head))
        kind, layers = config.kind, tuple(model.select(config.layer).items())
        source = config.source if kind == "patch" else None
        return cls(kind, layers, tensor, unit, head, config.at, source, config.vector, config.scale, config.factory)

    def keys(self, layer: str, diagnosis: Diagnosis) -> list[Key]:
        """The tensor that is changed in each call: of several, the first that holds floats."""
        floats = [key for key in diagnosis.keys(layer, self.tensor) if diagnosis.tensors[key].is_float]
        return [*{key.call: key for key in reversed(floats)}.values()][::-1]

    def part(self, rows: SampleTensor, samples: Sequence[Sample]) -> Tensor:
        """Flags that broadcast to the tensor, for the values that are changed. Padding never is."""
        tensor = rows.tensor
        found = [real for real in [rows.real()] if real is not None]
        for numbers, dims in ((self.unit, [*filter(None, [rows.axes.unit])]), (self.head, rows.axes.index("head"))):
            if numbers is not None and dims:  # grouped heads lie along two axes, and are counted through
                flags = torch.zeros(
                    [size if dim in dims else 1 for dim, size in enumerate(tensor.shape)], dtype=torch.bool
                )
                flags.view(-1)[list(numbers)] = True
                found.append(flags.to(tensor.device))
        prompt_only = self.kind == "patch" and samples[0].response is not None  # a partner has no response
        if (self.at != "all" or prompt_only) and (dim := positions.sequence_axis(rows.axes)) is not None:
            found.append(rows.along(dim, positions.flags(self.at, rows, samples, "edit.at", prompt_only)))
        return reduce(torch.logical_and, found, torch.ones((), dtype=torch.bool, device=tensor.device))

    def objection(self, layout: Layout, example: Sample) -> str | None:
        """Why the change does not fit a tensor, with the fix."""
        axes, unit = layout.axes, layout.axes.unit
        if layout.shared:
            return "it has no sample axis, and the batch that was asked for is coupled. Use batch_size=1"
        if self.head is not None:
            if not axes.index("head") or len(layout.row_shape) < len(axes.names):
                return "hookrun cannot tell which of its axes holds the heads. Choose a head's features with edit.unit"
            heads = math.prod(layout.row_shape[dim - 1] for dim in axes.index("head"))
            if max(self.head) >= heads:
                return f"it has the heads 0 to {heads - 1}, and no edit.head={max(self.head)}"
        if (self.unit is not None or self.kind == "add") and unit is None:
            return f"hookrun cannot tell which of its axes holds the units. {naming_hint(axes)}"
        if self.unit is not None and unit is not None and max(self.unit) >= (units := layout.row_shape[unit - 1]):
            return f"it has the units 0 to {units - 1}, and no edit.unit={max(self.unit)}"
        if self.kind == "mean" and not axes.positions_known:
            return f"hookrun cannot tell which of its axes are positions. {naming_hint(axes)}"
        if self.kind == "mean" and any(axes.names[each.axis] not in POSITIONS for each in axes.follows):
            return "it has a value for each pair of positions, and so no mean over the samples. Use edit=zero or patch"
        if self.at != "all" and example.response is not None and axes.follow("other"):
            return "its tokens are not those of the sample's text, so under generate only edit.at=all fits"
        reason = positions.objection(self.at, axes, example)
        return reason and f"edit.at={self.at} counts tokens, and {reason}"


@dataclass(frozen=True)
class Edit:
    """What one run does to the model. One with no changes marks outputs of the unedited model."""

    tag: str  # which tells its arrays from those of the pass's other edits
    changes: tuple[Change, ...] = ()
    frozen: tuple[str, ...] = ()
    estimate: bool = False

    @property
    def layers(self) -> dict[str, str]:
        return {name: layer for change in self.changes for name, layer in change.layers}

    @property
    def source(self) -> str | None:
        return next((change.source for change in self.changes if change.source), None)

    def sites(self) -> Iterator[tuple[str, str]]:
        """Each layer that it touches, with the kind of tensor."""
        yield from ((layer, change.tensor) for change in self.changes for _, layer in change.layers)
        yield from ((layer, "activation") for layer in self.frozen)


UNEDITED = Edit("edit-none")


class Edits:
    """The distinct edits of one pass."""

    def __init__(self, model: Layers) -> None:
        self._model = model
        self._known: dict[object, Edit] = {}
        self._frozen: dict[tuple[str, ...], list[str]] = {}

    def of(self, config: EditConfig) -> Edit:
        if config.kind == "none":
            return UNEDITED
        names = [field.name for field in fields(ChangeConfig)]
        others = (ChangeConfig(**{name: each[name] for name in names}) for each in config.also)
        changes = tuple(Change.of(each, self._model) for each in (config, *others))
        # Holding a layer around the edited one would undo the edit.
        edited = {layer for change in changes for _, layer in change.layers}
        exempt = edited.union(*map(self._model.ancestors, edited))
        if (patterns := tuple(config.freeze)) not in self._frozen:
            self._frozen[patterns] = [*dict.fromkeys(self._model.select(patterns).values())]
        content = changes, tuple(layer for layer in self._frozen[patterns] if layer not in exempt), config.estimate
        return self._known.setdefault(content, Edit(f"edit-{len(self._known)}", *content))


def along(values: Tensor, dim: int, ndim: int) -> Tensor:
    return values.reshape([-1 if axis == dim else 1 for axis in range(ndim)])


def read_vector(name: str) -> Tensor:
    """The one vector in a .npy, .pt or .safetensors file."""
    path = existing_path(name, "edit.vector")
    try:
        content = torch.from_numpy(np.load(path).astype("f8")) if path.suffix == ".npy" else load_tensor_file(path)
    except (OSError, ValueError, TypeError, EOFError) as error:
        raise BadInput(
            f"edit.vector={name} must hold one vector of numbers. Reading it raised {explain(error)}."
        ) from None
    found = trees.tensors(content)
    if len(found) != 1 or found[0].squeeze().ndim > 1 or not found[0].isfinite().all():
        holds = ", ".join(str(tuple(tensor.shape)) for tensor in found[:4]) or "no tensor"
        raise BadInput(f"edit.vector={name} must hold one vector of finite numbers, and holds {holds}.")
    return found[0].detach().flatten()


def laid_out(vector: Tensor, unit: tuple[int, ...] | None, layout: Layout) -> Tensor | None:
    """The vector in a shape that broadcasts to rows of this layout. It is as wide as they are, or as `edit.unit`."""
    dim, ndim = layout.axes.unit, len(layout.row_shape) + 1
    assert dim is not None
    width = layout.row_shape[dim - 1]
    if unit is not None and len(vector) == len(unit) != width:
        vector = vector.new_zeros(width).index_put((torch.tensor(unit),), vector)
    return along(vector, dim, ndim) if len(vector) == width else None


def edit_function(spec: str) -> Callable[[Tensor, Any], Any]:
    """`fn(tensor, batch)` itself, or what a factory that takes no arguments returns."""
    function = load_function(spec, "edit.factory")
    try:
        inspect.signature(function).bind(None, None)
    except (TypeError, ValueError):
        with blame(f"edit.factory={spec}, which must be fn(tensor, batch) or return one,"):
            function = function()
    return function


def position_sums(rows: SampleTensor) -> tuple[Tensor, Tensor]:
    """The sum over the samples and the real positions, in float64, and how many values went into it."""
    dims, real = [0, *rows.axes.index(*POSITIONS)], rows.real()
    counted = torch.ones_like(rows.tensor, dtype=torch.bool) if real is None else real.expand_as(rows.tensor)
    values = rows.tensor.masked_fill(~counted, 0).cpu().double()
    return values.sum(dims, keepdim=True), counted.sum(dims, keepdim=True).cpu()
