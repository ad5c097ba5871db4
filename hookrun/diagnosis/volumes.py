"""The axes of a model of volumes or videos, from runs with another depth (or length), height and width."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property

import torch

from hookrun.common.records import Key
from hookrun.diagnosis.following import Trial, View
from hookrun.diagnosis.ops import SizeTrace
from hookrun.tensors.axes import Axes
from hookrun.tensors.batch import Sample
from hookrun.tensors.inputs import Input, Volume

Shape = tuple[int, ...]
Moved = list[list[int] | None]  # for each of the input's three axes, those that follow it; None if that was not seen

_MAX_PREFIX = 8


def find_volume(example: Sample, sizes: SizeTrace) -> Volume | None:
    """The first input of four axes, of which one holds what the model's first convolution takes for channels."""
    channels, *sides = sizes.first_convolved or (0,)
    for path, tensor in example.by_path.items():
        if example.is_batch or not isinstance(tensor, torch.Tensor) or tensor.ndim != 4:
            continue
        places = (1, 0, 3) if len(sides) == 2 else (0, 1, 3)
        found = [axis for axis in places if tensor.shape[axis] == channels]
        if found := found or [axis for axis in places if tensor.shape[axis] <= 4]:
            # Only videos are laid out a frame at a time.
            names = ["time" if example.over_time or found[0] == 1 else "depth", "height", "width"]
            return Volume(path, (*names[: found[0]], "channel", *names[found[0] :]))
    return None


class VolumeNamer:
    """`run` gives the tensors of a sample alone."""

    def __init__(self, volume: Volume, example: Sample, sizes: SizeTrace, run: Callable[[Sample], Trial]) -> None:
        self._volume, self._example, self._sizes, self._run = volume, example, sizes, run
        self._names = [name for name in volume.names if name != "channel"]

    def name_axes(self, key: Key, shape: Shape, view: View, folded: bool) -> Axes | None:
        """None if the tensor is not known to have the volume's positions."""
        if len(shape) < 2:
            return None
        resized = (view(shapes[key]).shape if key in shapes else () for shapes in self._resized)
        moved: Moved = [
            [axis for axis, size in enumerate(other) if size != shape[axis]] if len(other) == len(shape) else None
            for other in resized
        ]
        over_time = self._names[0] == "time"
        if key.kind == "attention":
            names = ("head", "query", "key")
            patches = self._patches(shape[-1]) if len(shape) == 3 and not folded and [] not in moved else None
            return patches and Axes(names, True, *patches, over_time=over_time)
        axes = self._on_grid(shape, moved) or self._in_tokens(shape, moved, folded) or self._in_part(shape, moved)
        if axes and folded and not self._example.over_time and moved[0] == [0]:  # these may be views, or crops
            return Axes(("fold", *axes.names[1:]), len(shape) > 2)
        is_patches = axes and axes.index("token") and not axes.grid and moved[1] != []
        return axes and replace(axes, over_time=over_time and not is_patches)

    @cached_property
    def _resized(self) -> list[dict[Key, torch.Tensor]]:
        """Of each run, tensors that have only the shapes."""
        runs = []
        for axis, size in zip(self._volume.axes, self._volume.size(self._example), strict=True):
            positions = torch.arange(size // 2 if size >= 64 else 2 * size) % size
            trial = self._run(Input("", {self._volume.path: (axis,)}).take(self._example, positions))
            runs.append({key: torch.empty(value.tensor.shape, device="meta") for key, value in trial.values.items()})
        return runs

    def _on_grid(self, shape: Shape, moved: Moved) -> Axes | None:
        """Three axes that each follow one of the input's, or else that a convolution or a pooling made."""
        places = [axes[0] for axes in moved if axes and len(axes) == 1]
        if len(set(places)) < 3:
            starts = [start for start in (1, 0) if len(shape) == 4 and shape[start : start + 3] in self._sizes.volumes]
            starts = [start for start in starts if all(axes in (None, [], [start + n]) for n, axes in enumerate(moved))]
            if len(starts) != 1 and not (starts and shape[1:] == (1, 1, 1)):
                return None
            places = [starts[0], starts[0] + 1, starts[0] + 2]
        return _named(shape, dict(zip(places, self._names, strict=True)))

    def _in_tokens(self, shape: Shape, moved: Moved, folded: bool) -> Axes | None:
        """One axis that follows the height and the width together, or that is as long as a grid of patches."""
        if len(shape) != 2 or folded:
            return None
        if moved[1] == moved[2] and moved[1] in ([0], [1]):
            axis = moved[1][0]
        elif moved[1] is moved[2] is None and self._patches(shape[0]):
            axis = 0
        else:
            return None
        prefix, grid = (self._patches(shape[axis]) if moved[0] != [] else None) or (0, None)
        return Axes(("token", "feature") if axis == 0 else ("channel", "token"), True, prefix, grid)

    def _in_part(self, shape: Shape, moved: Moved) -> Axes | None:
        """After the model has pooled over time, or over each frame."""
        if moved[0] == [] and all(axes and len(axes) == 1 for axes in moved[1:]) and moved[1] != moved[2]:
            return _named(shape, {axes[0]: name for axes, name in zip(moved, self._names, strict=True) if axes})
        if moved[1] == moved[2] == [] and moved[0] in ([0], [1]) and len(shape) == 2:
            return Axes(("token", "feature") if moved[0] == [0] else ("channel", "token"), True)
        return None

    def _patches(self, tokens: int) -> tuple[int, Shape] | None:
        """The prefix and the grid that add up to this many tokens, if just one pair does."""
        found = [
            (prefix, grid)
            for grid in self._sizes.volumes
            if math.prod(grid) > 1
            and 0 <= (prefix := tokens - math.prod(grid)) <= _MAX_PREFIX
            and (not prefix or any(sum(join) == tokens and join[-1] == tokens - prefix for join in self._sizes.joins))
        ]
        return found[0] if len(found) == 1 else None


def _named(shape: Shape, positions: dict[int, str]) -> Axes:
    other = "channel" if len(shape) == len(positions) + 1 else ""
    return Axes(tuple(positions.get(axis, other) for axis in range(len(shape))), True)
