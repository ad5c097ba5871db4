"""How large activations and gradients are, layer by layer, from a bounded sample of rows."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from hookrun.common.messages import RunLabels
from hookrun.report.maps import axis_names, depth, fired_flags, group_runs, row_bytes
from hookrun.store import RunResults

KINDS = ("activation", "gradient")
MOST_LAYERS = 1000
_READ_BYTES = 400 << 20
_MAX_ROW_BYTES = 256 << 20
_ROWS_IN_ALL = 4000
_MOST_ROWS = 64


@dataclass
class Size:
    """One tensor's size. `bar` places it on a log scale that the whole page shares."""

    rows: int = 0
    rms: float = 0.0
    dead: float = 0.0  # the share of channels that are zero in every row read
    not_finite: bool = False
    skipped: bool = False
    bar: float = 0.0


@dataclass
class Series:
    """The layers of the runs that differ in nothing else."""

    runs: list[RunResults] = field(default_factory=list)
    label: str = ""
    layers: dict[str, dict[str, Size]] = field(default_factory=dict)

    @property
    def kinds(self) -> list[str]:
        return [kind for kind in KINDS if any(kind in sizes for sizes in self.layers.values())]


def sizes_by_depth(runs: Sequence[RunResults]) -> tuple[list[Series], int]:
    """The series, and how many layers there was no room for."""
    wanted = [(series, run, layer) for series in _series(runs) for run, layer in _by_depth(series.runs)]
    share = len(wanted[:MOST_LAYERS]) * len(KINDS) or 1
    shown: dict[int, Series] = {}
    for series, run, layer in wanted[:MOST_LAYERS]:
        shown[id(series)] = series
        series.layers[layer] = dict(_measure_layer(run, layer, share))
    for kind in KINDS:
        _set_bars([sizes[kind] for series in shown.values() for sizes in series.layers.values() if kind in sizes])
    return list(shown.values()), max(0, len(wanted) - MOST_LAYERS)


def _series(runs: Sequence[RunResults]) -> list[Series]:
    label = RunLabels(runs)
    return [Series(group, label(*group)) for group in group_runs(runs, "layers")]


def _by_depth(runs: Sequence[RunResults]) -> list[tuple[RunResults, str]]:
    layers = dict.fromkeys((run, row.layer) for run in runs for row in run.rows if row.kind in KINDS)
    return sorted(layers, key=lambda entry: depth(*entry))


def _measure_layer(run: RunResults, layer: str, share: int) -> Iterator[tuple[str, Size]]:
    tensors = run[layer]
    for kind in KINDS:
        rows = [row for row in run.rows_of(layer) if row.kind == kind]
        stored = [row for row in rows if row.tensor in tensors]
        if stored and row_bytes(tensors[stored[0].tensor]) <= _MAX_ROW_BYTES:
            with np.errstate(all="ignore"):
                size = _measure(run, layer, stored[0].tensor, share)
            size.not_finite |= "not_finite" in stored[0].cause  # the report has seen every row
            yield kind, size
        elif rows and not stored:
            yield kind, Size(skipped=True)


def _measure(run: RunResults, layer: str, name: str, share: int) -> Size:
    tensors = run[layer]
    array, axes = tensors[name], axis_names(tensors[name])
    flags = fired_flags(run, layer, array)
    fired = np.arange(array.samples) if flags is None else np.flatnonzero(flags[:])
    affordable = min(_MOST_ROWS, _ROWS_IN_ALL // share, _READ_BYTES // share // (row_bytes(array) + 1))
    chosen = fired[np.linspace(0, len(fired) - 1, min(len(fired), max(1, affordable))).astype(int)]
    units = next((axes.index(meaning) for meaning in ("channel", "feature") if meaning in axes), None)
    if name.startswith("gradient") and len(axes) == 1:
        units = None  # at the logits it is zero but for the target, which makes no unit dead
    alive = np.zeros(1 if units is None else array.shape[array.axes.index(array.row_axes[units])], bool)
    size, squares, values_read = Size(len(chosen)), 0.0, 0
    for sample in chosen.tolist():
        values = np.asarray(array.row(sample), np.float64)
        finite = values[np.isfinite(values)]
        size.not_finite |= finite.size < values.size
        squares, values_read = squares + float(np.square(finite).sum()), values_read + finite.size
        active = np.atleast_1d(values.any(tuple(axis for axis in range(values.ndim) if axis != units)))
        alive[: len(active)] |= active
    size.rms, size.dead = math.sqrt(squares / max(1, values_read)), float(1 - alive.mean()) if alive.size else 0.0
    return size


def _set_bars(sizes: list[Size]) -> None:
    drawn = [size for size in sizes if 0 < size.rms < math.inf]
    logs = [math.log10(size.rms) for size in drawn]
    if logs:
        low, high = min(logs) - 0.5, max(logs)
        for size, log in zip(drawn, logs, strict=True):
            size.bar = (log - low) / (high - low)
