"""Stored rows beside their reference, for `hookrun verify` and before a stopped job goes on."""

import math
from collections.abc import Generator, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hookrun.common.causes import CAUSES
from hookrun.common.records import ALONE, Caution, Column, Findings, Key
from hookrun.runner.passes import Fetch, chunks
from hookrun.runner.plan import Pass
from hookrun.store.segments import Segment
from hookrun.store.summaries import is_summarised, sketch
from hookrun.store.work import PassFolder

_FEW, _MANY = 4, 256


def reference_chunks(planned: Pass, indices: Sequence[int]) -> Generator[Fetch, None, None]:
    """Each sample alone, with no shortcut."""
    return chunks(planned, indices, Caution(ALONE), audits=False)


def committed_rows_differ(planned: Pass, folder: PassFolder, code_changed: bool) -> str | None:
    """Whether the model gives other values than it did for the rows that are committed, as a clause."""
    places = [(segment.path, row) for segment in folder.segments() for row in range(len(segment.indices))]
    picks = np.unique(np.linspace(0, len(places) - 1, _MANY if code_changed else _FEW).round().astype(int))
    rows: dict[Path, list[int]] = {}
    for path, row in (places[pick] for pick in picks if places):
        rows.setdefault(path, []).append(row)
    for segment in filter(None, map(Segment.load, rows)):
        chancy = _unrepeatable(planned.record.findings) | _unrepeatable(segment.findings)
        if chancy and code_changed:
            return "the model's code was edited, and rows that depend on their batch or on chance cannot be checked"
        if name := _first_that_differs(planned, segment, rows[segment.path], chancy):
            return f"the {name} is no longer what it was, so the model's code or the target function has changed"
    return None


def _unrepeatable(findings: Findings) -> set[Key]:
    return {key for key, found in findings.items() if any(CAUSES[finding.cause].unrepeatable for finding in found)}


def _first_that_differs(planned: Pass, segment: Segment, rows: list[int], chancy: set[Key]) -> str | None:
    row_of = {segment.indices[row]: row for row in rows}
    with closing(reference_chunks(planned, list(row_of))) as computed, segment.data_path.open("rb") as data:
        for chunk in (fetch() for fetch in computed):
            for position, row in enumerate(row_of[index] for index in chunk.indices):
                blocks = {k: b for k, found in segment.blocks.items() for b in found if 0 <= row - b.start < b.count}
                for key in (blocks.keys() | chunk.columns.keys()) - chancy:
                    is_target = key.group == "samples" and key.name == "target" and not chancy
                    if key.group not in ("layers", "attributions") and not is_target:
                        continue
                    gap, norm = np.inf, 1.0
                    if key in blocks and key in chunk.columns:
                        ours = chunk.columns[key]
                        ours = Column(sketch(ours.values)) if is_summarised(key) else ours
                        gap, norm = row_gap(ours.row(position), blocks[key].read_sample(data, row))
                    if gap > tolerance(key, planned.setup.config.precision) * max(norm, is_target) + 1e-6:
                        name = segment.identities()[row][0]
                        return f"{key.name}{f' of {key.layer}' if key.layer else ''} for the sample {name!r}"
    return None


def tolerance(key: Key, precision: str) -> float:
    """In float32, rounding flips a few ReLUs, which moves a gradient far more than an activation."""
    forward = key.group == "samples" or key.kind in ("activation", "input", "attention", "rollout", "stats")
    by_precision = {"float64": (1e-6, 1e-6), "float32": (1e-3, 3e-2)}.get(precision, (5e-2, 0.3))
    stored = 2e-3 if "float16" in key.variant else 1e-6
    return 0.05 if key.group == "metrics" else max(by_precision[not forward], stored)


def row_gap(ours: NDArray[Any], stored: NDArray[Any]) -> tuple[float, float]:
    """The norm of the difference, and the larger norm. The stored row may have more padding."""
    ours, stored = np.asarray(ours, np.float64), np.asarray(stored, np.float64)
    if ours.ndim > stored.ndim:
        return np.inf, 1.0
    ours = ours.reshape((1,) * (stored.ndim - ours.ndim) + ours.shape)
    if ours.shape != stored.shape:
        shape = np.maximum(ours.shape, stored.shape)
        ours, stored = (np.pad(row, [(0, n) for n in shape - row.shape]) for row in (ours, stored))
    finite = np.isfinite(ours)
    if (finite != np.isfinite(stored)).any():
        return np.inf, 1.0
    ours, stored = ours[finite], stored[finite]
    return float(np.linalg.norm(ours - stored)), float(max(np.linalg.norm(ours), np.linalg.norm(stored)))


def summary_differs(name: str, ours: NDArray[Any], stored: NDArray[Any], is_whole: bool, limit: float) -> bool:
    """For one array of `stats`. Unless `ours` is of every sample, it can only show that a maximum is too low."""
    if ours.shape != stored.shape:
        return True
    if name in ("top_sample", "top_position") or not (is_whole or name in ("max", "top_value")):
        return False  # rounding may swap two that are nearly equal
    if not is_whole:
        ours = np.where(ours > stored, ours, stored)
    gap, norm = row_gap(ours, stored)
    return gap > (max(limit, 1e-2) if name == "active" else limit) * norm + 1e-6 * math.sqrt(len(ours))
