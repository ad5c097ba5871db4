"""A table of picture paths or of texts, with or without labels."""

import os
import unicodedata
from pathlib import Path
from typing import Any

from hookrun.common.messages import log
from hookrun.common.schema import Config
from hookrun.common.textfiles import existing_path
from hookrun.data import columns
from hookrun.data.labels import clean, given_classes, number_labels
from hookrun.data.picturefiles import PictureFiles
from hookrun.data.pictures import SUFFIXES
from hookrun.data.samples import Samples, check_keys, dataset_path
from hookrun.data.tables import Table, read_table
from hookrun.data.text import Texts
from hookrun.errors import BadInput
from hookrun.models.loaded import LoadedModel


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
            f"{path} has no column of {'texts' if reads_text else 'picture paths'}, which {loaded.name} takes. Its "
            f"first row has {columns.listed(table.header)}. Name one with dataset.input_column=, "
            f"or add a header such as {usual[0]},label."
        )
    label_column = columns.find(table.header, columns.LABELS, dataset.label_column, "dataset.label_column", path)
    places = [f"{path}, line {line}" for line in table.lines]
    inputs = _strings(table, input_column, places)
    known: dict[str, Any] = {"labels": None, "class_names": given_classes(dataset), "places": places}
    if label_column is not None and any(map(clean, values := table.column(label_column))):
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
            f"None of the pictures in {path} exists: line {table.lines[0]} leads to {paths[0]}. "
            "Set dataset.root= to the folder that the paths start from."
        )
    if absent:  # said now, since the run may reach it only hours later
        log.warning("%d picture(s) do not exist, the first at %s: %s", len(absent), places[absent[0]], paths[absent[0]])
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
