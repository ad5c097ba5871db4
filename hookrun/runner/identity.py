"""Whether the samples that results were made from are still the same in the data."""

from collections.abc import Iterable, Iterator

from hookrun.common.records import NO_LABEL, Identity, storable
from hookrun.data import Samples
from hookrun.store import RunResults

_ROWS_AT_ONCE = 4096


def stored_positions(run: RunResults) -> list[int]:
    """Where in the dataset each of the file's rows came from."""
    return [index for index in range(len(run.samples.id) + len(run.unreadable)) if index not in run.unreadable]


def stored_samples(run: RunResults) -> Iterator[tuple[int, Identity]]:
    samples, positions = run.samples, stored_positions(run)
    for start in range(0, len(positions), _ROWS_AT_ONCE):
        rows = slice(start, start + _ROWS_AT_ONCE)
        ids = samples.id[rows]
        labels = samples.label[rows].tolist() if "label" in samples else [None] * len(ids)
        yield from zip(positions[rows], zip(ids, labels, samples.digest[rows], strict=True), strict=True)


def changed_samples(samples: Samples, stored: Iterable[tuple[int, Identity]]) -> Iterator[tuple[int, Identity]]:
    return ((index, was) for index, was in stored if index >= len(samples) or not is_same(was, samples.identify(index)))


def is_same(was: Identity, now: Identity) -> bool:
    (name, label, digest), (new_name, new_label, new_digest) = was, now
    # Batches in which no sample had a label store none, and are NaN if other batches did.
    same_label = label is None or label != label or label == (NO_LABEL if new_label is None else new_label)
    return storable(name) == storable(new_name) and same_label and digest == new_digest
