"""transformers models of pictures and text together: as classifiers over prompts, and on pairs."""

import copy
import inspect
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any

import transformers
from PIL import Image
from torch import Tensor, nn
from transformers.modeling_outputs import ImageClassifierOutput

from hookrun.common.schema import Config
from hookrun.common.textfiles import ARROW_SUFFIXES, TABLE_SUFFIXES
from hookrun.errors import BadInput
from hookrun.models.hf_inputs import Fetch, describe_vision, load_tokenizer, token_limit
from hookrun.models.loaded import LoadedModel, Unfit, evaluating


def takes_both(module: nn.Module) -> bool:
    return {"pixel_values", "input_ids"} <= inspect.signature(module.forward).parameters.keys()


def describe_prompted(loaded: LoadedModel, config: Config, fetch: Fetch) -> None:
    """Make a classifier of pictures whose logits are their scores against `prompts`."""
    module, prompts = loaded.module, config.prompts
    if (tokenizer := fetch(load_tokenizer)) is None:
        raise BadInput(f"prompts= needs the tokenizer of {loaded.name}, and none is saved with it.")
    limit = _longest_text(module)
    for prompt in prompts:
        if limit and (length := len(tokenizer(prompt, verbose=False)["input_ids"])) > limit:
            raise BadInput(f"The prompt {prompt[:60]!r} has {length} tokens, and {loaded.name} takes {limit}.")
    texts = dict(tokenizer(prompts, **{"padding": True} | _padding(module, tokenizer), return_tensors="pt"))
    describe_vision(loaded, config, fetch)

    def forward(self: Any, pixel_values: Tensor, **kwargs: Any) -> Any:
        given = {name: tensor.to(pixel_values.device) for name, tensor in texts.items()}
        output = type(module).forward(self, pixel_values=pixel_values, **given, **kwargs)
        return ImageClassifierOutput(logits=output.logits_per_image)

    loaded.module = _with_forward(module, forward)
    loaded.has_logits, loaded.class_count, loaded.output_names = True, len(prompts), list(prompts)
    loaded.provenance["prompts"] = list(prompts)


def describe_pairs(loaded: LoadedModel, config: Config, fetch: Fetch, *, scores_all: bool) -> None:
    """Let the model take a picture with a text. If it `scores_all` of a batch's pairings, each sample's own counts."""
    module, name, limit = loaded.module, loaded.name, loaded.input_spec.max_tokens or _longest_text(loaded.module)

    @cache
    def processor() -> Callable[..., Any]:
        found = fetch(transformers.AutoProcessor.from_pretrained)
        if not hasattr(found, "tokenizer") or not hasattr(found, "image_processor"):
            raise BadInput(f"Pairs need the tokenizer and the image processor of {name}, which are not saved with it.")
        options = _padding(module, found.tokenizer) if scores_all else {}
        if (cut := config.dataset.max_length) is not None:
            options = {"truncation": True, "max_length": cut} | options
        return partial(found, return_tensors="pt", **options)

    def process(image: Image.Image, text: str) -> dict[str, Tensor]:
        made = processor()(images=image, text=text)
        if limit and (length := made["input_ids"].shape[1]) > limit:
            raise Unfit(f"its text has {length} tokens, and {name} takes {limit}; dataset.max_length={limit} cuts it")
        if unbatched := [key for key, value in made.items() if getattr(value, "shape", ())[:1] != (1,)]:
            raise BadInput(f"The {unbatched[0]} of {name} has no batch axis. Give it a DataLoader with a collate_fn.")
        return {key: made[key][0] for key in ("pixel_values", *made)}

    def forward(self: Any, pixel_values: Tensor, input_ids: Tensor, **kwargs: Any) -> Any:
        output = type(module).forward(self, pixel_values=pixel_values, input_ids=input_ids, **kwargs)
        return ImageClassifierOutput(logits=output.logits_per_image.diagonal()[:, None])

    loaded.input_spec.pair = process
    if scores_all and config.dataset.path and _is_table(Path(config.dataset.path)):
        loaded.module, loaded.has_logits = _with_forward(module, forward), True
    if scores_all:
        loaded.input_spec.advice = "Give prompts=[...], or a table with a column of pictures and one of texts."


def _is_table(path: Path) -> bool:
    if path.is_dir():
        return any(file.suffix.lower() in ARROW_SUFFIXES for file in path.rglob("*"))
    return path.suffix.lower() in (*TABLE_SUFFIXES, ".txt")


def _with_forward(module: nn.Module, forward: Callable[..., Any]) -> nn.Module:
    """A model with the same layers under the same names. `module` itself stays as it is."""
    twin = copy.copy(module)
    twin.__class__ = type(type(module).__name__, (type(module),), {"forward": forward})
    return twin


def _longest_text(module: Any) -> int | None:
    return token_limit(module, module.config.get_text_config())


def _padding(module: Any, tokenizer: Any) -> dict[str, Any]:
    """A tower whose embedding changes with padding, as SigLIP's does, was trained on texts of its full length."""
    full = {"padding": "max_length", "max_length": _longest_text(module)}
    if not full["max_length"] or not hasattr(module, "get_text_features"):
        return {}
    with evaluating(module):
        texts = (tokenizer("a", return_tensors="pt", **options).to(module.device) for options in ({}, full))
        outputs = [module.get_text_features(**text) for text in texts]
    bare, padded = (getattr(output, "pooler_output", output) for output in outputs)
    return full if (bare - padded).norm() > 0.05 * bare.norm() else {}
