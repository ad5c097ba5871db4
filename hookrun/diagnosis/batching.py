"""Which part of a batch's tensor belongs to which sample. A sample run alone is the truth."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import permutations

import torch
from torch import Tensor

from hookrun.capturing.values import Value
from hookrun.common.causes import Finding
from hookrun.common.records import Key
from hookrun.diagnosis.arranging import with_added_tokens
from hookrun.diagnosis.axes import AxisNamer, Shape
from hookrun.diagnosis.by_places import ByPlaces
from hookrun.diagnosis.dry import DryRuns, difference
from hookrun.diagnosis.following import Motion
from hookrun.diagnosis.ops import OpTrace
from hookrun.diagnosis.trials import ORDERS, Together, Trials
from hookrun.diagnosis.volumes import VolumeNamer, find_volume
from hookrun.tensors.axes import Axes, Layout

Batches = dict[tuple[int, ...], Value]  # by the order of the examples in each
_BY_HEAD = ("attention", "heads")

COUPLED = Finding("samples_coupled", "A sample's values depend on the rest of its batch.")
RANDOM = Finding("random", "It depends on random numbers, which follow from the seed and the batch size.")
PADDING = Finding("padding_dependent", "Padding changes its values, so each sample was run alone, without any.")
UNREPEATABLE = Finding("unrepeatable", "Two passes differ, by something outside the model that hookrun cannot reset.")
_STATEFUL = Finding("stateful", "The model carries state from call to call, which was put back before each batch.")
_REORDERED = Finding("batch_axis", "Its rows are not in the order of the samples, which were run one at a time.")
_NO_AXIS = Finding("no_batch_axis", "It has no sample axis; the samples were run one at a time, each a whole row.")
_RAGGED = Finding("ragged", "Its size differs by sample; the samples were run one at a time, and padded with zeros.")


@dataclass
class BatchAxis:
    layout: Layout
    findings: list[Finding] = field(default_factory=list)
    alone: bool = False  # right only when the samples are run one at a time
    steady: bool = True  # every example gives it, in any company

    @property
    def reordered(self) -> bool:
        return _REORDERED in self.findings or _RAGGED in self.findings or not self.steady

    def has(self, cause: str) -> bool:
        return any(finding.cause == cause for finding in self.findings)


class BatchAxisCheck:
    """Finds the layout under which a tensor's rows in a batch are those that the samples give alone."""

    def __init__(self, dry: DryRuns, trials: Trials, ops: OpTrace, declared_axes: Sequence[str]) -> None:
        self._dry, self._trials, self._ops, self._tolerance = dry, trials, ops, 10 * dry.rounding
        self._masks_alone = [dry.batch([example]).masks for example in trials.examples]
        self._namer = AxisNamer.of(dry, ops.sizes, trials.following.grids_move, declared_axes)
        volume = find_volume(dry.examples[0], ops.sizes)
        self._volume_namer = volume and VolumeNamer(volume, dry.examples[0], ops.sizes, trials.varied)
        self._by_places = ByPlaces(trials, volume, len(dry.examples[0].inputs) == 1)

    def locate(self, key: Key, example: Value) -> BatchAxis:
        random, second_call = self._trials.is_random(key), self._trials.second_call(key)
        found = self._place(key, example, random or second_call == "unrepeatable")
        if random and not found.has("random"):
            found.findings.append(RANDOM)
        if second_call:
            found.findings.append(_STATEFUL if second_call == "stateful" else UNREPEATABLE)
        is_unmasked = found.layout.axes.follow("other", "window") and self._trials.has_padding
        return replace(found, alone=True) if is_unmasked else found

    def _place(self, key: Key, example: Value, by_chance: bool) -> BatchAxis:
        trials = self._trials
        singles = [values[key] for values in trials.singles if key in values and values[key].tensor.numel()]
        batches = {order: run.values[key] for order, run in trials.batches.items() if key in run.values}
        if len(singles) < len(trials.singles) or len(batches) < len(trials.batches):
            return BatchAxis(self._described(key, Layout.guess(example.tensor)), alone=True, steady=False)
        if not batches:
            return BatchAxis(self._described(key, _alone_layout(singles, [])), alone=True)
        fitting = [self._described(key, layout) for layout in _candidates(singles, batches)]
        if not trials.accepts_batch_of_one:
            return self._among_batches(key, fitting, batches)
        errors = {layout: self._error(key, layout, singles) for layout in fitting}
        layout, error = min(errors.items(), key=lambda pair: pair[1], default=(Layout(None, 0), torch.inf))
        if error == torch.inf:
            return self._unbatchable(key, singles, list(batches.values()))
        found = BatchAxis(layout, _moved(key, layout), alone=layout.folded and self._ops.data_dependent)
        if error <= self._tolerance:
            # The same for every sample, as a learnt query is, it fits any order; but its gradients do not.
            ambiguous = sum(other <= self._tolerance for other in errors.values()) > 1
            found = replace(found, alone=found.alone or ambiguous)
            return found if by_chance or found.alone else self._beside_unlike(key, found, singles[0])
        if self._error_when_sorted(singles, batches) <= min(self._tolerance, error / 20):
            return BatchAxis(layout, [_REORDERED], alone=True)
        if trials.has_padding and self._ops.selects and self._is_permuted(key, layout, singles):
            return BatchAxis(layout, [_REORDERED], alone=True)
        if by_chance or (trials.draws and key.kind in _BY_HEAD):
            if self._partner_matters(layout, batches):
                found.findings.append(COUPLED)
            elif not by_chance:
                found.findings.append(RANDOM)
            return found
        if trials.has_padding and self._is_right_without_padding(key, layout, singles[0]):
            return BatchAxis(layout, [PADDING], alone=True)
        return replace(found, findings=[*found.findings, COUPLED])

    def _is_right_without_padding(self, key: Key, layout: Layout, single: Value) -> bool:
        run = self._trials.without_padding
        if run is None or key not in run.values:
            return not self._dry.layers.model.training
        return self._errors_at(key, layout, run, single)[0] <= self._tolerance

    def _beside_unlike(self, key: Key, found: BatchAxis, single: Value) -> BatchAxis:
        """Like examples can hide that the model looks at its batch as a whole."""
        run = self._trials.beside_unlike
        if run is None or key not in run.values or not found.layout.fits(run.values[key].tensor, 2):
            return found
        own, other = self._errors_at(key, found.layout, run, single)
        if (
            own <= self._tolerance
            or run.values[key].tensor.shape != self._trials.batches[1, 0].values[key].tensor.shape
        ):
            return found
        if other <= self._tolerance:
            return BatchAxis(found.layout, [_REORDERED], alone=True)
        return replace(found, findings=[*found.findings, COUPLED])

    def _among_batches(self, key: Key, fitting: list[Layout], batches: Batches) -> BatchAxis:
        """For a model that cannot run one sample, as with batch norm on flat features in training."""
        if not fitting:
            detail = "It has no sample axis, and the model does not run on one sample at a time."
            finding = Finding("no_batch_axis", detail, "Choose a layer that depends on the input.", skips=True)
            return BatchAxis(Layout(None, 0), [finding])
        layout = fitting[0]
        return BatchAxis(layout, [*_moved(key, layout), *([COUPLED] if self._partner_matters(layout, batches) else [])])

    def _unbatchable(self, key: Key, singles: list[Value], batches: list[Value]) -> BatchAxis:
        layout = self._described(key, _alone_layout(singles, batches))
        if len({value.tensor.shape for value in singles + batches}) == 1:
            return BatchAxis(self._described(key, Layout(None, layout.ndim)), [_NO_AXIS], alone=True)
        if self._trials.has_padding:
            return BatchAxis(layout, [_NO_AXIS] if layout.axis is None else [], alone=True)
        ragged = len({value.tensor.shape for value in singles}) > 1
        return BatchAxis(layout, [_RAGGED if ragged else _REORDERED], alone=True)

    def _described(self, key: Key, layout: Layout) -> Layout:
        trials = self._trials
        runs = [*((1, values) for values in trials.singles), *((len(o), r.values) for o, r in trials.batches.items())]
        count, value = next((count, values[key]) for count, values in runs if key in values)
        shape: Shape = tuple(layout.split(value.tensor, count).shape[1:])

        def view(tensor: Tensor) -> Tensor:
            return layout.split(tensor, trials.count)[0]

        motion = trials.following.motion(key, view)
        if not motion.sequence and not motion.picture:  # a size that follows the data shows positions too
            sizes = [view(values[key].tensor).shape for values in trials.singles if key in values]
            sizes = [size for size in sizes if len(size) == len(shape) and 0 not in (*size, *shape)]
            if moving := [axis for axis in range(len(shape)) if any(size[axis] != shape[axis] for size in sizes)]:
                motion = replace(motion, picture=moving) if self._namer.picture else replace(motion, sequence=moving)
        axes = self._namer.name_axes(
            shape, motion, key.kind in _BY_HEAD, layout.folded, lambda at: trials.following.is_local(key, view, at)
        )
        is_declared = key.kind not in _BY_HEAD and len(self._namer.declared_axes) in (
            len(shape),
            len(shape) - layout.folded,
        )
        if self._volume_namer and not is_declared and not motion.follows:
            axes = self._volume_namer.name_axes(key, shape, view, layout.folded) or axes
        elif not is_declared and self._is_transposed(axes, shape):
            swapped = {"height": "width", "width": "height"}
            axes = replace(axes, names=tuple(swapped.get(name, name) for name in axes.names), transposed=True)
        elif self._is_sound(axes):
            axes = replace(axes, over_time=True)
            axes = axes if is_declared else with_added_tokens(axes, shape, self._ops.sizes.joins)
        if not is_declared and self._dry.examples[0].is_text and self._holds_rows(axes, layout, motion):
            axes = replace(axes, names=tuple("row" if name == "token" else name for name in axes.names))
        if key.layer:
            axes = self._by_places.mended(key, axes, shape, view, motion, layout.folded, is_declared)
        if key.kind == "heads":
            names = tuple({"query": "token", "key": "feature"}.get(name, name) for name in axes.names)
            axes = replace(axes.without_grid(), names=names)
        if value.sizes is not None and len(shape) >= 1 and not self._namer.declared_axes:  # nested or packed
            names = ("token", *["feature" if len(shape) == 2 else ""] * (len(shape) - 1))
            axes = replace(axes.without_grid(), names=names, positions_known=True)
        return replace(layout, row_shape=shape, axes=axes)

    @staticmethod
    def _holds_rows(axes: Axes, layout: Layout, motion: Motion) -> bool:
        """Whether what grows with a text is not its tokens: a row for each token and head, or those of one expert."""
        return motion.is_multiple or (layout.axis is None and not axes.follow("same", "window"))

    def _is_transposed(self, axes: Axes, shape: Shape) -> bool:
        """Whether it was made after the model turned its picture on its side, as is done to spectrograms."""
        picture, plane = self._namer.picture, tuple(shape[dim - 1] for dim in axes.index("height", "width"))
        if not picture or picture == picture[::-1] or self._ops.sizes.first_convolved[1:] != picture[::-1]:
            return False
        sides = axes.grid or plane
        return len(sides) == 2 and (sides[0] - sides[1]) * (picture[0] - picture[1]) <= 0

    def _is_sound(self, axes: Axes) -> bool:
        """Whether its tokens follow a sound, and not a decoder's text."""
        inputs = self._dry.inputs
        if not self._dry.examples[0].over_time or self._volume_namer or not inputs or not axes.index("token"):
            return False
        return len(inputs) == 1 or {each.input for each in axes.follows} == {inputs[0].name}

    def _error(self, key: Key, layout: Layout, singles: list[Value]) -> float:
        alone = [self._row(layout, single, 1, self._masks_alone[number], 0) for number, single in enumerate(singles)]
        return max(
            difference(self._row(layout, run.values[key], len(order), run.masks, position), alone[number])
            for order, run in self._trials.batches.items()
            for position, number in enumerate(order)
        )

    def _errors_at(self, key: Key, layout: Layout, pair: Together, single: Value) -> list[float]:
        """How far each row of a batch of two is from the first example alone."""
        alone = self._row(layout, single, 1, self._masks_alone[0], 0)
        if not layout.fits(pair.values[key].tensor, 2):
            return [torch.inf, torch.inf]
        return [difference(self._row(layout, pair.values[key], 2, pair.masks, position), alone) for position in (0, 1)]

    @staticmethod
    def _row(layout: Layout, value: Value, count: int, masks: Mapping[str, Tensor], position: int) -> Tensor:
        return layout.rows(value.tensor, count, masks, value.sizes).row(position)

    def _error_when_sorted(self, singles: list[Value], batches: Batches) -> float:
        """Next to nothing if the batch holds the same values in another order."""
        order, batch = next(iter(batches.items()))
        ours = batch.tensor.flatten()
        theirs = torch.cat([singles[index].tensor.flatten() for index in order])
        theirs = torch.cat([theirs, theirs.new_zeros(max(len(ours) - len(theirs), 0))])
        return difference(ours.sort().values, theirs.sort().values)

    def _is_permuted(self, key: Key, layout: Layout, singles: list[Value]) -> bool:
        """Whether each batch holds the samples' rows in some order. Values at the padding hide that from a sort."""
        alone = [self._row(layout, single, 1, self._masks_alone[number], 0) for number, single in enumerate(singles)]

        def matches(order: tuple[int, ...], run: Together, places: tuple[int, ...]) -> bool:
            moved = layout.split(run.values[key].tensor, len(order))[list(places)]
            rows = Layout(0, moved.ndim, axes=layout.axes).rows(moved, len(order), run.masks)
            return all(difference(rows.row(at), alone[number]) <= self._tolerance for at, number in enumerate(order))

        return all(
            any(matches(order, run, places) for places in permutations(range(len(order))))
            for order, run in self._trials.batches.items()
        )

    def _partner_matters(self, layout: Layout, batches: Batches) -> bool:
        """Whether a sample's row changes with its neighbour, under the same random numbers."""
        if not all(order in batches for order in ORDERS[1:]):
            return False
        first, second = (layout.split(batches[order].tensor, 2)[0] for order in ORDERS[1:])
        return first.shape == second.shape and difference(first, second) > self._tolerance


def _candidates(singles: list[Value], batches: Batches) -> Iterator[Layout]:
    """The layouts that the shapes allow."""
    first = next(iter(batches.values()))
    ndim = first.tensor.ndim
    if first.sizes is not None:  # it was nested or packed, which says where the samples are
        if all(len(value.tensor) == len(order) for order, value in batches.items()):
            yield Layout(0, ndim)
        return
    for axis in range(ndim):
        for folded, interleaved in ((False, False), (True, False), (True, True)):
            layout = Layout(axis, ndim, folded, interleaved)
            if all(layout.fits(value.tensor, len(order)) for order, value in batches.items()):
                folds = {value.tensor.shape[axis] // len(order) for order, value in batches.items()}
                if not folded or (folds != {1} and (bool(singles) or len(folds) == 1)):
                    yield layout


def _alone_layout(singles: list[Value], batches: list[Value]) -> Layout:
    """Drops the axis that is 1 for a sample alone and grows in a batch, if there is one."""
    tensor = singles[0].tensor
    for axis in range(tensor.ndim):
        alone, together = (
            [value.tensor.shape[axis : axis + 1] == (1,) for value in each] for each in (singles, batches)
        )
        if all(alone) and not (together and all(together)):
            return Layout(axis, tensor.ndim)
    return Layout(None, tensor.ndim)


def _moved(key: Key, layout: Layout) -> list[Finding]:
    if (layout.axis == 0 and not layout.folded) or (key.kind in _BY_HEAD and len(layout.row_shape) == 3):
        return []
    if layout.folded:
        return [Finding("batch_axis", f"The samples are folded into axis {layout.axis}; the fold is stored as axis 1.")]
    return [Finding("batch_axis", f"The sample is on axis {layout.axis}, which is stored as axis 0.")]
