"""Every cause that the report can give, and how hookrun treats it. docs/causes.md explains each to users."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple


@dataclass
class Tally:
    """What the rows of one array were like over a whole pass."""

    fired: int = 0
    nonzero: bool = False
    not_finite: int = 0  # the samples that hold an infinity or a NaN
    ragged: bool = False


class Stored(NamedTuple):
    """What is known of a tensor once it is stored."""

    name: str  # such as `activation` or `gradient.0`
    is_gradient: bool
    calls: int  # how often its layer is called in a pass
    tally: Tally


class Cause(NamedTuple):
    """A cause with none of these set is a warning on a row that fired, and fails `strict=true` on one that did not."""

    repaired: bool = False  # on a row that fired, the tensor is right
    not_called: bool = False  # on a skipped row, the layer never ran
    passes_strict: bool = False
    fails_strict: bool = False  # even on a row that fired
    affects_maps: bool = False  # a map that is made from the tensor inherits the warning
    unrepeatable: bool = False  # the values follow from the batch or from chance, so no sample alone gives them
    detect: Callable[[Stored], str | None] | None = None  # gives the detail, if the cause holds for a stored tensor


def _reused(stored: Stored) -> str | None:
    return (
        f"The layer is called {stored.calls} times a pass; each call has its own group." if stored.calls > 1 else None
    )


def _ragged(stored: Stored) -> str | None:
    return f"Its size differs by sample; the real sizes are in {stored.name}_shape." if stored.tally.ragged else None


def _zero_gradient(stored: Stored) -> str | None:
    is_zero = stored.is_gradient and not stored.tally.nonzero
    return "It is connected to the target, but is zero everywhere." if is_zero else None


def _not_finite(stored: Stored) -> str | None:
    samples = stored.tally.not_finite
    return f"It holds an infinity or a NaN for {samples} samples." if samples else None


def _edit_unchanged(stored: Stored) -> str | None:
    is_idle = stored.name == "edit" and not stored.tally.nonzero
    return "The edit ran, and left every value of every sample as it was." if is_idle else None


CAUSES = {
    # Why a layer's hooks do not fire.
    "fused_attention": Cause(repaired=True, not_called=True),
    "direct_forward": Cause(repaired=True),
    "weights_used_directly": Cause(repaired=True, not_called=True),
    "container": Cause(not_called=True),
    "children_only": Cause(not_called=True),
    "train_only": Cause(not_called=True),
    "never_called": Cause(not_called=True),
    "data_dependent": Cause(),
    "replaced": Cause(repaired=True, not_called=True),
    "torchscript": Cause(not_called=True),
    "compiled": Cause(repaired=True),
    "no_tensor": Cause(),
    "attention_missed": Cause(affects_maps=True),
    # What a plain hook would store wrongly.
    "overwritten": Cause(repaired=True),
    "reused": Cause(repaired=True, detect=_reused),
    "returns_input": Cause(repaired=True),
    "nested_tensor": Cause(repaired=True),
    "batch_axis": Cause(repaired=True),
    "no_batch_axis": Cause(repaired=True),
    "ragged": Cause(repaired=True, detect=_ragged),
    "unsplit": Cause(),
    "padding_dependent": Cause(repaired=True),
    "stateful": Cause(repaired=True),
    "recomputed": Cause(repaired=True),
    # What stands in a gradient's way.
    "checkpointed": Cause(repaired=True),
    "module_hook_fails": Cause(repaired=True),
    "frozen": Cause(repaired=True),
    "backward_fails": Cause(repaired=True),
    "no_grad": Cause(affects_maps=True),
    "detached": Cause(affects_maps=True),
    "unused_output": Cause(passes_strict=True),
    "no_target": Cause(),
    "not_float": Cause(),
    "no_parameters": Cause(),
    "unused_parameter": Cause(passes_strict=True),
    # What to beware of in the values.
    "samples_coupled": Cause(affects_maps=True, unrepeatable=True),
    "random": Cause(affects_maps=True, unrepeatable=True),
    "unrepeatable": Cause(affects_maps=True, unrepeatable=True),
    "calls_dropped": Cause(),
    "foreign_hook": Cause(affects_maps=True),
    "output_moved": Cause(affects_maps=True),
    "padding_counted": Cause(),
    "zero_gradient": Cause(detect=_zero_gradient),
    "not_finite": Cause(detect=_not_finite),
    "float16_range": Cause(),
    "no_positions": Cause(),
    "no_units": Cause(),
    "swamped": Cause(),
    "constant_map": Cause(),
    "displaced_map": Cause(),
    "incomplete_map": Cause(),
    # What was missing, assumed or lost when the model and the data were read.
    "random_weights": Cause(),
    "weights_assumed": Cause(),
    "preprocessing_assumed": Cause(),
    "input_assumed": Cause(),
    "labels_assumed": Cause(),
    "lossy_picture": Cause(),
    # What is to be said of an edit.
    "edit_unchanged": Cause(fails_strict=True, detect=_edit_unchanged),
    "edit_incomplete": Cause(fails_strict=True),
    "edit_unreached": Cause(fails_strict=True),
    "estimated": Cause(),
    "unknown": Cause(),
}


@dataclass(frozen=True)
class Finding:
    """A cause, with the evidence that it holds for one tensor and what to type instead."""

    cause: str
    detail: str
    fix: str = ""
    skips: bool = False  # explains an absence, and so lapses if the tensor turns up for every sample

    def __post_init__(self) -> None:
        if self.cause not in CAUSES:
            raise ValueError(f"{self.cause!r} is not in hookrun.common.causes.CAUSES")


def causes_in(cell: str) -> list[Cause]:
    """The causes in a report's `cause` column. One that a later release wrote counts as a warning."""
    return [CAUSES.get(name, Cause()) for name in cell.split(",") if name]


def skips(findings: Iterable[Finding]) -> bool:
    """Whether any of the findings says that the tensor is absent."""
    return any(finding.skips for finding in findings)
