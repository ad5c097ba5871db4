"""The results file: written in segments that survive a kill, merged into one HDF5 file, and read lazily."""

from hookrun.store.array import Array, NotStored
from hookrun.store.arrays import Tensors
from hookrun.store.reader import Results, RunResults, open_results, resolved_keys

__all__ = ["Array", "NotStored", "Results", "RunResults", "Tensors", "open_results", "resolved_keys"]
