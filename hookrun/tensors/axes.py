"""Where the sample lies in a layer's tensor, and what the other axes mean."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce
from typing import Literal, NamedTuple

import torch
from torch import Tensor

GRID = ("time", "depth", "height", "width")
POSITIONS = (*GRID, "token", "query", "window", "row")


class Follows(NamedTuple):
    """How an axis follows one of the model's sequences, which says which of its positions are real.

    `same`: position for position. `strided`: one for every few. `window`: the model adds padding of its own after them.
    `other`: in a way that no mask describes, so that all are real only for a sample without padding.
    `unsure`: it is as long as the sequence, which proves nothing.
    """

    axis: int
    input: str
    how: Literal["same", "strided", "window", "other", "unsure"]


@dataclass(frozen=True)
class Axes:
    """The axes of one sample's row."""

    names: tuple[str, ...] = ()  # empty strings where unknown
    positions_known: bool = False  # every axis of positions has one of the names in POSITIONS
    prefix: int = 0  # class and register tokens, ahead of the patches
    grid: tuple[int, ...] | None = None  # the patches' rows and columns, after their slices or frames if any
    follows: tuple[Follows, ...] = ()  # for the axes that may hold padding, counted without the sample's
    over_time: bool = False  # its tokens, or the first axis of its grid, are moments of a sound or a video
    transposed: bool = False  # the rows of its grid follow the input's width
    extra: tuple[int, ...] = ()  # such tokens as those of the prefix, among or after the patches, counted from the end
    class_at: int = 0  # which of all these the model reads
    order: tuple[int, ...] = ()  # the patches as the grid has them, where the model keeps them in another order
    displaced: bool = False  # its grid does not lie evenly over the input, which the model has flipped, cut or padded

    @property
    def set_aside(self) -> tuple[int, ...]:
        """A picture's tokens that are no patches."""
        return *range(self.prefix), *self.extra

    @property
    def has_summary(self) -> bool:
        """Whether one of those may be a class token: it leads, or the model was seen to read it."""
        return bool(self.prefix or self.class_at)

    def patches(self, tensor: Tensor, dim: int) -> Tensor:
        """The tensor with its patches alone along `dim`, in the grid's order."""
        count = tensor.shape[dim]
        if not self.extra and not self.order:
            return tensor.narrow(dim, self.prefix, count - self.prefix)
        kept = sorted({*range(self.prefix, count)} - {count + token for token in self.extra})
        return tensor.index_select(dim, torch.tensor([kept[at] for at in self.order] or kept, device=tensor.device))

    def without_grid(self) -> "Axes":
        """With every token counted alike."""
        return replace(self, prefix=0, grid=None, extra=(), class_at=0, order=(), displaced=False)

    @property
    def stored_names(self) -> tuple[str, ...]:
        """Moments are tokens to whatever masks or reduces them, and `time` to people."""
        is_moments = self.over_time and not self.grid
        return tuple("time" if is_moments and name == "token" else name for name in self.names)

    @property
    def grid_names(self) -> tuple[str, ...]:
        plane = ("width", "height") if self.transposed else ("height", "width")
        return ("time" if self.over_time else "depth", *plane)[-len(self.grid or ()) :]

    def index(self, *names: str) -> list[int]:
        """Where these axes are in a tensor whose axis 0 is the sample."""
        return [index + 1 for index, name in enumerate(self.names) if name in names]

    @property
    def unit(self) -> int | None:
        """Where the channels or features are, in a tensor whose axis 0 is the sample."""
        return next(reversed(self.index("feature") or self.index("channel")), None)

    def keeping(self, kept: Sequence[int]) -> "Axes":
        """Those that are left when the others are taken away."""
        follows = tuple(each._replace(axis=kept.index(each.axis)) for each in self.follows if each.axis in kept)
        return replace(self, names=tuple(self.names[axis] for axis in kept), follows=follows)

    def follow(self, *ways: str) -> list[Follows]:
        return [each for each in self.follows if each.how in ways]


@dataclass
class SampleTensor:
    """A tensor whose axis 0 is the sample."""

    tensor: Tensor
    axes: Axes
    sizes: Tensor | None = None  # (sample, axis): each row's real shape, where the tensor is padded
    masks: Mapping[int, Tensor] = field(default_factory=dict)  # by axis of `tensor`: (sample, position) flags the real

    @classmethod
    def plain(cls, tensor: Tensor, *names: str) -> "SampleTensor":
        return cls(tensor, Axes(names, positions_known=True))

    def real_along(self, dim: int) -> Tensor | None:
        """(sample, position): which positions of one axis count. None if all do."""
        if dim in self.masks or self.sizes is None:
            return self.masks.get(dim)
        device = self.tensor.device
        return torch.arange(self.tensor.shape[dim], device=device) < self.sizes[:, dim - 1, None].to(device)

    def real(self) -> Tensor | None:
        """Flags for the positions that count, in a shape that broadcasts to the tensor's. None if all do."""
        flags = [
            self.along(dim, real) for dim in self.axes.index(*POSITIONS) if (real := self.real_along(dim)) is not None
        ]
        return reduce(torch.logical_and, flags) if flags else None

    def row(self, index: int) -> Tensor:
        """One sample's tensor, at its real positions alone."""
        row = self.tensor[index]
        for dim in range(1, self.tensor.ndim):
            if (real := self.real_along(dim)) is not None:
                row = row.index_select(dim - 1, real[index].nonzero()[:, 0])
        return row

    def part(self, rows: slice) -> "SampleTensor":
        sizes = None if self.sizes is None else self.sizes[rows]
        return SampleTensor(self.tensor[rows], self.axes, sizes, {dim: mask[rows] for dim, mask in self.masks.items()})

    def last(self, dim: int) -> Tensor:
        """Each sample's slice at its last real position along `dim`."""
        return last_real(self.tensor, dim, self.real_along(dim))

    def masked_by(self, masks: Mapping[str, Tensor]) -> "SampleTensor":
        """With the masks that follow from those of the batch's sequences."""
        tensor, found = self.tensor, {}
        for axis, name, how in self.axes.follow("same", "strided", "window"):
            if (mask := masks.get(name)) is None:
                continue
            size, width = tensor.shape[axis + 1], mask.shape[1]
            if how == "strided":
                mask = mask[:, :: max(width // size, 1)]
            elif how == "window" and size > width:
                mask = pad_along(mask, 1, 0, size - width)
            elif self.sizes is not None and size < width:  # a nested tensor is only as long as its longest row
                tensor = pad_along(tensor, axis + 1, 0, width - size)
            if mask.shape[1] == tensor.shape[axis + 1]:
                found[axis + 1] = mask.to(tensor.device)
        return replace(self, tensor=tensor, masks=found)

    def without_padding(self) -> "SampleTensor":
        """With zeros at the inputs' padding. What the model adds to fill a window is its own, and stays."""
        tensor = self.tensor
        for dim in (each.axis + 1 for each in self.axes.follow("same", "strided")):
            if dim in self.masks:
                tensor = tensor.masked_fill(~self.along(dim, self.masks[dim]), 0)
        return replace(self, tensor=tensor)

    def with_margins(self, margins: Mapping[str, tuple[int, int]]) -> "SampleTensor":
        """At the positions that the dataset has, for a sample that was run without its padding."""
        tensor, masks, sizes = self.tensor, dict(self.masks), self.sizes
        for axis, name, _ in self.axes.follow("same"):
            if name in margins and axis + 1 in masks:
                tensor = pad_along(tensor, axis + 1, *margins[name])
                masks[axis + 1] = pad_along(masks[axis + 1], 1, *margins[name])
                if sizes is not None:
                    sizes = sizes.clone()
                    sizes[:, axis] += margins[name][0]
        return SampleTensor(tensor, self.axes, sizes, masks)

    def along(self, dim: int, flags: Tensor) -> Tensor:
        """(sample, position) flags, in a shape that broadcasts to the tensor's."""
        return flags.reshape([size if axis in (0, dim) else 1 for axis, size in enumerate(self.tensor.shape)])


@dataclass(frozen=True)
class Layout:
    axis: int | None  # None: the tensor has no sample axis, and the whole of it is the row of a sample run alone
    ndim: int
    folded: bool = False  # the axis holds several entries for each sample
    interleaved: bool = False  # and each sample's entries are not adjacent
    shared: bool = False  # it has no sample axis, and is the same for every sample of a batch
    row_shape: tuple[int, ...] = ()  # as seen in the dry runs
    axes: Axes = field(default_factory=Axes)

    @classmethod
    def guess(cls, tensor: Tensor) -> "Layout":
        """For the tensor of a sample run alone, about which nothing else is known."""
        return cls(0 if tensor.shape[:1] == (1,) else None, tensor.ndim)

    def describe(self) -> str:
        return f"({', '.join(['sample', *map(str, self.row_shape)])})"

    def fits(self, tensor: Tensor, count: int) -> bool:
        if self.axis is None or tensor.ndim != self.ndim:
            return self.shared
        size = tensor.shape[self.axis]
        return size > 0 and size % count == 0 if self.folded else size == count

    def holds(self, tensor: Tensor, count: int, exactly: bool) -> bool:
        """Whether it fits; `exactly` also asks for rows of the shape that the dry runs saw."""
        return self.fits(tensor, count) and (not exactly or self.split(tensor, count).shape[1:] == self.row_shape)

    def split(self, tensor: Tensor, count: int) -> Tensor:
        """`tensor` with the sample on axis 0 and any fold on axis 1. It must fit, unless it is of one sample."""
        if self.axis is None or not self.fits(tensor, count):
            return tensor.expand(count if self.shared else 1, *tensor.shape)
        if not self.folded:
            return tensor.movedim(self.axis, 0)
        if self.interleaved:
            return torch.unflatten(tensor, self.axis, (-1, count)).movedim((self.axis + 1, self.axis), (0, 1))
        return torch.unflatten(tensor, self.axis, (count, -1)).movedim((self.axis, self.axis + 1), (0, 1))

    def rows(
        self,
        tensor: Tensor,
        count: int,
        masks: Mapping[str, Tensor],
        sizes: Tensor | None = None,
        zoom: Sequence[float] = (),
    ) -> SampleTensor:
        """`split`, with the axes' meanings and masks. `zoom` is the picture's size over that in the dry runs."""
        tensor, axes = self.split(tensor, count), self.axes
        if axes.names[:1] == ("head",) and tensor.ndim == len(axes.names) == 3:
            tensor, sizes = tensor[:, None], None
        if len(axes.names) != tensor.ndim - 1:
            return SampleTensor(tensor, Axes(("",) * (tensor.ndim - 1), positions_known=tensor.ndim <= 2), sizes)
        if axes.grid:
            factors = zoom if len(zoom) == len(axes.grid) else [1] * len(axes.grid)
            factors = factors[::-1] if axes.transposed else factors
            grid = tuple(round(side * factor) for side, factor in zip(axes.grid, factors, strict=True))
            patches = tensor.shape[axes.index("token", "query", "key")[-1]] - len(axes.set_aside)
            if axes.extra[:1] not in ((), (-len(axes.extra),)) and patches != math.prod(axes.grid):
                return SampleTensor(tensor, Axes(("",) * len(axes.names)), sizes)  # those among the patches have moved
            if math.prod(grid) != patches or (axes.order and grid != axes.grid):
                axes = replace(axes, grid=None, order=(), over_time=False)
            else:
                axes = replace(axes, grid=grid)
        return SampleTensor(tensor, axes, sizes).masked_by(masks)


def pad_along(tensor: Tensor, dim: int, before: int, after: int) -> Tensor:
    return torch.nn.functional.pad(tensor, [0, 0] * (tensor.ndim - 1 - dim) + [before, after])


def first_real(tensor: Tensor, axis: int, mask: Tensor | None) -> Tensor:
    """Each sample's slice at its first real position along `axis`."""
    if mask is None:
        return tensor.select(axis, 0)
    return tensor.movedim(axis, 1)[torch.arange(len(tensor), device=tensor.device), mask.int().argmax(1)]


def last_real(tensor: Tensor, axis: int, mask: Tensor | None) -> Tensor:
    """Each sample's slice at its last real position along `axis`."""
    if mask is None:
        return tensor.select(axis, -1)
    last = (mask * torch.arange(mask.shape[1], device=mask.device)).amax(1)
    return tensor.movedim(axis, 1)[torch.arange(len(tensor), device=tensor.device), last]


def widened(tensor: Tensor) -> Tensor:
    """A half-precision tensor as float32; any other as it is."""
    return tensor.float() if tensor.element_size() < 4 else tensor
