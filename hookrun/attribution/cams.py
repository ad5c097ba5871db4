"""Class activation maps. A is a layer's activation and G its gradient, both (sample, channel, position)."""

from collections.abc import Callable

import torch
from torch import Tensor

from hookrun.tensors.axes import GRID, Axes, SampleTensor, widened

Formula = Callable[[Tensor, Tensor, Tensor], Tensor]  # of A, G, and a flag for each position that is no padding


def gradcam(a: Tensor, g: Tensor, real: Tensor) -> Tensor:
    """relu(Σc mean(G)·A), Selvaraju et al., 2017."""
    return (g.sum(2, keepdim=True) / real.sum(2, keepdim=True) * a).sum(1).relu()


def gradcam_pp(a: Tensor, g: Tensor, real: Tensor) -> Tensor:
    """relu(Σc w·A), w = Σ alpha·relu(G), alpha = G² / (2G² + Σ(A)·G³ + 1e-6), Chattopadhay et al., 2018."""
    alpha = torch.where(g != 0, g**2 / (2 * g**2 + a.sum(2, keepdim=True) * g**3 + 1e-6), 0)
    return ((alpha * g.relu()).sum(2, keepdim=True) * a).sum(1).relu()


def hirescam(a: Tensor, g: Tensor, real: Tensor) -> Tensor:
    """relu(Σc G·A), Draelos and Carin, 2020."""
    return (g * a).sum(1).relu()


def layercam(a: Tensor, g: Tensor, real: Tensor) -> Tensor:
    """relu(Σc relu(G)·A), Jiang et al., 2021."""
    return (g.relu() * a).sum(1).relu()


def has_map_positions(axes: Axes) -> bool:
    """Whether a CAM can be laid out on these axes. Windows cannot: their order and shift are the model's secret."""
    return bool(axes.index("height", "token")) and not axes.index("window")


def class_activation_map(formula: Formula, activation: SampleTensor, gradient: SampleTensor) -> SampleTensor:
    """A CAM is unscaled and at the layer's own resolution: over its grid, or (sample, token)."""
    axes = activation.axes
    a, g = widened(activation.tensor), widened(gradient.tensor)
    if axes.names[0] == "fold":
        inner = axes.keeping(range(1, len(axes.names)))
        folded = class_activation_map(
            formula, SampleTensor(a.flatten(0, 1), inner), SampleTensor(g.flatten(0, 1), inner)
        )
        return SampleTensor.plain(torch.unflatten(folded.tensor, 0, a.shape[:2]), "fold", *folded.axes.names)
    dims = axes.index(*GRID, "token")
    a, g = (axes.patches(each, dims[0]) for each in (a, g))
    shape = [a.shape[dim] for dim in dims]
    a, g = (t.movedim(dims, list(range(-len(dims), 0))).flatten(-len(dims)) for t in (a, g))
    a, g = (t.reshape(len(t), -1, t.shape[-1]) for t in (a, g))
    real = activation.real_along(dims[0]) if len(dims) == 1 else None
    flat = formula(a, g, torch.ones_like(a[:, :1]) if real is None else axes.patches(real, 1)[:, None])
    if len(dims) > 1:
        return SampleTensor.plain(flat.reshape(len(flat), *shape), *(axes.names[dim - 1] for dim in dims))
    return on_grid(flat, axes) if axes.grid else on_tokens(flat, activation, dims[0])


def on_tokens(flat: Tensor, source: SampleTensor, dim: int) -> SampleTensor:
    """A map along one axis of `source`, with that axis's padding."""
    axes = Axes(("token",), True, follows=source.axes.keeping([dim - 1]).follows, over_time=source.axes.over_time)
    return SampleTensor(flat, axes, masks={1: source.masks[dim]} if dim in source.masks else {})


def on_grid(flat: Tensor, axes: Axes) -> SampleTensor:
    """A map over the patches of `axes`."""
    return SampleTensor.plain(flat.reshape(len(flat), *axes.grid or ()), *axes.grid_names)
