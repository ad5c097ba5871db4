"""Shares of a job as tasks for other processes, which Hydra's launcher starts."""

import os
import shutil
import threading
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from hookrun.common.schema import Run
from hookrun.errors import BadInput, HookrunError, RunFailed, explain
from hookrun.job.claiming import TASK
from hookrun.job.plan import Plan, PlannedPass
from hookrun.job.sameness import origins_differ
from hookrun.job.shares import Share, compute, in_shard, missing
from hookrun.job.space import disk_error
from hookrun.runner.bench import Supplied
from hookrun.runner.machine import share_machine
from hookrun.runner.passes import Pass
from hookrun.runner.progress import progress_bar
from hookrun.store.disk import load_json, save_json
from hookrun.store.work import Work
from hookrun.store.writer import COMMIT_SECONDS

Launch = Callable[[list[Callable[[], None]]], None]


def compute_elsewhere(plan: Plan, shares: Sequence[Share], work: Work, launch: Launch, parallel_here: int) -> None:
    """Returns when every task has ended, with their failures added to the plan's."""

    def finished() -> int:
        return sum(work.folder(planned.name).count_samples() for planned in plan.passes)

    before, total = finished(), sum(len(share.indices) for share in shares)
    parallel = min(parallel_here, len(shares))
    with _ticket(work) as ticket, progress_bar("Recording", total) as bar:
        with _polling(lambda: bar.update(min(finished() - before, total) - bar.n)):
            launch(
                [_Task(p.runs, p.command, p.digests, shard, parallel, work.output, ticket) for p, shard, _ in shares]
            )
        failed = _failures(ticket)
    plan.failures += [(p.runs, failed[p.runs[0].index]) for p in plan.passes if p.runs[0].index in failed]


class _CalledOff(Exception):
    pass


@dataclass
class _Task:
    """One shard of one pass, for another process. It goes on only while its launcher's ticket exists."""

    runs: list[Run]
    command: str
    digests: dict[str, Any]
    shard: int
    parallel_here: int
    output: Path
    ticket: Path
    folder: Path = field(default_factory=Path.cwd)  # the launcher's own, since the config's paths may be relative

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
        planned = PlannedPass(self.runs, Pass(self.runs, Supplied()), self.command)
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
def _ticket(work: Work) -> Iterator[Path]:
    ticket = work.path.absolute() / f"launch-{uuid.uuid4().hex[:8]}"
    ticket.mkdir()
    try:
        yield ticket
    finally:
        shutil.rmtree(ticket, ignore_errors=True)


def _failures(ticket: Path) -> dict[int, HookrunError]:
    """By each pass's first run."""
    failures = map(load_json, sorted(ticket.glob("*.failure"), reverse=True))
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
