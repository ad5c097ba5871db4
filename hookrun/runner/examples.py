"""The three samples that the dry runs use. They come from the start of the data, whatever part a shard computes."""

import re
from contextlib import closing
from dataclasses import replace
from typing import Any

from torch import Tensor

from hookrun import trees
from hookrun.batch import Sample
from hookrun.data import Samples, load_samples
from hookrun.diagnosis.arrangement import shortened
from hookrun.errors import BadInput, HookrunError, RunFailed, UnreadableSample, explain
from hookrun.runner.engine import is_out_of_memory

_COUNT, _READABLE_TO_TRY, _SEARCH = 3, 6, 1000
_MISMATCH = re.compile("shape|size|dim|channel|dtype|type|expected|argument|index out of range|match", re.IGNORECASE)


def load_examples(samples: Samples) -> list[Sample]:
    readable: list[Sample] = []
    failure, tried = None, 0
    with closing(load_samples(samples, range(min(len(samples), _SEARCH)), workers=0, ahead=0)) as loaded:
        for sample in loaded:
            if isinstance(sample, UnreadableSample):
                failure = failure or sample
                continue
            tried += 1
            if all(sample.digest != other.digest for other in readable):  # like samples would fit any layout
                readable.append(sample)
            if tried == _READABLE_TO_TRY or sum(map(readable[0].stacks_with, readable)) == _COUNT:
                break
    if not readable:
        raise BadInput(f"None of the first samples can be read. {failure}")
    return fill_examples([sample for sample in readable if sample.stacks_with(readable[0])])


def fill_examples(found: list[Sample]) -> list[Sample]:
    """Three different samples that stack, made from the first where there are too few."""
    first = found[0]
    examples = [*found, *(_rolled(first, shift) for shift in range(1, _COUNT))][:_COUNT]
    lengths = {len(sample.mask) for sample in examples if sample.mask is not None}
    if first.padding and len(lengths) == 1:  # the dry runs must see what padding does
        examples[-1] = shortened(examples[-1]) or examples[-1]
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


def model_failure(error: BaseException, example: Sample, where: str) -> HookrunError:
    """What to tell the user when the model does not run on the first sample."""
    if is_out_of_memory(error):
        return RunFailed("Out of memory in the dry runs. Ask for fewer layers, or use a smaller preprocess.size.")
    if not isinstance(error, TypeError | IndexError) and not _MISMATCH.search(str(error)):
        return RunFailed(f"On {where} the model raised {explain(error)}.")
    given: dict[Any, Any] = {**dict(enumerate(example.args)), **example.kwargs}
    shapes = ", ".join(
        f"{'' if path == '.0' else path[1:] + ' '}{str(leaf.dtype).removeprefix('torch.')} {tuple(leaf.shape)}"
        for path, leaf in trees.leaves(given).items()
    )
    return BadInput(
        f"The model does not take {where}, which is {shapes or 'no tensor'} before the batch axis is added. "
        f"It raised {explain(error)}. Give it data of the shape and type that it expects, "
        "or set preprocess.size or dataset.shape."
    )
