"""Unfinished work of another job is cleared, and none of it reaches the new file. The truth is the layer's output."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import hookrun

SAMPLES = 40
WORK = Path("r.h5.partial")


class Net(torch.nn.Module):
    """Calls `on_batch` with the samples' numbers, which are their first feature."""

    def __init__(self, seed, on_batch=lambda numbers: None):
        super().__init__()
        torch.manual_seed(seed)
        self.fc, self.head, self.on_batch = torch.nn.Linear(4, 3), torch.nn.Linear(3, 2), on_batch

    def forward(self, x):
        self.on_batch(x[:, 0].tolist())
        return self.head(self.fc(x))


@pytest.fixture
def inputs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    values = torch.randn(SAMPLES, 4, generator=torch.Generator().manual_seed(0))
    values[:, 0] = torch.arange(SAMPLES)
    return values


def run(model, inputs, **keys):
    keys |= {"layers": "fc", "hook": "forward", "device": "cpu", "batch_size": 4, "audit": "none", "output": "r.h5"}
    return hookrun.run(model, inputs, **keys)


def stop_at(number):
    def on_batch(numbers):
        if number in numbers:
            raise ValueError("stopped")

    return on_batch


def assert_holds_only(model, inputs, results):
    with results:
        np.testing.assert_allclose(results["fc"].activation[:], model.fc(inputs).detach(), atol=1e-5)
        assert "also_computed_with" not in results.provenance
    assert not WORK.exists()


def test_a_job_that_was_killed_before_its_first_row_gives_way(inputs):
    def keep_what_a_kill_would_leave(numbers):
        if WORK.exists():
            shutil.copytree(WORK, "killed")
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run(Net(0, keep_what_a_kill_would_leave), inputs)
    Path("killed").rename(WORK)
    (stale := WORK / "left-by-the-killed-job").touch()

    stale_while_computing = []
    model = Net(1, lambda numbers: stale_while_computing.append(stale.exists()))
    assert_holds_only(model, inputs, run(model, inputs))
    assert not stale_while_computing[-1]


def test_another_jobs_rows_are_cleared_only_under_overwrite(inputs):
    with pytest.raises(hookrun.RunFailed, match="The work so far is kept"):
        run(Net(0, stop_at(30)), inputs)
    model = Net(1)
    with pytest.raises(hookrun.BadInput, match=r"unfinished work of another job.*overwrite=true"):
        run(model, inputs)
    assert_holds_only(model, inputs, run(model, inputs, overwrite=True))


def test_the_job_that_cleared_the_work_goes_on_from_its_own(inputs):
    with pytest.raises(hookrun.RunFailed):
        run(Net(0, stop_at(35)), inputs)
    with pytest.raises(hookrun.RunFailed):
        run(Net(1, stop_at(25)), inputs, overwrite=True)
    seen = []
    model = Net(1, seen.extend)
    assert_holds_only(model, inputs, run(model, inputs))
    assert set(range(25, SAMPLES)) <= set(seen) and 20 not in seen
