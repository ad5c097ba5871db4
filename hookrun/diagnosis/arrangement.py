"""Which part of a batch's tensor belongs to which sample. A sample run alone is the truth."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from hookrun.capturing.probes import Value, unwrap
from hookrun.capturing.recorder import Recorder, Wanted
from hookrun.capturing.repairs import Repairs
from hookrun.common.causes import Finding
from hookrun.common.records import Key
from hookrun.diagnosis.dry import DryRuns, ModelRaised, difference
from hookrun.diagnosis.examples import resized
from hookrun.diagnosis.meanings import Geometry, Shape
from hookrun.diagnosis.watch import Watch
from hookrun.tensors import trees
from hookrun.tensors.axes import Layout
from hookrun.tensors.batch import Batch, Sample

Values = dict[Key, Value]
# Every two examples meet in both orders, so a model that sorts its batch cannot hide it.
_ORDERS = ((2, 0, 1), (1, 0), (1, 2))

_COUPLED = Finding("samples_coupled", "A sample's values depend on the rest of its batch.")
_RANDOM = Finding("random", "Two passes give different values; these follow from the seed and the batch size.")
_REORDERED = Finding("batch_axis", "Its rows are not in the order of the samples, which were run one at a time.")
_NO_AXIS = Finding("no_batch_axis", "It has no sample axis; the samples were run one at a time, each a whole row.")
_RAGGED = Finding("ragged", "Its size differs by sample; the samples were run one at a time, and padded with zeros.")
_PADDING = Finding("samples_coupled", "Its values depend on the padding, so the samples were run one at a time.")


def output_key(path: str) -> Key:
    return Key("", 0, f"output{path}")


TARGET = Key("", 0, "target")


@dataclass
class Arranged:
    layout: Layout
    findings: list[Finding] = field(default_factory=list)
    alone: bool = False  # right only when the samples are run one at a time
    steady: bool = True  # every example gives it, in any company

    @property
    def reordered(self) -> bool:
        return _REORDERED in self.findings or _RAGGED in self.findings or not self.steady

    def has(self, cause: str) -> bool:
        return any(finding.cause == cause for finding in self.findings)


class Arrangement:
    """Runs the examples alone, in batches and at another size, and compares."""

    def __init__(
        self,
        dry: DryRuns,
        wanted: Wanted,
        repairs: Repairs,
        seen: Watch,
        geometry: Geometry,
        target: Callable[[Any, Batch], Tensor] | None,
    ) -> None:
        self._dry, self._wanted, self._repairs, self._target = dry, wanted, repairs, target
        self._seen, self._geometry, self._tolerance = seen, geometry, 10 * dry.rounding
        self.returned: list[list[tuple[str, int]]] = []  # the order of calls in each run
        self._drew = False
        examples = dry.examples
        self._singles = [values for sample in examples if (values := self._attempt([sample])) is not None]
        self.runs_alone = len(self._singles) == len(examples)
        self._batches: dict[tuple[int, ...], Values] = {}
        self.runs_batched = True
        for order in _ORDERS:
            if order != _ORDERS[-1] or self._drew or seen.data_dependent or not self.runs_alone:
                values = self._attempt([examples[index] for index in order])
                self.runs_batched &= values is not None
                self._batches |= {order: values} if values is not None else {}
        if not self.runs_batched and self.runs_alone:
            self._batches = {}
        self._first, self._again = self._twice(examples[:1] if self._singles else examples[:2])
        self._resized = self._resize() if self._singles else {}

    def values(self) -> Values:
        """One instance of every tensor that was seen, a sample's own where there is one."""
        found: Values = {}
        for values in (*self._singles, *self._batches.values()):
            found |= {key: value for key, value in values.items() if key not in found or not found[key].tensor.numel()}
        return found

    def seen_alone(self, key: Key) -> bool:
        return any(key in values for values in self._singles)

    def _take(self, samples: Sequence[Sample], into: Values) -> Values:
        recorder, batch = Recorder(self._dry.layers, self._wanted, self._repairs), self._dry.batch(samples)
        state = torch.get_rng_state()
        try:
            output = recorder.run(batch)
        finally:
            into |= recorder.values
        self._drew |= not torch.equal(state, torch.get_rng_state())
        self.returned.append(recorder.returned)
        into |= {output_key(path): unwrap(leaf).copy() for path, leaf in trees.leaves(output).items()}
        if self._target:
            into[TARGET] = Value(self._target(output, batch).detach())
        return into

    def _attempt(self, samples: Sequence[Sample]) -> Values | None:
        try:
            with self._dry.session(self._repairs.keep_graph):
                return self._take(samples, {})
        except ModelRaised:
            return None

    def _twice(self, samples: Sequence[Sample]) -> tuple[Values, Values]:
        """With no reset in between, so that a model which keeps state shows it."""
        with self._dry.session(self._repairs.keep_graph):
            return self._take(samples, {}), self._take(samples, {})

    def _resize(self) -> Values:
        """The first example at another size, as far as the model gets with it."""
        best: Values = {}
        count, target, self._target = len(self.returned), self._target, None
        for sample in resized(self._dry.examples[0]):
            values: Values = {}
            try:
                with self._dry.session(self._repairs.keep_graph):
                    best = self._take([sample], values)
                break
            except ModelRaised:
                best = max(best, values, key=len)
        self.returned, self._target = self.returned[:count], target
        return best

    def arrange(self, key: Key, example: Value) -> Arranged:
        random = key in self._first and key in self._again
        random = random and difference(self._first[key].tensor, self._again[key].tensor) > self._tolerance
        arranged = self._place(key, example, random)
        self._drew |= random
        if random and not arranged.has("random"):
            arranged.findings.append(_RANDOM)
        return arranged

    def _place(self, key: Key, example: Value, random: bool) -> Arranged:
        singles = [values[key] for values in self._singles if key in values and values[key].tensor.numel()]
        batches = {order: values[key] for order, values in self._batches.items() if key in values}
        if len(singles) < len(self._singles) or len(batches) < len(self._batches):
            return Arranged(self._described(key, Layout.guess(example.tensor)), alone=True, steady=False)
        if not batches:
            layout = self._described(key, _alone_layout(singles, []))
            return Arranged(layout, alone=True)
        fitting = [self._described(key, layout) for layout in _candidates(singles, batches)]
        if not self.runs_alone:
            return self._among_batches(key, fitting, batches)
        errors = {layout: self._error(layout, singles, batches) for layout in fitting}
        layout, error = min(errors.items(), key=lambda pair: pair[1], default=(Layout(None, 0), torch.inf))
        if error == torch.inf:
            return self._unbatchable(key, singles, list(batches.values()))
        arranged = Arranged(layout, _moved(key, layout), alone=layout.folded and self._seen.data_dependent)
        if error <= self._tolerance:
            # The same for every sample, as a learnt query is, it fits any order; but its gradients do not.
            ambiguous = sum(other <= self._tolerance for other in errors.values()) > 1
            return replace(arranged, alone=arranged.alone or ambiguous)
        if not random and self._error_when_sorted(singles, batches) <= min(self._tolerance, error / 20):
            return Arranged(layout, [_REORDERED], alone=True)
        if random or self._drew:
            coupled = self._partner_matters(layout, batches)
            return replace(arranged, findings=arranged.findings + [_COUPLED] * coupled + [_RANDOM] * (not coupled))
        if self._dry.examples[0].padding and not self._dry.layers.model.training:
            return Arranged(layout, [_PADDING], alone=True)
        return replace(arranged, findings=[*arranged.findings, _COUPLED])

    def _among_batches(self, key: Key, fitting: list[Layout], batches: dict[tuple[int, ...], Value]) -> Arranged:
        """For a model that cannot run one sample, as with batch norm on flat features in training."""
        if not fitting:
            detail = "It has no sample axis, and the model does not run on one sample at a time."
            finding = Finding("no_batch_axis", detail, "Choose a layer that depends on the input.", skips=True)
            return Arranged(Layout(None, 0), [finding])
        layout = fitting[0]
        return Arranged(layout, _moved(key, layout) + [_COUPLED] * self._partner_matters(layout, batches))

    def _unbatchable(self, key: Key, singles: list[Value], batches: list[Value]) -> Arranged:
        layout = self._described(key, _alone_layout(singles, batches))
        if len({value.tensor.shape for value in singles + batches}) == 1:
            return Arranged(self._described(key, Layout(None, layout.ndim)), [_NO_AXIS], alone=True)
        if self._dry.examples[0].padding:
            return Arranged(layout, [_NO_AXIS] if layout.axis is None else [], alone=True)
        ragged = len({value.tensor.shape for value in singles}) > 1
        return Arranged(layout, [_RAGGED if ragged else _REORDERED], alone=True)

    def _described(self, key: Key, layout: Layout) -> Layout:
        runs = [(1, values) for values in self._singles] + [(len(o), values) for o, values in self._batches.items()]
        count, value = next((n, values[key]) for n, values in runs if key in values)
        shape: Shape = tuple(layout.split(value.tensor, count).shape[1:])
        changed = self._resized.get(key) if self._singles and key in self._singles[0] else None
        other = None if changed is None else tuple(layout.split(changed.tensor, 1).shape[1:])
        alone = [tuple(layout.split(v[key].tensor, 1).shape[1:]) for v in self._singles if key in v]
        if other in (shape, None) and not self._geometry.length:  # a size that follows the data shows positions too
            other = next((size for size in alone if size != shape and 0 not in size + shape), other)
        axes = self._geometry.name_axes(shape, other, key.kind == "attention", layout.folded)
        if value.sizes is not None and len(shape) >= 1 and not self._geometry.declared_axes:  # nested or packed
            names = ("token", *["feature" if len(shape) == 2 else ""] * (len(shape) - 1))
            axes = replace(axes, names=names, positions_known=True, prefix=0, grid=None)
            axes = replace(axes, masked=(0,) if self._geometry.length else ())
        return replace(layout, row_shape=shape, axes=axes)

    def _pairs(
        self, layout: Layout, singles: list[Value], batches: dict[tuple[int, ...], Value]
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """Each sample's row in a batch, less its padding, and its row alone."""
        for order, batch in batches.items():
            for position, row in enumerate(layout.split(batch.tensor, len(order))):
                alone = layout.split(singles[order[position]].tensor, 1)[0]
                padded = range(row.ndim) if batch.sizes is not None else layout.axes.masked
                if row.ndim == alone.ndim:
                    shift = len(layout.axes.names) - row.ndim  # a lone head has no axis yet
                    row = row[tuple(slice(n if a + shift in padded else None) for a, n in enumerate(alone.shape))]
                yield row, alone

    def _error(self, layout: Layout, singles: list[Value], batches: dict[tuple[int, ...], Value]) -> float:
        return max(difference(row, alone) for row, alone in self._pairs(layout, singles, batches))

    def _error_when_sorted(self, singles: list[Value], batches: dict[tuple[int, ...], Value]) -> float:
        """Next to nothing if the batch holds the same values in another order."""
        order, batch = next(iter(batches.items()))
        ours = batch.tensor.flatten()
        theirs = torch.cat([singles[index].tensor.flatten() for index in order])
        theirs = torch.cat([theirs, theirs.new_zeros(max(len(ours) - len(theirs), 0))])
        return difference(ours.sort().values, theirs.sort().values)

    def _partner_matters(self, layout: Layout, batches: dict[tuple[int, ...], Value]) -> bool:
        """Whether a sample's row changes with its neighbour, under the same random numbers."""
        if not all(order in batches for order in _ORDERS[1:]):
            return False
        first, second = (layout.split(batches[order].tensor, 2)[0] for order in _ORDERS[1:])
        return first.shape == second.shape and difference(first, second) > self._tolerance


def _candidates(singles: list[Value], batches: dict[tuple[int, ...], Value]) -> Iterator[Layout]:
    """The layouts that the shapes allow."""
    ndim = next(iter(batches.values())).tensor.ndim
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
    if (layout.axis == 0 and not layout.folded) or (key.kind == "attention" and len(layout.row_shape) == 3):
        return []
    if layout.folded:
        return [Finding("batch_axis", f"The samples are folded into axis {layout.axis}; the fold is stored as axis 1.")]
    return [Finding("batch_axis", f"The sample is on axis {layout.axis}, which is stored as axis 0.")]
