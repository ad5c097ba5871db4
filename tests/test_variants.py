"""Runs that differ in their target share one model, one diagnosis and one forward pass a batch."""

import sys

import numpy as np
import pytest
import torch
from references import assert_close, pictures, plain_hook, row

import hookrun

MODEL = """
import torch
from torch import nn

builds, passes = [], []

class Net(nn.Sequential):
    def forward(self, x):
        passes.append(len(x))
        return super().forward(x)

def build():
    builds.append(1)
    torch.manual_seed(0)
    return Net(nn.Conv2d(3, 4, 3), nn.Tanh(), nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(16, 5))

def build_embedder():
    return Net(*build(), nn.LayerNorm(5))

def spread(output, batch):
    return output.var(1)
"""


@pytest.fixture
def sweep(hookrun_cli, tmp_path, monkeypatch):
    """Runs a sweep, and returns its file and the module that built the model."""
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "counted.py").write_text(MODEL)
    np.save(tmp_path / "x.npy", pictures(6, (8, 8)).numpy())

    def run(*keys, factory="build"):
        common = [
            "model=custom",
            f"model.factory=counted.py:{factory}",
            "dataset.path=x.npy",
            "layers=0",
            "batch_size=2",
        ]
        outcome = hookrun_cli("-m", *common, *keys, f"output={len(keys[0])}.h5")
        assert outcome.status == 0, outcome.err
        return hookrun.open(f"{len(keys[0])}.h5"), sys.modules["counted"]

    yield run
    del sys.modules["counted"]


def test_four_targets_cost_the_forward_passes_of_one(sweep):
    _, counted = sweep("target=0")
    one = len(counted.passes)
    sweep("target=0,1,2,3")
    assert (len(counted.builds), len(counted.passes)) == (2, 2 * one)


def test_each_run_has_the_gradients_and_maps_of_its_own_target(sweep, hookrun_cli):
    results, counted = sweep(
        "target=3,predicted,sum,counted.py:spread", "attribution=hirescam", "dtype=float32,float64"
    )
    targets = [lambda out: out[:, 3], lambda out: out.amax(1), lambda out: out.sum(1), lambda out: out.var(1)]
    model, x = counted.build(), pictures(6, (8, 8))
    for run in results.runs:
        target = targets[run.index // 2]
        activation, gradient = plain_hook(model, "0", x, target=target)
        assert_close(run["0"].activation, activation)
        assert_close(run["0"].gradient, gradient)
        assert_close(run["0"].hirescam, torch.tensor(activation * gradient).sum(1).relu())
        assert_close(run.samples.target, target(model(x)))
    assert hookrun_cli("verify", results.path, "--trust", "--all").status == 0


def test_a_target_that_cannot_be_had_does_not_hold_up_the_others(sweep):
    results, _ = sweep("target=predicted,2", factory="build_embedder")
    verdicts = [(row(run, "0", "gradient").cause, "prediction" in run.samples) for run in results.runs]
    assert verdicts == [("no_target", False), ("", True)]
