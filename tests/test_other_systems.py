"""Whole jobs on Linux made to look like Windows and macOS: without the calls that they lack, and under their rules."""

import errno
import io
import multiprocessing
import os
import shutil
import sys
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import hookrun
from hookrun.errors import BadInput, RunFailed
from hookrun.job import workspace
from hookrun.store import disk

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="imitates the other systems on Linux")

LINUX_ONLY = ("copy_file_range", "posix_fallocate", "sched_getaffinity")
POSIX_ONLY = ("pread", "pwrite", "statvfs", "fork", "getuid", "geteuid", "getpgid", "killpg", "sysconf", "uname")
X = torch.arange(48.0).reshape(12, 4).sin()


def is_open(path):
    for descriptor in Path("/proc/self/fd").iterdir():
        with suppress(OSError):
            if descriptor.samefile(path):
                return True
    return False


@pytest.fixture
def macos(monkeypatch):
    for name in LINUX_ONLY:
        monkeypatch.delattr(os, name)


@pytest.fixture
def windows(macos, monkeypatch):
    def unless_open(action):
        def act(*paths, **keywords):
            for path in paths:
                if not keywords and os.path.isfile(path) and is_open(path):
                    raise PermissionError(errno.EACCES, "The file is being used by another process", str(path))
            return action(*paths, **keywords)

        return act

    def needing_an_encoding(encoding, _=2):
        assert encoding, "Windows does not take text for UTF-8"
        return encoding

    room = shutil.disk_usage(".")
    monkeypatch.setattr(shutil, "disk_usage", lambda _: room)
    monkeypatch.setattr(io, "text_encoding", needing_an_encoding)
    monkeypatch.setattr("hookrun.runner.machine._quota", lambda _: None)
    for name in POSIX_ONLY:
        monkeypatch.delattr(os, name)
    for name in ("unlink", "replace", "rename"):
        monkeypatch.setattr(os, name, unless_open(getattr(os, name)))
    for module in (disk, workspace):
        monkeypatch.setattr(module, "sys", SimpleNamespace(platform="win32"))
    monkeypatch.setattr(disk, "_PAUSES", (0.01,))


class Fragile(torch.nn.Sequential):
    is_broken = False

    def forward(self, x):
        if Fragile.is_broken and (x == X[-1]).all(1).any():
            raise ValueError("broken")
        return super().forward(x)


@pytest.mark.parametrize("compression", ["none", "gzip"])
@pytest.mark.parametrize("system", ["macos", "windows"])
def test_a_job_stops_goes_on_and_is_shown(request, monkeypatch, hookrun_cli, system, compression):
    model = Fragile(torch.nn.Linear(4, 3), torch.nn.Linear(3, 2))
    keys = {"layers": "0", "batch_size": 2, "compression": compression, "output": "résultats.h5"}
    request.getfixturevalue(system)
    with monkeypatch.context() as patch, pytest.raises(RunFailed, match="work so far is kept"):
        patch.setattr(Fragile, "is_broken", True)
        hookrun.run(model, X, **keys)
    with hookrun.run(model, X, **keys) as results:
        np.testing.assert_allclose(results["0"].activation[:], model[0](X).detach(), atol=1e-6)
    assert hookrun_cli("report", "résultats.h5", "-o", "page.html").status == 0
    assert sorted(os.listdir()) == ["page.html", "résultats.h5"]


def test_on_windows_an_open_file_is_not_replaced_and_the_work_is_kept(windows, tmp_path):
    model, keys = torch.nn.Sequential(torch.nn.Linear(4, 3)), {"layers": "0", "output": tmp_path / "r.h5"}
    with hookrun.run(model, X, **keys), pytest.raises(BadInput, match=r"(?s)Close it.*work so far is kept"):
        hookrun.run(model, X[:5], overwrite=True, **keys)
    with hookrun.run(model, X[:5], overwrite=True, **keys) as results:
        assert len(results["0"].activation) == 5


def test_on_windows_the_command_that_goes_on_has_double_quotes(windows):
    words = ["hookrun", r"dataset.path=C:\My Photos", "layers=[a,b]", r"output=out\r.h5"]
    assert workspace._for_shell(words) == r'hookrun "dataset.path=C:\My Photos" "layers=[a,b]" output=out\r.h5'


def test_an_array_goes_to_a_spawned_process(record):
    array = record(torch.nn.Sequential(torch.nn.Linear(4, 3)), X, layers="0")["0"].activation
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        np.testing.assert_array_equal(pool.apply(np.asarray, [array]), array[:])
