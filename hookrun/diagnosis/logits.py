"""Which of a model's outputs are its logits, from the operations that made them."""

import re
from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from hookrun.diagnosis.dry import DryRuns
from hookrun.diagnosis.facts import DiagnosisRequest
from hookrun.tensors import trees
from hookrun.tensors.targets import Formula, Readout, Target

_LOGIT_NAMES = ("logits", "out", "output", "outputs", "prediction", "predictions", "pred")
_PROJECTIONS = {"linear", "bilinear", "matmul", "__matmul__", "mm", "addmm", "bmm", "einsum"}
_PROJECTIONS |= {"cdist", "cosine_similarity"}
_PROJECTIONS |= {f"conv{kind}{dimensions}d" for kind in ("", "_transpose") for dimensions in (1, 2, 3)}
_NOT_LOGITS = re.compile("box|embed|latent|feature")
_FEW_FEATURES = 64
_NORMS = ("batch_norm", "layer_norm", "group_norm", "rms_norm", "instance_norm")
_RECURRENT = ("lstm", "gru", "rnn_tanh", "rnn_relu")
_RESHAPES = ("squeeze", "view", "reshape", "flatten", "contiguous", "float", "to", "clone", "__getitem__")


class Heads:
    """Notes how each tensor of a pass was made."""

    def __init__(self) -> None:
        self._last_weighted = ("", 0)  # the last projection, norm or recurrence, and the size of its result
        self._made_by: Any = WeakIdKeyDictionary()  # `projection`, `softmax` or `sigmoid`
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
            self._made_by[result] = name
        elif name in (*_RESHAPES, "log_softmax") and given[0] in self._made_by:
            self._made_by[result] = "projection" if name == "log_softmax" else self._made_by[given[0]]

    def readout(self, output: Any, target: Target, request: DiagnosisRequest, dry: DryRuns) -> Readout:
        paths, model = self._candidates(output), dry.layers.model
        # Of several that are alike, only a tuple's first has a claim.
        if len(paths) == 1 or paths[:1] == [".0"]:
            tensor, declared = trees.leaves(output)[paths[0]], request.has_logits
            if declared is None and getattr(model, "num_classes", None) == 0:
                declared = False
            if declared is None:
                is_said = paths[0].endswith("logits") or target in ("label", "loss", "next_token_loss")
                declared = is_said or self._are_logits(paths[0], tensor, dry.examples[0].inputs)
            if declared or isinstance(target, int | Formula):  # an index is meant, whatever it indexes
                labels = getattr(getattr(model, "config", None), "num_labels", None)
                is_squashed = self._made_by.get(tensor) in ("softmax", "sigmoid")
                return Readout(target, paths[0], probabilities=is_squashed, no_object=labels == tensor.shape[-1] - 1)
        return Readout("sum" if request.sum_if_no_logits else target)

    def _candidates(self, output: Any) -> list[str]:
        """The paths that could be the logits. In `(features, logits)` or `(picture, logits)`, only the second."""
        found = {p: t for p, t in trees.leaves(output).items() if _may_be_logits(t)}
        if named := [f".{name}" for name in _LOGIT_NAMES if f".{name}" in found]:
            return named[:1]
        if any("box" in path for path in found):  # a detector, whose other outputs are the scores of those boxes
            return [path for path in found if path.endswith("logits")][:1]
        signs = (
            lambda tensor: tensor not in self._projected_further,
            lambda tensor: self._made_by.get(tensor) == "projection",
            lambda tensor: tensor.ndim == 2,
        )
        for sign in signs:
            found = {path: tensor for path, tensor in found.items() if sign(tensor)} or found
        return list(found)

    def _are_logits(self, path: str, tensor: Tensor, inputs: Sequence[Tensor]) -> bool:
        made_by, rows = self._made_by.get(tensor), tensor.detach().float()
        if made_by == "softmax":
            return True
        is_unit = rows.ndim > 1 and any(
            rows.shape[axis] > 1 and bool(((rows.norm(dim=axis) - 1).abs() < 1e-3).all()) for axis in (1, -1)
        )
        # A denoiser's or an autoencoder's output is shaped as its input, which a few features may be by chance.
        is_like_input = any(each.is_floating_point() and each.shape == rows.shape[1:] for each in inputs)
        is_like_input &= rows.ndim > 3 or rows[0].numel() >= _FEW_FEATURES
        is_boxes = made_by == "sigmoid" and rows.ndim == 3 and rows.shape[-1] == 4
        if _NOT_LOGITS.search(path) or is_boxes or (is_unit and made_by is None) or (is_like_input and path != ".out"):
            return False
        name, size = self._last_weighted
        ends_in_head = not name or name in _PROJECTIONS or (name == "batch_norm" and size == tensor.numel())
        are_distances = rows.ndim == 2 and bool((rows <= 0).all())  # negated, as a few-shot model's are
        # Anything else was pooled or picked from normalised or recurrent features, and is an embedding.
        return ends_in_head or made_by is not None or are_distances


def _may_be_logits(leaf: Any) -> bool:
    """A single number is a loss."""
    return isinstance(leaf, Tensor) and leaf.is_floating_point() and leaf.ndim > 0
