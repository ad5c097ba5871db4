"""One of the user's forward passes, and the gradients that their backward passes bring to it."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from hookrun.capturing.forward import forward, graph_nodes
from hookrun.capturing.layers import Layers
from hookrun.capturing.repairs import Repairs
from hookrun.capturing.taps import Recorder, Wanted
from hookrun.capturing.torch_private import is_transformed, leaf_of
from hookrun.capturing.values import Value
from hookrun.common.causes import Finding
from hookrun.common.records import GRADIENT_KINDS, Findings, Key, value_key
from hookrun.diagnosis import Diagnosis
from hookrun.diagnosis.diagnose import GRAPH_OFF
from hookrun.live.trace import LayerResult
from hookrun.tensors import trees
from hookrun.tensors.batch import Batch

_NO_GRAPH = Finding("no_grad", "The model was called with the graph off.", "Call it outside torch.no_grad().", True)
_NO_BACKWARD = Finding("no_target", "No backward pass has reached this forward pass.", "Call loss.backward().", True)
_NOT_REACHED = Finding(
    "never_called",
    "The latest call to the model did not reach it.",
    "Read the trace after a call that does. If you replaced the layer, start a new with block.",
    skips=True,
)
_ONE_OF_SEVERAL = Finding(
    "reused",
    "The backward pass also went through an earlier call to the model, which the trace no longer holds.",
    "To keep both, give each call a with block of its own.",
)
_PADDING_USED = Finding(
    "padding_counted",
    "Your loss depends on padded positions, so their gradient is kept. Their activations are shown as zero.",
    "If that is not meant, leave the padding out of the loss.",
)
_PASSED_BY = Finding(
    "unused_output",
    "Your backward pass did not come this way: the loss uses nothing that follows from it, or inputs= left it out.",
    "Call backward() on a loss that depends on it, without inputs=.",
    skips=True,
)
_CUT_OFF = Finding(
    "detached",
    "In this call no output of the model is connected to it.",
    "Look for a detach() or a no_grad() between it and the output.",
    skips=True,
)
_OTHER_AXIS = "If the samples are not on the first axis of your input, pass sample_axis=."
_UNEXAMINED = Finding(
    "unsplit",
    "The model does not run on a part of your arguments, so nothing was checked, and it is as the layer gave it.",
    _OTHER_AXIS,
)
_WHOLE = "In your own batch it cannot be put in the samples' order, so it is as the layer gave it."
_SPLIT_ALONE = ("batch_axis", "no_batch_axis", "ragged")


class CapturedCall:
    """One call of the user's to the model. It is read once `run` has returned and `diagnosis` is set."""

    diagnosis: Diagnosis
    successor: "CapturedCall | None" = None  # which took its place in the trace

    def __init__(self, layers: Layers, wanted: Wanted, repairs: Repairs) -> None:
        self.layers, self.wanted, self._repairs = layers, wanted, repairs
        self.recorder = Recorder(wanted, repairs, _on_the_way)
        self._is_one_of_several = self._backward_came = False
        self._whole: dict[Key, Tensor] = {}  # the gradients of outputs that also feed their siblings
        self.unread: set[str] = set(wanted)
        self.dropped: dict[str, int] = {}  # how many calls before this one went unread, by layer

    def run(self, batch: Batch) -> Any:
        result = forward(self.layers, batch, [self._repairs, self.recorder])
        self.called, self._count, self._masks = result.layers_called, len(batch), batch.masks
        for key, probe in self.recorder.probes.items():
            probe.zero.grad = None  # from a gradient that the model took for itself
            if probe.edge is not None:
                probe.edge.node.register_prehook(partial(_keep_whole, self._whole, key, probe.edge.output_nr))
        outputs = trees.tensors(result.output) if self.recorder.probes else []
        self._connected = {id(leaf_of(node)) for node in graph_nodes(outputs)}
        for tensor in outputs:
            if tensor.grad_fn is not None:
                tensor.grad_fn.register_prehook(self._note_backward)
        return result.output

    def count_dropped(self, layer: str, earlier: "CapturedCall") -> None:
        """`earlier` gives way to this call. One that had its backward pass was a step of training, and is no loss."""
        if layer in earlier.unread and layer in earlier.called and not earlier._backward_came:
            self.dropped[layer] = earlier.dropped.get(layer, 0) + 1

    def _note_backward(self, _: Any) -> None:
        self._backward_came = True
        if self.successor is not None:
            self.successor._is_one_of_several = True

    def read(self, layer: str) -> LayerResult:
        self.unread.discard(layer)
        values = {key: value for key, value in self.recorder.values.items() if key.layer == layer}
        findings = {
            key: [self._in_own_loop(finding) for finding in found]
            for key, found in self.diagnosis.targets[0].findings.items()
            if key.layer == layer
        }
        for key, probe in self.recorder.probes.items():
            if key.layer == layer and (gradient := self._whole.get(key, probe.zero.grad)) is not None:
                values[key] = probe.to_value(gradient)
            elif key.layer == layer and not any(finding.skips for finding in findings.get(key, ())):
                findings.setdefault(key, []).append(self._why_no_gradient(probe.zero))
        for found in findings.values():
            if layer not in self.called and not any(finding.skips for finding in found):
                found.append(_NOT_REACHED)
        tensors = {key: self._by_sample(key, value, findings) for key, value in values.items()}
        caveats = [_ONE_OF_SEVERAL] if self._is_one_of_several else []
        if self.dropped.get(layer) and not caveats:
            detail = f"It is of the last of {self.dropped[layer] + 1} calls to the model; the others were never read."
            caveats.append(Finding("calls_dropped", detail, "Read the trace after each call, or use hookrun.run."))
        if self._count > 1 and layer in self.diagnosis.batching.shuffled:
            caveats.append(self.diagnosis.batching.shuffled[layer])
        for key in tensors:
            findings[key] += caveats
        return LayerResult(tensors, findings, self._count)

    def _in_own_loop(self, finding: Finding) -> Finding:
        if finding.cause == "samples_coupled" and not self.diagnosis.model.picture:
            return replace(finding, fix=_OTHER_AXIS)
        return _NO_GRAPH if finding == GRAPH_OFF else finding

    def _why_no_gradient(self, zero: Tensor) -> Finding:
        if id(zero) not in self._connected:
            return _CUT_OFF
        came = self._backward_came or any(probe.zero.grad is not None for probe in self.recorder.probes.values())
        return _PASSED_BY if came else _NO_BACKWARD

    def _by_sample(self, key: Key, value: Value, findings: Findings) -> Tensor:
        layout, found = self.diagnosis.layout(key), findings.setdefault(key, [])
        reordered = self._count > 1 and layout is not None and self.diagnosis.tensors[value_key(key)].reordered
        if layout and not reordered and (self._count == 1 or layout.fits(value.tensor, self._count)):
            rows = layout.rows(value.tensor, self._count, self._masks, value.sizes)
            masked = rows.without_padding().tensor
            if key.kind in GRADIENT_KINDS and not rows.axes.index("key") and _was_cleared(rows.tensor, masked):
                found.append(_PADDING_USED)
                return rows.tensor
            return masked
        # In a results file `batch_axis` means that the sample is now on axis 0, which must not be claimed here.
        causes = [
            "unsplit" if finding.cause == "batch_axis" else finding.cause
            for finding in found
            if finding.cause in _SPLIT_ALONE
        ]
        found[:] = [finding for finding in found if finding.cause not in _SPLIT_ALONE]
        found.append(Finding([*causes, "data_dependent"][0], _WHOLE) if self.diagnosis.examined else _UNEXAMINED)
        return value.tensor


def _keep_whole(kept: dict[Key, Tensor], key: Key, number: int, gradients: tuple[Any, ...]) -> None:
    if (gradient := gradients[number]) is not None and not is_transformed(gradient):
        kept[key] = gradient.detach() + kept.get(key, 0)


def _was_cleared(tensor: Tensor, masked: Tensor) -> bool:
    return (
        masked is not tensor and masked.shape == tensor.shape and bool(tensor.count_nonzero() > masked.count_nonzero())
    )


def _on_the_way(zero: Tensor, upstream: Tensor) -> Tensor:
    addend: Tensor = _OnTheWay.apply(zero, upstream) if upstream.requires_grad and torch.is_grad_enabled() else zero
    return addend


class _OnTheWay(torch.autograd.Function):
    """Puts a probe on the way to whatever lies upstream, where `backward(inputs=...)` and `grad` come by too."""

    @staticmethod
    def forward(ctx: Any, zero: Tensor, upstream: Tensor) -> Tensor:
        ctx.zero = zero
        return zero.detach()

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor) -> Tensor:
        return torch.zeros_like(ctx.zero)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        (gradient,), zero = gradients, ctx.zero
        # Under create_graph, it is left to the leaf: `backward` reaches that, and a gradient penalty's `grad` does not.
        if torch.is_grad_enabled() or is_transformed(gradient):
            return gradient, None
        zero.grad = gradient.clone(memory_format=torch.contiguous_format) if zero.grad is None else zero.grad + gradient
        return None, None
