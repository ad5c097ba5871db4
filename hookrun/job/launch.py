"""Shares of a job as tasks for other processes, which Hydra's launcher starts."""

import os
import shutil
import threading
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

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


class Launcher(NamedTuple):
    launch: Callable[[list[Callable[[], None]]], None]  # runs the tasks in other processes, and waits for them
    parallel_here: int  # how many of them run at once on this machine


def compute_elsewhere(
    plan: Plan, shares: Sequence[Share], work: Work, launcher: Launcher, command: str
) -> list[Failure]:
    """Returns the tasks' failures, once every task has ended."""

    def finished() -> int:
        return sum(work.folder(planned.name).count_samples() for planned in plan.passes)

    before, total = finished(), sum(len(share.indices) for share in shares)
    parallel = min(launcher.parallel_here, len(shares))
    with _lease(work) as lease, progress_bar("Recording", total) as bar:
        tasks: list[Callable[[], None]] = [
            _Task(planned.runs, command, _digests(planned), shard, parallel, work.output, lease)
            for planned, shard, _ in shares
        ]
        with _polling(lambda: bar.update(min(finished() - before, total) - bar.n)):
            launcher.launch(tasks)
        failed = _failures(lease)
    return [(p.runs, failed[p.runs[0].index]) for p in plan.passes if p.runs[0].index in failed]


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

    def __call__(self) -> None:
        os.chdir(self.folder)
        if not self.lease.exists():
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
                save_json(self.lease / f"{self.runs[0].index}-{self.shard}.failure", failure)
            except OSError:
                raise RunFailed(message) from None
        finally:
            work.locks.release()

    def _compute(self, work: Work) -> None:
        if self.parallel_here > 1:
            share_machine(work.locks.slot % self.parallel_here, self.parallel_here)
        planned = plan_pass(self.runs, Supplied())
        if difference := fingerprints_differ(self.digests, _digests(planned)):
            raise BadInput(f"A worker did not build what was planned: {difference}.")
        self._check_lease()
        indices = in_shard(missing(planned, work), self.shard, self.runs[0].config.shards)
        if indices:
            record_share(Share(planned, self.shard, indices), work, self.command, self._check_lease)

    def _check_lease(self, _: int = 0) -> None:
        if not self.lease.exists():
            raise _CalledOff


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
