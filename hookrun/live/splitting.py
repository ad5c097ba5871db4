"""The user's arguments, cut into samples for the dry runs. The real call gets them as they are."""

import copy
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from itertools import islice, product
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence

from hookrun.capturing.layers import Layers
from hookrun.capturing.repairs import Repairs
from hookrun.diagnosis import DryRuns
from hookrun.diagnosis.dry import EXAMPLES, ModelRaised, fill_examples
from hookrun.diagnosis.inputs import find_inputs
from hookrun.runner.device import TF32_ROUNDING, uses_tf32
from hookrun.tensors import trees
from hookrun.tensors.batch import MAIN, Arguments, Batch, Sample, named_masks

_MOST_TRIES = 24


class _Cut(NamedTuple):
    """One way to cut an argument into samples."""

    rows: tuple[Tensor, ...]  # with the sample on axis 0
    rebuild: Callable[..., Any]  # the argument, from other samples' rows


def as_batch(entry: Callable[..., Any], given: Arguments, sample_axis: int) -> Batch:
    """Its samples are only counted."""
    first = _first(given, sample_axis)
    count, named = _count(first, sample_axis), _by_name(entry, given)
    masks = {name: (named[name] != 0) == flags_real for name, flags_real in _masks(named, count).items()}
    masks = dict(zip([MAIN, *[*masks][1:]], masks.values(), strict=False))
    return Batch([Sample(row, str(row)) for row in range(count)], *given, masks=masks)


def _masks(named: dict[str, Any], count: int) -> dict[str, bool]:
    """With a cache, a mask also covers positions that are not in this call, and so describes none of its tensors."""
    sizes = {
        size for name, value in named.items() if "mask" not in name for t in trees.tensors(value) for size in t.shape
    }
    fitting = {name for name, value in named.items() if isinstance(value, Tensor) and value.shape[:1] == (count,)}
    return {n: sense for n, sense in named_masks(named, ndim=2).items() if n in fitting and named[n].shape[1] in sizes}


@contextmanager
def dry_runs(layers: Layers, given: Arguments, sample_axis: int) -> Iterator[DryRuns]:
    """On the first samples, cut in the first way that the model accepts. Raises `ModelRaised` if there are none."""
    first, batch = _first(given, sample_axis), as_batch(layers.entry, given, sample_axis)
    if first is None or not len(batch):
        raise ModelRaised
    device = first.data.device
    half = torch.is_autocast_enabled(device.type) or any(
        p.is_floating_point() and p.dtype.itemsize < 4 for p in layers.model.parameters()
    )
    dry = DryRuns(
        layers,
        [],
        lambda stacked: stacked,
        device,
        rounding=1e-2 if half else TF32_ROUNDING if uses_tf32(layers.model, device) else 1e-4,
        strips=False,
    )

    def use(cuts: dict[str, _Cut]) -> None:
        dry.examples, dry.place = _examples(batch, cuts), partial(_refill, given, cuts)

    ways = list(islice(_ways(given, first, sample_axis), _MOST_TRIES))
    with dry.keeping_parameters():
        for cuts in ways if len(ways) > 1 else ():
            use(cuts)
            with suppress(ModelRaised):  # in a batch of another size, where a wrong cut shows
                dry.run(dry.examples[: 2 + (len(batch) == 2)], Repairs(), graph=torch.is_grad_enabled())
                break
        else:
            use(cuts := ways[0])
        dry.inputs = find_inputs(dry, _names(layers.entry, given, cuts, len(batch)), reads_any_marker=False)
        yield dry


def _names(entry: Callable[..., Any], given: Arguments, cuts: dict[str, _Cut], count: int) -> dict[str, str]:
    """What the user's call names each tensor of an example. A mask that the batch does not count gets no name."""
    named = _by_name(entry, given)
    known = {id(value): name for name, value in named.items() if "mask" not in name or name in _masks(named, count)}
    leaves = trees.leaves(given.flat())
    names = [known.get(id(leaves.get(path)), "") for path, cut in cuts.items() for _ in cut.rows]
    return {f".0.{number}": name for number, name in enumerate(names)}


def _first(given: Arguments, sample_axis: int) -> Tensor | PackedSequence | None:
    """The argument that says how many samples there are."""
    leaves = trees.leaves(given).values()
    return next(
        (x for x in leaves if isinstance(x, PackedSequence) or (x.ndim > sample_axis and not x.is_nested)), None
    )


def _count(leaf: Tensor | PackedSequence | None, sample_axis: int) -> int:
    if isinstance(leaf, PackedSequence):
        return int(leaf.batch_sizes[0])
    return 1 if leaf is None else leaf.shape[sample_axis]


def _by_name(entry: Callable[..., Any], given: Arguments) -> dict[str, Any]:
    try:
        names = inspect.signature(entry.forward if isinstance(entry, nn.Module) else entry).parameters
    except (TypeError, ValueError):  # a traced module has no signature
        return given.kwargs
    return dict(zip(names, given.args, strict=False)) | given.kwargs


def _ways(given: Arguments, first: Tensor | PackedSequence, sample_axis: int) -> Iterator[dict[str, _Cut]]:
    """The cuts by path, the likeliest first. An argument with no cut, such as a causal mask, is the same for all."""
    count = _count(first, sample_axis)
    choices: dict[str, list[_Cut | None]] = {}
    for path, leaf in trees.leaves(given.flat()).items():
        if isinstance(leaf, PackedSequence):
            choices[path] = [_Cut(pad_packed_sequence(leaf, batch_first=True), _pack)]
        elif not leaf.is_nested:
            axes = sorted((axis for axis, size in enumerate(leaf.shape) if size == count), key=sample_axis.__ne__)
            cuts = [_Cut((leaf.movedim(axis, 0),), partial(_move_back, axis)) for axis in axes]
            choices[path] = [cuts[0]] if leaf is first else [*cuts, None]
    for name, value in given.flat().items():
        if isinstance(value, list | tuple) and len(value) == count and all(type(n) is int for n in value):
            choices[f".{name}"] = [None, _Cut((torch.tensor(value),), Tensor.tolist)]  # such as lengths
    for chosen in product(*choices.values()):
        yield {path: cut for path, cut in zip(choices, chosen, strict=True) if cut}


def _pack(padded: Tensor, lengths: Tensor) -> PackedSequence:
    return pack_padded_sequence(padded, lengths, batch_first=True, enforce_sorted=False)


def _move_back(axis: int, rows: Tensor) -> Tensor:
    return rows.movedim(0, axis).contiguous()


def _examples(batch: Batch, cuts: dict[str, _Cut]) -> list[Sample]:
    def example(row: int) -> Sample:
        inputs = tuple(rows[row].detach() for cut in cuts.values() for rows in cut.rows)
        return Sample(row, str(row), inputs, mask=None if batch.mask is None else batch.mask[row])

    return fill_examples([example(row) for row in range(min(len(batch), EXAMPLES))])


def _refill(given: Arguments, cuts: dict[str, _Cut], stacked: Batch) -> Batch:
    """The user's arguments around other samples. The rest is copied, since the model may write to it, as to a cache."""
    rows = iter(stacked.args)
    rebuilt = {path: cut.rebuild(*islice(rows, len(cut.rows))) for path, cut in cuts.items()}
    flat = trees.map_leaves(rebuilt.get, given.flat())
    flat = {name: rebuilt.get(f".{name}", value) for name, value in flat.items()}
    flat = copy.deepcopy(flat, {id(tensor): tensor.detach().clone() for tensor in trees.tensors(flat)})
    args, kwargs = given.from_flat(flat)
    return replace(stacked, args=args, kwargs=kwargs)
