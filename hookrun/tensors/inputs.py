"""The model's inputs that have positions: each sequence or picture, with its own size and its own mask."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from hookrun.tensors import trees
from hookrun.tensors.batch import MAIN, Batch, Sample, stack
from hookrun.tensors.seeding import wobble

Marks = Literal["real", "padding", "length"]


@dataclass(frozen=True)
class Input:
    """Tensors of a sample that grow and shrink together, such as token ids with their types and their mask."""

    name: str  # its key in `Batch.masks`
    axes: Mapping[str, tuple[int, ...]]  # where the positions lie in each tensor, by path; a picture's are its rows
    is_picture: bool = False
    marker: str | None = None  # the path of the tensor that says which positions are real
    marks: Marks = "real"
    may_strip: bool = False  # the model runs on it at any length, and so without its padding

    @property
    def is_marked(self) -> bool:
        return self.marker is not None or self.name == MAIN

    def size(self, sample: Sample) -> int:
        path, axes = next(iter(self.axes.items()))
        return int(sample.by_path[path].shape[axes[0]])

    def picture_size(self, sample: Sample) -> tuple[int, ...]:
        path, (rows,) = next(iter(self.axes.items()))
        return tuple(sample.by_path[path].shape[rows : rows + 2])

    def real(self, sample: Sample) -> Tensor:
        """A flag for each position that is no padding."""
        size = self.size(sample)
        if self.marker is None:
            return sample.mask if self.name == MAIN and sample.mask is not None else torch.ones(size, dtype=torch.bool)
        marker = sample.by_path[self.marker]
        if self.marks == "length":
            return torch.arange(size, device=marker.device) < marker
        return (marker != 0) == (self.marks == "real")

    def margins(self, sample: Sample) -> tuple[int, int]:
        """How much padding lies before and after the real positions. A gap among them is no padding."""
        real = self.real(sample)
        found = real.nonzero()[:, 0]
        return (int(found[0]), len(real) - 1 - int(found[-1])) if len(found) else (0, 0)

    def take(self, sample: Sample, positions: Tensor) -> Sample:
        """The sample with only these positions, which may repeat."""

        def select(path: str, tensor: Tensor) -> Tensor:
            for axis in self.axes.get(path, ()):
                tensor = tensor.index_select(axis, positions.to(tensor.device))
            return tensor

        real = self.real(sample)
        return self.marked(_changed(sample, select), real[positions.to(real.device)])

    def marked(self, sample: Sample, real: Tensor) -> Sample:
        """The sample, now saying that these positions are the real ones."""

        def mark(path: str, tensor: Tensor) -> Tensor:
            if path != self.marker:
                return tensor
            if self.marks != "length" and torch.equal(real.to(tensor.device), self.real(sample)):
                return tensor  # whose own values, such as the numbers of segments, may say more
            said = real.sum().expand(tensor.shape) if self.marks == "length" else real == (self.marks == "real")
            return said.to(tensor)

        changed = _changed(sample, mark)
        return replace(changed, mask=real) if self.name == MAIN and sample.mask is not None else changed

    def resized(self, sample: Sample, size: int) -> Sample:
        """Cut or lengthened ahead of its last position, which may be a token that the model looks for."""
        last = self.size(sample) - 1
        return self.take(sample, torch.cat([torch.arange(size - 1) % max(last, 1), torch.tensor([last])]))

    def disturbed(self, sample: Sample, positions: slice) -> Sample:
        """With other content at these positions."""
        first, (axis, *_) = next(iter(self.axes.items()))

        def disturb(path: str, tensor: Tensor) -> Tensor:
            if path != first:
                return tensor
            changed = tensor.clone()
            part = changed.movedim(axis, 0)[positions]
            if tensor.is_floating_point() or tensor.is_complex():
                part += wobble(part) * (tensor.abs().mean() + 0.5)
            else:  # to values that the model is known to take
                part.copy_(torch.where(part == tensor.max(), tensor.min(), tensor.max()))
            return changed

        return _changed(sample, disturb)


class Volume(NamedTuple):
    """An input with three axes of positions: a depth or a time, a height and a width."""

    path: str
    names: tuple[str, ...]  # of these and of its channels

    @property
    def axes(self) -> list[int]:
        return [axis for axis, name in enumerate(self.names) if name != "channel"]

    def size(self, sample: Sample) -> tuple[int, ...]:
        return tuple(sample.by_path[self.path].shape[axis] for axis in self.axes)


def _changed(sample: Sample, change: Callable[[str, Tensor], Tensor]) -> Sample:
    args, kwargs = trees.map_leaves(change, (sample.args, sample.kwargs))
    return replace(sample, args=args, kwargs=kwargs)


def stripped(sample: Sample, inputs: Sequence[Input]) -> Sample:
    """The sample without its padding, wherever the model takes it so."""
    for each in inputs:
        if each.may_strip and each.is_marked and any(margins := each.margins(sample)):
            sample = each.take(sample, torch.arange(margins[0], each.size(sample) - margins[1]))
    return sample


def collate(samples: Sequence[Sample], inputs: Sequence[Input] = (), strips: bool = True) -> Batch:
    """Stack samples that `stacks_with` allows together. A sample alone loses its padding, as that is its truth."""
    first = samples[0]
    if strips and len(samples) == 1 and (bare := stripped(first, inputs)) is not first:
        margins = {each.name: each.margins(first) for each in inputs if each.may_strip and each.is_marked}
        return replace(collate([bare], inputs, False), stored=collate(samples, inputs, False), margins=margins)
    padding = first.padding or {}
    labels = [sample.label for sample in samples if sample.label is not None]
    if first.is_batch:
        whole = Batch(samples, first.args, first.kwargs, torch.tensor(labels) if len(labels) == len(samples) else None)
        return whole.map_inputs(Tensor.clone)  # which copies the objects too, since a model may set their attributes
    masks = {each.name: [each.real(sample) for sample in samples] for each in inputs if not each.is_picture}
    if MAIN not in masks and first.mask is not None:
        masks[MAIN] = [sample.mask for sample in samples if sample.mask is not None]
    return Batch(
        samples,
        args=stack([sample.args for sample in samples]),
        kwargs={name: stack([sample.kwargs[name] for sample in samples], padding.get(name)) for name in first.kwargs},
        labels=torch.tensor(labels) if len(labels) == len(samples) else None,
        masks={name: stack(flags, fill=0).bool() for name, flags in masks.items()},
    )
