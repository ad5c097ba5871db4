"""What is stored. Each subclass of `Output` is one kind of thing, and a pass finds them all by itself."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from hookrun.capturing.taps import Wanted, as_wanted
from hookrun.common.causes import Finding
from hookrun.common.messages import log
from hookrun.common.records import EVERY_ROW, GRADIENT_KINDS, NO_LABEL, PREVIEW, Column, Findings, Key
from hookrun.common.schema import Config
from hookrun.diagnosis import Diagnosis
from hookrun.errors import BadInput
from hookrun.runner.batch_result import BatchResult
from hookrun.runner.edits import Edit
from hookrun.runner.engine import Engine
from hookrun.runner.previews import preview
from hookrun.runner.reducing import reduced
from hookrun.runner.setup import Setup
from hookrun.tensors import positions
from hookrun.tensors.axes import GRID, POSITIONS, Axes, Follows, Layout, SampleTensor
from hookrun.tensors.batch import DECODER, MAIN, Batch
from hookrun.tensors.reductions import REDUCED_KINDS, objection, swamping, takes_whole_tensors
from hookrun.tensors.targets import BadLabel, Formula
from hookrun.tensors.words import token_axis

PREVIEWS = 16
_PADDING_COUNTED = Finding(
    "padding_counted",
    "Some of its positions may be padding, but nothing says which, so the reduction counts them all.",
    "Give the data an attention_mask that the model takes, or use reduce=none.",
)
_SOUND_PADDING_COUNTED = Finding(
    "padding_counted",
    "Preprocessing pads a sound to a fixed length. Nothing says which positions are that padding, so all are counted.",
    "Use clips that fill the model's window, or keep every position with reduce=none; samples/seconds has each length.",
)
_KEPT_WHOLE = Finding("no_positions", "Unlike the layer's other tensors it has no positions, and is stored whole.")
_UNSEEN = Finding(
    "no_positions",
    "The first samples did not give it in this form, so its positions are unknown, and it is stored whole.",
    "Name its axes, as in axes=[token,feature].",
)


class Form(NamedTuple):
    """How a run stores its tensors."""

    reduce: str
    dtype: str
    compression: str

    def __str__(self) -> str:
        return "-".join(self).replace(" ", "%20")  # it is one word of a key's variant


class RunRequest(NamedTuple):
    """One run, as the outputs see it."""

    config: Config
    layers: dict[str, str]  # the name to store under, to `Key.layer`
    variant: int  # the place of its target among the pass's
    edit: Edit | None = None  # None if no run of the pass has one

    @property
    def form(self) -> Form:
        return Form(self.config.reduce, self.config.dtype, self.config.compression)


class Computed(NamedTuple):
    """A tensor on the device, to be stored with a row for each sample."""

    rows: SampleTensor
    dtype: str | None = None  # what floats are cast to
    attrs: Mapping[str, Any] = {}
    inspect: Callable[[NDArray[Any]], Finding | None] | None = None  # looks at the values once they are downloaded
    caveat: Finding | None = None  # of these rows, whatever their values


class Demands(NamedTuple):
    """The shortcuts that an output rules out."""

    whole_pass: bool = False  # it reads the model's output, so the pass cannot stop early
    reruns: bool = False  # it runs each sample many times, and so fills its batches with that one
    one_thread: bool = False  # it changes the model for a while, which a replica would see


@dataclass(frozen=True, kw_only=True)
class Output:
    """Something that is stored. Runs that ask for equal outputs share the work and the stored arrays."""

    variant: int | None = None  # None if it is the same under every target
    form: Form | None = None  # None if `reduce`, `dtype` and `compression` do not bear on it
    edit: Edit | None = None  # set by the plan to the run's, if `is_of_model`
    is_of_model: ClassVar[bool] = True  # False for what the data alone gives

    @classmethod
    def asked_by(cls, run: RunRequest) -> Iterable[Self]:
        """The outputs of this kind that a run stores."""
        raise NotImplementedError

    @property
    def kinds(self) -> tuple[str, ...]:
        """The `Key.kind` of what it stores, outside the groups `samples` and `previews`."""
        return ()

    def needs(self, setup: Setup) -> Wanted:
        """The tensors that `compute` reads."""
        return {}

    def demands(self, config: Config) -> Demands:
        return Demands()

    def check(self, setup: Setup, diagnosis: Diagnosis) -> Findings:
        """The report's entries for what it stores. Raises `BadInput` if it cannot work on this model."""
        return {}

    def compute(self, result: BatchResult, engine: Engine) -> Mapping[Key, Computed | Column]:
        """Its rows for one batch."""
        raise NotImplementedError

    def rehearse(self, result: BatchResult, engine: Engine) -> tuple[Mapping[Key, Computed | Column], Findings]:
        """Its rows for the first example, whose sizes the plan needs, and whatever they show."""
        return self.compute(result, engine), {}


def all_needs(outputs: Iterable[Output], setup: Setup) -> Wanted:
    needs = (each for output in outputs for each in output.needs(setup).items())
    return as_wanted((layer, kind) for layer, kinds in needs for kind in kinds)


def sample_key(name: str) -> Key:
    return Key("", 0, name, "samples")


def along_main(tensor: Tensor, batch: Batch, sequence: str = MAIN) -> SampleTensor:
    """A value for each position of the main sequence, or of another."""
    return SampleTensor(tensor, Axes(("token",), True, follows=(Follows(0, sequence, "same"),))).masked_by(batch.masks)


def mask_names(batch: Batch) -> dict[str, str]:
    """The column of `samples` that holds each marked sequence's mask."""
    names = {MAIN: "mask"} | ({DECODER: "decoder_mask"} if batch.samples[0].decoder_tokens is not None else {})
    others = [name for name in batch.masks if name not in names and not name.startswith(".")]  # a path is unmarked
    return names | {name: f"mask_{number}" for number, name in enumerate(others, 2)}


def grid_attrs(rows: SampleTensor) -> dict[str, Any]:
    """What a reader needs to lay a tensor's positions over the input."""
    return _token_attrs(rows.axes) | ({"displaced": 1} if rows.axes.displaced else {})


def _token_attrs(axes: Axes) -> dict[str, Any]:
    if axes.extra or axes.order or not axes.grid:
        return {"extra_tokens": axes.set_aside} if axes.set_aside and axes.index("token", "query") else {}
    attrs = {"grid": axes.grid, "prefix_tokens": axes.prefix} | ({"grid_transposed": 1} if axes.transposed else {})
    return attrs | ({"class_token": axes.class_at} if axes.class_at else {})


@dataclass(frozen=True, kw_only=True)
class SampleColumns(Output):
    """What the dataset says of each sample: its id, digest, label, mask and other columns."""

    is_of_model = False

    @classmethod
    def asked_by(cls, run: RunRequest) -> Iterable[Self]:
        return [cls()]

    def check(self, setup: Setup, diagnosis: Diagnosis) -> Findings:
        setup.check_positions(setup.config.positions, "positions")
        return {EVERY_ROW: [*setup.model.caveats, *setup.samples.caveats]}

    def compute(self, result: BatchResult, engine: Engine) -> Mapping[Key, Computed | Column]:
        batch = result.batch.stored or result.batch
        samples = batch.samples
        columns: dict[str, Computed | Column] = {
            "id": _texts([sample.id for sample in samples]),
            "digest": _texts([sample.digest for sample in samples]),
        }
        if engine.setup.samples.labels is not None or any(sample.label is not None for sample in samples):
            columns["label"] = Column(np.array([NO_LABEL if s.label is None else s.label for s in samples], np.int64))
        for sequence, name in mask_names(batch).items():
            if sequence in batch.masks and name != "decoder_mask":  # which is stored with its tokens
                columns[name] = Computed(along_main(result.batch.masks[sequence], result.batch, sequence))
        if result.batch.mask is not None and (choice := engine.setup.config.positions) != "all":
            mask = along_main(result.batch.mask, result.batch)
            chosen = positions.flags(choice, mask, result.batch.samples, "positions")
            columns["positions"] = Computed(replace(mask, tensor=chosen))
        others = engine.setup.samples.stored_columns([sample.index for sample in samples])
        facts = {name: torch.stack([sample.facts[name] for sample in samples]).numpy() for name in samples[0].facts}
        columns |= {f"column_{name}" if name in facts else name: Column(values) for name, values in others.items()}
        columns |= {name: Column(values) for name, values in facts.items()}
        return {sample_key(name): column for name, column in columns.items()}


@dataclass(frozen=True, kw_only=True)
class Predictions(Output):
    """The predicted class, and the value of the target."""

    @classmethod
    def asked_by(cls, run: RunRequest) -> Iterable[Self]:
        return [cls(variant=run.variant)]

    def check(self, setup: Setup, diagnosis: Diagnosis) -> Findings:
        facts = diagnosis.targets[self.variant or 0]
        target, is_read = facts.readout.target, facts.needs_graph or diagnosis.stores_target
        if diagnosis.stores_target and not facts.readout.exists:
            log.warning("The output holds no logits, so no target is stored. target=sum, or a function, gives one.")
        for term in target.terms if isinstance(target, Formula) and facts.classes else ():
            if term.highest >= (facts.classes or 0):
                where = f" ({term.where})" if term.where else ""
                raise BadInput(f"target={target}: {term.highest} is no class{where}. The model has {facts.classes}.")
        if target in ("label", "loss") and is_read and facts.classes:
            for index, label in enumerate(setup.samples.labels or ()):
                if not 0 <= label < facts.classes:
                    raise BadLabel(index, label, facts.classes, facts.readout.target)
        return {}

    def compute(self, result: BatchResult, engine: Engine) -> Mapping[Key, Computed | Column]:
        columns: dict[str, Computed | Column] = {}
        if result.scores is not None:
            predicted, tokenizer = result.scores.argmax(1), engine.setup.model.input_spec.tokenizer
            if result.scores.shape[1] >= getattr(tokenizer, "vocab_size", math.inf):
                columns["predicted_token"] = _texts([tokenizer.decode([token]) for token in predicted.tolist()])
            columns["prediction"] = class_column(result.scores)
        if result.confidence is not None:
            columns["confidence"] = Computed(SampleTensor.plain(result.confidence.to(engine.placement.dtype)))
        if result.target is not None:
            columns["target"] = Computed(SampleTensor.plain(result.target.to(engine.placement.dtype)))
        return {sample_key(name): column for name, column in columns.items()}


@dataclass(frozen=True, kw_only=True)
class Previews(Output):
    """Pictures of a few samples from all over the dataset, for the report page."""

    is_of_model = False

    @classmethod
    def asked_by(cls, run: RunRequest) -> Iterable[Self]:
        return [cls()]

    def compute(self, result: BatchResult, engine: Engine) -> Mapping[Key, Computed | Column]:
        samples, volume = (result.batch.stored or result.batch).samples, engine.diagnosis.model.volume
        last = len(engine.setup.samples) - 1
        chosen = {round(last * step / (PREVIEWS - 1)) for step in range(PREVIEWS)}
        places = [place for place, sample in enumerate(samples) if sample.index in chosen]
        pictures = (preview(samples[place], volume, engine.setup.model.picture) for place in places)
        if not (shown := [picture for picture in pictures if picture is not None]):
            return {}
        attrs = {"montage": "frames" if "time" in volume.names else "slices"} if volume else {}
        attrs = attrs if samples[0].envelope is None else {"waveform": "time"}
        return {PREVIEW: Column(torch.stack(shown).numpy(), ("channel", "height", "width"), None, attrs, places=places)}


@dataclass(frozen=True, kw_only=True)
class LayerTensors(Output):
    """One kind of tensor that a hook takes at one layer, from all its calls."""

    layer: str
    kind: str
    form: Form
    typed: str = field(compare=False)  # the layer's name, as the user gave it

    @classmethod
    def asked_by(cls, run: RunRequest) -> Iterable[Self]:
        for name, layer in run.layers.items():
            for kind in run.config.tensors:
                variant = run.variant if kind in GRADIENT_KINDS else None
                yield cls(layer=layer, kind=kind, typed=name, form=run.form, variant=variant)

    @property
    def kinds(self) -> tuple[str, ...]:
        return (self.kind,)

    @property
    def reduce(self) -> str:
        return self.form.reduce if self.kind in REDUCED_KINDS else "none"

    def needs(self, setup: Setup) -> Wanted:
        return {self.layer: self.kinds}

    def check(self, setup: Setup, diagnosis: Diagnosis) -> Findings:
        findings = diagnosis.targets[self.variant or 0].findings_at(self.layer, self.kind)
        declared = setup.model.has_class_token
        has_class_token = True if declared is None and diagnosis.model.leads_with_summary else declared
        layouts = [*filter(None, map(diagnosis.layout, findings))]
        check_positions(self.typed, layouts, setup)
        has_positions = any(layout.axes.index(*POSITIONS) for layout in layouts)
        for key, found in findings.items() if self.reduce != "none" else ():
            if (layout := diagnosis.layout(key)) is None:
                continue
            reason = objection(self.reduce, layout, has_class_token)
            if reason and has_positions and not layout.axes.index(*POSITIONS):
                found.append(_KEPT_WHOLE)
            elif reason:
                raise BadInput(
                    f"reduce={self.reduce} does not fit the {key.name} of {self.typed}, "
                    f"whose shape is {layout.describe()}: {reason}."
                )
            if self.reduce != "cls":
                found += padding_findings(diagnosis, layout, found)
        return findings

    def compute(self, result: BatchResult, engine: Engine) -> Mapping[Key, Computed | Column]:
        columns, config = {}, engine.setup.config
        for key in result.keys(self.layer, self.kind):
            whole = chosen_positions(result.tensors[key], result, engine)
            rows = reduced(whole, self.reduce, result.batch.samples, engine)
            is_packed = config.layout == "packed" and token_axis(rows.axes) is not None
            rows = rows if config.positions == "all" or is_packed else positions.gathered(rows)
            is_whole = not (rows.axes.positions_known or self.reduce == "none" or takes_whole_tensors(self.reduce))
            caveat = None if self.reduce in ("none", "cls") else sound_padding(whole.axes, result.batch)
            columns[key] = Computed(rows, self.form.dtype, grid_attrs(rows), caveat=_UNSEEN if is_whole else caveat)
        return columns

    def rehearse(self, result: BatchResult, engine: Engine) -> tuple[Mapping[Key, Computed | Column], Findings]:
        keys = result.keys(self.layer, self.kind) if self.reduce == "mean" and self.kind not in GRADIENT_KINDS else []
        return self.compute(result, engine), {
            key: swamping(chosen_positions(result.tensors[key], result, engine)) for key in keys
        }


def padding_findings(diagnosis: Diagnosis, layout: Layout, known: Sequence[Finding]) -> list[Finding]:
    """A warning for a summary over positions of which some may be padding."""
    is_unmarked = diagnosis.model.masks_unmarked and not diagnosis.model.picture
    has_sizes = any(finding.cause in ("nested_tensor", "ragged") for finding in known)
    is_unknown = (is_unmarked and layout.axes.index("token") and not has_sizes) or layout.axes.follow("unsure")
    return [_PADDING_COUNTED] if is_unknown else []


def sound_padding(axes: Axes, batch: Batch) -> Finding | None:
    """A warning, if a summary over these axes counts the padding of a sound in the batch."""
    if batch.stored is not None or not any(sample.is_padded for sample in batch.samples):
        return None
    if all(mask.all() for mask in batch.masks.values()):
        counts = bool(axes.index(*POSITIONS)) or not axes.positions_known
    else:  # the padding is marked, which helps only the axes that follow the mark
        counts = bool(axes.over_time or axes.grid or axes.index(*GRID) or not axes.positions_known) and not axes.follows
    return _SOUND_PADDING_COUNTED if counts else None


def class_column(scores: Tensor) -> Computed:
    highest, classes = scores.max(1)
    return Computed(SampleTensor.plain(classes.masked_fill(highest.isnan(), NO_LABEL)), inspect=_no_class)


def chosen_positions(rows: SampleTensor, result: BatchResult, engine: Engine) -> SampleTensor:
    """With only those that `positions=` chooses counted as real."""
    return positions.narrowed(rows, engine.setup.config.positions, result.batch.samples)


def check_positions(name: str, layouts: Sequence[Layout], setup: Setup) -> None:
    """Refuse `positions=` unless it can be done in each of a layer's sequences. Its other tensors stay whole."""
    choice = setup.config.positions
    for layout in [each for each in layouts if positions.sequence_axis(each.axes)] or layouts:
        if reason := positions.objection(choice, layout.axes, setup.examples[0]):
            raise BadInput(f"positions={choice} does not fit {name}, whose shape is {layout.describe()}: {reason}.")


def _no_class(classes: NDArray[Any]) -> Finding | None:
    detail = f"The logits hold a NaN for some samples, whose prediction is {NO_LABEL}."
    return Finding("not_finite", detail) if (classes == NO_LABEL).any() else None


def _texts(texts: Sequence[Any], *axes: str) -> Column:
    return Column(np.array(texts, dtype=object), axes)
