"""From a stored picture, text or array to the arguments of one call, without the batch axis."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from hookrun.common.schema import Config
from hookrun.data import pictures
from hookrun.data.routing import Router
from hookrun.errors import BadInput, HookrunError, UnreadableSample, explain
from hookrun.models.loaded import LoadedModel, Unfit
from hookrun.models.preprocessing import Recipe
from hookrun.tensors.batch import Arguments, Sample, real_positions

_PER_TOKEN = ("input_ids", "attention_mask", "token_type_ids")


class Feeder:
    def __init__(self, config: Config, loaded: LoadedModel) -> None:
        self.router = Router(loaded.module)
        self._name, self._input_spec, self._max_length = loaded.name, loaded.input_spec, config.dataset.max_length
        self._scale_is_users = config.preprocess.std is not None or loaded.input_spec.transform_is_users

    def require(self, holds: str) -> None:
        """Refuse a kind of data that the model cannot be given."""
        input_spec, takes = self._input_spec, self._input_spec.takes
        is_open = takes == "unknown" or input_spec.transform_is_users  # the user's transform may make anything of it
        if holds not in ("text", "tensors") and (not (is_open or takes == holds) or input_spec.tokenizer is not None):
            taken = "arrays, such as an .npz file" if takes == "arrays" else takes
            raise BadInput(f"The data is {holds}, and {self._name} takes {taken}. {input_spec.advice}")
        if holds == "text" and input_spec.tokenizer is None and not input_spec.transform_is_users:
            raise BadInput(
                f"The data is text, and there is no tokenizer for {self._name}. Use a model=hf text model that has "
                "one, or give preprocess.factory=file.py:fn, which returns a tokenizer or turns a text into a tensor."
            )

    def fill(self, sample: Sample, call: Arguments, where: str) -> Sample:
        """Set the sample's arguments from `call`, whose pictures and texts are preprocessed first."""
        args: list[Any] = []
        kwargs: dict[str, Any] = {}
        per_token: dict[str, Any] = {}
        for name, stored in (*((None, arg) for arg in call.args), *call.kwargs.items()):
            value = self._prepare(stored, sample, where)
            if isinstance(value, Mapping) and not isinstance(stored, Mapping):  # preprocessing gave several inputs
                per_token |= value
                given = self.router.from_mapping(value)
                args += given.args
                kwargs |= given.kwargs
            elif name is None:
                args.append(value)
            else:
                kwargs[name] = value
        sample.args, sample.kwargs = tuple(args), kwargs
        self._mark_sequence(sample, per_token | self.router.named(Arguments(sample.args, kwargs)))
        return sample

    def transform(self, stored: Any, sample: Sample) -> Any:
        assert self._input_spec.transform is not None
        try:
            return self._input_spec.transform(self._convert(stored) if isinstance(stored, Image.Image) else stored)
        except (HookrunError, MemoryError):
            raise
        except Unfit as reason:
            raise UnreadableSample(sample.id, str(reason)) from None
        except Exception as error:
            raise UnreadableSample(sample.id, f"preprocessing raised {explain(error)}") from error

    def _convert(self, image: Image.Image) -> Image.Image:
        """8-bit RGB, which any transform takes, or float levels for hookrun's own."""
        if pictures.is_deep_grey(image):
            if not self._scale_is_users:
                pictures.warn_if_dark(image)
            if isinstance(self._input_spec.transform, Recipe):
                return pictures.to_levels(image)
        return pictures.to_rgb(image)

    def _prepare(self, value: Any, sample: Sample, where: str) -> Any:
        if isinstance(value, Image.Image):
            self.require("pictures")
            return as_tensors(self.transform(value, sample), where)
        if isinstance(value, str):
            self.require("text")
            encoded = (
                self.transform(value, sample)
                if self._input_spec.tokenizer is None
                else self._encode(value, sample, where)
            )
            return as_tensors(encoded, where)
        if isinstance(value, Mapping):
            return {key: self._prepare(item, sample, where) for key, item in value.items()}
        return as_tensors(value, where)

    def _encode(self, text: str, sample: Sample, where: str) -> dict[str, Any]:
        input_spec, cut = self._input_spec, self._max_length
        text = text.encode(errors="replace").decode()  # JSON can hold half a surrogate pair, which tokenizers refuse
        encoded = dict(input_spec.tokenizer(text, truncation=cut is not None, max_length=cut, verbose=False))
        length, limit = len(encoded["input_ids"]), input_spec.max_tokens
        if length == 0:
            raise UnreadableSample(sample.id, f"it has no tokens ({where})")
        if limit is not None and length > limit:
            raise BadInput(
                f"{where} has {length:,} tokens, and {self._name} takes {limit:,}. "
                f"Cut it with dataset.max_length={limit}."
            )
        return encoded | input_spec.text_constants

    def _mark_sequence(self, sample: Sample, inputs: Mapping[str, Any]) -> None:
        ids, tokenizer = inputs.get("input_ids"), self._input_spec.tokenizer
        sample.mask = real_positions(inputs, ndim=1)
        if not isinstance(ids, Tensor) or ids.ndim != 1 or ids.is_floating_point() or tokenizer is None:
            return
        if sample.mask is None:
            sample.mask = torch.ones_like(ids, dtype=torch.bool)
        sample.tokens = [_readable(token, tokenizer) for token in tokenizer.convert_ids_to_tokens(ids.tolist())]
        # A model that is given no mask would read the padding, so its samples share a batch only at one length.
        if {"input_ids", "attention_mask"} <= sample.kwargs.keys() <= {*_PER_TOKEN, *self._input_spec.text_constants}:
            fill = next((known for known in (tokenizer.pad_token_id, tokenizer.eos_token_id) if known is not None), 0)
            sample.padding = {name: fill if name == "input_ids" else 0 for name in _PER_TOKEN if name in sample.kwargs}


def as_tensors(value: Any, where: str) -> Any:
    """`value` with its arrays and numbers as tensors. Anything else could not be stacked, and is refused."""
    if isinstance(value, Tensor):
        return value.detach().cpu().as_subclass(Tensor) if hasattr(value, "meta") else value.detach().cpu()  # MONAI's
    if isinstance(value, Mapping):
        return {key: as_tensors(item, where) for key, item in value.items()}
    if isinstance(value, list | tuple) and not (value and all(isinstance(item, int | float) for item in value)):
        items = [as_tensors(item, where) for item in value]
        if isinstance(value, list) and value and all(isinstance(item, list) for item in value):
            return torch.stack(items) if len({getattr(item, "shape", id(item)) for item in items}) == 1 else items
        return getattr(value, "_make", type(value))(items)
    if value is None:
        return None
    if isinstance(value, np.ndarray | np.generic | int | float | list | tuple):
        array = np.asarray(value)
        if array.dtype.kind in "biufc":
            # A copy, since a memory map is read-only, and torch takes only the machine's byte order.
            return torch.from_numpy(array.astype(array.dtype.newbyteorder("="), order="C"))
    raise BadInput(f"{where}: an input of type {type(value).__name__} cannot be batched. Make it a tensor.")


def _readable(token: str | None, tokenizer: Any) -> str:
    """` the` for GPT-2's `Ġthe`. A piece of a character stays as the vocabulary spells it."""
    if token is None or token.startswith("▁"):
        return (token or "").replace("▁", " ")
    text: str = tokenizer.convert_tokens_to_string([token])
    return text if text and not {"\ufffd", "\0"} & set(text) else token
