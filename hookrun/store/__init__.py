"""The results file: written in segments that survive a kill, merged into one HDF5 file, and read lazily."""

from hookrun.store.arrays import Array, NotStored, Tensors
from hookrun.store.reader import Results, RunResults, open_results

__all__ = ["Array", "NotStored", "Results", "RunResults", "Tensors", "open_results"]
