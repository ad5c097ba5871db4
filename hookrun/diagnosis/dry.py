"""Runs of the model on a few examples that leave no trace, and ways to compare them."""

import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeVar

import torch
from torch import Tensor

from hookrun.capturing.hooks import hook_variables
from hookrun.capturing.layers import Layers
from hookrun.capturing.modes import SeeThroughMode
from hookrun.capturing.probes import unwrap
from hookrun.capturing.recorder import Recorder
from hookrun.capturing.state import contents_kept, patched, preserved, undoing_writes
from hookrun.errors import HookrunError
from hookrun.tensors import trees
from hookrun.tensors.batch import Batch, Sample, collate
from hookrun.tensors.seeding import seeded

T = TypeVar("T")


class ModelRaised(Exception):
    """The model failed in a dry run. What it raised is the `__cause__`."""


@dataclass
class DryRuns:
    layers: Layers
    examples: list[Sample]  # three, which stack
    place: Callable[[Batch], Batch]  # onto the model's device, in its precision
    device: torch.device
    seed: int = 0
    rounding: float = 1e-4  # the relative difference that arithmetic in another order can make
    _undo_writes: Callable[[], None] = field(default_factory=lambda: lambda: None, init=False)

    @contextmanager
    def keeping_parameters(self) -> Iterator[None]:
        """Each session within the block starts from the parameters' present values, and so does what follows it."""
        with undoing_writes(self.layers.model) as undo, patched(self, "_undo_writes", undo):
            yield

    @cached_property
    def _hook_variables(self) -> list[object]:
        return hook_variables(self.layers)

    def batch(self, samples: Sequence[Sample]) -> Batch:
        return self.place(collate(samples))

    @contextmanager
    def session(self, graph: bool, frozen: bool = False) -> Iterator[None]:
        model = self.layers.model
        with (
            preserved(model),
            contents_kept(self._hook_variables),
            seeded(self.seed, self.device),
            warnings.catch_warnings(action="ignore"),
        ):
            for parameter in model.parameters() if frozen else ():
                parameter.requires_grad_(False)
            try:
                with torch.inference_mode(False), torch.set_grad_enabled(graph):
                    yield
            except (HookrunError, ModelRaised):
                raise
            except Exception as error:
                raise ModelRaised from error
            finally:
                self._undo_writes()

    def run(self, recorder: Recorder, samples: Sequence[Sample], *modes: SeeThroughMode, graph: bool = False) -> Any:
        with self.session(graph or recorder.repairs.keep_graph):
            return recorder.run(self.batch(samples), *modes)

    def moved(self, output: Any, reference: Any, samples: Sequence[Sample]) -> float:
        """How far an output is from the reference, or 0 within rounding. Padded positions do not count."""
        mask = self.batch(samples).mask if samples[0].mask is not None else None
        ours, theirs = (_real_values(value, mask) for value in (output, reference))
        distance = max((difference(ours[path], theirs[path]) for path in ours.keys() & theirs.keys()), default=0.0)
        return distance if distance > self.rounding else 0.0


def _real_values(output: Any, mask: Tensor | None) -> dict[str, Tensor]:
    values = {path: unwrap(leaf).copy().tensor for path, leaf in trees.leaves(output).items()}
    return {path: t[mask] if mask is not None and t.shape[:2] == mask.shape else t for path, t in values.items()}


def difference(ours: Tensor, theirs: Tensor) -> float:
    """The norm of the difference, relative to the larger norm. Infinite if the shapes differ."""
    if ours.shape != theirs.shape:
        return math.inf
    if ours.dtype == theirs.dtype and torch.equal(ours, theirs):
        return 0.0
    if ours.dtype == theirs.dtype == torch.float32:
        scale = float(ours.norm())
        if 1e-15 < scale < 1e15 and math.isfinite(error := float((ours - theirs).norm())):
            return error / max(scale, error)
    ours, theirs = (tensor.detach().cpu().double() for tensor in (ours, theirs))
    if not torch.equal(ours.isfinite(), theirs.isfinite()):
        return math.inf
    ours, theirs = (tensor.nan_to_num(0, 0, 0).clamp(-1e100, 1e100) for tensor in (ours, theirs))
    return float((ours - theirs).norm() / max(ours.norm(), theirs.norm(), 1e-300))


def culprits(suspects: Sequence[T], fails: Callable[[Sequence[T]], bool]) -> list[T]:
    """The suspects that fail on their own, found by halving."""
    if not suspects or not fails(suspects):
        return []
    if len(suspects) == 1:
        return list(suspects)
    half = len(suspects) // 2
    return culprits(suspects[:half], fails) + culprits(suspects[half:], fails)
