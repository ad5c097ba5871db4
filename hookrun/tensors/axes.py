"""Where the sample lies in a layer's tensor, and what the other axes mean."""

from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

POSITIONS = ("height", "width", "token", "query", "window")


@dataclass(frozen=True)
class Axes:
    """The axes of one sample's row."""

    names: tuple[str, ...] = ()  # empty strings where unknown
    positions_known: bool = False  # every axis of positions has one of the names in POSITIONS
    prefix: int = 0  # class and register tokens, ahead of the patches
    grid: tuple[int, int] | None = None  # the patches' rows and columns
    masked: tuple[int, ...] = ()  # the axes that the batch's mask applies to

    def index(self, *names: str) -> list[int]:
        """Where these axes are in a tensor whose axis 0 is the sample."""
        return [index + 1 for index, name in enumerate(self.names) if name in names]


@dataclass
class SampleTensor:
    """A tensor whose axis 0 is the sample."""

    tensor: Tensor
    axes: Axes
    sizes: Tensor | None = None  # (sample, axis): each row's real shape, where the tensor is padded

    @classmethod
    def plain(cls, tensor: Tensor, *names: str) -> "SampleTensor":
        return cls(tensor, Axes(names, positions_known=True))

    def without_padding(self, mask: Tensor | None) -> "SampleTensor":
        """With zeros at the positions that `mask` leaves out."""
        tensor = self.tensor
        if mask is not None:
            for axis in self.axes.masked:
                tensor = _zero_padding(tensor, axis + 1, mask)
        return replace(self, tensor=tensor)


@dataclass(frozen=True)
class Layout:
    axis: int | None  # None: the tensor has no sample axis, and the whole of it is the row of a sample run alone
    ndim: int
    folded: bool = False  # the axis holds several entries for each sample
    interleaved: bool = False  # and each sample's entries are not adjacent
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
            return False
        size = tensor.shape[self.axis]
        return size > 0 and size % count == 0 if self.folded else size == count

    def holds(self, tensor: Tensor, count: int, exactly: bool) -> bool:
        """Whether it fits; `exactly` also asks for rows of the shape that the dry runs saw."""
        return self.fits(tensor, count) and (not exactly or self.split(tensor, count).shape[1:] == self.row_shape)

    def split(self, tensor: Tensor, count: int) -> Tensor:
        """`tensor` with the sample on axis 0 and any fold on axis 1. It must fit, unless it is of one sample."""
        if self.axis is None or not self.fits(tensor, count):
            return tensor[None]
        if not self.folded:
            return tensor.movedim(self.axis, 0)
        if self.interleaved:
            return torch.unflatten(tensor, self.axis, (-1, count)).movedim((self.axis + 1, self.axis), (0, 1))
        return torch.unflatten(tensor, self.axis, (count, -1)).movedim((self.axis, self.axis + 1), (0, 1))

    def rows(
        self,
        tensor: Tensor,
        count: int,
        mask: Tensor | None = None,
        sizes: Tensor | None = None,
        zoom: tuple[float, float] = (1, 1),
    ) -> SampleTensor:
        """`split`, with the axes' meanings and no padding. `zoom` is the picture's size over that in the dry runs."""
        tensor, axes = self.split(tensor, count), self.axes
        if axes.names == ("head", "query", "key") and tensor.ndim == 3:
            tensor, sizes = tensor[:, None], None
        if len(axes.names) != tensor.ndim - 1:
            return SampleTensor(tensor, Axes(("",) * (tensor.ndim - 1), positions_known=tensor.ndim <= 2), sizes)
        if axes.grid:
            grid = round(axes.grid[0] * zoom[0]), round(axes.grid[1] * zoom[1])
            patches = tensor.shape[axes.index("token", "query", "key")[-1]] - axes.prefix
            axes = replace(axes, grid=grid if grid[0] * grid[1] == patches else None)
        return SampleTensor(tensor, axes, sizes).without_padding(mask)


def _zero_padding(tensor: Tensor, axis: int, mask: Tensor) -> Tensor:
    if tensor.shape[axis] > mask.shape[1]:
        return tensor
    if missing := mask.shape[1] - tensor.shape[axis]:  # a nested tensor is only as long as its longest row
        tensor = torch.nn.functional.pad(tensor, [0, 0] * (tensor.ndim - 1 - axis) + [0, missing])
    shape = [size if index in (0, axis) else 1 for index, size in enumerate(tensor.shape)]
    return tensor.masked_fill(~mask.reshape(shape), 0)


def last_real(tensor: Tensor, axis: int, mask: Tensor | None) -> Tensor:
    """Each sample's slice at its last real position along `axis`."""
    if mask is None or mask.shape[1] != tensor.shape[axis]:
        return tensor.select(axis, -1)
    last = (mask * torch.arange(mask.shape[1], device=mask.device)).amax(1)
    return tensor.movedim(axis, 1)[torch.arange(len(tensor), device=tensor.device), last]


def widened(tensor: Tensor) -> Tensor:
    """A half-precision tensor as float32; any other as it is."""
    return tensor.float() if tensor.element_size() < 4 else tensor
