"""Which of a model's outputs are its logits, from the operations that made them."""

from typing import Any

from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from hookrun.diagnosis.facts import DiagnosisRequest
from hookrun.tensors import trees
from hookrun.tensors.targets import Readout, Target

_LOGIT_NAMES = ("logits", "out", "output", "outputs", "prediction", "predictions", "pred")
_PROJECTIONS = {"linear", "bilinear", "matmul", "__matmul__", "mm", "addmm", "bmm", "einsum"}
_PROJECTIONS |= {f"conv{kind}{dimensions}d" for kind in ("", "_transpose") for dimensions in (1, 2, 3)}
_NORMS = ("batch_norm", "layer_norm", "group_norm", "rms_norm", "instance_norm")
_RECURRENT = ("lstm", "gru", "rnn_tanh", "rnn_relu")
_RESHAPES = ("squeeze", "view", "reshape", "flatten", "contiguous", "float", "to", "clone", "__getitem__")


class Heads:
    """Notes how each tensor of a pass was made."""

    def __init__(self) -> None:
        self._last_weighted = ("", 0)  # the last projection, norm or recurrence, and the size of its result
        self._made_by: Any = WeakIdKeyDictionary()  # `projection` or `probabilities`
        self._projected_further: Any = WeakIdKeyDictionary()

    def note(self, name: str, given: list[Tensor], result: Any) -> None:
        if name in _RECURRENT:
            self._last_weighted = (name, 0)
        if not isinstance(result, Tensor) or result.is_nested or not given:
            return
        if name in _PROJECTIONS or name in _NORMS:
            self._last_weighted = (name, result.numel())
        if name in _PROJECTIONS:
            self._made_by[result], self._projected_further[given[0]] = "projection", True
        elif name in ("softmax", "sigmoid"):
            self._made_by[result] = "probabilities"
        elif name in (*_RESHAPES, "log_softmax") and given[0] in self._made_by:
            self._made_by[result] = "projection" if name == "log_softmax" else self._made_by[given[0]]

    def readout(self, output: Any, target: Target, request: DiagnosisRequest, model: nn.Module) -> Readout:
        paths = self._candidates(output)
        # Of several that are alike, only a tuple's first has a claim.
        if len(paths) == 1 or paths[:1] == [".0"]:
            tensor, declared = trees.leaves(output)[paths[0]], request.has_logits
            if declared is None and getattr(model, "num_classes", None) == 0:
                declared = False
            if declared is None:
                declared = paths[0] == ".logits" or target in ("label", "loss") or self._are_logits(tensor)
            if declared or isinstance(target, int):  # an index is meant, whatever it indexes
                return Readout(target, paths[0], probabilities=self._made_by.get(tensor) == "probabilities")
        return Readout("sum" if request.sum_if_no_logits else target)

    def _candidates(self, output: Any) -> list[str]:
        """The paths that could be the logits. In `(features, logits)` or `(picture, logits)`, only the second."""
        found = {p: t for p, t in trees.leaves(output).items() if _may_be_logits(t)}
        if named := [f".{name}" for name in _LOGIT_NAMES if f".{name}" in found]:
            return named[:1]
        signs = (
            lambda tensor: tensor not in self._projected_further,
            lambda tensor: self._made_by.get(tensor) == "projection",
            lambda tensor: tensor.ndim == 2,
        )
        for sign in signs:
            found = {path: tensor for path, tensor in found.items() if sign(tensor)} or found
        return list(found)

    def _are_logits(self, tensor: Tensor) -> bool:
        """False where it was pooled or picked from normalised or recurrent features: an embedding."""
        name, size = self._last_weighted
        ends_in_head = not name or name in _PROJECTIONS or (name == "batch_norm" and size == tensor.numel())
        return ends_in_head or tensor in self._made_by


def _may_be_logits(leaf: Any) -> bool:
    """A single number is a loss."""
    return isinstance(leaf, Tensor) and leaf.is_floating_point() and leaf.ndim > 0
