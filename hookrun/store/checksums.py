"""Whether a file's rows are still those that were written."""

import zlib
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from hookrun.store.arrays import Array, Tensors
from hookrun.store.source import Source

_READ_BYTES = 64 << 20


def damaged_rows(source: Source, runs: Iterable[int]) -> Iterator[tuple[str, int]]:
    seen = set()  # runs share datasets
    for base in (f"runs/{index}" for index in runs):
        for group in source.names(f"{base}/checksums"):
            for name, checksums in Tensors(source, f"{base}/checksums/{group}").items():
                path = f"{base}/{group}/{name}"
                dataset = source.find(path)
                if dataset is None or dataset not in seen:
                    seen.add(dataset)
                    yield from ((path, row) for row in _failing_rows(dataset, checksums))


def _failing_rows(dataset: Any, checksums: Array) -> Iterator[int]:
    if getattr(dataset, "shape", ())[:1] != checksums.shape:
        yield from range(len(checksums))
        return
    step = 1 if dataset.chunks else max(1, _READ_BYTES * len(dataset) // max(1, dataset.nbytes))
    for start in range(0, len(dataset), step):
        expected = checksums[start : start + step]
        try:
            rows = dataset[start : start + step].reshape(len(expected), -1)
        except OSError:  # a compressed row that no longer inflates
            yield from range(start, start + len(expected))
            continue
        actual = np.fromiter(map(zlib.crc32, rows), np.uint32)
        yield from (start + np.flatnonzero(actual != expected)).tolist()
