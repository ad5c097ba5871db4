"""Keeps a computation in float16 from overflowing, and its gradients from vanishing."""

from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor

from hookrun.common.messages import log
from hookrun.common.records import GRADIENT_KINDS, Key

T = TypeVar("T")

_SCALE = 1024.0  # lifts gradients clear of float16's floor; a power of two, so it rounds nothing
_FAINT = 2.0**-10 / _SCALE  # a row with no larger value has lost much of itself to that floor


class RangeGuard:
    """Does nothing for any other precision."""

    def __init__(self, precision: torch.dtype | None) -> None:
        self._is_needed = precision == torch.float16
        self._always_zero: set[Key] = set()
        self._has_warned = False

    def gradient_scale(self, half: bool) -> float:
        return _SCALE if half and self._is_needed else 1.0

    def keep(self, compute: Callable[[bool], tuple[T, dict[Key, Tensor]]], half: bool) -> T:
        """`compute(half)`, done again in float32 if float16 overflowed or lost a gradient in the tensors it gives."""
        result, tensors = compute(half)
        if not (half and self._is_needed and (peaks := _row_peaks(tensors))):
            return result
        faults = [
            ~peak.isfinite().all()
            | ((peak < _FAINT).any() & (key.kind in GRADIENT_KINDS and key not in self._always_zero))
            for key, peak in peaks.items()
        ]
        if not torch.stack(faults).any():  # the one wait for the device in this batch
            return result
        result, tensors = compute(False)
        zero = {key for key, peak in _row_peaks(tensors).items() if not peak.any()}
        self._always_zero |= zero
        if not self._has_warned and any(fault and key not in zero for key, fault in zip(peaks, faults, strict=True)):
            self._has_warned = True
            log.warning("Some batches leave float16's range, and are computed in float32. bfloat16 has a wider range.")
        return result


def _row_peaks(tensors: dict[Key, Tensor]) -> dict[Key, Tensor]:
    return {key: t.reshape(len(t), -1).abs().amax(1) for key, t in tensors.items() if t.is_floating_point()}
