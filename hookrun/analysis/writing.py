"""Writing figures and tables: whole or not at all, and never over a file unasked."""

import csv
import math
import os
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from hookrun.common.conditions import as_number
from hookrun.common.messages import printable
from hookrun.errors import BadInput, optional
from hookrun.store.disk import replacing

FIGURES, TABLES, VOLUMES = (".png", ".pdf", ".svg"), (".csv", ".parquet"), (".nii.gz", ".nii")
_STYLE: dict[Any, Any] = {
    "font.size": 8,
    "text.parse_math": False,  # a user's `$` stays a dollar
    "text.usetex": False,
    "pdf.fonttype": 42,  # publishers refuse the default, Type 3
    "savefig.dpi": 300,
}


def suffix_of(path: Path, known: Sequence[str]) -> str:
    suffix = next((suffix for suffix in known if path.name.lower().endswith(suffix)), None)
    if suffix is None:
        page = " `hookrun report` writes HTML." if path.suffix.lower() == ".html" else ""
        raise BadInput(f"-o {path}: the suffix says what is written, and must be one of {', '.join(known)}.{page}")
    return suffix


def check_free(path: Path, overwrite: bool) -> None:
    """Refuse a place that cannot be written, before the work is done."""
    if path.is_dir() or not path.parent.is_dir():
        raise BadInput(f"Cannot write {path}. Give -o the name of a file, in a folder that exists.")
    if os.path.lexists(path) and not overwrite:
        raise BadInput(f"{path} exists. Name another file with -o, or pass --overwrite.")


@contextmanager
def drawing(path: Path, width: float, height: float) -> Iterator[Any]:
    """A matplotlib figure of this many inches, which is saved when the block ends."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    with rc_context(_STYLE), warnings.catch_warnings(), replacing(path) as draft:
        warnings.filterwarnings("ignore", "Glyph")
        figure = Figure((width, height), layout="constrained")
        yield figure
        figure.savefig(draft, dpi=min(300, 6000 / math.sqrt(width * height)))


def caption(text: object, most: int = 32) -> str:
    """Text for a figure. Of a long name the end says more."""
    shown = printable(text)
    return shown if len(shown) <= most else "…" + shown[1 - most :]


def write_table(path: Path, columns: Mapping[str, Sequence[Any]]) -> None:
    """CSV or Parquet, by the suffix. None is a missing value."""
    with replacing(path) as draft:
        if suffix_of(path, TABLES) == ".parquet":
            table = optional("pyarrow", "Parquet").table({name: _one_type(cells) for name, cells in columns.items()})
            optional("pyarrow.parquet", "Parquet").write_table(table, draft)
            return
        with draft.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file:
            writer = csv.writer(file)
            writer.writerow(map(_cell, columns))
            writer.writerows(map(_cell, row) for row in zip(*columns.values(), strict=True))


def _one_type(cells: Sequence[Any]) -> list[Any]:
    """A swept key may be a number in one run and text in the next."""
    has_text = any(isinstance(cell, str) for cell in cells)
    return [str(cell) if has_text and cell is not None else cell for cell in cells]


def _cell(value: Any) -> Any:
    """Text that a spreadsheet would take for a formula gets an apostrophe before it."""
    if isinstance(value, str):
        is_formula = value.startswith(("\t", "\r")) or value.lstrip().startswith(("=", "+", "-", "@"))
        return f"'{value}" if is_formula and (value[0].isspace() or as_number(value) is None) else value
    return "" if isinstance(value, float | np.floating) and math.isnan(value) else value
