"""The user's own model: made by a factory, or handed over from Python."""

import inspect
from collections.abc import Callable

from torch import nn

from hookrun.common.schema import Config
from hookrun.common.usercode import load_function
from hookrun.errors import BadInput
from hookrun.models.building import check_keys, construct, origin
from hookrun.models.caveats import warn
from hookrun.models.classes import declared_classes
from hookrun.models.loaded import LoadedModel, comes_from, declared_class_token, first_convolution
from hookrun.models.preprocessing import Recipe, has_three_sides, leaves_keys_unset, recipe_keys, set_preprocessing


def build(config: Config) -> LoadedModel:
    model = config.model
    check_keys(model, "custom", reads=("factory",))
    spec, kwargs = str(model.factory), dict(model.kwargs)
    factory = load_function(spec, "model.factory")
    if isinstance(factory, nn.Module):
        raise BadInput(f"model.factory={spec} is a model already. Name a function or a class that makes one.")
    if model.pretrained != "auto":
        if _takes_pretrained(factory):
            kwargs.setdefault("pretrained", model.pretrained)
        elif not model.checkpoint:
            warn(
                "weights_assumed",
                f"model.pretrained has no effect, since {spec} takes no `pretrained`: the weights are what it makes.",
                "Remove model.pretrained.",
            )
    module, classes = construct(config, spec, lambda: factory(**kwargs))
    loaded = LoadedModel(module, spec, origin(model, otherwise="own"), provenance={"source": "custom"})
    _describe(loaded, config)
    loaded.name_outputs(classes or declared_classes(module))
    return loaded


def adopt(config: Config, module: nn.Module) -> LoadedModel:
    """Describe a module that the caller built, which stays as it is."""
    for key in ("factory", "kwargs", "checkpoint"):
        if getattr(config.model, key):
            raise BadInput(f"model.{key} has no effect on a module that is already built. Remove it.")
    loaded = LoadedModel(module, type(module).__name__, "own", provenance={"source": "module"})
    if getattr(module, "pretrained_cfg", None):
        from hookrun.models import from_timm

        from_timm.describe(loaded, config)
    else:
        _describe(loaded, config)
    loaded.name_outputs(declared_classes(module))
    return loaded


def _describe(loaded: LoadedModel, config: Config) -> None:
    if comes_from(loaded.module, "transformers"):
        from hookrun.models.from_hf import describe_own

        describe_own(loaded, config)
        return
    if getattr(loaded.module, "pretrained_cfg", None):
        from hookrun.models import from_timm

        from_timm.describe_head(loaded)
    loaded.has_class_token = declared_class_token(loaded.module)
    recipe = Recipe().in_grey() if _takes_grey(loaded.module, config) else Recipe()
    keys, is_3d = config.preprocess, isinstance(first_convolution(loaded.module), nn.Conv3d)
    if (is_3d or has_three_sides(keys)) and recipe_keys(keys) and not keys.factory:
        # The keys may be for volumes, so they must suit a picture only once there is one.
        loaded.input_spec.transform = lambda image: recipe.overridden(keys)(image)
        if leaves_keys_unset(keys):
            loaded.input_spec.notice = f"{loaded.name} gets ImageNet's usual preprocessing where you set none."
        return
    set_preprocessing(loaded, keys, recipe)
    used = loaded.input_spec.transform
    if isinstance(used, Recipe) and used.size and leaves_keys_unset(keys):
        mean, std = (",".join(f"{value:.4g}" for value in values) for values in (used.mean, used.std))
        loaded.input_spec.notice = (
            f"hookrun does not know how {loaded.name} was trained, and uses ImageNet's usual preprocessing where "
            f"you set none: resize={used.resize}, size={used.size[0]}, mean=[{mean}], std=[{std}], "
            f"interpolation={used.interpolation}."
        )


def _takes_pretrained(factory: Callable[..., object]) -> bool:
    try:
        return "pretrained" in inspect.signature(factory).parameters
    except ValueError:  # a built-in has no signature
        return False


def _takes_grey(module: nn.Module, config: Config) -> bool:
    first = next((layer for layer in module.modules() if isinstance(layer, nn.Conv2d)), first_convolution(module))
    if isinstance(first, nn.Conv2d | nn.Conv3d):
        return first.in_channels == 1
    return isinstance(config.preprocess.mean, list | tuple) and len(config.preprocess.mean) == 1
