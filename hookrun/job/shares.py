"""What is missing of a pass, and computing it in this process."""

import os
import time
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from hookrun.common.messages import log
from hookrun.common.records import PassRecord
from hookrun.errors import SampleTooSmall, UnreadableSample
from hookrun.job.fingerprint import stamped_record
from hookrun.runner.audit import Misled
from hookrun.runner.machine import share_machine
from hookrun.runner.passes import chunks
from hookrun.runner.plan import Pass, Plan
from hookrun.store.locks import Locks
from hookrun.store.work import PassFolder, Work
from hookrun.store.writer import Writer

_SCHEDULERS = ("SLURM_JOB_ID", "PBS_JOBID", "LSB_JOBID", "SGE_TASK_ID")
_LOOK_AROUND_SECONDS = 3


class Share(NamedTuple):
    """The samples of one pass and shard that have yet to be computed."""

    planned: Pass
    shard: int
    indices: Sequence[int]


def missing(planned: Pass, work: Work) -> NDArray[np.bool_]:
    """A flag for each sample that has yet to be computed."""
    if work.merging.exists():
        return np.zeros(planned.samples, bool)
    return ~work.folder(planned.name).finished(
        planned.samples, count_unreadable=planned.setup.config.dataset.on_error == "skip"
    )


def in_shard(flags: NDArray[np.bool_], shard: int, shards: int) -> Sequence[int]:
    """The flagged positions that belong to a shard."""
    start, stop = (len(flags) * end // shards for end in (shard, shard + 1))
    found = np.flatnonzero(flags[start:stop]) + start
    is_unbroken = found.size and found[-1] - found[0] + 1 == found.size
    return range(int(found[0]), int(found[-1]) + 1) if is_unbroken else found.tolist()


def missing_shares(plan: Plan, work: Work, shards: int, own: int | None) -> list[Share]:
    """Of every shard, or of the `own` one."""
    shares, done, total = [], 0, 0
    for planned in plan.passes:
        flags = missing(planned, work)
        for shard in range(shards) if own is None else [own]:
            if indices := in_shard(flags, shard, shards):
                shares.append(Share(planned, shard, indices))
        done, total = done + int((~flags).sum()), total + len(flags)
    if done:
        log.info("Going on from unfinished work: %s of %s samples are done.", f"{done:,}", f"{total:,}")
    return shares


def record_share(share: Share, work: Work, command: str, progress: Callable[[int], object]) -> None:
    """Compute a share into segments, with any rows that the audit puts in doubt, and free its model."""
    planned = share.planned
    folder, record = work.folder(planned.name), stamped_record(planned, command)
    folder.save_record(record)
    try:
        indices = share.indices
        while indices:
            is_done = _write(planned, indices, folder, record, progress)
            indices = sorted({*(() if is_done else indices), *folder.drop_careless()})
    except (UnreadableSample, SampleTooSmall):
        work.met_unreadable.touch()
        raise
    finally:
        planned.setup.release()
        if size := planned.setup.batch_that_fits:
            runs = [replace(run, provenance=run.provenance | {"batch_size": size}) for run in record.runs]
            folder.save_record(replace(record, runs=runs))


def _write(
    planned: Pass, indices: Sequence[int], folder: PassFolder, record: PassRecord, progress: Callable[[int], object]
) -> bool:
    """False if the audit found a wrong row, and so raised the pass's caution for every process."""
    caution, written = folder.caution(), 0

    def advance(samples: int) -> None:
        nonlocal written
        written += samples
        progress(samples)

    computed = chunks(planned, indices, caution)
    try:
        with Writer(folder.path, record, advance, caution.level) as writer, closing(computed):
            for fetch in computed:
                writer.add(fetch)
    except Misled as misled:
        log.warning("%s", misled)
        folder.raise_caution(misled.caution)
        progress(-written)
        return False
    return True


class Neighbours:
    """Shards started by hand on one machine divide it, and take up what one of them leaves when it ends."""

    def __init__(self, locks: Locks, is_shard: bool) -> None:
        self._locks = locks
        self._may_have_any = is_shard and not any(name in os.environ for name in _SCHEDULERS)
        self._next_look = 0.0
        self.slot, self._slots = 0, 1

    def make_room(self) -> None:
        if not self._may_have_any or time.monotonic() < self._next_look:
            return
        with self._locks.gate():
            taken = [other.slot for other in self._locks.others() if other.is_here]
        self._next_look = time.monotonic() + _LOOK_AROUND_SECONDS
        place = (sum(slot < self._locks.slot for slot in taken), len(taken) + 1)
        if place != (self.slot, self._slots):
            self.slot, self._slots = place
            share_machine(*place)
