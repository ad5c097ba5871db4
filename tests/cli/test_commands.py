"""Each command, end to end, on a small model."""

import json
import shlex
import subprocess
import sys

import h5py
import numpy as np
import pytest

from hookrun.cli.running import _resuming_command
from hookrun.config import runs_from_keys

MODEL = """
import torch
from torch import nn

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.spare, self.head = nn.Linear(4, 5), nn.Linear(4, 5), nn.Linear(5, 3)
        self.head.register_forward_hook(watch)
        print("chatter")

    def forward(self, x):
        return self.head(self.first(x).relu_())

def watch(module, inputs, output):
    pass
"""
NET = ("model=custom", "model.factory=my net (1).py:Net", "dataset.path=x=1,é.npy")


@pytest.fixture(autouse=True)
def _files(tmp_path):
    (tmp_path / "my net (1).py").write_text(MODEL)
    np.save(tmp_path / "x=1,é.npy", np.random.default_rng(0).normal(size=(6, 4)).astype("float32"))


def written(folder):
    found = (path.relative_to(folder) for path in folder.rglob("*") if path.is_file())
    return {str(path) for path in found if path.suffix not in (".py", ".pyc", ".npy")}


def tensor(path, name="runs/0/layers/first/gradient"):
    with h5py.File(path) as file:
        return file[name][:]


def test_a_run_prints_its_report_and_leaves_one_file(hookrun_cli, tmp_path):
    status, out, err = hookrun_cli(*NET, "layers=[first,spare]")
    [path] = written(tmp_path)
    assert status == 0
    assert out.splitlines()[-1] == f"Results: {path}"
    assert "SKIPPED never_called" in out and "overwritten" in out
    assert "chatter" in err and "chatter" not in out


def test_strict_writes_the_file_and_exits_3(hookrun_cli, tmp_path):
    assert hookrun_cli(*NET, "layers=first", "strict=true", "output=a.h5").status == 0
    assert hookrun_cli(*NET, "layers=spare", "strict=true", "output=b.h5").status == 3
    assert written(tmp_path) == {"a.h5", "b.h5"}


def test_show_and_the_config_that_it_prints(hookrun_cli, tmp_path):
    assert hookrun_cli("-m", *NET, "layers=glob(f*)", "seed=0,1", "output=a.h5").status == 0
    assert "layers/first/gradient" in hookrun_cli("show", "a.h5").out.partition("runs/1/")[2]
    shown = json.loads(hookrun_cli("show", "--json", "a.h5", "--run", 1).out)
    assert {(row["run"], row["status"]) for row in shown["report"]} == {(1, "fired")}
    assert shown["runs"][0]["datasets"]["layers/first/activation"]["shape"] == [6, 5]
    assert hookrun_cli("show", "a.h5", "--run", 2).status == 2

    (tmp_path / "again.yaml").write_text(hookrun_cli("show", "--config", "a.h5", "--run", 1).out, "utf-8")
    assert hookrun_cli("--config-name", "again.yaml", "output=b.h5").status == 0
    np.testing.assert_array_equal(tensor("b.h5"), tensor("a.h5", "runs/1/layers/first/gradient"))

    script = "import sys, hookrun.cli; assert not hookrun.cli.main(); assert not {'torch', 'hydra'} & set(sys.modules)"
    for command in ("show", "report"):
        subprocess.run([sys.executable, "-c", script, command, "a.h5"], check=True, capture_output=True)


@pytest.mark.parametrize(("target", "fix"), [("predictd", "Did you mean predicted?"), ("true", "Give a number")])
def test_a_target_that_names_no_class_is_refused(hookrun_cli, tmp_path, target, fix):
    outcome = hookrun_cli(*NET, "layers=first", f"target={target}", "output=a.h5")
    assert (outcome.status, fix in " ".join(outcome.err.split()), [*tmp_path.glob("a.h5*")]) == (2, True, [])


def test_layers_and_hooks(hookrun_cli):
    layers = {layer["layer"]: layer for layer in json.loads(hookrun_cli("layers", *NET, "--json").out)}
    assert (layers["head"]["type"], layers["spare"]["cause"]) == ("Linear", "never_called")
    assert "fails: never_called" in hookrun_cli("layers", *NET).out
    [hook] = json.loads(hookrun_cli("hooks", "--json", *NET).out)
    assert hook["owner"] == "head"
    assert "watch" in hookrun_cli("hooks", *NET).out


def test_verify(hookrun_cli, tmp_path):
    hookrun_cli(*NET, "layers=first", "output=a.h5")
    assert "--trust" in hookrun_cli("verify", "a.h5").err
    (tmp_path / "x=1,é.npy").rename("moved.npy")
    verify = ("verify", "a.h5", "--trust", "dataset.path=moved.npy", "--all")
    assert hookrun_cli(*verify).status == 0
    with h5py.File("a.h5", "r+") as file:
        file["runs/0/layers/first/gradient"][2, 0] += 1
    status, out, _ = hookrun_cli(*verify)
    assert status == 1
    assert "gradient" in out


def test_a_launcher_needs_no_sweep_and_leaves_nothing_behind(hookrun_cli, tmp_path):
    hookrun_cli(*NET, "layers=first", "output=a.h5")
    launcher = ("hydra/launcher=joblib", "hydra.launcher.n_jobs=1", "shards=2")
    assert hookrun_cli(*NET, "layers=first", "output=b.h5", *launcher).status == 0
    np.testing.assert_allclose(tensor("b.h5"), tensor("a.h5"), atol=1e-6)
    assert {path.name for path in tmp_path.iterdir() if path.is_dir()} <= {"__pycache__"}
    assert written(tmp_path) == {"a.h5", "b.h5"}


def test_the_command_that_resumes_names_the_same_file():
    command = _resuming_command(["layers=a*", "output=${now:%S}.h5"], runs_from_keys({"output": "07.h5"}))
    assert shlex.split(command) == ["hookrun", "layers=a*", "output=07.h5"]
