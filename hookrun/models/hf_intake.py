"""What a transformers model declares: its head, and its tokenizer or image processor."""

import json
import re
from collections.abc import Callable
from typing import Any

import torch

from hookrun.common.schema import Config
from hookrun.errors import BadInput
from hookrun.models import downloads
from hookrun.models.declarations import declared_class_token
from hookrun.models.hf_source import Source, quiet, transformers
from hookrun.models.loaded import InputSpec, LoadedModel
from hookrun.models.preprocessing import INTERPOLATIONS, Recipe, as_pair, recipe_keys, set_preprocessing

_HAS_LOGITS = re.compile(r"LMHeadModel|For\w*(LM$|Classification|ConditionalGeneration|SemanticSegmentation|CTC)")


def describe_own(loaded: LoadedModel, config: Config) -> None:
    """Fill in what a transformers model that the user built declares, with what was saved beside it."""
    name = getattr(loaded.module, "name_or_path", "")
    with quiet():
        describe(loaded, config, Source(name, downloads.patience(config.model)) if name else None)


def describe(loaded: LoadedModel, config: Config, source: Source | None) -> None:
    module: Any = loaded.module
    architecture, settings = type(module).__name__, module.config
    is_transformers_own = type(module).__module__.startswith("transformers.")  # others name their heads freely
    loaded.has_logits = True if _HAS_LOGITS.search(architecture) else False if is_transformers_own else None
    if loaded.has_logits and ("Classification" in architecture or "Segmentation" in architecture):
        names = [str(settings.id2label[index]) for index in sorted(settings.id2label)]
        loaded.class_count = len(names)
        if loaded.weights == "pretrained" and names[:1] != ["LABEL_0"]:
            loaded.output_names = names
    if module.main_input_name == "pixel_values":
        _describe_vision(loaded, config, source)
    elif module.main_input_name == "input_ids":
        _describe_text(loaded, config, source)
    else:
        loaded.input_spec = InputSpec("arrays")
        set_preprocessing(loaded, config.preprocess, None)


def _describe_text(loaded: LoadedModel, config: Config, source: Source | None) -> None:
    settings: Any = loaded.module.config
    input_spec = loaded.input_spec = InputSpec("text")
    set_preprocessing(loaded, config.preprocess, None)
    if not config.preprocess.factory:
        input_spec.tokenizer = _companion(source, _load_tokenizer)
        loaded.provenance["preprocessing"] = {"tokenizer": input_spec.tokenizer and type(input_spec.tokenizer).__name__}
    limits = [getattr(settings, "max_position_embeddings", None)]
    if (tokenizer := input_spec.tokenizer) is not None:
        limits.append(tokenizer.model_max_length if limits[0] else None)  # RoBERTa keeps two positions for itself
        loaded.has_class_token = tokenizer("a")["input_ids"][0] == tokenizer.cls_token_id
    input_spec.max_tokens = min((limit for limit in limits if limit and limit > 0), default=None)
    start = getattr(settings, "decoder_start_token_id", None)
    if settings.is_encoder_decoder and start is not None and "Classification" not in type(loaded.module).__name__:
        input_spec.text_constants = {"decoder_input_ids": torch.tensor([start])}

    def synthesize(generator: torch.Generator) -> dict[str, torch.Tensor]:
        length = int(torch.randint(4, 13, (), generator=generator))
        ids = torch.randint(settings.get_text_config().vocab_size, (length,), generator=generator)
        return {"input_ids": ids, "attention_mask": torch.ones_like(ids), **input_spec.text_constants}

    input_spec.synthesize = synthesize


def _load_tokenizer(name: str, **options: Any) -> Any:
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, **options)
    # Without its files, transformers makes a tokenizer with no vocabulary, and says nothing.
    if len(tokenizer) <= len(tokenizer.get_added_vocab()) + 1:
        raise OSError("there is no vocabulary")
    return tokenizer


def _companion(source: Source | None, loader: Callable[..., Any]) -> Any:
    """The tokenizer or processor, or None: arrays need neither."""
    try:
        return source.load(loader) if source else None
    except BadInput:
        raise
    except (downloads.Unavailable, ValueError, TypeError):
        return None


def _describe_vision(loaded: LoadedModel, config: Config, source: Source | None) -> None:
    loaded.has_class_token = declared_class_token(loaded.module, default=False)
    input_spec = loaded.input_spec = InputSpec("pictures")
    processor = (
        None if config.preprocess.factory else _companion(source, transformers.AutoImageProcessor.from_pretrained)
    )
    side = getattr(loaded.module.config, "image_size", None) or 224
    set_preprocessing(
        loaded, config.preprocess, _recipe(processor) if processor else Recipe().cropped_to(as_pair(side))
    )
    if processor is None and not config.preprocess.factory:
        input_spec.notice = (
            f"{loaded.name} has no image processor, so it gets ImageNet's usual preprocessing where you set none."
        )
    elif processor is not None and not recipe_keys(config.preprocess):
        input_spec.transform = lambda image: {
            name: value[0] for name, value in processor(images=image, return_tensors="pt").items()
        }
        loaded.provenance["preprocessing"] = json.loads(processor.to_json_string())


def _recipe(processor: Any) -> Recipe:
    """The processor's settings in the terms of the `preprocess` keys, which then override them."""
    settings = json.loads(processor.to_json_string())
    scaled = settings.get("size") or {}
    cropped = (settings.get("crop_size") if settings.get("do_center_crop") else scaled) or {}
    resize = (scaled["height"], scaled["width"]) if scaled.get("height") else scaled.get("shortest_edge")
    size = (cropped["height"], cropped["width"]) if cropped.get("height") else None
    if settings.get("crop_pct") and isinstance(resize, int):  # ConvNeXt and ResNet name the crop, not the scale
        resize, size = int(resize / settings["crop_pct"]), (resize, resize)
    mean, std = (settings.get(key) if settings.get("do_normalize") else None for key in ("image_mean", "image_std"))
    methods = {method.value: name for name, method in INTERPOLATIONS.items()}
    return Recipe(
        resize=resize,
        size=size,
        mean=tuple(mean) if isinstance(mean, list) else (mean or 0.0,) * 3,
        std=tuple(std) if isinstance(std, list) else (std or 1.0,) * 3,
        interpolation=methods.get(settings.get("resample"), "bilinear"),
        crop_fraction=size[0] / as_pair(resize)[0] if size and resize else 1.0,
    )
