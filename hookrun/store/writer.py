"""The thread that writes segments while the model computes."""

import threading
import time
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import Self

from hookrun.common.records import Chunk, Key, PassRecord, RunIndex
from hookrun.store.segments import OpenSegment
from hookrun.store.summaries import is_summarised

COMMIT_SECONDS = 2.0  # about the most work that a kill loses
_LONGEST_SECONDS = 120.0
_GATHER_BYTES = 1 << 20
_GATHER_CHUNKS = 256
_QUEUE_BYTES = 32 << 20
_SEGMENT_SAMPLES = 4096  # an index is held in memory whole


def segment_bytes(record: PassRecord) -> int:
    """Small beside the whole, since the merge holds a few segments twice."""
    return min(max(record.samples * sum(record.row_bytes.values()) // 20, 4 << 20), 256 << 20)


def compression_rule(record: PassRecord) -> Callable[[Key], bool]:
    """A function that says whether an array of the pass is compressed."""
    asking = RunIndex(run for run in record.runs if run.compression == "gzip")
    return cache(lambda key: key.group in ("layers", "attributions") and bool(asking.wanting(key)))


class Writer:
    """Takes functions that give chunks. However the `with` block ends, the chunks handed over are kept."""

    def __init__(self, folder: Path, record: PassRecord, progress: Callable[[int], object], caution: int = 0) -> None:
        self._open_segment = partial(OpenSegment, folder, compression_rule(record), caution)
        self._segment_bytes = segment_bytes(record)
        self._progress = progress
        # SimpleQueue, unlike Queue, stays sound when Ctrl-C lands inside it.
        self._inbox: SimpleQueue[Callable[[], Chunk] | None] = SimpleQueue()
        self._receipts: SimpleQueue[tuple[int, int] | None] = SimpleQueue()
        self._waiting, self._depth = 0, 1
        self._error: BaseException | None = None
        self._segment: OpenSegment | None = None
        self._deadline, self._started = 0.0, time.monotonic()
        self._gathered: list[Chunk] = []
        self._gathered_bytes = 0
        self._thread = threading.Thread(target=self._work, name="hookrun-writer", daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, raised: object, *_: object) -> None:
        self._inbox.put(None)
        self._thread.join()
        if raised is None:
            while not self._receipts.empty():
                self._take_receipt()

    def add(self, fetch: Callable[[], Chunk]) -> None:
        """Waits while too many bytes are queued, and raises what the thread raised."""
        self._inbox.put(fetch)
        self._waiting += 1
        while self._waiting > self._depth or not self._receipts.empty():
            self._take_receipt()

    def _take_receipt(self) -> None:
        receipt = self._receipts.get()
        if receipt is None:
            assert self._error is not None
            raise self._error
        samples, size = receipt
        self._waiting -= 1
        self._depth = min(max(_QUEUE_BYTES // (size + 1), 1), 16)
        self._progress(samples)

    def _work(self) -> None:
        try:
            try:
                while self._step():
                    pass
            finally:
                self._commit()
        except BaseException as error:
            self._error = error
            self._receipts.put(None)

    def _step(self) -> bool:
        """Takes one chunk, or commits a segment that is due. Returns whether more may come."""
        wait = None if self._segment is None else max(self._deadline - time.monotonic(), 0)
        try:
            fetch = self._inbox.get(timeout=wait)
        except Empty:
            self._commit()
            return True
        if fetch is None:
            return False
        chunk = fetch()
        if self._segment is None:
            self._segment, self._deadline = self._open_segment(), time.monotonic() + self._patience(chunk)
        size = sum(column.values.nbytes for column in chunk.columns.values())
        self._gathered.append(chunk)
        self._gathered_bytes += size
        if self._gathered_bytes >= _GATHER_BYTES or len(self._gathered) >= _GATHER_CHUNKS:
            self._append(self._segment)
        is_full = self._segment.size >= self._segment_bytes or self._segment.samples >= _SEGMENT_SAMPLES
        if is_full or time.monotonic() >= self._deadline:
            self._commit()
        self._receipts.put((len(chunk.indices) + len(chunk.unreadable), size))
        return True

    def _patience(self, chunk: Chunk) -> float:
        """A summary is as large for a few samples as for many, so a long run commits those less and less often."""
        if not any(map(is_summarised, chunk.columns)):
            return COMMIT_SECONDS
        return max(COMMIT_SECONDS, min((time.monotonic() - self._started) / 20, _LONGEST_SECONDS))

    def _append(self, segment: OpenSegment) -> None:
        chunks, self._gathered, self._gathered_bytes = self._gathered, [], 0
        try:
            segment.append(chunks)
        except BaseException:
            self._segment = None
            segment.abandon()
            raise

    def _commit(self) -> None:
        if (segment := self._segment) is not None:
            self._append(segment)
            self._segment = None
            segment.commit()
