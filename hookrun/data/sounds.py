"""Sound files: decoded by soundfile, resampled by soxr, and given to the model's feature extractor."""

import re
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn.functional import adaptive_max_pool1d

from hookrun.common.schema import Config
from hookrun.data.feeding import Feeder
from hookrun.data.media import Form, Medium, accepted_form, check_size, import_extra
from hookrun.errors import BadInput, UnreadableSample
from hookrun.models.caveats import warn
from hookrun.models.loaded import LoadedModel, first_convolution
from hookrun.tensors import trees
from hookrun.tensors.batch import Arguments, Sample, real_positions

MAX_SECONDS = 600
_ENVELOPE_PARTS = 224
_UNKNOWN_LENGTH = 0x7FFF0000  # and above: what a WAV file's header says if it was written to a pipe
# libsndfile reads what is left of a file, and only its log says that there should be more.
_CUT_SHORT = {
    "bytes": r"(?:data|SSND|Data Size) +: (?P<whole>\d+) \(should be (?P<left>\d+)\)",  # WAV, AIFF and AU
    "samples": r"frame count (?P<left>\d+) does not match value from 'ds64' chunk of (?P<whole>\d+)",  # RF64
}


class Sound(NamedTuple):
    wave: NDArray[np.float32]  # (time, channel), from -1 to 1
    rate: int


class Sounds(Medium):
    holds = "sounds"
    # The last three are listed although soundfile cannot read them: they are to be named, not passed over.
    suffixes = (".wav", ".flac", ".mp3", ".ogg", ".oga", ".opus", ".aif", ".aiff", ".au", ".m4a", ".aac", ".wma")
    keys: tuple[str, ...] = ("sample_rate", "seconds", "factory")

    def __init__(self, config: Config, loaded: LoadedModel, feeder: Feeder) -> None:
        super().__init__(config, loaded, feeder)
        self._soundfile, self._soxr = (import_extra(name, "sound", "sounds") for name in ("soundfile", "soxr"))
        own, typed = self._spec.sample_rate, self._keys.sample_rate
        if own and typed and own != typed:
            raise BadInput(f"{loaded.name} takes sound at {own} Hz, and is given that. Remove preprocess.sample_rate.")
        self._rate, self._rate_is_assumed = own or typed, not (own or typed)
        self._form: Form = _mono
        self.keys += self._spec.further_keys

    def decode(self, path: str) -> Sound:
        try:
            with open(path, "rb") as stream, self._soundfile.SoundFile(stream) as file:
                frames = self._frames_to_read(file)
                wave = file.read(frames, "float32", always_2d=True)
        except self._soundfile.LibsndfileError as error:
            raise ValueError(
                f"it is damaged, or not WAV, FLAC, MP3 or Ogg ({error.error_string.strip('. ')})"
            ) from None
        if len(wave) < frames and file.format != "MP3":  # whose length is an estimate
            raise ValueError(f"it is cut short, at {len(wave):,} of {frames:,} samples")
        if not len(wave):
            raise ValueError("it holds no sound")
        return Sound(wave, file.samplerate)

    def _frames_to_read(self, file: Any) -> int:
        for unit, pattern in _CUT_SHORT.items():
            sizes = re.search(pattern, file.extra_info)
            if sizes and (left := int(sizes["left"])) < (whole := int(sizes["whole"])) < _UNKNOWN_LENGTH:
                raise ValueError(f"it is cut short, at {left:,} of {whole:,} {unit}")
        kept = self._keys.seconds
        frames: int = file.frames if kept is None else min(file.frames, round(kept * file.samplerate))
        if frames > MAX_SECONDS * file.samplerate:
            raise ValueError(
                f"at {frames / file.samplerate:,.0f} s it is over the limit of {MAX_SECONDS} s; "
                "preprocess.seconds= keeps the start of each sound"
            )
        check_size((frames, file.channels))
        return frames

    def settle(self, contents: Iterable[Sound], module: nn.Module) -> None:
        if (first := next(iter(contents), None)) is None:
            return
        self._rate = self.settings["sample_rate"] = self._rate or first.rate
        if self._spec.sample_rate or self._spec.transform_is_users:
            return
        forms: list[Form] = [_mono, lambda wave: _mono(wave)[None]]
        channels = getattr(first_convolution(module), "in_channels", 1)
        if channels == 2 or 1 < channels == first.wave.shape[1]:
            forms.insert(0, lambda wave: wave.expand(channels, -1) if len(wave) == 1 else wave)
        self._form = accepted_form(module, self._resampled(first), forms)

    def prepare(self, content: Sound, sample: Sample) -> Arguments:
        wave, rate = self._resampled(content), self._rate or content.rate
        if self._rate_is_assumed and content.rate != rate:
            detail = f"The sound is resampled to the {rate} Hz of the first file, since the model names no rate."
            warn("preprocessing_assumed", detail, "Set preprocess.sample_rate=.")
        sample.facts["seconds"] = torch.tensor(wave.shape[1] / rate, dtype=torch.float64)
        lowest, highest = (sign * adaptive_max_pool1d(sign * _mono(wave)[None], _ENVELOPE_PARTS) for sign in (-1, 1))
        sample.over_time, sample.envelope = True, torch.cat([lowest, highest])
        if not (self._spec.sample_rate or self._spec.transform_is_users):
            return self._call(self._form(wave))
        noise = torch.rand(len(wave), rate // 20, generator=torch.Generator().manual_seed(0)) - 0.5
        longer = torch.cat([wave, noise], 1)  # made first, as a transform may write to its wave
        call = self._transformed(wave, sample)
        sample.is_padded = self._is_padded(call, longer, sample)
        return call

    def _transformed(self, wave: Tensor, sample: Sample) -> Arguments:
        return self._call(self._feeder.transform(_mono(wave).numpy() if self._spec.sample_rate else wave, sample))

    def _is_padded(self, call: Arguments, longer: Tensor, sample: Sample) -> bool:
        """Its mask says so, or it has a blank end and room for a `longer` sound. Silence alone leaves no room."""
        if (real := real_positions(call.kwargs, ndim=1)) is not None and not real.all():
            return True
        made = trees.leaves(tuple(call))
        blank = {path: each for path, each in made.items() if each.is_floating_point() and _has_blank_end(each)}
        try:
            other = trees.leaves(tuple(self._transformed(longer, sample))) if blank else {}
        except UnreadableSample:
            return False
        pairs = ((each, other[path]) for path, each in blank.items() if path in other)
        return any(ours.shape == theirs.shape and not torch.equal(ours, theirs) for ours, theirs in pairs)

    def _resampled(self, sound: Sound) -> Tensor:
        """(channel, time)."""
        wave = sound.wave
        if self._rate not in (None, sound.rate):
            wave = self._soxr.resample(wave, sound.rate, self._rate)
        return torch.from_numpy(np.ascontiguousarray(wave.T))


def _mono(wave: Tensor) -> Tensor:
    return wave.mean(0)


def _has_blank_end(tensor: Tensor) -> bool:
    """Whether, along some axis, the first or the last frame repeats its neighbour or holds one value throughout."""
    along = (tensor.movedim(axis, 0) for axis, size in enumerate(tensor.shape) if size > 2)
    ends = ((frames[end], frames[inner]) for frames in along for end, inner in ((0, 1), (-1, -2)))
    return any(torch.equal(end, inner) or (end.numel() > 1 and end.min() == end.max()) for end, inner in ends)
