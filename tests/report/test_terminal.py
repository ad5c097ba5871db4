import sys
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from report_helpers import NOISE, SOURCE, UNEDITED, edit_sweep
from scipy.stats import sem
from store_helpers import chunk, pass_record, sample_key, write_file

from hookrun.common.messages import printable, table
from hookrun.common.verdicts import ReportRow
from hookrun.report.terminal import report_lines
from hookrun.store import open_results

FIX = "modes.force_grad=true 'layers=[" + ",".join(f"encoder.layers.{number}" for number in range(6)) + "]'"


def lines(rows, **options):
    run = SimpleNamespace(index=0, overrides=(), unreadable={}, provenance={}, rows=rows, samples={})
    return list(report_lines(SimpleNamespace(rows=rows, runs=[run]), **options))


def row(layer, status="fired", cause="", detail="", fix=""):
    return ReportRow(0, layer, "gradient", status, cause, 1, 8, 8, detail, fix)


def test_only_a_fix_is_wider_than_80_columns_and_it_is_whole():
    name = "vision_model.encoder.layers.11.self_attention.output_projection"
    shown = lines([row(name, "skipped", "no_grad,weights_used_directly", "Some words. " * 20, FIX), row("head")])
    assert [line for line in shown if len(line) > 80] == [f"  fix: {FIX}"]
    assert shown[1] == name
    assert shown[-1] == "2 tensors: 1 fired, 1 skipped."


def test_a_long_report_is_summed_up_by_cause():
    rows = [row(f"a.{n}") for n in range(300)] + [row(f"b.{n}", cause="overwritten") for n in range(150)]
    rows += [row(f"c.{n}", "skipped", "container", f"Holds {n}.", f"layers=c.{n}.0") for n in range(49)]
    rows += [row("d", cause="reused,random")]
    shown = lines(rows)
    assert len(shown) < 30
    assert shown[1].split() == ["skipped", "49", "49", "container"]
    assert shown[-1] == "500 tensors: 451 fired (150 repaired, 1 with a warning), 49 skipped."
    assert "  fix: layers=c.48.0" in lines(rows, everything=True)


def test_users_text_is_neither_markup_nor_control_codes():
    hostile = "[red]é\x1b[2J\r\n\u202e\x9b"
    shown = lines([row(hostile, "skipped", hostile, hostile, hostile)])
    assert all(line.isprintable() for line in shown)
    assert printable(hostile) == r"[red]é\x1b[2J\r\n\u202e\x9b"
    assert printable(hostile) in shown[1]


def test_columns_line_up():
    assert list(table(("a", "b"), [("long", ""), ("x", "y")])) == ["a     b", "long", "x     y"]


def test_random_weights_are_named_by_show(hookrun_cli):
    assert hookrun_cli("model=lstm", "layers=head", "output=a.h5").status == 0
    assert "RANDOM WEIGHTS in lstm" in hookrun_cli("show", "a.h5").out


def test_a_terminal_gets_a_long_message_wrapped_and_a_log_does_not(hookrun_cli, monkeypatch):
    in_log = hookrun_cli("attribution=nothing_like_it").err
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    on_screen = hookrun_cli("attribution=nothing_like_it").err
    assert (in_log.count("\n"), on_screen.split()) == (1, in_log.split())
    assert max(map(len, on_screen.splitlines())) <= 80 < len(in_log)


def test_a_sweep_gives_each_warning_once(hookrun_cli):
    words = ["model=custom", "model.factory=hookrun.models.puzzles:Hooked", "layers=head", "dataset.limit=1"]
    assert hookrun_cli("-m", *words, "seed=0,1").err.count("ImageNet's usual preprocessing") == 1


def test_an_edit_sweep_ends_with_its_largest_effects(hookrun_cli, tmp_path):
    swept = {"edit.layer": ["a", "b"], "edit.head": range(6)}
    path = edit_sweep(tmp_path / "a.h5", swept, lambda layer, head: {"a": 0.25, "b": -0.5}[layer] * head)
    with open_results(path) as results:
        *_, title, header, first, second = list(report_lines(results))[:-8]
    assert title == "The 10 largest of 12 effects:"
    assert header.split() == ["run", "edit.layer", "edit.head", "effect", "share", "accuracy"]
    share = -2.5 / (SOURCE - UNEDITED).mean()  # the mean of the ratios would be over five times that
    assert first.split() == ["11", "b", "5", "-2.50", "±", f"{sem(NOISE):.2f}", f"{share:+.0%}", "75.0%"]
    assert second.split()[:4] == ["10", "b", "4", "-2.00"]
    assert "estimate" not in hookrun_cli("show", path).out
    estimated = hookrun_cli("show", edit_sweep(tmp_path / "b.h5", {"edit.unit": [0, 1]}, float, estimate=True)).out
    assert "Each effect is an estimate" in estimated


@pytest.mark.parametrize(
    ("classes", "outputs", "expected"),
    [
        (None, None, "Accuracy: 50.0% (2 of 4 samples)."),
        (["cat", "dog", "eel"], ["dog", "cat", "eel"], "Accuracy: 25.0% (1 of 4 samples)."),
        (["cat", "dog"], ["tench", "goldfish", "shark"], "Accuracy: unknown"),
        (["cat", "dog"], None, "Accuracy: unknown"),
    ],
)
def test_the_accuracy_is_over_labelled_samples_and_by_name(hookrun_cli, tmp_path, classes, outputs, expected):
    columns = {sample_key("label"): np.array([0, 1, 1, 0, -1]), sample_key("prediction"): np.array([0, 1, 0, 2, -1])}
    record = replace(pass_record(5), class_names=classes, output_names=outputs)
    assert expected in hookrun_cli("show", write_file(tmp_path / "a.h5", record, [chunk(range(5), columns)])).out


def test_a_pass_that_stops_early_says_how_to_get_the_accuracy(record, hookrun_cli):
    import torch

    model = torch.nn.Sequential(torch.nn.Identity(), torch.nn.Tanh(), torch.nn.Linear(2, 2, bias=False))
    model[2].weight.data = torch.eye(2)
    data = torch.utils.data.TensorDataset(torch.tensor([[1.0, 0], [0, 2], [3, 1], [1, 4]]), torch.tensor([0, 1, 0, 0]))
    for keys, expected in (({}, "Accuracy: unknown, as the pass stops"), ({"target": "predicted"}, "Accuracy: 75.0%")):
        assert expected in hookrun_cli("show", record(model, data, layers=["1"], hook="forward", **keys).path).out


def test_a_model_with_more_classes_has_no_accuracy_though_it_predicts_only_the_first(record, hookrun_cli):
    import torch

    model = torch.nn.Linear(2, 5)
    model.bias.data[0] = 100
    data = [{"input": torch.tensor([float(n), 1]), "label": name} for n, name in enumerate(["hi", "lo", "hi"])]
    results = record(model, data, hook="none", target="predicted", **{"dataset.classes": ["hi", "lo"]})
    assert "Accuracy: unknown, as the model has more classes" in hookrun_cli("show", results.path).out
