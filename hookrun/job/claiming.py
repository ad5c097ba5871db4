"""Taking up the unfinished work on an output: only that of the same job, and not while another process has it."""

import shutil
import time
from collections.abc import Sequence

from hookrun.errors import BadInput
from hookrun.job.fingerprint import (
    Fingerprint,
    behaves_alike,
    fingerprints,
    fingerprints_differ,
    pass_fingerprints,
    work_differs,
)
from hookrun.job.mending import follow_mended_data
from hookrun.job.recheck import committed_rows_differ
from hookrun.runner.plan import Plan
from hookrun.store.locks import Holder
from hookrun.store.work import Work

WHOLE_JOB, TASK = "job", "task"

_ORPHAN_SECONDS = 30
_FREE_TO_CHANGE = ("dataset.on_error", "code", "example")  # the committed rows show whether an edit matters


def shard_role(shard: int, shards: int) -> str:
    return f"shard {shard} of {shards}"


def refuse_rivals(work: Work, role: str) -> None:
    """Raises if another process is at work that `role` would disturb. Workers whose launcher died are stopped."""
    deadline = time.monotonic() + _ORPHAN_SECONDS
    while work.locks.path.exists():
        with work.locks.gate():
            others = work.locks.others()
            orphans = all(other.role == TASK and other.is_here for other in others)
            if orphans:
                for lease in work.path.glob("launch-*"):
                    shutil.rmtree(lease, ignore_errors=True)
        if not (others and orphans and time.monotonic() < deadline):
            return _refuse(work, [other for other in others if _clashes(role, other.role)])
        time.sleep(0.2)


def _clashes(role: str, other: str) -> bool:
    is_sibling = role.startswith("shard") and other != role and other.split()[2:] == role.split()[2:]
    return not is_sibling


def _refuse(work: Work, rivals: Sequence[Holder]) -> None:
    if rivals:
        rival = min(rivals, key=lambda holder: holder.role)
        doing = f", {rival.role}" if rival.role.startswith("shard") else ""
        raise BadInput(
            f"Another hookrun (process {rival.pid} on {rival.host}{doing}) is writing {work.output}. "
            "Wait for it or stop it, or choose another output=."
        )


def claim(work: Work, plan: Plan, role: str, overwrite: bool) -> None:
    """Hold `role` on the work, with every segment in it known to be this job's."""
    folders, runs = [work.folder(planned.name) for planned in plan.passes], fingerprints(plan)
    while True:
        refuse_rivals(work, role)
        # Reading the finished samples takes long, so it is done outside the gate, and again if the job changed.
        saved = work.load_job()
        difference = _difference(work, plan, saved) if saved is not None else None
        with work.locks.gate():
            if work.load_job() != saved:
                continue
            others = work.locks.others()
            _refuse(work, [other for other in others if _clashes(role, other.role)])
            if difference and not others:
                difference = _reconcile(work, plan, saved or [], difference)
            if difference and not overwrite:
                raise BadInput(
                    f"{work.path} holds unfinished work of another job: {difference}. Undo that to go on with it, "
                    "choose another output=, or start afresh with overwrite=true."
                )
            if difference or saved is None:
                _refuse(work, others)
                work.clear()
                saved = None
            known = [{**was, **now} for was, now in zip(saved or runs, runs, strict=True)]
            if known != saved:
                work.save_job(known)
            if not work.merging.exists():
                for folder in folders:
                    folder.drop_damaged(alone=not others)
            return work.locks.hold(role)


def _difference(work: Work, plan: Plan, saved: list[Fingerprint]) -> str | None:
    difference = fingerprints_differ(saved, fingerprints(plan), ignoring=_FREE_TO_CHANGE)
    for planned in plan.passes:
        folder, first = work.folder(planned.name), planned.runs[0].index
        difference = difference or work_differs(planned, folder)
        if not difference and not work.merging.exists():
            was, now = saved[first], pass_fingerprints(planned)[first]
            edited = any(was.get(key, now[key]) != now[key] for key in ("code", "sources"))
            edited |= not behaves_alike(was, now)
            if edited or planned.setup.supplied.model is not None:  # whose code may lie in no file
                difference = committed_rows_differ(planned, folder, edited)
    return difference


def _reconcile(work: Work, plan: Plan, saved: list[Fingerprint], difference: str) -> str | None:
    """Settles the differences that make no finished row wrong, and returns any other."""
    if not work.holds_results():
        work.clear()
        saved[:] = fingerprints(plan)
        work.save_job(saved)
        return None
    folders = [work.folder(planned.name) for planned in plan.passes]
    has_other_passes = not work.begun_passes() <= {folder.path for folder in folders}
    if len(saved) != len(plan.runs) or has_other_passes or work.merging.exists():
        return difference
    begun = list(saved)
    for planned, folder in zip(plan.passes, folders, strict=True):
        if not folder.indexes():  # such as a pass that failed, and whose model or config has been mended since
            shutil.rmtree(folder.path, ignore_errors=True)
            for index, fingerprint in pass_fingerprints(planned).items():
                begun[index] = fingerprint
    remaining = _difference(work, plan, begun) if begun != saved else difference
    runs = fingerprints(plan)
    only_data = not fingerprints_differ(begun, runs, ignoring=(*_FREE_TO_CHANGE, "data"))
    if not (remaining and only_data and work.met_unreadable.exists()) or plan.failures:
        return remaining
    data_changed = fingerprints_differ(begun, runs, _FREE_TO_CHANGE) or any(map(work_differs, plan.passes, folders))
    if not (data_changed and follow_mended_data(plan, work)):
        return remaining
    # The model's code may have been edited at the same time.
    return _difference(work, plan, [was | {"data": now["data"]} for was, now in zip(begun, runs, strict=True)])
