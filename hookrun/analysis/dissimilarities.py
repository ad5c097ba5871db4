"""A table of dissimilarities between samples, such as people's judgements, read from CSV."""

import csv
import math
import re
import unicodedata
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import numpy as np

from hookrun.analysis.features import Floats, Rows
from hookrun.common.messages import some
from hookrun.common.textfiles import read_lines
from hookrun.errors import BadInput

SUFFIXES = (".csv", ".tsv", ".txt")
_HEADER_WITHIN = 50  # lines
_MOST_SAMPLES = 10_000
_Line = tuple[int, list[str]]


@dataclass(frozen=True)
class Dissimilarities:
    name: str
    ids: list[str]
    values: Floats  # square and symmetric

    def distances(self, rows: Rows) -> Floats:
        """Of each pair above the diagonal."""
        return np.asarray(self.values[np.ix_(rows, rows)][~np.tri(len(rows), dtype=bool)])


def read_dissimilarities(path: Path, known: Collection[str]) -> Dissimilarities:
    """A square under a header of ids, of which one triangle is enough, or lines of two ids and a number.

    The `known` ids show which delimiter the file has, and where its table starts.
    """
    lines, spelt = read_lines(path), {_plain(name): name for name in known}

    def ids_in(cells: list[str]) -> int:
        return len(set(cells) & spelt.keys())

    heads = {mark: list(islice(_split(path, lines, mark), _HEADER_WITHIN)) for mark in ",;\t|"}
    mark = max(heads, key=lambda mark: sum(ids_in(cells) for _, cells in heads[mark]))
    header = next((line for line, cells in heads[mark] if ids_in(cells) >= 4), None)
    start = header or next((line for line, cells in heads[mark] if len(cells) == 3 and ids_in(cells[:2])), None)
    if start is None:
        raise BadInput(
            f"{path} does not name the samples, so it cannot be joined. Give it a header of their ids "
            f"({some(known, 2)}), or write each pair on a line, as ID,ID,NUMBER."
        )
    rows = (row for row in _split(path, lines, mark) if row[0] >= start)
    ids, values = _read_square(path, rows) if header else _read_pairs(path, rows)
    return Dissimilarities(path.stem, [spelt.get(name, name) for name in ids], _symmetric(path, ids, values))


def _plain(cell: str) -> str:
    return unicodedata.normalize("NFC", cell.strip())


def _split(path: Path, lines: list[str], mark: str) -> Iterator[_Line]:
    """Each line that holds anything, without its trailing empty cells."""
    for number, line in enumerate(lines, 1):
        try:
            cells = [_plain(cell) for cell in next(csv.reader([line], delimiter=mark, skipinitialspace=True), [])]
        except csv.Error:  # too long a cell, as under the wrong delimiter
            cells = [line]
        while cells and not cells[-1]:
            cells.pop()
        if cells and not (len(cells) == 1 and cells[0].startswith("# ")):
            yield number, cells


def _number(path: Path, line: int, cell: str) -> float:
    text = cell.replace("\u2212", "-")
    if re.fullmatch(r"[1-9]\d{0,2},\d{3}", text):
        raise BadInput(f"{path}, line {line}: {cell!r} may have decimals or thousands. Write it with a point.")
    try:
        return math.nan if text.upper() in ("", "NA", "-") else float(text.replace(",", "."))
    except ValueError:
        raise BadInput(f"{path}, line {line} has {cell!r:.60} in place of a number.") from None


def _blank(path: Path, ids: list[str]) -> Floats:
    if len(ids) > _MOST_SAMPLES:
        raise BadInput(f"{path} has {len(ids):,} samples, and the limit for such a table is {_MOST_SAMPLES:,}.")
    return np.full((len(ids), len(ids)), np.nan)


def _read_square(path: Path, rows: Iterator[_Line]) -> tuple[list[str], Floats]:
    (first, header), *body = rows
    if len(body) not in (len(header), len(header) - 1):
        raise BadInput(f"{path} is not square: line {first} has {len(header)} cells, and {len(body)} lines follow.")
    ids = header[len(header) - len(body) :]
    places = {name: place for place, name in enumerate(ids)}
    if len(places) < len(ids):
        raise BadInput(f"{path}, line {first} names a sample twice.")
    is_labelled = len(header) > len(ids) or any(len(cells) > len(ids) for _, cells in body)
    values, seen = _blank(path, ids), set()
    for place, (line, cells) in enumerate(body):
        if is_labelled:
            name, *cells = cells
            if name not in places or name in seen:
                raise BadInput(f"{path}, line {line}: {name!r:.60} is not in the header, or has a line already.")
            seen.add(name)
            place = places[name]
        if len(cells) > len(ids):
            raise BadInput(f"{path}, line {line} has {len(cells)} numbers, for {len(ids)} samples.")
        values[place, : len(cells)] = [_number(path, line, cell) for cell in cells]
    return ids, values


def _read_pairs(path: Path, rows: Iterator[_Line]) -> tuple[list[str], Floats]:
    pairs: dict[tuple[str, str], float] = {}
    for line, cells in rows:
        if len(cells) != 3:
            raise BadInput(f"{path}, line {line} has {len(cells)} cells, in place of two ids and a number.")
        value = _number(path, line, cells[2])
        if pairs.setdefault((cells[0], cells[1]), value) != value and not math.isnan(value):
            raise BadInput(f"{path}, line {line} gives {cells[0]!r} and {cells[1]!r} a second value. Keep one.")
    ids = list(dict.fromkeys(name for pair in pairs for name in pair))
    places, values = {name: place for place, name in enumerate(ids)}, _blank(path, ids)
    for (one, other), value in pairs.items():
        values[places[one], places[other]] = value
    return ids, values


def _symmetric(path: Path, ids: list[str], values: Floats) -> Floats:
    apart = ~np.eye(len(ids), dtype=bool)
    if not np.triu(values, 1).any() or not np.tril(values, -1).any():  # one triangle, with zeros in the other
        values = values + np.triu(values, 1).T + np.tril(values, -1).T
    values = np.where(np.isnan(values), values.T, values)
    for fault, wrong in (
        ("has no number", ~np.isfinite(values)),
        ("has two different numbers, one in each triangle,", ~np.isclose(values, values.T, 1e-5, 1e-7)),
    ):
        for one, other in np.argwhere(wrong & apart)[:1]:
            raise BadInput(f"{path} {fault} for {ids[one]!r} and {ids[other]!r}. Each pair needs one.")
    if len(ids) > 1 and (values.diagonal() > np.median(values[apart])).all():
        raise BadInput(f"{path} holds similarities: its diagonal is high. Write 1 - similarity.")
    return values
