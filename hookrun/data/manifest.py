"""Samples from a table of file paths, texts, chats or token ids. Its other columns are kept beside them."""

import os
import unicodedata
from collections.abc import Collection, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from hookrun.common.messages import log
from hookrun.common.schema import Config, DatasetConfig
from hookrun.common.textfiles import ARROW_SUFFIXES, existing_path
from hookrun.data import columns
from hookrun.data.arrow import ArrowTable
from hookrun.data.cells import other_columns
from hookrun.data.folder import SUFFIXES, Files
from hookrun.data.labels import clean, given_classes, number_labels
from hookrun.data.lazy import Mapped
from hookrun.data.pairs import Pairs
from hookrun.data.samples import Samples, check_keys, dataset_path
from hookrun.data.tables import Table, read_table
from hookrun.data.text import WINDOW_KEYS, Documents, Texts
from hookrun.data.tokenizing import PER_TOKEN
from hookrun.errors import BadInput
from hookrun.models.loaded import LoadedModel

AnyTable = Table | ArrowTable
_SECOND_TEXTS = ("pair_column", "decoder_column")


def open_manifest(config: Config, loaded: LoadedModel) -> Samples:
    dataset, input_spec = config.dataset, loaded.input_spec
    check_keys(dataset, "a manifest", "path", "root", "split", *columns.KEYS, *_SECOND_TEXTS, *WINDOW_KEYS)
    path = dataset_path(dataset, "manifest")
    reads_text = input_spec.takes == "text"
    usual = columns.PATHS + (columns.TEXTS if input_spec.transform_is_users else ())
    if reads_text:
        usual = (*(columns.CHATS if dataset.chat is True else ()), *columns.TEXTS, *columns.CHATS, "inputids")
    table = _open_table(path, dataset, (*usual, *(columns.PATHS if input_spec.pair else ())))
    if is_paired := input_spec.pair is not None and _lists_pictures(table, dataset):
        reads_text, usual = False, columns.PATHS
    input_column = columns.find(table.header, usual, dataset.input_column, "dataset.input_column", path)
    if input_column is None and "input_ids" in table.header:
        raise BadInput(
            f"{path} holds token ids, and {loaded.name} comes with no tokenizer. Name one with preprocess.factory=, "
            "or save the ids as an array."
        )
    if input_column is None:
        raise BadInput(
            f"{path} has no column of {'texts' if reads_text else 'file paths'}, which {loaded.name} takes. Its "
            f"first row has {columns.listed(table.header)}. Name one with dataset.input_column=, "
            f"or add a header such as {usual[0]},label."
        )
    inputs = table.column(input_column)
    seconds = {
        key: columns.find(table.header, (), getattr(dataset, key), f"dataset.{key}", path) for key in _SECOND_TEXTS
    }
    free = [name for name in table.header if dataset.label_column or name not in (input_column, *seconds.values())]
    label_column = columns.find(free, columns.LABELS, dataset.label_column, "dataset.label_column", path)
    known = _labels(table, label_column, dataset, path)
    provenance = {"kind": "manifest", "path": str(path), "input_column": input_column, "label_column": label_column}
    used = {input_column, label_column if columns.simplify(label_column) == "label" and known["labels"] else None}

    if reads_text or (input_spec.transform_is_users and not any(str(v).lower().endswith(SUFFIXES) for v in inputs)):
        check_keys(dataset, "a table of texts", "path", "split", *columns.KEYS, *_SECOND_TEXTS, *WINDOW_KEYS)
        id_column = columns.find_ids(table.header)
        if id_column and all(map(clean, ids := table.column(id_column))):
            known["ids"] = Mapped(lambda row: clean(ids[row]), len(table))
            used.add(id_column if columns.simplify(id_column) == "id" else None)
        pairs, decoder = ((name, table.column(name)) if name else None for name in seconds.values())
        documents = Documents(inputs, table.place, input_column, pairs, decoder, size=table.size)
        if columns.simplify(input_column) == "inputids":
            documents.per_token = {name: table.column(name) for name in PER_TOKEN[1:] if name in table.header}
        return Texts(config, loaded, documents, provenance, **known, **_columns(table, {*used, *documents.per_token}))
    check_keys(
        dataset, "a table of files", "path", "root", "split", *columns.KEYS, *(["pair_column"] if is_paired else [])
    )
    root = existing_path(dataset.root, "dataset.root") if dataset.root else path if path.is_dir() else path.parent
    names = [name.strip().replace("\\", "/") for name in _strings(table, input_column)]
    paths = [_locate(root, name) for name in names]
    absent = [index for index, file in enumerate(paths[: dataset.limit]) if not os.path.exists(file)]
    if absent and not any(map(os.path.exists, paths)):
        raise BadInput(
            f"None of the files in {path} exists: {table.place(0).rpartition(', ')[2]} leads to {paths[0]}. "
            "Set dataset.root= to the folder that the paths start from."
        )
    if absent:  # said now, since the run may reach it only hours later
        first = absent[0]
        log.warning("%d file(s) do not exist, the first at %s: %s", len(absent), table.place(first), paths[first])
    known |= {"places": Mapped(table.place, len(table)), "locate": partial(_locate, root), **_columns(table, used)}
    if is_paired:
        column = seconds["pair_column"] or columns.find(free, columns.CAPTIONS, None, "dataset.pair_column", path)
        if column:
            provenance["pair_column"] = column
            return Pairs(config, loaded, paths, provenance, texts=_strings(table, column), ids=names, **known)
    return Files(config, loaded, paths, provenance, ids=names, **known)


def _lists_pictures(table: AnyTable, dataset: DatasetConfig) -> bool:
    """Whether the column that would be the input starts with a picture's name."""
    usual = [columns.simplify(dataset.input_column)] if dataset.input_column else columns.PATHS
    firsts = (table.column(name)[0] for name in table.header if columns.simplify(name) in usual and len(table))
    return any(isinstance(first, str) and first.strip().lower().endswith(SUFFIXES) for first in firsts)


def _open_table(path: Path, dataset: DatasetConfig, usual: Sequence[str]) -> AnyTable:
    if path.is_dir() or path.suffix.lower() in ARROW_SUFFIXES:
        return ArrowTable(path, dataset.split)
    if dataset.split is not None:
        raise BadInput(f"dataset.split has no effect on {path}. Choose rows with dataset.where=split=={dataset.split}.")
    chosen = [columns.simplify(dataset.input_column)] if dataset.input_column else usual
    named = (columns.simplify(name) for name in (dataset.label_column, dataset.pair_column, dataset.decoder_column))
    table = read_table(path, chosen, {*usual, *columns.LABELS, *columns.IDS, *named})
    if not table.header:
        raise BadInput(f"{path} holds no samples.")
    return table


def _labels(table: AnyTable, column: str | None, dataset: DatasetConfig, path: Path) -> dict[str, Any]:
    """The labels and the class names, as `Samples` takes them."""
    classes, values = given_classes(dataset), table.column(column) if column else []
    if classes is None and column and isinstance(table, ArrowTable):
        classes = table.class_names(column)
    if any(isinstance(value, list | dict) for value in values):
        log.warning("%s: the column %r is not one class for each sample, so there are no labels.", path, column)
    elif any(map(clean, values)):
        are_text = any(isinstance(value, str) for value in values)
        labels, classes = number_labels(values, classes, table.place)
        return {"labels": labels, "class_names": classes, "labels_are_text": are_text}
    elif values:
        log.warning("%s: the column %r is empty, so there are no labels.", path, column)
    return {"labels": None, "class_names": classes}


def _columns(table: AnyTable, used: Collection[str | None]) -> dict[str, Any]:
    """The other columns, and those that are stored in another form, as `Samples` takes them."""
    others: dict[str, Sequence[Any]] = {}
    if isinstance(table, ArrowTable):
        if left_out := table.binary.difference(used):
            log.info("The columns of bytes are not kept: %s.", columns.listed(sorted(left_out)))
        others = {name: table.column(name) for name in table.header if name not in (*used, *left_out)}
    else:
        for position, name in enumerate(table.header):
            is_nameless = not name or name in table.header[:position]
            if is_nameless or name not in used:
                values = table.column_at(position)
                if name or any(values):
                    others[f"{name or 'column'}_{position + 1}" if is_nameless else name] = values
    rest = {name: table.column(name) for name in used if name}
    return {"cells": other_columns(others, delimiter=table.delimiter), "table": rest}


def _strings(table: AnyTable, column: str) -> Sequence[str]:
    values = table.column(column)
    for row, value in enumerate(values):
        if not isinstance(value, str) or not value.strip():
            held = "nothing" if isinstance(value, str | None) else f"a {type(value).__name__}, not a string,"
            raise BadInput(f"{table.place(row)} has {held} under {column!r}. Fill it in, or remove the row.")
    return values


def _locate(root: Path, name: str) -> str:
    path = os.path.join(root, os.path.expanduser(name))
    if name.isascii() or os.path.exists(path):
        return path
    # macOS spells an accent in a file name as a character of its own, and Excel does not.
    spellings = (os.path.join(root, unicodedata.normalize(form, name)) for form in ("NFC", "NFD"))
    return next(filter(os.path.exists, spellings), path)
