"""Which of the model's arguments are sequences or pictures, which grow together, and what marks their padding."""

import inspect
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import chain, combinations, islice, product
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_hook

from hookrun.capturing.repairs import Repairs
from hookrun.capturing.values import unwrap
from hookrun.diagnosis.dry import DryRuns, ModelRaised, difference
from hookrun.errors import BadInput
from hookrun.tensors import trees
from hookrun.tensors.batch import MAIN, Sample, named_masks, rows_axis
from hookrun.tensors.inputs import Input, Marks, stripped

_MOST_TRIES = 12
_WAYS = tuple(product((1, 2), (False, True)))  # to run a sample: how many copies of it, and whether with a graph
_MOST_SOUND_CHANNELS = 8
_SHORTEST_SIGNAL = 64  # a vector of fewer floats is taken for features


def argument_names(model: nn.Module, sample: Sample) -> dict[str, str]:
    """By path: the parameter of `forward` that each tensor goes to, or its key within that argument."""
    try:
        parameters = list(inspect.signature(model.forward).parameters)
    except (TypeError, ValueError):  # a traced module has no signature
        parameters = []
    positional = {f".0.{number}": name for number, name in enumerate(parameters)}
    return {path: positional.get(path, path.rpartition(".")[2]) for path in sample.by_path}


def find_inputs(dry: DryRuns, names: Mapping[str, str], reads_any_marker: bool = True) -> tuple[Input, ...]:
    """The marked sequences first, and the main one first of all.

    A name says where to look, and runs of the model decide. Lengths and bare masks count only if `reads_any_marker`.
    """
    if dry.examples[0].is_batch:
        return ()
    search = _Search(replace(dry, inputs=()), names)
    example = dry.examples[0]
    tensors = example.by_path
    paths = {name: path for path, name in names.items()}
    for name, flags_real in named_masks({name: tensors[path] for name, path in paths.items()}, ndim=1).items():
        search.add_marked(paths[name], "real" if flags_real else "padding")
    for path in tensors if reads_any_marker else ():
        search.add_if_marker(path)
    for path in tensors:
        search.add_unmarked(path)
    return tuple(search.found)


def with_padding(examples: Sequence[Sample], inputs: Sequence[Input]) -> list[Sample]:
    """The examples, the last with some padding in each marked input that has none, for the dry runs to see."""
    last = examples[-1]
    for each in (each for each in inputs if each.is_marked):
        real = [each.real(example) for example in examples]
        if (size := len(real[-1])) < 2 or any(len(flags) != size or not flags.all() for flags in real):
            continue
        kept = size - max(size // 4, 1)
        if last.padding and any(path.removeprefix(".1.") in last.padding for path in each.axes):
            last = each.resized(last, kept)
        elif each.marker:  # the last position stays real, as it may be a token that the model looks for
            order = torch.cat([torch.arange(kept - 1), torch.tensor([size - 1]), torch.arange(kept - 1, size - 1)])
            last = each.marked(each.take(last, order), torch.arange(size) < kept)
    return [*examples[:-1], last]


class _Search:
    def __init__(self, dry: DryRuns, names: Mapping[str, str]) -> None:
        self._dry, self._names, self._example = dry, names, dry.examples[0]
        self._tensors = self._example.by_path
        self._masks = {path for path, name in names.items() if "mask" in name}
        self.found: list[Input] = []
        self._way: tuple[int, bool] | None = None

    def add_marked(self, marker: str, marks: Marks) -> None:
        if marker in self._free() and (ways := list(self._ways(marker, marks))):
            self._add(ways)

    def add_if_marker(self, path: str) -> None:
        """Lengths or flags are a marker if the model ignores the content that they leave out."""
        if path not in self._free() or len(self._tensors) < 2:
            return
        values = [example.by_path[path] for example in self._dry.examples]
        senses: list[Marks] = []
        if values[0].numel() == 1 and not values[0].is_floating_point() and all(value > 0 for value in values):
            senses = ["length"]
        elif all(map(is_flags, values)):
            senses = ["real", "padding"]
        options = [list(self._ways(path, marks)) for marks in senses]
        options = [[way for way in ways if self._has_one_span(way)] for ways in options]
        for ways in options:
            for way in (way for way in ways if len(way.axes.keys() - {path}) == 1):
                if self._ignores_padding(way):
                    return self._add([other for other in ways if way.axes.items() <= other.axes.items()])
        if senses == ["length"] and "len" in self._names[path].lower() and options[0]:
            self._add(options[0])

    def add_unmarked(self, path: str) -> None:
        tensor, example = self._tensors[path], self._example
        if path not in self._free() or not isinstance(tensor, Tensor) or (path in self._masks and self.found):
            return
        is_sequence = example.mask is not None and not self.found and tensor.shape[:1] == example.mask.shape
        name = MAIN if is_sequence and tensor is not example.picture else path
        if tensor.ndim == 3 and name != MAIN:
            axis = rows_axis(tensor)
            alike = {p: (axis,) for p in self._free() if self._tensors[p].shape[axis:][:2] == tensor.shape[axis:][:2]}
            masks = {p: (0,) for p in self._free() if self._tensors[p].shape == tensor.shape[axis:][:2]}
            self.found.append(Input(name, {path: (axis,)} | alike | masks, is_picture=True))
            return
        is_features = tensor.ndim == 1 and tensor.is_floating_point() and len(tensor) < _SHORTEST_SIGNAL
        if name == MAIN or (tensor.ndim in (1, 2) and not is_features):
            most_channels = _MOST_SOUND_CHANNELS if example.over_time else 1  # of which a model may take any number
            longer = [axis for axis, size in enumerate(tensor.shape) if size > most_channels]
            axes = [0] if name == MAIN else longer or range(tensor.ndim)
            ways = [[Input(name, members) for members in self._groups(path, axis, {})] for axis in axes]
            best = [self._best(each) for each in ways]
            way, (ran, progress) = max(best, key=lambda pair: pair[1])
            if len(best) == 2 and all(outcome[0] for _, outcome in best):  # such as a spectrogram
                self.found.append(replace(best[0][0], is_picture=True))
            elif ran or name == MAIN or (progress and tensor.ndim == 2):
                self.found.append(replace(way, may_strip=ran))

    def _free(self) -> list[str]:
        taken = {path for each in self.found for path in (*each.axes, each.marker)}
        return [path for path in self._tensors if path not in taken]

    def _add(self, ways: Sequence[Input]) -> None:
        way, (ran, _) = self._best(ways)
        way = replace(way, name=way.name if self.found else MAIN, may_strip=ran)
        bare = [stripped(example, [way]) for example in self._dry.examples]
        changed = (ours for ours, stored in zip(bare, self._dry.examples, strict=True) if ours is not stored)
        self.found.append(replace(way, may_strip=ran and all(self._run(each)[0] is not None for each in changed)))

    def _ways(self, marker: str, marks: Marks) -> Iterator[Input]:
        """The groups of tensors that the marker may belong to, the likeliest first."""
        flags, name = self._tensors[marker], self._names[marker]
        own = {} if marks == "length" else {marker: (0,)}
        prefix = name.partition("_")[0] if name.count("_") > 1 or marks == "length" else ""

        def sizes_fit(path: str) -> list[int]:
            tensor = self._tensors[path]
            if marks != "length":
                return [axis for axis, size in enumerate(tensor.shape) if size == len(flags)]
            if tensor.ndim > 2 and "len" not in name.lower():
                return []
            pairs = [(e.by_path[path].shape, int(e.by_path[marker])) for e in self._dry.examples]
            return [axis for axis in range(tensor.ndim) if all(1 < shape[axis] >= length for shape, length in pairs)]

        def kinship(path: str) -> tuple[bool, ...]:
            other = self._names[path]
            is_akin = other.startswith(prefix) if prefix else not other.startswith(("decoder", "tgt"))
            return not is_akin, other != "input_ids", self._tensors[path] is self._example.picture

        candidates = [path for path in self._free() if path != marker and path not in self._masks and sizes_fit(path)]
        if first := min(candidates, key=kinship, default=None):
            groups = (self._groups(first, axis, own, marker) for axis in sizes_fit(first))
            for members in sorted(chain.from_iterable(groups), key=len):
                yield Input(name, members, marker=marker, marks=marks)

    def _groups(
        self, first: str, axis: int, own: Mapping[str, tuple[int, ...]], marker: str = ""
    ) -> Iterator[dict[str, tuple[int, ...]]]:
        """`first` with ever more of the other tensors that have an axis of its length."""
        size, choices = self._tensors[first].shape[axis], {}
        for path in (path for path in self._free() if path not in (first, marker)):
            axes = tuple(axis for axis, other in enumerate(self._tensors[path].shape) if other == size)
            if axes:
                choices[path] = list(dict.fromkeys([*((each,) for each in axes), axes]))
        subsets = chain.from_iterable(combinations(choices, count) for count in range(len(choices) + 1))
        groups = (dict(zip(some, axes, strict=True)) for some in subsets for axes in product(*map(choices.get, some)))  # type: ignore[arg-type]
        for others in chain(
            islice(groups, _MOST_TRIES), [{path: found[0] for path, found in choices.items()}][: len(choices) > 3]
        ):
            yield {first: (axis,), **own, **others}

    def _best(self, ways: Sequence[Input]) -> tuple[Input, tuple[bool, int]]:
        """The first that the model takes at another length, or else the one with which it gets furthest."""
        best = ways[0], (False, 0)
        for way in ways:
            size = way.size(self._example)
            whole = way.marked(self._example, torch.ones(size, dtype=torch.bool))
            for other in (size - 1, size + 1) if size > 2 else (size + 1,):
                output, progress = self._run(way.resized(whole, other))
                if output is not None:
                    return way, (True, progress)
                best = max(best, (way, (False, progress)), key=lambda pair: pair[1])
        return best

    def _has_one_span(self, way: Input) -> bool:
        """Flags with gaps mark something else than padding, such as missing values."""
        return all(way.real(each).sum() + sum(way.margins(each)) == way.size(each) for each in self._dry.examples)

    def _ignores_padding(self, way: Input) -> bool:
        size = way.size(self._example)
        half = max(size // 2, 1)
        sides = [(slice(half), slice(half, None))]
        if way.marks != "length":  # a causal model ignores what follows anyway
            sides.append((slice(half, None), slice(half)))
        for kept, left_out in sides:
            real = torch.zeros(size, dtype=torch.bool)
            real[kept] = True
            samples = [way.marked(self._example, flags) for flags in (real, torch.ones_like(real))]
            outputs = [self._run(each)[0] for s in samples for each in (s, way.disturbed(s, left_out))]
            if any(output is None for output in outputs):
                continue
            for positions in (slice(None), kept):
                if not _differ(outputs[:2], size, positions) and _differ(outputs[2:], size, positions):
                    return True
        return False

    def _run(self, sample: Sample) -> tuple[dict[str, Tensor] | None, int]:
        """The output, or None if the model raised, and how many of its modules returned."""
        output, progress = self._run_in(sample, *self._way or _WAYS[0])
        if output is None and self._way is None:  # the model may not take the example in that way either
            ways = (way for way in _WAYS if self._run_in(self._example, *way)[0] is not None)
            self._way = next(ways, _WAYS[0])
            return (output, progress) if self._way == _WAYS[0] else self._run(sample)
        self._way = self._way or _WAYS[0]
        return output, progress

    def _run_in(self, sample: Sample, count: int, graph: bool) -> tuple[dict[str, Tensor] | None, int]:
        returned: list[None] = []
        with register_module_forward_hook(lambda *_: returned.append(None)), suppress(ModelRaised, BadInput):
            output = self._dry.run([sample] * count, Repairs(), graph=graph).output
            return {path: unwrap(leaf).copy().tensor for path, leaf in trees.leaves(output).items()}, len(returned)
        return None, len(returned)


def is_flags(tensor: Tensor) -> bool:
    return tensor.ndim == 1 and len(tensor) > 1 and bool(((tensor == 0) | (tensor == 1)).all())


def _differ(pair: Sequence[Any], size: int, positions: slice) -> bool:
    """Whether two outputs differ, at these positions of any axis of that size."""
    ours, theirs = pair

    def part(tensor: Tensor) -> Tensor:
        return tensor[tuple(positions if other == size else slice(None) for other in tensor.shape)]

    return ours.keys() != theirs.keys() or any(difference(part(ours[p]), part(theirs[p])) > 1e-6 for p in ours)
