"""Provenance, and `hookrun verify`."""

import json
import shutil
import zlib

import h5py
import numpy as np
import pytest
import torch
from PIL import Image

import hookrun
from hookrun.data.examples import PHOTOGRAPHS

COMMAND = ["model=test_resnet", "model.pretrained=false", "preprocess.size=48", "preprocess.resize=48", "layers=layer1"]


@pytest.fixture
def made(hookrun_cli, tmp_path):
    (tmp_path / "photos").mkdir()
    for number, path in enumerate(sorted(PHOTOGRAPHS.glob("*.jpg")) * 3):
        Image.open(path).rotate(40 * number).resize((60, 50)).save(tmp_path / "photos" / f"{number:02}.png")
    keys = ["dataset.path=photos", "attribution=[gradcam,saliency]", "output=made.h5"]
    assert hookrun_cli(*COMMAND, *keys).status == 0
    return tmp_path / "made.h5"


def tensors(path):
    with hookrun.open(path) as results:
        return [array[...] for array in (*results["layer1"].values(), *results.attributions.values())]


def test_an_untouched_file_passes_also_when_the_data_has_moved(made, hookrun_cli, tmp_path):
    assert hookrun_cli("verify", made).status == 0
    shutil.move(tmp_path / "photos", tmp_path / "elsewhere")
    assert hookrun_cli("verify", made).status == 2
    threads = torch.get_num_threads()
    torch.set_num_threads(1 + (threads == 1))
    try:
        outcome = hookrun_cli("verify", made, "--all", "dataset.path=elsewhere", "batch_size=3")
    finally:
        torch.set_num_threads(threads)
    assert (outcome.status, outcome.out.splitlines()[-1]) == (0, "No differences.")


def test_the_stored_config_gives_the_same_bits(made, hookrun_cli, tmp_path):
    (tmp_path / "again.yaml").write_text(hookrun_cli("show", "--config", made).out)
    assert hookrun_cli("--config-name", "again.yaml", "output=again.h5").status == 0
    assert all(map(np.array_equal, tensors(made), tensors(tmp_path / "again.h5")))


def test_the_provenance_holds_the_command_and_no_environment(hookrun_cli, monkeypatch, tmp_path):
    monkeypatch.setenv("HF_TOKEN", "hf_not_for_the_file")
    assert hookrun_cli("model=lstm", "layers=lstm", "output=a.h5").status == 0
    with hookrun.open(tmp_path / "a.h5") as results:
        provenance = results.provenance
    assert provenance["command"] == "hookrun model=lstm layers=lstm output=a.h5"
    assert provenance["versions"]["torch"] == torch.__version__
    assert {"device", "precision", "seed", "weights_sha256", "repairs", "model", "data"} <= provenance.keys()
    assert b"hf_not_for_the_file" not in (tmp_path / "a.h5").read_bytes()


def said(outcome):
    return " ".join((outcome.out + outcome.err).split())


def test_one_changed_value(made, hookrun_cli):
    with h5py.File(made, "r+") as file:
        file["runs/0/layers/layer1/activation"][1, 2, 3, 4] += 1e-3
    outcome = hookrun_cli("verify", made)
    assert outcome.status == 1
    assert "layer1/activation fails its checksum in row 1" in said(outcome)
    assert "weights differ" not in said(outcome)


def test_one_changed_picture(made, hookrun_cli, tmp_path):
    Image.open(tmp_path / "photos" / "01.png").rotate(90).save(tmp_path / "photos" / "01.png")
    outcome = hookrun_cli("verify", made)
    assert outcome.status == 1
    assert "The data differs: the sample '01.png' was changed" in said(outcome)
    assert "1 difference." in outcome.out


def test_other_weights(made, hookrun_cli):
    outcome = hookrun_cli("verify", made, "seed=1")
    assert outcome.status == 1
    assert "The weights differ" in said(outcome)
    assert "The likely reason: other weights" in said(outcome)


def rewrite(path, name, change):
    with h5py.File(path, "r+") as file:
        text = change(file[f"runs/0/{name}"].asstr()[()])
        del file[f"runs/0/{name}"]
        file[f"runs/0/{name}"] = text


def test_other_versions_are_the_reason_of_last_resort(made, hookrun_cli):
    rewrite(made, "provenance", lambda text: json.dumps(json.loads(text) | {"versions": {"torch": "1.0"}}))
    assert hookrun_cli("verify", made).status == 0
    assert "other versions (torch 1.0 is now" in said(hookrun_cli("verify", made, "target=3"))


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("target: predicted", "target: stranger.py:target"),
        ("hookrun.models.from_timm.build", "stranger.target"),
        ("hookrun.data.auto.open_auto", "stranger.target"),
        ("factory: null", "factory: stranger.py:target"),
        ("kwargs: {}", "kwargs: {checkpoint_path: stranger.py}"),
    ],
)
def test_a_strangers_file_runs_nothing_that_it_names(hookrun_cli, tmp_path, monkeypatch, old, new):
    monkeypatch.syspath_prepend(tmp_path)
    assert hookrun_cli(*COMMAND, "dataset.limit=1", "output=a.h5").status == 0
    (tmp_path / "stranger.py").write_text("open('ran', 'w')\ndef target(output, batch):\n    return output.amax(1)\n")
    rewrite(tmp_path / "a.h5", "config", lambda text: text.replace(old, new, 1))
    outcome = hookrun_cli("verify", "a.h5")
    assert (outcome.status, "--trust" in outcome.err) == (2, True)
    assert hookrun_cli("show", "a.h5").status == hookrun_cli("report", "a.h5").status == 0
    assert not (tmp_path / "ran").exists()
    if new.startswith("target:"):
        assert hookrun_cli("verify", "a.h5", "--trust").status == 0


def test_a_sweep_with_calls_tuples_and_skips(hookrun_cli):
    assert (
        hookrun_cli("-m", "model=lstm", "layers=lstm,head", "reduce=none,last", "seed=0,1", "output=a.h5").status == 0
    )
    assert hookrun_cli("verify", "a.h5", "--all").status == 0


def test_a_file_made_from_python_objects_says_what_to_name(hookrun_cli, record):
    results = record(torch.nn.Linear(2, 2), torch.ones(3, 2), layers=["@model"])
    outcome = hookrun_cli("verify", results.path)
    assert (outcome.status, "model.factory=" in outcome.err) == (2, True)


def test_a_label_given_to_a_sample_that_had_none(hookrun_cli, tmp_path):
    (tmp_path / "partly_labelled.py").write_text(
        "import json, pathlib, torch\n"
        "def model(): return torch.nn.Linear(2, 2)\n"
        "def data():\n"
        "    labels = json.loads(pathlib.Path('labels.json').read_text())\n"
        "    return [(torch.ones(2) * row, label) for row, label in enumerate(labels)]\n"
    )
    (tmp_path / "labels.json").write_text("[1, 0, null, null]")
    keys = ["model.factory=partly_labelled.py:model", "dataset.factory=partly_labelled.py:data"]
    assert hookrun_cli("model=custom", *keys, "layers=[@model]", "batch_size=2", "output=a.h5").status == 0
    assert hookrun_cli("verify", "a.h5", "--trust").status == 0
    (tmp_path / "labels.json").write_text("[1, 0, null, 1]")
    outcome = hookrun_cli("verify", "a.h5", "--trust")
    assert (outcome.status, "The data differs" in outcome.out + outcome.err) == (1, True)


def test_a_sweep_is_composed_once_and_its_targets_are_compared(hookrun_cli, monkeypatch):
    from hookrun.config import composer

    words = ["model=lstm", "layers=head", "dataset.limit=2", "target=0,1,predicted", "output=a.h5"]
    assert hookrun_cli("-m", *words).status == 0
    with h5py.File("a.h5", "r+") as file:
        file["runs/1/samples/target"][1] += 0.5
        file["runs/1/checksums/samples/target"][1] = zlib.crc32(file["runs/1/samples/target"][1].tobytes())
    loaders, make = [], composer.config_loader
    monkeypatch.setattr(composer, "config_loader", lambda *given: loaders.append(given) or make(*given))
    status, out, _ = hookrun_cli("verify", "a.h5")
    assert (status, out.count("DIFFERS")) == (1, 1) and "runs/1/samples/target is off" in out
    assert len(loaders) <= 2
