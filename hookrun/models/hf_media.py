"""How sounds and videos reach a transformers model: through the feature extractor or processor saved with it."""

import inspect
from functools import partial
from typing import Any

import numpy as np
import torch
import transformers
from numpy.typing import NDArray
from torch import Tensor
from torchvision.transforms.functional import to_pil_image

from hookrun.common.messages import did_you_mean
from hookrun.common.schema import Config
from hookrun.errors import BadInput
from hookrun.models.hf_inputs import Fetch, describe_vision, process
from hookrun.models.loaded import InputSpec, LoadedModel, Unfit, declared_class_token
from hookrun.models.preprocessing import recipe_keys, set_preprocessing


def describe_sound(loaded: LoadedModel, config: Config, fetch: Fetch) -> None:
    """Set up a model that takes `input_values` or `input_features`."""
    input_spec = loaded.input_spec = InputSpec("sounds")
    extractor = None if config.preprocess.factory else fetch(transformers.AutoFeatureExtractor.from_pretrained)
    set_preprocessing(loaded, config.preprocess, None)
    if not config.preprocess.factory and not getattr(extractor, "sampling_rate", None):
        input_spec.takes = "arrays"
    elif extractor is not None:
        _use_extractor(loaded, extractor, _start_tokens(loaded, config, fetch))


def _use_extractor(loaded: LoadedModel, extractor: Any, start: dict[str, Tensor]) -> None:
    input_spec, rate, main = loaded.input_spec, extractor.sampling_rate, str(loaded.module.main_input_name)
    takes = inspect.signature(loaded.module.forward).parameters
    options = inspect.signature(extractor).parameters.values()
    is_asked = any(each.name == "return_attention_mask" or each.kind == each.VAR_KEYWORD for each in options)
    with_mask = {"return_attention_mask": True} if is_asked else {}

    def extract(wave: NDArray[np.float32]) -> dict[str, Tensor]:
        made = extractor(wave, sampling_rate=rate, return_tensors="pt", **with_mask)
        return {name: made[name][0] for name in (main, *made) if name in takes}

    second = np.random.default_rng(0).uniform(-0.5, 0.5, rate).astype(np.float32)
    has_window = extract(second)[main].shape == extract(second[: rate // 2])[main].shape

    def transform(wave: NDArray[np.float32]) -> dict[str, Tensor]:
        made = extract(wave)
        # An extractor that pads to a window also cuts to it, and says nothing. It then ignores the sound's end.
        if has_window and len(wave) > rate:
            other_end = np.concatenate([wave[: -rate // 20], second[: rate // 20]])
            if torch.equal(made[main], extract(other_end)[main]):
                window = getattr(extractor, "chunk_length", "")
                raise Unfit(
                    f"it lasts {len(wave) / rate:.1f} s, which is more than {loaded.name} takes; "
                    f"preprocess.seconds={window} keeps the start of each sound"
                )
        return made | start

    def synthesize(generator: torch.Generator) -> dict[str, Tensor]:
        return transform(0.1 * torch.randn(rate, generator=generator).numpy())

    input_spec.transform, input_spec.synthesize, input_spec.sample_rate = transform, synthesize, rate
    input_spec.text_constants = start
    loaded.provenance["preprocessing"] = {"feature_extractor": type(extractor).__name__, "sample_rate": rate}
    loaded.provenance["preprocessing"] |= {name: tokens.tolist() for name, tokens in start.items()}


def _start_tokens(loaded: LoadedModel, config: Config, fetch: Fetch) -> dict[str, Tensor]:
    """What `generate` gives the decoder before its first word. For Whisper: language, task, and no timestamps."""
    module: Any = loaded.module
    start = getattr(module.config, "decoder_start_token_id", None)
    if start is None or "decoder_input_ids" not in inspect.signature(module.forward).parameters:
        return {}
    settings: Any = getattr(module, "generation_config", None)
    if not hasattr(settings, "no_timestamps_token_id"):
        settings = fetch(transformers.GenerationConfig.from_pretrained)
    tokens = [start]
    if languages := getattr(settings, "is_multilingual", True) and getattr(settings, "lang_to_id", None):
        codes = {token.strip("<|>"): number for token, number in languages.items()}
        language = config.preprocess.language or "en"
        if language not in codes:
            raise BadInput(
                f"{loaded.name} has no language {language!r}. Give a code, such as en or fr."
                f"{did_you_mean(language[:2].lower(), codes, 1)}"
            )
        if config.preprocess.language is None:
            loaded.input_spec.notice = (
                f"The decoder of {loaded.name} is told to write English (preprocess.language=en)."
            )
        loaded.input_spec.further_keys = ("language",)
        tokens += [codes[language], settings.task_to_id["transcribe"]]
    if (untimed := getattr(settings, "no_timestamps_token_id", None)) is not None:
        tokens.append(untimed)
    return {"decoder_input_ids": torch.tensor(tokens)}


def describe_video(loaded: LoadedModel, config: Config, fetch: Fetch) -> None:
    """Set up a model that takes frames."""
    settings: Any = loaded.module.config
    processor = None if config.preprocess.factory else fetch(_load_video_processor)
    if processor is None:  # its frames are then preprocessed as the pictures of a model that has no processor
        describe_vision(loaded, config, fetch)
        loaded.input_spec.takes = "unknown"
    else:
        if changed := recipe_keys(config.preprocess):
            raise BadInput(
                f"{loaded.name} preprocesses its own videos. Remove {changed[0]}, or use preprocess.factory=."
            )
        loaded.input_spec = InputSpec("videos", partial(_process_video, processor, str(loaded.module.main_input_name)))
        loaded.has_class_token = declared_class_token(loaded.module, default=False)
        loaded.provenance["preprocessing"] = {"processor": type(processor).__name__}
    loaded.input_spec.frames = getattr(settings, "num_frames", None) or getattr(settings, "frames_per_clip", None)
    loaded.input_spec.synthesize = None


def _load_video_processor(name: str, **options: Any) -> Any:
    try:
        return transformers.AutoImageProcessor.from_pretrained(name, **options)
    except (OSError, ValueError):
        return transformers.AutoVideoProcessor.from_pretrained(name, **options)


def _process_video(processor: Any, name: str, frames: Tensor) -> dict[str, Tensor]:
    """An image processor for a video model takes a list of frames for one video."""
    if hasattr(processor, "sample_frames"):
        [made] = processor(videos=frames, do_sample_frames=False, return_tensors="pt").values()
        return {name: made[0]}
    return {name: process(processor, [to_pil_image(frame) for frame in frames], {})["pixel_values"]}
