"""Who is working on an output. A lock ends with its process, so none goes stale."""

import os
import socket
import sys
import tempfile
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from itertools import chain, count
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock, Timeout

STALE_SECONDS = 60.0


class Holder(NamedTuple):
    role: str
    slot: int  # a number that was free on its host
    pid: int
    host: str

    @property
    def is_here(self) -> bool:
        return self.host == socket.gethostname()


class _SystemLock:
    """A lock that the system frees when its process dies."""

    def __init__(self, path: Path) -> None:
        self.path, self._lock = path, FileLock(path)

    def take(self) -> bool:
        with suppress(Timeout):
            self._lock.acquire(timeout=0)
        return self._lock.is_locked

    def release(self) -> None:
        self._lock.release()


class _RenewedLock:
    """For a file system with no `flock`: a file that its holder keeps touching, and that is void once it stops."""

    def __init__(self, path: Path) -> None:
        self.path, self._released = path, threading.Event()

    def take(self) -> bool:
        if self._is_abandoned():
            self.path.unlink(missing_ok=True)
        try:
            with self.path.open("x", encoding="utf-8") as file:
                file.write(f"{os.getpid()} {socket.gethostname()}")
        except FileExistsError:
            return False
        threading.Thread(target=self._renew, name="hookrun-lock", daemon=True).start()
        return True

    def release(self) -> None:
        self._released.set()
        self.path.unlink(missing_ok=True)

    def _renew(self) -> None:
        while not self._released.wait(STALE_SECONDS / 6):
            with suppress(OSError):
                os.utime(self.path)

    def _is_abandoned(self) -> bool:
        try:
            # A new file tells the file server's time, from which this machine's may differ.
            with self.path.open(encoding="utf-8") as file, tempfile.TemporaryFile(dir=self.path.parent) as new:
                pid, _, host = file.read().partition(" ")
                age = os.fstat(new.fileno()).st_mtime - os.fstat(file.fileno()).st_mtime
        except FileNotFoundError:
            return False
        return age > STALE_SECONDS or (host == socket.gethostname() and not _is_running(int(pid)))


def _is_running(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except OSError as error:
        return not isinstance(error, ProcessLookupError)
    return True


def _has_system_locks(folder: Path) -> bool:
    if sys.platform != "win32":
        import fcntl

        with tempfile.TemporaryFile(dir=folder) as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except OSError:  # Lustre without its `flock` option, or NFS without its lock service
                return False
    return True


class Locks:
    """One process's view of a folder of locks, each named for its holder. Use it only inside `gate()`."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.slot = 0
        self._held: _SystemLock | _RenewedLock | None = None

    @cached_property
    def _lock(self) -> type[_SystemLock | _RenewedLock]:
        self.path.mkdir(parents=True, exist_ok=True)
        return _SystemLock if _has_system_locks(self.path) else _RenewedLock

    @contextmanager
    def gate(self) -> Iterator[None]:
        """Held for a moment, to look at the other processes and act on what is seen."""
        while True:
            self.path.mkdir(parents=True, exist_ok=True)
            try:
                if (lock := self._lock(self.path / "gate")).take():
                    break
            except FileNotFoundError:
                if self.path.exists():  # or else the process before this one has just removed the folder
                    raise
            time.sleep(0.02)
        try:
            yield
        finally:
            lock.release()

    def others(self) -> list[Holder]:
        holders = []
        for path in list(self.path.glob("*.lock")):
            if self._held is not None and path == self._held.path:
                continue
            if (lock := self._lock(path)).take():
                lock.release()
                path.unlink(missing_ok=True)
            else:
                role, slot, pid, _, host = path.stem.split(",", 4)
                holders.append(Holder(role, int(slot), int(pid), host))
        return holders

    def hold(self, role: str, preferred_slot: int = 0) -> None:
        """Take `role` in place of any other, and a slot: the preferred one, or else the lowest that is free."""
        self.release()
        taken = {holder.slot for holder in self.others() if holder.is_here and holder.role != "job"}
        self.slot = next(slot for slot in chain([preferred_slot], count()) if slot not in taken)
        name = f"{role},{self.slot},{os.getpid()},{uuid.uuid4().hex[:8]},{socket.gethostname()}.lock"
        self._held = self._lock(self.path / name)
        self._held.take()

    def release(self) -> bool:
        """Returns whether a role was held. It needs no gate."""
        held, self._held = self._held, None
        if held is not None:
            held.release()
        return held is not None
