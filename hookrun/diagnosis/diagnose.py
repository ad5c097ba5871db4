"""The dry runs in order: does the model run, does each layer fire, where are the samples, does a gradient arrive."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import product, takewhile
from operator import eq

from torch import Tensor

from hookrun.capturing.repairs import Repairs
from hookrun.capturing.taps import Wanted
from hookrun.common.causes import Finding
from hookrun.common.patterns import as_override
from hookrun.common.records import (
    GRADIENT_KINDS,
    Findings,
    Key,
    Noted,
    by_key,
    by_layer_and_kind,
    gradient_key,
    value_kind,
)
from hookrun.common.schema import TENSORS
from hookrun.diagnosis.dry import DryRuns, ModelRaised
from hookrun.diagnosis.facts import Diagnosis, DiagnosisRequest, ModelFacts, TargetFacts
from hookrun.diagnosis.firing import Firing, check_firing
from hookrun.diagnosis.gradients import GradientFacts, check_gradients
from hookrun.diagnosis.inputs import is_flags
from hookrun.diagnosis.ops import PlainRun, trace_ops
from hookrun.diagnosis.samples import SamplePlaces, find_samples
from hookrun.diagnosis.volumes import find_volume
from hookrun.tensors import trees
from hookrun.tensors.targets import Readout, Unit

GRAPH_OFF = Finding("no_grad", "modes.no_grad=true turns the graph off.", "modes.no_grad=auto", skips=True)
_NOT_FLOAT = Finding(
    "not_float", "Integers, booleans and quantised values have no gradient.", "hook=forward", skips=True
)
_NO_TARGET = Finding(
    "no_target",
    "The model's output holds nothing that is known to be logits; target= can name an index or a function.",
    "target=sum",
    True,
)
_NESTED_GRADIENT = Finding(
    "nested_tensor", "The fast path's nested tensors have no gradient.", "modes.fast_path=auto", True
)


def diagnose(dry: DryRuns, request: DiagnosisRequest) -> Diagnosis:
    """Examine the model on the examples. Raises `ModelRaised` if it does not run on them at all."""
    asks_gradient = any(kind in GRADIENT_KINDS for kinds in request.wanted.values() for kind in kinds)
    differentiates = asks_gradient and request.modes.no_grad is not True
    values_wanted = {layer: {*map(value_kind, kinds)} for layer, kinds in request.wanted.items()}

    plain = _run_as_it_came(dry, request.modes.no_grad, differentiates)
    firing = check_firing(dry, plain, values_wanted, request.modes.fast_path, differentiates)
    exposed = frozenset(target.layer for target in request.targets if isinstance(target, Unit))
    firing = firing._replace(repairs=replace(firing.repairs, exposed=exposed))
    readouts = [plain.ops.heads.readout(plain.ops.output, target, request, dry) for target in request.targets]
    places = find_samples(dry, plain, values_wanted, firing.repairs, readouts, differentiates, request)

    repairs, by_source = firing.repairs, {}
    for source in dict.fromkeys(readout.source for readout in places.readouts):
        alike = [readout for readout in places.readouts if readout.source == source]
        gradients = _gradients(dry, request, plain, firing, places, repairs, alike, differentiates)
        noted = [*firing.findings, *places.findings, *places.gradient_findings[source], *gradients.findings]
        findings = _by_tensor(request.wanted, places.tensors, noted, firing.unfired, list(plain.ops.fused))
        classes = _count_classes(dry, plain, firing.repairs, alike[0], places.batching.needs_batch_of_one)
        by_source[source] = TargetFacts(alike[0], findings, gradients.needs_graph, gradients.failing, classes)
        repairs = gradients.repairs

    all_fire = bool(firing.returned) and {layer for layer, _ in firing.returned} == request.wanted.keys()
    may_stop = all_fire and places.call_orders <= {firing.returned} and _is_settled(dry, plain, firing.returned[-1][0])
    return Diagnosis(
        repairs,
        tuple(replace(by_source[readout.source], readout=readout) for readout in places.readouts),
        places.tensors,
        places.batching,
        _model_facts(dry, plain, places),
        firing.returned,
        stores_target=request.stores_target,
        stop_after=firing.returned[-1] if may_stop else None,
    )


def _is_settled(dry: DryRuns, plain: PlainRun, layer: str) -> bool:
    """Whether values steer the model only by tests ahead of a layer's end, as whether a batch of text has padding."""
    ops = plain.ops
    only_tests = not (ops.selects or ops.reads_numbers or ops.uses_multihead)
    return not ops.data_dependent or (only_tests and id(dry.layers[layer]) in ops.after_reads)


def _run_as_it_came(dry: DryRuns, no_grad: bool | str, differentiates: bool) -> PlainRun:
    """Find a batch size and a graph mode in which the model runs with no hook on it."""
    usual, failures = differentiates or no_grad is False, []  # as a plain hook's script would run it
    for graph, count in product([usual] if no_grad is True else [usual, not usual], (2, 1)):
        samples = dry.examples[:count]
        try:
            output = dry.run(samples, Repairs(), graph=graph).output
            break
        except ModelRaised as raised:
            failures.append(raised)
    else:
        raise failures[0]
    keep_graph = graph and (no_grad is False or not usual)
    if graph and not keep_graph:
        try:
            dry.as_it_came(samples[: 1 + dry.layers.model.training])
        except ModelRaised:  # as when it adds a tensor hook, or takes a gradient of its own
            keep_graph = True
    repairs = Repairs(keep_graph=keep_graph)
    ops = trace_ops(dry, samples, repairs, graph=graph)
    return PlainRun(samples, graph, repairs, trees.map_tensors(Tensor.detach, output), ops)


def _gradients(
    dry: DryRuns,
    request: DiagnosisRequest,
    plain: PlainRun,
    firing: Firing,
    places: SamplePlaces,
    repairs: Repairs,
    readouts: Sequence[Readout],
    differentiates: bool,
) -> GradientFacts:
    """Rule out the gradients that cannot be had, and try the others. `readouts` all read the same outputs."""
    keys, ruled_out = [], []
    for key, facts in places.tensors.items():
        gradient = gradient_key(key)
        if gradient.kind not in request.wanted[key.layer]:
            continue
        if request.modes.no_grad is True:
            ruled_out.append((gradient, GRAPH_OFF))
        elif not facts.is_float:
            ruled_out.append((gradient, _NOT_FLOAT))
        elif not readouts[0].exists:
            ruled_out.append((gradient, _NO_TARGET))
        elif key in firing.on_fast_path:
            ruled_out.append((gradient, _NESTED_GRADIENT))
        else:
            keys.append(gradient)
    # A layer that the examples never reached may yet fire, and would then want its gradient.
    may_yet_fire = plain.ops.data_dependent and {layer for layer, _ in firing.returned} != request.wanted.keys()
    if not (differentiates and readouts[0].exists and (keys or may_yet_fire)):
        return GradientFacts(repairs, ruled_out, needs_graph=False)
    repairs = replace(repairs, force_grad=request.modes.force_grad)
    checked = check_gradients(dry, plain, request.wanted, repairs, readouts, places.batching, keys)
    return checked._replace(findings=[*ruled_out, *checked.findings])


def _count_classes(dry: DryRuns, plain: PlainRun, repairs: Repairs, readout: Readout, alone: bool) -> int | None:
    samples, output = plain.samples, plain.ops.output
    if alone and len(samples) > 1 and readout.logits is not None:
        samples = samples[:1]
        output = dry.run(samples, repairs).output
    scores = readout.scores(output, dry.batch(samples))
    return None if scores is None else readout.class_logits(scores).shape[1]


def _model_facts(dry: DryRuns, plain: PlainRun, places: SamplePlaces) -> ModelFacts:
    example, ops = dry.examples[0], plain.ops
    masks = ops.masks or (not example.is_batch and any(map(is_flags, example.inputs[1:])))
    return ModelFacts(
        picture=next((each.picture_size(example) for each in dry.inputs if each.is_picture), None),
        volume=find_volume(example, ops.sizes),
        input_shapes=dry.batch([example]).shapes,
        outputs=len(trees.leaves(ops.output)),
        masks_unmarked=masks and not any(each.is_marked for each in dry.inputs),
        leads_with_summary=places.leads_with_summary,
        has_fast_path=ops.uses_multihead,
        attends=tuple(ops.fused),
        last_leaf=next((dry.layers.name_of(m) for m in reversed(ops.called.values()) if not [*m.children()]), None),
        largest_bytes=ops.largest_bytes // len(plain.samples),
    )


def _by_tensor(
    wanted: Wanted, seen: Iterable[Key], noted: Noted, by_layer: Mapping[str, Finding], attending: Sequence[str]
) -> Findings:
    """One entry for each tensor asked for, and for no other.

    `seen` are the values that the examples gave, and `attending` the layers that call a fused kernel.
    """
    known, by_kind = by_key(noted), by_layer_and_kind(seen)
    findings: Findings = {}
    for layer, kinds in wanted.items():
        common = [by_layer[layer]] if layer in by_layer else []
        for kind in (kind for kind in (*TENSORS, "heads", "heads_gradient") if kind in kinds):
            keys = [key._replace(name=kind + key.path) for key in by_kind.get((layer, value_kind(kind)), [])]
            for key in keys:
                findings[key] = [f for f in common + known.get(key, []) if _concerns(f, kind, kinds)]
            if not keys:
                missed = [replace(finding, skips=True) for finding in known.get(Key(layer, 0, kind), ())]
                absent = [f for f in (*common, *missed) if f.skips] or [_no_tensor(layer, kind, attending)]
                findings[Key(layer, 0, kind)] = absent
    return findings


def _concerns(finding: Finding, kind: str, kinds: Iterable[str]) -> bool:
    """A module backward hook's faults matter to those who asked for what it gives."""
    as_module_hook = "input_gradient" in kinds and (kind == "input_gradient" or "activation" not in kinds)
    return finding.cause != "module_hook_fails" or as_module_hook


def _no_tensor(layer: str, kind: str, attending: Sequence[str]) -> Finding:
    if value_kind(kind) not in ("attention", "heads"):
        side = "is given" if value_kind(kind) == "input" else "returns"
        return Finding("no_tensor", f"The layer {side} no tensor.", "Choose the layer before or after it.", True)
    nearest = max(reversed(attending), key=lambda other: _shared_parts(layer, other), default=None)
    fix = as_override([nearest]) if nearest else "Choose a layer that contains an attention block."
    return Finding(
        "no_tensor", "No attention map is computed inside this layer by a softmax or a fused kernel.", fix, skips=True
    )


def _shared_parts(name: str, other: str) -> int:
    return len(list(takewhile(bool, map(eq, name.split("."), other.split(".")))))
