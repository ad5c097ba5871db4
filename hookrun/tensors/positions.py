"""`positions=` and `edit.at=`: some of a sequence's real positions."""

import re
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from hookrun.common.messages import did_you_mean
from hookrun.errors import BadInput
from hookrun.tensors.axes import Axes, SampleTensor
from hookrun.tensors.batch import DECODER, MAIN, Sample

_SLICE = re.compile(r"(-?\d+)?:(-?\d+)?(?::([1-9]\d*))?")


def sequence_axis(axes: Axes) -> int | None:
    """The axis that positions are counted along, in a tensor whose axis 0 is the sample."""
    found = axes.index("token", "query")
    return found[0] if len(found) == 1 and not axes.index("window") else None


def reads_text(choice: str) -> bool:
    """Whether the choice is `response` or a column, which only the main sequence's text can settle."""
    return choice not in ("all", "last") and not re.fullmatch(r"-?\d+", choice) and not _SLICE.fullmatch(choice)


def chosen(choice: str, sample: Sample, count: int, key: str) -> Sequence[int]:
    """Which of the sample's `count` real positions are meant. `key` is the config's, for messages."""
    value: object = {"all": ":", "last": "-1"}.get(choice, choice)
    if choice == "response":
        if sample.response_start is None:
            raise BadInput(
                f"{key}=response needs a generation, or a chat that the assistant ends; {sample.id!r} has none."
            )
        return range(sample.response_start, count)
    if reads_text(choice):
        if choice not in sample.extras:
            forms = "all, last, a number, a slice such as 1:, response, or a column"
            raise BadInput(
                f"{key} must be {forms}, and the data has no {choice!r}.{did_you_mean(choice, sample.extras)}"
            )
        value = sample.extras[choice]
        if isinstance(value, str):
            return _found_in_text(value, sample, f"{key}={choice}")
    elif bounds := _SLICE.fullmatch(str(value)):
        return range(count)[slice(*(None if bound is None else int(bound) for bound in bounds.groups()))]
    try:
        return [range(count)[int(value)]]  # type: ignore[call-overload]
    except (IndexError, TypeError, ValueError):
        raise BadInput(f"{key}={choice}: the sample {sample.id!r} has {count} positions, and no {value}.") from None


def _while_generating(choice: str, sample: Sample, prompt: int, count: int) -> Sequence[int]:
    """For an edit. No position may depend on how long the response gets, so the end is that of the `prompt`.

    `last` is the newest token of each step: the prompt's last, and then each of the response.
    """
    if choice in ("last", "-1", "response"):
        return range(prompt - (choice != "response"), count)
    if bounds := _SLICE.fullmatch(":" if choice == "all" else choice):
        start, stop, step = (None if bound is None else int(bound) for bound in bounds.groups())
        start, stop = (max(prompt + each, 0) if each is not None and each < 0 else each for each in (start, stop))
        return range(count)[start:stop:step]
    if choice.isdecimal():
        return [int(choice)]
    if sample.text is not None and sample.offsets is not None:
        offsets = sample.offsets[:prompt]
        sample = replace(sample, offsets=offsets, text=sample.text[: max(end for _, end in offsets)])
    return chosen(choice, sample, prompt, "edit.at")


def _prompt_length(sample: Sample, axes: Axes, dim: int) -> int | None:
    """How many positions of this axis precede those that were generated. None if none of it is generated."""
    has_decoder = sample.decoder_tokens is not None
    if sample.response is None or (dim - 1, DECODER if has_decoder else MAIN, "same") not in axes.follows:
        return None
    return 1 if has_decoder else sample.response_start


def _found_in_text(text: str, sample: Sample, setting: str) -> list[int]:
    """The tokens of its first occurrence, as a whole word if it is there as one."""
    if sample.text is None or sample.offsets is None:
        raise BadInput(f"{setting} holds text, which needs samples of text and a tokenizer that gives offsets.")
    wanted = re.escape(text.strip())
    match = re.search(rf"(?<!\w){wanted}(?!\w)", sample.text) or re.search(wanted, sample.text)
    spans = enumerate(sample.offsets if match and wanted else ())
    if found := [number for number, (start, end) in spans if match and start < match.end() and end > match.start()]:
        return found
    raise BadInput(f"{setting}: {text!r} is not in the text of the sample {sample.id!r}. Correct that row.")


def objection(choice: str, axes: Axes, example: Sample) -> str | None:
    """Why positions cannot be chosen in a tensor with these axes. A sound's are counted in the layer's own frames."""
    if choice == "all":
        return None
    if axes.index("row"):
        return "its rows are not the sample's tokens in their order"
    if (dim := sequence_axis(axes)) is None:
        return "it has no sequence of tokens (axes= names one that hookrun cannot tell)"
    if reads_text(choice) and (dim - 1, MAIN, "same") not in axes.follows:
        return "its tokens are not those of the sample's text"
    is_recounted = any(each.axis == dim - 1 for each in axes.follow("other"))
    if is_recounted and example.is_text and choice not in ("last", "-1"):
        return "its tokens are not those of the sample's text, as the model adds to them or pools them. Only last fits"
    return None


def flags(choice: str, rows: SampleTensor, samples: Sequence[Sample], key: str, prompt_only: bool = False) -> Tensor:
    """(sample, position) along `sequence_axis`: the chosen ones. `prompt_only` leaves out any that were generated."""
    dim = sequence_axis(rows.axes)
    assert dim is not None
    real = rows.real_along(dim)
    real = torch.ones(len(samples), rows.tensor.shape[dim], dtype=torch.bool) if real is None else real.cpu()
    found = torch.zeros_like(real)
    for row, sample in enumerate(samples):
        places = real[row].nonzero()[:, 0]
        prompt = _prompt_length(sample, rows.axes, dim) if key == "edit.at" else None
        if prompt is None:
            numbers = chosen(choice, sample, len(places), key)
        else:
            every = _while_generating(choice, sample, prompt, sample.cached + len(places))
            numbers = [number - sample.cached for number in every if number < prompt or not prompt_only]
        found[row, places[[number for number in numbers if 0 <= number < len(places)]]] = True
    return found.to(rows.tensor.device)


def narrowed(rows: SampleTensor, choice: str, samples: Sequence[Sample]) -> SampleTensor:
    """With only the chosen positions counted as real."""
    if choice == "all" or (dim := sequence_axis(rows.axes)) is None:
        return rows
    masks = {**rows.masks, dim: flags(choice, rows, samples, "positions")}
    return replace(rows, masks=masks, axes=rows.axes.without_grid())


def gathered(rows: SampleTensor) -> SampleTensor:
    """With the real positions moved to the front of their axis, which is cut to the most that a sample has."""
    dim = sequence_axis(rows.axes)
    if dim is None or (real := rows.real_along(dim)) is None:
        return rows
    counts, tensor = real.sum(1), rows.tensor.movedim(dim, 1)
    order = real.int().argsort(dim=1, descending=True, stable=True)[:, : max(int(counts.max()), 1)]
    tensor = tensor[torch.arange(len(tensor), device=order.device)[:, None], order]
    tensor[~real.gather(1, order)] = 0
    tensor = tensor.movedim(1, dim)
    sizes = counts.new_tensor(tensor.shape[1:]).repeat(len(tensor), 1) if rows.sizes is None else rows.sizes.clone()
    sizes[:, dim - 1] = counts
    axes = replace(rows.axes, follows=tuple(each for each in rows.axes.follows if each.axis != dim - 1))
    return SampleTensor(tensor, axes, sizes, {at: mask for at, mask in rows.masks.items() if at != dim})
