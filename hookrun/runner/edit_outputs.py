"""What is stored of edits: their report rows, the unedited and the partners' targets, and the lens."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from hookrun.capturing.layers import Layers
from hookrun.capturing.taps import Wanted, as_wanted
from hookrun.common.causes import Finding, skips
from hookrun.common.records import Column, Findings, Key, gradient_key
from hookrun.common.schema import Config
from hookrun.diagnosis import Diagnosis
from hookrun.errors import BadInput
from hookrun.runner.batch_result import BatchResult
from hookrun.runner.edit_plan import EditPlan
from hookrun.runner.edits import UNEDITED, Change, Edit, edit_function, laid_out, read_vector
from hookrun.runner.engine import Engine
from hookrun.runner.outputs import Computed, Demands, Output, RunRequest, all_needs, class_column, sample_key
from hookrun.runner.partners import Partners
from hookrun.runner.setup import Setup
from hookrun.tensors.axes import SampleTensor

_ESTIMATED = Finding("estimated", "The target is the unedited one plus gradient times change, not a run of the edit.")
_NOT_FLOAT = Finding("not_float", "It holds no floats to edit.", "Choose the layer after it.", skips=True)
_WHOLE_PASS = Demands(whole_pass=True, one_thread=True)


@dataclass(frozen=True, kw_only=True)
class EditSizes(Output):
    """The norm of what an edit changed in each sample and layer, from which its report rows are made."""

    edit: Edit

    @classmethod
    def asked_by(cls, run: RunRequest) -> Iterable[Self]:
        return [cls(edit=run.edit, variant=run.variant)] if run.edit and run.edit.changes else []

    @property
    def kinds(self) -> tuple[str, ...]:
        return ("edit",)

    def needs(self, setup: Setup) -> Wanted:
        sites = [*self.edit.sites()]
        gradients = [(layer, gradient_key(Key(layer, 0, kind)).name) for layer, kind in sites if self.edit.estimate]
        return as_wanted([*sites, *gradients])

    def demands(self, config: Config) -> Demands:
        return _WHOLE_PASS

    def check(self, setup: Setup, diagnosis: Diagnosis) -> Findings:
        facts, findings = diagnosis.targets[self.variant or 0], {}
        if self.edit.estimate and not facts.readout.exists:
            raise BadInput(
                "edit.estimate needs a target, and the output holds no logits. Set target=sum, or a function."
            )
        if self.edit.frozen and facts.readout.is_continued:
            raise _several_tokens("edit.freeze")
        for change in self.edit.changes:
            for name, layer in change.layers:
                _check_change(change, name, layer, setup, diagnosis)
                keys, known = change.keys(layer, diagnosis), facts.findings_at(layer, change.tensor)
                for key in keys:
                    cut = facts.findings.get(gradient_key(key), []) if self.edit.estimate else []
                    if reason := next((f for f in cut if f.skips and f.cause != "unused_output"), None):
                        raise BadInput(f"edit.estimate needs the gradient at {name}. {reason.detail} Fix: {reason.fix}")
                    findings[key._replace(name="edit")] = [
                        *known[key],
                        *([_ESTIMATED, *cut] if self.edit.estimate else []),
                    ]
                if not keys:
                    findings[Key(layer, 0, "edit")] = next(filter(skips, known.values()), [_NOT_FLOAT])
        for layer in self.edit.frozen:
            reason = next(
                (f for found in facts.findings_at(layer, "activation").values() for f in found if f.skips), None
            )
            if reason and not diagnosis.keys(layer, "activation"):
                raise BadInput(f"edit.freeze cannot hold {layer}. {reason.detail} Leave it out of the pattern.")
        return findings

    def compute(self, result: BatchResult, engine: Engine) -> Mapping[Key, Computed | Column]:
        return {key: Computed(SampleTensor.plain(size)) for key, size in result.edited.items()}

    def rehearse(self, result: BatchResult, engine: Engine) -> tuple[Mapping[Key, Computed | Column], Findings]:
        keys = (Key(layer, 0, "edit") for layer in self.edit.layers.values())
        return {key: Computed(SampleTensor.plain(torch.zeros(len(result.batch)))) for key in keys}, {}


def _several_tokens(key: str) -> BadInput:
    return BadInput(f"{key} covers the prompt alone, and an answer has several tokens. Use answers of one token.")


def _check_change(change: Change, name: str, layer: str, setup: Setup, diagnosis: Diagnosis) -> None:
    keys, ran = change.keys(layer, diagnosis), layer in {called for called, _ in diagnosis.returned}
    known = diagnosis.targets[0].findings_at(layer, "heads").values() if change.head is not None else ()
    is_partial = any(finding.cause == "attention_missed" for found in known for finding in found)
    if change.head is not None and ran and (is_partial or len(diagnosis.keys(layer, "heads")) != max(len(keys), 1)):
        within = [other for other in diagnosis.model.attends if layer in setup.layers.ancestors(other)]
        attends = "more than one attention" if keys else "no attention"
        if is_partial:
            attends = "attention in a way that hookrun cannot follow to its heads"
        hint = next(iter(within or ([] if keys or is_partial else diagnosis.model.attends)), None)
        fix = "Name one attention layer, or choose a head's features with edit.unit at the layer that takes them."
        fix = f"Name one attention layer, such as edit.layer={hint}." if hint else fix
        raise BadInput(f"edit.head: {name} computes {attends}. {fix}")
    if change.factory and change.kind == "custom":
        edit_function(change.factory)
    for key in keys:
        layout = diagnosis.tensors[key].layout
        what = f"the {'heads' if key.kind == 'heads' else key.name} of {name}, whose shape is {layout.describe()}"
        if reason := change.objection(layout, setup.examples[0]):
            raise BadInput(f"edit={change.kind} does not fit {what}: {reason}.")
        if (
            change.kind == "add"
            and change.vector
            and laid_out(vector := read_vector(change.vector), change.unit, layout) is None
        ):
            raise BadInput(f"edit.vector={change.vector} has {len(vector):,} values, which is not the width of {what}.")


@dataclass(frozen=True, kw_only=True)
class Unedited(Output):
    """The target and the prediction without the edit, for the runs that have one."""

    @classmethod
    def asked_by(cls, run: RunRequest) -> Iterable[Self]:
        return [cls(variant=run.variant, edit=Edit("edited"))] if run.edit and run.edit.changes else []

    def compute(self, result: BatchResult, engine: Engine) -> Mapping[Key, Computed | Column]:
        columns = {}
        if result.scores is not None:
            columns[sample_key("prediction_unedited")] = class_column(result.scores)
        if result.target is not None:
            target = result.target.to(engine.placement.dtype)
            columns[sample_key("target_unedited")] = Computed(SampleTensor.plain(target))
        return columns


@dataclass(frozen=True, kw_only=True)
class SourceTargets(Output):
    """The target that each sample's partner gives."""

    source: str

    @classmethod
    def asked_by(cls, run: RunRequest) -> Iterable[Self]:
        source = run.edit and run.edit.source
        return [cls(variant=run.variant, source=source, edit=Edit(f"source-{source.encode().hex()}"))] if source else []

    def compute(self, result: BatchResult, engine: Engine) -> Mapping[Key, Computed | Column]:
        if result.target is None:
            return {}
        found = [result.target]
        if result.variants is not None:  # which a rehearsal lacks
            partners = (
                (results[result.variant].target, at) for _, results, at in result.variants.editor.partners(self.source)
            )
            found = [target[at, None] for target, at in partners if target is not None]
        return {sample_key("target_source"): Computed(SampleTensor.plain(torch.cat(found).to(engine.placement.dtype)))}


@dataclass(frozen=True, kw_only=True)
class Lens(Output):
    """A layer's output, read through the rest of the model as if it were that of the layer `into`."""

    layer: str
    typed: str
    into: str | bool  # as the user gave it

    @classmethod
    def asked_by(cls, run: RunRequest) -> Iterable[Self]:
        for name, layer in run.layers.items() if run.config.lens else ():
            yield cls(layer=layer, typed=name, into=run.config.lens, variant=run.variant)

    @property
    def kinds(self) -> tuple[str, ...]:
        return "lens", "lens_prediction"

    def destination(self, model: Layers) -> str:
        if self.into is True:
            return _last_sibling(model, self.layer)
        found = {*model.select([str(self.into)]).values()}
        if len(found) > 1:
            raise BadInput(f"lens={self.into} matches {len(found)} layers. Name one.")
        return found.pop()

    def needs(self, setup: Setup) -> Wanted:
        return dict.fromkeys((self.layer, self.destination(setup.layers)), ("activation",))

    def demands(self, config: Config) -> Demands:
        return _WHOLE_PASS

    def check(self, setup: Setup, diagnosis: Diagnosis) -> Findings:
        facts, into = diagnosis.targets[self.variant or 0], self.destination(setup.layers)
        if not facts.readout.exists:
            raise BadInput("lens needs a target, and the output holds no logits. Set target=sum, or name a function.")
        if facts.readout.is_continued:
            raise _several_tokens("lens")
        sources, places = _outputs(self.layer, diagnosis), _outputs(into, diagnosis)
        if not sources:
            return {
                Key(self.layer, 0, "lens"): next(
                    filter(skips, facts.findings_at(self.layer, "activation").values()), [_NOT_FLOAT]
                )
            }
        shapes = [diagnosis.tensors[key].layout for key in (sources[0], *places[-1:])]
        if not places or shapes[0].row_shape != shapes[1].row_shape:
            gives = f"gives {shapes[1].describe()}" if places else "does not run"
            raise BadInput(
                f"lens cannot read {self.typed}, whose shape is {shapes[0].describe()}, as the output of {into}, "
                f"which {gives}. Name a later layer of that shape with lens=LAYER."
            )
        return {key._replace(name="lens"): [*facts.findings[key]] for key in sources}

    def compute(self, result: BatchResult, engine: Engine) -> Mapping[Key, Computed | Column]:
        columns, place = {}, _outputs(self.destination(engine.layers), engine.diagnosis)[-1:]
        for key in (key for key in _outputs(self.layer, engine.diagnosis) if key in result.tensors):
            read = result  # in a rehearsal, which needs only the sizes
            if result.variants is not None:
                streams = _streams(key, place[0], result)
                read = result.variants.through(result.edit or UNEDITED, streams)[result.variant]
            if read.target is not None:
                columns[key._replace(name="lens")] = Computed(
                    SampleTensor.plain(read.target.to(engine.placement.dtype))
                )
            if read.scores is not None:
                columns[key._replace(name="lens_prediction")] = class_column(read.scores)
        return columns


def _streams(source: Key, place: Key, result: BatchResult) -> dict[Key, Tensor]:
    """What the lens puts in: a layer's first output, and any others of its shape, as in (hidden, residual)."""
    first = result.tensors[source].tensor
    own = (key for key in result.keys(source.layer, "activation") if key.call == source.call)
    others = {place._replace(name=key.name): result.tensors[key].tensor for key in own}
    alike = {
        key: tensor
        for key, tensor in others.items()
        if key in result.tensors and tensor.shape == first.shape == result.tensors[key].tensor.shape
        if tensor.is_floating_point()
    }
    return alike | {place: first}


def _outputs(layer: str, diagnosis: Diagnosis) -> list[Key]:
    return Change("patch", (), "activation").keys(layer, diagnosis)


def _last_sibling(model: Layers, layer: str) -> str:
    """`blocks.11` for `blocks.3`, and `blocks.11.mlp` for `blocks.3.mlp`: the last of its peers."""
    parts = layer.split(".")
    numbered = [at for at, part in enumerate(parts) if part[-1:].isdecimal()]
    at = next((at for at in reversed(numbered) if parts[at].isdecimal()), len(parts) - 1)
    peers = (
        name
        for name in model.by_name
        if (other := name.split("."))[:at] == parts[:at]
        and other[at + 1 :] == parts[at + 1 :]
        and len(other) == len(parts)
    )
    found = [name for name in peers if parts[at].isdecimal() or type(model[name]) is type(model[layer])]
    if len(found) < 2:
        raise BadInput(f"lens=true reads {layer} as the last of its siblings, and it has none. Name one: lens=LAYER.")
    return model.name_of(model[found[-1]]) or layer


def plan_edits(outputs: Sequence[Output], setup: Setup, diagnosis: Diagnosis) -> EditPlan:
    """What the pass's edits need beside the unedited model's tensors. Refuses a sample that one cannot be made in."""
    edits = [*dict.fromkeys(output.edit for output in outputs if isinstance(output, EditSizes))]
    recorded = [o for o in outputs if o.edit and o.edit.changes and not isinstance(o, EditSizes)]
    sources: list[tuple[str, str]] = []
    lined_up: dict[str, list[Change]] = {}
    means, choices = set[Key](), set[str]()
    for change in dict.fromkeys(replace(each, unit=None, head=None) for edit in edits for each in edit.changes):
        keys = [key for _, layer in change.layers for key in change.keys(layer, diagnosis)]
        means.update(keys if change.kind == "mean" else ())
        choices.add(change.at)
        if change.source:
            follows = any(diagnosis.tensors[key].layout.axes.follow("same") for key in keys)
            lined_up.setdefault(change.source, []).extend([change] if follows else [])
            sources += [(key.layer, key.kind) for key in keys]
    for choice in choices:
        setup.check_positions(choice, "edit.at")
    for source, changes in lined_up.items():
        Partners.of(setup, source).check(changes)
    lenses = {output.destination(setup.layers) for output in outputs if isinstance(output, Lens)}
    touched = frozenset(lenses.union(*(edit.layers.values() for edit in edits if not edit.estimate)))
    return EditPlan(edits, all_needs(recorded, setup), as_wanted(sources), sorted(means), touched=touched)
