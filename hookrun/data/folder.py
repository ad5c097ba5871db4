"""Samples that are files of their own: those under a folder, or those that a table lists."""

import os
import stat
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from io import BufferedReader
from pathlib import Path
from typing import Any

from hookrun.common.messages import log
from hookrun.common.records import Identity
from hookrun.common.schema import Config
from hookrun.data.labels import given_classes, number_names
from hookrun.data.media import ArrayFiles, Medium, Pictures
from hookrun.data.samples import TRIES, Samples, check_keys, dataset_path, file_digest
from hookrun.data.sounds import Sounds
from hookrun.data.videos import Videos
from hookrun.data.volumes import Volumes
from hookrun.errors import BadInput, UnreadableSample
from hookrun.models.caveats import collect_caveats, warn
from hookrun.models.loaded import LoadedModel, first_convolution
from hookrun.tensors.batch import Sample

MEDIA: tuple[type[Medium], ...] = (Pictures, Sounds, Volumes, Videos, ArrayFiles)
SUFFIXES = tuple(suffix for medium in MEDIA for suffix in medium.suffixes)

# By the dimensions of a model's first convolution.
_HINTED: dict[int, list[type[Medium]]] = {1: [Sounds], 3: [Volumes, Videos]}
_CLUTTER = ("__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN")


def open_folder(config: Config, loaded: LoadedModel) -> Samples:
    check_keys(config.dataset, "a folder", "path", "classes")
    path = dataset_path(config.dataset, "folder")
    root, ids = (path, list_files(path)) if path.is_dir() else (path.parent, [path.name])
    if not ids or not ids[0].lower().endswith(SUFFIXES):
        raise BadInput(
            f"There are no pictures, sounds, volumes, videos or arrays (.jpg, .png, .wav, .nii.gz, .mp4, .npy, ...) in "
            f"{path}. For a table or a text, point dataset.path at the file itself."
        )
    medium = _medium(ids, loaded)
    if len(kept := [name for name in ids if name.lower().endswith(medium.suffixes)]) < len(ids):
        if medium.holds != loaded.input_spec.takes and medium is not Pictures:
            other = next(name for name in ids if not name.lower().endswith(medium.suffixes))
            detail = f"{path}: the {medium.holds} are read, and not {len(ids) - len(kept):,} file(s) such as {other}."
            warn("input_assumed", detail, "List the files that you mean in a table.")
        ids = kept
    paths = [os.path.join(root, name) for name in ids]
    labels, names = _classes(config, ids, paths)
    provenance = {"kind": "folder", "path": str(path)}
    return Files(
        config, loaded, paths, provenance, ids=ids, labels=labels, class_names=names, labels_are_text=bool(labels)
    )


def _medium(names: Sequence[str], loaded: LoadedModel) -> type[Medium]:
    """Among several kinds of file, that which the model takes. Pictures, where nothing tells."""
    dimensions = len(getattr(first_convolution(loaded.module), "kernel_size", ()))
    liked = [medium for medium in MEDIA if medium.holds == loaded.input_spec.takes] + _HINTED.get(dimensions, [])
    present = (medium for medium in (*liked, *MEDIA) if any(name.lower().endswith(medium.suffixes) for name in names))
    return next(present, Pictures)  # which are known by their content too


def list_files(root: Path) -> list[str]:
    """The sorted relative paths of the samples under `root`. Links are followed, except back into themselves."""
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


class Files(Samples):
    """Pictures, sounds, volumes, videos or arrays, by their names' suffixes."""

    thread_safe = True

    def __init__(
        self,
        config: Config,
        loaded: LoadedModel,
        paths: Sequence[str],
        provenance: dict[str, Any],
        *,
        places: Sequence[str] | None = None,
        locate: Callable[[str], str] = str,
        **known: Any,
    ) -> None:
        """`places` are the rows of the table that listed the files, if one did. `locate` finds a path in it."""
        super().__init__(config, loaded, len(paths), provenance, **known)
        self._paths, self._places, self._locate = paths[: len(self)], places, locate
        self._medium = medium = self._kind(paths, loaded)(config, loaded, self._feeder)
        self.holds, self.preprocess_keys = medium.holds, medium.keys
        with collect_caveats(quiet=True):
            medium.settle(self._readable(paths[:TRIES]), loaded.module)
        self.provenance |= {"preprocessing": medium.settings} if medium.settings else {}

    def _kind(self, paths: Sequence[str], loaded: LoadedModel) -> type[Medium]:
        return _medium(paths, loaded)

    def _readable(self, paths: Sequence[str]) -> Iterator[Any]:
        for path in filter(os.path.isfile, paths):
            with suppress(Exception):
                yield self._medium.decode(path)

    def where(self, index: int) -> str:
        return self._places[index] if self._places else self._paths[index]

    def identify(self, index: int) -> Identity:
        if self.holds == "tensors" and self.labels is None:  # the file may hold its own label
            return super().identify(index)
        try:
            with _open(self._paths[index]) as file:
                return self._id(index), self._label(index), file_digest(file)
        except (OSError, ValueError):
            return self._id(index), self._label(index), ""

    def _load(self, index: int) -> Sample:
        return self._read(index, self._paths[index])

    def _partner(self, index: int, column: str) -> Sample:
        name = str(self._column(column).values[index] or "").strip().replace("\\", "/")
        if not name:
            raise UnreadableSample(self._id(index), f"{self.where(index)} has nothing under {column!r}")
        return self._read(index, self._locate(name))

    def _read(self, index: int, path: str) -> Sample:
        sample, content = self._decoded(index, path)
        return self._feeder.fill(sample, self._medium.prepare(content, sample), self.where(index))

    def _decoded(self, index: int, path: str) -> tuple[Sample, Any]:
        try:
            with _open(path) as file:
                content = self._medium.decode(path)
                digest = file_digest(file)
        except MemoryError:
            raise
        except Exception as error:  # decoders raise all kinds
            reason = f"there is no file {path}" if isinstance(error, FileNotFoundError) else str(error)
            listed = f" ({self._places[index]})" if self._places else ""
            raise UnreadableSample(self._id(index), f"{reason.rstrip('.') or type(error).__name__}{listed}") from error
        return self._blank(index, digest), content

    def _extent(self) -> tuple[int, object]:
        sizes = [_size(path) for path in self._paths]
        return sum(sizes), sizes


def _open(path: str) -> BufferedReader:
    if not stat.S_ISREG(os.stat(path).st_mode):  # opening a pipe would wait for ever
        raise ValueError("it is not a regular file")
    return open(path, "rb")


def _size(path: str) -> int:
    try:
        return os.stat(path).st_size
    except (OSError, ValueError):
        return 0
