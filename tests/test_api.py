"""What `hookrun.run` takes for a model, and that the public API documents its arguments."""

import inspect
import re
import runpy

import numpy as np
import pytest
import torch

import hookrun
from hookrun.store import Array, Results, RunResults, Tensors

FACTORY = """
from torch import nn

def build(width=8):
    return nn.Sequential(nn.Linear(4, width), nn.ReLU(), nn.Linear(width, 3))
"""
METHODS = [
    member
    for kind in (Results, RunResults, Tensors, Array)
    for name, member in vars(kind).items()
    if inspect.isfunction(member) and not name.startswith("_")
]


def test_a_dict_with_a_factory_is_a_custom_model(record, tmp_path):
    (tmp_path / "net.py").write_text(FACTORY)
    trained, x = runpy.run_path(tmp_path / "net.py")["build"](5), torch.randn(5, 4)
    torch.save(trained.state_dict(), tmp_path / "weights.pt")
    model = {"factory": f"{tmp_path}/net.py:build", "kwargs": {"width": 5}, "checkpoint": tmp_path / "weights.pt"}
    results = record(model, x, layers="0", hook="forward")
    np.testing.assert_allclose(results["0"].activation[:], trained[0](x).detach(), atol=1e-6)


def test_a_mistyped_key_beside_a_factory_is_named(record):
    with pytest.raises(hookrun.BadInput, match=r"Did you mean model\.checkpoint\?"):
        record({"factory": "net.py:build", "chekpoint": "weights.pt"})


@pytest.mark.parametrize(
    "function",
    [hookrun.run, hookrun.open, hookrun.compare, hookrun.probe, *METHODS],
    ids=lambda function: function.__qualname__,
)
def test_each_argument_is_documented(function):
    documented = re.findall(r"^ +\**(\w+): ", inspect.getdoc(function), re.MULTILINE)
    assert set(inspect.signature(function).parameters) - {"self"} <= set(documented)


def test_a_file_of_one_run_has_all_that_its_run_has(record):
    results = record(torch.nn.Sequential(torch.nn.Linear(4, 2)), torch.randn(3, 4), layers="0", hook="forward")
    [run] = results.runs
    for name in (name for name in dir(run) if not name.startswith("_")):
        ours, theirs = getattr(results, name), getattr(run, name)
        assert repr(ours("0")) == repr(theirs("0")) if callable(theirs) else ours is theirs or ours == theirs, name
