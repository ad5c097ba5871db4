"""The examples run alone, again, in batches and at other sizes, with every tensor that was asked for."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

from torch import Tensor

from hookrun.capturing.forward import CallName, Tap, forward
from hookrun.capturing.repairs import Repairs
from hookrun.capturing.restore import ModelState
from hookrun.capturing.taps import Recorder, Wanted
from hookrun.capturing.values import Value, unwrap
from hookrun.common.records import Key, output_key
from hookrun.diagnosis.chance import RandomFlow
from hookrun.diagnosis.dry import DryRuns, ModelRaised, difference, fill_examples, unlike
from hookrun.diagnosis.following import Following, Trial
from hookrun.diagnosis.ops import OpTrace, SizeTrace
from hookrun.diagnosis.places import Places, PlaceTrace, picture_sides
from hookrun.diagnosis.volumes import find_volume
from hookrun.errors import BadInput
from hookrun.tensors import trees
from hookrun.tensors.axes import Follows
from hookrun.tensors.batch import Sample
from hookrun.tensors.inputs import collate, stripped
from hookrun.tensors.seeding import generator_states, seeded
from hookrun.tensors.targets import Readout

Values = dict[Key, Value]
# Every two examples meet in both orders, so a model that sorts its batch cannot hide it.
ORDERS = ((2, 0, 1), (1, 0), (1, 2))


class Together(NamedTuple):
    """A run of some examples in one batch."""

    values: Values
    masks: Mapping[str, Tensor]


class Trials:
    """`functions` are the targets that the user wrote, whose values count as tensors too.

    `brief` leaves out the second call, the third example and the unlike companion, unless the first call draws a
    number or leaves something in the model.
    """

    def __init__(
        self,
        dry: DryRuns,
        wanted: Wanted,
        repairs: Repairs,
        ops: OpTrace,
        functions: Mapping[Key, Readout],
        brief: bool = False,
    ) -> None:
        self._dry, self._wanted, self._repairs, self._sizes = dry, wanted, repairs, ops.sizes
        self._functions: Mapping[Key, Readout] = {}
        self._may_reverse = ops.may_reverse
        self.returned: list[tuple[CallName, ...]] = []  # the order of calls in each run
        self.draws = self.keeps_state = False
        examples, companion = dry.examples, _of_other_lengths(dry)
        self.is_brief = brief and companion is not None
        self._bare = stripped(examples[0], dry.inputs) if dry.strips else examples[0]
        self.count = 1  # how many copies of a sample stand for that sample alone
        if not (twice := self._twice(examples[:1])):
            self.count, twice = 2, self._twice([self._bare] * 2)
        self._first, self._second = twice or ({}, {})
        self.following = Following(dry.inputs, self._bare, Trial(self._first, ops.sizes, True), self.varied)
        self.output_follows = self._output_follows()
        self._functions = {key: replace(each, follows=self.output_follows) for key, each in functions.items()}

        self.examples = examples = [examples[0], companion] if self.is_brief and companion else examples
        firsts = [self._first] if self.count == 1 and not functions else []
        attempts = (self._attempt([sample]) for sample in examples[len(firsts) :])
        self.singles = [*firsts, *(values for values in attempts if values is not None)]
        self.accepts_batch_of_one = len(self.singles) == len(examples)
        self.batches: dict[tuple[int, ...], Together] = {}
        self.runs_batched = True
        for order in ORDERS[1:2] if self.is_brief else ORDERS:
            if order != ORDERS[-1] or self.draws or ops.data_dependent or not self.accepts_batch_of_one:
                together = self._together([examples[index] for index in order])
                self.runs_batched &= together is not None
                self.batches |= {order: together} if together is not None else {}
        if not self.runs_batched and self.accepts_batch_of_one:
            self.batches = {}

    def values(self) -> Values:
        """One instance of every tensor that was seen, a sample's own where there is one."""
        found: Values = {}
        for values in (*self.singles, *(together.values for together in self.batches.values())):
            found |= {key: value for key, value in values.items() if key not in found or not found[key].tensor.numel()}
        return found

    def varies(self, key: Key) -> bool:
        """Whether the tensor differs among the examples."""
        seen = [values[key].tensor for values in self.singles if key in values]
        return len(seen) < 2 or any(difference(seen[0], other) for other in seen[1:])

    def is_random(self, key: Key) -> bool:
        if not self.draws:
            return False
        flow = self._random_flow
        if key.kind == "target":
            return any(not each.layer for each in flow.keys)
        return (key.layer, key.call) in flow.attending if key.kind in ("attention", "heads") else key in flow.keys

    def second_call(self, key: Key) -> str | None:
        """`stateful` if a second call gives other values, or `unrepeatable` if it does so after a reset too."""
        limit = 10 * self._dry.rounding if self._dry.device.type != "cpu" else self._dry.rounding / 10
        if not _differs(self._first, self._second, key, limit):
            return None
        return "unrepeatable" if _differs(self._first, self._after_reset, key, limit) else "stateful"

    @cached_property
    def has_padding(self) -> bool:
        """Whether the examples have padding in a batch that they lack alone."""
        batch = collate(self._dry.examples, self._dry.inputs)
        marked = (batch.masks[each.name] for each in self._dry.inputs if each.may_strip and each.name in batch.masks)
        return self._dry.strips and not all(mask.all() for mask in marked)

    @cached_property
    def without_padding(self) -> Together | None:
        """The first example, in a batch that needs no padding."""
        return self._together(fill_examples([self._bare])[:2], functions=False)

    @cached_property
    def beside_unlike(self) -> Together | None:
        """The first example, with a companion of quite another range."""
        companion = None if self.is_brief else unlike(self._dry.examples[1])
        orders = len(self.returned)
        together = self._together([self._dry.examples[0], companion], functions=False) if companion else None
        del self.returned[orders:]
        return together

    def places(self, key: Key) -> Places | None:
        """Where in the first example's input each of the tensor's values comes from, if that is known."""
        trace, values = self._traced
        places = trace.of(values[key].tensor) if key in values else None
        return tuple(each.expand(values[key].tensor.shape) for each in places) if places else None

    @property
    def place_trace(self) -> PlaceTrace:
        return self._traced[0]

    @cached_property
    def _traced(self) -> tuple[PlaceTrace, Values]:
        dry, trace, recorder = self._dry, PlaceTrace(), Recorder(self._wanted, self._repairs)
        sides = picture_sides(dry.inputs, find_volume(dry.examples[0], self._sizes))
        if not sides and (self._may_reverse or dry.examples[0].over_time):
            sequences = ((each, *entry) for each in dry.inputs for entry in each.axes.items())
            sides = {path: [*axes] for each, path, axes in sequences if path != each.marker and len(axes) == 1}
        batch, trace.is_steered = dry.batch(dry.examples[:1] * self.count), self.draws
        trace.start(batch, sides)
        if trace.sizes:
            with suppress(ModelRaised), dry.session(self._repairs.keep_graph):
                forward(dry.layers, batch, [self._repairs, trace, recorder])
        return trace, recorder.values

    @cached_property
    def _after_reset(self) -> Values:
        return self._attempt([self._dry.examples[0] if self.count == 1 else self._bare] * self.count) or {}

    @cached_property
    def _random_flow(self) -> RandomFlow:
        with self._dry.session(self._repairs.keep_graph):
            state = ModelState(self._dry.layers.model)
            flow = RandomFlow(self._wanted, lambda: (generator_states(self._dry.device), state.generator_states()))
            forward(self._dry.layers, self._dry.batch(self._dry.examples[: self.count]), [self._repairs, flow])
        return flow

    def _output_follows(self) -> dict[str, tuple[Follows, ...]]:
        outputs = (key for key in self._first if key.kind == "output" and self._dry.inputs)
        is_needed = any(each.may_strip and each.is_marked for each in self._dry.inputs)
        return {key.path: self.following.motion(key, lambda tensor: tensor).follows for key in outputs if is_needed}

    def _take(self, samples: Sequence[Sample], into: Values, *taps: Tap, functions: bool = True) -> Values:
        recorder, batch = Recorder(self._wanted, self._repairs), self._dry.batch(samples)
        before = generator_states(self._dry.device)
        try:
            output, returned = forward(self._dry.layers, batch, [self._repairs, *taps, recorder])
        finally:
            into |= recorder.values
        self.draws |= before != generator_states(self._dry.device)
        if not taps:
            self.returned.append(returned)
        into |= {output_key(path): unwrap(leaf).copy() for path, leaf in trees.leaves(output).items()}
        for key, readout in self._functions.items() if functions else ():
            into[key] = Value(readout.values(output, batch).detach())
        return into

    def _attempt(self, samples: Sequence[Sample], functions: bool = True) -> Values | None:
        with suppress(ModelRaised), self._dry.session(self._repairs.keep_graph):
            return self._take(samples, {}, functions=functions)
        return None

    def _together(self, samples: Sequence[Sample], functions: bool = True) -> Together | None:
        values = self._attempt(samples, functions)
        return None if values is None else Together(values, self._dry.batch(samples).masks)

    def _twice(self, samples: Sequence[Sample]) -> tuple[Values, Values] | None:
        """With the same random numbers and no reset in between, so that a model which keeps state shows it."""
        dry, first = self._dry, None
        second: Values = {}
        with suppress(ModelRaised), dry.session(self._repairs.keep_graph):
            state = ModelState(dry.layers.model)
            first = self._take(samples, {})
            self.draws |= state.restore_generators()
            if self.is_brief and not (self.draws or state.restore() | dry.undo_writes(False)):
                return first, second
            if self.is_brief:  # and the state that the second call is to meet is gone
                self.is_brief = False
                return self._twice(samples)
            self.keeps_state = True  # if the second call raises
            with seeded(dry.seed, dry.device):
                self._take(samples, second)
            state.restore_generators()
            self.keeps_state = state.restore() | dry.undo_writes()
        return None if first is None else (first, second)

    def varied(self, sample: Sample) -> Trial:
        """The sample alone, as far as the model gets with it."""
        values: Values = {}
        sizes = SizeTrace()
        with suppress(ModelRaised, BadInput), self._dry.session(self._repairs.keep_graph):
            self._take([sample] * self.count, values, sizes, functions=False)
            return Trial(values, sizes, completed=True)
        return Trial(values, sizes, completed=False)


def _of_other_lengths(dry: DryRuns) -> Sample | None:
    """An example beside which the first has padding, or gives it, in every sequence."""
    first, marked = dry.examples[0], [each for each in dry.inputs if each.is_marked]
    others = reversed(dry.examples[1:])
    return next((o for o in others if all(each.real(o).sum() != each.real(first).sum() for each in marked)), None)


def _differs(ours: Values, theirs: Values, key: Key, limit: float) -> bool:
    return key in ours and key in theirs and difference(ours[key].tensor, theirs[key].tensor) > limit
