"""Which part of a batch's tensor belongs to which sample. A sample run alone is the truth."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import NamedTuple

import torch
from torch import Tensor

from hookrun.capturing.forward import CallName, forward
from hookrun.capturing.repairs import Repairs
from hookrun.capturing.taps import Recorder, Wanted
from hookrun.capturing.values import Value, unwrap
from hookrun.common.causes import CAUSES, Finding
from hookrun.common.records import Key, Noted, gradient_key, with_gradients
from hookrun.diagnosis.axes import AxisNamer, Shape
from hookrun.diagnosis.dry import DryRuns, ModelRaised, difference, resized
from hookrun.diagnosis.facts import Batching, TensorFacts
from hookrun.diagnosis.ops import OpTrace, PlainRun, trace_ops
from hookrun.tensors import trees
from hookrun.tensors.axes import Layout
from hookrun.tensors.batch import Sample
from hookrun.tensors.targets import Readout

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


class SamplePlaces(NamedTuple):
    """Where the samples lie in each tensor, and whether they can share a batch."""

    tensors: dict[Key, TensorFacts]
    batching: Batching
    findings: Noted
    gradient_findings: dict[object, Noted]  # what spreads from the outputs to every gradient, by `Readout.source`
    readouts: list[Readout]  # which now know the outputs' layouts
    call_orders: set[tuple[CallName, ...]]


def find_samples(
    dry: DryRuns,
    plain: PlainRun,
    wanted: Wanted,
    repairs: Repairs,
    readouts: Sequence[Readout],
    differentiates: bool,
    declared_axes: Sequence[str],
) -> SamplePlaces:
    ops = plain.ops
    functions = {_target_key(n): r for n, r in enumerate(readouts) if callable(r.target) and differentiates}
    check = BatchAxisCheck(dry, wanted, repairs, ops, AxisNamer.of(dry, ops, declared_axes), functions)
    values = check.values()
    found = {key: check.locate(key, value) for key, value in values.items()}
    taken = {key: each for key, each in found.items() if key.layer}
    read = [
        _outputs_read(number, readout, found, values) if differentiates and readout.exists else []
        for number, readout in enumerate(readouts)
    ]
    deciding = [*taken.values(), *chain.from_iterable(read)]
    alone = not check.runs_batched or any(each.alone for each in deciding)
    batching = Batching(
        needs_batch_of_one=alone and check.accepts_batch_of_one,
        accepts_batch_of_one=check.accepts_batch_of_one,
        coupled=any(each.has("samples_coupled") for each in deciding),
        random=any(each.has("random") for each in deciding),
        data_dependent=ops.data_dependent,
        may_reorder=not alone and _may_reorder(dry, plain, repairs),
        shuffled=_shuffled(dry, ops, wanted),
    )
    if batching.needs_batch_of_one:  # a model that loops over its batch makes calls that no sample has
        taken = {key: each for key, each in taken.items() if check.seen_alone(key)}
    findings = [pair for key, each in taken.items() for pair in with_gradients([key], *each.findings)]

    layouts = {key.path: each.layout for key, each in found.items() if key.kind == "output" and not key.layer}
    placed: list[Readout] = []
    spread: dict[object, Noted] = {}
    for readout, outputs in zip(readouts, read, strict=True):
        logits = found.get(output_key(readout.logits or ""))
        if logits and logits.alone and not batching.needs_batch_of_one:
            readout = replace(readout, logits=None)  # predictions are an extra here, and not worth a batch of one
        placed.append(replace(readout, layouts=layouts))
        warnings = [finding for each in outputs for finding in each.findings if CAUSES[finding.cause].unrepeatable]
        spread[readout.source] = [(gradient_key(key), finding) for key in taken for finding in warnings]
    if (batching.coupled or batching.random) and not batching.needs_batch_of_one:
        # A run finds misplaced rows by running the samples again, unless their values then differ anyway.
        for key in (key for key in taken if key.layer in batching.shuffled):
            findings += with_gradients([key], batching.shuffled[key.layer])
    tensors = {
        key: TensorFacts(each.layout, values[key].tensor.is_floating_point(), each.steady, each.reordered)
        for key, each in taken.items()
    }
    return SamplePlaces(tensors, batching, findings, spread, placed, set(check.returned))


def _target_key(number: int) -> Key:
    return Key("", number, "target")


def _outputs_read(number: int, readout: Readout, found: dict[Key, "BatchAxis"], values: Values) -> list["BatchAxis"]:
    """The tensors that a target is taken from."""
    if callable(readout.target):
        return [found[_target_key(number)]]
    if readout.target != "sum":
        return [found[output_key(readout.logits or "")]]
    floats = [key for key in found if key.kind == "output" and values[key].tensor.is_floating_point()]
    return [replace(found[key], alone=found[key].alone or values[key].sizes is not None) for key in floats]


def _may_reorder(dry: DryRuns, plain: PlainRun, repairs: Repairs) -> bool:
    """That takes a value from each sample. A look at the batch as a whole, such as `mask.all()`, cannot do it."""
    if plain.ops.selects or not plain.ops.reads:
        return plain.ops.selects
    return trace_ops(dry, dry.examples, repairs, graph=plain.graph).reads != plain.ops.reads


def _shuffled(dry: DryRuns, ops: OpTrace, wanted: Wanted) -> dict[str, Finding]:
    detail = f"The model reorders its batch at {ops.shuffle_line}, so these rows may be in its order, not yours."
    return {layer: Finding("unsplit", detail) for layer in wanted if id(dry.layers[layer]) in ops.after_shuffle}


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
    """Runs the examples alone, in batches and at another size, and compares."""

    def __init__(
        self,
        dry: DryRuns,
        wanted: Wanted,
        repairs: Repairs,
        ops: OpTrace,
        namer: AxisNamer,
        functions: Mapping[Key, Readout],
    ) -> None:
        self._dry, self._wanted, self._repairs, self._functions = dry, wanted, repairs, functions
        self._ops, self._namer, self._tolerance = ops, namer, 10 * dry.rounding
        self.returned: list[tuple[CallName, ...]] = []  # the order of calls in each run
        self._drew = False
        examples = dry.examples
        self._singles = [values for sample in examples if (values := self._attempt([sample])) is not None]
        self.accepts_batch_of_one = len(self._singles) == len(examples)
        self._batches: dict[tuple[int, ...], Values] = {}
        self.runs_batched = True
        for order in _ORDERS:
            if order != _ORDERS[-1] or self._drew or ops.data_dependent or not self.accepts_batch_of_one:
                values = self._attempt([examples[index] for index in order])
                self.runs_batched &= values is not None
                self._batches |= {order: values} if values is not None else {}
        if not self.runs_batched and self.accepts_batch_of_one:
            self._batches = {}
        self._first, self._again = self._twice(examples[:1] if self._singles else examples[:2])
        self._resized = self._resize() if self._singles else {}

    def values(self) -> Values:
        """One instance of every tensor that was ops, a sample's own where there is one."""
        found: Values = {}
        for values in (*self._singles, *self._batches.values()):
            found |= {key: value for key, value in values.items() if key not in found or not found[key].tensor.numel()}
        return found

    def seen_alone(self, key: Key) -> bool:
        return any(key in values for values in self._singles)

    def _take(self, samples: Sequence[Sample], into: Values) -> Values:
        recorder, batch = Recorder(self._wanted, self._repairs), self._dry.batch(samples)
        state = torch.get_rng_state()
        try:
            output, returned = forward(self._dry.layers, batch, [self._repairs, recorder])
        finally:
            into |= recorder.values
        self._drew |= not torch.equal(state, torch.get_rng_state())
        self.returned.append(returned)
        into |= {output_key(path): unwrap(leaf).copy() for path, leaf in trees.leaves(output).items()}
        into |= {key: Value(readout.values(output, batch).detach()) for key, readout in self._functions.items()}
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
        count, functions, self._functions = len(self.returned), self._functions, {}
        for sample in resized(self._dry.examples[0]):
            values: Values = {}
            try:
                with self._dry.session(self._repairs.keep_graph):
                    best = self._take([sample], values)
                break
            except ModelRaised:
                best = max(best, values, key=len)
        self.returned, self._functions = self.returned[:count], functions
        return best

    def locate(self, key: Key, example: Value) -> BatchAxis:
        random = key in self._first and key in self._again
        random = random and difference(self._first[key].tensor, self._again[key].tensor) > self._tolerance
        arranged = self._place(key, example, random)
        self._drew |= random
        if random and not arranged.has("random"):
            arranged.findings.append(_RANDOM)
        return arranged

    def _place(self, key: Key, example: Value, random: bool) -> BatchAxis:
        singles = [values[key] for values in self._singles if key in values and values[key].tensor.numel()]
        batches = {order: values[key] for order, values in self._batches.items() if key in values}
        if len(singles) < len(self._singles) or len(batches) < len(self._batches):
            return BatchAxis(self._described(key, Layout.guess(example.tensor)), alone=True, steady=False)
        if not batches:
            layout = self._described(key, _alone_layout(singles, []))
            return BatchAxis(layout, alone=True)
        fitting = [self._described(key, layout) for layout in _candidates(singles, batches)]
        if not self.accepts_batch_of_one:
            return self._among_batches(key, fitting, batches)
        errors = {layout: self._error(layout, singles, batches) for layout in fitting}
        layout, error = min(errors.items(), key=lambda pair: pair[1], default=(Layout(None, 0), torch.inf))
        if error == torch.inf:
            return self._unbatchable(key, singles, list(batches.values()))
        arranged = BatchAxis(layout, _moved(key, layout), alone=layout.folded and self._ops.data_dependent)
        if error <= self._tolerance:
            # The same for every sample, as a learnt query is, it fits any order; but its gradients do not.
            ambiguous = sum(other <= self._tolerance for other in errors.values()) > 1
            return replace(arranged, alone=arranged.alone or ambiguous)
        if not random and self._error_when_sorted(singles, batches) <= min(self._tolerance, error / 20):
            return BatchAxis(layout, [_REORDERED], alone=True)
        if random or self._drew:
            coupled = self._partner_matters(layout, batches)
            return replace(arranged, findings=arranged.findings + [_COUPLED] * coupled + [_RANDOM] * (not coupled))
        if self._dry.examples[0].padding and not self._dry.layers.model.training:
            return BatchAxis(layout, [_PADDING], alone=True)
        return replace(arranged, findings=[*arranged.findings, _COUPLED])

    def _among_batches(self, key: Key, fitting: list[Layout], batches: dict[tuple[int, ...], Value]) -> BatchAxis:
        """For a model that cannot run one sample, as with batch norm on flat features in training."""
        if not fitting:
            detail = "It has no sample axis, and the model does not run on one sample at a time."
            finding = Finding("no_batch_axis", detail, "Choose a layer that depends on the input.", skips=True)
            return BatchAxis(Layout(None, 0), [finding])
        layout = fitting[0]
        return BatchAxis(layout, _moved(key, layout) + [_COUPLED] * self._partner_matters(layout, batches))

    def _unbatchable(self, key: Key, singles: list[Value], batches: list[Value]) -> BatchAxis:
        layout = self._described(key, _alone_layout(singles, batches))
        if len({value.tensor.shape for value in singles + batches}) == 1:
            return BatchAxis(self._described(key, Layout(None, layout.ndim)), [_NO_AXIS], alone=True)
        if self._dry.examples[0].padding:
            return BatchAxis(layout, [_NO_AXIS] if layout.axis is None else [], alone=True)
        ragged = len({value.tensor.shape for value in singles}) > 1
        return BatchAxis(layout, [_RAGGED if ragged else _REORDERED], alone=True)

    def _described(self, key: Key, layout: Layout) -> Layout:
        runs = [(1, values) for values in self._singles] + [(len(o), values) for o, values in self._batches.items()]
        count, value = next((n, values[key]) for n, values in runs if key in values)
        shape: Shape = tuple(layout.split(value.tensor, count).shape[1:])
        changed = self._resized.get(key) if self._singles and key in self._singles[0] else None
        other = None if changed is None else tuple(layout.split(changed.tensor, 1).shape[1:])
        alone = [tuple(layout.split(v[key].tensor, 1).shape[1:]) for v in self._singles if key in v]
        if other in (shape, None) and not self._namer.length:  # a size that follows the data shows positions too
            other = next((size for size in alone if size != shape and 0 not in size + shape), other)
        axes = self._namer.name_axes(shape, other, key.kind == "attention", layout.folded)
        if value.sizes is not None and len(shape) >= 1 and not self._namer.declared_axes:  # nested or packed
            names = ("token", *["feature" if len(shape) == 2 else ""] * (len(shape) - 1))
            axes = replace(axes, names=names, positions_known=True, prefix=0, grid=None)
            axes = replace(axes, masked=(0,) if self._namer.length else ())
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
