"""`reduce=` within a run, where it may be the user's own function."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from hookrun.capturing.values import pad_rows
from hookrun.common.schema import names_function
from hookrun.common.usercode import load_function
from hookrun.errors import BadInput, explain
from hookrun.runner.engine import Engine
from hookrun.tensors.axes import Axes, SampleTensor
from hookrun.tensors.batch import Sample
from hookrun.tensors.reductions import reduce_rows
from hookrun.tensors.targets import BatchView
from hookrun.tensors.words import word_means


def reduced(rows: SampleTensor, how: str, samples: Sequence[Sample], engine: Engine) -> SampleTensor:
    """The user's function gets each sample alone and without padding, so that its batch cannot change its row."""
    if how == "word":
        return word_means(rows, samples)
    if not names_function(how):
        return reduce_rows(rows, how, engine.seed)
    function = engine.setup.once(("reduce", how), lambda: load_function(how, "reduce"))
    takes_batch = _takes_batch(function)
    found = []
    for place, sample in enumerate(samples):
        given = [rows.row(place)[None].clone(), *([BatchView(engine.batch([sample]))] if takes_batch else [])]
        found.append(_call(function, given, how))
    return stacked(found, how)


def _takes_batch(function: Callable[..., Any]) -> bool:
    try:
        parameters = list(inspect.signature(function).parameters.values())
    except ValueError:  # as for torch's own functions
        return False
    return any(
        each.name == "batch" or (each.default is each.empty and each.kind < each.VAR_POSITIONAL)
        for each in parameters[1:2]
    )


def _call(function: Callable[..., Any], given: Sequence[Any], how: str) -> Tensor:
    shape = tuple(given[0].shape)
    try:
        with torch.no_grad():
            result = function(*given)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        raise BadInput(
            f"reduce={how} raised {explain(error)} on a tensor of shape {shape}. "
            "It is called as fn(tensor) or fn(tensor, batch), with the samples on axis 0."
        ) from error
    if not isinstance(result, Tensor) or result.shape[:1] != (1,) or not result.numel():
        got = f"a tensor of shape {tuple(result.shape)}" if isinstance(result, Tensor) else type(result).__name__
        raise BadInput(f"reduce={how} returned {got} for one of shape {shape}. It must keep the samples on axis 0.")
    return result[0].detach()


def stacked(rows: Sequence[Tensor], how: str) -> SampleTensor:
    """The samples' rows after `reduce=how`, padded where they differ in size."""
    if len({row.ndim for row in rows}) > 1:
        raise BadInput(f"reduce={how} must return as many axes for one sample as for another.")
    names = ("feature",) if rows[0].ndim == 1 and how != "none" else ("",) * rows[0].ndim
    if len({row.shape for row in rows}) == 1:
        return SampleTensor.plain(torch.stack(list(rows)), *names)
    padded, sizes, *_ = pad_rows(rows)
    return SampleTensor(padded, Axes(names), sizes)
