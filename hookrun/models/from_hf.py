"""Build a transformers model, and read its head, tokenizer and image processor."""

import json
import logging
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import torch

from hookrun.common.messages import count, did_you_mean, some
from hookrun.common.schema import Config
from hookrun.common.textfiles import existing_path
from hookrun.common.usercode import blame
from hookrun.errors import BadInput
from hookrun.models import downloads
from hookrun.models.building import check_keys, construct, fetch_weights, origin
from hookrun.models.checkpoints import Misfit
from hookrun.models.loaded import InputSpec, LoadedModel, declared_class_token
from hookrun.models.preprocessing import INTERPOLATIONS, Recipe, as_pair, recipe_keys, set_preprocessing
from hookrun.tensors.seeding import seeded

try:
    import transformers
except ModuleNotFoundError as error:
    raise BadInput("model=hf needs the transformers library. In hookrun's folder: pip install '.[hf]'") from error


_HAS_LOGITS = re.compile(r"LMHeadModel|For\w*(LM$|Classification|ConditionalGeneration|SemanticSegmentation|CTC)")


@dataclass
class Source:
    """A folder, or a repository on the Hub that is asked only for what the cache lacks."""

    name: str
    seconds: float | None  # None: never go online
    revision: str | None = None
    trust_remote_code: bool = False

    def load(self, loader: Callable[..., Any], **options: Any) -> Any:
        options |= {"revision": self.revision or "main", "trust_remote_code": self.trust_remote_code}
        try:
            return loader(self.name, local_files_only=True, **options)
        except Exception as error:
            if "trust_remote_code" in str(error) and not self.trust_remote_code:
                raise BadInput(
                    f"{self.name} comes with code of its own. Read it, then allow it with model.trust_remote_code=true."
                ) from error
            if self.seconds is None or Path(self.name).is_dir():
                if isinstance(error, OSError):
                    raise downloads.Unavailable(" ".join(str(error).split())[:200].rstrip(".")) from error
                raise
        downloads.reach_hub(self.name, self.seconds, self.revision)
        try:
            return loader(self.name, **options)
        except OSError as error:
            raise downloads.Unavailable(f"the download {downloads.describe(error.__cause__ or error)}") from error
        except ValueError:
            return Source(self.name, None, self.revision, self.trust_remote_code).load(loader, **options)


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


@contextmanager
def quiet() -> Iterator[None]:
    """Silence transformers' loading report: what matters in it becomes an error here."""
    logger = logging.getLogger("transformers")
    level, bars = logger.level, transformers.logging.is_progress_bar_enabled()
    logger.setLevel(logging.CRITICAL)
    if not sys.stderr.isatty():
        transformers.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
    try:
        yield
    finally:
        logger.setLevel(level)
        if bars:
            transformers.logging.enable_progress_bar()  # type: ignore[no-untyped-call]
