"""A segment: a few seconds of results, as a file of raw arrays and an index that commits it."""

import math
import time
import uuid
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import astuple, dataclass, field, replace
from itertools import accumulate, groupby, islice, pairwise
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from numpy.typing import NDArray

from hookrun.common.causes import Finding
from hookrun.common.records import MASKS, Chunk, Column, Findings, Identity, Key
from hookrun.store.disk import load_json, save_json, write_at
from hookrun.store.summaries import Summary, is_summarised, sketch

TEXT = "|O"
# Attributes of a packed array: the sequence that its rows follow, and where that axis lay, unless it was the first.
PACKED, TOKEN_AXIS = "packed", "token_axis"
GZIP_LEVEL = 1  # on floats, higher levels cost time and gain about one percent
ID, LABEL, DIGEST = (Key("", 0, name, "samples") for name in ("id", "label", "digest"))


@dataclass
class Block:
    """The rows of one array for consecutive samples of a segment, all of one shape and type."""

    start: int  # the first one's place among the segment's samples
    count: int
    shape: list[int]  # of a row
    dtype: str
    axes: list[str]
    attrs: dict[str, Any]
    sizes: list[list[int]] | None = None
    values: list[Any] | None = None  # text and labels lie in the index, which outlives the data file
    offset: int = 0
    packed: list[int] | None = None  # the length of each row, where they are compressed
    checksums: list[int] = field(default_factory=list)
    nonzero: bool = False
    not_finite: int = 0
    counts: list[int] | None = None  # in a packed array a row is a token, and each sample has this many

    @property
    def rows(self) -> int:
        return self.count if self.counts is None else sum(self.counts)

    @property
    def row_bytes(self) -> int:
        return math.prod(self.shape) * np.dtype(self.dtype).itemsize

    @property
    def stored_bytes(self) -> int:
        if self.values is not None:
            return 0
        return self.rows * self.row_bytes if self.packed is None else sum(self.packed)

    def packed_rows(self, data: BinaryIO) -> Iterator[bytes]:
        data.seek(self.offset)
        return map(data.read, self.packed or ())

    def read_sample(self, data: BinaryIO, place: int) -> NDArray[Any]:
        """As `Column.row` gives it. `place` counts the segment's samples."""
        return next(islice(by_sample(self.read(data), self.counts), place - self.start, None))

    def read(self, data: BinaryIO) -> NDArray[Any]:
        if self.values is not None:
            return np.array(self.values, self.dtype).reshape(self.rows, *self.shape)
        if self.packed is None:
            data.seek(self.offset)
            raw = data.read(self.stored_bytes)
        else:
            raw = b"".join(_unpack(row, np.dtype(self.dtype).itemsize) for row in self.packed_rows(data))
        return np.frombuffer(raw, self.dtype).reshape(self.rows, *self.shape)


@dataclass
class Segment:
    path: Path  # of the index
    indices: list[int] = field(default_factory=list)
    blocks: dict[Key, list[Block]] = field(default_factory=dict)
    findings: Findings = field(default_factory=dict)
    unreadable: dict[int, tuple[str, str]] = field(default_factory=dict)
    summaries: dict[Key, dict[str, Block]] = field(default_factory=dict)  # each one's arrays, as blocks of one row
    audited: dict[int, float] = field(default_factory=dict)

    @property
    def data_path(self) -> Path:
        return self.path.with_name(f"{self.path.name.partition('.')[0]}.data")

    @classmethod
    def load(cls, path: Path) -> "Segment | None":
        saved = load_json(path)
        if saved is None:
            return None
        blocks = {Key(*key): [Block(**block) for block in found] for key, found in saved["blocks"]}
        unreadable = {index: (name, reason) for index, (name, reason) in saved["unreadable"]}
        segment = cls(path, saved["indices"], blocks, findings_from_json(saved["findings"]), unreadable)
        segment.audited = dict(saved.get("audited", ()))
        for key, found in saved.get("summaries", ()):
            segment.summaries[Key(*key)] = {name: Block(**block) for name, block in found.items()}
        return segment

    def save(self) -> None:
        saved = {
            "indices": self.indices,
            "blocks": [(key, [vars(block) for block in found]) for key, found in self.blocks.items()],
            "summaries": [(key, {n: vars(b) for n, b in found.items()}) for key, found in self.summaries.items()],
            "findings": findings_to_json(self.findings),
            "unreadable": list(self.unreadable.items()),
            "audited": list(self.audited.items()),
        }
        save_json(self.path, saved, durable=False)

    def delete(self) -> None:
        self.path.unlink(missing_ok=True)
        self.data_path.unlink(missing_ok=True)

    def identities(self) -> list[Identity]:
        columns: dict[Key, list[Any]] = {key: [None] * len(self.indices) for key in (ID, LABEL, DIGEST)}
        for key, column in columns.items():
            for block in self.blocks.get(key, ()):
                column[block.start : block.start + block.count] = block.values or ()
        return list(zip(columns[ID], columns[LABEL], columns[DIGEST], strict=True))

    def read_summaries(self) -> Iterator[tuple[Key, Summary]]:
        """They number the samples by their places in `indices`."""
        for key, found in self.summaries.items():
            with self.data_path.open("rb") as data:
                arrays = {name: block.read(data)[0] for name, block in found.items()}
            yield key, Summary(found["samples"].attrs, **arrays)

    def is_intact(self, read_all: bool) -> bool:
        blocks = [block for found in self.blocks.values() for block in found if block.values is None]
        blocks += [block for found in self.summaries.values() for block in found.values()]
        try:
            if self.data_path.stat().st_size != sum(block.stored_bytes for block in blocks):
                return False
            with self.data_path.open("rb") as data:
                return not read_all or all(checksums(b.read(data), b.counts) == b.checksums for b in blocks)
        except (FileNotFoundError, zlib.error):
            return False


class _Piece(NamedTuple):
    """A column of one chunk, as it is stored."""

    start: int
    samples: int
    column: Column
    counts: list[int] | None


class OpenSegment:
    """A segment that is being written. Until `commit`, nothing counts it."""

    def __init__(self, folder: Path, compressed: Callable[[Key], bool], caution: int) -> None:
        self._name = f"{time.time_ns():020}-{uuid.uuid4().hex[:8]}{'!' * caution}"
        self._segment = Segment(folder / self._name)
        self._data = self._segment.data_path.open("xb", buffering=0)
        self._compressed = compressed
        self._summaries: dict[Key, Summary] = {}
        self.size = 0

    @property
    def samples(self) -> int:
        return len(self._segment.indices) + len(self._segment.unreadable)

    def append(self, chunks: Sequence[Chunk]) -> None:
        """Small chunks cost little when they come together: their rows are joined into one block."""
        segment = self._segment
        pieces: dict[Key, list[_Piece]] = {}
        for chunk in chunks:
            for key, column in chunk.columns.items():
                if is_summarised(key):
                    self._summaries[key] = Summary.of(column, chunk.indices).merged(self._summaries.get(key))
                    column = Column(sketch(column.values))
                if len(column.values):
                    pieces.setdefault(key, []).extend(_pieces(len(segment.indices), column))
            segment.indices += chunk.indices
            segment.unreadable.update(chunk.unreadable)
            segment.audited.update(chunk.audited)
            add_findings(segment.findings, chunk.findings)
        for key, found in pieces.items():
            segment.blocks.setdefault(key, []).extend(self._write(key, run) for run in _joinable(found))

    def _write(self, key: Key, pieces: list[_Piece]) -> Block:
        columns = [piece.column for piece in pieces]
        first, count = columns[0], sum(piece.samples for piece in pieces)
        values = np.concatenate([column.values for column in columns]) if columns[1:] else first.values
        is_text = values.dtype.kind in "OU"
        dtype = TEXT if is_text else values.dtype.str
        block = Block(pieces[0].start, count, list(values.shape[1:]), dtype, list(first.axes), first.attrs)
        if pieces[0].counts is not None:
            block.counts = [tokens for piece in pieces for tokens in piece.counts or ()]
        if first.sizes is not None:
            block.sizes = [row for column in columns if column.sizes is not None for row in column.sizes.tolist()]
        if is_text or key == LABEL:
            block.values = values.tolist()
            return block
        rows = as_rows(values)
        block.offset, block.checksums = self.size, checksums(rows, block.counts)
        block.nonzero = bool(rows[:1].any() or rows.any())
        if rows.dtype.kind in "fc" and not (finite := np.isfinite(rows).all(axis=1)).all():
            block.not_finite = sum(not each.all() for each in by_sample(finite, block.counts))
        data: Any = rows
        if self._compressed(key):
            packed = [pack(row) for row in rows]
            block.packed, data = [len(row) for row in packed], b"".join(packed)
        write_at(self._data.fileno(), data, self.size)
        self.size += block.stored_bytes
        return block

    def commit(self) -> None:
        segment = self._segment
        places = {index: place for place, index in enumerate(segment.indices)}
        with self._data:
            for key, summary in self._summaries.items():
                segment.summaries[key] = {
                    name: self._write(key, _pieces(0, Column(values[None], attrs=summary.attrs)))
                    for name, values in summary.renumbered(places).arrays.items()
                }
        segment.path = segment.path.with_name(f"{self._name}.{self.samples}.index")
        segment.save()

    def abandon(self) -> None:
        self._data.close()
        self._segment.delete()


def samples_in(index: Path) -> int:
    """How many samples a segment accounts for, from its index's name alone."""
    return int(index.name.split(".")[1])


def caution_of(index: Path) -> int:
    """The level of caution under which a segment was computed, from its index's name alone."""
    return index.name.count("!")


def _pieces(start: int, column: Column) -> list[_Piece]:
    if column.places is not None:
        rows = zip(column.places, column.values, strict=True)
        return [_Piece(start + place, 1, replace(column, values=row[None]), None) for place, row in rows]
    if column.packing is None:
        return [_Piece(start, len(column.values), column, None)]
    sequence, axis, real = column.packing
    values = np.moveaxis(column.values, axis + 1, 1)[real]
    axes = column.axes[:axis] + column.axes[axis + 1 :]
    sizes = None if column.sizes is None else np.delete(column.sizes, axis, 1)
    sizes = None if sizes is None or (sizes == values.shape[1:]).all() else sizes
    attrs = (
        {name: value for name, value in column.attrs.items() if name != MASKS}
        | {PACKED: sequence}
        | ({TOKEN_AXIS: axis} if axis else {})
    )
    return [_Piece(start, len(real), Column(values, axes, sizes, attrs), real.sum(1).tolist())]


def _joinable(pieces: list[_Piece]) -> Iterator[list[_Piece]]:
    """The runs of pieces that follow on from each other and have one form."""
    forms, before = [], 0
    for start, samples, column, _ in pieces:
        forms.append((start - before, column.values.shape[1:], column.values.dtype, column.sizes is None, column.attrs))
        before += samples
    for _, numbers in groupby(range(len(pieces)), forms.__getitem__):
        yield [pieces[number] for number in numbers]


def as_rows(values: NDArray[Any]) -> NDArray[Any]:
    return np.ascontiguousarray(values).reshape(len(values), math.prod(values.shape[1:]))


def by_sample(values: NDArray[Any], counts: Sequence[int] | NDArray[Any] | None) -> Iterable[NDArray[Any]]:
    """Each sample's row, or in a packed array its rows."""
    return values if counts is None else (values[a:b] for a, b in pairwise(accumulate(counts, initial=0)))


def checksums(values: NDArray[Any], counts: Sequence[int] | NDArray[Any] | None = None) -> list[int]:
    """One for each sample."""
    return [zlib.crc32(rows.data) if rows.size else 0 for rows in by_sample(as_rows(values), counts)]


def pack(row: NDArray[Any]) -> bytes:
    """What HDF5's shuffle and gzip filters make of a row, so that the merge has only to copy it."""
    return zlib.compress(np.frombuffer(row, np.uint8).reshape(-1, row.itemsize).T.tobytes(), GZIP_LEVEL)


def _unpack(packed: bytes, itemsize: int) -> bytes:
    return np.frombuffer(zlib.decompress(packed), np.uint8).reshape(itemsize, -1).T.tobytes()


def findings_to_json(findings: Findings) -> list[Any]:
    return [(key, [astuple(finding) for finding in found]) for key, found in findings.items()]


def findings_from_json(saved: list[Any]) -> Findings:
    return {Key(*key): [Finding(*finding) for finding in found] for key, found in saved}


def add_findings(known: Findings, new: Findings) -> None:
    """One finding a cause is kept, so that a long run's findings do not grow."""
    for key, found in new.items():
        kept = known.setdefault(key, [])
        for finding in found:
            if not any((other.cause, other.skips) == (finding.cause, finding.skips) for other in kept):
                kept.append(finding)
