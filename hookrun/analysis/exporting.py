"""`hookrun export`: chosen samples of a results file as a figure, a table or volumes."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from hookrun.analysis.columns import SampleTable
from hookrun.analysis.features import Rows
from hookrun.analysis.writing import write_table
from hookrun.common.conditions import Classes, Condition, as_number
from hookrun.common.messages import count, log
from hookrun.errors import BadInput
from hookrun.store import Results, RunResults


@dataclass(frozen=True)
class Choice:
    """Which samples, and in what order."""

    where: Condition | None = None
    top: int | None = None
    by: str | None = None  # the column that ranks them; under `top`, the confidence by default
    lowest: bool = False

    def rows(self, columns: SampleTable) -> Rows:
        rows = np.arange(columns.rows)
        if self.where:
            rows = rows[self.where.holds(columns, columns.rows)]
        if by := self.by or ("confidence" if (self.top or self.lowest) and "confidence" in columns else None):
            column = columns.named(by, "--by")
            cells = np.asarray(column.indices if isinstance(column, Classes) else column)[rows].tolist()
            numbers = [as_number(cell) for cell in cells]
            if None in numbers:
                raise BadInput(f"--by {by} needs numbers, and the column holds {cells[numbers.index(None)]!r:.60}.")
            rows = rows[np.argsort(np.array(numbers, np.float64) * (1 if self.lowest else -1), kind="stable")]
        elif self.lowest:
            raise BadInput("--lowest needs a column to rank the samples by. Name one with --by.")
        return rows[: self.top]

    def some_rows(self, columns: SampleTable) -> Rows:
        """Refuses to choose none."""
        rows = self.rows(columns)
        if not len(rows):
            raise BadInput(f"None of the {count(columns.rows, 'sample')} meets --where, so nothing is written.")
        return rows


def export_table(results: Results, runs: Sequence[RunResults], choice: Choice, path: Path) -> None:
    """A row for each run and chosen sample: the swept keys, the samples' columns, and the metrics."""
    swept = {"run": [run.index for run in results.runs], **results.swept} if results.runs[1:] else {}
    table: dict[str, list[Any]] = {}
    length = 0
    for run in runs:
        columns = SampleTable(run)
        rows = choice.rows(columns)
        own = {key: [values[run.index]] * len(rows) for key, values in swept.items()}
        own |= {f"samples/{name}" if name in swept else name: cells for name, cells in _cells(columns, rows).items()}
        for name, cells in own.items():
            column = table.setdefault(name, [])
            column += [None] * (length - len(column)) + cells
        length += len(rows)
    if not length:
        log.warning("No sample meets --where, so the table has a header alone.")
    write_table(path, {name: cells + [None] * (length - len(cells)) for name, cells in table.items()})


def _cells(columns: SampleTable, rows: Rows) -> dict[str, list[Any]]:
    cells: dict[str, list[Any]] = {}
    for name, column in columns.items():
        if not isinstance(column, Classes):
            cells[name] = column[rows].tolist()
            continue
        chosen = Classes(np.asarray(column.indices)[rows], column.names)
        cells[name] = [int(index) if index >= 0 else None for index in chosen.indices]
        if column.names and f"{name}_name" not in columns and "predicted_token" not in columns:
            cells[f"{name}_name"] = chosen.as_names()
    if (rights := columns.rights()) is not None and "correct" not in columns:
        cells["correct"] = [None if np.isnan(right) else bool(right) for right in rights[rows]]
    if "tokens" in columns.run.samples:
        tokens = columns.run.samples.tokens
        cells["tokens"] = [json.dumps(tokens.row(row).tolist(), ensure_ascii=False) for row in rows.tolist()]
    return cells
