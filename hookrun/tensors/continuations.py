"""Teacher forcing: a batch with each sample's answer after its prompt, and that answer's log-probability."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from hookrun.tensors import trees
from hookrun.tensors.axes import pad_along
from hookrun.tensors.batch import Batch
from hookrun.tensors.inputs import Input


class Continued(NamedTuple):
    batch: Batch
    name: str  # of the sequence that goes on
    places: Tensor  # (sample, token of the answer): the position whose logits predict it
    answers: Tensor  # the same, with the tokens; -1 past an answer's end

    def later_logprob(self, logits: Tensor) -> Tensor:
        """Of each answer's tokens after its first. `logits` are (sample, position, token)."""
        logits = logits[:, -self.batch.masks[self.name].shape[1] :]  # after any virtual tokens
        rows = torch.arange(len(logits), device=logits.device)[:, None]
        chances = logits[rows, self.places].float().log_softmax(-1).gather(2, self.answers.clamp(min=0)[..., None])
        return chances[..., 0].masked_fill(self.answers < 0, 0)[:, 1:].sum(1)


def generated_input(inputs: Sequence[Input]) -> Input:
    """The sequence that a language model goes on with: the decoder's, if it has one."""
    return next((each for each in inputs if ".1.decoder_input_ids" in each.axes), inputs[0])


def continued(batch: Batch, sequence: Input, answers: Sequence[Sequence[int]]) -> Continued:
    """All but the last token of each answer are given to the model."""
    mask = batch.masks[sequence.name]
    longest, device = max(map(len, answers)), mask.device
    tokens = torch.tensor([[*answer, *[-1] * (longest - len(answer))] for answer in answers], device=device)
    last = (mask * torch.arange(mask.shape[1], device=device)).amax(1, keepdim=True)
    places, given = last + torch.arange(longest, device=device), tokens[:, 1:] >= 0

    def extended(tensor: Tensor, values: Tensor) -> Tensor:
        return pad_along(tensor, 1, 0, longest - 1).scatter(1, places[:, 1:], values.to(tensor.dtype))

    def extend(path: str, tensor: Tensor) -> Tensor:
        if path not in sequence.axes:
            return tensor
        if path == sequence.marker:
            return extended(tensor, given == (sequence.marks == "real"))
        if path == next(iter(sequence.axes)):
            return extended(tensor, tokens[:, :-1].clamp(min=0))
        steps = places[:, 1:] - last if path.endswith("position_ids") else 0 * places[:, 1:]
        return extended(tensor, tensor.gather(1, last) + steps)

    args, kwargs = trees.map_leaves(extend, (batch.args, batch.kwargs))
    masks = {**batch.masks, sequence.name: extended(mask, given)}
    return Continued(replace(batch, args=args, kwargs=kwargs, masks=masks), sequence.name, places, tokens)
