"""Each way in which a hook fails gets its status and cause, and each tensor stored equals finite differences."""

import shlex

import numpy as np
import pytest
from hook_cases import CASES, inputs
from hook_truth import truth

import hookrun
from hookrun.cli import main

WORST_FIRST = ["skipped", "partial", "fired"]


def worst(rows, kind):
    return min((row.status for row in rows if row.tensor.split(".")[0] == kind), key=WORST_FIRST.index)


def causes(rows):
    return {cause for row in rows for cause in row.cause.split(",") if cause}


def stored(results, kind):
    """By call and output tensor, flattened as the truth is. None for what was skipped."""
    calls = {}
    for row in results.rows:
        if row.tensor.split(".")[0] == kind:
            array = None if row.status == "skipped" else results[row.layer][row.tensor][...]
            calls.setdefault(row.layer, []).append(None if array is None else array.reshape(len(array), -1))
    return list(calls.values())


def assert_true_values(results, case, x):
    true = truth(case.reference or case.build, case.layer, x)
    compared = 0
    for side, kind in enumerate(["activation", "gradient"]):
        for call, arrays in enumerate(stored(results, kind)):
            for index, array in enumerate(arrays):
                if array is not None:
                    np.testing.assert_allclose(array, true[call][index][side], rtol=1e-4, atol=1e-5)
                    compared += 1
    return compared


@pytest.mark.parametrize("batch_size", ["auto", 2])
@pytest.mark.parametrize("name", CASES)
def test_case(name, batch_size, tmp_path):
    case, x = CASES[name], inputs()
    keys = {"layers": [case.layer], "hook": case.hook, "batch_size": batch_size, "output": tmp_path / "out.h5"}
    with hookrun.run(case.build(), x, **keys) as results:
        rows = results.rows
        if case.cause:
            assert case.cause in causes(rows), rows
            assert "unknown" not in causes(rows)
        else:
            assert not causes(rows)
        for kind, expected in [("activation", case.activation), ("gradient", case.gradient)]:
            if kind == "gradient" or case.hook == "tensor":
                assert worst(rows, kind) == expected, rows
        assert all(row.detail and row.fix for row in rows if row.status != "fired")
        if case.checkable:
            assert assert_true_values(results, case, x)


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if case.gradient == "skipped"])
def test_fixes_work_when_pasted(name, tmp_path, capsys):
    import hook_cases

    case = CASES[name]
    np.save(tmp_path / "x.npy", inputs().numpy())
    command = [f"model.factory={hook_cases.__file__}:{name}", "model=custom", f"dataset.path={tmp_path / 'x.npy'}"]
    command.append(f"layers=[{case.layer}]")
    assert main([*command, f"output={tmp_path / 'first.h5'}"]) == 0
    with hookrun.open(tmp_path / "first.h5") as results:
        [fix] = {row.fix for row in results.rows if row.status == "skipped"}
    if fix.endswith("."):
        assert case.cause in ("never_called", "replaced", "no_tensor", "unused_output") or name == "cut_by_numpy"
        return
    assert main([*command, *shlex.split(fix), "strict=true", f"output={tmp_path / 'second.h5'}"]) == 0, (
        capsys.readouterr()
    )
    with hookrun.open(tmp_path / "second.h5") as results:
        assert {row.status for row in results.rows} == {"fired"}
        if fix in ("modes.force_grad=true", "target=sum"):
            assert case.cause == "no_target" or case.cause in causes(results.rows)
            assert assert_true_values(results, case, inputs()) == 2


@pytest.mark.parametrize("name", CASES)
def test_the_model_is_left_as_it_was(name, tmp_path, snapshot):
    model = CASES[name].build()
    before = snapshot(model)
    hookrun.run(model, inputs(), layers=["**"], hook=["tensor", "full_backward"], output=tmp_path / "out.h5").close()
    assert snapshot(model) == before
