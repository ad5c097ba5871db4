"""Models of the transformers library."""

from contextlib import suppress
from pathlib import Path
from typing import Any, cast

import torch

from hookrun.common.messages import count, did_you_mean, some
from hookrun.common.schema import Config
from hookrun.common.textfiles import existing_path
from hookrun.common.usercode import blame
from hookrun.errors import BadInput
from hookrun.models import downloads
from hookrun.models.checkpoints import Misfit
from hookrun.models.construction import check_keys, construct, fetch_weights, origin
from hookrun.models.hf_intake import describe
from hookrun.models.hf_source import Source, quiet, transformers
from hookrun.models.loaded import LoadedModel
from hookrun.tensors.seeding import seeded


def build(config: Config) -> LoadedModel:
    model = config.model
    check_keys(model, "hf", reads=("name", "trust_remote_code"))
    name, overrides = str(model.name), dict(model.kwargs)
    if name.startswith((".", "/", "~")) or name.count("/") > 1:
        name = str(existing_path(name, "model.name"))
    source = Source(name, downloads.patience(model), overrides.pop("revision", None), model.trust_remote_code)
    with quiet(), blame(f"Loading {name}"):
        settings = _settings(source, overrides)
        architecture = _architecture(settings, source)
        module, missing = fetch_weights(model, lambda: _pretrained(architecture, settings, source, config.seed))
        weights = origin(model, pretrained=module is not None)
        if module is None:
            module = _constructed(config, architecture, settings)
        loaded = LoadedModel(module, name, weights, missing_weights=missing)
        loaded.provenance = {"source": "hf", "architecture": type(module).__name__}
        if not Path(name).is_dir() and (cached := downloads.cached_hub_file(name, "config.json", source.revision)):
            loaded.provenance["revision"] = cached.parent.name
        describe(loaded, config, source)
    return loaded


def _settings(source: Source, overrides: dict[str, Any]) -> Any:
    try:
        settings, unused = source.load(transformers.AutoConfig.from_pretrained, return_unused_kwargs=True, **overrides)
    except downloads.Unavailable as reason:
        raise BadInput(
            f"The config of {source.name} cannot be had: {reason}. model.name must be a model on the Hub, "
            "such as distilbert/distilgpt2, or a folder written by save_pretrained."
            f"{did_you_mean(source.name, downloads.cached_hub_names())}"
        ) from reason
    for key in overrides.keys() & unused.keys():
        raise BadInput(
            f"model.kwargs.{key} is not in the config of {source.name}.{did_you_mean(key, settings.to_dict())}"
        )
    if "use_cache" not in overrides and hasattr(settings, "use_cache"):
        settings.use_cache = False
    return settings


def _architecture(settings: Any, source: Source) -> Any:
    declared = (settings.architectures or ["AutoModel"])[0]
    if source.trust_remote_code:
        for auto, place in getattr(settings, "auto_map", {}).items():
            if auto.startswith("AutoModel") and place.endswith(f".{declared}"):
                return getattr(transformers, auto)
    if not hasattr(transformers, declared):
        raise BadInput(
            f"{source.name} declares the architecture {declared}, which transformers {transformers.__version__} lacks. "
            "Upgrade it, allow the model's own code with model.trust_remote_code=true, "
            "or choose a class with model.kwargs.architectures=[NAME]."
        )
    return getattr(transformers, declared)


def _constructed(config: Config, architecture: Any, settings: Any) -> torch.nn.Module:
    def constructor() -> Any:
        if hasattr(architecture, "from_config"):  # an Auto class, which stands for the model's own code
            return architecture.from_config(
                settings, trust_remote_code=config.model.trust_remote_code, dtype=torch.float32
            )
        return architecture(settings)

    try:
        return construct(config, str(config.model.name), constructor)
    except Misfit as misfit:
        # transformers renames some tensors when it saves them, and only its own loader knows them back.
        with suppress(Exception):
            module, report = architecture.from_pretrained(
                None, config=settings, state_dict=misfit.tensors, dtype=torch.float32, output_loading_info=True
            )
            if not any(report.values()):
                return cast(torch.nn.Module, module)
        raise


def _pretrained(architecture: Any, settings: Any, source: Source, seed: int) -> torch.nn.Module:
    with seeded(seed):
        module, report = source.load(
            architecture.from_pretrained,
            config=settings,
            dtype=torch.float32,
            output_loading_info=True,
            ignore_mismatched_sizes=True,
        )
    random = sorted([*report["missing_keys"], *(mismatch[0] for mismatch in report["mismatched_keys"])])
    if random:
        raise BadInput(
            f"The weights of {source.name} do not fit {type(module).__name__} as configured, and "
            f"{count(len(random), 'tensor')} would be random: {some(random)}. "
            "Change model.kwargs, or use model.pretrained=false."
        )
    return cast(torch.nn.Module, module)
