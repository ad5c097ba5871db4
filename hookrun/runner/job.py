"""A job: all the runs of one command, taken from wherever they stand to one finished file."""

import os
import re
import shlex
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import count
from pathlib import Path

from hookrun.errors import BadInput, HookrunError, RunFailed
from hookrun.messages import log, some
from hookrun.runner.bench import Supplied
from hookrun.runner.claiming import WHOLE_JOB, claim, refuse_rivals, shard_role
from hookrun.runner.machine import share_machine
from hookrun.runner.plan import Origin, Plan, PlannedPass, config_origin, prepare
from hookrun.runner.progress import progress_bar
from hookrun.runner.sameness import file_differs
from hookrun.runner.shares import Launch, Task, compute, in_shard, launch_ticket, missing, polling, task_failures
from hookrun.runner.signals import terminate_as_interrupt
from hookrun.runner.space import check_space, check_writable, disk_error
from hookrun.schema import Run
from hookrun.store.merge import merge
from hookrun.store.work import Work

_DATED_FOLDER = re.compile(r"(.*\d\d-\d\d-\d\d)(_\d+)?")
_SCHEDULERS = ("SLURM_JOB_ID", "PBS_JOBID", "LSB_JOBID", "SGE_TASK_ID")
_LOOK_AROUND_SECONDS = 3


def run_job(
    runs: Sequence[Run],
    *,
    command: str,
    supplied: Supplied | None = None,
    launch: Launch | None = None,
    parallel_here: int = 1,
) -> Path | None:
    """Do what is missing of `runs`, and return the results file. None if other shards have yet to finish.

    `launch` runs tasks in other processes, `parallel_here` of them at once on this machine.
    """
    job = _Job(runs, command, supplied or Supplied(), launch, parallel_here)
    try:
        with terminate_as_interrupt():
            return job.run()
    except KeyboardInterrupt:
        raise KeyboardInterrupt(f"Interrupted.{job.way_on()}") from None
    except OSError as error:
        if not job.is_writing:
            raise
        raise job.with_way_on(disk_error(error, job.work.output)) from error
    finally:
        job.leave()


class _Job:
    def __init__(
        self, runs: Sequence[Run], command: str, supplied: Supplied, launch: Launch | None, parallel_here: int
    ) -> None:
        self.runs, self.command, self.supplied = runs, command, supplied
        self.launch, self.parallel_here = launch, parallel_here
        self.config = config = runs[0].config
        self.work = Work(Path(str(config.output)))
        self.role = WHOLE_JOB if config.shard is None else shard_role(config.shard, config.shards)
        is_typed = any(text.lstrip("+").startswith("output=") for text in runs[0].overrides)
        self.dated = None if is_typed else _DATED_FOLDER.fullmatch(str(self.work.output.parent))
        self.is_writing = False
        self.made_folders: list[Path] = []
        self.place, self.looked_around = (0, 1), 0.0

    def run(self) -> Path | None:
        # What can be refused without building a model is refused first.
        if not self._is_finished([config_origin(run) for run in self.runs]):
            check_writable(self.work)
            if not self.dated:
                refuse_rivals(self.work, self.role)
        plan = prepare(self.runs, self.supplied, self.command, keep_models=self.launch is None)
        self.is_writing = True
        if not plan.passes or (plan.failures and self._is_finished(plan.origins())):
            raise self._failure(plan)
        if self._is_finished(plan.origins(), plan.passes):
            return self._leave_alone()
        check_space(plan, self.work)
        self._make_folder()
        claim(self.work, plan, self.role, self.config.overwrite)
        if self._is_finished(plan.origins(), plan.passes):  # by another process, since the look above
            return self._leave_alone()
        shares = self._missing_shares(plan)
        if self.launch is None:
            self._compute_here(plan, shares)
        else:
            self._compute_elsewhere(plan, shares, self.launch)
        if plan.failures:
            raise self._failure(plan)
        return self._finish(plan)

    def _is_finished(self, origins: Sequence[Origin], passes: Sequence[PlannedPass] = ()) -> bool:
        output = self.work.output
        if self.dated or self.config.overwrite or output.is_dir() or not os.path.lexists(output):
            return False
        if difference := file_differs(output, origins, passes):
            raise BadInput(
                f"{output} exists, and is not this job's: {difference}. "
                "Choose another output=, or replace it with overwrite=true."
            )
        return True

    def _leave_alone(self) -> Path:
        log.info("%s is already finished, by the same job. overwrite=true computes it again.", self.work.output)
        with suppress(OSError):
            if self.work.locks.path.exists():
                with self.work.locks.gate():
                    if self.work.is_spent() and not self.work.locks.others():
                        self.work.remove()
        return self.work.output

    def _make_folder(self) -> None:
        """A dated folder is made anew, so that two jobs of the same second get one each."""
        folder = self.work.output.parent
        absent = [parent for parent in folder.parents if not parent.exists()]
        folder.parent.mkdir(parents=True, exist_ok=True)
        for number in count(2):
            try:
                folder.mkdir()
                self.made_folders = [folder, *absent]
                break
            except FileExistsError:
                if not self.dated:
                    break
                folder = Path(f"{self.dated[1]}_{number}")
        if folder != self.work.output.parent:
            words = [word for word in shlex.split(self.command) if not word.startswith("output=")]
            self.work, self.command = Work(folder / self.work.output.name), shlex.join(words)
            log.info("Another job of the same second took that folder, so this one writes %s", self.work.output)

    def _missing_shares(self, plan: Plan) -> list[tuple[PlannedPass, int, Sequence[int]]]:
        """Each pass and shard that this command has yet to compute, with its samples."""
        shards = self.config.shards if self.launch or self.config.shard is not None else 1
        own = range(shards) if self.config.shard is None else [self.config.shard]
        shares, done, total = [], 0, 0
        for planned in plan.passes:
            flags = missing(planned, self.work)
            shares += [(planned, shard, indices) for shard in own if (indices := in_shard(flags, shard, shards))]
            done, total = done + int((~flags).sum()), total + len(flags)
        if done:
            log.info("Going on from unfinished work: %s of %s samples are done.", f"{done:,}", f"{total:,}")
        return shares

    def _compute_here(self, plan: Plan, shares: list[tuple[PlannedPass, int, Sequence[int]]]) -> None:
        if not shares:
            return
        with progress_bar("Recording", sum(len(indices) for *_, indices in shares)) as bar:

            def advance(samples: int) -> None:
                bar.update(samples)
                self._share_with_neighbours()

            self._share_with_neighbours()
            for planned, _, indices in shares:
                if self.place[0]:
                    planned.built.release()  # so that it is built again, on this process's own GPU
                try:
                    compute(planned, self.work, indices, advance)
                except HookrunError as error:
                    plan.failures.append((planned.runs, error))

    def _share_with_neighbours(self) -> None:
        """Shards started by hand on one machine divide it, and take up what one of them leaves when it ends."""
        is_divided = self.config.shard is None or any(name in os.environ for name in _SCHEDULERS)
        if is_divided or time.monotonic() < self.looked_around + _LOOK_AROUND_SECONDS:
            return
        with self.work.locks.gate():
            slots = [other.slot for other in self.work.locks.others() if other.is_here]
        self.looked_around = time.monotonic()
        place = (sum(slot < self.work.locks.slot for slot in slots), len(slots) + 1)
        if place != self.place:
            self.place = place
            share_machine(*place)

    def _compute_elsewhere(
        self, plan: Plan, shares: list[tuple[PlannedPass, int, Sequence[int]]], launch: Launch
    ) -> None:
        if not shares:
            return
        work = self.work

        def finished() -> int:
            return sum(work.folder(planned.name).count_samples() for planned in plan.passes)

        before, total = finished(), sum(len(indices) for *_, indices in shares)
        parallel = min(self.parallel_here, len(shares))
        with launch_ticket(work) as ticket, progress_bar("Recording", total) as bar:
            tasks: list[Callable[[], None]] = [
                Task(
                    planned.runs,
                    self.supplied,
                    self.command,
                    planned.digests,
                    shard,
                    parallel,
                    Path.cwd(),
                    work.output,
                    ticket,
                )
                for planned, shard, _ in shares
            ]
            try:
                with polling(lambda: bar.update(min(finished() - before, total) - bar.n)):
                    launch(tasks)
            except RunFailed as error:
                raise self.with_way_on(error) from error
            failed = task_failures(ticket)
        plan.failures += [(p.runs, failed[p.runs[0].index]) for p in plan.passes if p.runs[0].index in failed]

    def _finish(self, plan: Plan) -> Path | None:
        work = self.work
        with work.locks.gate():
            if self.config.shard is not None:
                work.locks.release()
                # A shard that still holds its lock will come here later, and find the same work complete.
                if work.locks.others():
                    return None
            lacking = sum(int(missing(planned, work).sum()) for planned in plan.passes)
            if lacking and self.config.shard is not None:
                return None
            if lacking:
                raise self.with_way_on(RunFailed(f"The workers ended with {lacking:,} samples still to do."))
            work.locks.hold(WHOLE_JOB)
        folders = [work.folder(planned.name) for planned in plan.passes]
        for planned, folder in zip(plan.passes, folders, strict=True):
            # The data may have been mended in a way that left nothing more to compute.
            if any(run.provenance["job"] != planned.origins[run.index] for run in folder.load_record().runs):
                folder.save_record(planned.record())
        with progress_bar("Merging", sum(planned.samples for planned in plan.passes), only_if_slow=True) as bar:
            left_out = merge(work, folders, self.config.overwrite, bar.update)
        with work.locks.gate():
            work.remove()
        if left_out:
            log.warning("%s could not be read, and runs/<i>/unreadable in the file says why.", _list(left_out))
        return work.output

    def _failure(self, plan: Plan) -> HookrunError:
        if len(plan.failures) == 1 and len(plan.failures[0][0]) == len(plan.runs):
            return self.with_way_on(plan.failures[0][1])
        lines = [f"{plan.name_runs(runs)} failed: {error}" for runs, error in plan.failures[:10]]
        if plan.failures[10:]:
            lines.append(f"{len(plan.failures) - 10} more passes failed.")
        kind = BadInput if all(isinstance(error, BadInput) for _, error in plan.failures) else RunFailed
        return self.with_way_on(kind("\n".join(lines)))

    def with_way_on(self, error: HookrunError) -> HookrunError:
        if not (way_on := self.way_on()):
            return error
        extended = (BadInput if isinstance(error, BadInput) else RunFailed)(f"{error}{way_on}")
        extended.__cause__ = error.__cause__
        return extended

    def way_on(self) -> str:
        """How to go on, where there is work to go on from."""
        output = str(self.work.output)
        if not self.work.holds_results():
            return ""
        if not self.command:
            return f"\nThe work so far is kept. The same call with output={output!r} goes on from it."
        words = shlex.split(self.command)
        if not any(word.lstrip("+").startswith("output=") for word in words):
            words.append(f"output={output}")
        return f"\nThe work so far is kept. This goes on from it:\n  {shlex.join(words)}"

    def leave(self) -> None:
        """Gives up the lock, and removes the folders if they hold nothing."""
        work = self.work
        was_holding = work.locks.release()
        with suppress(OSError):
            if was_holding and work.locks.path.exists() and not work.holds_results():
                with work.locks.gate():
                    if not work.locks.others() and not work.holds_results():
                        work.remove()
        # NFS keeps the locks' folder until the gate is let go.
        for folder in (work.locks.path, work.path, *self.made_folders) if self.is_writing else ():
            with suppress(OSError):
                folder.rmdir()


def _list(ids: Sequence[str]) -> str:
    return f"The sample{'s' * (len(ids) > 1)} {some(map(repr, ids), 3)}"
