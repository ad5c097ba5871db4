"""A comparison or a list of probes, as a plot or a table."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from hookrun.analysis.comparing import Comparison
from hookrun.analysis.probing import Probe
from hookrun.analysis.writing import FIGURES, caption, drawing, write_table

INTERVAL = 1.96  # standard errors on each side of a 95% interval
MEASURES = {"cka": "CKA (linear, unbiased)", "rsa": "RSA (Spearman, of correlation distances)"}
_MOST_ANNOTATED = 12


def write_comparison(comparison: Comparison, path: Path, sides: Sequence[str]) -> None:
    """`sides` name the files of the rows and of the columns."""
    rows, columns, values = comparison["rows"], comparison["columns"], comparison["values"]
    if path.suffix.lower() not in FIGURES:
        names = {"row": [row for row in rows for _ in columns], "column": columns * len(rows)}
        write_table(path, names | {"value": values.ravel().tolist(), "error": comparison["errors"].ravel().tolist()})
        return
    is_small, is_signed = max(values.shape) <= _MOST_ANNOTATED, np.nanmin(values) < -0.1
    cell = 0.4 if is_small else 0.14
    with drawing(path, 3 + cell * len(columns), 2.2 + cell * len(rows)) as figure:
        axes = figure.add_subplot(facecolor="lightgrey", ylabel=caption(sides[0]), xlabel=caption(sides[1]))
        image = axes.imshow(values, "RdBu_r" if is_signed else "magma", vmin=-int(is_signed), vmax=1, aspect="auto")
        axes.set_xticks(range(len(columns)), map(caption, columns), rotation=90)
        axes.set_yticks(range(len(rows)), map(caption, rows))
        for (row, column), value in np.ndenumerate(values) if is_small else ():
            is_dark = abs(value) > 0.6 if is_signed else value < 0.6
            axes.text(column, row, f"{value:.2f}", ha="center", va="center", color="white" if is_dark else "black")
        figure.colorbar(image, label=comparison["method"].upper())
        figure.suptitle(f"{MEASURES[comparison['method']]}, {comparison['samples']:,} samples", fontsize=8)


def write_probes(probes: Sequence[Probe], path: Path, label: str) -> None:
    names = [each["layer"] for each in probes]
    scores, errors = [each["score"] for each in probes], [each["error"] for each in probes]
    chances = [each["chance"] for each in probes]
    if path.suffix.lower() not in FIGURES:
        write_table(path, {"layer": names, "score": scores, "error": errors, "chance": chances})
        return
    with drawing(path, max(5, 1 + 0.16 * len(names)), 3.2) as figure:
        axes, places = figure.add_subplot(), np.arange(len(names))
        axes.errorbar(places, scores, INTERVAL * np.array(errors), marker="o", capsize=2, label="probe, 95% interval")
        edges = np.arange(len(names) + 1) - 0.5
        axes.stairs(chances, edges, baseline=None, color="grey", linestyle=":", label="chance")
        axes.set_xticks(places, map(caption, names), rotation=45, ha="right", rotation_mode="anchor")
        axes.set_ylabel(f"held-out {'accuracy' if chances[0] else 'R²'} on {caption(label)}")
        axes.spines[["top", "right"]].set_visible(False)
        axes.legend(frameon=False)
