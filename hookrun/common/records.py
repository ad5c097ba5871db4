"""What a pass over the data hands to the store."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from hookrun.common.causes import Finding

SEQUENCE_AXES = ("token", "query", "key")
SEQUENCES = ("token", "decoder_token", "word")  # the first axis of a packed array. The group `tokens` indexes the first
INDEX_GROUPS = tuple(f"{name}s" for name in SEQUENCES)
MASKS = "masks"  # an attribute: the mask in `samples` of each axis after the first, where not all follow `mask`
_VALUE_KINDS = {
    "gradient": "activation",
    "input_gradient": "input",
    "attention_gradient": "attention",
    "heads_gradient": "heads",  # each head's own result, which only edits ask for
}
GRADIENT_KINDS = tuple(_VALUE_KINDS)

Identity = tuple[str, int | None, str]  # a sample's id, label and digest
NO_LABEL = -1  # stored for a sample that has none, beside others that have


class Key(NamedTuple):
    """Names one array of a pass, which any number of its runs may share."""

    layer: str  # the module's first name; empty for what belongs to no layer
    call: int
    name: str  # `activation`, `gradient.1.0`, `gradcam`, `id`, `gradcam.deletion`
    group: str = "layers"  # or `samples`, `attributions`, `metrics`, `previews`
    variant: str = ""  # words that tell apart what runs store under one name: a run wants those that are all its own

    @property
    def kind(self) -> str:
        return self.name.partition(".")[0]

    @property
    def path(self) -> str:
        return self.name[len(self.kind) :]


PREVIEW = Key("", 0, "image", "previews")
EVERY_ROW = Key("", 0, "id", "samples")  # a finding under this key bears on every value of a pass


def value_kind(kind: str) -> str:
    """The kind of tensor that a gradient is taken at. Any other kind is its own."""
    return _VALUE_KINDS.get(kind, kind)


def value_key(key: Key) -> Key:
    return key._replace(name=value_kind(key.kind) + key.path)


def gradient_key(key: Key) -> Key:
    kind = next(gradient for gradient, value in _VALUE_KINDS.items() if value == key.kind)
    return key._replace(name=kind + key.path)


def output_key(path: str) -> Key:
    """Names a tensor that the model returns."""
    return Key("", 0, f"output{path}")


Findings = dict[Key, list[Finding]]
Noted = list[tuple[Key, Finding]]  # findings in the order in which they were made


def by_layer_and_kind(keys: Iterable[Key]) -> dict[tuple[str | None, str], list[Key]]:
    found: dict[tuple[str | None, str], list[Key]] = {}
    for key in keys:
        found.setdefault((key.layer, key.kind), []).append(key)
    return found


def by_key(noted: Noted) -> Findings:
    findings: Findings = {}
    for key, finding in noted:
        findings.setdefault(key, []).append(finding)
    return findings


def with_gradients(keys: Iterable[Key], *findings: Finding) -> Noted:
    """The findings, noted for each tensor and for its gradient."""
    values = dict.fromkeys(map(value_key, keys))
    return [(at, finding) for key in values for at in (key, gradient_key(key)) for finding in findings]


class Packing(NamedTuple):
    """Has a column stored with a row for each real position of one axis, and none for padding."""

    sequence: str  # one of SEQUENCES; all of a sample's columns that name it have as many real positions
    axis: int  # counted without the sample's
    real: NDArray[np.bool_]  # (sample, position)


@dataclass
class Column:
    """One array's rows for the samples of a chunk. Text has dtype `object`."""

    values: NDArray[Any]
    axes: tuple[str, ...] = ()  # the meaning of each axis after the sample's; empty strings where unknown
    sizes: NDArray[np.int64] | None = None  # (sample, axis): each row's real shape, where `values` is padded
    attrs: dict[str, Any] = field(default_factory=dict)  # the same in every chunk
    packing: Packing | None = None  # in every chunk, or in none
    places: list[int] | None = None  # which of the chunk's samples have a row, if not all

    def row(self, place: int) -> NDArray[Any]:
        """What is stored for one of the chunk's samples."""
        row: NDArray[Any] = self.values[place]
        return row if self.packing is None else np.moveaxis(row, self.packing.axis, 0)[self.packing.real[place]]


@dataclass
class Chunk:
    """The results for some samples. A key that is absent did not fire for them."""

    indices: list[int]  # positions in the dataset
    columns: dict[Key, Column]
    findings: Findings = field(default_factory=dict)  # what the dry runs did not foresee
    unreadable: dict[int, tuple[str, str]] = field(default_factory=dict)  # samples left out: id and reason
    audited: dict[int, float] = field(default_factory=dict)  # each checked sample's distance from its reference


NO_SHORTCUTS, ALONE = 1, 2


class Caution(NamedTuple):
    """How carefully a pass must be computed since its audit found a wrong row: 0, `NO_SHORTCUTS` or `ALONE`."""

    level: int = 0
    reason: str = ""


@dataclass
class RunRecord:
    """One run's share of a pass."""

    index: int
    overrides: tuple[str, ...]
    config: str
    provenance: dict[str, Any]
    layers: dict[str, str]  # the name to store under, to `Key.layer`
    kinds: tuple[str, ...]  # the `Key.kind`s that the run asked for
    variant: str
    compression: str

    def wants(self, key: Key) -> bool:
        if not set(key.variant.split()) <= set(self.variant.split()):
            return False
        if key.group in ("samples", "previews", *INDEX_GROUPS):
            return True
        return key.kind in self.kinds and (not key.layer or key.layer in self.layers.values())


class RunIndex:
    """Finds the runs that want a key without asking each, since a sweep has thousands of both."""

    def __init__(self, runs: Iterable[RunRecord]) -> None:
        self._runs = list(runs)
        self._by_tag: dict[str, list[RunRecord]] = {}
        self._by_layer: dict[str, list[RunRecord]] = {}
        for run in self._runs:
            for tag in set(run.variant.split()):
                self._by_tag.setdefault(tag, []).append(run)
            for layer in set(run.layers.values()):
                self._by_layer.setdefault(layer, []).append(run)

    def wanting(self, key: Key) -> list[RunRecord]:
        narrowed = [self._runs, *(self._by_tag.get(tag, []) for tag in key.variant.split())]
        if key.layer:
            narrowed.append(self._by_layer.get(key.layer, []))
        return [run for run in min(narrowed, key=len) if run.wants(key)]

    def share_out(self, keys: Iterable[Key]) -> dict[int, list[Key]]:
        """The keys that each run wants, in their order, by the run's index."""
        shares: dict[int, list[Key]] = {run.index: [] for run in self._runs}
        for key in keys:
            for run in self.wanting(key):
                shares[run.index].append(key)
        return shares


@dataclass
class PassRecord:
    """What is known of a pass before it starts."""

    runs: list[RunRecord]
    samples: int
    class_names: list[str] | None  # of the labels
    output_names: list[str] | None  # of the model's predictions
    findings: Findings
    row_bytes: dict[Key, int]  # an estimate for each array, from the dry runs


def storable(text: str) -> str:
    """Text as HDF5 can hold it. A file's name need not be UTF-8, and a prompt may have a NUL in it."""
    return text.encode(errors="backslashreplace").decode().replace("\0", "\\x00")
