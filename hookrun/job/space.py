"""Whether the output can be written, and will fit."""

import errno
import os
import shutil
from pathlib import Path

from hookrun.common.messages import count, format_bytes, log
from hookrun.errors import BadInput, HookrunError, RunFailed
from hookrun.job.plan import Plan
from hookrun.store.work import Work
from hookrun.store.writer import segment_bytes

_SMALLER = "Store less with reduce=mean (or cls), hook=forward, dtype=float16, fewer layers or dataset.limit"


def check_writable(work: Work) -> None:
    output, folder = work.output, _nearest_existing(work.output.absolute().parent)
    if output.is_dir():
        raise BadInput(f"output={output} is a folder. Name a file, such as output={output / 'results.h5'}.")
    if not folder.is_dir():
        raise BadInput(f"Cannot write {output}: {folder} is not a folder. Choose another output=.")
    if not os.access(folder, os.W_OK | os.X_OK):
        raise BadInput(f"Cannot write {output}: the folder {folder} is read-only. Choose another output=.")
    if work.is_foreign():
        raise BadInput(f"{work.path} is in the way of hookrun's unfinished work. Move it, or choose another output=.")


def check_space(plan: Plan, work: Work) -> None:
    """Logs the plan, and refuses one that cannot fit."""
    total = remaining = 0
    for planned in plan.passes:
        total += planned.samples * planned.sample_bytes
        remaining += max(planned.samples - work.folder(planned.name).count_samples(), 0) * planned.sample_bytes
    compressed = any(run.config.compression == "gzip" for run in plan.runs)
    runs, passes = count(len(plan.runs), "run"), count(len(plan.passes) + len(plan.failures), "pass")
    log.info("%s in %s, about %s%s, to %s", runs, passes, format_bytes(total), " before gzip" * compressed, work.output)

    folder = _nearest_existing(work.output.absolute().parent)
    free = shutil.disk_usage(folder).free
    held_twice = min(total, 3 * max(segment_bytes(planned.built.record) for planned in plan.passes))
    if remaining and remaining + held_twice > free:
        need = f"The job needs about {format_bytes(remaining + held_twice)}"
        have = f"but {folder} has {format_bytes(free)} free"
        if remaining < total:
            raise RunFailed(f"{need} more, {have}. Free some space, and run it again: the work so far is kept.")
        raise RunFailed(f"{need}, {have}. {_SMALLER}, or choose another output=.")
    if compressed and remaining + total > free:
        log.warning("With gzip the merge needs twice the file's size, and only %s is free.", format_bytes(free))


def disk_error(error: OSError, output: Path) -> HookrunError:
    if isinstance(error, FileExistsError):
        return BadInput(f"{output} appeared while the job ran. Move it away, or add overwrite=true.")
    if error.errno in (errno.ENOSPC, errno.EDQUOT):
        return RunFailed(f"The disk is full ({error.strerror}) while writing {output}. Free some space.")
    kind = BadInput if error.errno in (errno.EACCES, errno.EPERM, errno.EROFS, errno.ENAMETOOLONG) else RunFailed
    return kind(f"Cannot write {output}: {error.strerror or error}.")


def _nearest_existing(path: Path) -> Path:
    return next(folder for folder in (path, *path.parents) if os.path.lexists(folder))
