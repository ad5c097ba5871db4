"""Where the samples lie in each tensor, and whether they can share a batch."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cache, partial
from itertools import chain
from typing import NamedTuple

import torch

from hookrun.capturing.forward import CallName
from hookrun.capturing.repairs import Repairs
from hookrun.capturing.taps import Wanted
from hookrun.common.causes import CAUSES, Finding
from hookrun.common.records import Key, Noted, gradient_key, output_key, with_gradients
from hookrun.diagnosis.batching import COUPLED, BatchAxis, BatchAxisCheck
from hookrun.diagnosis.dry import DryRuns, difference
from hookrun.diagnosis.facts import Batching, DiagnosisRequest, TensorFacts
from hookrun.diagnosis.ops import OpTrace, PlainRun, trace_ops
from hookrun.diagnosis.trials import Trials, Values
from hookrun.errors import BadInput
from hookrun.tensors.axes import Axes, Layout
from hookrun.tensors.batch import MAIN
from hookrun.tensors.targets import Readout, Unit

_SHARED = Finding("no_batch_axis", "It has no sample axis, and is the same for every sample; each row is a copy.")
_NOT_APART = Finding(
    "unsplit",
    "Its rows can be told apart only when the samples run alone, which would change the batch that was asked for.",
    "batch_size=1",
    skips=True,
)
_PADDED = Finding("padding_counted", "It holds positions for the batch's padding that no mask marks.", "batch_size=1")


class SamplePlaces(NamedTuple):
    tensors: dict[Key, TensorFacts]
    batching: Batching
    findings: Noted
    gradient_findings: dict[object, Noted]  # what spreads from the outputs to every gradient, by `Readout.source`
    readouts: list[Readout]  # which now know the outputs' layouts
    call_orders: set[tuple[CallName, ...]]
    leads_with_summary: bool


def find_samples(
    dry: DryRuns,
    plain: PlainRun,
    wanted: Wanted,
    repairs: Repairs,
    readouts: Sequence[Readout],
    differentiates: bool,
    request: DiagnosisRequest,
) -> SamplePlaces:
    """Run the examples alone and together, and compare. A sample run alone is the truth."""
    ops, reads_target = plain.ops, differentiates or request.stores_target
    functions = {_target_key(n): r for n, r in enumerate(readouts) if callable(r.target) and reads_target}
    may_reorder = cache(partial(_may_reorder, dry, plain, repairs))
    for brief in (request.brief and not may_reorder(), False):
        trials = Trials(dry, wanted, repairs, ops, functions, brief)
        check, values = BatchAxisCheck(dry, trials, ops, request.axes), trials.values()
        found = {key: check.locate(key, value) for key, value in values.items()}
        is_amiss = any(each.has("samples_coupled") or each.reordered for each in found.values())
        if not trials.is_brief or (trials.accepts_batch_of_one and not is_amiss):
            break
    taken = {key: each for key, each in found.items() if key.layer}
    read = [
        _outputs_read(number, readout, found, values) if (reads_target or not wanted) and readout.exists else []
        for number, readout in enumerate(readouts)
    ]
    deciding = [*taken.values(), *chain.from_iterable(read)]
    coupled = any(each.has("samples_coupled") for each in deciding)
    is_kept = coupled and request.keeps_batch and trials.runs_batched
    alone = not is_kept and (not trials.runs_batched or any(each.alone for each in deciding))
    batching = Batching(
        needs_batch_of_one=alone and trials.accepts_batch_of_one,
        accepts_batch_of_one=trials.accepts_batch_of_one,
        coupled=coupled,
        random=any(each.has("random") for each in deciding),
        draws=trials.draws,
        keeps_state=trials.keeps_state,
        data_dependent=ops.data_dependent,
        may_reorder=not alone and may_reorder(),
        shuffled=_shuffled(dry, ops, wanted),
    )
    if batching.needs_batch_of_one:  # a model that loops over its batch makes calls that no sample has
        taken = {key: each for key, each in taken.items() if any(key in single for single in trials.singles)}
    if is_kept:
        taken = {key: _in_kept_batch(each, trials.varies(key)) for key, each in taken.items()}
    findings = [pair for key, each in taken.items() for pair in with_gradients([key], *each.findings)]
    findings += [(gradient_key(key), COUPLED) for key, each in taken.items() if each.layout.shared]

    layouts = {key.path: each.layout for key, each in found.items() if key.kind == "output" and not key.layer}
    for unit in (readout.target for readout in readouts if isinstance(readout.target, Unit)):
        layouts[unit.layer] = found[_unit_key(unit, found)].layout
    placed: list[Readout] = []
    spread: dict[object, Noted] = {}
    for readout, outputs in zip(readouts, read, strict=True):
        logits = found.get(output_key(readout.logits or ""))
        is_mixed = logits and (logits.alone or (logits.has("samples_coupled") and not (coupled or request.keeps_batch)))
        if is_mixed and not batching.needs_batch_of_one and not outputs:
            readout = replace(readout, logits=None)  # predictions are an extra here, and not worth a batch of one
        placed.append(replace(readout, layouts=_with_queries(layouts, readout.logits), follows=trials.output_follows))
        warnings = [finding for each in outputs for finding in each.findings if CAUSES[finding.cause].unrepeatable]
        spread[readout.source] = [(gradient_key(key), finding) for key in taken for finding in warnings]
    if (batching.coupled or batching.random) and not batching.needs_batch_of_one:
        # A run finds misplaced rows by running the samples again, unless their values then differ anyway.
        for key in (key for key in taken if key.layer in batching.shuffled):
            findings += with_gradients([key], batching.shuffled[key.layer])
    tensors = {
        key: TensorFacts(each.layout, values[key].is_float, each.steady, each.reordered, trials.varies(key))
        for key, each in taken.items()
    }
    unrepeatable = {key for key, each in found.items() if any(CAUSES[f.cause].unrepeatable for f in each.findings)}
    batching = replace(batching, unrepeatable_output=any(not key.layer for key in unrepeatable))
    has_summary = _leads_with_summary(dry, trials, found)
    return SamplePlaces(tensors, batching, findings, spread, placed, set(trials.returned), has_summary)


def _leads_with_summary(dry: DryRuns, trials: Trials, found: dict[Key, BatchAxis]) -> bool:
    """What makes a class token: every text starts with it, and yet its values differ from one to the next."""
    main = next((each for each in dry.inputs if each.name == MAIN), None)
    if main is None or len(trials.singles) != len(trials.examples):
        return False
    path, (axis, *_) = next(iter(main.axes.items()))
    starts = [each.by_path[path].select(axis, main.margins(each)[0]) for each in dry.examples]
    if starts[0].is_floating_point() or not all(torch.equal(starts[0], other) for other in starts):
        return False
    masks = [dry.batch([example]).masks for example in trials.examples]
    for key, each in found.items():
        layout, axes = each.layout, each.layout.axes
        if each.steady and not each.has("random") and [follows.input for follows in axes.follows] == [MAIN]:
            rows = (layout.rows(alone[key].tensor, 1, mask) for alone, mask in zip(trials.singles, masks, strict=True))
            first, *others = (one.row(0).select(axes.follows[0].axis, 0) for one in rows)
            if any(10 * dry.rounding < difference(first, other) < math.inf for other in others):
                return True
    return False


def _target_key(number: int) -> Key:
    return Key("", number, "target")


def _unit_key(unit: Unit, found: dict[Key, BatchAxis]) -> Key:
    keys = [key for key in found if (key.layer, key.kind) == (unit.layer, "activation")]
    if not keys or any(key.call for key in keys):
        how = "is called several times a pass" if keys else "gives no tensor on the first samples"
        raise BadInput(f"target={unit}: that layer {how}. Name one that `hookrun layers` shows with one call.")
    layout = found[keys[0]].layout
    if (dim := layout.axes.unit) is None:
        raise BadInput(
            f"target={unit}: hookrun cannot tell the units in {layout.describe()}. Name the axes with axes=."
        )
    if unit.number >= layout.row_shape[dim - 1]:
        raise BadInput(f"target={unit}: that layer has the units 0 to {layout.row_shape[dim - 1] - 1}.")
    return keys[0]


def _outputs_read(number: int, readout: Readout, found: dict[Key, BatchAxis], values: Values) -> list[BatchAxis]:
    """The tensors that a target is taken from."""
    if isinstance(readout.target, Unit):
        return [found[_unit_key(readout.target, found)]]
    if callable(readout.target):
        return [found[key]] if (key := _target_key(number)) in found else []
    if readout.target != "sum":
        return [found[output_key(readout.logits or "")]]
    floats = [key for key in found if key.kind == "output" and values[key].is_float]
    return [replace(found[key], alone=found[key].alone or values[key].sizes is not None) for key in floats]


def _in_kept_batch(found: BatchAxis, varies: bool) -> BatchAxis:
    """For a batch that must stay whole, since its samples are coupled and the user asked for it."""
    if not found.alone:
        return found
    if found.layout.axis is None and found.steady and not varies:
        return BatchAxis(replace(found.layout, shared=True), [_SHARED])
    if found.layout.axis is None or found.reordered:
        return BatchAxis(found.layout, [_NOT_APART])
    findings = [COUPLED if finding.cause == "padding_dependent" else finding for finding in found.findings]
    return BatchAxis(found.layout, [*findings, _PADDED] if found.layout.axes.follow("other") else findings)


def _with_queries(layouts: dict[str, Layout], logits: str | None) -> dict[str, Layout]:
    """Rows of logits that follow no input are a detector's queries."""
    layout = layouts.get(logits) if logits is not None else None
    if logits is None or layout is None or layout.axes.names != ("", "") or not layout.axes.positions_known:
        return layouts
    return layouts | {logits: replace(layout, axes=Axes(("query", "class"), True))}


def _may_reorder(dry: DryRuns, plain: PlainRun, repairs: Repairs) -> bool:
    """That takes a value from each sample. A look at the batch as a whole, such as `mask.all()`, cannot do it."""
    if plain.ops.selects or not plain.ops.reads:
        return plain.ops.selects
    return trace_ops(dry, dry.examples, repairs, graph=plain.graph).reads != plain.ops.reads


def _shuffled(dry: DryRuns, ops: OpTrace, wanted: Wanted) -> dict[str, Finding]:
    detail = f"The model reorders its batch at {ops.shuffle_line}, so these rows may be in its order, not yours."
    return {layer: Finding("unsplit", detail) for layer in wanted if id(dry.layers[layer]) in ops.after_shuffle}
