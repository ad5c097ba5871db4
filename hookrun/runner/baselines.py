"""Where the path of integrated gradients starts: at a number, a token, a blur, or a file's picture or tensor."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from hookrun.attribution.inputs import ModelFunction
from hookrun.attribution.metrics import blurred
from hookrun.common.textfiles import existing_path
from hookrun.data import pictures
from hookrun.data.feeding import Feeder
from hookrun.errors import BadInput, explain
from hookrun.runner.setup import Setup
from hookrun.tensors.batch import Arguments, Sample
from hookrun.tensors.files import load_tensor_file

_KEY = "attribution_options.integrated_gradients.baseline"


def make_baseline(choice: str | float, function: ModelFunction, setup: Setup, embedding: nn.Module | None) -> Tensor:
    """In the shape of `function.point`. `embedding` is the layer that gave that, if the input is tokens."""
    point = function.point
    if not isinstance(choice, str) or choice == "zero":
        return torch.full_like(point, 0 if choice == "zero" else float(choice))
    if choice in ("pad", "mask"):
        return _tokens(choice, function, setup.model.input_spec.tokenizer, embedding)
    if choice == "blur":
        if len(dims := function.axes.index("height", "width")) != 2:
            raise BadInput(f"{_KEY}=blur is for pictures. For text, use pad or mask.")
        return blurred(point, dims)
    tensor = setup.once((_KEY, choice), lambda: _read(choice, setup))
    try:
        return tensor.to(point).expand(1, *point.shape[1:]).expand_as(point)
    except RuntimeError:
        raise BadInput(
            f"{_KEY}: {choice} has the shape {tuple(tensor.shape)}, and a sample has {tuple(point.shape[1:])}."
        ) from None


def _tokens(choice: str, function: ModelFunction, tokenizer: Any, embedding: nn.Module | None) -> Tensor:
    """The tokens that the tokenizer adds, such as `[CLS]`, stay as they are."""
    if embedding is None or tokenizer is None:
        raise BadInput(
            f"{_KEY}={choice} is a token, so it needs text and a tokenizer. For pictures, use blur or a file."
        )
    names = ("pad_token_id", "eos_token_id") if choice == "pad" else ("mask_token_id",)
    token = next((found for name in names if (found := getattr(tokenizer, name, None)) is not None), None)
    if token is None:
        raise BadInput(f"{_KEY}={choice}: the tokenizer has no such token. Use {'zero' if choice == 'pad' else 'pad'}.")
    point, added = function.point, set(tokenizer("")["input_ids"]) | {tokenizer.sep_token_id}
    replaced = torch.zeros(point.shape[:2], dtype=torch.bool)
    for row, sample in zip(replaced, function.batch.samples, strict=True):
        ids = sample.token_ids or []
        ids = ids if len(ids) <= len(row) or sample.mask is None else torch.tensor(ids)[sample.mask].tolist()
        row[: len(ids)] = torch.tensor([each not in added for each in ids])
    with torch.no_grad():
        vector = embedding(torch.tensor([[token]], device=point.device)).to(point)
    return torch.where(replaced.to(point.device)[..., None], vector, point)


def _read(name: str, setup: Setup) -> Tensor:
    """A picture is preprocessed as the samples are."""
    path = existing_path(name, f"{_KEY} is zero, pad, mask, blur, a number or a file")
    try:
        if path.suffix.lower() not in pictures.SUFFIXES:
            return torch.as_tensor(np.load(path) if path.suffix == ".npy" else load_tensor_file(path))
        with path.open("rb") as file:
            call = Arguments((pictures.decode(file),), {})
            sample = Feeder(setup.config, setup.model).fill(Sample(0, name), call, name)
        return next(tensor for tensor in sample.inputs if tensor.is_floating_point())
    except (OSError, ValueError, TypeError, RuntimeError, EOFError) as error:
        reason = error if isinstance(error, BadInput) else f"It raised {explain(error)}."
        raise BadInput(f"{_KEY}: {path} must be a picture, or one tensor in a .npy or .pt file. {reason}") from error
