"""Runs of the model on a few examples that leave no trace, and ways to compare them."""

import math
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, TypeVar

import torch
from torch import Tensor

from hookrun.capturing.forward import ForwardResult, Tap, forward
from hookrun.capturing.hooks import hook_variables
from hookrun.capturing.layers import Layers
from hookrun.capturing.repairs import Repairs
from hookrun.capturing.restore import contents_kept, patched, preserved, undoing_writes
from hookrun.capturing.values import unwrap
from hookrun.common.causes import Finding
from hookrun.common.records import Key, Noted, with_gradients
from hookrun.errors import HookrunError
from hookrun.tensors import trees
from hookrun.tensors.batch import Batch, Sample
from hookrun.tensors.inputs import Input, collate
from hookrun.tensors.seeding import seeded

T = TypeVar("T")


class ModelRaised(Exception):
    """The model failed in a dry run. What it raised is the `__cause__`."""


@dataclass
class DryRuns:
    """The model with the examples that it is examined on."""

    layers: Layers
    examples: list[Sample]  # three, which stack
    place: Callable[[Batch], Batch]  # onto the model's device, in its precision
    device: torch.device
    seed: int = 0
    rounding: float = 1e-4  # the relative difference that arithmetic in another order can make
    inputs: Sequence[Input] = ()
    strips: bool = True  # a sample alone is run without its padding
    undo_writes: Callable[..., bool] = bool  # puts the parameters back, and says whether any had changed

    @contextmanager
    def keeping_parameters(self) -> Iterator[None]:
        """Each session within the block starts from the parameters' present values, and so does what follows it."""
        try:
            with undoing_writes(self.layers.model) as undo, patched(self, "undo_writes", undo):
                yield
        finally:
            vars(self).pop("_first_output", None)  # which lies on the device

    @cached_property
    def hook_variables(self) -> list[object]:
        return hook_variables(self.layers)

    def batch(self, samples: Sequence[Sample]) -> Batch:
        return self.place(collate(samples, self.inputs, self.strips))

    @contextmanager
    def session(self, graph: bool, frozen: bool = False) -> Iterator[None]:
        """A seeded block after which the model is as it was. What the model raises in it becomes `ModelRaised`."""
        model = self.layers.model
        with (
            preserved(model),
            contents_kept(self.hook_variables),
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
                self.undo_writes(False)

    def run(self, samples: Sequence[Sample], repairs: Repairs, *taps: Tap, graph: bool = False) -> ForwardResult:
        """One pass in a session of its own."""
        with self.session(graph or repairs.keep_graph):
            return forward(self.layers, self.batch(samples), [repairs, *taps])

    def as_it_came(self, samples: Sequence[Sample]) -> Any:
        """The output with no tap, no repair and no graph. That of the first example alone is made once."""
        if len(samples) == 1 and samples[0] is self.examples[0]:
            return self._first_output
        return self.run(samples, Repairs()).output

    @cached_property
    def _first_output(self) -> Any:
        return trees.map_tensors(Tensor.clone, self.run(self.examples[:1], Repairs()).output)

    def moved(self, output: Any, reference: Any, samples: Sequence[Sample]) -> float:
        """How far an output is from the reference, or 0 within rounding. Padded positions do not count."""
        masks = collate(samples, self.inputs, self.strips).masks.values()
        ours, theirs = (_real_values(value, masks) for value in (output, reference))
        distance = max((difference(ours[path], theirs[path]) for path in ours.keys() & theirs.keys()), default=0.0)
        return distance if distance > self.rounding else 0.0


def output_moved(keys: Iterable[Key], distance: float) -> Noted:
    """The warning for these tensors, if recording them moves the model's output by what `DryRuns.moved` gave."""
    detail = f"Recording it moves the model's output by {distance:.1e} of its norm, which is beyond rounding."
    return with_gradients(keys, Finding("output_moved", detail, "modes.fast_path=true")) if distance else []


def _real_values(output: Any, masks: Iterable[Tensor]) -> dict[str, Tensor]:
    values = {path: unwrap(leaf).copy().tensor for path, leaf in trees.leaves(output).items()}
    for mask in masks:
        values = {path: t[mask.to(t.device)] if t.shape[:2] == mask.shape else t for path, t in values.items()}
    return values


def difference(ours: Tensor, theirs: Tensor) -> float:
    """The norm of the difference, relative to the larger norm. Infinite if the shapes differ."""
    if ours.shape != theirs.shape:
        return math.inf
    theirs = theirs.to(ours.device)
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


EXAMPLES = 3


def fill_examples(found: list[Sample]) -> list[Sample]:
    """Three different samples that stack, made from the first where there are too few."""
    first = found[0]
    return [*found, *(_rolled(first, shift) for shift in range(1, EXAMPLES))][:EXAMPLES]


def _rolled(sample: Sample, shift: int) -> Sample:
    """Masks and token ids stay as they are, unless there is nothing else to vary."""
    inputs = sample.inputs
    varied = [tensor for tensor in inputs if tensor.is_floating_point()][:1] or inputs[:1]

    def roll(tensor: Tensor) -> Tensor:
        if not any(tensor is each for each in varied) or not tensor.ndim:
            return tensor
        rolled = tensor.roll(shift * max(tensor.shape[-1] // 3, 1), -1)
        return rolled + 0.1 * shift if tensor.is_floating_point() and rolled.equal(tensor) else rolled

    args, kwargs = trees.map_tensors(roll, (sample.args, sample.kwargs))
    return replace(sample, args=args, kwargs=kwargs)


def unlike(sample: Sample) -> Sample | None:
    """A companion far outside the sample's range, which shows a model that looks at its batch as a whole."""
    floats = [tensor for tensor in sample.inputs if tensor.is_floating_point() and len(tensor.unique()) > 2]
    args, kwargs = trees.map_tensors(
        lambda tensor: tensor * 300 - tensor.mean() * 100 if any(tensor is each for each in floats) else tensor,
        (sample.args, sample.kwargs),
    )
    return replace(sample, args=args, kwargs=kwargs) if floats else None
