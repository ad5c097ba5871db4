"""The attribution maps of a pass, before it starts: what they need recorded, and whether they fit the model."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from hookrun.attribution.cams import has_map_positions
from hookrun.attribution.methods import METHODS, Method
from hookrun.attribution.metrics import CURVES
from hookrun.capturing.recorder import Wanted
from hookrun.common.causes import Finding
from hookrun.common.messages import log
from hookrun.common.patterns import ROOT
from hookrun.common.records import Findings, Key, gradient_key
from hookrun.diagnosis import Diagnosis
from hookrun.errors import BadInput
from hookrun.runner.bench import Bench
from hookrun.runner.requests import Request
from hookrun.runner.scene import token_embedding

Asked = Mapping[Method, Sequence[str]]  # each method's layers; none for one that reads no single layer

_CAVEATS = ("samples_coupled", "random", "foreign_hook", "detached", "no_grad", "output_moved")
_NO_POSITIONS = Finding(
    "no_positions",
    "The layer has no grid or sequence to lay a map on.",
    "Let hookrun choose the layer, or name its axes.",
    skips=True,
)


@dataclass
class MapPlan:
    sources: dict[Key, tuple[Method, list[Key]]]  # each map that can be made, and the tensors that it is made from
    findings: Findings  # of every map asked for
    input: Key | None  # the model's first float input, or the embeddings of its tokens
    reads_last_token: bool


def asked_maps(requests: Sequence[Request]) -> Asked:
    asked: dict[Method, list[str]] = {}
    for request in requests:
        for method in request.methods:
            layers = request.layers.values() if method.reads == "layer" else ()
            asked[method] = list(dict.fromkeys([*asked.get(method, ()), *layers]))
    return asked


def tensors_for_maps(asked: Asked, bench: Bench) -> Wanted:
    wanted: dict[str, set[str]] = {}
    input_layer = _input_layer(bench)
    value, gradient = ("input", "input_gradient") if input_layer == ROOT else ("activation", "gradient")
    for method, layers in asked.items():
        if method.reads == "attention":
            wanted.setdefault(ROOT, set()).update(["attention"] + ["attention_gradient"] * method.needs_gradient)
        for layer in layers:
            wanted.setdefault(layer, set()).update(("activation", "gradient"))
        if input_layer and _varies_input(method):
            wanted.setdefault(input_layer, set()).update((value, gradient))
        elif input_layer and draws_curves(bench.config.metrics):
            wanted.setdefault(input_layer, set()).add(value)
    return wanted


def plan_maps(asked: Asked, diagnosis: Diagnosis, bench: Bench) -> MapPlan:
    """Raises if a method or a metric has no meaning for this model."""
    fit = _Fit(diagnosis, bench)
    for method, layers in asked.items():
        if reason := fit.objection(method, layers):
            raise BadInput(f"attribution=[{method.name}] does not fit: {reason}. {_alternatives(bench, method)}")
    if asked and draws_curves(bench.config.metrics):
        layout = diagnosis.layouts.get(fit.input) if fit.input else None
        if diagnosis.readout.logits is None or layout is None or not has_map_positions(layout.axes):
            raise BadInput("The deletion and insertion metrics need a classifier of pictures or sequences.")
        diagnosis.stop_after = None  # they follow the predicted class
    if fit.input and fit.input.path and any(method.reads == "input" for method in asked):
        log.info("The model has several inputs. The maps are of the first that holds floats: %s.", fit.input.path[1:])
    plan = MapPlan({}, {}, fit.input, diagnosis.picture is None and not bench.loaded.has_class_token)
    for method, layers in asked.items():
        for key, choices in fit.choices(method, layers).items():
            judged = [(sources, fit.inherited(method, sources[0])) for sources in choices]
            sources, plan.findings[key] = min(judged, key=lambda choice: any(finding.skips for finding in choice[1]))
            if not any(finding.skips and finding.cause != "never_called" for finding in plan.findings[key]):
                plan.sources[key] = method, sources
    return plan


def draws_curves(metrics: Sequence[str]) -> bool:
    return any(metric in CURVES for metric in metrics)


def _varies_input(method: Method) -> bool:
    return method.reads == "input" or method.reruns


def _input_layer(bench: Bench) -> str | None:
    if any(tensor.is_floating_point() for tensor in bench.dry.examples[0].inputs):
        return ROOT
    return bench.layers.name_of(token_embedding(bench.layers.model))


def _alternatives(bench: Bench, refused: Method) -> str:
    """Found by asking the model for everything that any method needs."""
    layers = list(bench.layers.select(["**", ROOT]).values())
    asked = {method: [*layers[:3], *layers[-12:]] if method.reads == "layer" else [] for method in METHODS.values()}
    fit = _Fit(bench.diagnose(tensors_for_maps(asked, bench)), bench)
    others = [m for m in asked if m is not refused and not (m.needs_positions and refused.needs_positions)]
    fitting = [method.name for method in others if not fit.objection(method, asked[method])]
    return f"These do: {', '.join(fitting)}." if fitting else "No other method does."


class _Fit:
    """What the dry runs say about the tensors that the methods read."""

    def __init__(self, diagnosis: Diagnosis, bench: Bench) -> None:
        self._diagnosis, self._bench = diagnosis, bench
        layer = _input_layer(bench)
        at_input = self._keys(layer, "input" if layer == ROOT else "activation")
        self.input = next((key for key in at_input if key in diagnosis.floats), None)
        self._attention = self._keys(ROOT, "attention")

    def _keys(self, layer: str | None, kind: str) -> list[Key]:
        return [key for key in self._diagnosis.layouts if key.layer == layer and key.kind == kind]

    def _lacks_positions(self, key: Key) -> bool:
        layout = self._diagnosis.layouts.get(key)
        return layout is not None and not has_map_positions(layout.axes)

    def objection(self, method: Method, layers: Sequence[str]) -> str | None:
        if method.needs_gradient and self._bench.config.modes.no_grad is True:
            return "it needs gradients, which modes.no_grad=true turns off"
        if method.needs_gradient and not self._diagnosis.readout.exists:
            return "it needs a target, and the output holds no logits (set target=sum, or name a function)"
        if _varies_input(method) and self.input is None:
            return "it has neither a float input nor an embedding of its tokens"
        outputs = [key for layer in layers for key in self._keys(layer, "activation")]
        if method.needs_positions and outputs and all(map(self._lacks_positions, outputs)):
            return f"{layers[0]} has no grid or sequence to lay a map on (leave layers unset, or set axes=)"
        return self._objection_to_attention() if method.reads == "attention" else None

    def _objection_to_attention(self) -> str | None:
        layouts = [self._diagnosis.layouts[key] for key in self._attention]
        sizes = {size for layout in layouts for size in layout.row_shape[-2:]}
        if not layouts:
            return "the model computes no attention"
        if len(sizes) > 1 or any("window" in layout.axes.names for layout in layouts):
            return "its attention is not over the same tokens in every layer"
        if self._diagnosis.picture and (not layouts[0].axes.prefix or self._bench.loaded.has_class_token is False):
            return "the model has no class token"
        return None

    def choices(self, method: Method, layers: Sequence[str]) -> dict[Key, list[list[Key]]]:
        """Each map, with what it could be made from: a layer that returns several tensors offers each of them."""
        if method.reads != "layer":
            sources = [self.input] if self.input and method.reads == "input" else self._attention
            return {Key("", 0, method.stored_name, "attributions"): [sources]}
        choices: dict[Key, list[list[Key]]] = {}
        for layer in layers:
            for key in self._diagnosis.findings:
                if key.layer == layer and key.kind == "activation":
                    choices.setdefault(key._replace(name=method.stored_name), []).append([key])
        return choices

    def inherited(self, method: Method, source: Key) -> list[Finding]:
        """A map inherits the reason why its gradient is missing, and the warnings that carry over."""
        found = self._diagnosis.findings.get(gradient_key(source) if method.needs_gradient else source, [])
        found = [finding for finding in found if finding.skips or finding.cause in _CAVEATS]
        return found + [_NO_POSITIONS] * (method.needs_positions and self._lacks_positions(source))
