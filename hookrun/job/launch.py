"""Shares of a job as tasks for other processes, which Hydra's launcher starts."""

import os
import shutil
import threading
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import NamedTuple

from hookrun.common.messages import count, log, some
from hookrun.common.schema import Run
from hookrun.errors import BadInput, HookrunError, RunFailed, explain
from hookrun.job.claiming import TASK
from hookrun.job.fingerprint import Fingerprint, fingerprints_differ, pass_fingerprints
from hookrun.job.progress import progress_bar
from hookrun.job.shares import Share, in_shard, missing, record_share
from hookrun.job.workspace import disk_error
from hookrun.runner.machine import share_machine
from hookrun.runner.plan import Failure, Pass, Plan, plan_pass
from hookrun.runner.setup import Supplied
from hookrun.store.disk import load_json, save_json
from hookrun.store.work import Work
from hookrun.store.writer import COMMIT_SECONDS

_IDLE_TRIES = 2  # a task that ends this often in a row without a new row is not started again


class Ending(NamedTuple):
    """How a task ended, for the case that it left work undone."""

    how: str  # as the end of a sentence about it
    is_final: bool = False


KILLED = Ending("died, as when it is killed for lack of memory. Give it more memory, or lower batch_size")

Task = Callable[[Callable[[], bool]], None]  # takes a function that says whether it should stop early
Review = Callable[[Mapping[int, Ending]], list[int]]  # takes tasks that have ended, and gives those to start again


class Launcher(NamedTuple):
    launch: Callable[[list[Task], Review], None]  # runs the tasks in other processes, and waits for them
    parallel_here: int  # how many of them run at once on this machine
    logs: Path | None = None


def compute_elsewhere(
    plan: Plan, shares: Sequence[Share], work: Work, launcher: Launcher, command: str
) -> list[Failure]:
    """Returns the tasks' failures, once every task has ended."""

    def finished() -> int:
        return sum(work.folder(planned.name).count_samples() for planned in plan.passes)

    before, total = finished(), sum(len(share.indices) for share in shares)
    parallel = min(launcher.parallel_here, len(shares))
    with _lease(work) as lease, progress_bar("Recording", total) as bar:
        tasks = [
            _Task(planned.runs, command, _digests(planned), shard, parallel, work.output, lease)
            for planned, shard, _ in shares
        ]
        with _polling(lambda: bar.update(min(finished() - before, total) - bar.n)):
            launcher.launch([*tasks], _Review(shares, tasks, work, launcher.logs))
        failed = _failures(lease)
    return [(p.runs, failed[p.runs[0].index]) for p in plan.passes if p.runs[0].index in failed]


class _Review:
    """A task that was killed, preempted or out of time starts again, for as long as that gets it further."""

    def __init__(self, shares: Sequence[Share], tasks: Sequence["_Task"], work: Work, logs: Path | None) -> None:
        self._shares, self._tasks, self._work, self._logs = shares, tasks, work, logs
        self._left = [len(share.indices) for share in shares]
        self._idle = [0] * len(shares)

    def __call__(self, ended: Mapping[int, Ending]) -> list[int]:
        passes = {share.planned.name: share.planned for share in self._shares}
        flags, again = cache(lambda name: missing(passes[name], self._work)), []
        for number, ending in ended.items():
            (planned, shard, _), task = self._shares[number], self._tasks[number]
            left = len(in_shard(flags(planned.name), shard, planned.runs[0].config.shards))
            if not left or task.failure_file.exists():
                continue
            self._idle[number] = 0 if left < self._left[number] else self._idle[number] + 1
            self._left[number] = left
            if ending.is_final or self._idle[number] == _IDLE_TRIES:
                logs = f" Its logs are in {self._logs}." if self._logs and any(self._logs.rglob("*.*")) else ""
                task.report(RunFailed(f"With {count(left, 'sample')} to go, shard {shard} {ending.how}.{logs}"))
            else:
                again.append(number)
        if again:
            which = f"{'Tasks' if again[1:] else 'Task'} {some(again, 6)}"
            log.info("%s ended early, and will start again. The work so far is kept.", which)
        return again


def _digests(planned: Pass) -> list[Fingerprint]:
    """Without the first example's tensors, which another device may round differently."""
    return [{k: v for k, v in found.items() if k != "example"} for found in pass_fingerprints(planned).values()]


class _CalledOff(Exception):
    pass


@dataclass
class _Task:
    """One shard of one pass, for another process. It goes on only while its launcher's lease exists."""

    runs: Sequence[Run]
    command: str
    digests: list[Fingerprint]
    shard: int
    parallel_here: int
    output: Path
    lease: Path
    folder: Path = field(default_factory=Path.cwd)  # the launcher's own, since the config's paths may be relative

    @property
    def failure_file(self) -> Path:
        return self.lease / f"{self.runs[0].index}-{self.shard}.failure"

    def report(self, error: HookrunError) -> None:
        """Leaves a failure for the launcher to read, since some launchers stop every task when one raises."""
        failure = {"run": self.runs[0].index, "bad_input": isinstance(error, BadInput), "message": str(error)}
        try:
            save_json(self.failure_file, failure)
        except OSError:
            raise RunFailed(str(error)) from None

    def __call__(self, should_stop: Callable[[], bool]) -> None:
        os.chdir(self.folder)
        if not self.lease.exists():
            return
        work = Work(self.output)
        try:
            with work.locks.gate():
                work.locks.hold(TASK, preferred_slot=self.shard % self.parallel_here)
            self._compute(work, should_stop)
        except _CalledOff:
            pass
        except Exception as error:
            told = disk_error(error, self.output) if isinstance(error, OSError) else error
            self.report(told if isinstance(told, HookrunError) else RunFailed(f"{explain(told)}."))
        finally:
            work.locks.release()

    def _compute(self, work: Work, should_stop: Callable[[], bool]) -> None:
        def after_batch(_: int) -> None:
            if should_stop() or not self.lease.exists():
                raise _CalledOff

        if self.parallel_here > 1:
            share_machine(work.locks.slot % self.parallel_here, self.parallel_here)
        planned = plan_pass(self.runs, Supplied())
        if difference := fingerprints_differ(self.digests, _digests(planned)):
            raise BadInput(f"A worker did not build what was planned: {difference}.")
        indices = in_shard(missing(planned, work), self.shard, self.runs[0].config.shards)
        if indices and self.lease.exists():
            record_share(Share(planned, self.shard, indices), work, self.command, after_batch)


@contextmanager
def _lease(work: Work) -> Iterator[Path]:
    lease = work.path.absolute() / f"launch-{uuid.uuid4().hex[:8]}"
    lease.mkdir()
    try:
        yield lease
    finally:
        shutil.rmtree(lease, ignore_errors=True)


def _failures(lease: Path) -> dict[int, HookrunError]:
    """By each pass's first run."""
    failures = map(load_json, sorted(lease.glob("*.failure"), reverse=True))
    return {found["run"]: (BadInput if found["bad_input"] else RunFailed)(found["message"]) for found in failures}


@contextmanager
def _polling(look: Callable[[], object]) -> Iterator[None]:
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
