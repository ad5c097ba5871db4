"""Samples, and the batches that they are stacked into."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hookrun.common.causes import Finding
from hookrun.tensors import trees


class Arguments(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def flat(self) -> dict[Any, Any]:
        """As one tree, by position or keyword."""
        return {**dict(enumerate(self.args)), **self.kwargs}

    def from_flat(self, flat: Mapping[Any, Any]) -> "Arguments":
        """The same positions and keywords, with the values in `flat`."""
        return Arguments(tuple(flat[index] for index in range(len(self.args))), {k: flat[k] for k in self.kwargs})


@dataclass
class Sample:
    """One input to the model. Its tensors have no batch axis."""

    index: int
    id: str
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)
    label: int | None = None
    mask: Tensor | None = None  # for a sequence: which positions are real
    padding: Mapping[str, float] | None = None  # the fill of each keyword that may be padded on the right
    extras: dict[str, Any] = field(default_factory=dict)  # the rest of the dataset's item, for target functions
    digest: str = ""  # a hash of the sample as it is stored, before preprocessing
    tokens: list[str] | None = None  # as people read them
    token_ids: list[int] | None = None
    text: str | None = None  # what was tokenised: a chat as its template writes it, a pair with a line break between
    offsets: list[tuple[int, int]] | None = None  # each token's first character in `text`, and the one after its last
    word_ids: list[int | None] | None = None  # as the tokenizer groups the tokens; None for those that it adds
    response_start: int | None = None  # the first token of a chat's closing turn of the assistant's, or of a generation
    decoder_tokens: list[str] | None = None
    caveats: list[Finding] = field(default_factory=list)  # warnings about this sample alone, for the report

    @property
    def inputs(self) -> list[Tensor]:
        return trees.tensors((self.args, self.kwargs))

    def picture_size(self) -> tuple[int, ...] | None:
        """The height and width of the first input, if it has the three axes of a picture."""
        shape = self.inputs[0].shape if self.mask is None and self.inputs else ()
        if len(shape) != 3:
            return None
        return tuple(shape[:2] if shape[2] <= 4 < shape[0] else shape[1:])

    def stacks_with(self, other: "Sample") -> bool:
        """Whether the two can share a batch. Only sequences are padded: padding would change a picture's result."""
        return self._form() == other._form()

    def _form(self) -> list[tuple[str, tuple[int, ...]]]:
        padded = {f".1.{name}" for name in self.padding or ()}
        found = trees.leaves((self.args, self.kwargs))
        return [(path, tuple(leaf.shape[path in padded :])) for path, leaf in found.items()]


@dataclass
class Batch:
    """The arguments of one call to the model, and the samples that they came from."""

    samples: Sequence[Sample]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    labels: Tensor | None
    mask: Tensor | None

    def __len__(self) -> int:
        return len(self.samples)

    @property
    def inputs(self) -> list[Tensor]:
        return trees.tensors((self.args, self.kwargs))

    def map_inputs(self, change: Callable[[Tensor], Tensor]) -> "Batch":
        args, kwargs = trees.map_tensors(change, (self.args, self.kwargs))
        return replace(self, args=args, kwargs=kwargs)

    def select(self, rows: Tensor) -> "Batch":
        """These rows, which may repeat, padded as they are here."""
        labels, mask = (None if tensor is None else tensor[rows] for tensor in (self.labels, self.mask))
        samples = [self.samples[row] for row in rows.tolist()]
        return replace(self.map_inputs(lambda tensor: tensor[rows]), samples=samples, labels=labels, mask=mask)


def collate(samples: Sequence[Sample]) -> Batch:
    """Stack samples that `stacks_with` allows together."""
    first = samples[0]
    padding = first.padding or {}
    labels = [sample.label for sample in samples if sample.label is not None]
    masks = [sample.mask for sample in samples if sample.mask is not None]
    return Batch(
        samples,
        args=stack([sample.args for sample in samples]),
        kwargs={name: stack([sample.kwargs[name] for sample in samples], padding.get(name)) for name in first.kwargs},
        labels=torch.tensor(labels) if len(labels) == len(samples) else None,
        mask=stack(masks, fill=0).bool() if masks else None,
    )


def stack(values: Sequence[Any], fill: float | None = None) -> Any:
    """The first of `values`, with each tensor in it replaced by the stack of its peers."""
    peers = [trees.leaves(value) for value in values]

    def stack_peers(path: str, _: Tensor) -> Tensor:
        column = [found[path] for found in peers]
        if fill is None:
            return torch.stack(column)
        return torch.nn.utils.rnn.pad_sequence(column, batch_first=True, padding_value=fill)

    return trees.map_leaves(stack_peers, values[0])


# torch's own names, whose sense is the reverse. A bare `mask` is used in both senses, so it tells nothing.
_FLAGS_PADDING = ("padding_mask", "key_padding_mask", "src_key_padding_mask")


def real_positions(arguments: Mapping[str, Any], ndim: int) -> Tensor | None:
    """`ndim` is 1 for a sample's arguments, and 2 for a batch's."""
    masks = {name: value for name, value in arguments.items() if isinstance(value, Tensor) and value.ndim == ndim}
    if "attention_mask" in masks:
        return masks["attention_mask"] != 0
    for name in _FLAGS_PADDING:
        # A `padding_mask` that flags the first position is more likely of the other sense.
        if name in masks and not (name == "padding_mask" and masks[name][..., 0].any()):
            return masks[name] == 0
    return None
