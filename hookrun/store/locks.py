"""Who is working on an output. The system frees a lock when its process dies, so none goes stale."""

import os
import socket
import uuid
from contextlib import AbstractContextManager
from itertools import count
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock, Timeout


class Holder(NamedTuple):
    role: str
    slot: int  # the lowest number that was free on its host
    pid: int
    host: str

    @property
    def is_here(self) -> bool:
        return self.host == socket.gethostname()


class Locks:
    """One process's view of a folder of locks, each named for its holder. Use it only inside `gate()`."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.slot = 0
        self._held: FileLock | None = None

    def gate(self) -> AbstractContextManager[object]:
        """Held for a moment, to look at the other processes and act on what is seen."""
        self.path.mkdir(parents=True, exist_ok=True)
        return FileLock(self.path / "gate").acquire(poll_interval=0.02)

    def others(self) -> list[Holder]:
        holders = []
        for path in self.path.glob("*.lock"):
            if self._held is not None and path.name == Path(self._held.lock_file).name:
                continue
            try:
                with FileLock(path, timeout=0):
                    pass
                path.unlink(missing_ok=True)
            except Timeout:
                role, slot, pid, _, host = path.stem.split(",", 4)
                holders.append(Holder(role, int(slot), int(pid), host))
        return holders

    def hold(self, role: str) -> None:
        """Take `role` in place of any other, and a slot."""
        self.release()
        taken = {holder.slot for holder in self.others() if holder.is_here and holder.role != "job"}
        self.slot = next(slot for slot in count() if slot not in taken)
        name = f"{role},{self.slot},{os.getpid()},{uuid.uuid4().hex[:8]},{socket.gethostname()}.lock"
        self._held = FileLock(self.path / name)
        self._held.acquire()

    def release(self) -> bool:
        """Returns whether a role was held. It needs no gate."""
        held, self._held = self._held, None
        if held is not None:
            held.release()
        return held is not None
