"""What the dry runs are asked, and what they answer."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from hookrun.capturing.recorder import Wanted
from hookrun.capturing.repairs import Repairs
from hookrun.common.causes import Finding
from hookrun.common.records import Findings, Key, value_key
from hookrun.common.schema import Modes
from hookrun.tensors.axes import Layout
from hookrun.tensors.targets import Readout, Target


@dataclass
class Question:
    wanted: Wanted
    modes: Modes
    target: Target
    has_logits: bool | None = None  # as the model's source declares
    axes: Sequence[str] = ()
    sum_if_no_logits: bool = False


@dataclass
class Diagnosis:
    repairs: Repairs
    readout: Readout
    examined: bool = True  # False where the model could not be run on parts of the user's batch

    # The tensors asked for. All but `findings` and `only_alone` go by `value_key`.
    findings: Findings = field(default_factory=dict)  # has every one of them, each layer's in their own order
    layouts: dict[Key, Layout] = field(default_factory=dict)
    floats: set[Key] = field(default_factory=set)
    unsteady: set[Key] = field(default_factory=set)  # what some examples give and others do not
    only_alone: set[Key] = field(default_factory=set)  # what is in the samples' order only when they run alone

    # How a pass must run.
    needs_graph: bool = False
    returned: list[tuple[str, int]] = field(default_factory=list)  # the calls, in the order in which they end
    stop_after: tuple[str, int] | None = None  # the call after which nothing asked for happens

    # Whether samples can share a batch.
    alone: bool = False  # they must be run one at a time
    runs_alone: bool = True  # False for batch norm on flat features in training, which needs two
    coupled: bool = False
    random: bool = False
    data_dependent: bool = False  # a later batch may differ from the dry runs in ways that shapes do not show
    may_reorder: bool = False  # and may even have its samples in another order
    shuffled: dict[str, Finding] = field(default_factory=dict)  # the layers that run after the model reorders it

    # What else was seen of the model and the examples.
    picture: tuple[int, ...] | None = None  # the examples' height and width
    input_shapes: list[Any] = field(default_factory=list)  # the first example's
    outputs: int = 1  # how many tensors the model returns
    classes: int | None = None
    masks: bool = False  # the model treats some positions as padding
    attends: list[str] = field(default_factory=list)  # the layers that call a fused attention kernel themselves
    largest_bytes: int = 0  # of any tensor that the model makes, for each sample

    def layout(self, key: Key) -> Layout | None:
        return self.layouts.get(value_key(key))
