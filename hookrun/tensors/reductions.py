"""`reduce=`: less for each sample than a vector at each position."""

import math
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from hookrun.common.causes import Finding
from hookrun.common.schema import names_function
from hookrun.errors import BadInput
from hookrun.tensors.axes import GRID, POSITIONS, Axes, Layout, SampleTensor, first_real, widened
from hookrun.tensors.projection import project
from hookrun.tensors.words import token_axis

REDUCED_KINDS = ("activation", "gradient", "input", "input_gradient")
_SWAMPING_RATIO = 8


def takes_whole_tensors(how: str) -> bool:
    """Whether the reduction needs no axis of positions."""
    return how == "norm" or how.startswith("project:") or names_function(how)


def naming_hint(axes: Axes) -> str:
    usual = {2: "token,feature", 3: "channel,height,width", 4: "channel,depth,height,width"}
    example = usual.get(len(axes.names), ",".join(["token"] * (len(axes.names) - 1) + ["feature"]))
    return f"Name the {len(axes.names)} that follow the sample's, in their own order, as in axes=[{example}]"


def objection(how: str, layout: Layout, has_class_token: bool | None) -> str | None:
    """Why a tensor cannot be reduced in this way, and what to do instead."""
    axes, shape = layout.axes, layout.row_shape
    if how == "none" or takes_whole_tensors(how):
        return None
    if not axes.positions_known:
        return f"hookrun cannot tell which of its axes are positions. {naming_hint(axes)}"
    positions = [name for name in axes.names if name in POSITIONS]
    if not positions and sum(size > 1 for size in shape) > 1 and "fold" not in axes.names:
        return (
            "none of its axes follows the input, so it has no positions to reduce over. "
            "Name one, as in axes=[token,feature], or use reduce=none"
        )
    if how == "word" and positions and token_axis(axes) is None:
        return "it does not have a position for each token of the text. Use reduce=mean"
    if how.startswith("pool:") and positions and not _has_grid(axes):
        return "it has no grid. Use reduce=mean"
    in_sequence = positions in (["token"], ["query"])
    if how == "last" and positions and not in_sequence:
        return "it has no sequence of tokens. Use reduce=mean or reduce=max"
    declared = axes.has_summary and has_class_token is not False
    if how == "cls" and positions and not (in_sequence and (declared or (has_class_token and not axes.grid))):
        return "it has no class token. Use reduce=mean" + (" or reduce=last" if in_sequence and not axes.grid else "")
    return None


def reduce_rows(rows: SampleTensor, how: str, seed: int = 0) -> SampleTensor:
    """Under a reduction over positions, a tensor that has none stays as it is."""
    dims, (name, _, size) = rows.axes.index(*POSITIONS), how.partition(":")
    if name == "norm":
        return SampleTensor.plain(_each_flat(rows, _norms))
    if name == "project":
        return SampleTensor.plain(_each_flat(rows, lambda flat: project(flat, int(size), seed)), "feature")
    if how == "none" or not dims:
        return rows
    if name == "pool":
        return _on_coarser_grid(rows, int(size))
    if how == "cls" and rows.axes.class_at:
        tensor = rows.tensor.select(dims[0], rows.axes.class_at)
    elif how == "cls":
        tensor = first_real(rows.tensor, dims[0], rows.real_along(dims[0]))
    elif how == "last":
        tensor = rows.last(dims[0])
    else:
        tensor = _pool(rows, dims, how)
    kept = [axis for axis in range(len(rows.axes.names)) if axis + 1 not in dims]
    return SampleTensor(
        tensor,
        replace(rows.axes.keeping(kept).without_grid(), positions_known=True, over_time=False),
        None if rows.sizes is None else rows.sizes[:, kept],
        {kept.index(dim - 1) + 1: mask for dim, mask in rows.masks.items() if dim not in dims},
    )


def _pool(rows: SampleTensor, dims: list[int], how: str) -> Tensor:
    """Over the real positions, a picture's class and register tokens aside."""
    tensor, real = rows.tensor if rows.tensor.is_floating_point() else _floats(rows.tensor), rows.real()
    real = None if real is None else rows.axes.patches(real.expand_as(tensor), dims[0])
    tensor = rows.axes.patches(tensor, dims[0])
    if real is None:
        return tensor.mean(dims) if how == "mean" else tensor.amax(dims)
    if how == "max":
        return tensor.masked_fill(~real, -math.inf).amax(dims)
    return tensor.masked_fill(~real, 0).sum(dims) / real.sum(dims)


def _floats(tensor: Tensor) -> Tensor:
    return widened(tensor) if tensor.is_floating_point() else tensor.float() if tensor.is_mps else tensor.double()


def _each_flat(rows: SampleTensor, change: Callable[[Tensor], Tensor]) -> Tensor:
    """`change` of (sample, value), which holds real positions only, one after another."""
    padded = [dim for dim in range(1, rows.tensor.ndim) if rows.real_along(dim) is not None]
    first = sorted({*padded, *rows.axes.index("token")})
    parts = (rows.row(index)[None] for index in range(len(rows.tensor))) if padded else [rows.tensor]
    ordered = (part.movedim(first, list(range(1, len(first) + 1))) for part in parts)
    return torch.cat([change(_floats(part).reshape(len(part), -1)) for part in ordered])


def _norms(flat: Tensor) -> Tensor:
    """Summed in float64, since float32 loses digits over millions of values."""
    norms: Tensor = torch.linalg.vector_norm(flat, dim=1, dtype=None if flat.is_mps else torch.float64)
    return norms


def _has_grid(axes: Axes) -> bool:
    return bool(axes.index("height") and axes.index("width")) or bool(axes.grid and len(axes.index("token")) == 1)


def _on_coarser_grid(rows: SampleTensor, side: int) -> SampleTensor:
    """The means of adaptive average pooling. A picture's tokens are first laid on their grid."""
    if not _has_grid(rows.axes):
        raise BadInput(f"reduce=pool:{side} needs a grid, and a sample's tokens do not fill one. Use reduce=mean.")
    tensor, names = _floats(rows.tensor), list(rows.axes.names)
    if rows.axes.grid and "height" not in names:
        [dim] = rows.axes.index("token")
        tensor = torch.unflatten(rows.axes.patches(tensor, dim), dim, rows.axes.grid)
        names[dim - 1 : dim] = rows.axes.grid_names
    elif rows.masks or rows.sizes is not None:
        alone = (SampleTensor(rows.row(index)[None], rows.axes) for index in range(len(tensor)))
        return SampleTensor.plain(torch.cat([_on_coarser_grid(each, side).tensor for each in alone]), *names)
    for dim in (dim for dim, name in enumerate(names, 1) if name in GRID):
        size = tensor.shape[dim]
        spans = ((size * cell // side, -(-size * (cell + 1) // side)) for cell in range(side))
        tensor = torch.stack([tensor.narrow(dim, start, stop - start).mean(dim) for start, stop in spans], dim)
    return SampleTensor.plain(tensor, *names)


def swamping(rows: SampleTensor) -> list[Finding]:
    """A warning if one token of the first sample's text is so large that means and top lists are mostly about it."""
    dims = rows.axes.index(*POSITIONS)
    if len(dims) != 1 or rows.axes.index("token") != dims or rows.axes.grid or rows.tensor.ndim < 3:
        return []
    norms = _floats(rows.row(0)).movedim(dims[0] - 1, 0).flatten(1).norm(dim=1)
    if len(norms) < 2:
        return []
    norms, order = norms.sort()
    largest, usual, place = float(norms[-1]), float(norms[:-1].median()), int(order[-1])
    if not largest > _SWAMPING_RATIO * usual > 0:
        return []
    detail = (
        f"In the first sample, position {place} has a norm of {largest:,.4g}, against {usual:,.4g} elsewhere. "
        "It swamps means and top lists."
    )
    return [Finding("swamped", detail, f"positions={place + 1}:" if place < len(norms) / 2 else "")]
