"""Shards started by hand on one machine divide it, and take up what one of them leaves when it ends."""

import os
import time

from hookrun.runner.machine import share_machine
from hookrun.store.locks import Locks

_SCHEDULERS = ("SLURM_JOB_ID", "PBS_JOBID", "LSB_JOBID", "SGE_TASK_ID")
_LOOK_AROUND_SECONDS = 3


class Neighbours:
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
