"""Samples from files, arrays and the user's own datasets."""

from hookrun.data.opening import open_samples
from hookrun.data.prefetch import load_samples
from hookrun.data.samples import Samples

__all__ = ["Samples", "load_samples", "open_samples"]
