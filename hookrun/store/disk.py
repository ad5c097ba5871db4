"""Writing to a disk that may fill up, in a process that may be killed."""

import errno
import json
import os
import uuid
from pathlib import Path
from typing import Any

import numpy as np

_COPY_BYTES = 8 << 20


def to_json(value: Any, indent: int | None = None) -> str:
    return json.dumps(value, indent=indent, default=_plain)


def _plain(value: Any) -> Any:
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else str(value)


def save_json(path: Path, value: Any, durable: bool = True) -> None:
    """Whole or not at all. Unless it is `durable`, a power cut can still leave the file empty."""
    draft = path.with_name(f"{uuid.uuid4().hex}.draft")
    try:
        with draft.open("w", encoding="utf-8") as file:
            file.write(to_json(value))
            if durable:
                file.flush()
                os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def load_json(path: Path) -> Any:
    """None where the file is missing or broken."""
    try:
        return json.loads(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError, ValueError):
        return None


def prove_room(path: Path, used: int, length: int) -> None:
    """Raises OSError unless a sparse file of `length` bytes can use `used` of them.

    HDF5 crashes when a write fails, and the free space that a disk reports knows nothing of quotas.
    """
    try:
        with path.open("wb") as file:
            file.truncate(length)
            if hasattr(os, "posix_fallocate"):
                os.posix_fallocate(file.fileno(), 0, used)
            else:
                status = os.statvfs(path)
                if status.f_bavail * status.f_frsize < used:
                    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.EOPNOTSUPP):
            raise
    finally:
        path.unlink(missing_ok=True)


def write_at(target: int, data: Any, offset: int) -> None:
    remaining = np.frombuffer(data, np.uint8)
    while remaining.size:
        written = os.pwrite(target, remaining.data, offset)
        remaining, offset = remaining[written:], offset + written


def copy_range(source: int, start: int, target: int, offset: int, count: int) -> None:
    """Inside the kernel where it can."""
    while count:
        try:
            copied = os.copy_file_range(source, target, count, start, offset)
        except (AttributeError, OSError):
            copied = 0
        if not copied:
            data = os.pread(source, min(count, _COPY_BYTES), start)
            if not data:
                raise OSError(errno.EIO, "a file of unfinished work is cut short")
            write_at(target, data, offset)
            copied = len(data)
        start, offset, count = start + copied, offset + copied, count - copied
