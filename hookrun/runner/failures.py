"""What to tell the user when the model raises on a sample."""

import re

from hookrun.errors import BadInput, HookrunError, RunFailed, SampleTooSmall, explain
from hookrun.runner.device import is_about_devices, is_out_of_memory
from hookrun.tensors import trees
from hookrun.tensors.batch import Arguments, Sample

_SHORT_SECONDS = 0.25  # a sound this short may not fill a model's first kernels
_MISMATCH = re.compile("shape|size|dim|channel|dtype|type|expected|argument|index out of range|match", re.IGNORECASE)


def first_failure(error: BaseException, example: Sample, where: str) -> HookrunError:
    """For the first sample, on which the model has not run at all."""
    if is_out_of_memory(error):
        return RunFailed("Out of memory in the dry runs. Ask for fewer layers, or use a smaller preprocess.size.")
    if (seconds := float(example.facts.get("seconds", 1))) < _SHORT_SECONDS and not is_about_devices(error):
        return RunFailed(
            f"On {where} the model raised {explain(error)}. At {seconds:.3g} s the clip may be too short "
            "for the model. If so, remove it from the data, or replace it."
        )
    if is_about_devices(error) or not (isinstance(error, TypeError | IndexError) or _MISMATCH.search(str(error))):
        return RunFailed(f"On {where} the model raised {explain(error)}.")
    given = Arguments(example.args, example.kwargs).flat()
    shapes = ", ".join(
        f"{'' if path == '.0' else path[1:] + ' '}{str(leaf.dtype).removeprefix('torch.')} {tuple(leaf.shape)}"
        for path, leaf in trees.leaves(given).items()
    )
    return BadInput(
        f"The model does not take {where}, which is {shapes or 'no tensor'} before the batch axis is added. "
        f"It raised {explain(error)}. Give it data of the shape and type that it expects, "
        "or set preprocess.size or dataset.shape."
    )


def sample_failure(error: BaseException, sample: Sample, smallest: Sample) -> HookrunError:
    """For a later sample. `smallest` is that of those which ran."""
    failure = f"On the sample {sample.id!r} the model raised {explain(error)}."
    if not 0 < value_count(sample) < value_count(smallest):
        return RunFailed(failure)
    if "seconds" in sample.facts:
        ours, theirs = (f"{float(each.facts['seconds']):.3g} s" for each in (sample, smallest))
        how = f"At {ours} it is shorter than the clips that ran ({theirs} or more), and may be too short"
    else:
        ours, theirs = (f"{value_count(each):,}" for each in (sample, smallest))
        how = f"With {ours} values it is smaller than the samples that ran ({theirs} or more), and may be too small"
    return SampleTooSmall(
        f"{failure} {how} for the model. First remove it from the data, or replace it: "
        "dataset.on_error=skip leaves out only what cannot be read."
    )


def value_count(sample: Sample) -> int:
    return sum(tensor.numel() for tensor in sample.inputs)
