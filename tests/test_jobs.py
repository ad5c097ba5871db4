"""Whole jobs from the command line: resuming, refusing and sharding. The truth is the model's arithmetic in NumPy."""

import errno
import os
import pickle
import shlex
import shutil
import signal
import subprocess
import sys
import threading
from pathlib import Path
from types import SimpleNamespace

import h5py
import numpy as np
import pytest
from PIL import Image

from hookrun.config import runs_from_keys
from hookrun.errors import RunFailed
from hookrun.job import Launcher, run_job
from hookrun.store import open_results, segments
from hookrun.store.work import Work

SAMPLES = 40
# A sample's first feature is its number. The model notes each, and acts on a file named `trap`.
MODEL = """
import os, signal
from pathlib import Path
import torch

class Net(torch.nn.Module):
    def __init__(self, name):
        super().__init__()
        self.name, self.fc, self.head = name, torch.nn.Linear(4, 3), torch.nn.Linear(3, 2)

    def forward(self, x):
        numbers = [int(number) for number in x[:, 0].tolist()]
        name, number, action = Path("trap").read_text().split() if Path("trap").exists() else ("", 0, "")
        if name == self.name and int(number) in numbers:
            if action == "raise":
                raise ValueError("trapped")
            signal.raise_signal(getattr(signal, action))
        with open("seen", "a") as seen:
            seen.writelines(f"{self.name} {number}\\n" for number in numbers)
        return self.head(self.fc(x).tanh())

def build(name="a"):
    return Net(name)

def for_pictures():
    return torch.nn.Sequential(torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten(), torch.nn.Linear(3, 2))
"""
JOB = shlex.split(
    "model=custom model.factory=net.py:build model.checkpoint=weights.pt dataset.path=x.npy layers=fc target=0 "
    "device=cpu batch_size=4 output=out/r.h5"
)
KEYS = {**dict(word.split("=") for word in JOB[:5]), "target": 0, "device": "cpu"}
OUTPUT = Path("out/r.h5")


def job(*changes):
    changed = {change.partition("=")[0] for change in changes}
    return [*changes, *(word for word in JOB if word.partition("=")[0] not in changed)]


def save_weights(seed):
    import torch

    rng = np.random.default_rng(seed)
    shapes = {"fc.weight": (3, 4), "fc.bias": (3,), "head.weight": (2, 3), "head.bias": (2,)}
    weights = {name: (rng.normal(size=shape) / 20).astype("f4") for name, shape in shapes.items()}
    torch.save({name: torch.tensor(values) for name, values in weights.items()}, "weights.pt")
    return weights


@pytest.fixture
def check(hookrun_cli):
    """Sets up the model and its data, and gives a function that checks the finished file."""
    Path("net.py").write_text(MODEL)
    inputs = np.random.default_rng(0).normal(size=(SAMPLES, 4)).astype("f4")
    inputs[:, 0] = np.arange(SAMPLES)
    np.save("x.npy", inputs)
    weights = save_weights(0)
    activation = inputs @ weights["fc.weight"].T + weights["fc.bias"]
    gradient = weights["head.weight"][0] * (1 - np.tanh(activation) ** 2)

    def check_file(outcome, path=OUTPUT):
        assert outcome.status == 0, outcome.err
        assert not Path(f"{path}.partial").exists()
        with h5py.File(path) as file:
            for run in file["runs"].values():
                np.testing.assert_allclose(run["layers/fc/activation"], activation, atol=1e-5)
                np.testing.assert_allclose(run["layers/fc/gradient"], gradient, atol=1e-5)

    return check_file


def stop_midway(hookrun_cli, *arguments, trap="a 30 raise"):
    Path("trap").write_text(trap)
    outcome = hookrun_cli(*(arguments or JOB))
    Path("trap").unlink()
    Path("seen").unlink()
    return outcome


def seen(name="a"):
    return {int(line.split()[1]) for line in Path("seen").read_text().splitlines() if line.startswith(name)}


def snapshot(folder="out"):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file() and "locks" not in path.parts}


@pytest.mark.parametrize(("action", "status"), [("raise", 1), ("SIGTERM", 130), ("SIGINT", 130)])
def test_the_printed_command_goes_on_from_a_stop(hookrun_cli, check, action, status):
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background shell ignores it
    try:
        stopped = stop_midway(hookrun_cli, *JOB[:-1], trap=f"a 30 {action}")
    finally:
        signal.signal(signal.SIGINT, previous)
    assert stopped.status == status
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    assert not list(Path().rglob("*.h5"))
    _, *command = shlex.split(stopped.err.splitlines()[-1])
    check(hookrun_cli(*command), command[-1].removeprefix("output="))
    assert seen() >= set(range(30, SAMPLES))
    assert not seen() & set(range(16, 24))


def test_a_resume_may_change_what_changes_no_tensor(hookrun_cli, check):
    stop_midway(hookrun_cli)
    os.rename("x.npy", "moved.npy")
    os.rename("weights.pt", "moved.pt")
    changes = ("dataset.path=moved.npy", "model.checkpoint=moved.pt", "batch_size=3", "shards=2", "overwrite=true")
    check(hookrun_cli(*job(*changes)))
    assert 20 not in seen()


def test_a_failed_pass_does_not_hold_up_the_others(hookrun_cli, check):
    sweep = ["-m", *job("model.kwargs.name=a,b,c")]
    for trap in ("b 0 raise", "b 30 raise"):  # in the dry run, and in the real one
        failed = stop_midway(hookrun_cli, *sweep, trap=trap)
        assert failed.status == 1
        assert "Run 1 (model.kwargs.name=b)" in failed.err
        assert "trapped" in failed.err
        assert not OUTPUT.exists()
    check(hookrun_cli(*sweep))
    assert 39 in seen("b")
    assert 20 not in seen("a") | seen("b") | seen("c")


def test_bad_input_in_the_last_run_writes_nothing(hookrun_cli, check):
    refused = hookrun_cli("-m", *job("seed=0,1", "layers=fc,cf"))
    assert refused.status == 2
    assert not Path("out").exists()


def test_a_finished_file_is_left_alone_unless_asked(hookrun_cli, check):
    check(hookrun_cli(*JOB))
    before = OUTPUT.stat()
    again = hookrun_cli(*job("batch_size=7"))
    assert "already finished" in again.err
    assert (OUTPUT.stat().st_ino, OUTPUT.stat().st_mtime_ns) == (before.st_ino, before.st_mtime_ns)
    assert stop_midway(hookrun_cli, *job("overwrite=true", "seed=1")).status == 1
    assert OUTPUT.stat().st_ino == before.st_ino
    check(hookrun_cli(*job("overwrite=true", "seed=1")))
    assert "seed: 1" in open_results(OUTPUT).config


def change_a_sample():
    inputs = np.load("x.npy")
    inputs[5, 1] += 1
    np.save("x.npy", inputs)


@pytest.mark.parametrize("finished", [False, True])
@pytest.mark.parametrize(
    ("change", "overrides", "message"),
    [
        (change_a_sample, [], "the data differs"),
        (lambda: save_weights(1), [], "weights differ"),
        (lambda: None, ["target=1"], "target was 0 and is now 1"),
        (lambda: None, ["-m", "seed=0,1"], "has 1 run, and this job has 2"),
    ],
)
def test_another_job_is_refused_and_nothing_is_lost(hookrun_cli, check, finished, change, overrides, message):
    hookrun_cli(*JOB) if finished else stop_midway(hookrun_cli)
    before = snapshot()
    change()
    refused = hookrun_cli(*job(*overrides))
    assert (refused.status, snapshot()) == (2, before)
    assert message in refused.err
    assert hookrun_cli(*job(*overrides, "overwrite=true")).status == 0
    assert 20 in seen()


@pytest.mark.parametrize("finished", [False, True])
def test_a_change_that_the_fingerprint_misses_is_found(hookrun_cli, check, monkeypatch, finished):
    monkeypatch.setattr("hookrun.data.samples.Samples.fingerprint", lambda self: "the same")
    hookrun_cli(*JOB) if finished else stop_midway(hookrun_cli)
    change_a_sample()
    assert "has changed" in hookrun_cli(*JOB).err


@pytest.mark.parametrize("path", ["out/r.h5", "out/r.h5.partial/notes.txt", "out"])
def test_other_files_in_the_way_are_untouched(hookrun_cli, check, path):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text("precious")
    assert hookrun_cli(*JOB).status == 2
    assert Path(path).read_text() == "precious"


def test_a_read_only_folder_is_refused_before_the_model_is_built(hookrun_cli, check, monkeypatch):
    monkeypatch.setattr(os, "access", lambda path, mode: not mode & os.W_OK)  # root may write anywhere
    refused = hookrun_cli(*JOB)
    assert refused.status == 2
    assert "read-only" in refused.err
    assert not Path("seen").exists()


def test_a_job_too_large_for_the_disk_is_refused_at_once(hookrun_cli, check, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=100))
    refused = hookrun_cli(*JOB)
    assert refused.status == 1
    assert all(word in refused.err for word in ("100 bytes free", "reduce=", "hook=forward", "dtype="))
    assert not Path("out").exists()


def test_a_disk_that_fills_up_loses_nothing(hookrun_cli, check, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    stop_midway(hookrun_cli)
    for module, name in ((segments, "write_at"), (os, "posix_fallocate" if sys.platform == "linux" else "write")):
        with monkeypatch.context() as patch:
            patch.setattr(module, name, full)
            failed = hookrun_cli(*JOB)
        assert failed.status == 1
        assert "disk is full" in failed.err
    check(hookrun_cli(*JOB))
    assert 20 not in seen()


@pytest.mark.parametrize(
    ("role", "overrides"),
    [("job", []), ("job", ["overwrite=true"]), ("shard 0 of 2", []), ("shard 0 of 2", ["shards=2", "shard=0"])],
)
def test_a_second_process_is_turned_away(hookrun_cli, check, role, overrides):
    stop_midway(hookrun_cli)
    before, other = snapshot(), Work(OUTPUT)
    other.locks.hold(role)
    refused = hookrun_cli(*job(*overrides))
    other.locks.release()
    assert (refused.status, snapshot()) == (2, before)
    assert f"Another hookrun (process {os.getpid()}" in refused.err


def test_jobs_of_the_same_second_get_a_folder_each(check):
    run, paths = runs_from_keys(KEYS), []
    for _ in range(2):  # on another thread, where no signal handler can be set
        thread = threading.Thread(target=lambda: paths.append(run_job([run], command="")))
        thread.start()
        thread.join()
    assert len(set(paths)) == 2
    assert all(path.exists() for path in paths)


@pytest.mark.parametrize("order", [(0, 1, 2), (2, 0, 0, 1)])
def test_the_last_shard_to_finish_merges(hookrun_cli, check, order):
    for shard in order:
        assert not OUTPUT.exists()
        outcome = hookrun_cli(*job("shards=3", f"shard={shard}"))
        assert outcome.status == 0
    check(outcome)


def test_more_shards_than_samples(hookrun_cli, check):
    for shard in (1, 2, 0):
        assert hookrun_cli(*job("dataset.limit=2", "shards=3", f"shard={shard}")).status == 0
    assert len(open_results(OUTPUT).samples.id) == 2


def test_a_shard_leaves_the_merge_to_one_that_is_still_at_work(hookrun_cli, check, monkeypatch):
    monkeypatch.setenv("SLURM_JOB_ID", "1")  # so that this process keeps its threads
    hookrun_cli(*job("shards=2", "shard=0"))
    other = Work(OUTPUT)
    other.locks.hold("shard 0 of 2")
    assert hookrun_cli(*job("shards=2", "shard=1")).status == 0
    assert not OUTPUT.exists()
    other.locks.release()
    check(hookrun_cli(*job("shards=2", "shard=0")))


def test_shards_under_joblib(check, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    pytest.importorskip("hydra_plugins.hydra_joblib_launcher")
    command = [sys.executable, "-m", "hookrun", "-m", "hydra/launcher=joblib", *job("shards=3")]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    check(SimpleNamespace(status=done.returncode, err=done.stderr))


def test_tasks_report_failures_and_stop_with_their_launcher(check):
    run, launched = runs_from_keys({**KEYS, "shards": 4, "output": OUTPUT}), []

    def launch(tasks, review):
        launched.append(pickle.loads(pickle.dumps(tasks)))
        for task in launched[-1]:
            task(lambda: False)

    Path("trap").write_text("a 25 raise")
    with pytest.raises(RunFailed, match="trapped"):
        run_job([run], command="", launcher=Launcher(launch, 1))
    Path("trap").unlink()
    before = snapshot()
    launched[0][2](lambda: False)  # as when a queued task starts after its launcher has gone
    assert snapshot() == before
    run_job([run], command="", launcher=Launcher(launch, 1))
    assert [len(tasks) for tasks in launched] == [4, 1]
    check(SimpleNamespace(status=0))


@pytest.mark.parametrize("remedy", ["mend", "remove", "skip"])
@pytest.mark.parametrize("broken", [13, 29])
def test_work_survives_an_unreadable_sample(hookrun_cli, check, remedy, broken):
    def draw(number):
        Image.new("RGB", (8, 8), (number * 8, 0, 0)).save(f"pictures/{number:02}.png")

    Path("pictures").mkdir()
    for number in range(30):
        draw(number)
    Path(f"pictures/{broken}.png").write_bytes(b"\x89PNG broken")
    pictures = shlex.split(
        "model=custom model.factory=net.py:for_pictures dataset.path=pictures preprocess.size=8 preprocess.resize=8 "
        "preprocess.mean=[0,0,0] preprocess.std=[1,1,1] layers=1 hook=forward batch_size=1 device=cpu output=out/r.h5"
    )
    stops = [hookrun_cli(*pictures, "shards=3", f"shard={shard}") for shard in range(3)]
    assert [stop.status for stop in stops] == [2 * (shard == broken // 10) for shard in range(3)]
    if remedy == "mend":
        draw(broken)
    elif remedy == "remove":
        os.remove(f"pictures/{broken}.png")
    pictures += ["dataset.on_error=skip"] * (remedy == "skip")
    resumed = hookrun_cli(*pictures)
    assert resumed.status == 0, resumed.err
    assert f"{23 if broken == 13 else 29} of" in resumed.err
    numbers = [number for number in range(30) if number != broken or remedy == "mend"]
    with open_results(OUTPUT) as results:
        assert results.samples.id[:].tolist() == [f"{number:02}.png" for number in numbers]
        np.testing.assert_allclose(results["1"].activation[:, 0] * 255 / 8, numbers, atol=1e-3)
        assert list(results.run().unreadable) == [broken] * (remedy == "skip")
    assert "already finished" in hookrun_cli(*pictures).err


@pytest.mark.parametrize(
    "also", ["nothing", "a cell", "a column added", "a column removed", "labels added", "a mean", "code", "only code"]
)
def test_what_else_changed_with_a_mended_sample_is_not_mixed_in(hookrun_cli, check, also):
    def draw(number):
        Image.new("RGB", (8, 8), (number * 8, 0, 0)).save(f"{number}.png")

    def write_table():
        rows = [table, *zip(*table.values(), strict=True)]
        Path("table.csv").write_text("\n".join(",".join(map(str, row)) for row in rows))

    table = {"path": [f"{n}.png" for n in range(12)], "age": [*range(11), ""], "site": [*"abcdefghijkl"]}
    write_table()
    for number in range(12):
        draw(number)
    Path("9.png").write_bytes(b"\x89PNG broken")
    keys = shlex.split(
        "model=custom model.factory=net.py:for_pictures dataset.path=table.csv preprocess.size=8 preprocess.resize=8 "
        "layers=2 hook=forward batch_size=1 device=cpu"
    ) + ["edit=mean", "edit.layer=1"] * (also == "a mean")
    assert hookrun_cli(*keys, "output=r.h5").status == 2
    if also == "only code":
        keys.append("dataset.on_error=skip")
    else:
        draw(9)
    if also == "a cell":
        table["age"][1] = 50
    elif also == "a column removed":
        del table["site"]
    elif also.endswith("added"):
        table["label" if also == "labels added" else "weight"] = [0, 1] * 6
    elif also.endswith("code"):
        Path("net.py").write_text(MODEL.replace("AdaptiveAvgPool2d(1)", "LPPool2d(2, 8)"))
    write_table()
    resumed = hookrun_cli(*keys, "output=r.h5")
    if also.endswith("code"):
        assert (resumed.status, "is no longer what it was" in resumed.err) == (2, True)
        return
    assert resumed.status == hookrun_cli(*keys, "output=fresh.h5").status == 0
    with open_results("r.h5") as results, open_results("fresh.h5") as fresh:
        for name, array in fresh["2"].items():
            np.testing.assert_allclose(results["2"][name][:], array[:], atol=1e-6)
        np.testing.assert_equal(*({name: array[:] for name, array in r.samples.items()} for r in (results, fresh)))
    assert ("computed again" in resumed.err) == (also != "nothing")


@pytest.mark.skipif(sys.platform != "linux", reason="forks a process that has imported torch")
def test_a_sweep_survives_sigkill():
    benchmark = Path(__file__).parents[1] / "benchmarks" / "sweeps.py"
    command = [sys.executable, benchmark, "kills", "--kills=4", "--samples=800", "--pause=0.005"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr


def test_an_edit_to_the_models_file_is_seen(hookrun_cli, check):
    def edit(old, new):
        Path("net.py").write_text(Path("net.py").read_text().replace(old, new))

    Path("trap").write_text("a 30 raise")
    assert hookrun_cli(*JOB).status == 1
    edit("tanh()", "sin().mul(2)")
    assert "is no longer what it was" in hookrun_cli(*JOB).err
    edit("sin().mul(2)", "tanh()")
    edit('raise ValueError("trapped")', "return self.head(self.fc(x).tanh())")
    assert "Going on from unfinished work" in hookrun_cli(*JOB).err
    edit("import torch", "import torch  # edited")
    assert "was edited" in hookrun_cli(*JOB).err
