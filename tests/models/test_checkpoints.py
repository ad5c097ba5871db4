import argparse
import collections
import datetime
import pathlib

import numpy as np
import pytest
import torch
from intake import build, causes
from omegaconf import OmegaConf
from safetensors.torch import save_file, save_model
from torch import nn

import hookrun
from hookrun.errors import BadInput
from hookrun.models.checkpoints import load_checkpoint


def net(classes=5):
    return nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Linear(4, classes))


def prefixed(prefix, state):
    return {prefix + key: value for key, value in state.items()}


def load(tmp_path, content, module=None, key=None, **options):
    torch.save(content, tmp_path / "saved.ckpt", **options)
    module = module or net()
    load_checkpoint(module, str(tmp_path / "saved.ckpt"), key)
    return module.state_dict()


@pytest.mark.parametrize(
    "wrap",
    [
        lambda state: state,
        lambda state: prefixed("module.", state),
        lambda state: {"model": prefixed("_orig_mod.module.", state), "best": torch.tensor(0.9)},
        lambda state: {"epoch": 3, "state_dict": prefixed("model.", state), "optimizer_states": [{"state": {}}]},
        lambda state: {"state_dict": {**prefixed("net.backbone.", state), "loss.weight": torch.ones(5)}},
        lambda state: {"state_dict_ema": net().state_dict(), "my_own_key": state},
        lambda state: {**prefixed("ema.", net().state_dict()), **prefixed("model.", state)},
        lambda state: {key: value for key, value in state.items() if "num_batches" not in key},
    ],
)
def test_wrappers_and_prefixes_are_seen_through(tmp_path, wrap):
    state = net().state_dict()
    torch.testing.assert_close(load(tmp_path, wrap(state)), state, rtol=0, atol=0)


def test_the_old_format_and_a_wrapped_model(tmp_path):
    state, wrapper = net().state_dict(), nn.ModuleDict({"module": net()})
    found = load(tmp_path, state, wrapper, _use_new_zipfile_serialization=False)
    torch.testing.assert_close(found, prefixed("module.", state), rtol=0, atol=0)


def test_safetensors_with_tied_weights(tmp_path):
    saved, module = (nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)) for _ in range(2))
    saved[1].weight, module[1].weight = saved[0].weight, module[0].weight
    save_model(saved, tmp_path / "tied.safetensors")
    load_checkpoint(module, str(tmp_path / "tied.safetensors"))
    torch.testing.assert_close(module.state_dict(), saved.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({key: value for key, value in net().state_dict().items() if key != "2.bias"}, r"Missing.*\(1\): 2\.bias"),
        (prefixed("module.", {**net().state_dict(), "3.weight": torch.ones(1)}), r"Not in the model \(1\): 3\.weight"),
        (net(7).state_dict(), r"(?s)2\.weight is \(7, 4\) in the file.*model\.kwargs\.num_classes=7"),
        ({"student": net().state_dict(), "teacher": net().state_dict()}, "several sets.*student.*teacher"),
        ({"epoch": 3}, "no state dict"),
        (net(), "(?s)pickled torch.nn.*weights_only=False"),
    ],
)
def test_what_does_not_fit_is_refused(tmp_path, content, message):
    with pytest.raises(BadInput, match=message):
        load(tmp_path, content)


def test_files_that_hold_no_weights(tmp_path):
    save_file(net().state_dict(), tmp_path / "whole.safetensors")
    files = {
        "cut.safetensors": ((tmp_path / "whole.safetensors").read_bytes()[:-9], "damaged"),
        "empty.pt": (b"", "damaged"),
        "page.pth": (b"<html>Not found</html>", "damaged"),
        "pointer.pt": (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    }
    for name, (content, message) in files.items():
        (tmp_path / name).write_bytes(content)
        with pytest.raises(BadInput, match=message):
            load_checkpoint(net(), str(tmp_path / name))
    with pytest.raises(BadInput, match=r"Did you mean whole\.safetensors"):
        load_checkpoint(net(), str(tmp_path / "whole.safetensor"))


@pytest.mark.parametrize("tie", [lambda weight: weight, lambda weight: nn.Parameter(weight.data.T)])
def test_untied_weights_are_not_loaded_over_each_other(tmp_path, tie):
    untied, tied = (nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)) for _ in range(2))
    tied[1].weight = tie(tied[0].weight)
    with pytest.raises(BadInput, match=r"ties 0\.weight, 1\.weight"):
        load(tmp_path, untied.state_dict(), tied)
    untied[1].weight = tie(untied[0].weight)
    torch.testing.assert_close(load(tmp_path, untied.state_dict(), tied), untied.state_dict(), rtol=0, atol=0)


def test_a_choice_among_sets_of_weights_is_a_caveat(tmp_path):
    state = build("lstm").module.state_dict()
    for content, want in [({"model": state}, []), ({"model": state, "ema": state}, ["weights_assumed"])]:
        torch.save(content, tmp_path / f"{len(content)}.pt")
        assert causes(build("lstm", checkpoint=str(tmp_path / f"{len(content)}.pt"))) == want


def test_from_python_a_dict_names_the_factory_and_its_checkpoint(tmp_path, record):
    (tmp_path / "one_layer.py").write_text(
        "import torch\ndef build():\n    return torch.nn.Sequential(torch.nn.Linear(4, 3))"
    )
    trained, x = nn.Sequential(nn.Linear(4, 3)), torch.randn(3, 4)
    torch.save(trained.state_dict(), tmp_path / "weights.pt")
    model = {"factory": f"{tmp_path}/one_layer.py:build", "checkpoint": tmp_path / "weights.pt"}
    got = record(model, x, layers=["0"], hook="forward")["0"].activation[:]
    torch.testing.assert_close(torch.from_numpy(got), trained(x))


@pytest.mark.parametrize(
    ("key", "wrap"),
    [
        ("ema", lambda other, state: {"model": other, "ema": state}),
        ("teacher", lambda other, state: {"student": other, "teacher": prefixed("module.backbone.", state)}),
        ("model_ema", lambda other, state: {"state_dict": prefixed("model.", other) | prefixed("model_ema.", state)}),
        ("b.net", lambda other, state: {"a": {"net": other}, "b": {"net": state}}),
        (
            "swa",
            lambda other, state: {"net": other, "swa": prefixed("module.", state) | {"n_averaged": torch.ones(())}},
        ),
    ],
)
def test_a_key_chooses_among_sets_of_weights(tmp_path, key, wrap):
    state = net().state_dict()
    content = wrap(net().state_dict(), state)
    torch.testing.assert_close(load(tmp_path, content, key=key), state, rtol=0, atol=0)
    with pytest.raises(BadInput, match=f"no weights under 'other'.*{key[-3:]}"):
        load(tmp_path, content, key="other")


@pytest.mark.parametrize("zipped", [True, False])
def test_the_extras_of_a_training_run_are_passed_over(tmp_path, monkeypatch, zipped):
    state = net().state_dict()
    content = {
        "args": argparse.Namespace(rate=0.1, out=pathlib.Path("runs"), day=datetime.date(2020, 1, 1)),
        "best": np.float64(0.9),
        "random": np.random.RandomState(0).get_state(),
        "config": OmegaConf.create({"sizes": [1, 2], "name": "a"}),
        "held": collections.defaultdict(list, model=state),
    }
    torch.save(content, tmp_path / "run.pt", _use_new_zipfile_serialization=zipped)
    monkeypatch.setattr(argparse, "Namespace", lambda *_: pytest.fail("it was made"))
    load_checkpoint(module := net(), str(tmp_path / "run.pt"))
    torch.testing.assert_close(module.state_dict(), state, rtol=0, atol=0)


def test_a_file_that_calls_a_function_is_refused(tmp_path):
    class Writes:
        def __reduce__(self):
            return open, (str(tmp_path / "written"), "w")

    with pytest.raises(BadInput, match="unpickling can run any code"):
        load(tmp_path, {"model": net().state_dict(), "extra": Writes()})
    assert not (tmp_path / "written").exists()


def quantised():
    return torch.ao.quantization.quantize_dynamic(net().eval())


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("saved", "built"),
    [
        (quantised, quantised),
        (
            lambda: nn.Sequential(nn.utils.weight_norm(nn.Linear(3, 2))),
            lambda: nn.Sequential(nn.utils.parametrizations.weight_norm(nn.Linear(3, 2))),
        ),
    ],
)
@pytest.mark.parametrize("wrap", [lambda model: model, lambda model: nn.ModuleDict({"module": model})])
def test_what_load_state_dict_takes_is_taken(tmp_path, saved, built, wrap):
    trained, module, x = saved(), built(), torch.randn(4, 3)
    load(tmp_path, {"model": wrap(trained).state_dict()}, module)
    torch.testing.assert_close(module(x), trained(x))


def test_a_glob_sweeps_a_training_run_in_natural_order(tmp_path, hookrun_cli):
    models = {epoch: build("lstm", seed=epoch).module for epoch in (2, 10, 9, 1)}
    for epoch, model in models.items():
        torch.save(model.state_dict(), tmp_path / f"epoch{epoch}.pt")
    np.save(tmp_path / "x.npy", x := torch.randn(3, 5, 8))
    keys = ["model=lstm", "dataset.path=x.npy", "layers=head", "hook=forward", "output=all.h5"]
    assert hookrun_cli("-m", "model.checkpoint=glob(epoch*.pt,exclude=epoch1.pt)", *keys).status == 0
    with hookrun.open(tmp_path / "all.h5") as results:
        for run, epoch in zip(results.runs, (2, 9, 10), strict=True):
            torch.testing.assert_close(torch.from_numpy(run["head"].activation[:]), models[epoch](x))
    assert "matches no file" in hookrun_cli("-m", "model.checkpoint=glob(step*.pt)", *keys).err
