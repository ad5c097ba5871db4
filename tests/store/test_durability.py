"""Failures of the disk and of the process, at every step of writing and merging."""

import errno
import os
import socket
import subprocess
import threading
import time
from itertools import count

import h5py
import numpy as np
import pytest
from store_helpers import ACTIVATION, chunk, finish, pass_record, run_record, write_segments

from hookrun.store import locks, merge, writer
from hookrun.store.locks import Locks

VALUES = np.random.default_rng(0).normal(size=(6, 50)).astype("f4")


def unmerged(output, compression="none"):
    sittings = [[chunk([i, i + 1], {ACTIVATION: VALUES[i : i + 2]})] for i in (4, 0, 2)]
    return write_segments(output, pass_record(6, [run_record(compression=compression)]), *sittings)


def stored(path):
    with h5py.File(path) as file:
        return file["runs/0/layers/conv/activation"][:]


def fail_at(patch, step):
    """The disk is full from the given call to the system onwards."""
    calls = count()

    def failing(real):
        def call(*args, **kwargs):
            if next(calls) >= step:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            return real(*args, **kwargs)

        return call

    for name in ("write", "copy_file_range", "fsync", "replace", "link", "posix_fallocate"):
        if hasattr(os, name):
            patch.setattr(os, name, failing(getattr(os, name)))


@pytest.mark.parametrize("compression", ["none", "gzip"])
def test_a_merge_that_fails_at_any_step_goes_on_to_the_same_file(tmp_path, monkeypatch, compression):
    monkeypatch.setattr(merge, "_SYNC_BYTES", 1)
    monkeypatch.setattr(os, "fsync", lambda _: None)
    for step in count():
        work = unmerged(tmp_path / f"{step}.h5", compression)
        with monkeypatch.context() as patch:
            fail_at(patch, step)
            try:
                finish(work)
                break
            except OSError as error:
                assert error.errno == errno.ENOSPC
        assert not work.output.exists()
        for path in work.path.rglob("*"):
            assert path.is_dir() or not h5py.is_hdf5(path) or np.array_equal(stored(path), VALUES)
        np.testing.assert_array_equal(stored(finish(work)), VALUES)
    assert step > 10


def test_the_merge_frees_segments_as_it_goes(tmp_path, monkeypatch):
    monkeypatch.setattr(merge, "_SYNC_BYTES", 1)
    work, left = unmerged(tmp_path / "r.h5"), []
    merge.merge(work, [work.folder("0")], False, lambda _: left.append(len(list(work.path.rglob("*.data")))))
    assert left[-1] <= 1


def test_a_file_that_appears_meanwhile_is_replaced_only_when_asked(tmp_path):
    work = unmerged(tmp_path / "r.h5")
    work.output.write_text("precious")
    with pytest.raises(FileExistsError):
        finish(work)
    assert work.output.read_text() == "precious"
    np.testing.assert_array_equal(stored(finish(work, overwrite=True)), VALUES)


@pytest.mark.parametrize("harm", ["zeroed", "cut", "gone", "empty index"])
def test_a_segment_that_a_power_cut_harmed_counts_as_not_done(tmp_path, harm):
    folder = unmerged(tmp_path / "r.h5").folder("0")
    segment = next(folder.segments())
    if harm == "gone":
        segment.data_path.unlink()
    elif harm == "empty index":
        segment.path.write_bytes(b"")
    else:
        segment.data_path.write_bytes(bytes(400 if harm == "zeroed" else 100))
    folder.drop_damaged(alone=True)
    assert folder.finished(6, count_unreadable=True).tolist() == [True] * 4 + [False] * 2
    assert len(list(folder.path.glob("*.data"))) == 2


def test_work_done_twice_is_stored_once(tmp_path):
    work = unmerged(tmp_path / "r.h5")
    write_segments(work.output, pass_record(6), [chunk([1, 2], {ACTIVATION: VALUES[1:3]})])
    assert work.folder("0").finished(6, count_unreadable=True).all()
    with h5py.File(finish(work)) as file:
        assert file["report/samples_fired"][0] == 6


def test_chunks_before_a_failure_are_kept(tmp_path):
    def broken():
        raise RuntimeError("the copy failed")

    folder = write_segments(tmp_path / "r.h5", pass_record(6)).folder("0")
    with pytest.raises(RuntimeError, match="the copy failed"), writer.Writer(folder.path, pass_record(6), int) as out:
        out.add(lambda: chunk([0], {ACTIVATION: VALUES[:1]}))
        out.add(broken)
    assert folder.count_samples() == 1


def test_a_segment_is_committed_while_the_model_is_busy(tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "COMMIT_SECONDS", 0.01)
    committed, commit = threading.Event(), writer.OpenSegment.commit
    monkeypatch.setattr(writer.OpenSegment, "commit", lambda self: (commit(self), committed.set()))
    folder = write_segments(tmp_path / "r.h5", pass_record(6)).folder("0")
    with writer.Writer(folder.path, pass_record(6), int) as out:
        out.add(lambda: chunk([0], {ACTIVATION: VALUES[:1]}))
        assert committed.wait(60)


def test_locks_show_the_living_and_hand_out_free_slots(tmp_path):
    first, second, third = (Locks(tmp_path) for _ in range(3))
    first.hold("task")
    second.hold("task")
    assert [(other.role, other.slot, other.pid) for other in first.others()] == [("task", 1, os.getpid())]
    first.release()
    third.hold("task")
    assert third.slot == 0
    assert len(first.others()) == 2
    second.release()
    third.release()


def test_a_segment_whose_data_is_gone_is_done_again(tmp_path):
    folder = unmerged(tmp_path / "r.h5").folder("0")
    next(folder.segments()).data_path.unlink()
    assert folder.finished(6, count_unreadable=True).tolist() == [True] * 4 + [False] * 2


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK])
def test_without_flock_a_lock_lasts_as_long_as_its_process(tmp_path, monkeypatch, code):
    def refuse(*_):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(pytest.importorskip("fcntl"), "flock", refuse)
    monkeypatch.setattr(locks, "STALE_SECONDS", 0.6)
    ended = subprocess.Popen(["true"])
    ended.wait()
    for name, host in (("gate", "far"), ("task,0,1,a,far.lock", "far"), ("job,0,2,b,here.lock", socket.gethostname())):
        (tmp_path / name).write_text(f"{ended.pid} {host}")
    living, watcher = Locks(tmp_path), Locks(tmp_path)
    assert [other.host for other in watcher.others()] == ["far"]  # of a process here, the system knows at once
    living.hold("task")
    time.sleep(0.8)
    with watcher.gate():
        assert [other.pid for other in watcher.others()] == [os.getpid()]
    living.release()
    assert not list(tmp_path.iterdir())
