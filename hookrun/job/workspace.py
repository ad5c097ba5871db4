"""Where a job writes: whether it can and will fit, and how the user gets back to it after a stop."""

import errno
import itertools
import os
import re
import shlex
import shutil
import sys
from contextlib import suppress
from pathlib import Path

from hookrun.common.messages import count, format_bytes, log
from hookrun.common.schema import Run
from hookrun.errors import BadInput, HookrunError, RunFailed
from hookrun.runner.plan import Plan
from hookrun.store.disk import has_sparse_files
from hookrun.store.work import Work
from hookrun.store.writer import segment_bytes

_SMALLER = "Store less with reduce=mean (or cls), hook=forward, dtype=float16, fewer layers or dataset.limit"
_DATED_FOLDER = re.compile(r"(.*\d\d-\d\d-\d\d)(_\d+)?")


class Destination:
    """The output and its unfinished work. `command` is what the user typed, and empty for a call from Python."""

    def __init__(self, run: Run, command: str) -> None:
        self.work, self.command, self.overwrite = Work(Path(str(run.config.output))), command, run.config.overwrite
        is_typed = any(map(_names_output, run.overrides))
        self._dated = None if is_typed else _DATED_FOLDER.fullmatch(str(self.work.output.parent))
        self._made_folders: list[Path] = []

    @property
    def is_fresh(self) -> bool:
        """A dated folder is made anew, so that two jobs of the same second get one each."""
        return self._dated is not None

    def make_folder(self) -> None:
        folder = self.work.output.parent
        absent = [parent for parent in folder.parents if not parent.exists()]
        folder.parent.mkdir(parents=True, exist_ok=True)
        for number in itertools.count(2):
            try:
                folder.mkdir()
                self._made_folders = [folder, *absent]
                break
            except FileExistsError:
                if not self._dated:
                    break
                folder = Path(f"{self._dated[1]}_{number}")
        if folder != self.work.output.parent:
            self.work = Work(folder / self.work.output.name)
            log.info("Another job of the same second took that folder, so this one writes %s", self.work.output)

    def way_on(self) -> str:
        """How to go on, where there is work to go on from."""
        output = str(self.work.output)
        if not self.work.holds_results():
            return ""
        if not self.command:
            return f"\nThe work so far is kept. The same call with output={output!r} goes on from it."
        words = shlex.split(self.command)
        if not any(map(_names_output, words)):
            words.append(f"output={output}")
        return f"\nThe work so far is kept. This goes on from it:\n  {_for_shell(words)}"

    def with_way_on(self, error: HookrunError) -> HookrunError:
        if not (way_on := self.way_on()):
            return error
        extended = (BadInput if isinstance(error, BadInput) else RunFailed)(f"{error}{way_on}")
        extended.__cause__ = error.__cause__
        return extended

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
        for folder in (work.locks.path, work.path, *self._made_folders):
            with suppress(OSError):
                folder.rmdir()


def _for_shell(words: list[str]) -> str:
    if sys.platform == "win32":  # cmd knows only double quotes, and PowerShell takes them too
        return " ".join(word if re.fullmatch(r"[\w.=:/\\+-]+", word) else f'"{word}"' for word in words)
    return shlex.join(words)


def _names_output(override: str) -> bool:
    return override.lstrip("+").startswith("output=")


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
    gzip = " before gzip" if compressed else ""
    log.info("%s in %s, about %s%s, to %s", runs, passes, format_bytes(total), gzip, work.output)

    folder = _nearest_existing(work.output.absolute().parent)
    free = shutil.disk_usage(folder).free
    held_twice = min(total, 3 * max(segment_bytes(planned.record) for planned in plan.passes))
    if not has_sparse_files():
        held_twice = total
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
    in_use = sys.platform == "win32" and error.errno == errno.EACCES and output.exists()
    hint = " Close it in any program that has it open." if in_use else ""
    return kind(f"Cannot write {output}: {error.strerror or error}.{hint}")


def _nearest_existing(path: Path) -> Path:
    return next(folder for folder in (path, *path.parents) if os.path.lexists(folder))
