from pathlib import Path

import hydra
import numpy as np
import pytest
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra

from hookrun.config import run_from_yaml, runs_from_keys
from hookrun.errors import BadInput


def test_keys_equal_the_overrides(compose):
    run = runs_from_keys(
        {
            "model": "resnet18",
            "model.pretrained": False,
            "hook": ("forward", "attention"),
            "modes": {"fast_path": False},
            "dataset": {"path": Path("a${b}"), "limit": np.int64(3)},
            "layers": "1.10",
            "target": None,
            "output": Path("r.h5"),
        }
    )
    assert run.config == compose(
        *("model=resnet18", "model.pretrained=false", "hook=[forward,attention]", "modes.fast_path=false"),
        *(r"dataset.path=a\${b}", "dataset.limit=3", "layers=1.10", "output=r.h5"),
    )
    assert "modes={fast_path:false}" in run.overrides


def test_what_yaml_cannot_hold_is_refused():
    with pytest.raises(BadInput, match=r"model\.kwargs\.act"):
        runs_from_keys({"model": {"kwargs": {"act": object()}}})


def test_the_callers_hydra_is_neither_used_nor_disturbed(write, tmp_path, monkeypatch):
    store = ConfigStore.instance()
    monkeypatch.setattr(store, "repo", dict(store.repo))
    store.store("config", {"lr": 1})
    store.store("resnet18", {"theirs": 1}, group="model")
    write("theirs/app.yaml", "rate: 2\n")
    with hydra.initialize_config_dir(str(tmp_path / "theirs"), version_base="1.2"):
        theirs = GlobalHydra.instance().hydra
        assert runs_from_keys({"model": "resnet18"}).config.model.name == "resnet18.a1_in1k"
        assert GlobalHydra.instance().hydra is theirs
        assert str(hydra.version.getbase()) == "1.2"
        assert hydra.compose("app") == {"rate": 2}


def test_a_stored_config_takes_overrides():
    stored = runs_from_keys({"model": "lstm", "hook": "forward", "dataset": {"path": "a${b}"}, "output": "r.h5"})
    assert run_from_yaml(stored.yaml, ["output=r.h5"], trust=False).config == stored.config
    assert run_from_yaml(stored.yaml, ["dataset.path=moved"], trust=False).config.dataset.path == "moved"


@pytest.mark.parametrize("backslashes", ["", "\\\\"])
def test_an_untrusted_config_resolves_nothing(monkeypatch, backslashes):
    monkeypatch.setenv("SECRET", "hidden")
    text = f"dataset:\n  path: {backslashes}${{oc.env:SECRET}}\n"
    assert run_from_yaml(text, [], trust=False).config.dataset.path.endswith("${oc.env:SECRET}")
    assert run_from_yaml(text, [], trust=True).config.dataset.path.endswith("hidden")


@pytest.mark.parametrize("text", ["defaults: [x]", "experiment: x", "hydra.searchpath: [pkg://x]", "model: ../x"])
def test_an_untrusted_config_reads_no_other(text):
    with pytest.raises(BadInput, match="--trust"):
        run_from_yaml(text, [], trust=False)


def test_a_run_is_untouched_by_those_composed_before_it(compose, tmp_path, monkeypatch):
    for folder, kwargs in ((tmp_path / "a", {"first": 1}), (tmp_path / "b", {"second": 2})):
        folder.mkdir()
        monkeypatch.chdir(folder)
        added = [f"model.kwargs.{name}={value}" for name, value in kwargs.items()]
        config = compose("model=timm", "model.name=resnet18", "output=${hydra:runtime.cwd}/r.h5", *added)
        assert (config.output, config.model.kwargs) == (f"{folder}/r.h5", kwargs)
