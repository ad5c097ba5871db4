"""The pictures under a folder."""

import os
import unicodedata
from collections.abc import Iterator
from pathlib import Path

from hookrun.common.messages import log
from hookrun.common.schema import Config
from hookrun.data.labels import given_classes, number_names
from hookrun.data.picturefiles import PictureFiles
from hookrun.data.pictures import SUFFIXES
from hookrun.data.samples import Samples, check_keys, dataset_path
from hookrun.errors import BadInput
from hookrun.models.loaded import LoadedModel

_CLUTTER = ("__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN")


def open_folder(config: Config, loaded: LoadedModel) -> Samples:
    check_keys(config.dataset, "a folder", "path", "classes")
    path = dataset_path(config.dataset, "folder")
    root, ids = (path, list_pictures(path)) if path.is_dir() else (path.parent, [path.name])
    if not ids or not ids[0].lower().endswith(SUFFIXES):
        raise BadInput(
            f"There are no pictures ({', '.join(SUFFIXES[:2] + SUFFIXES[4:9])}, ...) in {path}. "
            "For a table, a text or arrays, point dataset.path at the file itself."
        )
    paths = [os.path.join(root, name) for name in ids]
    labels, names = _classes(config, ids, paths)
    provenance = {"kind": "folder", "path": str(path)}
    return PictureFiles(config, loaded, paths, provenance, ids=ids, labels=labels, class_names=names)


def list_pictures(root: Path) -> list[str]:
    """The relative paths of the pictures under `root`, sorted. Links are followed, except back into themselves."""
    try:
        return sorted(_walk(str(root), "", frozenset()))
    except OSError as error:
        raise BadInput(f"Cannot list {error.filename}: {error.strerror}.") from error


def _walk(folder: str, prefix: str, ancestors: frozenset[str]) -> Iterator[str]:
    real = os.path.realpath(folder)
    if real in ancestors:
        return
    with os.scandir(folder) as listing:
        entries = [entry for entry in listing if not entry.name.startswith(".") and entry.name not in _CLUTTER]
    for entry in entries:
        if os.path.isdir(entry.path) if entry.is_symlink() else entry.is_dir():
            yield from _walk(entry.path, f"{prefix}{entry.name}/", ancestors | {real})
        elif entry.name.lower().endswith(SUFFIXES):
            yield prefix + entry.name


def _classes(config: Config, ids: list[str], paths: list[str]) -> tuple[list[int] | None, list[str] | None]:
    classes = given_classes(config.dataset)
    loose = [name for name in ids if "/" not in name]
    if not loose:
        folders = [unicodedata.normalize("NFC", name.partition("/")[0]) for name in ids]
        return number_names(folders, classes, paths.__getitem__)
    if len(loose) < len(ids):
        log.warning(
            "%r is in no subfolder, so the subfolders are not taken for classes and there are no labels.", loose[0]
        )
    return None, classes
