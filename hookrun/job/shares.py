"""What is missing of a pass, and computing it in this process."""

from collections.abc import Callable, Sequence
from contextlib import closing
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from hookrun.errors import UnreadableSample
from hookrun.job.plan import PlannedPass
from hookrun.store.work import Work
from hookrun.store.writer import Writer


class Share(NamedTuple):
    """The samples of one pass and shard that have yet to be computed."""

    planned: PlannedPass
    shard: int
    indices: Sequence[int]


def missing(planned: PlannedPass, work: Work) -> NDArray[np.bool_]:
    """A flag for each sample that has yet to be computed."""
    if work.merging.exists():
        return np.zeros(planned.samples, bool)
    return ~work.folder(planned.name).finished(planned.samples, count_unreadable=planned.skips_unreadable)


def in_shard(flags: NDArray[np.bool_], shard: int, shards: int) -> Sequence[int]:
    """The flagged positions that belong to a shard."""
    start, stop = (len(flags) * end // shards for end in (shard, shard + 1))
    found = np.flatnonzero(flags[start:stop]) + start
    is_unbroken = found.size and found[-1] - found[0] + 1 == found.size
    return range(int(found[0]), int(found[-1]) + 1) if is_unbroken else found.tolist()


def compute(planned: PlannedPass, work: Work, indices: Sequence[int], progress: Callable[[int], object]) -> None:
    folder, record = work.folder(planned.name), planned.record()
    folder.save_record(record)
    try:
        with Writer(folder.path, record, progress) as writer, closing(planned.built.chunks(indices)) as chunks:
            for fetch in chunks:
                writer.add(fetch)
    except UnreadableSample:
        work.met_unreadable.touch()
        raise
    finally:
        planned.built.release()
