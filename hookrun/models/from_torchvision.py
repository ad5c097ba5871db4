"""torchvision's models: classification, segmentation, detection, video and optical flow."""

import inspect
from typing import Any

import torch
from torchvision import models

from hookrun.common.messages import did_you_mean
from hookrun.common.schema import Config
from hookrun.errors import BadInput
from hookrun.models import downloads
from hookrun.models.building import check_keys, construct, fetch_weights, origin
from hookrun.models.loaded import InputSpec, LoadedModel, declared_class_token
from hookrun.models.preprocessing import Recipe, as_pair, set_preprocessing


def build(config: Config) -> LoadedModel:
    model = config.model
    check_keys(model, "torchvision", reads=("name",))
    name, _, tag = str(model.name).partition(".")
    if name.lower() not in models.list_models():
        raise BadInput(f"torchvision has no model {name!r}.{did_you_mean(name.lower(), models.list_models())}")
    builder, kwargs = models.get_model_builder(name), dict(model.kwargs)
    if "pretrained" in kwargs or kwargs.get("weights", "") is None:
        raise BadInput("Choose between published and random weights with model.pretrained=, not in model.kwargs.")
    published = _published(name, kwargs.pop("weights", tag) or "DEFAULT")
    file, missing = fetch_weights(model, lambda: downloads.url_file(published.url, downloads.patience(model)))
    if "weights_backbone" in inspect.signature(builder).parameters:
        kwargs.setdefault("weights_backbone", None)  # its default downloads ImageNet's, even with weights=None
    module, classes = construct(config, name, lambda: builder(weights=published if file else None, **kwargs))

    task = builder.__module__.split(".")[2]
    categories = published.meta.get("categories")
    recipe = _recipe(published.transforms(), task)
    if recipe and "image_size" in kwargs:
        recipe = recipe.cropped_to(as_pair(kwargs["image_size"]))
    loaded = LoadedModel(
        module,
        name,
        origin(model, pretrained=file is not None),
        has_logits=task not in ("detection", "optical_flow"),
        has_class_token=declared_class_token(module, default=False),
        output_names=list(categories) if file and categories else None,
        provenance={"source": "torchvision", "published": str(published)},
        input_spec=InputSpec("pictures" if recipe else "arrays"),
        class_count=kwargs.get("num_classes") or len(categories or ()) or None,
        missing_weights=missing,
    )
    loaded.name_outputs(classes)
    set_preprocessing(loaded, config.preprocess, recipe)
    if task == "video":
        _describe_video(loaded, published.transforms())
    return loaded


def _describe_video(loaded: LoadedModel, preset: Any) -> None:
    """torchvision's own preset, which scales without antialiasing, with the user's keys in place of its values."""
    input_spec, used = loaded.input_spec, loaded.input_spec.transform
    input_spec.takes = "videos"
    if isinstance(used, Recipe):
        resize = [used.resize] if isinstance(used.resize, int) else used.resize
        method = type(preset.interpolation)(used.interpolation)
        input_spec.transform = type(preset)(
            crop_size=used.size, resize_size=resize, mean=used.mean, std=used.std, interpolation=method
        )
        input_spec.synthesize = lambda generator: torch.randn(3, 16, *as_pair(used.size), generator=generator)


def _published(name: str, tag: str) -> Any:
    choices = models.get_model_weights(name).__members__
    tag = str(tag).rpartition(".")[2]
    if tag.upper() not in choices:
        raise BadInput(f"torchvision's {name} has no weights {tag!r}. It has {', '.join(choices)}.")
    return choices[tag.upper()]


def _recipe(preset: Any, task: str) -> Recipe | None:
    if task == "optical_flow":
        return None
    if task == "detection":  # the model scales and normalises its pictures itself
        return Recipe(resize=None, size=None, mean=(0.0,) * 3, std=(1.0,) * 3, crop_fraction=1.0)
    resize, size = preset.resize_size[0], getattr(preset, "crop_size", None)
    return Recipe(
        resize=as_pair(preset.resize_size) if len(preset.resize_size) == 2 else resize,
        size=as_pair(size) if size else None,
        mean=tuple(preset.mean),
        std=tuple(preset.std),
        interpolation=preset.interpolation.value,
        crop_fraction=size[0] / resize if size else 1.0,
    )
