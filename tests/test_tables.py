"""Sweeps from Python, and their results as tables."""

import numpy as np
import pytest
import torch
from store_helpers import chunk, pass_record, run_record, sample_key, write_file
from torch import nn

import hookrun
from hookrun.common.records import Column


def test_a_sweep_gives_a_row_for_each_run_and_sample(record):
    model, inputs = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 3)), torch.randn(5, 3)
    results = record(model, inputs, sweep={"layers": [model[0], "1"], "target": np.arange(1, 3)})
    table = results.to_pandas()
    assert list(table)[:3] == ["run", "layers", "target"]
    keys = table[["run", "layers", "target"]].drop_duplicates().values.tolist()
    assert keys == [[0, "0", 1], [1, "0", 2], [2, "1", 1], [3, "1", 2]]
    logits = model(inputs).detach().numpy()
    np.testing.assert_allclose(table["samples/target"], np.tile(logits[:, 1:].T.ravel(), 2), atol=1e-6)
    assert results.run(3).samples.to_pandas()["prediction"].tolist() == logits.argmax(1).tolist()
    assert record(model, inputs, sweep={"layers": "glob(*,exclude=1)"}).swept == {"layers": ["0", "2"]}


@pytest.mark.parametrize(
    ("sweep", "message"),
    [
        (["seed"], "must be a dict"),
        ({"seed": 3}, "list of values for seed"),
        ({"seed": []}, "no values for seed"),
        ({"seed": range(10**9)}, "more than 10,000 runs"),
        ({"sead": [0]}, "Did you mean seed"),
        ({"seed": [0, -1]}, "In the run with seed=-1"),
        ({"output": ["a.h5"]}, "cannot be swept"),
        ({"model": ["lstm"]}, "your own object"),
    ],
)
def test_a_bad_sweep_is_refused(record, sweep, message):
    with pytest.raises(hookrun.BadInput, match=message):
        record(nn.Linear(2, 2), torch.ones(1, 2), sweep=sweep)


def test_a_key_that_is_swept_over_one_value_has_its_column(record):
    assert record(nn.Linear(2, 2), torch.ones(1, 2), sweep={"seed": [7]}).to_pandas()["seed"].tolist() == [7]


def test_cells_have_no_padding_and_a_column_that_a_run_lacks_is_nan(tmp_path):
    runs = [run_record(n, overrides=(f"+x={x}", "seed=1"), variant=f"v{n}") for n, x in enumerate((0.5, 2))]
    columns = {
        sample_key("tokens"): Column(np.array([["a", "b"], ["c", ""]], object), ("token",)),
        sample_key("mask"): Column(np.array([[True, True], [True, False]]), ("token",)),
        sample_key("target")._replace(variant="v1"): np.array([3.0, 4.0]),
    }
    with hookrun.open(write_file(tmp_path / "a.h5", pass_record(2, runs), [chunk([0, 1], columns)])) as results:
        table = results.to_pandas()
    assert set(table) == {"run", "x", "id", "digest", "tokens", "mask", "target"}
    assert table["x"].tolist() == [0.5, 0.5, 2, 2]
    assert [list(tokens) for tokens in table["tokens"]] == [["a", "b"], ["c"]] * 2
    np.testing.assert_array_equal(table["target"], [np.nan, np.nan, 3, 4])
