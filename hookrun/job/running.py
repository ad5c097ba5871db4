"""The steps of a job, in order: plan, claim, compute what is missing, merge."""

import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from hookrun.common.messages import log, some
from hookrun.common.schema import Run
from hookrun.errors import BadInput, HookrunError, RunFailed
from hookrun.job.claiming import WHOLE_JOB, claim, refuse_rivals, shard_role
from hookrun.job.destination import Destination
from hookrun.job.neighbours import Neighbours
from hookrun.job.plan import Fingerprint, Plan, PlannedPass, config_origin, prepare
from hookrun.job.sameness import file_differs
from hookrun.job.shares import Share, compute, in_shard, missing
from hookrun.job.signals import terminate_as_interrupt
from hookrun.job.space import check_space, check_writable, disk_error
from hookrun.job.tasks import Launch, compute_elsewhere
from hookrun.runner.bench import Supplied
from hookrun.runner.progress import progress_bar
from hookrun.store.merge import merge
from hookrun.store.work import Work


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
    destination = Destination(runs[0], command)
    job = _Job(runs, destination, launch, parallel_here)
    try:
        with terminate_as_interrupt():
            job.refuse_early()
            return job.run(prepare(runs, supplied or Supplied(), command, keep_models=launch is None))
    except KeyboardInterrupt:
        raise KeyboardInterrupt(f"Interrupted.{destination.way_on()}") from None


class _Job:
    def __init__(
        self, runs: Sequence[Run], destination: Destination, launch: Launch | None, parallel_here: int
    ) -> None:
        self.runs, self.destination, self.launch, self.parallel_here = runs, destination, launch, parallel_here
        self.config = config = runs[0].config
        self.role = WHOLE_JOB if config.shard is None else shard_role(config.shard, config.shards)

    @property
    def work(self) -> Work:
        return self.destination.work

    def refuse_early(self) -> None:
        """What can be refused without building a model."""
        if not self._is_finished([config_origin(run) for run in self.runs]):
            check_writable(self.work)
            if not self.destination.is_fresh:
                refuse_rivals(self.work, self.role)

    def run(self, plan: Plan) -> Path | None:
        try:
            return self._carry_out(plan)
        except OSError as error:
            raise self.destination.with_way_on(disk_error(error, self.work.output)) from error
        finally:
            self.destination.leave()

    def _carry_out(self, plan: Plan) -> Path | None:
        if not plan.passes or (plan.failures and self._is_finished(plan.origins())):
            raise self.destination.with_way_on(plan.failure())
        if self._is_finished(plan.origins(), plan.passes):
            return self._leave_alone()
        check_space(plan, self.work)
        self.destination.make_folder()
        claim(self.work, plan, self.role, self.config.overwrite)
        if self._is_finished(plan.origins(), plan.passes):  # by another process, since the look above
            return self._leave_alone()
        if shares := self._missing_shares(plan):
            self._compute(plan, shares)
        if plan.failures:
            raise self.destination.with_way_on(plan.failure())
        return self._finish(plan)

    def _is_finished(self, origins: Sequence[Fingerprint], passes: Sequence[PlannedPass] = ()) -> bool:
        output = self.work.output
        if self.destination.is_fresh or self.config.overwrite or output.is_dir() or not os.path.lexists(output):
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

    def _missing_shares(self, plan: Plan) -> list[Share]:
        shards = self.config.shards if self.launch or self.config.shard is not None else 1
        own = range(shards) if self.config.shard is None else [self.config.shard]
        shares, done, total = [], 0, 0
        for planned in plan.passes:
            flags = missing(planned, self.work)
            shares += [Share(planned, shard, indices) for shard in own if (indices := in_shard(flags, shard, shards))]
            done, total = done + int((~flags).sum()), total + len(flags)
        if done:
            log.info("Going on from unfinished work: %s of %s samples are done.", f"{done:,}", f"{total:,}")
        return shares

    def _compute(self, plan: Plan, shares: Sequence[Share]) -> None:
        if self.launch is None:
            return self._compute_here(plan, shares)
        try:
            compute_elsewhere(plan, shares, self.work, self.launch, self.parallel_here)
        except RunFailed as error:
            raise self.destination.with_way_on(error) from error

    def _compute_here(self, plan: Plan, shares: Sequence[Share]) -> None:
        neighbours = Neighbours(self.work.locks, is_shard=self.config.shard is not None)
        with progress_bar("Recording", sum(len(share.indices) for share in shares)) as bar:

            def advance(samples: int) -> None:
                bar.update(samples)
                neighbours.make_room()

            neighbours.make_room()
            for planned, _, indices in shares:
                if neighbours.slot:
                    planned.built.release()  # so that it is built again, on this process's own GPU
                try:
                    compute(planned, self.work, indices, advance)
                except HookrunError as error:
                    plan.failures.append((planned.runs, error))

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
                raise self.destination.with_way_on(
                    RunFailed(f"The workers ended with {lacking:,} samples still to do.")
                )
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
            which = f"sample{'s' * (len(left_out) > 1)} {some(map(repr, left_out), 3)}"
            log.warning("The %s could not be read, and runs/<i>/unreadable in the file says why.", which)
        return work.output
