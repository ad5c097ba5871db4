"""What the metrics say of each map: its gain over a random order, and which of two maps is the more faithful."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hookrun.common.messages import count, some
from hookrun.report.estimates import Estimate
from hookrun.report.maps import resolution
from hookrun.store import Array, RunResults, resolved_keys

CURVES = {"deletion": -1, "insertion": 1}  # the side of a random order's area on which a faithful map's lies
_MOST_METRICS = 2000
_MOST_VALUES = 20_000
_MOST_VERDICTS = 12
_ROWS_CHECKED = 16
_TOLERATED_ERROR = 0.05


@dataclass
class Scores:
    """One map's metrics, with a value for each sample."""

    run: RunResults
    layer: str
    method: str
    name: str  # among the maps of the file
    values: dict[str, NDArray[np.float64]] = field(default_factory=dict)

    @property
    def array(self) -> Array | None:
        return (self.run[self.layer] if self.layer else self.run.attributions).get(self.method)

    @cached_property
    def resolution(self) -> str:
        return "unknown" if (array := self.array) is None else resolution(array)

    def mean(self, metric: str) -> Estimate | None:
        return Estimate.of(self.values[metric]) if metric in self.values else None

    def gains(self, metric: str) -> NDArray[np.float64] | None:
        """By how much it beats a random order on each sample."""
        if metric not in self.values or f"{metric}_random" not in self.values:
            return None
        return CURVES[metric] * (self.values[metric] - self.values[f"{metric}_random"])

    def gain(self, metric: str) -> Estimate | None:
        return None if (gains := self.gains(metric)) is None else Estimate.of(gains)

    @property
    def more_steps(self) -> str:
        """The override that takes as many steps as are needed, or more than that could take."""
        options = resolved_keys(self.run).get("attribution_options", {})
        steps = options.get(self.method, {}).get("steps", 50)
        more = 4096 if steps == "auto" else "auto" if steps < 1024 else 4 * steps
        return f"attribution_options.{self.method}.steps={more}"

    @cached_property
    def completeness(self) -> "Completeness | None":
        if "completeness_error" not in self.values or (array := self.array) is None:
            return None
        errors = np.asarray(self.run.metrics[f"{self.layer}/{self.method}.completeness_error".lstrip("/")], np.float64)
        sizes = np.abs(errors)
        worst = [row for row in np.argsort(-sizes)[:_ROWS_CHECKED].tolist() if sizes[row] > 1e-6]
        # The map adds up to the target's change from the baseline, plus the error.
        changes = [abs(float(np.sum(array.row(row), dtype=np.float64)) - errors[row]) for row in worst]
        share = max((sizes[row] / max(change, 1e-12) for row, change in zip(worst, changes, strict=True)), default=0)
        return Completeness(Estimate.of(sizes), float(sizes[worst[0]]) if worst else 0.0, float(share))


@dataclass(frozen=True)
class Completeness:
    """How far a map is from adding up to the target's change. Signs are dropped, since errors would cancel."""

    size: Estimate
    largest: float
    share: float  # of the target's change, at most, among the largest errors

    @property
    def is_poor(self) -> bool:
        return self.share > _TOLERATED_ERROR or self.size.left_out > 0


def map_scores(runs: Sequence[RunResults]) -> list[Scores]:
    """A row for each map that has metrics."""
    rows: dict[tuple[int, str, str], Scores] = {}
    stored = [(run, path) for run in runs for path in run.metrics if not path.endswith("_fired")]
    for run, path in stored[:_MOST_METRICS]:
        array = run.metrics[path]
        layer, _, name = path.rpartition("/")
        method, _, metric = name.rpartition(".")
        if array.ndim == 1 and array.dtype.kind == "f" and (not layer or layer in run):
            title = (method or "any") + (f" at {layer}" if layer else "") + (f" (run {run.index})" if runs[1:] else "")
            row = rows.setdefault((run.index, layer, method), Scores(run, layer, method, title))
            row.values[metric] = np.asarray(array[:: len(array) // _MOST_VALUES + 1], np.float64)
    return list(rows.values())


def verdicts(scores: Sequence[Scores]) -> Iterator[str]:
    """Sentences that rank the maps that can be compared, and say why the others cannot."""
    groups: dict[tuple[Any, ...], list[Scores]] = {}
    for row in scores:
        if any(row.gains(metric) is not None for metric in CURVES):
            groups.setdefault(tuple(_conditions(row).values()), []).append(row)
    for group in list(groups.values())[:_MOST_VERDICTS]:
        for metric in CURVES:
            if sentence := _ranking(group, metric):
                yield sentence
    if len(groups) > 1:
        firsts = [_conditions(group[0]) for group in groups.values()]
        differing = [name for name in firsts[0] if len({each[name] for each in firsts}) > 1]
        sets = (f"{some((row.name for row in group), 3)} ({group[0].resolution})" for group in groups.values())
        listed = "; ".join(islice(sets, _MOST_VERDICTS))
        reason = " A finer order does more harm, whatever it ranks." if "resolution" in differing else ""
        yield f"Maps that differ in their {' or '.join(differing)} cannot be compared: {listed}.{reason}"


def _conditions(row: Scores) -> dict[str, str]:
    """What two maps must share for their gains to be compared."""
    provenance, config = row.run.provenance, resolved_keys(row.run)
    edit = {key: value for key, value in config.items() if key.startswith("edit.")}
    return {
        "resolution": row.resolution,
        "samples": str((provenance.get("samples_digest"), len(next(iter(row.values.values()))))),
        "model": str((provenance.get("weights_sha256"), provenance.get("model"), config.get("modes.eval"), edit)),
        "target": str(config.get("target")),
    }


def _ranking(group: Sequence[Scores], metric: str) -> str:
    """By the areas themselves, sample by sample, since two runs may have drawn different random orders."""
    areas = {row.name: CURVES[metric] * row.values[metric] for row in group if metric in row.values}
    means = {name: mean for name, values in areas.items() if math.isfinite(mean := Estimate.of(values).mean)}
    if len(means) < 2:
        return ""
    best, *others = sorted(means, key=means.__getitem__, reverse=True)
    leads = {name: Estimate.of(areas[best] - areas[name]) for name in others}
    clear = [name for name, lead in leads.items() if lead.is_clear and lead.mean > 0]
    parts = []
    if clear:
        parts.append(f"{best} is more faithful than {some(f'{name} (by {leads[name].text()})' for name in clear)}")
    if unclear := [name for name in others if name not in clear]:
        listed = some(f"{name} ({leads[name].text()})" for name in unclear)
        samples = count(leads[unclear[0]].samples, "sample")
        parts.append(f"the lead of {best} over {listed} is within the noise of {samples}")
    return f"By {metric}, {'; '.join(parts)}."
