"""What a pass gave for one batch, from which the outputs are computed."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

from torch import Tensor

from hookrun.capturing.forward import Tap
from hookrun.common.records import Findings, Key, by_layer_and_kind
from hookrun.tensors.axes import SampleTensor
from hookrun.tensors.batch import Batch

if TYPE_CHECKING:
    from hookrun.runner.edits import Edit
    from hookrun.runner.variants import Variants


@dataclass
class BatchResult:
    """One batch under one variant of the pass."""

    batch: Batch
    variant: int
    tensors: dict[Key, SampleTensor]
    scores: Tensor | None  # (sample, class)
    target: Tensor | None
    confidence: Tensor | None = None  # the probability of the class with the highest score
    findings: Findings = field(default_factory=dict)  # what the dry runs did not foresee
    path: Hashable = None  # the lines of the model that ran, where values steer it
    drew: bool = False  # random numbers
    shared: dict[object, Any] = field(default_factory=dict)  # work that several outputs need
    taps: Sequence[Tap] = ()  # those that the caller added to its pass
    edit: "Edit | None" = None
    edited: dict[Key, Tensor] = field(default_factory=dict)  # the norm of the edit's change to each sample
    edit_taps: Callable[[Tensor | None], list[Tap]] = lambda _: []  # which make the edit again, in some of the samples
    variants: "Variants | None" = None  # the other edits of its batch
    classes: Tensor | None = None  # those that the unedited model predicted

    @property
    def predicted(self) -> Tensor | None:
        """The classes that `target=predicted` is about."""
        return self.classes if self.classes is not None or self.scores is None else self.scores.argmax(1)

    def part(self, rows: slice, batch: Batch) -> "BatchResult":
        each_sample = (None if each is None else each[rows] for each in (self.scores, self.target, self.confidence))
        scores, target, confidence = each_sample
        tensors = {key: each.part(rows) for key, each in self.tensors.items()}
        return BatchResult(batch, self.variant, tensors, scores, target, confidence)

    def keys(self, layer: str, kind: str) -> list[Key]:
        """The tensors of one kind that a layer gave."""
        return self._keys.get((layer, kind), [])

    @cached_property
    def _keys(self) -> dict[tuple[str | None, str], list[Key]]:
        return by_layer_and_kind(self.tensors)
