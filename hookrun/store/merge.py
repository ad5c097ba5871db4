"""Moving the segments into the results file. A kill at any point loses nothing, and the disk holds about one copy."""

import errno
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from hookrun.errors import BadInput
from hookrun.store.disk import copy_range, load_json, save_json, when_free, write_at
from hookrun.store.layout import PassLayout
from hookrun.store.naming import Part
from hookrun.store.scatter import Scatter, stretches
from hookrun.store.segments import Block, Segment, as_rows, checksums
from hookrun.store.skeleton import Offsets, write_skeleton
from hookrun.store.work import PassFolder, Work

_SIGNATURE = b"\x89HDF\r\n\x1a\n"
_SYNC_BYTES = 4 << 20
_WORTH_A_CALL = 16 << 10  # smaller stretches are sorted in memory, and written together


def merge(work: Work, folders: Sequence[PassFolder], overwrite: bool, progress: Callable[[int], object]) -> list[str]:
    """Make `work.output` of passes that are complete, and return the ids of the samples left out.

    Raises FileExistsError sooner than replace a file unasked.
    """
    layouts = [PassLayout(folder) for folder in folders]
    for layout in layouts:
        if not layout.rows:
            name, reason = next(iter(layout.unreadable.values()))
            raise BadInput(f"None of the samples can be read. The first is {name!r}: {reason}.")
    if not work.merging.exists():
        _start(work, layouts)
    offsets = load_json(work.path / "offsets.json")
    with work.merging.open("r+b", buffering=0) as file, ThreadPoolExecutor(1) as beside:
        target = file.fileno()
        freeing, copied, size = beside.submit(lambda: None), [], 0
        for layout, pass_offsets in zip(layouts, offsets, strict=True):
            for segment in layout.folder.segments():
                if segment.data_path.exists():
                    with segment.data_path.open("rb") as data:
                        _Copier(target, pass_offsets).copy(layout, segment, data)
                    copied.append(segment.data_path)
                    size += segment.data_path.stat().st_size
                if size >= _SYNC_BYTES:
                    freeing.result()
                    freeing, copied, size = beside.submit(_free, target, copied), [], 0
                progress(len(segment.indices) + len(segment.unreadable))
        freeing.result()
        _free(target, copied)
        write_at(target, _SIGNATURE, 0)
        os.fsync(target)
    _publish(work.merging, work.output, overwrite)
    return list(dict.fromkeys(name for layout in layouts for name, _ in layout.unreadable.values()))


def _start(work: Work, layouts: Sequence[PassLayout]) -> None:
    draft = work.path / "skeleton.draft"
    work.met_unreadable.unlink(missing_ok=True)
    try:
        offsets = write_skeleton(draft, layouts)
        with draft.open("r+b", buffering=0) as file:
            file.write(bytes(len(_SIGNATURE)))  # so that nothing opens it before it is whole
            os.fsync(file.fileno())
        save_json(work.path / "offsets.json", offsets)
        when_free(lambda: draft.replace(work.merging))
    finally:
        draft.unlink(missing_ok=True)


def _free(target: int, copied: list[Path]) -> None:
    """Segments go only once their copies are on the disk."""
    os.fsync(target)
    for path in copied:
        when_free(path.unlink)


def _publish(finished: Path, output: Path, overwrite: bool) -> None:
    if not overwrite:
        try:
            os.link(finished, output)  # unlike a rename, this cannot replace a file
            when_free(finished.unlink)
            return
        except OSError:  # some file systems have no links
            if os.path.lexists(output):
                raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), str(output)) from None
    when_free(lambda: finished.replace(output))


class _Copier:
    def __init__(self, target: int, offsets: Offsets) -> None:
        self._target, self._offsets = target, offsets
        self._scatter = Scatter(lambda offset, first, rows: write_at(target, rows, offset + first * rows[0].nbytes))

    def copy(self, layout: PassLayout, segment: Segment, data: BinaryIO) -> None:
        for key, block, samples in layout.pieces(segment):
            array = layout.arrays[key]
            offset, checksums_offset = self._offsets.get(str(Part(key)), (None, None))
            if block is not None and array.matches(block):
                if offset is not None:
                    self._copy_block(block, data, offset, array.rows_of(samples))
                self._write(checksums_offset, samples, np.array(block.checksums, np.uint32))
            elif not array.is_text:
                for some, values in array.fit(block, samples, data):
                    self._write(offset, array.rows_of(some), values)
                    self._write(checksums_offset, some, np.array(checksums(values, array.counts(some)), np.uint32))
            if array.has_sizes:
                self._put(Part(key, "shape"), samples, array.real_sizes(block, len(samples)))
            if array.partial:
                self._put(Part(key, "fired"), samples, np.full(len(samples), block is not None))
        self._scatter.flush()

    def _copy_block(self, block: Block, data: BinaryIO, offset: int, rows: NDArray[np.int64]) -> None:
        parts, size = list(stretches(rows)), block.row_bytes
        if len(parts) > 1 and block.stored_bytes < len(parts) * _WORTH_A_CALL:
            self._write(offset, rows, block.read(data))
            return
        for part, first in parts:
            start, count = block.offset + part.start * size, len(rows[part]) * size
            copy_range(data, start, self._target, offset + first * size, count)

    def _put(self, part: Part, samples: NDArray[np.int64], values: NDArray[Any]) -> None:
        offset, checksums_offset = self._offsets.get(str(part), (None, None))
        self._write(offset, samples, values)
        self._write(checksums_offset, samples, np.array(checksums(values), np.uint32))

    def _write(self, offset: int | None, rows: NDArray[np.int64], values: NDArray[Any]) -> None:
        if offset is not None:
            self._scatter.add(offset, rows, as_rows(values))
