"""From a picture to a model's input, with the very pixels that torchvision's and timm's transforms give."""

import inspect
import math
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from hookrun.common.schema import PreprocessConfig
from hookrun.common.usercode import blame, load_function
from hookrun.errors import BadInput
from hookrun.models.caveats import warn
from hookrun.models.loaded import MAX_PIXELS, LoadedModel

Pair = tuple[int, int]  # height, width

RECIPE_KEYS = ("size", "resize", "mean", "std", "interpolation")
INTERPOLATIONS = {method.name.lower(): method for method in Image.Resampling}


@dataclass(frozen=True)
class Recipe:
    """Scale, crop the centre, normalise. The defaults are ImageNet's usual ones."""

    resize: int | Pair | None = 256  # the shorter side, or both sides
    size: Pair | None = (224, 224)
    mean: tuple[float, ...] = (0.485, 0.456, 0.406)  # a single value makes the picture grey
    std: tuple[float, ...] = (0.229, 0.224, 0.225)
    interpolation: str = "bilinear"
    crop_fraction: float = 0.875  # how `resize` follows a `size` that the user chose
    rounds_down: bool = False  # an odd margin, as transformers does

    def __call__(self, image: Image.Image) -> Tensor:
        """`image` may be grey with float levels from 0 to 1, which are then kept."""
        is_float, mode = image.mode == "F", "L" if len(self.mean) == 1 else "RGB"
        image = self.fit(image if is_float or image.mode == mode else image.convert(mode))
        # NumPy, in place: torch would start a thread team in each worker. The arithmetic is torchvision's.
        pixels = np.empty((len(self.mean), image.height, image.width), np.float32)
        bands = [image] * len(pixels) if is_float else image.split()
        for plane, band, mean, std in zip(pixels, bands, self.mean, self.std, strict=True):
            if is_float:
                np.clip(np.asarray(band), 0, 1, out=plane)  # bicubic scaling overshoots
            else:
                np.divide(np.asarray(band), np.float32(255), out=plane)
            plane -= np.float32(mean)
            plane /= np.float32(std)
        return torch.from_numpy(pixels)

    def fit(self, image: Image.Image) -> Image.Image:
        """Scale and crop, without normalising."""
        return self._crop(self._scale(image))

    def _scale(self, image: Image.Image) -> Image.Image:
        if self.resize is None:
            return image
        if isinstance(self.resize, int):
            longer = int(self.resize * max(image.size) / min(image.size))
            height, width = (longer, self.resize) if image.width <= image.height else (self.resize, longer)
        else:
            height, width = self.resize
        if height * width > MAX_PIXELS:
            raise ValueError(f"at {image.width} x {image.height} it is too narrow to scale to {self.resize} pixels")
        return image.resize((width, height), INTERPOLATIONS[self.interpolation])

    def _crop(self, image: Image.Image) -> Image.Image:
        if self.size is None:
            return image
        height, width = self.size
        left, top = self._margin(image.width, width), self._margin(image.height, height)
        return image.crop((left, top, left + width, top + height))

    def _margin(self, side: int, kept: int) -> int:
        """torchvision rounds half to even when it crops, and down when it pads."""
        return int((side - kept) / 2) if self.rounds_down or side < kept else round((side - kept) / 2)

    def to_picture(self, pixels: Tensor) -> Tensor:
        """Undo the normalisation: (3, H, W) in 0..1."""
        if len(pixels) != len(self.mean) or _has_bands_last(pixels):  # an array, which this recipe did not make
            return stretch(pixels)
        mean, std = (torch.tensor(values).view(-1, 1, 1) for values in (self.mean, self.std))
        return (pixels.detach().float().cpu().nan_to_num() * std + mean).clamp(0, 1).expand(3, -1, -1)

    def in_grey(self) -> "Recipe":
        return replace(self, mean=(float(np.mean(self.mean)),), std=(float(np.mean(self.std)),))

    def cropped_to(self, size: Pair) -> "Recipe":
        height, width = (math.floor(side / self.crop_fraction + 1e-9) for side in size)
        return replace(
            self, size=size, resize=(height, width) if isinstance(self.resize, tuple) else max(height, width)
        )

    def overridden(self, keys: PreprocessConfig) -> "Recipe":
        if has_three_sides(keys):
            raise BadInput(
                "preprocess.size and preprocess.resize take three numbers only for volumes. Give one or two."
            )
        recipe = self if keys.size is None else self.cropped_to(as_pair(keys.size))
        if keys.resize is not None:
            sides = keys.resize if isinstance(keys.resize, list) else [keys.resize]
            resize = as_pair(sides) if len(sides) == 2 else sides[0]
            recipe = replace(recipe, resize=resize)
            if recipe.size and min(as_pair(resize)) < min(recipe.size):
                raise BadInput(
                    f"preprocess.resize={keys.resize} is less than the crop of {recipe.size[0]} x {recipe.size[1]}, "
                    "which would be filled up with black. Lower preprocess.size too."
                )
        if keys.mean is not None:
            recipe = replace(recipe, mean=_per_channel(keys.mean, "mean", len(self.mean)))
        if keys.std is not None:
            recipe = replace(recipe, std=_per_channel(keys.std, "std", len(self.mean)))
        if keys.interpolation is not None:
            recipe = replace(recipe, interpolation=keys.interpolation)
        return recipe


def recipe_keys(keys: PreprocessConfig) -> list[str]:
    """The keys of a `Recipe` that the user set."""
    return [f"preprocess.{key}" for key in RECIPE_KEYS if getattr(keys, key) is not None]


def leaves_keys_unset(keys: PreprocessConfig) -> bool:
    """Whether so much is left to a `Recipe`'s defaults that the user should be told."""
    return not keys.factory and len(recipe_keys(keys)) < len(RECIPE_KEYS) - 1


def has_three_sides(keys: PreprocessConfig) -> bool:
    return any(isinstance(sides, list) and len(sides) == 3 for sides in (keys.size, keys.resize))


def set_preprocessing(loaded: LoadedModel, keys: PreprocessConfig, own: Recipe | None) -> None:
    """Set the model's transform: `preprocess.factory`, or else its `own` recipe with the user's `keys` applied.

    `own` is None for a model that takes no pictures.
    """
    changed = recipe_keys(keys)
    if changed and keys.factory:
        raise BadInput(f"preprocess.factory replaces all preprocessing, so {changed[0]} has no effect. Remove one.")
    if changed and own is None:
        raise BadInput(f"{changed[0]} is for pictures, which {loaded.name} does not take. Remove it.")
    if own is not None:
        recipe = own.overridden(keys)
        shape = (len(recipe.mean), *(recipe.size or as_pair(recipe.resize or 224)))
        loaded.input_spec.transform, loaded.picture = recipe, recipe.to_picture
        loaded.input_spec.synthesize = lambda generator: torch.randn(shape, generator=generator)
        loaded.provenance["preprocessing"] = {
            key: value for key, value in asdict(recipe).items() if key not in ("crop_fraction", "rounds_down")
        }
    if keys.factory:
        _use_factory(loaded, keys.factory)


def _use_factory(loaded: LoadedModel, spec: str) -> None:
    made: Callable[..., Any] = load_function(spec, "preprocess.factory")
    try:
        inspect.signature(made).bind()
    except (TypeError, ValueError):
        pass  # it wants an argument, so it is the transform itself
    else:
        with blame(f"preprocess.factory={spec}"):
            made = made()
    if not callable(made):
        raise BadInput(f"preprocess.factory={spec} returned {type(made).__name__}, not a transform or a tokenizer.")
    loaded.provenance["preprocessing"] = {"factory": spec}
    if hasattr(made, "convert_ids_to_tokens"):
        loaded.input_spec.takes, loaded.input_spec.tokenizer = "text", made
        return
    if rate := getattr(made, "sampling_rate", None):  # a transformers feature extractor
        loaded.input_spec.takes, loaded.input_spec.sample_rate, made = "sounds", rate, partial(_extract, made)
    loaded.input_spec.transform, loaded.input_spec.transform_is_users = made, True
    loaded.input_spec.tokenizer, loaded.input_spec.notice, loaded.picture = None, "", stretch


def _extract(extractor: Any, wave: Any) -> dict[str, Tensor]:
    made = extractor(wave, sampling_rate=extractor.sampling_rate, return_tensors="pt")
    return {name: value[0] for name, value in made.items()}


def as_pair(sides: Any) -> Pair:
    return (sides, sides) if isinstance(sides, int) else (sides[0], sides[-1])


def stretch(pixels: Tensor) -> Tensor:
    """A (3, H, W) preview of an input whose normalisation is not known: its first three bands, or else grey."""
    pixels = pixels.detach().float().cpu().nan_to_num(0, 0, 0)
    pixels = pixels.movedim(-1, 0) if _has_bands_last(pixels) else pixels
    pixels = pixels[:3] if len(pixels) >= 3 else pixels.mean(0).expand(3, -1, -1)
    return (pixels - pixels.min()) / (pixels.max() - pixels.min()).clamp_min(1e-12)


def _has_bands_last(pixels: Tensor) -> bool:
    first, second, last = pixels.shape
    return first > 4 and (last <= 4 or last < first == second)


def _per_channel(value: Any, key: str, channels: int) -> tuple[float, ...]:
    values = value if isinstance(value, list) else [value]
    if len(values) not in (1, channels):
        raise BadInput(f"preprocess.{key}={value} must be one number, or one for each of the {channels} channel(s).")
    if max(values) > 2:
        scaled = ",".join(f"{each / 255:.4g}" for each in values)
        detail = f"preprocess.{key} applies to pixels from 0 to 1."
        warn("preprocessing_assumed", detail, f"If yours is for 0 to 255, type [{scaled}].")
    return tuple(map(float, values * (channels // len(values))))
