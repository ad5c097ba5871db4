"""Short ways to build a model and open its samples, for the tests of both."""

from pathlib import Path

import numpy as np
from PIL import Image
from torch import nn

from hookrun.common.schema import Config, DatasetConfig, ModelConfig, PreprocessConfig
from hookrun.data import open_samples
from hookrun.models import build_model

BUILDERS = {
    "timm": "from_timm.build",
    "torchvision": "from_torchvision.build",
    "hf": "from_hf.build",
    "custom": "custom.build",
    "lstm": "builtin.build_lstm",
    "transformer_encoder": "builtin.build_transformer_encoder",
}


def build(source, name=None, *, seed=0, preprocess=None, **keys):
    model = ModelConfig(_target_=f"hookrun.models.{BUILDERS[source]}", name=name and str(name), **keys)
    return build_model(Config(model=model, preprocess=PreprocessConfig(**preprocess or {}), seed=seed))


def opened(model=None, supplied=None, *, seed=0, preprocess=None, target="predicted", **keys):
    """The samples for `model`: a `LoadedModel`, a module, or by default a module that takes anything."""
    keys = {key: str(value) if isinstance(value, Path) else value for key, value in keys.items()}
    keys.setdefault("_target_", "hookrun.data.auto.open_auto")
    config = Config(
        dataset=DatasetConfig(**keys), preprocess=PreprocessConfig(**preprocess or {}), seed=seed, target=target
    )
    model = nn.Identity() if model is None else model
    return open_samples(config, build_model(config, model) if isinstance(model, nn.Module) else model, supplied)


def loaded(samples):
    return [samples.load(index) for index in range(len(samples))]


def noise(width=40, height=30, seed=0):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), dtype=np.uint8))


def save_pictures(root, *names):
    for seed, name in enumerate(names):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        noise(seed=seed).save(root / name, "PNG")
    return root


def causes(holder):
    """The causes of a model's, a dataset's or a sample's caveats."""
    return [caveat.cause for caveat in holder.caveats]
