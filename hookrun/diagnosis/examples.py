"""The samples that the dry runs use, and the variations of them that reveal what a model does with sizes."""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from hookrun.tensors import trees
from hookrun.tensors.batch import Sample

EXAMPLES = 3


def fill_examples(found: list[Sample]) -> list[Sample]:
    """Three different samples that stack, made from the first where there are too few."""
    first = found[0]
    examples = [*found, *(_rolled(first, shift) for shift in range(1, EXAMPLES))][:EXAMPLES]
    lengths = {len(sample.mask) for sample in examples if sample.mask is not None}
    if first.padding and len(lengths) == 1:  # the dry runs must see what padding does
        examples[-1] = _shortened(examples[-1]) or examples[-1]
    return examples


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


def _shortened(sample: Sample) -> Sample | None:
    """A sequence without its last position."""
    first = next(iter(sample.inputs), torch.empty(()))
    length = len(sample.mask) if sample.mask is not None else len(first) if first.ndim == 1 else 0
    if length < 2 or (sample.mask is None and first.is_floating_point()):
        return None
    args, kwargs, mask = trees.map_tensors(
        lambda tensor: tensor[:-1] if tensor.shape[:1] == (length,) else tensor,
        (sample.args, sample.kwargs, sample.mask),
    )
    return replace(sample, args=args, kwargs=kwargs, mask=mask)


def resized(sample: Sample) -> Iterator[Sample]:
    """The sample with one axis changed: a sequence's length, a picture's height, or each axis of a series in turn."""
    if shorter := _shortened(sample):
        yield shorter
        return
    first = next(iter(sample.inputs), torch.empty(()))
    for axis in {2: (0, 1), 3: (1,)}.get(first.ndim, ()):

        def resize(tensor: Tensor, axis: int = axis) -> Tensor:
            size = first.shape[axis]
            if tensor.ndim != first.ndim or tensor.shape[axis] != size:
                return tensor
            return (
                tensor.narrow(axis, 0, size // 2)
                if size >= 64 or first.ndim == 2 < size
                else torch.cat([tensor] * 2, axis)
            )

        args, kwargs = trees.map_tensors(resize, (sample.args, sample.kwargs))
        yield replace(sample, args=args, kwargs=kwargs)
