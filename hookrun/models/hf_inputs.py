"""How text and pictures reach a transformers model: through the tokenizer or image processor saved with it."""

import json
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
import transformers
from PIL import Image
from torch import Tensor

from hookrun.common.schema import Config, PreprocessConfig
from hookrun.errors import BadInput
from hookrun.models.loaded import InputSpec, LoadedModel, declared_class_token
from hookrun.models.preprocessing import INTERPOLATIONS, Recipe, as_pair, leaves_keys_unset, set_preprocessing, stretch

# Calls a `from_pretrained` on the model's folder or repository, and gives None if the files are not there.
Fetch = Callable[[Callable[..., Any]], Any]


def describe_text(loaded: LoadedModel, config: Config, fetch: Fetch) -> None:
    """Set up a model that takes `input_ids`."""
    settings: Any = loaded.module.config
    input_spec = loaded.input_spec = InputSpec("text")
    set_preprocessing(loaded, config.preprocess, None)
    if not config.preprocess.factory:
        input_spec.tokenizer = fetch(load_tokenizer)
        loaded.provenance["preprocessing"] = {"tokenizer": input_spec.tokenizer and type(input_spec.tokenizer).__name__}
    limits = [token_limit(loaded.module, settings)]
    if (tokenizer := input_spec.tokenizer) is not None:
        limits.append(tokenizer.model_max_length if limits[0] else None)
        loaded.has_class_token = tokenizer("a")["input_ids"][0] == tokenizer.cls_token_id
    input_spec.max_tokens = min((limit for limit in limits if limit and limit > 0), default=None)
    start = getattr(settings, "decoder_start_token_id", None)
    if settings.is_encoder_decoder and start is not None and "Classification" not in type(loaded.module).__name__:
        input_spec.text_constants = {"decoder_input_ids": torch.tensor([start])}
        input_spec.shift_right = getattr(loaded.module, "prepare_decoder_input_ids_from_labels", None) or (
            lambda labels: torch.cat([torch.full_like(labels[:, :1], start), labels[:, :-1]], 1)
        )
    with suppress(AttributeError, NotImplementedError):
        input_spec.vocabulary = loaded.module.get_input_embeddings().num_embeddings  # type: ignore[operator]

    def synthesize(generator: torch.Generator) -> dict[str, torch.Tensor]:
        length = int(torch.randint(4, 13, (), generator=generator))
        ids = torch.randint(settings.get_text_config().vocab_size, (length,), generator=generator)
        return {"input_ids": ids, "attention_mask": torch.ones_like(ids), **input_spec.text_constants}

    input_spec.synthesize = synthesize


def token_limit(module: torch.nn.Module, settings: Any) -> int | None:
    """How many tokens the model has positions for. RoBERTa and its kin count theirs from after the padding's id."""
    limit: int | None = getattr(settings, "max_position_embeddings", None)
    for layer in module.modules():
        padding = getattr(getattr(layer, "position_embeddings", None), "padding_idx", None)
        if limit and padding is not None and hasattr(layer, "padding_idx"):
            return limit - int(padding) - 1
    return limit


def load_tokenizer(name: str, **options: Any) -> Any:
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, **options)
    # Without its files, transformers makes a tokenizer with no vocabulary, and says nothing.
    if len(tokenizer) <= len(tokenizer.get_added_vocab()) + 1:
        raise OSError("there is no vocabulary")
    return tokenizer


def describe_vision(loaded: LoadedModel, config: Config, fetch: Fetch) -> None:
    """Set up a model that takes `pixel_values`."""
    keys = config.preprocess
    loaded.has_class_token = declared_class_token(loaded.module, default=False)
    input_spec = loaded.input_spec = InputSpec("pictures")
    processor = None if keys.factory else fetch(transformers.AutoImageProcessor.from_pretrained)
    if processor is None:
        side = getattr(loaded.module.config, "image_size", None) or 224
        set_preprocessing(loaded, keys, Recipe().cropped_to(as_pair(side)))
        if leaves_keys_unset(keys):
            input_spec.notice = (
                f"{loaded.name} has no image processor, so it gets ImageNet's usual preprocessing where you set none."
            )
        return
    settings = json.loads(processor.to_json_string())
    set_preprocessing(loaded, keys, _recipe(processor, settings))
    recipe = input_spec.transform
    assert isinstance(recipe, Recipe)
    options = _processor_options(recipe, keys)
    _check_options(processor, options, loaded.name)
    fits_itself = "do_resize" not in options
    input_spec.transform = lambda image: process(processor, image if fits_itself else recipe.fit(image), options)
    fitted = {} if fits_itself else {"resize": recipe.resize, "size": recipe.size}
    loaded.provenance["preprocessing"] = settings | options | fitted
    if settings.get("do_flip_channel_order"):
        loaded.picture = lambda pixels: stretch(pixels).flip(0)
    elif not settings.get("do_rescale") or round(255 * settings.get("rescale_factor", 0), 6) != 1:
        loaded.picture = stretch


def process(processor: Any, image: Any, options: dict[str, Any]) -> dict[str, Tensor]:
    """The arguments for one picture, or for the frames of one video."""
    return {name: value[0] for name, value in processor(images=image, return_tensors="pt", **options).items()}


def _processor_options(recipe: Recipe, keys: PreprocessConfig) -> dict[str, Any]:
    """The `preprocess` keys as arguments of the processor, which still does every step that they do not replace."""
    options: dict[str, Any] = {}
    if keys.resize is not None or keys.size is not None:
        options |= {"do_resize": False, "do_center_crop": False}
    elif keys.interpolation is not None:
        options["resample"] = INTERPOLATIONS[keys.interpolation].value
    if keys.mean is not None or keys.std is not None:
        options |= {"do_normalize": True, "image_mean": list(recipe.mean), "image_std": list(recipe.std)}
    return options


def _check_options(processor: Any, options: dict[str, Any], name: str) -> None:
    """Refuse a key that the processor would ignore: it must give other pixels for another value."""
    trials = {
        "do_resize": ("size", True),
        "resample": ("interpolation", 0 if options.get("resample") else 2),
        "image_mean": ("mean", [value + 1 for value in options.get("image_mean", ())]),
    }
    probe = Image.radial_gradient("L").resize((75, 53)).convert("RGB")
    for option, (key, other) in trials.items():
        if option not in options or (option == "do_resize" and not getattr(processor, "do_resize", True)):
            continue
        ours, theirs = (process(processor, probe, used) for used in (options, options | {option: other}))
        if all(torch.equal(torch.as_tensor(ours[part]), torch.as_tensor(theirs[part])) for part in ours):
            raise BadInput(
                f"The image processor of {name} has no step that preprocess.{key} or its like could change. "
                "Remove the key, or give all the preprocessing with preprocess.factory=."
            )


def _recipe(processor: Any, settings: dict[str, Any]) -> Recipe:
    """The processor's settings in the terms of the `preprocess` keys, which then override them."""
    scaled = settings.get("size") or {}
    cropped = (settings.get("crop_size") if settings.get("do_center_crop") else scaled) or {}
    resize = (scaled["height"], scaled["width"]) if scaled.get("height") else scaled.get("shortest_edge")
    size = (cropped["height"], cropped["width"]) if cropped.get("height") else None
    if settings.get("crop_pct") and isinstance(resize, int):  # ConvNeXt and ResNet name the crop, not the scale
        is_squashed = resize >= 384 and size is None  # ConvNeXt crops only smaller pictures
        resize, size = (resize, resize) if is_squashed else int(resize / settings["crop_pct"]), (resize, resize)
    elif size and isinstance(resize, int) and settings.get("do_resize"):  # LeViT scales to more than it says
        square = process(processor, Image.new("RGB", (32, 32)), {"do_center_crop": False})
        resize = square["pixel_values"].shape[-1]
    mean, std = (settings.get(key) if settings.get("do_normalize") else None for key in ("image_mean", "image_std"))
    methods = {method.value: name for name, method in INTERPOLATIONS.items()}
    return Recipe(
        resize=resize,
        size=size,
        mean=tuple(mean) if isinstance(mean, list) else (mean or 0.0,) * 3,
        std=tuple(std) if isinstance(std, list) else (std or 1.0,) * 3,
        interpolation=methods.get(settings.get("resample", -1), "bilinear"),
        crop_fraction=size[0] / as_pair(resize)[0] if size and resize else 1.0,
        rounds_down=True,
    )
