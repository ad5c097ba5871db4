"""This process's share of the machine. Imports no torch, since some of it must come first."""

import atexit
import ctypes
import gc
import math
import os
import sys
from pathlib import Path

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8
_share = (0, 1)
_importing = False


def tune_process() -> None:
    """Settings for the whole process, and so for the command line only."""
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # cuBLAS is deterministic only with this
    if "torch" not in sys.modules:
        global _importing
        _importing = True
        gc.disable()  # the imports make a million objects that all stay, and collecting would visit them many times
        atexit.register(gc.freeze)  # as would the interpreter's exit
        if usable_cores() < visible_cores():
            os.environ.setdefault("OMP_NUM_THREADS", str(usable_cores()))
    mallopt = getattr(ctypes.CDLL(None), "mallopt", None) if sys.platform == "linux" else None
    if mallopt:
        # glibc gives large blocks back to the system at once, so each batch would fault all its pages in anew.
        mallopt(_M_MMAP_THRESHOLD, 1 << 30)
        mallopt(_M_TRIM_THRESHOLD, 1 << 30)
        mallopt(_M_ARENA_MAX, 1)  # a thread's own arena returns its memory whatever the thresholds say


def imports_are_done() -> None:
    global _importing
    if _importing:
        _importing = False
        gc.freeze()
        gc.enable()


def share_machine(slot: int, slots: int) -> None:
    """Use one of `slots` equal parts of the cores, and that slot's GPU."""
    import torch

    global _share
    _share = (slot, slots)
    torch.set_num_threads(usable_cores())


def slot() -> int:
    return _share[0]


def usable_cores(cgroup: Path = Path("/sys/fs/cgroup")) -> int:
    """The cores that this process may use, by its affinity, its container's quota and its share."""
    return max(1, min(visible_cores(), _quota(cgroup) or sys.maxsize) // _share[1])


def visible_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _quota(cgroup: Path) -> int | None:
    for files in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        try:
            quota, period = map(int, " ".join((cgroup / name).read_text() for name in files).split())
        except (OSError, ValueError):  # absent, or "max"
            continue
        return math.ceil(quota / period) if quota > 0 else None
    return None
