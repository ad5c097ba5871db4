"""The requests of a pass, held against the dry runs: what is refused, and what the user is told beforehand."""

from collections.abc import Sequence

from hookrun.common.causes import Finding
from hookrun.common.messages import log
from hookrun.common.records import Findings
from hookrun.diagnosis import Diagnosis
from hookrun.errors import BadInput
from hookrun.runner.bench import Bench
from hookrun.runner.requests import Request
from hookrun.tensors.axes import Layout
from hookrun.tensors.reductions import REDUCED_KINDS, objection
from hookrun.tensors.targets import BadLabel

_PADDING_COUNTED = Finding(
    "padding_counted",
    "The model masks some positions, but the data does not say which, so the reduction counts them all.",
    "Give the data an attention_mask that the model takes, or use reduce=none.",
)


def vet(requests: Sequence[Request], diagnosis: Diagnosis, bench: Bench) -> Findings:
    """Raises for what cannot work, and returns the warnings that belong in the report."""
    caveats: Findings = {}
    for request in requests:
        if request.form.reduce != "none":
            caveats |= _check_reduction(request, diagnosis, bench)
    _check_labels(diagnosis, bench)
    if not any("attention" in request.tensors or request.methods for request in requests):
        _mention_attention(diagnosis)
    _mention_logits(diagnosis)
    return caveats


def _check_reduction(request: Request, diagnosis: Diagnosis, bench: Bench) -> Findings:
    how, caveats = request.form.reduce, {}
    names = {layer: name for name, layer in request.layers.items()}
    unmarked = diagnosis.masks and bench.dry.examples[0].mask is None and not diagnosis.picture and how != "cls"
    for key, found in diagnosis.findings.items():
        if key.kind not in REDUCED_KINDS or not request.wants(key) or not (layout := diagnosis.layout(key)):
            continue
        if reason := objection(how, layout.axes, bench.loaded.has_class_token):
            raise BadInput(
                f"reduce={how} does not fit the {key.name} of {names[key.layer]}, "
                f"whose shape is {_shape(layout)}: {reason}."
            )
        has_sizes = any(finding.cause in ("nested_tensor", "ragged") for finding in found)
        if unmarked and layout.axes.index("token") and not has_sizes:
            caveats[key._replace(variant=str(request.form))] = [_PADDING_COUNTED]
    return caveats


def _check_labels(diagnosis: Diagnosis, bench: Bench) -> None:
    classes, target = diagnosis.classes, bench.config.target
    if target in ("label", "loss") and diagnosis.needs_graph and classes:
        for index, label in enumerate(bench.samples.labels or ()):
            if not 0 <= label < classes:
                raise BadLabel(index, label, classes, target)


def _mention_attention(diagnosis: Diagnosis) -> None:
    for key, layout in diagnosis.layouts.items():
        if key.layer in diagnosis.attends and key.kind == "activation":
            log.info(
                "The output of %s is %s, not its attention map; hook=attention stores that.", key.layer, _shape(layout)
            )
            return


def _mention_logits(diagnosis: Diagnosis) -> None:
    path = diagnosis.readout.logits
    if path and diagnosis.outputs > 1 and path != ".logits":
        log.warning(
            "The model returns several tensors; output[%s] is taken as its logits. target= can name a function.",
            path[1:],
        )


def _shape(layout: Layout) -> str:
    return f"({', '.join(['sample', *map(str, layout.row_shape)])})"
