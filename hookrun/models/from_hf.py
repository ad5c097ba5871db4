"""Build a transformers model, and read its head, tokenizer and image processor."""

import dataclasses
import inspect
import logging
import math
import re
import sys
import typing
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any

import torch

from hookrun.common.messages import count, did_you_mean, some
from hookrun.common.schema import Config
from hookrun.common.textfiles import existing_path
from hookrun.common.usercode import blame
from hookrun.errors import BadInput
from hookrun.models import downloads
from hookrun.models.adapters import apply_adapter, is_adapter, read_adapter
from hookrun.models.building import check_keys, construct, fetch_weights, origin
from hookrun.models.checkpoints import Misfit, holds
from hookrun.models.classes import declared_classes
from hookrun.models.loaded import InputSpec, LoadedModel
from hookrun.models.preprocessing import set_preprocessing
from hookrun.tensors import trees
from hookrun.tensors.seeding import seeded

try:
    import transformers
except ModuleNotFoundError as error:
    raise BadInput("model=hf needs the transformers library. In hookrun's folder: pip install '.[hf]'") from error


_PREDICTS_TOKENS = re.compile(r"LMHead|DoubleHeads|For\w*(LM$|ConditionalGeneration|CTC)|EncoderDecoderModel")
_CLASSIFIES = re.compile(r"For\w*(Classification|SemanticSegmentation)")

_WEIGHT_OPTIONS = ("variant", "use_safetensors")  # of `from_pretrained`: they choose among files of weights
_OTHER_OPTIONS = {  # which a config takes without complaint, and what to do instead
    "cache_dir": "Set the environment variable HF_HOME.",
    "token": "Set the environment variable HF_TOKEN, which is not stored with the results.",
    "proxies": "Set the environment variable HTTPS_PROXY.",
    "local_files_only": "Set the environment variable HF_HUB_OFFLINE=1.",
    "trust_remote_code": "Use model.trust_remote_code=true.",
    "device_map": "Use device=.",
    **dict.fromkeys(
        ("force_download", "code_revision", "gguf_file", "quantization_config", "name_or_path"),
        "Call from_pretrained yourself, in a model.factory.",
    ),
}


@dataclass
class Source:
    """A folder, or a repository on the Hub that is asked only for what the cache lacks."""

    name: str
    seconds: float | None  # None: never go online
    revision: str | None = None
    trust_remote_code: bool = False
    subfolder: str = ""

    def load(self, loader: Callable[..., Any], **options: Any) -> Any:
        options |= {"revision": self.revision or "main", "trust_remote_code": self.trust_remote_code}
        if self.subfolder:
            options["subfolder"] = self.subfolder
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
            return dataclasses.replace(self, seconds=None).load(loader, **options)


def build(config: Config) -> LoadedModel:
    model = config.model
    check_keys(model, "hf", reads=("name", "trust_remote_code", "adapter"))
    name, overrides = str(model.name), dict(model.kwargs)
    if name.startswith((".", "/", "~")) or name.count("/") > 1:
        name = str(existing_path(name, "model.name"))
    if is_adapter(name) and model.adapter:
        raise BadInput(f"{name} is an adapter too. Give the base model as model.name, or remove model.adapter.")
    with blame(f"Reading the adapter {model.adapter or name}"):
        adapter = read_adapter(model.adapter or name, model) if model.adapter or is_adapter(name) else None
    name = adapter.base if adapter and not model.adapter else name
    revision, subfolder = overrides.pop("revision", None), str(overrides.pop("subfolder", None) or "")
    source = Source(name, downloads.patience(model), revision, model.trust_remote_code, subfolder)
    options = _weight_options(config, overrides)
    with quiet(), blame(f"Loading {name}"):
        settings = _settings(source, overrides)
        architecture = _architecture(settings, source)
        if adapter and adapter.auto_class and "architectures" not in overrides:  # its task may have another head
            architecture = getattr(transformers, adapter.auto_class)
            if adapter.class_count not in (None, settings.num_labels):
                settings.num_labels = adapter.class_count
        fetched, missing = fetch_weights(
            model, lambda: _pretrained(architecture, settings, source, config.seed, options)
        )
        module, absent = fetched or (None, [])
        weights, classes = origin(model, pretrained=module is not None), None
        if module is None:
            module, classes = _constructed(config, architecture, settings)
        loaded = LoadedModel(module, name, weights, missing_weights=missing)
        loaded.provenance = {"source": "hf", "architecture": type(module).__name__}
        file = PurePosixPath(subfolder, "config.json")
        if not Path(name).is_dir() and (cached := downloads.cached_hub_file(name, str(file), revision)):
            loaded.provenance["revision"] = cached.parents[len(file.parts) - 1].name
        if adapter and adapter.has_preprocessor:
            source = Source(str(adapter.folder), None, trust_remote_code=model.trust_remote_code)
        describe(loaded, config, source)
        loaded.name_outputs(classes)
        if absent := adapter.lacking(absent) if adapter else absent:
            _do_without(loaded, absent, config)
        if adapter:
            apply_adapter(loaded, adapter)
    return loaded


def _weight_options(config: Config, overrides: dict[str, Any]) -> dict[str, Any]:
    """Take the options of `from_pretrained` out of `overrides`, and refuse those that would have no effect."""
    for key in ("dtype", "torch_dtype"):
        dtype = str(overrides.pop(key, None) or config.precision).removeprefix("torch.")
        if dtype != config.precision:
            fix = dtype if dtype in ("float16", "bfloat16", "float32", "float64") else ""
            raise BadInput(f"model.kwargs.{key} has no effect: precision sets the dtype. Use precision={fix} instead.")
    for key in overrides.keys() & _OTHER_OPTIONS.keys():
        raise BadInput(f"model.kwargs.{key} is not passed to from_pretrained. {_OTHER_OPTIONS[key]}")
    options = {key: overrides.pop(key) for key in _WEIGHT_OPTIONS if key in overrides}
    if options and (config.model.checkpoint or config.model.pretrained is False):
        raise BadInput(f"model.kwargs.{next(iter(options))} has no effect, since no published weights are loaded.")
    return options | {"dtype": torch.float64 if config.precision == "float64" else torch.float32}


def _settings(source: Source, overrides: dict[str, Any]) -> Any:
    if source.subfolder and Path(source.name).is_dir():
        existing_path(str(Path(source.name, source.subfolder)), "model.kwargs.subfolder")
    try:
        settings = source.load(transformers.AutoConfig.from_pretrained)
    except downloads.Unavailable as reason:
        raise BadInput(
            f"The config of {source.name} cannot be had: {reason}. model.name must be a model on the Hub, "
            "such as distilbert/distilgpt2, or a folder written by save_pretrained."
            f"{did_you_mean(source.name, downloads.cached_hub_names())}"
        ) from reason
    if overrides:
        _check_overrides(settings, overrides, "model.kwargs", source.name)
        settings = source.load(transformers.AutoConfig.from_pretrained, **overrides)
    if "use_cache" not in overrides and hasattr(settings, "use_cache"):
        settings.use_cache = False
    return settings


def _check_overrides(settings: Any, overrides: dict[str, Any], prefix: str, name: str) -> None:
    """Refuse a key that the config, or a config within it, lacks. transformers would pass over it."""
    for key, value in overrides.items():
        if not hasattr(settings, key) and key not in ("attn_implementation", "experts_implementation"):
            raise BadInput(f"{prefix}.{key} is not in the config of {name}.{did_you_mean(key, settings.to_dict())}")
        if isinstance(value, dict) and isinstance(inner := getattr(settings, key, None), transformers.PretrainedConfig):
            _check_overrides(inner, value, f"{prefix}.{key}", name)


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


def _constructed(config: Config, architecture: Any, settings: Any) -> tuple[torch.nn.Module, list[str] | None]:
    def constructor() -> Any:
        if hasattr(architecture, "from_config"):  # an Auto class, which stands for the model's own code
            return architecture.from_config(
                settings, trust_remote_code=config.model.trust_remote_code, dtype=torch.float32
            )
        return architecture(settings)

    try:
        return construct(config, str(config.model.name), constructor)
    except Misfit as misfit:
        # transformers' own loader knows the tensors that it renamed on saving, and unties those that differ.
        with suppress(Exception):
            module, report = architecture.from_pretrained(
                None, config=settings, state_dict=misfit.tensors, dtype=torch.float32, output_loading_info=True
            )
            state, saved = module.state_dict(), misfit.tensors
            if not any(report.values()) and all(holds(state[key], saved[key]) for key in state.keys() & saved.keys()):
                return module, misfit.classes
        raise


def _pretrained(
    architecture: Any, settings: Any, source: Source, seed: int, options: dict[str, Any]
) -> tuple[torch.nn.Module, list[str]]:
    """The model, and the names of its tensors that the files lack."""
    with seeded(seed):
        module, report = source.load(
            architecture.from_pretrained,
            config=settings,
            output_loading_info=True,
            ignore_mismatched_sizes=True,
            **options,
        )
    if reshaped := [mismatch[0] for mismatch in report["mismatched_keys"]]:
        raise _would_be_random(source.name, module, [*report["missing_keys"], *reshaped])
    return module, sorted(report["missing_keys"])


def _do_without(loaded: LoadedModel, absent: list[str], config: Config) -> None:
    """Refuse missing weights, unless only training reads them, as it does wav2vec2's `masked_spec_embed`.

    They are made NaN, which a trial shows to reach no layer, and which no later sample could read unnoticed.
    """
    module, synthesize, state = loaded.module, loaded.input_spec.synthesize, loaded.module.state_dict()
    refusal = _would_be_random(loaded.name, module, absent)
    if synthesize is None or not config.modes.eval or not all(state[name].is_floating_point() for name in absent):
        raise refusal
    outputs: list[Any] = []
    with ExitStack() as stack, seeded(config.seed), torch.no_grad():
        for name in absent:
            state[name].fill_(math.nan)
        for layer in module.modules():
            stack.enter_context(layer.register_forward_hook(lambda _, __, output: outputs.append(output)))
        example = synthesize(torch.Generator().manual_seed(0))
        dtype = state[absent[0]].dtype
        example = trees.map_tensors(lambda t: t[None].to(dtype if t.is_floating_point() else t.dtype), example)
        try:
            module(**example) if isinstance(example, dict) else module(example)
        except Exception:
            raise refusal from None
    if any(tensor.isnan().any() for tensor in trees.tensors(outputs)):
        raise refusal
    loaded.provenance["unused_weights"] = absent


def _would_be_random(name: str, module: torch.nn.Module, tensors: list[str]) -> BadInput:
    return BadInput(
        f"The weights of {name} do not fit {type(module).__name__} as configured, and "
        f"{count(len(tensors), 'tensor')} would be random: {some(sorted(tensors))}. "
        "Change model.kwargs, or use model.pretrained=false."
    )


def describe_own(loaded: LoadedModel, config: Config) -> None:
    """Fill in what a transformers model that the user built declares, with what was saved beside it."""
    name = getattr(loaded.module, "name_or_path", "")
    with quiet():
        describe(loaded, config, Source(name, downloads.patience(config.model)) if name else None)


def describe(loaded: LoadedModel, config: Config, source: Source | None) -> None:
    """Fill in what a transformers model declares about its outputs and its inputs."""
    from hookrun.models import hf_inputs, hf_media, two_towers  # these need transformers, which is there by now

    _describe_head(loaded)
    fetch = partial(_fetch_preprocessor, loaded, source)
    main, settings = loaded.module.main_input_name, loaded.module.config
    takes_both, scores_all = two_towers.takes_both(loaded.module), "logits_per_image" in _output_fields(loaded.module)
    if config.prompts and takes_both and scores_all:
        two_towers.describe_prompted(loaded, config, fetch)
        return
    if main == "pixel_values_videos" or (main == "pixel_values" and hasattr(settings, "num_frames")):
        hf_media.describe_video(loaded, config, fetch)
    elif main in ("input_values", "input_features"):
        hf_media.describe_sound(loaded, config, fetch)
    elif main == "pixel_values":
        hf_inputs.describe_vision(loaded, config, fetch)
    elif main == "input_ids":
        hf_inputs.describe_text(loaded, config, fetch)
    else:
        loaded.input_spec = InputSpec("arrays")
        set_preprocessing(loaded, config.preprocess, None)
    if takes_both:
        two_towers.describe_pairs(loaded, config, fetch, scores_all=scores_all)


def _describe_head(loaded: LoadedModel) -> None:
    module: Any = loaded.module
    architecture, fields = type(module).__name__, _output_fields(module)
    loaded.predicts_tokens = bool(_PREDICTS_TOKENS.search(architecture))
    # A detector that takes text scores the words that it is given, and has no classes of its own.
    detects = {"logits", "pred_boxes"} <= fields and "input_ids" not in inspect.signature(module.forward).parameters
    if _CLASSIFIES.search(architecture) or detects:
        loaded.has_logits, loaded.class_count = True, len(module.config.id2label)
    elif loaded.predicts_tokens:
        loaded.has_logits = True
    elif "logits" in fields:  # a masked autoencoder's are pixels
        loaded.has_logits = not (architecture.endswith("ForPreTraining") and module.main_input_name != "input_ids")
    elif fields and not any("logit" in field for field in fields):
        loaded.has_logits = False
    if (loaded.class_count or loaded.has_logits is None) and not loaded.missing_weights:
        loaded.name_outputs(declared_classes(module.config))


def _output_fields(module: torch.nn.Module) -> set[str]:
    """The fields of the output that transformers annotates `forward` with. Empty for a `forward` written elsewhere."""
    forward = type(module).forward
    if not forward.__module__.startswith("transformers."):
        return set()
    returned = inspect.signature(forward).return_annotation
    kinds = [kind for kind in (returned, *typing.get_args(returned)) if dataclasses.is_dataclass(kind)]
    return {field.name for kind in kinds for field in dataclasses.fields(kind)}


def _fetch_preprocessor(loaded: LoadedModel, source: Source | None, loader: Callable[..., Any]) -> Any:
    """The tokenizer or image processor, or None: arrays need neither."""
    if source is None:
        return None
    try:
        return source.load(loader)
    except BadInput:
        raise
    except (downloads.Unavailable, ValueError, TypeError):
        if not source.subfolder:
            return None
    found = _fetch_preprocessor(loaded, dataclasses.replace(source, subfolder=""), loader)
    if found is not None:
        loaded.input_spec.notice = (
            f"{source.subfolder} has no {type(found).__name__}, so that of {source.name} is used."
        )
    return found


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
