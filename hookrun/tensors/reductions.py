"""`reduce=`: one vector for each sample in place of one for each position."""

import math

import torch
from torch import Tensor

from hookrun.tensors.axes import POSITIONS, Axes, SampleTensor, last_real

REDUCED_KINDS = ("activation", "gradient", "input", "input_gradient")


def objection(how: str, axes: Axes, has_class_token: bool | None) -> str | None:
    """Why a tensor cannot be reduced in this way, and what to do instead."""
    if how == "none":
        return None
    if not axes.positions_known:
        guess = {2: "token,feature", 3: "channel,height,width"}.get(len(axes.names), "channel,token,height,width")
        return (
            "hookrun cannot tell which of its axes are positions. "
            f"Name the {len(axes.names)} that follow the sample's, as in axes=[{guess}]"
        )
    positions = [name for name in axes.names if name in POSITIONS]
    in_sequence = positions in (["token"], ["query"])
    if how == "last" and positions and not in_sequence:
        return "it has no sequence of tokens. Use reduce=mean or reduce=max"
    declared = axes.prefix > 0 and has_class_token is not False
    if how == "cls" and positions and not (in_sequence and (declared or (has_class_token and not axes.grid))):
        return "it has no class token. Use reduce=mean" + (" or reduce=last" if in_sequence and not axes.grid else "")
    return None


def reduce_rows(rows: SampleTensor, how: str, mask: Tensor | None) -> SampleTensor:
    """A tensor with no positions stays as it is."""
    dims = rows.axes.index(*POSITIONS)
    if how == "none" or not dims:
        return rows
    tensor, kept = rows.tensor, [index for index, name in enumerate(rows.axes.names) if name not in POSITIONS]
    real = _real_positions(rows, dims[0], mask)
    if how == "cls":
        tensor = tensor.select(dims[0], 0)
    elif how == "last":
        tensor = last_real(tensor, dims[0], real)
    else:
        tensor = tensor if tensor.is_floating_point() else tensor.double()
        if prefix := rows.axes.prefix:
            tensor = tensor.narrow(dims[0], prefix, tensor.shape[dims[0]] - prefix)
        tensor = _pool(tensor, dims, how, None if real is None else real[:, prefix:])
    sizes = None if rows.sizes is None else rows.sizes[:, kept]
    return SampleTensor(tensor, Axes(tuple(rows.axes.names[index] for index in kept), positions_known=True), sizes)


def _real_positions(rows: SampleTensor, dim: int, mask: Tensor | None) -> Tensor | None:
    if dim - 1 in rows.axes.masked and mask is not None and mask.shape[1] == rows.tensor.shape[dim]:
        return mask
    if rows.sizes is None:
        return None
    device = rows.tensor.device
    return torch.arange(rows.tensor.shape[dim], device=device) < rows.sizes[:, dim - 1, None].to(device)


def _pool(tensor: Tensor, dims: list[int], how: str, real: Tensor | None) -> Tensor:
    if real is None:
        return tensor.mean(dims) if how == "mean" else tensor.amax(dims)
    real = real.reshape([size if dim in (0, dims[0]) else 1 for dim, size in enumerate(tensor.shape)])
    if how == "max":
        return tensor.masked_fill(~real, -math.inf).amax(dims)
    return tensor.masked_fill(~real, 0).sum(dims) / real.expand_as(tensor).sum(dims)
