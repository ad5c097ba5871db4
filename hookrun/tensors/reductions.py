"""`reduce=`: one vector for each sample in place of one for each position."""

import math
from dataclasses import replace

from torch import Tensor

from hookrun.tensors.axes import POSITIONS, Layout, SampleTensor, first_real
from hookrun.tensors.words import token_axis

REDUCED_KINDS = ("activation", "gradient", "input", "input_gradient")


def objection(how: str, layout: Layout, has_class_token: bool | None) -> str | None:
    """Why a tensor cannot be reduced in this way, and what to do instead."""
    axes, shape = layout.axes, layout.row_shape
    if how == "none":
        return None
    if not axes.positions_known:
        guess = {2: "token,feature", 3: "channel,height,width"}.get(len(axes.names), "channel,token,height,width")
        return (
            "hookrun cannot tell which of its axes are positions. "
            f"Name the {len(axes.names)} that follow the sample's, as in axes=[{guess}]"
        )
    positions = [name for name in axes.names if name in POSITIONS]
    if not positions and sum(size > 1 for size in shape) > 1 and "fold" not in axes.names:
        return (
            "none of its axes follows the input, so it has no positions to reduce over. "
            "Name one, as in axes=[token,feature], or use reduce=none"
        )
    if how == "word" and positions and token_axis(axes) is None:
        return "it does not have a position for each token of the text. Use reduce=mean"
    in_sequence = positions in (["token"], ["query"])
    if how == "last" and positions and not in_sequence:
        return "it has no sequence of tokens. Use reduce=mean or reduce=max"
    declared = axes.prefix > 0 and has_class_token is not False
    if how == "cls" and positions and not (in_sequence and (declared or (has_class_token and not axes.grid))):
        return "it has no class token. Use reduce=mean" + (" or reduce=last" if in_sequence and not axes.grid else "")
    return None


def reduce_rows(rows: SampleTensor, how: str) -> SampleTensor:
    """A tensor with no positions stays as it is."""
    dims = rows.axes.index(*POSITIONS)
    if how == "none" or not dims:
        return rows
    if how == "cls":
        tensor = first_real(rows.tensor, dims[0], rows.real_along(dims[0]))
    elif how == "last":
        tensor = rows.last(dims[0])
    else:
        tensor = _pool(rows, dims, how)
    kept = [axis for axis in range(len(rows.axes.names)) if axis + 1 not in dims]
    return SampleTensor(
        tensor,
        replace(rows.axes.keeping(kept), positions_known=True, prefix=0, grid=None),
        None if rows.sizes is None else rows.sizes[:, kept],
        {kept.index(dim - 1) + 1: mask for dim, mask in rows.masks.items() if dim not in dims},
    )


def _pool(rows: SampleTensor, dims: list[int], how: str) -> Tensor:
    """Over the real positions, a picture's class and register tokens aside."""
    tensor, real, prefix = rows.tensor, rows.real(), rows.axes.prefix
    if not tensor.is_floating_point():
        tensor = tensor.float() if tensor.is_mps else tensor.double()
    if real is not None:
        real = real.expand_as(tensor).narrow(dims[0], prefix, tensor.shape[dims[0]] - prefix)
    tensor = tensor.narrow(dims[0], prefix, tensor.shape[dims[0]] - prefix)
    if real is None:
        return tensor.mean(dims) if how == "mean" else tensor.amax(dims)
    if how == "max":
        return tensor.masked_fill(~real, -math.inf).amax(dims)
    return tensor.masked_fill(~real, 0).sum(dims) / real.sum(dims)
