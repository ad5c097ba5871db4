"""Samples, and the batches that they are stacked into."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hookrun.common.causes import Finding
from hookrun.tensors import trees

MAIN = "main"  # the input whose mask is stored as `samples/mask`
DECODER = "decoder_attention_mask"  # and that whose mask is stored as `samples/decoder_mask`
_USUAL = "attention_mask"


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
    over_time: bool = False  # it is a sound or a video
    is_padded: bool = False  # it is a sound, and its preprocessing added padding
    envelope: Tensor | None = None  # of a sound: its lowest and its highest value in each of some equal parts
    facts: dict[str, Tensor] = field(default_factory=dict)  # what its file says, such as an affine, to be stored
    is_batch: bool = False  # a `collate_fn` made its arguments a batch of one already, with no axis for the sample
    response: list[int] | None = None  # the tokens that the model generated, with which the sample ends
    cached: int = 0  # in a step of generation: how many of its tokens the model's cache holds, ahead of those given
    caveats: list[Finding] = field(default_factory=list)  # warnings about this sample alone, for the report

    @property
    def inputs(self) -> list[Tensor]:
        return trees.tensors((self.args, self.kwargs))

    @property
    def is_text(self) -> bool:
        """Whether it holds whole numbers alone, as token ids and their masks are."""
        return not any(tensor.is_floating_point() or tensor.is_complex() for tensor in self.inputs)

    @property
    def by_path(self) -> dict[str, Tensor]:
        return trees.leaves((self.args, self.kwargs))

    @property
    def picture(self) -> Tensor | None:
        """The first input with the three axes of a picture, unless it is the sequence that the mask belongs to."""
        pictures = (tensor for tensor in self.inputs if tensor.ndim == 3 and not self.is_batch)
        return next(
            (each for each in pictures if self.mask is None or each is not self.inputs[0] or self._has_ids), None
        )

    @property
    def _has_ids(self) -> bool:
        return any(name.endswith("ids") for name in self.kwargs)

    def picture_size(self) -> tuple[int, ...] | None:
        """The height and width of `picture`."""
        if (picture := self.picture) is None:
            return None
        return tuple(picture.shape[rows_axis(picture) :][:2])

    def stacks_with(self, other: "Sample") -> bool:
        """Whether the two can share a batch. Only sequences are padded: padding would change a picture's result."""
        return self.form == other.form

    @property
    def form(self) -> tuple[tuple[str, tuple[int, ...]], ...]:
        """Each tensor's shape, without the axis that may be padded."""
        padded = {f".1.{name}" for name in self.padding or ()}
        return tuple((path, tuple(leaf.shape[path in padded :])) for path, leaf in self.by_path.items())


@dataclass
class Batch:
    """The arguments of one call to the model, and the samples that they came from."""

    samples: Sequence[Sample]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    labels: Tensor | None = None
    masks: Mapping[str, Tensor] = field(default_factory=dict)  # (sample, position), by the name of each sequence
    stored: "Batch | None" = None  # the batch as the dataset holds it, where this one lacks that padding
    exposed: dict[str, Any] = field(default_factory=dict)  # from its latest pass: the outputs that a target reads
    margins: Mapping[str, tuple[int, int]] = field(default_factory=dict)  # the padding that it lacks, before and after

    @property
    def mask(self) -> Tensor | None:
        return self.masks.get(MAIN)

    @property
    def is_whole(self) -> bool:
        """Whether a `collate_fn` made it of one sample, so that its tensors need have no axis for the sample."""
        return bool(self.samples) and self.samples[0].is_batch

    def __len__(self) -> int:
        return len(self.samples)

    @property
    def inputs(self) -> list[Tensor]:
        return trees.tensors((self.args, self.kwargs))

    @property
    def shapes(self) -> tuple[tuple[int, ...], ...]:
        """Of each input, without the sample's axis."""
        return tuple(tuple(tensor.shape[0 if self.is_whole else 1 :]) for tensor in self.inputs)

    def map_inputs(self, change: Callable[[Tensor], Tensor]) -> "Batch":
        args, kwargs = trees.map_tensors(change, (self.args, self.kwargs), in_objects=self.is_whole)
        return replace(self, args=args, kwargs=kwargs)

    def map_tensors(self, change: Callable[[Tensor], Tensor]) -> "Batch":
        """With `change` applied to the inputs, the labels and the masks."""
        labels, masks = trees.map_tensors(change, (self.labels, self.masks))
        stored = self.stored and self.stored.map_tensors(change)
        return replace(self.map_inputs(change), labels=labels, masks=masks, stored=stored)

    def select(self, rows: Tensor) -> "Batch":
        """These rows, which may repeat, padded as they are here."""
        if self.is_whole:
            return replace(self.map_inputs(Tensor.clone), samples=[self.samples[row] for row in rows.tolist()])
        samples, stored = [self.samples[row] for row in rows.tolist()], self.stored and self.stored.select(rows)
        return replace(replace(self, stored=None).map_tensors(lambda t: t[rows]), samples=samples, stored=stored)


def rows_axis(picture: Tensor) -> int:
    """Where a picture's height lies: first if its few channels come last."""
    return 0 if picture.shape[2] <= 4 < picture.shape[0] else 1


def stack(values: Sequence[Any], fill: float | None = None) -> Any:
    """The first of `values`, with each tensor in it replaced by the stack of its peers."""
    peers = [trees.leaves(value) for value in values]

    def stack_peers(path: str, _: Tensor) -> Tensor:
        column = [found[path] for found in peers]
        if fill is None:
            return torch.stack(column)
        return torch.nn.utils.rnn.pad_sequence(column, batch_first=True, padding_value=fill)

    return trees.map_leaves(stack_peers, values[0])


def named_masks(arguments: Mapping[str, Any], ndim: int) -> dict[str, bool]:
    """The arguments whose names say that they are masks, the main one first, and whether each flags the real positions.

    `ndim` is 1 for a sample's arguments, and 2 for a batch's. A bare `mask` is used in both senses, and tells nothing.
    """
    found = {}
    for name, value in arguments.items():
        if not isinstance(value, Tensor) or value.ndim != ndim or name.startswith("global_"):
            continue
        if name.endswith("attention_mask"):
            found[name] = True
        # torch's own sense is the reverse, but a `padding_mask` that flags the first position is more likely not.
        elif name.endswith("key_padding_mask") or (name.endswith("padding_mask") and not value[..., 0].any()):
            found[name] = False
    return dict(sorted(found.items(), key=lambda pair: pair[0].startswith(("decoder", "tgt")) - (pair[0] == _USUAL)))


def real_positions(arguments: Mapping[str, Any], ndim: int) -> Tensor | None:
    """What the main one of `named_masks` says."""
    return next(((arguments[name] != 0) == is_real for name, is_real in named_masks(arguments, ndim).items()), None)
