"""The check of a results file's rows against their checksums."""

from collections.abc import Iterable, Iterator

import numpy as np

from hookrun.errors import BadInput
from hookrun.store.array import Array
from hookrun.store.arrays import Tensors
from hookrun.store.segments import checksums
from hookrun.store.source import ResultsFile

_READ_BYTES = 64 << 20


def damaged_rows(source: ResultsFile, runs: Iterable[int]) -> Iterator[tuple[str, int]]:
    seen = set()  # runs share datasets
    for base in (f"runs/{index}" for index in runs):
        for group in source.names(f"{base}/checksums"):
            for name, stored in Tensors(source, f"{base}/checksums/{group}").items():
                path = f"{base}/{group}/{name}"
                address = source.address(path)
                if address is None or address not in seen:
                    seen.add(address)
                    yield from ((path, row) for row in _failing_rows(source, path, stored))


def _failing_rows(source: ResultsFile, path: str, stored: Array) -> Iterator[int]:
    """The samples whose CRC-32 is not the stored one: all of them, if the dataset is gone or has another length."""
    dataset, count = source.find(path), len(stored)
    try:
        starts = Array(source, path).starts if getattr(dataset, "shape", ()) else None
    except BadInput:  # the counts of tokens are damaged
        dataset = starts = None
    if (getattr(dataset, "shape", ())[:1] if starts is None else (len(starts) - 1,)) != (count,):
        yield from range(count)
        return
    step = 1 if dataset.chunks else max(1, _READ_BYTES * count // max(1, dataset.nbytes))
    for start in range(0, count, step):
        expected = stored[start : start + step]
        ends = np.arange(start, start + len(expected) + 1) if starts is None else starts[start : start + step + 1]
        try:
            rows = dataset[ends[0] : ends[-1]]
        except OSError:  # a compressed row that no longer inflates
            yield from range(start, start + len(expected))
            continue
        actual = np.array(checksums(rows, None if starts is None else np.diff(ends)), np.uint32)
        yield from (start + np.flatnonzero(actual != expected)).tolist()
