"""How well a map reflects the model."""

import torch
from torch import Tensor
from torch.nn import functional

from hookrun.attribution.cams import on_grid
from hookrun.attribution.inputs import ModelFunction, at_copies, parts, sample_generators
from hookrun.tensors.axes import GRID, Axes, SampleTensor

CURVES = ("deletion", "insertion")
_STEPS = 20
_BLUR_SIZE, _BLUR_SIGMA = 11, 5.0


def by_position(rows: SampleTensor) -> Tensor | None:
    """A map summed over its channels: over its grid, or (sample, token). None if it has no such positions."""
    dims = [dim for name in GRID for dim in rows.axes.index(name)] or rows.axes.index("token")
    if not dims or rows.axes.index("window", "fold"):
        return None
    others = [dim for dim in range(1, rows.tensor.ndim) if dim not in dims]
    summed = rows.tensor.permute(0, *dims, *others)
    summed = summed.flatten(len(dims) + 1).sum(-1) if others else summed
    return by_position(on_grid(rows.axes.patches(summed, 1), rows.axes)) if rows.axes.grid else summed


def random_map(function: ModelFunction, like: Tensor) -> Tensor:
    """At the map's own resolution: single random pixels would make an adversarial pattern, not a fair baseline."""
    draws = [torch.rand(like.shape[1:], generator=generator) for generator in sample_generators(function, "order")]
    return torch.stack(draws).to(like)


def curve_area(metric: str, function: ModelFunction, axes: Axes, relevance: Tensor) -> Tensor:
    """The area under the class probability as positions go, or come, most relevant first (Petsiuk et al., 2018)."""
    point = function.point
    dims = axes.index(*GRID, "token")
    size = [point.shape[dim] for dim in dims]
    if list(relevance.shape[1:]) != size:
        mode = ("linear", "bilinear", "trilinear")[len(size) - 1]
        relevance = functional.interpolate(relevance[:, None], size, mode=mode, align_corners=False)[:, 0]
    flat = relevance.flatten(1)
    real = SampleTensor(point, axes).masked_by(function.batch.masks).masks.get(dims[0]) if len(dims) == 1 else None
    real = torch.ones_like(flat, dtype=torch.bool) if real is None else real
    ranks = flat.masked_fill(~real, -torch.inf).argsort(dim=1, descending=True, stable=True).argsort(1)
    # The step at which each position changes, in whole numbers, so that rounding cannot move one.
    turns = ranks * _STEPS // real.sum(1, keepdim=True)
    turns = turns.reshape([n if dim in (0, *dims) else 1 for dim, n in enumerate(point.shape)])
    blank = blurred(point, dims[-2:]) if metric == "insertion" and len(dims) > 1 else torch.zeros_like(point)
    start, end = (point, blank) if metric == "deletion" else (blank, point)
    steps = torch.arange(_STEPS + 1, device=point.device).reshape(-1, *[1] * point.ndim)
    curve = [
        at_copies(function, function.probability, torch.where(turns < steps[part], end, start))
        for part in parts(function, _STEPS + 1)
    ]
    return torch.trapezoid(torch.cat(curve), dx=1 / _STEPS, dim=0)


def blurred(pictures: Tensor, dims: list[int]) -> Tensor:
    offsets = torch.arange(_BLUR_SIZE, device=pictures.device) - _BLUR_SIZE // 2
    line = (-(offsets**2) / (2 * _BLUR_SIGMA**2)).softmax(0).to(pictures.dtype)
    planes = pictures.movedim(dims, [-2, -1])
    padded = functional.pad(planes.reshape(-1, 1, *planes.shape[-2:]), [_BLUR_SIZE // 2] * 4, mode="replicate")
    blurred = functional.conv2d(functional.conv2d(padded, line.view(1, 1, -1, 1)), line.view(1, 1, 1, -1))
    return blurred.reshape(planes.shape).movedim([-2, -1], dims)


def rank_correlation(ours: Tensor, theirs: Tensor, mask: Tensor | None) -> Tensor:
    """Spearman's, for each sample, over its real positions. NaN where a map is constant."""
    real = mask if mask is not None and mask.shape == ours.shape else torch.ones_like(ours, dtype=torch.bool)
    found = [
        torch.corrcoef(torch.stack([_ranks(one[kept]), _ranks(other[kept])]))[0, 1]
        for one, other, kept in zip(ours, theirs, real, strict=True)
    ]
    return torch.stack(found).to(ours.dtype)


def _ranks(values: Tensor) -> Tensor:
    """Ties share their mean rank."""
    ordered, values = values.sort().values, values.contiguous()
    return (torch.searchsorted(ordered, values) + torch.searchsorted(ordered, values, right=True)).to(values.dtype) / 2
