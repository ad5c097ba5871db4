"""Maps in the shape of the input, or for text in that of its embeddings."""

import zlib
from collections.abc import Callable, Iterator
from functools import cache
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor, nn

from hookrun.tensors.axes import Axes, SampleTensor
from hookrun.tensors.batch import Batch
from hookrun.tensors.seeding import seeded

TOLERATED_ERROR = 0.05
AUTO_STEPS = (32, 64, 128, 256, 512, 1024)
_quadrature = cache(np.polynomial.legendre.leggauss)


class ModelFunction(Protocol):
    """A batch, and the model as a function of its input. `owners` says which sample each point stands in for."""

    model: nn.Module
    batch: Batch
    point: Tensor
    axes: Axes
    seed: int
    coupled: bool  # a sample's target depends on the others in its batch
    copies: int  # how many copies of the batch to run at once

    def baseline(self, choice: str | float) -> Tensor: ...
    def gradient(self, points: Tensor, owners: Tensor) -> Tensor: ...
    def target(self, points: Tensor, owners: Tensor) -> Tensor: ...
    def probability(self, points: Tensor, owners: Tensor) -> Tensor: ...


class Integral(NamedTuple):
    """Integrated gradients, with an entry for each sample."""

    attribution: Tensor
    error: Tensor  # by how much the map's sum misses the target's change from the baseline
    is_complete: Tensor  # whether that is within `TOLERATED_ERROR` of the change
    steps: Tensor


def integrated_gradients(function: ModelFunction, steps: int | str = 50, baseline: str | float = "zero") -> Integral:
    """By Gauss-Legendre quadrature (Sundararajan et al., 2017).

    Under `steps="auto"` each sample keeps the map of the fewest steps that make it complete, whatever its batch needs.
    """
    point, start = function.point, function.baseline(baseline)
    with torch.no_grad():
        low, high = (at_copies(function, function.target, ends[None])[0] for ends in (start, point))
    change, found = high - low, None
    for count in [steps] if isinstance(steps, int) else AUTO_STEPS:
        attribution = _integrate(function, start, count)
        error = attribution.reshape(len(point), -1).sum(1) - change
        is_complete = error.abs() <= TOLERATED_ERROR * change.abs() + 1e-6 * (1 + high.abs())
        tried = Integral(attribution, error, is_complete, torch.full_like(error, count))
        if found is not None:
            for new, old in zip(tried, found, strict=True):
                new[found.is_complete] = old[found.is_complete]
        found = tried
        if (found.is_complete | ~change.isfinite()).all():
            break
    assert found is not None
    return found


def _integrate(function: ModelFunction, start: Tensor, steps: int) -> Tensor:
    way = function.point - start
    nodes, weights = (way.new_tensor(part) for part in _quadrature(steps))
    shape, total = (-1, *[1] * way.ndim), torch.zeros_like(way)
    for part in parts(function, steps):
        gradients = at_copies(function, function.gradient, start + (nodes[part].reshape(shape) + 1) / 2 * way)
        total += (weights[part].reshape(shape) / 2 * gradients).sum(0)
    return total * way


def smoothgrad(function: ModelFunction, samples: int = 50, noise: float = 0.15) -> Tensor:
    """The mean gradient over noisy copies (Smilkov et al., 2017). `noise` is a fraction of each input's range."""
    point, total = function.point, torch.zeros_like(function.point)
    real = SampleTensor(point, function.axes).masked_by(function.batch.masks).real()
    flags = torch.ones_like(point, dtype=torch.bool) if real is None else real.expand_as(point)
    rows = [row[where] for row, where in zip(point, flags, strict=True)]
    generators = sample_generators(function, "smoothgrad")
    for part in parts(function, samples):
        noisy = point.repeat(part.stop - part.start, *[1] * point.ndim)
        for copy in noisy:
            for index, (row, generator) in enumerate(zip(rows, generators, strict=True)):
                draw = torch.randn(row.shape, generator=generator).to(row)
                copy[index][flags[index]] += noise * (row.max() - row.min()) * draw
        total += at_copies(function, function.gradient, noisy).sum(0)
    return total / samples


def sample_generators(function: ModelFunction, purpose: str) -> list[torch.Generator]:
    """On the CPU and by sample, so that neither the device nor the batch changes what is drawn."""
    seeds = (zlib.crc32(f"{purpose} {function.seed} {s.id}".encode(errors="replace")) for s in function.batch.samples)
    return [torch.Generator().manual_seed(seed) for seed in seeds]


def each_alone(function: ModelFunction, method: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
    """`method(points, owners)` for one sample at a time, so that what it draws follows from the sample's id alone."""
    point, maps = function.point, []
    groups = torch.arange(len(point), device=point.device).split(len(point) if function.coupled else 1)
    for owners, generator in zip(groups, sample_generators(function, "method"), strict=False):
        with seeded(generator.initial_seed(), point.device):
            maps.append(method(point[owners].detach().requires_grad_(), owners))
    return torch.cat(maps)


def parts(function: ModelFunction, count: int) -> Iterator[slice]:
    return (slice(start, min(start + function.copies, count)) for start in range(0, count, function.copies))


def at_copies(function: ModelFunction, evaluate: Callable[[Tensor, Tensor], Tensor], points: Tensor) -> Tensor:
    """`evaluate` at points of shape (copy, sample, ...)."""
    owners = torch.arange(len(function.point), device=points.device).repeat(len(points))
    return torch.unflatten(evaluate(points.flatten(0, 1), owners), 0, points.shape[:2])
