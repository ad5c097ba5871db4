"""Probes find what a layer holds, and nothing that leaks across a split."""

import json

import numpy as np
import pytest
from store_helpers import ACTIVATION, chunk, pass_record, run_record, sample_key, write_file

import hookrun
from hookrun.analysis import probing
from hookrun.common.records import Column

RANDOM = np.random.default_rng(0)
LABELS = np.repeat([0, 1, 2], [60, 30, 30])
NOISE = RANDOM.normal(size=(120, 8))
SIGNAL = (NOISE + 8 * np.eye(8)[LABELS]) * 1e-4  # which only a scaled probe can use


def test_a_label_is_found_where_it_is_and_chance_elsewhere(stored, hookrun_cli):
    names = np.array(["a", "b", "c"])[LABELS]
    stored("a.h5", {"signal": SIGNAL, "noise": NOISE}, label=LABELS, shuffled=RANDOM.permutation(names))
    signal, noise = json.loads(hookrun_cli("probe", "a.h5", "--json").out)
    assert signal == {"layer": "signal", "score": 1, "error": 0, "chance": 0.5}
    assert 0.25 < noise["score"] < 0.6
    assert noise["error"] == pytest.approx(np.sqrt(noise["score"] * (1 - noise["score"]) / 119))
    assert json.loads(hookrun_cli("probe", "a.h5", "--json", "--label", "shuffled").out)[0]["score"] < 0.6


def test_numbers_are_scored_by_r_squared_and_missing_ones_left_out(stored):
    ages = [f"{age:.3f}" for age in 40 + 3 * NOISE[:, 0] + RANDOM.normal(size=120)]
    path = stored("a.h5", {"signal": NOISE, "noise": NOISE[:, 1:]}, age=["", *ages[1:]])
    signal, noise = hookrun.probe(path, "age")
    assert signal["score"] == pytest.approx(0.9, abs=0.05) and abs(noise["score"]) < 0.1 and noise["chance"] == 0


@pytest.mark.parametrize("tie", ["patient", "digest"])
def test_a_group_or_a_repeated_sample_stays_on_one_side(stored, tie):
    patients = RANDOM.permutation(np.arange(180) // 3)
    layers, labels = {"x": RANDOM.normal(size=(60, 100))[patients]}, patients % 2
    assert hookrun.probe(stored("leaky.h5", layers, label=labels))[0]["score"] > 0.9
    path = stored("a.h5", layers, label=labels, **{tie: patients.astype(str)})
    [found] = hookrun.probe(path, group=tie if tie == "patient" else None)
    assert found["score"] < 0.7
    assert found["error"] == pytest.approx(np.sqrt(found["score"] * (1 - found["score"]) / 59))


def test_positions_are_averaged_and_a_large_layer_is_fitted_on_a_part(stored, monkeypatch, caplog):
    scatter = RANDOM.normal(size=(120, 8, 3, 3))
    maps = SIGNAL[..., None, None] + scatter - scatter.mean((2, 3), keepdims=True)
    path = stored("a.h5", {"x": Column(maps, ("channel", "height", "width"))}, label=LABELS)
    assert hookrun.probe(path, reduce="none")[0]["score"] < 0.7
    monkeypatch.setattr(probing, "FITTED_BYTES", 50 * 8 * 8)
    assert hookrun.probe(path)[0]["score"] > 0.95 and "learns from 50 random samples" in caplog.text


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        ("", "The samples have no labels"),
        ("--label knd", "Did you mean kind?"),
        ("--label id", "two classes that each have more than one sample"),
        ("--label kind --group kind", "two classes that each have more than one kind"),
        ("--label kind --group site", "'id-0' has no site"),
        ("--label kind --tensor gradient", "Choose one with --tensor: activation"),
        ("--label kind --layers y", "No stored layer matches y"),
        ("--label kind -o a.docx", "must be one of .png"),
    ],
)
def test_what_cannot_be_probed_is_refused(stored, hookrun_cli, flags, said):
    stored("a.h5", {"x": NOISE}, kind=LABELS, site=["", *"a" * 119])
    outcome = hookrun_cli("probe", "a.h5", *flags.split())
    assert outcome.status == 2 and said in outcome.err


def test_the_windows_of_a_text_stay_on_one_side(tmp_path):
    documents = np.arange(180) // 3
    columns = {
        ACTIVATION: RANDOM.normal(size=(60, 100))[documents],
        sample_key("label"): documents % 2,
        sample_key("document"): documents,
    }
    record = pass_record(180, [run_record(provenance={"job": {"config": {"dataset.window": 8}}})])
    assert hookrun.probe(write_file(tmp_path / "a.h5", record, [chunk(range(180), columns)]))[0]["score"] < 0.7
