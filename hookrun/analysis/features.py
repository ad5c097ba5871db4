"""The layers of a results file as matrices with a row for each sample, read a block at a time."""

import math
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hookrun.common.messages import RunLabels, log, some
from hookrun.common.records import SEQUENCE_AXES, SEQUENCES
from hookrun.common.schema import TENSORS, WEIGHT_GRADIENT
from hookrun.errors import BadInput
from hookrun.report.maps import axis_names
from hookrun.store import Array, Results, RunResults, Tensors, open_results, resolved_keys
from hookrun.store.tables import is_by_sample

Floats = NDArray[np.float64]
Rows = NDArray[np.int64]
Source = str | os.PathLike[str] | Results | RunResults

BLOCK_BYTES = 64 << 20
_ROWS_A_BLOCK = 1024
_POSITIONS = ("depth", "height", "width", "time", "window", "row", *SEQUENCE_AXES, *SEQUENCES)


class Unusable(Exception):
    """Says why a layer has no score."""


@dataclass(frozen=True)
class Features:
    """One stored tensor, flattened or averaged over its positions."""

    name: str
    run: RunResults
    array: Array
    uneven: bool  # its size differs by sample
    averaged: tuple[int, ...]  # the axes of a row
    slab: range | None = None  # the part of a row's first axis that is read, if not all

    @cached_property
    def width(self) -> int:
        return math.prod(size for axis, size in enumerate(self._row_shape) if axis not in self.averaged)

    @cached_property
    def _row_shape(self) -> tuple[int, ...]:
        shape = self.array.row(0).shape if self.uneven else self.array.shape[1:]
        return shape if self.slab is None else (len(self.slab), *shape[1:])

    def slabs(self, count: int) -> list["Features"]:
        """Cuts wide rows into parts, so that a block still holds many of the `count` rows."""
        fitting = BLOCK_BYTES // (8 * min(count, _ROWS_A_BLOCK))
        if self.uneven or self.averaged or self.width <= fitting:
            return [self]
        length = self._row_shape[0]
        step = max(1, fitting * length // self.width)
        return [replace(self, slab=range(length)[start : start + step]) for start in range(0, length, step)]

    def blocks(self, count: int) -> list[slice]:
        """Cuts `count` rows into blocks that are small enough to read at once."""
        step = max(1, BLOCK_BYTES // (8 * max(math.prod(self._row_shape), 1)))
        return [slice(start, min(start + step, count)) for start in range(0, count, step)]

    def read(self, rows: Rows) -> Floats:
        """Raises `Unusable` for rows that cannot be compared."""
        values = np.empty((len(rows), self.width))
        for block in self.blocks(len(rows)):
            values[block] = self._read_block(rows[block])
        if not np.isfinite(values).all():
            raise Unusable("it holds an infinity or a NaN, or did not run for every sample")
        return values

    def _read_block(self, rows: Rows) -> NDArray[Any]:
        if self.uneven:
            vectors = [self._averaged(self.array.row(row)[None])[0] for row in rows.tolist()]
            if any(len(vector) != self.width for vector in vectors):
                raise Unusable("its size differs by sample, along an axis that is not known to be one of positions")
            return np.array(vectors)
        first, last = int(rows.min()), int(rows.max())
        part = () if self.slab is None else (slice(self.slab.start, self.slab.stop),)
        if last - first < 2 * len(rows):  # HDF5 reads a stretch far faster than a list
            return self._averaged(self.array[slice(first, last + 1), *part][rows - first])
        return self._averaged(np.array([self.array[row, *part] for row in rows]) if part else self.array[rows])

    def _averaged(self, values: NDArray[Any]) -> NDArray[Any]:
        if self.averaged:
            if self._set_aside:  # as `reduce=mean` leaves out the class token
                values = np.delete(values, self._set_aside, self.averaged[0] + 1)
            if not values.size:
                raise Unusable("it has no positions for some sample")
            values = values.mean(tuple(axis + 1 for axis in self.averaged), np.float64)
        return values.reshape(len(values), -1)

    @cached_property
    def _set_aside(self) -> list[int]:
        return [*self.array.attrs.get("extra_tokens", range(self.array.attrs.get("prefix_tokens", 0)))]


@contextmanager
def opened(source: Source) -> Iterator[list[RunResults]]:
    """The runs of a path, an open file or a run. Only what is opened here is closed."""
    if isinstance(source, Results | RunResults):
        yield source.runs if isinstance(source, Results) else [source]
    else:
        with open_results(source) as results:
            yield results.runs


def layer_features(
    runs: Sequence[RunResults], layers: str | Sequence[str] | None, tensor: str | None, reduce: str
) -> list[Features]:
    """Each stored layer, once. `reduce` is `none`, `mean`, or `auto`: the mean, unless the run had its own `reduce`."""
    if reduce not in ("auto", "none", "mean"):
        raise BadInput(f"--reduce must be none or mean, not {reduce!r}.")
    stored = [(run, name, tensors) for run in runs for name, tensors in run.layers(layers).items()]
    if layers and not stored:
        known = some((name for run in runs for name in run), 8)
        raise BadInput(f"No stored layer matches {some([layers] if isinstance(layers, str) else layers)}: {known}.")
    kind = tensor or _usual_tensor([tensors for _, _, tensors in stored])
    found: dict[object, Features] = {}
    for run, name, tensors in stored:
        if kind in tensors and is_by_sample(array := tensors[kind]):
            is_as_stored = reduce == "none" or (
                reduce == "auto" and resolved_keys(run).get("reduce") not in (None, "none")
            )
            uneven, axes = _is_uneven(run, tensors, kind), axis_names(array)
            positions = tuple(axis for axis, meaning in enumerate(axes) if meaning in _POSITIONS)
            features = Features(name, run, array, uneven, () if is_as_stored and not uneven else positions)
            found.setdefault((array.address, name), features)
    if not found:
        others = some((name for _, _, tensors in stored for name in tensors if not name.startswith("stats/")), 8)
        fix = f"Choose one with --tensor: {others}." if others else "Record some with hook=forward."
        raise BadInput(f"No layer of the file has the tensor {kind}. {fix}")
    _give_notices(list(found.values()), [name for _, name, tensors in stored if [*tensors] != ["edit"]], kind)
    return _named_apart(list(found.values()), runs)


def _usual_tensor(layers: Sequence[Tensors]) -> str:
    kinds = ("activation", *TENSORS, WEIGHT_GRADIENT)
    kind = next((kind for kind in kinds if any(kind in tensors for tensors in layers)), "activation")
    if kind != "activation":
        log.info("The file has no activations, so the tensor %s is used.", kind)
    return kind


def _is_uneven(run: RunResults, tensors: Tensors, kind: str) -> bool:
    if f"{kind}_shape" in tensors or tensors[kind].axes[0] != "sample":
        return True
    masks = [mask for name, mask in run.samples.items() if name.endswith("mask") and mask.ndim == 2]
    is_padded = any(not mask[start : start + 4096].all() for mask in masks for start in range(0, len(mask), 4096))
    return is_padded and not {"time", *SEQUENCE_AXES}.isdisjoint(axis_names(tensors[kind]))


def _give_notices(found: Sequence[Features], asked: Sequence[str], kind: str) -> None:
    names = {features.name for features in found}
    if lacking := [name for name in asked if name not in names]:
        log.warning("There is no %s of %s; `hookrun show` says why.", kind, some(lacking))
    if averaged := [features.name for features in found if features.averaged]:
        log.info("Averaged over real positions: %s.", some(averaged))


def _named_apart(found: list[Features], runs: Sequence[RunResults]) -> list[Features]:
    """A layer that several runs have is named with what sets its run apart."""
    label, counts = RunLabels(runs), Counter(features.name for features in found)

    def apart(features: Features) -> str:
        words = [word for word in label(features.run).split() if not word.startswith("layers=")]
        return f"{features.name} ({' '.join(words) or f'run {features.run.index}'})"

    return [replace(features, name=apart(features)) if counts[features.name] > 1 else features for features in found]
