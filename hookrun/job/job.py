"""The steps of a job, in order: plan, claim, compute what is missing, merge."""

import os
import signal
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from hookrun.common.messages import log, some
from hookrun.common.schema import Run
from hookrun.errors import BadInput, HookrunError, RunFailed
from hookrun.job.claiming import WHOLE_JOB, claim, refuse_rivals, shard_role
from hookrun.job.fingerprint import Fingerprint, config_fingerprint, file_differs, fingerprints, stamped_record
from hookrun.job.launch import Launcher, compute_elsewhere
from hookrun.job.progress import progress_bar
from hookrun.job.shares import Neighbours, missing, missing_shares, record_share
from hookrun.job.workspace import Destination, check_space, check_writable, disk_error
from hookrun.runner.plan import Failure, Pass, Plan, make_plan, name_runs
from hookrun.runner.setup import Supplied
from hookrun.store.merge import merge


def run_job(
    runs: Sequence[Run], *, command: str, supplied: Supplied | None = None, launcher: Launcher | None = None
) -> Path | None:
    """Do what is missing of `runs`, and return the results file. None if other shards have yet to finish.

    `command` is what the user typed, and empty for a call from Python. `launcher` runs tasks in other processes.
    """
    config, destination = runs[0].config, Destination(runs[0], command)
    role = WHOLE_JOB if config.shard is None else shard_role(config.shard, config.shards)
    with _stopping_cleanly(destination):
        # What can be refused without building a model.
        if not _is_finished(destination, [config_fingerprint(run) for run in runs]):
            check_writable(destination.work)
            if not destination.is_fresh:
                refuse_rivals(destination.work, role)
        plan = make_plan(runs, supplied or Supplied(), keep_models=launcher is None)
        with _writing(destination):
            if not _take_up(plan, destination, role):
                return _leave_alone(destination)
            if failures := [*plan.failures, *_compute(plan, destination, launcher)]:
                raise destination.with_way_on(_as_one_error(failures, runs))
            return _finish(plan, destination)


def _take_up(plan: Plan, destination: Destination, role: str) -> bool:
    """Claim the work on the output. False if the file is already finished."""
    runs = fingerprints(plan)
    if not plan.passes or (plan.failures and _is_finished(destination, runs)):
        raise destination.with_way_on(_as_one_error(plan.failures, plan.runs))
    if _is_finished(destination, runs, plan.passes):
        return False
    check_space(plan, destination.work)
    destination.make_folder()
    claim(destination.work, plan, role, destination.overwrite)
    return not _is_finished(destination, runs, plan.passes)  # by another process, since the look above


def _compute(plan: Plan, destination: Destination, launcher: Launcher | None) -> list[Failure]:
    work, config = destination.work, plan.runs[0].config
    shares = missing_shares(plan, work, config.shards if launcher or config.shard is not None else 1, config.shard)
    if not shares:
        return []
    if launcher:
        try:
            return compute_elsewhere(plan, shares, work, launcher, destination.command)
        except RunFailed as error:
            raise destination.with_way_on(error) from error
    failures: list[Failure] = []
    neighbours = Neighbours(work.locks, is_shard=config.shard is not None)
    with progress_bar("Recording", sum(len(share.indices) for share in shares)) as bar:

        def advance(samples: int) -> None:
            bar.update(samples)
            neighbours.make_room()

        neighbours.make_room()
        for share in shares:
            if neighbours.slot:
                share.planned.setup.release()  # so that it is built again, on this process's own GPU
            try:
                record_share(share, work, destination.command, advance)
            except HookrunError as error:
                failures.append((share.planned.runs, error))
    return failures


def _finish(plan: Plan, destination: Destination) -> Path | None:
    work, is_shard = destination.work, plan.runs[0].config.shard is not None
    with work.locks.gate():
        if is_shard:
            work.locks.release()
            # A shard that still holds its lock will come here later, and find the same work complete.
            if work.locks.others():
                return None
        lacking = sum(int(missing(planned, work).sum()) for planned in plan.passes)
        if lacking and is_shard:
            return None
        if lacking:
            raise destination.with_way_on(RunFailed(f"The workers ended with {lacking:,} samples still to do."))
        work.locks.hold(WHOLE_JOB)
    folders = [work.folder(planned.name) for planned in plan.passes]
    for planned, folder in zip(plan.passes, folders, strict=True):
        # The data may have been mended in a way that left nothing more to compute.
        record = stamped_record(planned, destination.command)
        pairs = zip(folder.load_record().runs, record.runs, strict=True)
        if any(saved.provenance["job"] != run.provenance["job"] for saved, run in pairs):
            folder.save_record(record)
    with progress_bar("Merging", sum(planned.samples for planned in plan.passes), only_if_slow=True) as bar:
        left_out = merge(work, folders, destination.overwrite, bar.update)
    with work.locks.gate():
        work.remove()
    if left_out:
        which = f"{'samples' if len(left_out) > 1 else 'sample'} {some(map(repr, left_out), 3)}"
        log.warning("The %s could not be read, and runs/<i>/unreadable in the file says why.", which)
    return work.output


def _is_finished(destination: Destination, runs: Sequence[Fingerprint], passes: Sequence[Pass] = ()) -> bool:
    """Whether the output is this job's finished file. Raises if it is another's."""
    output = destination.work.output
    if destination.is_fresh or destination.overwrite or output.is_dir() or not os.path.lexists(output):
        return False
    if difference := file_differs(output, runs, passes):
        raise BadInput(
            f"{output} exists, and is not this job's: {difference}. "
            "Choose another output=, or replace it with overwrite=true."
        )
    return True


def _leave_alone(destination: Destination) -> Path:
    work = destination.work
    log.info("%s is already finished, by the same job. overwrite=true computes it again.", work.output)
    with suppress(OSError):
        if work.locks.path.exists():
            with work.locks.gate():
                if work.is_spent() and not work.locks.others():
                    work.remove()
    return work.output


def _as_one_error(failures: Sequence[Failure], runs: Sequence[Run]) -> HookrunError:
    if len(failures) == 1 and len(failures[0][0]) == len(runs):
        return failures[0][1]
    lines = [f"{name_runs(failed, runs)} failed: {error}" for failed, error in failures[:10]]
    if failures[10:]:
        lines.append(f"{len(failures) - 10} more passes failed.")
    kind = BadInput if all(isinstance(error, BadInput) for _, error in failures) else RunFailed
    return kind("\n".join(lines))


@contextmanager
def _writing(destination: Destination) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise destination.with_way_on(disk_error(error, destination.work.output)) from error
    finally:
        destination.leave()


@contextmanager
def _stopping_cleanly(destination: Destination) -> Iterator[None]:
    """Ctrl-C says how to go on. So does SIGTERM, which schedulers send first, unless the program has a use for it."""
    in_main_thread = threading.current_thread() is threading.main_thread()
    takes_signal = in_main_thread and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    if takes_signal:
        signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    except KeyboardInterrupt:
        raise KeyboardInterrupt(f"Interrupted.{destination.way_on()}") from None
    finally:
        if takes_signal:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
