"""timm's models."""

import dataclasses
import math
import re
from collections.abc import Mapping
from importlib import resources
from pathlib import Path
from typing import Any, cast

import timm
from timm.data.imagenet_info import ImageNetInfo, infer_imagenet_subset
from timm.data.transforms_factory import create_transform
from timm.models import get_pretrained_cfg, list_pretrained
from torch import nn

from hookrun.common.messages import did_you_mean
from hookrun.common.schema import Config, ModelConfig
from hookrun.errors import BadInput
from hookrun.models import downloads
from hookrun.models.building import check_keys, construct, fetch_weights, origin
from hookrun.models.caveats import warn
from hookrun.models.loaded import InputSpec, LoadedModel, declared_class_token
from hookrun.models.preprocessing import Recipe, as_pair, set_preprocessing

_WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")


def build(config: Config) -> LoadedModel:
    model = config.model
    check_keys(model, "timm", reads=("name",))
    name = str(model.name)
    if ".py:" in name or name.endswith(".py"):
        raise BadInput(
            f"For a model of your own, type model=custom model.factory={name if ':' in name else name + ':fn'}."
        )
    if ":" in name:
        source, (file, missing) = _resolve_repository(model, name)
        overlay: dict[str, Any] = {}
    else:
        source, published = name, _published(name)
        file, missing = fetch_weights(model, lambda: _fetch(published, downloads.patience(model)))
        # timm reads the cached file itself. Only the authors' own .npz files need their special loader.
        overlay = {"file": str(file), "custom_load": file.suffix == ".npz"} if file else {}
    options = {"pretrained": file is not None, "pretrained_cfg_overlay": overlay or None}
    module, classes = construct(config, name, lambda: timm.create_model(source, **options, **model.kwargs))  # type: ignore[arg-type]
    weights = origin(model, pretrained=file is not None)
    loaded = LoadedModel(module, name, weights, missing_weights=missing, provenance={"source": "timm"})
    describe(loaded, config)
    loaded.name_outputs(classes)
    if weights == "pretrained" and loaded.class_count not in (None, _settings(module).get("num_classes")):
        loaded.provenance["random_head"] = True
        warn(
            "random_weights",
            f"The pretrained {name} has no head for {loaded.class_count} classes, so its head is RANDOM.",
            "Load your own with model.checkpoint=.",
        )
    return loaded


def describe(loaded: LoadedModel, config: Config) -> None:
    """Fill in what a timm model declares about itself."""
    module, settings = loaded.module, _settings(loaded.module)
    describe_head(loaded)
    loaded.has_class_token = declared_class_token(module, default=False)
    loaded.input_spec = InputSpec("pictures")
    recipe = _recipe(module, config.model.kwargs, built=loaded.weights != "own")
    set_preprocessing(loaded, config.preprocess, recipe)
    unusual = settings.get("crop_mode") == "border" or (recipe.size and recipe.size[0] != recipe.size[1])
    if unusual and len(recipe.mean) == 3 and not config.preprocess.factory and config.preprocess.resize is None:
        used = cast(Recipe, loaded.input_spec.transform)  # timm's own geometry, with the user's other keys
        own: dict[str, Any] = {key: getattr(used, key) for key in ("mean", "std", "interpolation")}
        own |= {key: settings[key] for key in ("crop_pct", "crop_mode")} | {"input_size": (3, *as_pair(used.size))}
        loaded.input_spec.transform, loaded.provenance["preprocessing"] = create_transform(**own), own


def describe_head(loaded: LoadedModel) -> None:
    """Fill in whether a timm model ends in logits, and the number and names of its classes."""
    module, settings = loaded.module, _settings(loaded.module)
    count = getattr(module, "num_classes", None) or None
    if loaded.provenance["source"] != "timm":  # its owner may have replaced the head, and left `num_classes`
        head = getattr(module, "get_classifier", nn.Identity)()  # a `features_only` model has none
        parts = head if isinstance(head, tuple) else [head]
        widths = [len(weight) for part in parts for weight in part.parameters() if weight.ndim > 1]
        if widths and widths[-1] != count:
            return
        count = count if widths else None
    is_published_head = count == settings.get("num_classes")
    if count and is_published_head and _projects_to_embedding(settings):
        loaded.has_logits = None if loaded.weights == "checkpoint" else False
        return
    loaded.has_logits, loaded.class_count = count is not None, count
    if is_published_head and loaded.weights in ("pretrained", "own"):
        loaded.name_outputs(_output_names(settings))


def _projects_to_embedding(settings: Mapping[str, Any]) -> bool:
    """timm builds the projection of an image-text model's tower as a head, and calls its width `num_classes`."""
    is_tower = re.search("clip|siglip|_pe_", f"{settings.get('architecture')}.{settings.get('tag')}")
    return bool(is_tower) and settings["num_classes"] % 128 == 0 and not settings.get("label_names")


def _settings(module: nn.Module) -> dict[str, Any]:
    return dict(getattr(module, "pretrained_cfg", None) or {})


def _recipe(module: nn.Module, kwargs: Mapping[str, Any], *, built: bool) -> Recipe:
    settings, usual = _settings(module), Recipe()
    channels, *size = settings.get("input_size") or (3, 224, 224)
    if not built and settings.get("fixed_input_size"):  # the caller may have made it for another size
        size = getattr(getattr(module, "patch_embed", None), "img_size", None) or size
    size = kwargs.get("img_size") or size
    fraction = settings.get("crop_pct") or usual.crop_fraction
    height, width = (math.floor(side / fraction) for side in as_pair(size))
    recipe = Recipe(
        resize=(height, width) if settings.get("crop_mode") == "squash" else max(height, width),
        size=as_pair(size),
        mean=tuple(settings.get("mean") or usual.mean),
        std=tuple(settings.get("std") or usual.std),
        interpolation=settings.get("interpolation") or "bicubic",
        crop_fraction=fraction,
    )
    return recipe.in_grey() if kwargs.get("in_chans", getattr(module, "in_chans", channels)) == 1 else recipe


def _output_names(settings: dict[str, Any]) -> list[str] | None:
    if isinstance(settings.get("label_names"), list):
        return list(settings["label_names"])
    # timm infers the label set from the number of classes alone, so the tag must say ImageNet too.
    subset = infer_imagenet_subset(settings)
    if subset is None or not any(mark in (settings.get("tag") or "") for mark in ("in1k", "in12k", "in21k", "in22k")):
        return None
    return [description.partition(",")[0] for description in ImageNetInfo(subset).label_descriptions()]


def _published(name: str) -> dict[str, Any]:
    """Where the weights of `name` are published."""
    architecture, _, tag = name.partition(".")
    if not timm.is_model(architecture):
        raise BadInput(f"There is no model {name!r} among the presets or in timm.{_other_names(name)}")
    tagged = list_pretrained(f"{architecture}.*")
    try:
        published = get_pretrained_cfg(name)
    except RuntimeError:
        hint = did_you_mean(name, tagged) or f" Use model={architecture}."
        raise BadInput(f"timm's {architecture} has no weights tagged {tag!r}.{hint}") from None
    return dataclasses.asdict(published) if published else {}


def _other_names(name: str) -> str:
    import torchvision.models

    if name in torchvision.models.list_models():
        return f" torchvision has it: model=torchvision model.name={name}"
    if "/" in name:
        return f" For a transformers model, use model=hf model.name={name}"
    files = (resources.files("hookrun.configs") / "model").iterdir()
    options = [file.name.removesuffix(".yaml") for file in files]
    return did_you_mean(name.partition(".")[0].lower(), sorted({*options, *timm.list_models()} - {name}))


def _fetch(published: Mapping[str, Any], seconds: float) -> Path:
    if published.get("hf_hub_id"):
        repo, _, revision = published["hf_hub_id"].partition("@")
        named = published.get("hf_hub_filename") or "pytorch_model.bin"
        safe = named.replace("pytorch_model.bin", "model.safetensors").replace(".bin", ".safetensors")
        return downloads.hub_file(repo, list(dict.fromkeys([safe, named])), seconds, revision or None)
    if published.get("url"):
        return downloads.url_file(published["url"], seconds)
    raise downloads.Unavailable("timm publishes none for it")


def _resolve_repository(model: ModelConfig, name: str) -> tuple[str, tuple[Path | None, str]]:
    """Resolve `hf-hub:REPO` or `local-dir:FOLDER` to a local name, with the result of `fetch_weights`."""
    scheme, _, place = name.partition(":")
    if scheme.replace("_", "-") != "hf-hub":
        return name, fetch_weights(model, lambda: Path(place))
    repo, _, revision = place.partition("@")
    seconds = downloads.patience(model)
    try:
        folder = downloads.hub_file(repo, ["config.json"], seconds, revision or None).parent
    except downloads.Unavailable as reason:
        raise BadInput(f"The description of {name} cannot be had: {reason}. Check the name.") from reason
    file, missing = fetch_weights(model, lambda: downloads.hub_file(repo, _WEIGHT_FILES, seconds, revision or None))
    return f"local-dir:{file.parent if file else folder}", (file, missing)
