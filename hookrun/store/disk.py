"""Writing to a disk that may fill up, in a process that may be killed."""

import errno
import json
import os
import shutil
import sys
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

import numpy as np

from hookrun.errors import RunFailed

Result = TypeVar("Result")

_COPY_BYTES = 8 << 20
_PAUSES = (0.01, 0.05, 0.2, 1.0)  # seconds


def to_json(value: Any) -> str:
    return json.dumps(value, default=_plain)


def _plain(value: Any) -> Any:
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else str(value)


def has_sparse_files() -> bool:
    """Whether a file takes room only where it was written. On Windows it takes its whole length at once."""
    return sys.platform != "win32"


def when_free(action: Callable[[], Result]) -> Result:
    """Windows refuses to touch a file while another shard, or a virus scanner, has it open for a moment."""
    for pause in _PAUSES if sys.platform == "win32" else ():
        try:
            return action()
        except PermissionError:
            time.sleep(pause)
    return action()


def save_json(path: Path, value: Any, durable: bool = True) -> None:
    """Whole or not at all. Unless it is `durable`, a power cut can still leave the file empty."""
    draft = path.with_name(f"{uuid.uuid4().hex}.draft")
    try:
        with draft.open("w", encoding="utf-8") as file:
            file.write(to_json(value))
            if durable:
                file.flush()
                os.fsync(file.fileno())
        when_free(lambda: draft.replace(path))
    finally:
        draft.unlink(missing_ok=True)


def load_json(path: Path) -> Any:
    """None where the file is missing or broken."""
    try:
        return json.loads(when_free(path.read_bytes))
    except (FileNotFoundError, NotADirectoryError, ValueError):
        return None


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """For what `-o` names: a draft with the same suffix, which takes the path's place if the block ends well."""
    draft = path.with_name(f".{os.getpid()}.{path.name}")
    try:
        yield draft
        draft.replace(path)
    except OSError as error:
        raise RunFailed(f"Cannot write {path}: {error.strerror or error}. Name another place with -o.") from None
    finally:
        if os.path.lexists(draft):
            draft.unlink()


def prove_room(path: Path, used: int, length: int) -> None:
    """Raises OSError unless a file of `length` bytes can use `used` of them.

    HDF5 crashes when a write fails, and the free space that a disk reports knows nothing of quotas.
    """
    try:
        with path.open("wb") as file:
            if has_sparse_files():
                file.truncate(length)
            if hasattr(os, "posix_fallocate"):
                os.posix_fallocate(file.fileno(), 0, used)
            elif shutil.disk_usage(path.parent).free < (used if has_sparse_files() else length):
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.EOPNOTSUPP):
            raise
    finally:
        path.unlink(missing_ok=True)


def write_at(target: int, data: Any, offset: int) -> None:
    """Moves the file's position, so only one thread may write to it."""
    remaining = np.frombuffer(data, np.uint8)
    os.lseek(target, offset, os.SEEK_SET)
    while remaining.size:
        remaining = remaining[os.write(target, remaining.data) :]


def copy_range(source: BinaryIO, start: int, target: int, offset: int, count: int) -> None:
    """Inside the kernel where it can."""
    while count:
        try:
            copied = os.copy_file_range(source.fileno(), target, count, start, offset)
        except (AttributeError, OSError):
            copied = 0
        if not copied:
            source.seek(start)
            data = source.read(min(count, _COPY_BYTES))
            if not data:
                raise OSError(errno.EIO, "a file of unfinished work is cut short")
            write_at(target, data, offset)
            copied = len(data)
        start, offset, count = start + copied, offset + copied, count - copied
