"""`hookrun.compare`: how alike the layers of one or two files are."""

import math
import os
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from tempfile import SpooledTemporaryFile
from typing import IO, TypedDict

import numpy as np

from hookrun.analysis.dissimilarities import SUFFIXES, Dissimilarities, read_dissimilarities
from hookrun.analysis.features import Features, Floats, Rows, Source, Unusable, layer_features, opened
from hookrun.analysis.similarity import CentredGram, CentredRanks, Correlations, Cosines, Pairs
from hookrun.common.messages import count, did_you_mean, log, some
from hookrun.common.textfiles import existing_path
from hookrun.errors import BadInput, RunFailed
from hookrun.store import RunResults

# The most samples whose pairs are all taken. The cost grows with its square, and RSA sorts a layer's pairs in memory.
BATCH = {"cka": 10_000, "rsa": 5_000}
KEPT_BYTES = 512 << 20  # of features that are read once, and not again for each stripe
_LEAST_SAMPLES = 4

Side = Sequence[Features | Dissimilarities]
Holder = RunResults | str  # what has its own order of samples: a run, or a table by its name


class Comparison(TypedDict):
    method: str
    samples: int
    rows: list[str]
    columns: list[str]
    values: Floats
    errors: Floats


def compare(
    first: Source,
    second: Source | None = None,
    method: str | None = None,
    *,
    layers: str | Sequence[str] | None = None,
    tensor: str | None = None,
    reduce: str = "none",
) -> Comparison:
    """Compare every layer of one results file with every layer of another, on the samples whose ids both have.

    Args:
        first: A results file's path, an open file, or one of its runs.
        second: The same, or the path of a CSV table of dissimilarities. By default, `first` again.
        method: `cka` (linear, unbiased), or `rsa` (Spearman's correlation between correlation distances).
            By default `cka`, and `rsa` against a table.
        layers: Patterns, to keep only the layers that match.
        tensor: Which of each layer's tensors. By default, `activation`.
        reduce: `none` flattens each sample's tensor, and `mean` averages it over its positions. One whose size differs
            by sample is always averaged.

    Returns:
        A dict. `values` and their standard `errors` are arrays over the layers named in `rows` and `columns`, and are
        NaN for a layer that has no score, which is logged with the reason. `samples` says how many were joined.

    Raises:
        BadInput: A file cannot be read, or fewer than four samples can be joined.
    """
    is_table = isinstance(second, str | os.PathLike) and Path(second).suffix.lower() in SUFFIXES
    method = method or ("rsa" if is_table else "cka")
    if method not in BATCH:
        raise BadInput(f"The method must be cka or rsa, not {method!r}.{did_you_mean(str(method), BATCH, 1)}")
    if is_table and method != "rsa":
        raise BadInput("CKA needs features, and a table of dissimilarities has none. Use --method rsa.")
    with ExitStack() as stack:
        rows = layer_features(stack.enter_context(opened(first)), layers, tensor, reduce)
        columns: Side = rows
        if is_table and isinstance(second, str | os.PathLike):
            columns = [read_dissimilarities(existing_path(second, "The table"), rows[0].run.samples.id[:].tolist())]
        elif second is not None:
            columns = layer_features(stack.enter_context(opened(second)), layers, tensor, reduce)
        joined = _join([*rows, *columns])
        values, errors = _score(method, rows, columns, joined)
    names, other_names = ([each.name for each in side] for side in (rows, columns))
    samples = len(joined[_holder(rows[0])])
    return Comparison(method=method, samples=samples, rows=names, columns=other_names, values=values, errors=errors)


def _holder(each: Features | Dissimilarities) -> Holder:
    return each.run if isinstance(each, Features) else each.name


def _join(compared: Side) -> dict[Holder, Rows]:
    """For each run or table, the rows of the samples that all of them have, in the first one's order."""
    places: dict[Holder, dict[str, int]] = {}
    for each in compared:
        if _holder(each) not in places:
            ids = each.run.samples.id[:].tolist() if isinstance(each, Features) else each.ids
            places[_holder(each)] = {name: row for row, name in enumerate(ids)}
            if len(places[_holder(each)]) < len(ids):
                raise BadInput(f"The samples of {each.name} cannot be joined: two of them have the same id.")
    first, *others = places.values()
    shared = [name for name in first if all(name in other for other in others)]
    lone = [name for ids in places.values() for name in ids if any(name not in other for other in places.values())]
    if len(shared) < _LEAST_SAMPLES:
        if not lone:
            raise BadInput(f"A comparison needs {_LEAST_SAMPLES} samples or more, and there are {len(shared)}.")
        other = next(ids for ids in others if ids.keys() != first.keys())
        raise BadInput(
            f"The samples cannot be joined: {len(shared)} ids are on both sides, and {_LEAST_SAMPLES} are needed. "
            f"One side has {some(first, 2)}; the other has {some(other, 2)}. Record both on the same dataset."
        )
    if lone:
        left_out = f"{count(len(set(lone)), 'sample')} ({some(lone, 2)})"
        log.warning("Only one side has %s, so the other %s are compared.", left_out, f"{len(shared):,}")
    joined = {holder: np.array([rows[name] for name in shared]) for holder, rows in places.items()}
    digests = [run.samples.digest[:][rows] for run, rows in joined.items() if isinstance(run, RunResults)]
    if (unlike := np.flatnonzero(np.any([each != digests[0] for each in digests], 0))).size:
        log.warning(
            "The inputs differ: %s of %s samples have the same id and other content, such as %r. They are paired by "
            "id, which means something only if each is a version of the other.",
            *(f"{unlike.size:,}", f"{len(shared):,}", shared[unlike[0]]),
        )
    return joined


def _score(method: str, rows: Side, columns: Side, joined: Mapping[Holder, Rows]) -> tuple[Floats, Floats]:
    samples, cosines = len(joined[_holder(rows[0])]), Cosines(len(rows), len(columns))
    batches = np.array_split(np.random.default_rng(0).permutation(samples), math.ceil(samples / BATCH[method]))
    if batches[1:]:
        log.info("The samples are paired within %d random batches of about %s.", len(batches), f"{len(batches[0]):,}")
    for batch in map(np.sort, batches):
        with SpooledTemporaryFile(64 << 20) as scratch:
            pairs = _pairs(method, rows if columns is rows else [*rows, *columns], joined, batch, scratch)
            first = pairs[: len(rows)]
            cosines.add(first, first if columns is rows else pairs[len(rows) :], len(batch))
            del pairs, first
    values, errors = cosines.result()
    if np.isnan(values).all():
        raise BadInput("No pair of layers can be compared.")
    return values, errors


def _pairs(
    method: str, compared: Side, joined: Mapping[Holder, Rows], batch: Rows, scratch: IO[bytes]
) -> list[Pairs | None]:
    made: list[Pairs | None] = []
    room = KEPT_BYTES
    for each in compared:
        rows = joined[_holder(each)][batch]
        try:
            if isinstance(each, Dissimilarities):
                made.append(CentredRanks(each.distances(rows), scratch))
                continue
            size = 8 * len(rows) * each.width
            if method == "rsa":
                made.append(CentredRanks(Correlations(each, rows, size <= room).distances(), scratch))
            else:
                made.append(CentredGram(each, rows, size <= room))
                room -= size if size <= room else 0
        except Unusable as reason:
            log.warning("%s has no score: %s.", each.name, reason)
            made.append(None)
        except OSError as error:
            raise RunFailed(f"RSA cannot keep its ranks on the disk: {error.strerror}. Set TMPDIR.") from None
    return made
