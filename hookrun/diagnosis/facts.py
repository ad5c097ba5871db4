"""What the dry runs are asked, and what they answer. Nothing edits an answer once it is made."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from hookrun.capturing.forward import CallName
from hookrun.capturing.repairs import Repairs
from hookrun.capturing.taps import Wanted
from hookrun.common.causes import Finding
from hookrun.common.records import Findings, Key, by_layer_and_kind, value_key
from hookrun.common.schema import Modes
from hookrun.tensors.axes import Layout
from hookrun.tensors.inputs import Volume
from hookrun.tensors.targets import Readout, Target


@dataclass(frozen=True)
class DiagnosisRequest:
    wanted: Wanted
    modes: Modes
    targets: Sequence[Target]
    has_logits: bool | None = None  # as the model's source declares
    axes: Sequence[str] = ()  # as the user declares
    sum_if_no_logits: bool = False
    stores_target: bool = False  # also where no gradient is taken
    keeps_batch: bool = False  # the user chose the batch, so samples that it couples stay together
    brief: bool = False  # two examples serve where nothing is amiss, since passes are dear and the audit will follow


@dataclass(frozen=True)
class TensorFacts:
    """What holds for one tensor and for its gradient."""

    layout: Layout
    is_float: bool
    steady: bool  # every example gives it, in any company
    reordered: bool  # its rows are in the samples' order only when they run alone
    varies: bool  # it differs from one example to another


@dataclass(frozen=True)
class Batching:
    """Whether samples can share a batch."""

    needs_batch_of_one: bool = False
    accepts_batch_of_one: bool = True  # False for batch norm on flat features in training, which needs two
    coupled: bool = False  # a sample's values depend on its companions
    random: bool = False
    draws: bool = False  # the model draws random numbers, if only to leave them unused
    keeps_state: bool = False  # a call leaves the model's attributes, buffers or parameters changed
    unrepeatable_output: bool = False  # no sample alone gives the model's output again
    data_dependent: bool = False  # a later batch may differ from the dry runs in ways that shapes do not show
    may_reorder: bool = False  # and may even have its samples in another order
    shuffled: Mapping[str, Finding] = field(default_factory=dict)  # the layers that run after the model reorders it


@dataclass(frozen=True)
class TargetFacts:
    """The verdicts under one target."""

    readout: Readout
    findings: Mapping[Key, Sequence[Finding]] = field(default_factory=dict)  # of every tensor asked for, in order
    needs_graph: bool = False  # some gradient can be taken
    failing: frozenset[Key] = frozenset()  # gradients that the backward pass raises on the way to
    classes: int | None = None

    def findings_at(self, layer: str, kind: str) -> Findings:
        return {key: [*self.findings[key]] for key in self._keys.get((layer, kind), ())}

    @cached_property
    def _keys(self) -> dict[tuple[str | None, str], list[Key]]:
        return by_layer_and_kind(self.findings)


@dataclass(frozen=True)
class ModelFacts:
    """What else was seen of the model and the examples."""

    picture: tuple[int, ...] | None = None  # the examples' height and width
    volume: Volume | None = None
    input_shapes: tuple[tuple[int, ...], ...] = ()  # those of the first example alone
    outputs: int = 1  # how many tensors the model returns
    masks_unmarked: bool = False  # it treats some positions as padding, and no input says which
    leads_with_summary: bool = False  # every text starts with one token, whose values depend on the rest
    has_fast_path: bool = False  # torch's own for attention, which a tap on operations would close
    attends: tuple[str, ...] = ()  # the layers that call a fused attention kernel themselves
    last_leaf: str | None = None  # the last layer to run that has none within it, such as a language model's head
    largest_bytes: int = 0  # of any tensor that it makes, for each sample


@dataclass(frozen=True)
class Diagnosis:
    repairs: Repairs
    targets: tuple[TargetFacts, ...]  # in the request's order
    tensors: Mapping[Key, TensorFacts] = field(default_factory=dict)  # those that the examples gave, gradients aside
    batching: Batching = field(default_factory=Batching)
    model: ModelFacts = field(default_factory=ModelFacts)
    returned: tuple[CallName, ...] = ()  # the calls to the layers asked for, in the order in which they end
    stop_after: CallName | None = None  # the call after which none of those layers runs
    stores_target: bool = False  # it is read even where no gradient is taken
    examined: bool = True  # False where the model could not be run on parts of the user's batch

    @property
    def needs_graph(self) -> bool:
        return any(target.needs_graph for target in self.targets)

    def layout(self, key: Key) -> Layout | None:
        facts = self.tensors.get(value_key(key))
        return facts.layout if facts else None

    def keys(self, layer: str | None, kind: str) -> list[Key]:
        """The tensors of one kind that the examples gave at a layer."""
        return self._keys.get((layer, kind), [])

    @cached_property
    def _keys(self) -> dict[tuple[str | None, str], list[Key]]:
        return by_layer_and_kind(self.tensors)
