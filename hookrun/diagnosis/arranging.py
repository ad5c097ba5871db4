"""Axes that were named by their sizes, held to where in the picture their values come from."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from hookrun.diagnosis.places import Places, PlaceTrace, compact, mean_place
from hookrun.tensors.axes import GRID, POSITIONS, Axes

_APART = 0.05  # pixels, by which two rows or two columns differ at least
_ASIDE = 0.1  # of the input's side, by which a cell may lie off its place in an even grid


def on_own_sides(axes: Axes, shape: Sequence[int], places: Places, sides: Sequence[str]) -> Axes | None:
    """If each of the input's `sides` runs along an axis of its own, which settles their names."""
    along = [varied_axes((each,)) for each in places]
    found = {each[0]: side for each, side in zip(along, sides, strict=True) if len(each) == 1}
    if len(found) < len(sides):
        return None
    if all(axes.names[axis] == side for axis, side in found.items()):
        return axes
    folds = {0: "fold"} if axes.names[0] == "fold" else {}
    other = "channel" if len(shape) == len(folds | found) + 1 else ""
    names = tuple((folds | found).get(axis, other) for axis in range(len(shape)))
    return Axes(names, True, over_time="time" in sides, transposed=names.index("width") < names.index("height"))


def is_contradicted(axes: Axes, shape: Sequence[int], places: Places) -> bool:
    """Whether all of the input runs along one axis, and others were taken for its positions."""
    along = {tuple(varied_axes((each,))) for each in places}
    named = tuple(axis for axis, name in enumerate(axes.names) if name in POSITIONS and shape[axis] > 1)
    return bool(named) and [*map(len, along)] == [1] and named not in along


def is_displaced(axes: Axes, shape: Sequence[int], places: Places, sizes: Mapping[str, int]) -> bool:
    """Whether its grid fails to lie evenly over the whole input, whose sides have these `sizes`."""
    if len(dims := axes.index(*GRID)) > 1:
        names, cells = [axes.names[dim - 1] for dim in dims], _along(places, [dim - 1 for dim in dims], shape)
    elif "token" in sizes:
        names, cells = ["token"], [axes.patches(_line(axes, shape, places), 0)]
    elif axes.grid and len(dims := axes.index("token", "query")) == 1:
        tokens = [axes.patches(each, 0) for each in _along(places, [dims[0] - 1], shape)]
        if len(tokens[0]) != math.prod(axes.grid):
            return False
        names, cells = [*axes.grid_names], [each.reshape(axes.grid) for each in tokens]
    else:
        return False
    for (side, size), coordinate in zip(sizes.items(), cells, strict=True):
        if side in names and compact(coordinate).numel() > 1:  # a side that was mixed shows nothing
            lines = coordinate.movedim(names.index(side), -1)
            cell = size / lines.shape[-1]
            even = (torch.arange(lines.shape[-1], device="cpu") + 0.5) * cell + 0.5
            if ((lines - even).abs() * (lines > 0)).max() > max(cell, _ASIDE * size):
                return True
    return False


def is_reordered(axes: Axes, shape: Sequence[int], places: Places) -> bool:
    """Whether its tokens run from the end of a sequence to the start, or those of a sound go back at any point."""
    line = _line(axes, shape, places)
    steps = line[line > 0].diff()
    goes_back = axes.over_time and (steps < -_ASIDE * line.max()).any()
    return bool(len(steps) and (goes_back or (steps < -_APART).all()))


def ends_in_padding(axes: Axes, shape: Sequence[int], places: Places) -> bool:
    """Whether more than a few of its last tokens are from no place."""
    line = axes.patches(_line(axes, shape, places), 0)
    return not line[-max(round(_ASIDE * len(line)), 2) :].any()


def _line(axes: Axes, shape: Sequence[int], places: Places) -> Tensor:
    return _along(places, [axes.index("token")[0] - 1], shape)[0]


def may_be_misread(axes: Axes, shape: Sequence[int]) -> bool:
    """Channels ahead of a grid are a convolution's own layout. Tokens, and grids ahead of channels, are the model's."""
    if axes.follows or axes.transposed or {"window", "fold"} & {*axes.names}:
        return False
    is_unnamed = len(shape) == 2 and not any(axes.names)
    return is_unnamed or bool(axes.index("token", "query")) or (axes.names[-1:] == ("channel",) and len(shape) > 2)


def arranged(axes: Axes, shape: Sequence[int], places: Places, trace: PlaceTrace, is_only_input: bool) -> Axes:
    """`places` are those of one row. Beside other inputs, a token from no place may be anything, and stays."""
    if grid := [dim - 1 for dim in axes.index(*GRID)]:
        if len(grid) != len(places) or _runs_in_order(_along(places, grid, shape)):
            return axes
        return Axes(("window", "token", "feature"), True) if len(shape) == 3 else Axes(("",) * len(shape))
    [axis, *others] = varied_axes(places) or [-1]
    named = [dim - 1 for dim in axes.index("token", "query")]
    if others or axis < 0 or named not in ([], [axis]) or (axes.index("key") and shape[-1] != shape[-2]):
        return axes
    tokens = _along(places, [axis], shape)
    if (axes.grid or is_only_input or tokens[0].all()) and (found := _on_own_grid(axes, tokens, trace)):
        names = axes.names if named else ("token", "feature") if axis == 0 else ("channel", "token")
        return replace(found, names=names, positions_known=True)
    if tokens[0][: axes.prefix].any():  # those that were counted as class tokens are patches, as of a second picture
        return replace(axes.without_grid(), prefix=int((tokens[0] > 0).int().argmax()))
    if axes.grid and len(axes.grid) == len(tokens):
        in_order = _runs_in_order([each[axes.prefix :].reshape(axes.grid) for each in tokens])
        return axes if in_order else replace(axes, grid=None, over_time=False)
    return axes


def regridded(axes: Axes, shape: Sequence[int], places: Places, trace: PlaceTrace) -> Axes | None:
    """The axes of a picture's tokens, for a picture of another size than they were found at."""
    if axes.transposed or len(axes.names) != len(shape):
        return None
    return _on_own_grid(axes, _along(places, [axes.index("token", "query")[0] - 1], shape), trace)


def with_heads(axes: Axes, shape: Sequence[int], positions: Collection[int], folded: bool) -> Axes:
    """Names the axes of an attention's map or result. `positions` are those that are known to follow the input.

    Heads follow nothing. Grouped queries have two such axes, which is believed only if the queries' own was seen.
    """
    leading, query = range(len(shape) - 1), len(shape) - 2
    following = [axis for axis in leading if axis in positions]
    if len(shape) == 3 and following == [0] and shape[query] > 1 and not folded:
        query = 0
    free = [axis for axis in leading if axis != query and axis not in positions]
    several = [axis for axis in free if shape[axis] > 1]
    heads = (several[1:] if folded and several[:1] == [0] else several) or several or free[-1:]
    head = "head" if len(heads) == 1 or query in positions else ""
    names = (*("query" if at == query else head if at in heads else "window" for at in leading), "key")
    return replace(axes if names == ("head", "query", "key") else axes.without_grid(), names=names)


def with_added_tokens(axes: Axes, shape: Sequence[int], joins: Collection[tuple[int, ...]]) -> Axes:
    """A sound's frames, where the model has joined a few tokens of its own to them."""
    [dim] = axes.index("token")
    parts = [
        join for join in joins if sum(join) == shape[dim - 1] and 0 < sum(join) - max(join) <= min(8, max(join) - 1)
    ]
    if len(parts) != 1 or any(each.how != "other" for each in axes.follows):
        return axes
    prefix = sum(parts[0][: parts[0].index(max(parts[0]))])
    extra = tuple(range(prefix + max(parts[0]) - shape[dim - 1], 0))
    return replace(axes, prefix=prefix, extra=extra, class_at=0 if prefix else extra[0])


def varied_axes(places: Places) -> list[int]:
    return sorted({axis for each in places for axis, size in enumerate(compact(each).shape) if size > 1})


def _along(places: Places, kept: Sequence[int], shape: Sequence[int]) -> list[Tensor]:
    others = [axis for axis in range(len(shape)) if axis not in kept]
    means = mean_place(tuple(map(compact, places)), others)
    return [each.squeeze(others).expand([shape[axis] for axis in kept]).cpu() for each in means]


def _runs_in_order(coordinates: Sequence[Tensor]) -> bool:
    """Whether each grows along its own axis of a grid, and along no other."""
    for side, coordinate in enumerate(coordinates):
        for axis in range(coordinate.ndim):
            steps = coordinate.masked_fill(coordinate == 0, math.nan).diff(dim=axis)
            if (steps < -_APART).any() or (axis != side and (steps > _APART).any()):
                return False
    return True


def _on_own_grid(axes: Axes, tokens: Sequence[Tensor], trace: PlaceTrace) -> Axes | None:
    """If the tokens that have a place fill a grid, each cell once."""
    count, is_patch = len(tokens[0]), tokens[0] > 0
    cells, grid = torch.zeros_like(tokens[0][is_patch], dtype=torch.int64), []
    for coordinate in tokens:
        values, places = coordinate[is_patch].sort()
        ranks = (values.diff(prepend=values[:1]) > _APART).cumsum(0)
        grid.append(int(ranks[-1]) + 1)
        cells = cells * grid[-1] + ranks[places.argsort()]
    if sum(side > 1 for side in grid) < 2 or not len(cells.unique()) == len(cells) == math.prod(grid):
        return None
    order = () if cells.diff().min() > 0 else tuple(cells.argsort().tolist())
    if order and trace.is_steered:
        return None
    prefix, others = int(is_patch.int().argmax()), (~is_patch).nonzero()[:, 0].tolist()
    extra = tuple(token - count for token in others[prefix:])
    if (~is_patch[prefix : int(is_patch.nonzero()[-1])]).sum() > 1:  # among the patches, more are a window's padding
        return None
    picked = min(trace.picked.get(count, set()).intersection(others), default=0)
    class_at = picked if picked <= prefix else picked - count
    return replace(axes, prefix=prefix, extra=extra, class_at=class_at, order=order, grid=tuple(grid))
