"""Computing one share of a pass, in this process or as a task of Hydra's launcher."""

import os
import shutil
import threading
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hookrun.errors import BadInput, HookrunError, RunFailed, UnreadableSample, explain
from hookrun.runner.bench import Supplied
from hookrun.runner.claiming import TASK
from hookrun.runner.machine import share_machine
from hookrun.runner.passes import Pass
from hookrun.runner.plan import PlannedPass, shard_range
from hookrun.runner.sameness import origins_differ
from hookrun.runner.space import disk_error
from hookrun.schema import Run
from hookrun.store.disk import load_json, save_json
from hookrun.store.work import Work
from hookrun.store.writer import COMMIT_SECONDS, Writer

Launch = Callable[[list[Callable[[], None]]], None]


def missing(planned: PlannedPass, work: Work) -> NDArray[np.bool_]:
    """A flag for each sample that has yet to be computed."""
    if work.merging.exists():
        return np.zeros(planned.samples, bool)
    return ~work.folder(planned.name).finished(planned.samples, count_unreadable=planned.skips_unreadable)


def in_shard(flags: NDArray[np.bool_], shard: int, shards: int) -> Sequence[int]:
    """The flagged positions that belong to a shard."""
    own = shard_range(len(flags), shard, shards)
    found = np.flatnonzero(flags[own.start : own.stop]) + own.start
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


class _CalledOff(Exception):
    pass


@dataclass
class Task:
    """One shard of one pass, for another process. It goes on only while its launcher's ticket exists."""

    runs: list[Run]
    supplied: Supplied
    command: str
    digests: dict[str, Any]
    shard: int
    parallel_here: int
    folder: Path  # the launcher's own, since the config's paths may be relative
    output: Path
    ticket: Path

    def __call__(self) -> None:
        os.chdir(self.folder)
        if not self.ticket.exists():
            return
        work = Work(self.output)
        try:
            with work.locks.gate():
                work.locks.hold(TASK)
            self._compute(work)
        except _CalledOff:
            pass
        except Exception as error:
            # Left for the launcher to read, since some launchers stop every task when one raises.
            told = disk_error(error, self.output) if isinstance(error, OSError) else error
            message = str(told) if isinstance(told, HookrunError) else f"{explain(told)}."
            failure = {"run": self.runs[0].index, "bad_input": isinstance(told, BadInput), "message": message}
            try:
                save_json(self.ticket / f"{self.runs[0].index}-{self.shard}.failure", failure)
            except OSError:
                raise RunFailed(message) from None
        finally:
            work.locks.release()

    def _compute(self, work: Work) -> None:
        if self.parallel_here > 1:
            share_machine(work.locks.slot % self.parallel_here, self.parallel_here)
        planned = PlannedPass(self.runs, Pass(self.runs, self.supplied), self.command)
        if difference := origins_differ([{"config": {}, **self.digests}], [{"config": {}, **planned.digests}]):
            raise BadInput(f"A worker did not build what was planned: {difference}.")
        self._check_ticket()
        indices = in_shard(missing(planned, work), self.shard, self.runs[0].config.shards)
        if indices:
            compute(planned, work, indices, self._check_ticket)

    def _check_ticket(self, _: int = 0) -> None:
        if not self.ticket.exists():
            raise _CalledOff


@contextmanager
def launch_ticket(work: Work) -> Iterator[Path]:
    ticket = work.path.absolute() / f"launch-{uuid.uuid4().hex[:8]}"
    ticket.mkdir()
    try:
        yield ticket
    finally:
        shutil.rmtree(ticket, ignore_errors=True)


def task_failures(ticket: Path) -> dict[int, HookrunError]:
    """By each pass's first run."""
    failures = map(load_json, sorted(ticket.glob("*.failure"), reverse=True))
    return {found["run"]: (BadInput if found["bad_input"] else RunFailed)(found["message"]) for found in failures}


@contextmanager
def polling(look: Callable[[], object]) -> Iterator[None]:
    """Calls `look` every few seconds on another thread, and once more at the end."""
    stop = threading.Event()

    def poll() -> None:
        while not stop.wait(COMMIT_SECONDS):
            look()

    thread = threading.Thread(target=poll, daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()
    look()
