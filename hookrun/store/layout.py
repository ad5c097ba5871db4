"""The final shape and type of each array of a pass, found from its segments' indexes."""

import math
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from hookrun.common.causes import Tally
from hookrun.common.records import INDEX_GROUPS, MASKS, SEQUENCE_AXES, Findings, Key
from hookrun.errors import RunFailed
from hookrun.store.scatter import ranges
from hookrun.store.segments import PACKED, TEXT, Block, Segment, add_findings
from hookrun.store.summaries import Summary, is_summarised
from hookrun.store.work import PassFolder
from hookrun.store.writer import compression_rule

_MASK, _DECODER_MASK = (Key("", 0, name, "samples") for name in ("mask", "decoder_mask"))
_OF_THE_OUTPUT = ("prediction", "confidence", "predicted_token")
_PADDING_BYTES = 16 << 20


@dataclass
class ArrayLayout:
    dtype: np.dtype[Any]
    shape: list[int]  # of a row
    smallest: list[int]  # each axis's least real size
    axes: list[str]
    attrs: dict[str, Any]
    compressed: bool
    tally: Tally = field(default_factory=Tally)
    presence: int = 0  # a hash of the samples that it exists for
    rows: int = 0
    partial: bool = False
    has_sizes: bool = False  # `<name>_shape` is stored
    written_bytes: int = 0  # by h5py, where the rest is copied in raw
    starts: NDArray[np.int64] | None = None  # in a packed array: each sample's first row, and the end of the last
    names_samples: bool = False  # its values are the samples' rows in the file, which only the merge knows

    @property
    def sequence(self) -> str | None:
        """What the rows of a packed array are, such as `token`."""
        return self.attrs.get(PACKED)

    def counts(self, samples: NDArray[np.int64]) -> NDArray[np.int64] | None:
        """How many rows each of these samples has, if the array is packed."""
        return None if self.starts is None else self.starts[samples + 1] - self.starts[samples]

    def rows_of(self, samples: NDArray[np.int64]) -> NDArray[np.int64]:
        if self.starts is None or (counts := self.counts(samples)) is None:
            return samples
        return ranges(self.starts[samples], counts)

    @property
    def is_text(self) -> bool:
        return self.dtype.str == TEXT

    @property
    def row_bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def widen(self, block: Block, indices: list[int]) -> None:
        rank = max(len(self.shape), len(block.shape))
        if len(block.shape) > len(self.shape):
            self.axes = block.axes
        smallest = np.min(block.sizes, axis=0).tolist() if block.sizes else block.shape
        self.shape = list(map(max, _ranked(self.shape, rank), _ranked(block.shape, rank)))
        self.smallest = list(map(min, _ranked(self.smallest, rank), _ranked(smallest, rank)))
        self.dtype = np.result_type(self.dtype, block.dtype)
        # Pictures of different sizes have no one `input_size` or `grid`.
        self.attrs = {name: value for name, value in self.attrs.items() if block.attrs.get(name) == value}
        self.has_sizes |= block.sizes is not None
        self.tally.fired += block.count
        self.tally.nonzero |= block.nonzero
        self.tally.not_finite += block.not_finite
        self.presence = zlib.crc32(np.array(indices, np.int64).tobytes(), self.presence)

    def matches(self, block: Block) -> bool:
        """Whether the block's bytes are the final ones."""
        is_alike = block.dtype == self.dtype.str and block.shape == self.shape
        return block.values is None and is_alike and not self.names_samples

    def fit(
        self, block: Block | None, samples: NDArray[np.int64], data: BinaryIO
    ) -> Iterator[tuple[NDArray[np.int64], NDArray[Any]]]:
        """A few samples at a time, with their rows in the final form: padded, or blank where there is no block."""
        values, counts, done = None if block is None else block.read(data), self.counts(samples), 0
        if self.names_samples:
            values = np.repeat(samples, 1 if counts is None else counts)
        blank = "" if self.is_text else np.nan if values is None and self.partial else 0
        step = max(1, _PADDING_BYTES // (self.row_bytes * (1 if counts is None else int(counts.max())) + 1))
        for start in range(0, len(samples), step):
            some = samples[start : start + step]
            rows = len(some) if counts is None else int(counts[start : start + step].sum())
            fitted = np.full((rows, *self.shape), blank, self.dtype)
            if values is not None:
                shape = _ranked(list(values.shape[1:]), len(self.shape))
                fitted[tuple(map(slice, (rows, *shape)))] = values[done : done + rows].reshape(rows, *shape)
            done += rows
            yield some, fitted

    def real_sizes(self, block: Block | None, count: int) -> NDArray[np.int64]:
        rank = len(self.shape)
        if block is None:
            return np.zeros((count, rank), np.int64)
        return np.array([_ranked(size, rank) for size in block.sizes or [block.shape] * count], np.int64)


class PassLayout:
    def __init__(self, folder: PassFolder) -> None:
        self.folder, self.record = folder, folder.load_record()
        self._is_compressed = compression_rule(self.record)
        self.arrays: dict[Key, ArrayLayout] = {}
        self.findings: Findings = {}
        add_findings(self.findings, self.record.findings)
        self._counts: dict[str, NDArray[np.int64]] = {}  # each sample's rows in the packed arrays, by their sequence
        self._previewed: set[int] = set()
        self._is_summarised = False
        stored = np.zeros(self.record.samples, bool)
        unreadable: dict[int, tuple[str, str]] = {}
        audited: dict[int, float] = {}
        for segment in folder.segments():
            stored[segment.indices] = True
            unreadable.update(segment.unreadable)
            audited.update(segment.audited)
            add_findings(self.findings, segment.findings)
            self._is_summarised |= bool(segment.summaries)
            for key, blocks in segment.blocks.items():
                for block in () if is_summarised(key) else blocks:
                    self._add(key, block, segment.indices[block.start : block.start + block.count])
        self.unreadable = {index: unreadable[index] for index in sorted(unreadable) if not stored[index]}
        self.rows = int(stored.sum())
        self.audit = {"samples": len(audited), "largest_error": max(audited.values(), default=0.0)}
        # After the model's code was edited, a pass that had predictions may stop early, or the other way round.
        for key in [key for key in self.arrays if key.group == "samples" and key.name in _OF_THE_OUTPUT]:
            if self.arrays[key].tally.fired < self.rows:
                del self.arrays[key]
        self._left_out = np.array(list(self.unreadable), np.int64)
        self.preview_rows = self._rows_of(sorted(self._previewed))
        self.starts = {name: np.append(0, counts[stored].cumsum()) for name, counts in self._counts.items()}
        for key, array in self.arrays.items():
            self._settle(key, array)
        if self.starts and not any(self._needs_mask(key, array) for key, array in self.arrays.items()):
            self.arrays = {key: array for key, array in self.arrays.items() if key not in (_MASK, _DECODER_MASK)}
        # The dry runs' order, which does not depend on which shard finished first.
        self.arrays = {key: self.arrays[key] for key in (*self.record.row_bytes, *self.arrays) if key in self.arrays}

    @cached_property
    def summaries(self) -> dict[Key, Summary]:
        """Those of all segments, merged. They can be read until the merge starts to free the segments."""
        merged: dict[Key, Summary] = {}
        for segment in self.folder.segments() if self._is_summarised else ():
            rows = self._rows_of(segment.indices).tolist()
            for key, summary in segment.read_summaries():
                merged[key] = summary.renumbered(rows).merged(merged.get(key))
        return {key: merged[key] for key in (*self.record.row_bytes, *merged) if key in merged}

    def _add(self, key: Key, block: Block, indices: list[int]) -> None:
        if key not in self.arrays:
            self.arrays[key] = ArrayLayout(
                np.dtype(block.dtype),
                block.shape,
                block.shape,
                block.axes,
                block.attrs,
                self._is_compressed(key),
            )
        array = self.arrays[key]
        is_alike = block.attrs.get(PACKED) == array.sequence
        array.widen(block, indices)
        if key.group == "previews":
            self._previewed.update(indices)
        if array.sequence and block.counts is not None:
            if array.sequence not in self._counts:
                self._counts[array.sequence] = np.full(self.record.samples, -1)
            counts = self._counts[array.sequence]
            is_alike &= bool(((counts[indices] < 0) | (counts[indices] == block.counts)).all())
            counts[indices] = block.counts
        if not is_alike:
            raise RunFailed(
                f"The {key.name} of {key.layer} is not over the tokens for every sample. Use layout=padded."
            )
        if array.is_text:
            array.written_bytes += 4 * len(str(block.values).encode())
        elif array.compressed:
            array.written_bytes += block.stored_bytes

    def _settle(self, key: Key, array: ArrayLayout) -> None:
        is_preview = key.group == "previews"
        array.rows = len(self.preview_rows) if is_preview else self.rows
        if array.sequence:
            array.starts = self.starts[array.sequence]
            array.rows, array.names_samples = int(array.starts[-1]), key.group in INDEX_GROUPS and key.name == "sample"
        array.partial = array.tally.fired < self.rows and not is_preview and not array.is_text
        if array.partial and array.dtype.kind not in "fc":
            array.dtype = np.dtype(np.float64)
        array.axes = [*array.axes, *[""] * len(array.shape)][: len(array.shape)]
        self._settle_sizes(key, array)
        array.compressed &= array.row_bytes > 0 and not array.is_text
        if array.is_text:
            array.written_bytes += 48 * array.rows * math.prod(array.shape)  # a pointer and a heap entry each
        elif array.compressed:
            growth = array.written_bytes if array.partial else 0
            array.written_bytes += growth + array.rows * (128 + array.row_bytes // 100)  # the index, and padding

    def _settle_sizes(self, key: Key, array: ArrayLayout) -> None:
        """An array gets `<name>_shape` unless `samples/mask` says all that differs by sample."""
        mask = None if array.sequence else self.arrays.get(_MASK)
        by_name = ["mask" if mask and name in SEQUENCE_AXES else "" for name in array.axes]
        axes = list(zip(array.attrs.get(MASKS, by_name), by_name, array.smallest, array.shape, strict=False))
        is_column = mask is not None and key.group == "samples"
        array.tally.ragged = not is_column and any(low < high and own != "mask" for own, _, low, high in axes)
        # A reader of the first release takes any sequence as wide as the mask for one that the mask describes.
        looks_masked = any(own != usual and mask and [high] == mask.shape for own, usual, _, high in axes)
        array.has_sizes |= array.tally.ragged or looks_masked

    def _needs_mask(self, key: Key, array: ArrayLayout) -> bool:
        return key not in (_MASK, _DECODER_MASK) and not array.sequence and bool(set(array.axes) & set(SEQUENCE_AXES))

    def _rows_of(self, indices: list[int]) -> NDArray[np.int64]:
        positions = np.array(indices, np.int64)
        return np.asarray(positions - np.searchsorted(self._left_out, positions), np.int64)

    def pieces(self, segment: Segment) -> Iterator[tuple[Key, Block | None, NDArray[np.int64]]]:
        """Each block of a segment with its samples' places in the file, and None with those that have no block."""
        rows = self._rows_of(segment.indices)
        for key in self.arrays:
            is_preview = key.group == "previews"
            absent, own = (
                np.full(len(rows), not is_preview),
                self.preview_rows.searchsorted(rows) if is_preview else rows,
            )
            for block in segment.blocks.get(key, ()):
                absent[block.start : block.start + block.count] = False
                yield key, block, own[block.start : block.start + block.count]
            if absent.any():
                yield key, None, rows[absent]


def _ranked(shape: list[int], rank: int) -> list[int]:
    return [1] * (rank - len(shape)) + shape
