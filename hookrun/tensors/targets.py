"""The number that is differentiated for each sample."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy
from torch.nn.utils.rnn import pad_sequence

from hookrun.errors import BadInput, explain
from hookrun.tensors import trees
from hookrun.tensors.axes import GRID, Follows, Layout, SampleTensor, pad_along, widened
from hookrun.tensors.batch import Batch, Sample, stack

_NO_TOKEN = -100


@dataclass(frozen=True)
class Term:
    """One logit or log-probability of a formula."""

    sign: int
    is_log: bool
    classes: Callable[[Sample], Sequence[int]]  # one class, or the tokens of an answer
    longest: int
    highest: int  # the largest class of any sample
    where: str  # that sample, for messages


@dataclass(frozen=True)
class Formula:
    """Such as `logit(answer)-logit(wrong)`."""

    text: str
    terms: tuple[Term, ...] = field(compare=False)

    def __str__(self) -> str:
        return self.text

    @property
    def is_continued(self) -> bool:
        """Whether an answer has several tokens, which the model must be given one after another."""
        return any(term.longest > 1 for term in self.terms)


@dataclass(frozen=True)
class Unit:
    """The mean of one channel or feature of a layer."""

    layer: str
    number: int

    def __str__(self) -> str:
        return f"unit({self.layer}:{self.number})"


Target = str | int | Formula | Unit | Callable[[Any, Any], Tensor]


class BatchView(dict[Any, Any]):
    """What a target function is given: the dataset's own fields, and `input`, `label`, `id` and `mask`."""

    def __init__(self, batch: Batch) -> None:
        device = next((tensor.device for tensor in batch.inputs), None)
        super().__init__(id=[sample.id for sample in batch.samples], label=batch.labels, mask=batch.mask)
        self["input"] = batch.args[0] if batch.args else next(iter(batch.kwargs.values()), None)
        for name in batch.samples[0].extras.keys() - batch.kwargs.keys():
            self[name] = trees.map_tensors(lambda t: t.to(device), _gather([s.extras[name] for s in batch.samples]))
        self.update(batch.kwargs)
        self._item = (*batch.args, batch.labels)

    def __missing__(self, key: Any) -> Any:
        if isinstance(key, int):  # as in the (inputs, labels) of a DataLoader
            return self._item[key]
        raise KeyError(f"{key!r}; the batch has {', '.join(map(str, self))}")

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"{name!r}; the batch has {', '.join(map(str, self))}")
        return self[name]


def _gather(values: list[Any]) -> Any:
    try:
        return torch.utils.data.default_collate(values) if not trees.leaves(values[0]) else stack(values)
    except (RuntimeError, TypeError, KeyError):  # sizes or types that do not stack
        return values


@dataclass(frozen=True)
class Readout:
    """Reads predictions and the target off a model's output."""

    target: Target
    logits: str | None = None  # their path in the output
    layouts: dict[str, Layout] = field(default_factory=dict)  # of the output's tensors, by path
    probabilities: bool = False  # the model ends in a softmax or a sigmoid
    no_object: bool = False  # a detector's last class is that of a query which found nothing
    follows: Mapping[str, tuple[Follows, ...]] = field(default_factory=dict)  # by path, and by the tensor's own axis

    @property
    def exists(self) -> bool:
        return self.logits is not None or self.source[1] is not None

    @property
    def is_continued(self) -> bool:
        return isinstance(self.target, Formula) and self.target.is_continued

    @property
    def source(self) -> tuple[str | None, Target | None]:
        """What of the output the target is read from. Targets with one source have the same ways through the model."""
        is_its_own = self.target in ("sum", "next_token_loss") or callable(self.target) or isinstance(self.target, Unit)
        return self.logits, self.target if is_its_own else None

    def scores(self, output: Any, batch: Batch) -> Tensor | None:
        """(sample, class): a sequence's last position, a detector's best query, or the sum over a class's pixels.

        A class that a segmentation gives no pixel scores minus infinity. With one logit, the class is the foreground.
        """
        if (logits := self._logits(output, batch)) is None or logits.ndim == 2:
            return logits
        if logits.shape[1] == 1:
            return (logits * (logits > (0.5 if self.probabilities else 0))).sum(2)
        chosen = torch.zeros_like(logits, dtype=torch.bool).scatter_(1, logits.argmax(1, keepdim=True), True)
        return (logits * chosen).sum(2).masked_fill(~chosen.any(2), -math.inf)

    def chances(self, output: Any, batch: Batch) -> Tensor | None:
        """(sample, class): each class's probability. A segmentation's is the mean over its pixels."""
        if (logits := self._logits(output, batch)) is None:
            return None
        chances = self.class_logits(logits).softmax(1)
        if chances.ndim == 2:
            return chances
        rows = self.token_logits(output, batch)
        real = rows.real_along(2) if rows.axes.index("token") == [2] and rows.tensor.ndim == 3 else None
        return chances.mean(2) if real is None else (chances * real[:, None]).sum(2) / real.sum(1, keepdim=True)

    def _logits(self, output: Any, batch: Batch) -> Tensor | None:
        """(sample, class), or for a segmentation (sample, class, pixel)."""
        leaf = trees.leaves(output).get(self.logits) if self.logits is not None else None
        if self.logits is None or leaf is None:
            return None
        rows = self._rows(self.logits, leaf, batch)
        rows = rows.without_padding() if rows.axes.index("token") == [2] else rows
        logits = widened(rows.tensor)
        if logits.ndim <= 2 or math.prod(logits.shape[2:]) == 1 < logits.ndim - 2:
            return logits.reshape(len(batch), -1)
        if logits.ndim == 3 and rows.axes.names == ("query", "class"):
            return logits[..., : -1 if self.no_object else None].amax(1)
        if batch.is_whole and leaf.ndim == 2:  # a graph's nodes count as a segmentation's pixels do
            logits = logits.movedim(-1, 1)
        elif len(rows.axes.index(*GRID)) == logits.ndim - 1:
            logits = logits[:, None]
        elif logits.ndim == 3 and rows.axes.index("token") != [2]:
            return widened(rows.last(1))
        elif rows.axes.index("channel") and rows.axes.index(*GRID)[:1] == [1]:
            logits = logits.movedim(rows.axes.index("channel")[0], 1)
        return logits.flatten(2)

    def values(self, output: Any, batch: Batch, predicted: Tensor | None = None) -> Tensor:
        """(sample,). `predicted` fixes the class, for inputs that stand in for the samples."""
        if callable(self.target):
            return _call(self.target, self._with_margins(output, batch), batch.stored or batch)
        if self.target == "sum":
            parts = [
                self._rows(path, leaf if isinstance(leaf, Tensor) else leaf.data, batch).without_padding().tensor
                for path, leaf in trees.leaves(output).items()
            ]
            sums = [part.flatten(1).sum(1) if part.ndim > 1 else part for part in parts if part.is_floating_point()]
            return torch.stack(sums).sum(0) if sums else torch.zeros(len(batch))
        if isinstance(self.target, Unit):
            return self._unit(self.target, batch)
        if self.target == "next_token_loss":
            return self._next_token_loss(output, batch)
        scores = self.scores(output, batch)
        assert scores is not None
        if isinstance(self.target, Formula):
            return torch.stack([self.term(term, scores, batch) for term in self.target.terms]).sum(0)
        classes = self.classes(scores, batch, predicted)
        if self.target == "loss":
            return cross_entropy(self.class_logits(scores), classes, reduction="none")
        if scores.shape[1] == 1:
            against = 1 - scores[:, 0] if self.probabilities else -scores[:, 0]
            return torch.where(classes == 0, against, scores[:, 0]) if self.target == "label" else scores[:, 0]
        chosen = scores.gather(1, classes[:, None])[:, 0]
        chosen = chosen.masked_fill(chosen.isneginf(), 0)
        # Logits that are no numbers predict no class, so neither the target nor its gradient is a number.
        return chosen * torch.where(scores.isnan().any(1), math.nan, 1) if self.target == "predicted" else chosen

    def term(self, term: Term, scores: Tensor, batch: Batch) -> Tensor:
        """Of an answer of several tokens, only the first; the engine adds the others."""
        classes = torch.tensor([term.classes(sample)[0] for sample in batch.samples], device=scores.device)
        if term.is_log:
            scores = self.class_logits(scores).log_softmax(1)
        elif scores.shape[1] == 1:
            scores = torch.cat([1 - scores if self.probabilities else -scores, scores], 1)
        return term.sign * scores.gather(1, classes[:, None])[:, 0]

    def token_logits(self, output: Any, batch: Batch) -> SampleTensor:
        """(sample, position, token)."""
        assert self.logits is not None
        return self._rows(self.logits, trees.leaves(output)[self.logits], batch)

    def _next_token_loss(self, output: Any, batch: Batch) -> Tensor:
        rows = self.token_logits(output, batch)
        ids = batch.kwargs.get("decoder_input_ids", batch.kwargs.get("input_ids", batch.inputs[0]))
        logits, real = widened(rows.tensor[:, -ids.shape[1] :]), rows.real_along(1)  # after any virtual tokens
        if batch.samples[0].response is None and isinstance(batch.samples[0].extras.get("decoder_labels"), Tensor):
            # A decoder's ids are its labels shifted, and lack the last one.
            labels = pad_sequence([each.extras["decoder_labels"] for each in batch.samples], True, _NO_TOKEN).to(ids)
            losses = cross_entropy(logits[:, : labels.shape[1]].mT, labels, ignore_index=_NO_TOKEN, reduction="none")
            return losses.sum(1) / (labels != _NO_TOKEN).sum(1)
        losses = cross_entropy(logits[:, :-1].mT, ids[:, 1:].long(), reduction="none")
        counted = torch.ones_like(losses) if real is None else real[:, :-1] & real[:, 1:]
        return (losses * counted).sum(1) / counted.sum(1)

    def _unit(self, unit: Unit, batch: Batch) -> Tensor:
        rows = self._rows(unit.layer, trees.tensors(batch.exposed[unit.layer])[0], batch)
        dim, real = rows.axes.unit, rows.real()
        assert dim is not None
        values = widened(rows.tensor).narrow(dim, unit.number, 1)
        counted = torch.ones_like(values, dtype=torch.bool) if real is None else real.expand_as(values)
        return values.masked_fill(~counted, 0).flatten(1).sum(1) / counted.flatten(1).sum(1)

    def class_logits(self, scores: Tensor) -> Tensor:
        """What a softmax turns into the classes' probabilities. A lone score is that of class 1 against class 0."""
        if scores.shape[1] == 1:
            scores = torch.cat([1 - scores if self.probabilities else torch.zeros_like(scores), scores], 1)
        return scores.clamp(min=1e-30).log() if self.probabilities else scores

    def classes(self, scores: Tensor, batch: Batch, predicted: Tensor | None = None) -> Tensor:
        """The class that each sample's target is about."""
        count = scores.shape[1]
        if isinstance(self.target, int):
            if not 0 <= self.target < max(count, 2):
                raise BadInput(f"target={self.target} is not a class of this model, which has 0 to {count - 1}.")
            return torch.full((len(batch),), 1 if count == 1 else self.target, device=scores.device)
        if self.target not in ("label", "loss"):
            return self.class_logits(scores).argmax(1) if predicted is None else predicted
        count = max(count, 2)
        for sample in batch.samples:
            if sample.label is None or not 0 <= sample.label < count:
                raise BadLabel(sample.index, sample.label, count, self.target)
        assert batch.labels is not None
        return batch.labels

    def _rows(self, path: str, leaf: Tensor, batch: Batch) -> SampleTensor:
        return self.layouts.get(path, Layout.guess(leaf)).rows(leaf, len(batch), batch.masks)

    def _with_margins(self, output: Any, batch: Batch) -> Any:
        """The output at the positions that the dataset has, which are those that a target function knows."""

        def widen(path: str, leaf: Any) -> Any:
            for axis, name, how in self.follows.get(path, ()):
                if how == "same" and name in batch.margins and isinstance(leaf, Tensor):
                    leaf = pad_along(leaf, axis, *batch.margins[name])
            return leaf

        return trees.map_leaves(widen, output) if batch.margins else output


class BadLabel(BadInput):
    """Whoever knows the dataset should set `where` to the user's own file and row."""

    def __init__(self, index: int, label: int | None, classes: int, target: object) -> None:
        super().__init__(index, label, classes, target)
        self.index, self.where = index, f"Sample {index}"

    def __str__(self) -> str:
        _, label, classes, target = self.args
        if label is None:
            return (
                f"{self.where} has no label, which target={target} needs. "
                "Use class subfolders or a manifest with a label column, or target=predicted."
            )
        return (
            f"{self.where} has the label {label}, but the model's classes are 0 to {classes - 1}. "
            "Correct the label, or number the classes with dataset.classes."
        )


def _call(function: Callable[[Any, Any], Tensor], output: Any, batch: Batch) -> Tensor:
    try:
        values = function(output, BatchView(batch))
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        raise BadInput(f"The target function raised {explain(error)}. It is called as fn(output, batch).") from error
    if not isinstance(values, Tensor) or values.numel() != len(batch) or not values.is_floating_point():
        got = f"{values.dtype} of shape {tuple(values.shape)}" if isinstance(values, Tensor) else type(values).__name__
        raise BadInput(
            f"The target function returned {got} for {len(batch)} samples. "
            "It must return a float tensor with one value for each sample."
        )
    return values.reshape(-1)
