"""Every attribution method, with what it needs. The runner knows methods only through this table."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import Any, Literal

from torch import Tensor, nn

from hookrun.attribution import cams, flows, from_captum, inputs, own
from hookrun.common.causes import Finding
from hookrun.common.usercode import load_function
from hookrun.tensors.axes import Axes, SampleTensor, widened


@dataclass
class MethodInputs:
    """What a method is given about one batch."""

    values: Sequence[SampleTensor]  # what it reads: one tensor, or the attention of every layer
    gradients: Sequence[SampleTensor]
    masks: Mapping[str, Tensor]  # the batch's
    reads_last_token: bool  # the model predicts from its last token, and not from a class token
    function: Callable[[], inputs.ModelFunction]
    layer: nn.Module | None
    options: dict[str, Any]
    metrics: dict[str, Tensor] = field(default_factory=dict)  # what the method measures of itself
    findings: list[Finding] = field(default_factory=list)  # and what it warns of

    def like_values(self, tensor: Tensor) -> SampleTensor:
        return self._like(self.values[0].axes, self.values[0].tensor, tensor)

    def like_input(self, tensor: Tensor) -> SampleTensor:
        function = self.function()
        return self._like(function.axes, function.point, tensor)

    def _like(self, axes: Axes, source: Tensor, tensor: Tensor) -> SampleTensor:
        """`tensor` with the axes of `source`, or with those that are left once its channels are summed."""
        if tensor.ndim == source.ndim == len(axes.names) + 1:
            axes = axes if tensor.shape == source.shape else axes.without_grid()
            return SampleTensor(tensor, axes).masked_by(self.masks).without_padding()
        channels = axes.index("channel", "feature")
        if len(channels) == 1 and source.select(channels[0], 0).shape == tensor.shape:
            kept = axes.keeping([axis for axis in range(len(axes.names)) if axis + 1 != channels[0]])
            return SampleTensor(tensor, kept).masked_by(self.masks).without_padding()
        return SampleTensor(tensor, Axes(("",) * (tensor.ndim - 1)))


@dataclass(frozen=True, eq=False)
class Method:
    name: str  # as typed
    reads: Literal["layer", "input", "attention"]
    make: Callable[[MethodInputs], SampleTensor]
    needs_gradient: bool = True
    needs_positions: bool = False  # a grid or a sequence, to lay the map on
    pools: bool = False  # its weights are taken over all positions
    reruns: bool = False  # it runs the model again, at other inputs
    hooks_model: bool = False
    unsigned: bool = False  # its sign says which way to move the input, not whether that matters
    quickest: Mapping[str, Any] = field(default_factory=dict)  # the options for a rehearsal

    @property
    def varies_input(self) -> bool:
        return self.reads == "input" or self.reruns

    @property
    def stored_name(self) -> str:
        return self.name.rpartition(":")[2].rpartition(".")[2]


def _cam(formula: cams.Formula) -> Method:
    def make(given: MethodInputs) -> SampleTensor:
        return cams.class_activation_map(formula, given.values[0], given.gradients[0])

    return Method(
        formula.__name__, "layer", make, needs_positions=True, pools=formula in (cams.gradcam, cams.gradcam_pp)
    )


def _times_gradient(given: MethodInputs) -> SampleTensor:
    value, gradient = (widened(rows[0].tensor) for rows in (given.values, given.gradients))
    return replace(given.values[0], tensor=value * gradient)


def _saliency(given: MethodInputs) -> SampleTensor:
    return replace(given.values[0], tensor=given.gradients[0].tensor.abs())


def _smoothgrad(given: MethodInputs) -> SampleTensor:
    return given.like_values(inputs.smoothgrad(given.function(), **given.options))


def _integrated_gradients(given: MethodInputs) -> SampleTensor:
    integral = inputs.integrated_gradients(given.function(), **given.options)
    given.metrics["completeness_error"] = integral.error
    key, fix = "attribution_options.integrated_gradients", "steps=auto"
    if given.options.get("steps") == "auto":
        given.metrics["steps"], fix = integral.steps, f"steps={4 * inputs.AUTO_STEPS[-1]}"
    if not integral.is_complete.all():
        detail = "For at least one sample, its sum misses the target's change from the baseline by more than 5%."
        given.findings.append(Finding("incomplete_map", detail, f"{key}.{fix}"))
    return given.like_values(integral.attribution)


def _rollout(given: MethodInputs) -> SampleTensor:
    return flows.attention_map(flows.rollout, given.values, given.reads_last_token)


def _attention_relevance(given: MethodInputs) -> SampleTensor:
    flow = partial(flows.attention_relevance, gradients=[rows.tensor for rows in given.gradients])
    return flows.attention_map(flow, given.values, given.reads_last_token)


METHODS = {
    method.name: method
    for method in (
        *map(_cam, (cams.gradcam, cams.gradcam_pp, cams.hirescam, cams.layercam)),
        Method("grad_x_activation", "layer", _times_gradient),
        Method("saliency", "input", _saliency),
        Method("input_x_gradient", "input", _times_gradient),
        Method("smoothgrad", "input", _smoothgrad, reruns=True, unsigned=True, quickest={"samples": 1}),
        Method("integrated_gradients", "input", _integrated_gradients, reruns=True, quickest={"steps": 1}),
        Method("rollout", "attention", _rollout, needs_gradient=False),
        Method("attention_relevance", "attention", _attention_relevance),
    )
}


def find_method(name: str) -> Method:
    """One of `METHODS`, `captum.ClassName` or `file.py:fn`."""
    if ":" in name:
        return _own(name, load_function(name, "attribution"))
    return METHODS.get(name) or _captum(name)


@cache
def _captum(name: str) -> Method:
    kind = from_captum.find_class(name.removeprefix(from_captum.PREFIX))

    def make(given: MethodInputs) -> SampleTensor:
        tensor = from_captum.captum_map(kind, given.options, given.function(), given.layer)
        return given.like_values(tensor) if from_captum.maps_layer(kind) else given.like_input(tensor)

    return Method(name, "layer" if from_captum.takes_layer(kind) else "input", make, reruns=True, hooks_model=True)


@cache
def _own(name: str, function: Callable[..., Any]) -> Method:
    def of_layer(given: MethodInputs) -> SampleTensor:
        activation, gradient = (widened(rows[0].tensor).clone() for rows in (given.values, given.gradients))
        return given.like_values(own.own_map(name, function, activation, gradient.expand_as(activation), given.options))

    def of_input(given: MethodInputs) -> SampleTensor:
        return given.like_values(own.input_map(name, function, given.function(), given.options))

    if own.reads_layer(function):
        return Method(name, "layer", of_layer, hooks_model=True)
    return Method(name, "input", of_input, reruns=True, hooks_model=True)
