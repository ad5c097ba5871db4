"""What the command line does without running a model."""

import os
import subprocess
import sys

import pytest
import yaml

import hookrun
from hookrun.cli import running
from hookrun.config import sources


def test_version_is_hookruns(hookrun_cli):
    assert hookrun_cli("--version") == (0, f"hookrun {hookrun.__version__}\n", "")


@pytest.mark.parametrize("command", [[], ["layers"], ["hooks"], ["show"], ["report"], ["verify"]])
def test_help_fits_80_columns(hookrun_cli, monkeypatch, command):
    monkeypatch.setenv("COLUMNS", "80")
    status, out, _ = hookrun_cli(*command, "--help")
    assert status == 0
    assert max(map(len, out.splitlines())) <= 80


@pytest.mark.parametrize("arguments", [["--help"], ["--version"], ["--cfg", "job"], ["layres=a"], ["show", "no.h5"]])
def test_quick_answers_import_no_torch(tmp_path, arguments):
    script = "import sys, hookrun.cli; hookrun.cli.main(); assert not {'torch', 'timm'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", script, *arguments], cwd=tmp_path, check=True, capture_output=True)


def test_flags_go_anywhere(hookrun_cli):
    status, out, _ = hookrun_cli("reduce=max", "-m", "seed=1,2", "--cfg", "job", "layers=1.10", "--resolve")
    assert status == 0
    found = [(config["reduce"], config["seed"], config["layers"]) for config in yaml.safe_load_all(out)]
    assert found == [("max", 1, ["1.10"]), ("max", 2, ["1.10"])]


def test_hydras_flags(hookrun_cli, tmp_path):
    (tmp_path / "conf").mkdir()
    (tmp_path / "conf" / "config.yaml").write_text("seed: 4\n")
    assert yaml.safe_load(hookrun_cli("--config-path", "conf", "--run", "-c", "job", "-p", "seed").out) == 4
    assert yaml.safe_load(hookrun_cli("hydra/launcher=joblib", "--cfg", "hydra").out)["hydra"]["launcher"]["n_jobs"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["layres=a"], "Did you mean layers?"),
        (["--multirn"], "Did you mean --multirun?"),
        (["--batch-size=3"], "batch_size=VALUE"),
        (["--config-dir", "nowhere"], "nowhere does not exist"),
        (["layers=a,b"], "'layers=[a,b]'"),
        (["layers", "seed=0,1"], "takes one value"),
        (["show"], "FILE"),
        (["show", "no.h5"], "no file no.h5"),
        (["report", "no.h5"], "no file no.h5"),
        (["verify", "no.h5"], "no file no.h5"),
        (["x\x1b[2J"], "x\\x1b[2J"),
    ],
)
def test_bad_input_is_one_line_and_no_file(hookrun_cli, tmp_path, arguments, message):
    status, out, err = hookrun_cli(*arguments)
    assert (status, out, err.count("\n"), list(tmp_path.iterdir())) == (2, "", 1, [])
    assert message in err


def test_a_missing_launcher_names_its_extra(hookrun_cli, monkeypatch):
    sources.config_loader(None, (), ())  # so that the plugins have been found
    from hydra.core.config_store import ConfigStore

    monkeypatch.delitem(ConfigStore.instance().repo["hydra"]["launcher"], "submitit_slurm.yaml", raising=False)
    status, _, err = hookrun_cli("hydra/launcher=submitit_slurm")
    assert status == 2
    assert "'.[submitit]'" in err


@pytest.mark.parametrize(
    ("error", "status", "message"), [(KeyboardInterrupt(), 130, "Interrupted."), (KeyError("x"), 1, "KeyError: 'x'")]
)
def test_other_endings(hookrun_cli, monkeypatch, error, status, message):
    def fail(arguments):
        raise error

    monkeypatch.setattr(running, "run", fail)
    outcome = hookrun_cli()
    assert (outcome.status, outcome.err.count("\n")) == (status, 1)
    assert message in outcome.err


def test_the_traceback_is_there_on_request(hookrun_cli, monkeypatch):
    monkeypatch.setenv("HOOKRUN_DEBUG", "1")
    with pytest.raises(ValueError, match="layres"):
        hookrun_cli("layres=a")


@pytest.mark.parametrize("arguments", [["--cfg", "job"], ["--help"]])
def test_a_closed_pipe_is_quiet(tmp_path, arguments):
    read, write = os.pipe()
    os.close(read)
    command = [sys.executable, "-m", "hookrun", *arguments]
    assert subprocess.run(command, cwd=tmp_path, stdout=write, stderr=subprocess.PIPE).stderr == b""
    os.close(write)
