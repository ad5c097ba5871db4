"""Faults that the first samples do not show: the audit finds them, or they cannot arise."""

import copy
import itertools
import random
import sys

import numpy as np
import pytest
import torch
from hook_cases import Block
from references import assert_close, row, seeded
from torch import nn
from torch.nn import functional as F

import hookrun
from hookrun.capturing import rewrites
from hookrun.common import usercode
from hookrun.config import runs_from_keys
from hookrun.job import run_job
from hookrun.runner.setup import Supplied

counter = itertools.count()


def net(flow, **parts):
    return seeded(lambda: Block(flow, **{"out": nn.Linear(4, 4), "head": nn.Linear(4, 3), **parts}))


def draw(*shape):
    return torch.rand(*shape, generator=torch.Generator().manual_seed(0))


def alone(model, x, layer="out"):
    """What a hook sees at each call of the layer, for one sample given to a copy of the model."""
    model, seen = copy.deepcopy(model), []
    model.get_submodule(layer).register_forward_hook(lambda _, __, out: seen.append(out[0].detach().clone()))
    model(x[None])
    return seen


def assert_each_as_alone(results, model, samples, rows=None):
    for index in rows or range(len(samples)):
        for call, true in enumerate(alone(model, samples[index])):
            assert_close(results[f"out@{call}" if call or "out" not in results else "out"].activation.row(index), true)


def causes(results):
    return {cause for row in results.rows for cause in row.cause.split(",") if cause}


def at_most_sixteen(m, x):
    chosen = F.one_hot(m.head(x).argmax(1), 3)
    return m.head(m.out(x * (chosen * (chosen.cumsum(0) <= 16)).sum(1, keepdim=True)))


def shifted_by_a_negative(m, x):
    """An unlike companion in the dry runs is larger, and never smaller than this."""
    return m.head(m.out(x + 1 if x.min() < -1e4 else x))


@pytest.mark.parametrize(("audit", "checked"), [("all", 12), ("none", 0), (5, 5), (50, 12), ("auto", 12)])
def test_the_provenance_says_how_many_were_checked(record, audit, checked):
    results = record(net(lambda m, x: m.head(m.out(x))), draw(12, 4), layers="out", audit=audit)
    assert results.provenance["audit"]["samples"] == checked
    assert results.provenance["audit"]["largest_error"] < 1e-5
    assert not causes(results)


def test_a_large_dataset_has_a_few_of_its_samples_checked(record):
    assert 4 <= record(net(lambda m, x: m.out(x)), draw(2000, 4), layers="out").provenance["audit"]["samples"] <= 16


def test_a_fault_at_the_real_batch_size_is_mended(record):
    model, x = net(at_most_sixteen), draw(1000, 4) - 0.5
    results = record(model, x, layers="out", hook="forward")
    assert causes(results) == {"recomputed"}
    assert_each_as_alone(results, model, x, range(0, 1000, 37))
    assert not causes(record(model, x, layers="out", hook="forward", audit="none"))


def test_the_users_own_batch_is_kept_and_flagged(record):
    model, x = net(at_most_sixteen), draw(64, 4) - 0.5
    results = record(model, x, layers="out", hook="forward", batch_size=64)
    assert causes(results) == {"samples_coupled"}
    assert_close(results["out"].activation, torch.stack([*hooked(model, x)]))


def hooked(model, x):
    seen = []
    with model.out.register_forward_hook(lambda _, __, out: seen.append(out.detach())):
        model(x)
    return seen[0]


def test_one_late_extreme_has_the_committed_rows_computed_again(record, monkeypatch):
    monkeypatch.setattr("hookrun.store.writer._SEGMENT_SAMPLES", 100)
    model, x = net(shifted_by_a_negative), draw(1000, 4)
    x[900, 0] = -2e4
    results = record(model, x, layers="out", hook="forward")
    assert causes(results) == {"recomputed"} and len(results.samples.id) == 1000
    assert_each_as_alone(results, model, x, [0, 800, 899, 900, 901, 999])


def test_a_shard_that_finds_a_fault_mends_the_shards_before_it(tmp_path):
    model, x = net(shifted_by_a_negative), draw(400, 4)
    x[390, 0] = -2e4
    keys = {"layers": "out", "hook": "forward", "shards": 2, "output": str(tmp_path / "r.h5")}
    for shard in range(2):
        path = run_job([runs_from_keys(keys | {"shard": shard})], command="", supplied=Supplied(model, x))
    with hookrun.open(path) as results:
        assert causes(results) == {"recomputed"}
        assert_each_as_alone(results, model, x, [0, 199, 200, 389, 399])


def test_an_unlike_companion_shows_a_model_that_looks_at_its_whole_batch(record):
    model, x = net(lambda m, x: m.head(m.out(torch.where(x.max() > 1, x / 255, x)))), draw(12, 4)
    x[11] *= 255
    results = record(model, x, layers="out", hook="forward", audit="none")
    assert causes(results) == {"samples_coupled"}
    assert_each_as_alone(results, model, x)


def convolutions(flow):
    parts = {"conv": nn.Conv2d(3, 8, 3), "norm": nn.BatchNorm2d(8), "out": nn.Conv2d(8, 4, 3)}
    model = seeded(lambda: Block(flow, **parts))
    model.register_buffer("means", draw(2, 8))
    model.register_buffer("spreads", draw(2, 8) + 0.5)
    return model


def statistics_by_site(m, x):
    site = x[:1, 0, 0, 0].long()
    return m.out(F.batch_norm(m.conv(x), m.means[site][0], m.spreads[site][0]).relu()).mean((2, 3))


def reads_what_came_before_the_norm(m, x):
    h = m.conv(x)
    return m.out(m.norm(h).relu() + h if x.shape[0] == 4 else m.norm(h).relu() + m.conv(x)).mean((2, 3))


@pytest.mark.parametrize("flow", [statistics_by_site, reads_what_came_before_the_norm])
def test_rewrites_are_sound_without_the_audit(record, flow):
    model, x = convolutions(flow), draw(12, 3, 48, 48)
    x[:, 0, 0, 0] = torch.arange(12) // 6
    size = 1 if flow is statistics_by_site else 4
    assert_each_as_alone(record(model, x, layers="out", hook="forward", batch_size=size, audit="none"), model, x)


def test_a_shortcut_that_goes_wrong_is_given_up(record, monkeypatch):
    convolve = rewrites._Rewriter._convolve

    def wrong_in_large_batches(*arguments):
        result = convolve(*arguments)
        return result * 1.01 if len(result) > 3 else result

    monkeypatch.setattr(rewrites._Rewriter, "_convolve", wrong_in_large_batches)
    model, x = convolutions(lambda m, x: m.out(m.norm(m.conv(x)).relu()).mean((2, 3))), draw(8, 3, 48, 48)
    results = record(model, x, layers="out", hook="forward", batch_size=4, device="cpu")
    assert causes(results) == {"recomputed"} and "shortcut" in results.rows[0].detail
    assert_each_as_alone(results, model, x)


def test_the_early_stop_waits_until_a_shape_was_seen_to_its_end(record):
    model = net(lambda m, x: m.head(torch.cat([m.out(window) for window in x.split(4, 1)], 1).mean(1)))
    samples = [draw(4 if index < 6 else 12, 4) + index for index in range(12)]
    assert_each_as_alone(record(model, samples, layers="out", hook="forward", audit="none"), model, samples)


def test_a_probe_does_not_hide_a_write_through_a_view(record):
    def flow(m, x):
        h = m.head(x)
        m.flat(h).clamp_(-3, 3)
        return m.out(F.pad(h, (0, 1)))

    model, x = net(flow, flat=nn.Flatten()), draw(12, 4)
    x[6:8] *= 50
    assert_each_as_alone(record(model, x, layers=["flat", "out"], audit="none"), model, x)


def test_a_tensor_with_no_sample_axis_does_not_change_a_training_batch(record):
    parts = {"out": nn.BatchNorm1d(4), "position": nn.Embedding(4, 5), "head": nn.Linear(5, 3)}
    model = net(lambda m, x: m.head((m.out(x) + m.position(torch.arange(4))).mean(1)), **parts)
    x = draw(8, 4, 5) + torch.arange(8)[:, None, None]
    results = record(model, x, layers=["out", "position"], hook="forward", modes={"eval": False}, batch_size=8)
    assert_close(results["out"].activation, hooked(model.train(), x))
    assert_close(results["position"].activation, model.position.weight.expand(8, 4, 5))


class Memory:
    def __init__(self):
        self.total = 0.0


def in_an_attribute(m, h):
    m.last = h.detach().mean() + 0.9 * getattr(m, "last", 0)
    return m.last - h.detach().mean()


def in_an_object(m, h):
    m.memory.total += 1
    return m.memory.total - 1


def in_a_parameter(m, h):
    m.head.bias.data += 1
    return m.head.bias.sum() - m.start


@pytest.mark.parametrize("carry", [in_an_attribute, in_an_object, in_a_parameter])
def test_state_is_put_back_between_batches(record, carry):
    model, x = net(lambda m, x: m.head(m.out(x + carry(m, x))), memory=Memory()), draw(12, 4)
    model.start = float(model.head.bias.sum()) + 3
    results = record(model, x, layers="out", hook="forward", batch_size=4, audit="none")
    assert causes(results) == {"stateful"}
    assert_close(results["out"].activation, model.out(x))


def test_state_outside_the_model_is_flagged(record):
    assert "unrepeatable" in causes(record(net(lambda m, x: m.out(x + next(counter))), draw(6, 4), layers="out"))


@pytest.mark.parametrize(
    ("noise", "is_random"),
    [
        (lambda m, h: F.dropout(h, 1e-4), True),
        (lambda m, h: h * 2 if random.random() < 1e-4 else h, True),
        (lambda m, h: h * 2 if torch.rand(()) < 1e-4 else h, True),
        (lambda m, h: h + (np.random.rand() < 1e-4), True),
        (lambda m, h: h + (torch.rand(1, generator=m.generator) < 1e-4), True),
        (lambda m, h: [torch.rand(()), h][1], False),
    ],
)
def test_random_is_told_from_the_generators_and_not_from_two_passes(record, noise, is_random):
    model = net(lambda m, x: m.head(noise(m, m.out(x))), generator=torch.Generator())
    results = record(model, draw(6, 4), layers=["out", "head"], hook="forward")
    assert [row.cause for row in results.rows] == ["", "random" if is_random else ""]


def test_logits_that_are_no_numbers_predict_no_class(record):
    x = draw(12, 4) + 0.1
    x[7, 0] = 0
    results = record(net(lambda m, x: m.head(m.out(x)) + (x[:, :1] - 0.01).log()), x, layers="out")
    assert (results.samples["prediction"][:] == -1).tolist() == [index == 7 for index in range(12)]
    assert np.isnan(results["out"].gradient[...]).any(1).tolist() == [index == 7 for index in range(12)]
    assert "not_finite" in row(results, "out", "activation").cause


MODEL = """
import helper, os, torch

class Net(torch.nn.Sequential):
    def forward(self, x):
        if os.path.exists("stop") and x[:, 0].max() == 19:
            raise OSError("stopped")
        return super().forward(helper.scaled(x))

def build():
    return Net(torch.nn.Linear(2, 3))
"""


@pytest.mark.parametrize(("edit", "status"), [("x + 0", 0), ("x + (x > 8)", 2)])
def test_a_resume_checks_committed_rows_against_edited_code(hookrun_cli, tmp_path, monkeypatch, edit, status):
    monkeypatch.setattr(sys, "path", [*sys.path])
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    np.save("x.npy", np.arange(20, dtype="f4")[:, None].repeat(2, 1))
    (tmp_path / "resumed.py").write_text(MODEL)
    (tmp_path / "stop").touch()
    outcomes = []
    for body in ("x", edit):
        (tmp_path / "helper.py").write_text(f"def scaled(x):\n    return {body}\n")
        keys = ["model=custom", "model.factory=resumed.py:build", "dataset.path=x.npy", "layers=0", "batch_size=2"]
        outcomes.append(hookrun_cli(*keys, "output=r.h5"))
        (tmp_path / "stop").unlink(missing_ok=True)
        usercode._loaded.clear()  # as in a new process
        for name in ("helper", "resumed"):
            sys.modules.pop(name, None)
    assert [outcome.status for outcome in outcomes] == [1, status], outcomes[1].err
    assert ("of 20 samples are done" if status == 0 else "is no longer what it was") in outcomes[1].err


def test_a_gradient_that_is_all_rounding_is_no_fault(record):
    """The norm undoes the scale, so its gradient is zero on paper."""

    def flow(self, x):
        scaled = x * (2 + self.scale(x).sigmoid())
        return 1e3 * self.head(F.normalize(self.out(scaled), dim=1))

    model = net(flow, scale=nn.Linear(300, 1), out=nn.Linear(300, 300, bias=False), head=nn.Linear(300, 3))
    results = record(model, draw(12, 300), layers=["scale", "out"])
    assert not any("recomputed" in each["cause"] for each in results.report)


def test_a_large_model_is_run_fewer_times_unless_something_is_amiss(record, monkeypatch):
    def calls(flow):
        sizes = []
        model = net(lambda m, x: sizes.append(len(x)) or flow(m, x))
        return causes(record(model, draw(1, 4), layers="out")), len(sizes)

    def plain(m, x):
        return m.head(m.out(x))

    def centred(m, x):
        return m.head(m.out(x - x.mean(0)))

    usual = [calls(plain), calls(centred)]
    monkeypatch.setattr("hookrun.runner.setup.LARGE_MODEL", 0)
    (cause, count), (coupled, _) = calls(plain), calls(centred)
    assert (cause, count) == (usual[0][0], usual[0][1] - 4)
    assert coupled == usual[1][0] and "samples_coupled" in coupled
