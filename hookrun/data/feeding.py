"""From a stored picture, text or array to the arguments of one call, without the batch axis."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from hookrun.common.schema import Config
from hookrun.data import pictures
from hookrun.data.routing import Router
from hookrun.data.tokenizing import PER_TOKEN, Encoded, Prompt, TextEncoder, Unusable
from hookrun.errors import BadInput, HookrunError, UnreadableSample, explain
from hookrun.models.loaded import LoadedModel, Unfit
from hookrun.models.preprocessing import Recipe
from hookrun.tensors.batch import Arguments, Sample, real_positions

_DECODER = ("decoder_input_ids", "decoder_attention_mask")


class Feeder:
    def __init__(self, config: Config, loaded: LoadedModel) -> None:
        self.router = Router(loaded.module)
        self.encoder = TextEncoder(config, loaded)
        self.room = loaded.input_spec.max_tokens  # the most tokens that a text may have
        self.has_decoder = loaded.input_spec.shift_right is not None
        self._beside = ""
        if (new := config.generate.max_new_tokens) and self.room is not None:
            if new >= self.room:
                raise BadInput(f"generate.max_new_tokens={new} is too many: {loaded.name} takes {self.room:,} in all.")
            if not self.has_decoder:
                self.room, self._beside = self.room - new, f" beside the {new:,} to be generated"
        self._name, self._input_spec, self._skips = loaded.name, loaded.input_spec, config.dataset.on_error == "skip"
        self._scale_is_users = config.preprocess.std is not None or loaded.input_spec.transform_is_users

    def require(self, holds: str) -> None:
        """Refuse a kind of data that the model cannot be given."""
        input_spec, takes = self._input_spec, self._input_spec.takes
        is_open = takes == "unknown" or input_spec.transform_is_users  # the user's transform may make anything of it
        if holds not in ("text", "tensors", "pairs") and (
            not (is_open or takes == holds) or input_spec.tokenizer is not None
        ):
            taken = "arrays, such as an .npz file" if takes == "arrays" else takes
            raise BadInput(f"The data is {holds}, and {self._name} takes {taken}. {input_spec.advice}")
        if holds == "text" and input_spec.tokenizer is None and not input_spec.transform_is_users:
            raise BadInput(
                f"The data is text, and there is no tokenizer for {self._name}. Use a model=hf text model that has "
                "one, or give preprocess.factory=file.py:fn, which returns a tokenizer or turns a text into a tensor."
            )

    def fits(self, tokens: Any) -> Any:
        """For a number of tokens, or an array of them."""
        return np.less_equal(tokens, np.inf if self.room is None else self.room)

    def check_answer(self, tokens: int, answer: Sequence[int], where: str) -> None:
        """Refuse a text that leaves no room for its `answer`, of which the model is given all but the last token."""
        limit, added = self._input_spec.max_tokens, len(answer) - 1
        if limit is not None and tokens + added > limit:
            cut = f", or cut the texts with dataset.max_length={limit - added}" if added < limit else ""
            raise BadInput(
                f"{where} has {tokens:,} tokens and the target's answer {len(answer):,}. They need {tokens + added:,} "
                f"positions, and {self._name} takes {limit:,}. Shorten either{cut}."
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
        sample.extras |= sample.facts
        sample.over_time |= self._input_spec.takes in ("sounds", "videos")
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
            if self._input_spec.tokenizer is None:
                return as_tensors(self.transform(value, sample), where)
            try:
                value = self.encoder.encode(Prompt(value))
            except Unusable as problem:
                raise UnreadableSample(sample.id, f"{where} {problem}") from None
        if isinstance(value, Encoded):
            return self._as_inputs(value, sample, where)
        if isinstance(value, Mapping):
            return {key: self._prepare(item, sample, where) for key, item in value.items()}
        return as_tensors(value, where)

    def _as_inputs(self, encoded: Encoded, sample: Sample, where: str) -> dict[str, Tensor]:
        length = max(len(encoded), len(encoded.decoder_labels or ()))
        if not encoded:
            raise UnreadableSample(sample.id, f"it has no tokens ({where})")
        if not self.fits(length):
            too_long = f"{where} has {length:,} tokens, and {self._name} takes {self.room:,}{self._beside}"
            if self._skips:
                raise UnreadableSample(sample.id, too_long)
            raise BadInput(
                f"{too_long}. Cut it with dataset.max_length={self.room}, keep all of it with "
                f"dataset.window={self.room}, or leave it out with dataset.on_error=skip."
            )
        sample.text, sample.offsets, sample.word_ids = encoded.text, encoded.offsets, encoded.words
        sample.response_start = encoded.response_start
        if encoded.decoder_labels is not None:
            sample.extras["decoder_labels"] = torch.tensor(encoded.decoder_labels)
        inputs = {name: torch.tensor(values) for name, values in (encoded.inputs | encoded.decoder).items()}
        return inputs | {name: value for name, value in self._input_spec.text_constants.items() if name not in inputs}

    def _mark_sequence(self, sample: Sample, inputs: Mapping[str, Any]) -> None:
        ids, tokenizer = inputs.get("input_ids"), self._input_spec.tokenizer
        sample.mask = real_positions(inputs, ndim=1)
        if not _is_tokens(ids) or (tokenizer is None and sample.offsets is None):
            return
        sample.token_ids = inputs["input_ids"].tolist()
        if sample.mask is None:
            sample.mask = torch.ones(len(sample.token_ids), dtype=torch.bool)
        if tokenizer is not None:
            sample.tokens = self.encoder.spelling.tokens(sample.token_ids)
            if _is_tokens(inputs.get("decoder_input_ids")) and "decoder_attention_mask" in inputs:
                sample.decoder_tokens = self.encoder.spelling.tokens(inputs["decoder_input_ids"].tolist())
        # A model that is given no mask would read the padding, so its samples share a batch only at one length.
        padded = (*PER_TOKEN, *(_DECODER if "decoder_attention_mask" in sample.kwargs else ()))
        if {"input_ids", "attention_mask"} <= sample.kwargs.keys() <= {*padded, *self._input_spec.text_constants}:
            fills = (getattr(tokenizer, name, None) for name in ("pad_token_id", "eos_token_id"))
            fill = next((known for known in fills if known is not None), 0)
            sample.padding = {
                name: fill if name.endswith("input_ids") else 0 for name in padded if name in sample.kwargs
            }


def _is_tokens(value: Any) -> bool:
    return isinstance(value, Tensor) and value.ndim == 1 and not value.is_floating_point()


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
