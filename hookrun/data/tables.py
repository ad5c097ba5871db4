"""Tables in text files (CSV, TSV or JSON), read as people save them."""

import csv
import json
import re
import unicodedata
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from hookrun.common.textfiles import MAX_LINE_LENGTH, read_lines, read_text
from hookrun.data import columns
from hookrun.data.folder import SUFFIXES
from hookrun.errors import BadInput

HEADER_WITHIN = 50  # lines
_DELIMITERS = ",;\t|"
_NOT_TEXT = (".xlsx", ".xls", ".ods")


@dataclass
class Table:
    path: Path
    header: list[str]
    rows: list[list[Any]]
    lines: list[int]  # where each row starts
    delimiter: str = ""  # empty for JSON, whose cells have types
    size = 0  # of what stays in the file: nothing

    def __len__(self) -> int:
        return len(self.rows)

    def column(self, name: str) -> Sequence[Any]:
        return self.column_at(self.header.index(name))

    def column_at(self, position: int) -> Sequence[Any]:
        return [row[position] if position < len(row) else None for row in self.rows]

    def place(self, row: int) -> str:
        return f"{self.path}, line {self.lines[row]}"


def read_table(path: Path, inputs: Collection[str], others: Collection[str]) -> Table:
    """The table whose header has one of the simplified names `inputs`. `others` help to tell it from a title."""
    if path.suffix.lower() in _NOT_TEXT:
        raise BadInput(f"hookrun does not read {path.suffix} files. Export {path} as CSV.")
    if path.suffix.lower() == ".json":  # often one long line
        return _read_json(path, read_text(path))
    lines = read_lines(path)
    if path.suffix.lower() in (".jsonl", ".ndjson") or next(filter(None, map(str.strip, lines)), "").startswith("{"):
        return _read_json(path, "\n".join(lines))
    limit = csv.field_size_limit(MAX_LINE_LENGTH)
    try:
        return _read_delimited(path, lines, inputs, others)
    finally:
        csv.field_size_limit(limit)


def _read_delimited(path: Path, lines: list[str], inputs: Collection[str], others: Collection[str]) -> Table:
    start, delimiter, header = _find_header(lines, inputs, others)
    table = Table(path, header, [], [], delimiter)
    if not any(columns.simplify(name) in inputs for name in header):
        return table  # the missing column is the fault to report, and not whatever its rows then look like
    used = {at for at, name in enumerate(map(columns.simplify, header)) if name in inputs or name in others}
    width = max((position + 1 for position, name in enumerate(header) if name), default=0)
    for line, cells in _rows(path, lines, start, delimiter):
        row = [cell.strip() for cell in cells]
        if not any(row) or row[:width] == header[:width] or _is_comment(row, width):  # joined files repeat the header
            continue
        if any(row[len(header) :]):
            raise BadInput(
                f"{path}, line {line} has {len(row)} cells, and the header has {len(header)}. "
                f'Put a value that holds {delimiter!r} in "double quotes".'
            )
        # A leading space here is no padding. In another column it may be meant, as in the token " Paris".
        kept = (
            " " + cell if raw.startswith(" ") and cell and at not in used else cell
            for at, (raw, cell) in enumerate(zip(cells, row, strict=True))
        )
        table.rows.append([unicodedata.normalize("NFC", cell) for cell in kept])
        table.lines.append(line)
    return table


def _is_comment(row: list[str], width: int) -> bool:
    return width > 1 and row[0].startswith("# ") and not any(row[1:])


def _find_header(lines: list[str], inputs: Collection[str], others: Collection[str]) -> tuple[int, str, list[str]]:
    """The index of the first line of data, the delimiter, and the column names."""
    best: tuple[int, str, list[str]] = (0, ",", [])
    best_score = (False, 0)
    for index, line in islice(((index, line) for index, line in enumerate(lines) if line.strip()), HEADER_WITHIN):
        if re.fullmatch(r'"?sep=.\W*', line):  # Excel's hint
            continue
        splits = {mark: _cells(line, mark) for mark in _DELIMITERS}
        for delimiter, cells in sorted(splits.items(), key=lambda split: -len(split[1])):
            names = [columns.simplify(cell) for cell in cells]
            if cells[0].lower().endswith(SUFFIXES) and not best[2] and sum(map(bool, cells)) <= 2:
                return index, delimiter, ["path", "label"][: sum(map(bool, cells))]  # a list without a header
            score = (any(name in inputs for name in names), sum(name in inputs or name in others for name in names))
            if score > best_score or not best[2]:
                best, best_score = (index + 1, delimiter, cells), score
        if best_score >= (True, 2):
            break
    return best


def _cells(line: str, delimiter: str) -> list[str]:
    return [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))]


def _rows(path: Path, lines: list[str], start: int, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    is_tight = start > 0 and f"{delimiter} " not in lines[start - 1]  # as programs write the header
    while start < len(lines):
        # Spaces after a closing quote are padding, which the strict reader would refuse.
        rest = (_without_padding(lines[index], delimiter) + "\n" for index in range(start, len(lines)))
        reader, offset = csv.reader(rest, delimiter=delimiter, skipinitialspace=True, strict=True), start
        try:
            for row in reader:
                end = offset + reader.line_num
                yield start + 1, _as_written(row, lines[start:end], delimiter) if is_tight else row
                start = end
        except csv.Error as error:
            if delimiter != "\t":
                raise BadInput(
                    f"{path}, line {start + 1} has a quote that is not closed where its cell ends ({error}). "
                    'Put the whole cell in quotes, and write each quote in it as "".'
                ) from error
            yield start + 1, [cell.strip() for cell in lines[start].split("\t")]  # many TSV files never quote
            start += 1


def _as_written(row: list[str], lines: list[str], delimiter: str) -> list[str]:
    """With the spaces that its cells begin with, unless those stand before a quote."""
    if all(f"{delimiter} " not in line for line in lines):
        return row
    spaced = next(csv.reader((line + "\n" for line in lines), delimiter=delimiter))
    return spaced if [cell.strip() for cell in spaced] == [cell.strip() for cell in row] else row


def _without_padding(line: str, delimiter: str) -> str:
    if '"' not in line:
        return line
    mark = re.escape(delimiter)
    return re.sub(rf'(?:^|(?<={mark})) *("(?:[^"]|"")*")[ \xa0]*(?={mark}|$)', r"\1", line)


def _read_json(path: Path, text: str) -> Table:
    """One object after another, on a line each or not, or a list of them."""
    records: list[tuple[int, Any]] = []
    decoder, gap = json.JSONDecoder(), re.compile(r"[\s,]*")
    body = text.rstrip()
    listed = body.lstrip().startswith("[") and body.endswith("]")
    position, stop = (body.index("[") + 1, len(body) - 1) if listed else (0, len(body))
    line, counted = 1, 0
    while (match := gap.match(body, position)) and (position := match.end()) < stop:
        line, counted = line + body.count("\n", counted, position), position
        try:
            record, position = decoder.raw_decode(body, position)
        except (ValueError, RecursionError) as error:
            reason = getattr(error, "msg", "it is nested too deeply, or a number is too long")
            raise BadInput(f"{path}, line {line} is not valid JSON: {reason}.") from None
        if not isinstance(record, dict):
            raise BadInput(f'{path}, line {line} is not an object such as {{"path": "a.jpg", "label": 3}}.')
        records.append((line, {key.strip(): value for key, value in record.items()}))
    header = list(dict.fromkeys(key for _, record in records for key in record))
    rows = [[record.get(key) for key in header] for _, record in records]
    return Table(path, header, rows, [line for line, _ in records])
