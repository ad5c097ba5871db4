"""Samples from files, arrays and the user's own datasets."""

from hookrun.data.auto import open_samples
from hookrun.data.samples import Samples, load_samples

__all__ = ["Samples", "load_samples", "open_samples"]
