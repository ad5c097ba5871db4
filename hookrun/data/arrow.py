"""Tables in Parquet and Arrow files, and in folders of them. A column is read a few rows at a time."""

import json
import re
import threading
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple

from hookrun.common.messages import did_you_mean, log, some
from hookrun.common.textfiles import ARROW_SUFFIXES
from hookrun.errors import BadInput

PARQUET = (".parquet", ".pq")
_SAVED_DATASET, _SAVED_SPLITS = "state.json", "dataset_dict.json"  # as the `datasets` library writes them
_SPLIT = re.compile(r"(?<![a-z])(train|test|validation|valid|val|dev)(?![a-z])")
_ROWS_AT_ONCE = 256


class _Piece(NamedTuple):
    """Rows that can be read without those before them."""

    file: Path
    first: int  # its first row in the file
    rows: int
    read: Callable[[str], Iterator[Any]]  # a column, as arrays of a few rows


def is_saved_dataset(folder: Path) -> bool:
    return (folder / _SAVED_SPLITS).is_file() or all(
        (folder / n).is_file() for n in (_SAVED_DATASET, "dataset_info.json")
    )


def files_in(folder: Path) -> list[Path]:
    return sorted(file for file in folder.glob("[!._]*") if file.suffix.lower() in ARROW_SUFFIXES)


class ArrowTable:
    """The rows of one file, or of a folder's files one after the other."""

    delimiter = ""

    def __init__(self, path: Path, split: str | None) -> None:
        try:
            import pyarrow
        except ImportError:
            raise BadInput(f"Reading {path} needs pyarrow: pip install pyarrow") from None
        files = _files(path, split)
        schemas, self._pieces = list[Any](), list[_Piece]()
        for file in files:
            with _reading(file):
                schema, pieces = (_open_parquet if file.suffix.lower() in PARQUET else _open_arrow)(file)
            if schemas and sorted(schema.names) != sorted(schemas[0].names):
                raise BadInput(f"{file} has other columns than {files[0].name}. Point dataset.path at one of them.")
            schemas.append(schema)
            self._pieces += [piece for piece in pieces if piece.rows]
        self._starts = [0, *accumulate(piece.rows for piece in self._pieces)]
        self.size = sum(file.stat().st_size for file in files)
        self.header: list[str] = [name for name in schemas[0].names if not name.startswith("__index_level_")]
        self._features = _features(schemas[0].metadata or {})

        def holds_bytes(kind: Any) -> bool:
            inner = (kind.field(number).type for number in range(kind.num_fields))
            return "binary" in str(kind) if not pyarrow.types.is_nested(kind) else any(map(holds_bytes, inner))

        self.binary = {field.name for field in schemas[0] if holds_bytes(field.type)}

    def __len__(self) -> int:
        return self._starts[-1]

    def column(self, name: str) -> Sequence[Any]:
        return _Column(name, self._pieces, self._starts)

    def place(self, row: int) -> str:
        number = bisect_right(self._starts, row) - 1
        piece = self._pieces[number]
        return f"{piece.file}, row {piece.first + row - self._starts[number]}"

    def class_names(self, column: str) -> list[str] | None:
        """The names that `datasets` keeps for a column of class numbers."""
        feature = self._features.get(column)
        names = feature.get("names") if isinstance(feature, dict) else None
        return [str(name) for name in names] if isinstance(names, list) else None


class _Column(Sequence[Any]):
    """Quick when it is read in order. A step far back starts the piece again."""

    def __init__(self, name: str, pieces: Sequence[_Piece], starts: Sequence[int]) -> None:
        self._name, self._pieces, self._starts = name, pieces, starts
        self._lock = threading.Lock()
        self._coming: Iterator[Any] = iter(())
        self._piece, self._next = -1, 0
        self._held: list[tuple[int, list[Any]]] = []  # the latest rows, each list with the number of its first

    def __len__(self) -> int:
        return self._starts[-1]

    def __iter__(self) -> Iterator[Any]:
        for piece in self._pieces:
            with _reading(piece.file):
                for array in piece.read(self._name):
                    yield from array.to_pylist()

    def __getitem__(self, row: Any) -> Any:
        if not 0 <= row < len(self):
            raise IndexError(row)
        with self._lock:
            for start, values in self._held:
                if start <= row < start + len(values):
                    return values[row - start]
            number = bisect_right(self._starts, row) - 1
            with _reading(self._pieces[number].file):
                if number != self._piece or row < self._next:
                    self._coming, self._next = self._pieces[number].read(self._name), self._starts[number]
                self._piece = -1  # if reading fails, it starts again
                while self._next <= row:
                    array = next(self._coming)
                    start, self._next = self._next, self._next + len(array)
                self._piece, self._held = number, [(start, array.to_pylist()), *self._held[:7]]
            return self._held[0][1][row - start]


@contextmanager
def _reading(file: Path) -> Iterator[None]:
    import pyarrow

    try:
        yield
    except (pyarrow.ArrowException, OSError, ValueError, KeyError, StopIteration) as error:
        kind = "Parquet" if file.suffix.lower() in PARQUET else "Arrow"
        raise BadInput(f"{file} cannot be read as {kind}: {' '.join(str(error).split())[:200]}") from error


def _open_parquet(file: Path) -> tuple[Any, list[_Piece]]:
    from pyarrow import parquet

    with parquet.ParquetFile(file) as opened:
        metadata, schema = opened.metadata, opened.schema_arrow

    def read(group: int, name: str) -> Iterator[Any]:
        with parquet.ParquetFile(file, metadata=metadata, buffer_size=1 << 20, pre_buffer=False) as opened:
            for batch in opened.iter_batches(_ROWS_AT_ONCE, [group], [name], use_threads=False):
                yield batch.column(name)

    counts = [metadata.row_group(group).num_rows for group in range(metadata.num_row_groups)]
    firsts = accumulate(counts, initial=0)
    return schema, [_Piece(file, next(firsts), rows, partial(read, group)) for group, rows in enumerate(counts)]


def _open_arrow(file: Path) -> tuple[Any, list[_Piece]]:
    """Arrow has a format for files and one for streams, which `datasets` uses. Both are mapped into memory."""
    import pyarrow

    def batches(source: Any) -> Any:
        if not is_file:
            return iter(pyarrow.ipc.open_stream(source))
        reader = pyarrow.ipc.open_file(source)
        return map(reader.get_batch, range(reader.num_record_batches))

    def read(name: str) -> Iterator[Any]:
        for batch in batches(pyarrow.memory_map(str(file))):
            array = batch.column(name)
            yield from (array.slice(start, _ROWS_AT_ONCE) for start in range(0, len(array), _ROWS_AT_ONCE))

    with pyarrow.memory_map(str(file)) as source:
        is_file = source.read(6) == b"ARROW1"
        source.seek(0)
        schema = (pyarrow.ipc.open_file if is_file else pyarrow.ipc.open_stream)(source).schema
        source.seek(0)
        return schema, [_Piece(file, 0, sum(map(len, batches(source))), read)]


def _features(metadata: dict[bytes, bytes]) -> dict[str, Any]:
    try:
        return dict(json.loads(metadata[b"huggingface"])["info"]["features"])
    except (KeyError, TypeError, ValueError):
        return {}


def _files(path: Path, split: str | None) -> list[Path]:
    if (path / _SAVED_SPLITS).is_file():
        splits = _listed(path / _SAVED_SPLITS, lambda saved: saved["splits"])
        return _files(path / _chosen(splits, split, path), None)
    if is_saved_dataset(path):
        names = _listed(path / _SAVED_DATASET, lambda saved: [file["filename"] for file in saved["_data_files"]])
        files = [path / name for name in names]
    else:
        files = files_in(path) if path.is_dir() else [path]
        named = {file: found[0] if (found := _SPLIT.search(file.stem.lower())) else file.stem for file in files}
        if path.is_dir() and any(_SPLIT.fullmatch(name) for name in named.values()):
            chosen = _chosen(list(dict.fromkeys(named.values())), split, path)
            return [file for file in files if named[file] == chosen]
    if split is not None:
        raise BadInput(f"{path} has no splits. Remove dataset.split, or choose rows with dataset.where=.")
    if not files:
        raise BadInput(f"There are no .parquet or .arrow files in {path}. Point dataset.path at the table.")
    return files


def _listed(file: Path, take: Callable[[Any], Any]) -> list[str]:
    try:
        return [str(name) for name in take(json.loads(file.read_bytes()))]
    except (OSError, KeyError, TypeError, ValueError) as error:
        raise BadInput(f"{file} is not as the datasets library writes it. Save the dataset again.") from error


def _chosen(splits: list[str], split: str | None, path: Path) -> str:
    if split is None and len(splits) == 1:
        log.info("%s has one split, %s.", path, splits[0])
        return splits[0]
    if split is None or split not in splits:
        lacks = "" if split is None else f", and no {split!r}"
        hint = did_you_mean(split or "", splits)
        raise BadInput(f"{path} has the splits {some(splits)}{lacks}.{hint} Choose one with dataset.split=.")
    return split
