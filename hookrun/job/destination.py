"""Where a job writes, and how the user gets back to it after a stop."""

import re
import shlex
from contextlib import suppress
from itertools import count
from pathlib import Path

from hookrun.common.messages import log
from hookrun.common.schema import Run
from hookrun.errors import BadInput, HookrunError, RunFailed
from hookrun.store.work import Work

_DATED_FOLDER = re.compile(r"(.*\d\d-\d\d-\d\d)(_\d+)?")


class Destination:
    """`command` is what the user typed, and empty for a call from Python."""

    def __init__(self, run: Run, command: str) -> None:
        self.work, self._command = Work(Path(str(run.config.output))), command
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
        for number in count(2):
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
        if not self._command:
            return f"\nThe work so far is kept. The same call with output={output!r} goes on from it."
        words = shlex.split(self._command)
        if not any(map(_names_output, words)):
            words.append(f"output={output}")
        return f"\nThe work so far is kept. This goes on from it:\n  {shlex.join(words)}"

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


def _names_output(override: str) -> bool:
    return override.lstrip("+").startswith("output=")
