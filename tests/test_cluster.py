"""Tasks that are killed, warned of their time limit or cancelled, under submitit and on a real SLURM."""

import os
import pickle
import shlex
import signal
from pathlib import Path

import h5py
import numpy as np
import pytest
import slurm

from hookrun.config import launching, runs_from_keys
from hookrun.errors import RunFailed
from hookrun.job import Launcher, run_job
from hookrun.job.launch import KILLED, Ending

pytest.importorskip("hydra_plugins.hydra_submitit_launcher")

SAMPLES = 40
# Reading sample N sets off the trap in the file `trap-N`, or once only in `once-N`, but not in the launcher's process.
CODE = """
import os, signal, subprocess, time
from pathlib import Path
import torch

def spring(action):
    if action == "dawdle":  # until the time limit's warning, whose handler only returns
        woken = os.pipe()
        os.set_blocking(woken[1], False)
        signal.set_wakeup_fd(woken[1])
        os.read(woken[0], 1)
    elif action == "scancel":
        subprocess.run(["scancel", "{SLURM_ARRAY_JOB_ID}_{SLURM_ARRAY_TASK_ID}".format_map(os.environ)])
        time.sleep(3)
    else:
        signal.raise_signal(getattr(signal, action))

class Data:
    def __len__(self):
        return 40

    def __getitem__(self, index):
        for trap in Path().glob(f"*-{index}") if "IN_TASK" in os.environ or "SUBMITIT_EXECUTOR" in os.environ else ():
            action = trap.read_text()
            if trap.name.startswith("once"):
                trap.unlink()
            spring(action)
        return torch.arange(4.0) + index

def model():
    with open("built", "a") as built:
        print(os.environ.get("CUDA_VISIBLE_DEVICES"), os.environ.get("NUMBER"), file=built)
    return torch.nn.Sequential(torch.nn.Linear(4, 3), torch.nn.Tanh(), torch.nn.Linear(3, 2))
"""
JOB = shlex.split(
    "model=custom model.factory=mine.py:model dataset=custom dataset.factory=mine.py:Data dataset.on_error=skip "
    "layers=0 device=cpu batch_size=1"
)
SWEEP = ["-m", *JOB, "target=0,1"]


@pytest.fixture(autouse=True)
def code(hookrun_cli, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    # Tasks must not read the whole dataset for its fingerprint, which would set off every trap in each of them.
    Path("mine.py").write_text(CODE + "\nfrom hookrun.data.samples import Samples\nSamples.fingerprint = lambda _: ''")
    monkeypatch.setattr("hookrun.data.samples.Samples.fingerprint", lambda _: "")


def arrays(path):
    found = {}
    with h5py.File(path) as file:
        for name, run in file["runs"].items():
            for part in ("layers/0/activation", "layers/0/gradient", "samples/id"):
                found[name, part] = run[part][()].tolist()
    return found


def assert_undisturbed(hookrun_cli, outcome):
    assert outcome.status == 0, outcome.err
    assert hookrun_cli(*SWEEP, "output=calm.h5").status == 0
    assert arrays("r.h5") == arrays("calm.h5")
    assert np.shape(arrays("r.h5")["1", "layers/0/gradient"]) == (SAMPLES, 3)


def job_run(**keys):
    return runs_from_keys(dict(word.split("=") for word in JOB[:-1]) | {"batch_size": 1, "output": "r.h5", **keys})


@pytest.mark.parametrize("name", ["SIGUSR2", "SIGTERM"])
def test_a_warning_stops_a_task_between_batches_and_costs_no_sample(name, monkeypatch):
    started = []

    def launch(tasks, review):
        waiting = list(range(len(tasks)))
        while waiting:
            started.append(number := waiting.pop())
            launching._Submitted(pickle.dumps(tasks[number]), {"IN_TASK": "1"})()
            waiting += review({number: Ending("was warned")})

    monkeypatch.setattr(launching, "tune_process", lambda: None)
    monkeypatch.setattr(os, "environ", dict(os.environ))
    Path("once-10").write_text(name)
    handlers = {number: signal.getsignal(number) for number in (signal.SIGUSR2, signal.SIGTERM)}
    try:
        run_job([job_run()], command="", launcher=Launcher(launch, 1))
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
    assert started == [0, 0]
    assert len(arrays("r.h5")["0", "samples/id"]) == SAMPLES


@pytest.mark.parametrize(("ending", "tries"), [(KILLED, 2), (Ending("was cancelled", is_final=True), 1)])
def test_a_task_that_gets_nowhere_is_given_up_and_the_others_are_kept(ending, tries):
    started = []

    def launch(tasks, review):
        waiting = list(range(len(tasks)))
        while waiting:
            started.append(number := waiting.pop(0))
            if number or len(tasks) == 1:
                tasks[number](lambda: False)
            waiting += review({number: ending})

    with pytest.raises(RunFailed, match=f"20 samples to go, shard 0 {ending.how[:12]}"):
        run_job([job_run(shards=2)], command="", launcher=Launcher(launch, 1))
    assert sorted(started) == [0] * tries + [1]
    run_job([job_run(shards=2)], command="", launcher=Launcher(launch, 1))
    assert started[tries + 1 :] == [0]


def test_submitit_local_outlives_a_kill_and_shows_its_tasks_the_gpus(hookrun_cli, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5,6")
    Path("once-30").write_text("SIGKILL")
    numbered = "+hydra.job.env_set.NUMBER=task${hydra:job.num}"
    outcome = hookrun_cli(*SWEEP, "hydra/launcher=submitit_local", "shards=2", "output=r.h5", numbered)
    assert sorted(Path("built").read_text().splitlines()) == ["5,6 task0"] * 2 + ["5,6 task1"] * 2
    assert "NUMBER" not in os.environ
    assert_undisturbed(hookrun_cli, outcome)


def test_hydras_job_settings_take_effect_or_say_that_they_do_not(hookrun_cli):
    form = "hydra.job.config.override_dirname"
    left_out = f"{form}.exclude_keys=[{','.join(word.partition('=')[0] for word in JOB[1:])}]"
    folder = "hydra.sweep.dir=out/${hydra.job.override_dirname}"
    outcome = hookrun_cli(*SWEEP, folder, left_out, f"{form}.kv_sep=-", "hydra.job.chdir=true")
    assert Path("out/model-custom,target-0,1/results.h5").exists(), outcome.err
    assert "hydra.job.chdir has no effect" in outcome.err


def test_a_machine_without_slurm_is_told_at_once(hookrun_cli, monkeypatch):
    monkeypatch.setenv("PATH", "")
    outcome = hookrun_cli(*JOB, "hydra/launcher=submitit_slurm")
    assert (outcome.status, "no SLURM" in outcome.err, Path("built").exists()) == (2, True, False)


@pytest.mark.skipif(not slurm.CAN_START, reason="needs root, and Debian's slurmctld, slurmd, slurm-client and munge")
class TestOnSlurm:
    COMMAND = (*SWEEP, "hydra/launcher=submitit_slurm", "output=r.h5")

    @pytest.fixture(autouse=True, scope="class")
    @staticmethod
    def cluster():
        with slurm.one_node() as config, pytest.MonkeyPatch.context() as patch:
            patch.setenv("SLURM_CONF", str(config))
            yield

    def test_one_task_killed_and_one_out_of_time(self, hookrun_cli):
        Path("once-15").write_text("SIGKILL")
        Path("once-30").write_text("dawdle")
        outcome = hookrun_cli(*self.COMMAND, "shards=2", "hydra.launcher.timeout_min=2")
        assert outcome.err.count("ended early") == 2, outcome.err
        assert_undisturbed(hookrun_cli, outcome)

    @pytest.mark.parametrize(("action", "told"), [("SIGKILL", "lack of memory"), ("scancel", "was cancelled")])
    def test_a_lost_task_leaves_the_others_their_work(self, hookrun_cli, action, told):
        Path("trap-8").write_text(action)
        failed = hookrun_cli(*self.COMMAND, "shards=2")
        assert (failed.status, told in failed.err, "shard 0" in failed.err) == (1, True, True), failed.err
        resumed = hookrun_cli(*SWEEP, "output=r.h5")
        assert int(resumed.err.partition(" of 40 samples are done")[0].split()[-1]) >= SAMPLES // 2
        assert_undisturbed(hookrun_cli, resumed)

    def test_what_slurm_refuses_is_bad_input(self, hookrun_cli):
        refused = hookrun_cli(*self.COMMAND, "hydra.launcher.partition=absent")
        assert (refused.status, "invalid partition" in refused.err) == (2, True), refused.err
