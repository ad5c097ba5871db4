"""Small pictures of a few samples, for the report page: a thumbnail, a waveform, or some slices or frames."""

from collections.abc import Callable

import torch
from torch import Tensor

from hookrun.common.montage import montage, shown_slices
from hookrun.models.preprocessing import stretch
from hookrun.tensors.batch import Sample
from hookrun.tensors.inputs import Volume

_SIDE, _WAVE_HEIGHT = 224, 96


def preview(sample: Sample, volume: Volume | None, to_picture: Callable[[Tensor], Tensor] | None) -> Tensor | None:
    """(3, height, width) in bytes. It is made from the sample, since the model may have written to the batch."""
    if sample.envelope is not None:
        picture = _waveform(sample.envelope)
    elif volume is not None:
        picture = _slices(sample.by_path[volume.path], volume)
    elif to_picture is not None and sample.picture is not None:
        picture = to_picture(_real(sample.picture))
    else:
        return None
    height, width = picture.shape[1:]
    if (shrink := _SIDE / max(height, width)) < 1:
        size = max(round(height * shrink), 1), max(round(width * shrink), 1)
        picture = torch.nn.functional.interpolate(picture[None], size, mode="bilinear", antialias=True)[0]
    return (picture.clamp(0, 1) * 255).round().to(torch.uint8).cpu()


def _real(tensor: Tensor) -> Tensor:
    return (tensor.abs() if tensor.is_complex() else tensor).float()


def _slices(tensor: Tensor, volume: Volume) -> Tensor:
    slices = tensor.movedim(volume.names.index("channel"), 1)
    picture = torch.from_numpy(montage(_real(slices[shown_slices(len(slices))]).cpu().numpy()))
    return stretch(picture if len(picture) == 3 else picture[:1])  # a scan's channels are no colours


def _waveform(envelope: Tensor) -> Tensor:
    """Dark on white, and scaled to its loudest."""
    low, high = envelope / envelope.abs().max().clamp_min(1e-12)
    levels, half = torch.linspace(1, -1, _WAVE_HEIGHT)[:, None], 1 / (_WAVE_HEIGHT - 1)
    return torch.where((low - half <= levels) & (levels <= high + half), 0.1, 1.0).expand(3, -1, -1)
