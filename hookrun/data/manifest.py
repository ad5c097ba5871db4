"""Samples from a table (CSV, TSV or JSON) of picture paths or texts, with or without labels."""

import csv
import json
import os
import re
import unicodedata
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from hookrun.common.messages import log
from hookrun.common.schema import Config
from hookrun.common.textfiles import MAX_LINE_LENGTH, existing_path, read_lines, read_text
from hookrun.data import columns
from hookrun.data.folder import SUFFIXES, PictureFiles
from hookrun.data.labels import clean, given_classes, number_labels
from hookrun.data.samples import Samples, check_keys, dataset_path
from hookrun.data.text import Texts
from hookrun.errors import BadInput
from hookrun.models.loaded import LoadedModel

HEADER_WITHIN = 50  # lines
_DELIMITERS = ",;\t|"
_NOT_TEXT = (".xlsx", ".xls", ".ods", ".parquet")


@dataclass
class Table:
    header: list[str]
    rows: list[list[Any]]
    lines: list[int]  # where each row starts

    def column(self, name: str) -> list[Any]:
        position = self.header.index(name)
        return [row[position] if position < len(row) else None for row in self.rows]


def open_manifest(config: Config, loaded: LoadedModel) -> Samples:
    dataset, input_spec = config.dataset, loaded.input_spec
    check_keys(dataset, "a manifest", "path", "root", *columns.KEYS)
    path = dataset_path(dataset, "manifest")
    reads_text = input_spec.takes == "text"
    usual = columns.TEXTS if reads_text else columns.PATHS + (columns.TEXTS if input_spec.transform_is_users else ())
    chosen = [columns.simplify(dataset.input_column)] if dataset.input_column else usual
    table = read_table(path, chosen, {*usual, *columns.LABELS, *columns.IDS, columns.simplify(dataset.label_column)})
    if not table.header:
        raise BadInput(f"{path} holds no samples.")
    input_column = columns.find(table.header, usual, dataset.input_column, "dataset.input_column", path)
    if input_column is None:
        raise BadInput(
            f"{path} has no column of {'texts' if reads_text else 'file paths'}, which {loaded.name} takes. Its "
            f"first row has {columns.listed(table.header)}. Name one with dataset.input_column=, "
            f"or add a header such as {usual[0]},label."
        )
    label_column = columns.find(table.header, columns.LABELS, dataset.label_column, "dataset.label_column", path)
    places = [f"{path}, line {line}" for line in table.lines]
    inputs = _strings(table, input_column, places)
    known: dict[str, Any] = {"labels": None, "class_names": given_classes(dataset), "places": places}
    values = table.column(label_column) if label_column else []
    if any(map(clean, values)):
        known["labels_are_text"] = any(isinstance(value, str) for value in values)
        known["labels"], known["class_names"] = number_labels(values, known["class_names"], places.__getitem__)
    elif label_column is not None and inputs:
        log.warning("%s: the column %r is empty, so there are no labels.", path, label_column)
    provenance = {"kind": "manifest", "path": str(path), "input_column": input_column, "label_column": label_column}

    if reads_text or (input_spec.transform_is_users and not any(name.lower().endswith(SUFFIXES) for name in inputs)):
        check_keys(dataset, "a table of texts", "path", *columns.KEYS)
        id_column = columns.find_ids(table.header)
        ids = [clean(value) for value in table.column(id_column)] if id_column else None
        return Texts(config, loaded, inputs, provenance, ids=ids if ids and all(ids) else None, **known)
    root = existing_path(dataset.root, "dataset.root") if dataset.root else path.parent
    ids = [name.strip().replace("\\", "/") for name in inputs]
    paths = [_locate(root, name) for name in ids]
    absent = [index for index, file in enumerate(paths[: dataset.limit]) if not os.path.exists(file)]
    if absent and not any(map(os.path.exists, paths)):
        raise BadInput(
            f"None of the files in {path} exists: line {table.lines[0]} leads to {paths[0]}. "
            "Set dataset.root= to the folder that the paths start from."
        )
    if absent:  # said now, since the run may reach it only hours later
        log.warning("%d file(s) do not exist, the first at %s: %s", len(absent), places[absent[0]], paths[absent[0]])
    return PictureFiles(config, loaded, paths, provenance, ids=ids, **known)


def _strings(table: Table, column: str, places: list[str]) -> list[str]:
    values = table.column(column)
    for place, value in zip(places, values, strict=True):
        if not isinstance(value, str) or not value.strip():
            held = "nothing" if isinstance(value, str | None) else f"a {type(value).__name__}, not a string,"
            raise BadInput(f"{place} has {held} under {column!r}. Fill it in, or remove the row.")
    return values


def _locate(root: Path, name: str) -> str:
    path = os.path.join(root, os.path.expanduser(name))
    if name.isascii() or os.path.exists(path):
        return path
    # macOS spells an accent in a file name as a character of its own, and Excel does not.
    spellings = (os.path.join(root, unicodedata.normalize(form, name)) for form in ("NFC", "NFD"))
    return next(filter(os.path.exists, spellings), path)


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
    table = Table(header, [], [])
    if not any(columns.simplify(name) in inputs for name in header):
        return table  # the missing column is the fault to report, and not whatever its rows then look like
    width = max((position + 1 for position, name in enumerate(header) if name), default=0)
    for line, row in _rows(path, lines, start, delimiter):
        if not any(row) or row[:width] == header[:width] or _is_comment(row, width):  # joined files repeat the header
            continue
        if any(row[len(header) :]):
            raise BadInput(
                f"{path}, line {line} has {len(row)} cells, and the header has {len(header)}. "
                f'Put a value that holds {delimiter!r} in "double quotes".'
            )
        table.rows.append([unicodedata.normalize("NFC", cell) for cell in row])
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
    while start < len(lines):
        # Spaces after a closing quote are padding, which the strict reader would refuse.
        rest = (_without_padding(lines[index], delimiter) + "\n" for index in range(start, len(lines)))
        reader, offset = csv.reader(rest, delimiter=delimiter, skipinitialspace=True, strict=True), start
        try:
            for row in reader:
                yield start + 1, [cell.strip() for cell in row]
                start = offset + reader.line_num
        except csv.Error as error:
            if delimiter != "\t":
                raise BadInput(
                    f"{path}, line {start + 1} has a quote that is not closed where its cell ends ({error}). "
                    'Put the whole cell in quotes, and write each quote in it as "".'
                ) from error
            yield start + 1, [cell.strip() for cell in lines[start].split("\t")]  # many TSV files never quote
            start += 1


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
    return Table(header, rows, [line for line, _ in records])
