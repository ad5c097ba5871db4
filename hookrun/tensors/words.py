"""`reduce=word`: which tokens make a word, and their mean."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch

from hookrun.tensors.axes import Axes, SampleTensor, widened
from hookrun.tensors.batch import MAIN, Sample


class Words(NamedTuple):
    of_token: list[int]  # each token's word, or -1
    spans: list[tuple[int, int]]  # each word's characters in the sample's text


def words_of(sample: Sample) -> Words:
    """The tokenizer's own words, also parted at spaces, which some take for part of a word.

    The tokens that the tokenizer adds belong to none. Nor does a space, unless it leads a word.
    """
    text, found, last = sample.text or "", Words([], []), None
    groups = sample.word_ids or ()
    for position, ((start, end), group) in enumerate(zip(sample.offsets or (), groups, strict=True)):
        start = end - len(text[start:end].lstrip())
        end = start + len(text[start:end].rstrip())
        if group is None or start == end:
            found.of_token.append(-1)
            continue
        if group == last and not any(map(str.isspace, text[found.spans[-1][1] : start])):
            found.spans[-1] = found.spans[-1][0], end
        else:
            if position and found.of_token[-1] < 0 and groups[position - 1] == group:
                found.of_token[-1] = len(found.spans)
            found.spans.append((start, end))
        found.of_token.append(len(found.spans) - 1)
        last = group
    return found


def token_axis(axes: Axes) -> int | None:
    """The one axis that has a position for each token of the text, counted without the sample's."""
    (axis, name, how), *others = axes.follows or [(0, "", "")]
    return axis if name == MAIN and how == "same" and not others else None


def word_means(rows: SampleTensor, samples: Sequence[Sample]) -> SampleTensor:
    """Over those of each word's tokens that count in `rows`. A tensor that is not over the tokens stays as it is."""
    if (axis := token_axis(rows.axes)) is None:
        return rows
    values = rows.tensor.movedim(axis + 1, 1)
    values = widened(values) if values.is_floating_point() else values.float()
    words = [words_of(sample) for sample in samples]
    counts = torch.tensor([len(each.spans) for each in words], device=values.device)
    width = max(int(counts.max()), 1)
    places = torch.full(values.shape[:2], width)  # a spare word takes what belongs to none
    for row, each in zip(places, words, strict=True):
        row[: len(each.of_token)] = torch.tensor(each.of_token) % (width + 1)
    places = places.to(values.device)
    if (real := rows.real_along(axis + 1)) is not None:
        places = places.masked_fill(~real, width)
    places = (places + (width + 1) * torch.arange(len(places), device=places.device)[:, None]).flatten()
    sums = values.new_zeros(len(values) * (width + 1), *values.shape[2:])
    sums.index_put_((places,), values.flatten(0, 1), accumulate=True)  # which, unlike index_add, keeps one order
    tokens = torch.bincount(places, minlength=len(sums)).clamp(min=1).reshape(-1, *[1] * (sums.ndim - 1))
    means = torch.unflatten(sums / tokens, 0, (len(values), -1))[:, :width].movedim(1, axis + 1)
    sizes = counts.new_tensor(means.shape[1:]).repeat(len(means), 1)
    sizes[:, axis] = counts
    names = (*rows.axes.names[:axis], "word", *rows.axes.names[axis + 1 :])
    return SampleTensor(means, replace(rows.axes, names=names, follows=()), sizes)
