"""Samples from files, arrays and the user's own datasets."""

from hookrun.data.auto import open_samples
from hookrun.data.loading import load_in_processes, load_samples
from hookrun.data.samples import Samples

__all__ = ["Samples", "load_in_processes", "load_samples", "open_samples"]
