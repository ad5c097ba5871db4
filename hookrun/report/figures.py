"""The page's tables of metrics and of provenance."""

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from hookrun.store import RunResults

_MOST_METRICS = 2000
_MOST_VALUES = 200_000
_MOST_FACTS = 200


class Scores(NamedTuple):
    """The mean of each metric over the samples, for one map."""

    run: int
    layer: str
    method: str
    means: dict[str, float]


def metric_table(runs: Sequence[RunResults]) -> tuple[list[str], list[Scores]]:
    """The names of the metrics, and a row for each map."""
    rows: dict[tuple[int, str, str], Scores] = {}
    stored = [(run, path) for run in runs for path in run.metrics if not path.endswith("_fired")]
    for run, path in stored[:_MOST_METRICS]:
        array = run.metrics[path]
        if array.ndim == 1 and array.dtype.kind == "f":
            layer, _, name = path.rpartition("/")
            method, _, metric = name.rpartition(".")
            values = np.asarray(array[:: len(array) // _MOST_VALUES + 1], np.float64)
            finite = values[np.isfinite(values)]
            row = rows.setdefault((run.index, layer, method), Scores(run.index, layer, method, {}))
            row.means[metric] = float(finite.mean()) if finite.size else float("nan")
    return sorted({metric for row in rows.values() for metric in row.means}), list(rows.values())


def facts(provenance: Mapping[str, Any]) -> list[tuple[str, str]]:
    """Nested provenance as dotted names, each with its value."""
    shown = {name: value for name, value in provenance.items() if name not in ("job", "outline")}  # for programs
    return list(_flatten(shown, ""))[:_MOST_FACTS]


def _flatten(values: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, str]]:
    for name, value in values.items():
        if isinstance(value, dict) and value and prefix.count(".") < 3:
            yield from _flatten(value, f"{prefix}{name}.")
        elif value not in (None, {}, []):
            yield f"{prefix}{name}", value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
