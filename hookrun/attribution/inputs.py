"""Maps in the shape of the input, or for text in that of its embeddings."""

import zlib
from collections.abc import Callable, Iterator
from typing import Protocol

import numpy as np
import torch
from torch import Tensor, nn

from hookrun.tensors.axes import Axes
from hookrun.tensors.batch import Batch
from hookrun.tensors.seeding import seeded


class ModelFunction(Protocol):
    """A batch, and the model as a function of its input. `owners` says which sample each point stands in for."""

    model: nn.Module
    batch: Batch
    point: Tensor
    axes: Axes
    seed: int
    coupled: bool  # a sample's target depends on the others in its batch
    copies: int  # how many copies of the batch to run at once

    def gradient(self, points: Tensor, owners: Tensor) -> Tensor: ...
    def target(self, points: Tensor, owners: Tensor) -> Tensor: ...
    def probability(self, points: Tensor, owners: Tensor) -> Tensor: ...


def integrated_gradients(function: ModelFunction, steps: int = 50) -> tuple[Tensor, Tensor]:
    """From a zero baseline by Gauss-Legendre quadrature (Sundararajan et al., 2017), and the completeness error."""
    point = function.point
    nodes, weights = (point.new_tensor(part) for part in np.polynomial.legendre.leggauss(steps))
    shape, total = (-1, *[1] * point.ndim), torch.zeros_like(point)
    for part in parts(function, steps):
        gradients = at_copies(function, function.gradient, (nodes[part].reshape(shape) + 1) / 2 * point)
        total += (weights[part].reshape(shape) / 2 * gradients).sum(0)
    attribution = total * point
    with torch.no_grad():
        start, end = (at_copies(function, function.target, ends[None])[0] for ends in (torch.zeros_like(point), point))
    return attribution, attribution.reshape(len(point), -1).sum(1) - (end - start)


def smoothgrad(function: ModelFunction, samples: int = 50, noise: float = 0.15) -> Tensor:
    """The mean gradient over noisy copies (Smilkov et al., 2017). `noise` is a fraction of each input's range."""
    point, total = function.point, torch.zeros_like(function.point)
    rows = [
        row[: len(s.mask)] if s.padding and s.mask is not None else row
        for s, row in zip(function.batch.samples, point, strict=True)
    ]
    generators = sample_generators(function, "smoothgrad")
    for part in parts(function, samples):
        noisy = point.repeat(part.stop - part.start, *[1] * point.ndim)
        for copy in noisy:
            for index, (row, generator) in enumerate(zip(rows, generators, strict=True)):
                draw = torch.randn(row.shape, generator=generator).to(row)
                copy[index, : len(row)] += noise * (row.max() - row.min()) * draw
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
