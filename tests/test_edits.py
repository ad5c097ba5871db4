"""Edits equal hand-written hooks, on each sample alone."""

import sys
from contextlib import ExitStack

import numpy as np
import pytest
import torch
from hook_cases import CASES, Block, inputs
from hook_truth import find, map_tensors, tensors
from references import assert_close, pictures, plain_hook, resnet, row, seeded, vit
from torch import nn

import hookrun
from hookrun.errors import BadInput, SkippedUnderStrict

X, OTHERS = pictures(5), pictures(5, seed=2)
TARGET = {"hook": "none", "target": 1}


def hooked(model, x, before=(), after=()):
    """The model's output, with the inputs and outputs of some layers passed through functions."""
    with ExitStack() as stack, torch.no_grad():
        for name, fn in dict(before).items():
            stack.enter_context(find(model, name).register_forward_pre_hook(lambda _, given, fn=fn: fn(given[0])))
        for name, fn in dict(after).items():
            stack.enter_context(find(model, name).register_forward_hook(lambda _, given, output, fn=fn: fn(output)))
        return model(x)


def output_of(model, layer, x):
    kept = []
    hooked(model, x, after={layer: lambda output: kept.append(output.clone())})
    return kept[0]


def put(place, values=0):
    def change(tensor):
        tensor = tensor.clone()
        tensor[place] = values[place] if isinstance(values, torch.Tensor) else values
        return tensor

    return change


def halved_by_hand(case, sample):
    """Halves the first tensor of floats in each call's output, in place where the model may hold it by another name."""
    model = (case.reference or case.build)()
    module = find(model, case.layer)
    forward = module.forward

    def run(factor, in_place):
        def wrapped(*args, **kwargs):
            given = [(t, t._version) for t in tensors((args, kwargs)) if not t.is_inference()]
            output = forward(*args, **kwargs)
            first = next(t for t in tensors(output) if t.is_floating_point())
            if in_place or any(t._version != n and t.data_ptr() == first.data_ptr() for t, n in given):
                first.mul_(factor)
                return output
            return map_tensors(lambda t: t * factor if t is first else t, output)

        module.forward = wrapped
        with torch.no_grad():
            return model(sample[None].clone())[0, 1]

    return run(0.5, in_place=run(1, False) != run(1, True))


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if case.checkable and name != "no_logits"])
def test_an_edit_is_right_in_each_hook_case(name, record):
    case, x = CASES[name], inputs()
    results = record(case.build(), x, edit={"kind": "scale", "layer": case.layer, "scale": 0.5}, **TARGET)
    if all(each.status == "skipped" for each in results.rows):
        assert {each.cause for each in results.rows} == {"not_float"}
    else:
        truth = [halved_by_hand(case, sample) for sample in x]
        np.testing.assert_allclose(results.samples.target, truth, atol=1e-5)


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if case.activation == "skipped"])
def test_an_edit_that_never_ran_has_a_cause(name, record):
    case = CASES[name]
    with pytest.raises(SkippedUnderStrict, match=case.cause):
        record(case.build(), inputs(), edit={"kind": "zero", "layer": case.layer}, strict=True, **TARGET)


@pytest.fixture(scope="module")
def cnn():
    return resnet((32, 32))


def test_a_sweep_of_channels(record, cnn, snapshot):
    before, units = snapshot(cnn.fc), [0, 7, 20, 39]
    results = record(cnn, X, edit={"kind": "zero", "layer": "layer3"}, sweep={"edit.unit": units}, **TARGET)
    assert results.runs[0].provenance["replayed"] and snapshot(cnn.fc) == before
    for run, unit in zip(results.runs, units, strict=True):
        truth = hooked(cnn, X, after={"layer3": put(np.s_[:, unit])})
        assert_close(run.samples.target[:] - run.samples.target_unedited[:], (truth - cnn(X))[:, 1], 1e-2)
        np.testing.assert_array_equal(run.samples.prediction, truth.argmax(1))
        np.testing.assert_array_equal(run.samples.prediction_unedited, cnn(X).argmax(1))
        assert row(run, "layer3", "edit").status == "fired"


def test_hooks_and_maps_are_of_the_edited_model(record, cnn):
    keys = {"layers": ["layer1", "layer2.0.act2", "layer4"], "attribution": ["input_x_gradient"], "target": 1}
    results = record(cnn, X, edit={"kind": "scale", "layer": "layer2.0.bn1", "scale": -2.0}, **keys)
    with cnn.layer2[0].bn1.register_forward_hook(lambda _, given, output: -2 * output):
        for layer in keys["layers"]:
            activation, gradient = plain_hook(cnn, layer, X, target=lambda output: output[:, 1])
            assert_close(results[layer].activation[:], activation)
            assert_close(results[layer].gradient[:], gradient, 1e-3)
        x = X.clone().requires_grad_()
        truth = x * torch.autograd.grad(cnn(x)[:, 1].sum(), x)[0]
    stored = results.attributions["input_x_gradient"][:]
    assert_close(stored, truth if stored.ndim == 4 else truth.sum(1), 1e-3)


def test_a_map_that_runs_the_model_again_runs_the_edited_one(record):
    model = seeded(lambda: nn.Sequential(nn.Linear(4, 6), nn.Identity(), nn.Linear(6, 3)))
    x, edit = X[:3, 0, 0, :4], {"kind": "zero", "layer": "1", "unit": [0, 1]}
    keys = {"attribution": ["integrated_gradients"], "hook": "weight_gradient", "layers": ["2"], "target": 1}
    results = record(model, x, edit=edit, **keys)
    assert_close(results.attributions["integrated_gradients"][:], x * (model[2].weight[1, 2:] @ model[0].weight[2:]))
    assert_close(results["2"]["weight_gradient.weight"][:, 1], put(np.s_[:, :2])(model[0](x)))


def test_each_kind_on_a_vit(record, tmp_path):
    model, layer, vector = vit(), "blocks.1", torch.linspace(-1, 2, 24)
    np.save(tmp_path / "vector.npy", vector.numpy())
    (tmp_path / "own_edit.py").write_text("def flipped(tensor, batch):\n    return tensor.flip(1)\n")
    np.save(tmp_path / "others.npy", OTHERS.numpy())
    np.save(tmp_path / "x.npy", X.numpy())
    mean, theirs = output_of(model, layer, X).mean((0, 1)).expand(5, 17, 24), output_of(model, layer, OTHERS)
    cases = [
        ({"kind": "zero", "at": "1:", "unit": [1, 3]}, put(np.s_[:, 1:, [1, 3]])),
        ({"kind": "mean", "at": "3:9"}, put(np.s_[:, 3:9], mean)),
        ({"kind": "add", "vector": str(tmp_path / "vector.npy"), "scale": 2.0}, lambda t: t + 2 * vector),
        ({"kind": "custom", "factory": f"{tmp_path / 'own_edit.py'}:flipped"}, lambda t: t.flip(1)),
        ({"kind": "patch", "source": str(tmp_path / "others.npy"), "at": 0}, put(np.s_[:, 0], theirs)),
    ]
    for edit, by_hand in cases:
        results = record(model, str(tmp_path / "x.npy"), edit=edit | {"layer": layer}, batch_size=2, **TARGET)
        assert_close(results.samples.target[:], hooked(model, X, after={layer: by_hand})[:, 1])
    assert_close(results.samples.target_source[:], model(OTHERS)[:, 1])
    sys.modules.pop("own_edit")


def test_patching_a_sample_from_itself_changes_nothing_and_says_so(record, tmp_path):
    np.save(path := tmp_path / "x.npy", X.numpy())
    results = record(vit(), str(path), edit={"kind": "patch", "layer": "blocks.0", "source": str(path)}, **TARGET)
    np.testing.assert_allclose(results.samples.target, results.samples.target_unedited, atol=1e-6)
    assert row(results, "blocks.0", "edit").cause == "edit_unchanged"


def test_inputs_heads_further_edits_and_frozen_layers(record):
    model, head = vit(), put(np.s_[..., 12:])
    held = {name: output_of(model, name, X) for name in ("blocks.1.mlp", "blocks.2.mlp")}
    also = [{"kind": "scale", "layer": "blocks.2.attn", "site": "input", "scale": 0.5}]
    edit = {"kind": "zero", "layer": "blocks.1.attn", "head": 1, "also": also, "freeze": ["blocks.*.mlp"]}
    before = {"blocks.1.attn.proj": head, "blocks.2.attn": lambda t: t / 2}
    truth = hooked(model, X, before, {name: lambda _, kept=kept: kept for name, kept in held.items()})
    assert_close(record(model, X, edit=edit, **TARGET).samples.target[:], truth[:, 1])


@pytest.mark.parametrize("batch_first", [True, False])
def test_a_head_of_multihead_attention_lies_before_its_projection(record, batch_first):
    def flow(self, x):
        return self.head(self.block(x).mean(1) if batch_first else self.block(x.transpose(0, 1)).mean(0))

    def build():
        return Block(flow, block=nn.TransformerEncoderLayer(12, 3, 8, batch_first=batch_first), head=nn.Linear(12, 4))

    model, x = seeded(build), X[:4, 0, :4, :12]
    results = record(model, x, edit={"kind": "zero", "layer": "block"}, sweep={"edit.head": range(3)}, **TARGET)
    for head, run in enumerate(results.runs):
        without = seeded(build)
        without.block.self_attn.out_proj.weight.data[:, 4 * head :][:, :4] = 0
        assert_close(run.samples.target[:], without(x)[:, 1])


def test_an_estimate_is_gradient_times_change(record):
    model, edit = vit(), {"kind": "zero", "layer": "blocks.1.mlp", "estimate": True}
    activation, gradient = plain_hook(model, "blocks.1.mlp", X, target=lambda output: output[:, 1])
    for unit, run in enumerate(record(model, X, edit=edit, sweep={"edit.unit": range(2)}, **TARGET).runs):
        change = run.samples.target[:] - run.samples.target_unedited[:]
        assert_close(change, -(activation * gradient)[..., unit].sum(1), 1e-2)
        assert row(run, "blocks.1.mlp", "edit").cause == "estimated"


def test_an_edit_that_cannot_reach_the_target_fails_strict(record):
    with pytest.raises(SkippedUnderStrict, match="edit_unreached"):  # the head reads the class token alone
        record(vit(), X, edit={"kind": "zero", "layer": "blocks.2", "at": "1:"}, strict=True, **TARGET)


def test_the_lens_reads_a_block_as_the_last(record):
    model = vit()
    results = record(model, X, layers=["blocks.*"], lens=True, **TARGET)
    for layer in ("blocks.0", "blocks.1", "blocks.2"):
        truth = model.forward_head(model.norm(output_of(model, layer, X)))
        assert_close(results[layer].lens[:], truth[:, 1])
        np.testing.assert_array_equal(results[layer].lens_prediction, truth.argmax(1))


def test_state_that_is_passed_around_a_replayed_layer_is_not_lost(record):
    def note(self, x):
        self.notes["mean"] = x.mean(1, keepdim=True)
        return self.linear(x)

    def flow(self, x):
        return self.last(self.middle(self.first(x))) + self.first.notes.pop("mean")

    first = seeded(lambda: Block(note, linear=nn.Linear(4, 4), notes={}))
    model = seeded(lambda: Block(flow, first=first, middle=nn.Linear(4, 4), last=nn.Linear(4, 3)), 1)
    x = X[0, 0, :9, :4]
    results = record(model, x, edit={"kind": "zero", "layer": "middle"}, sweep={"edit.unit": range(4)}, **TARGET)
    for unit, run in enumerate(results.runs):
        assert_close(run.samples.target[:], hooked(model, x, after={"middle": put(np.s_[:, unit])})[:, 1])


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        ({"kind": "zero", "layer": "blocks.0.attn", "head": 2}, "heads 0 to 1"),
        ({"kind": "zero", "layer": "blocks.0.mlp", "head": 0}, "no attention"),
        ({"kind": "zero", "layer": "blocks", "head": 0}, "more than one attention"),
        ({"kind": "zero", "layer": "blocks.0", "unit": 24}, "units 0 to 23"),
        ({"kind": "zero", "layer": "blocks.0", "at": 17}, "17 positions"),
        ({"kind": "zero", "layer": "head", "at": "last"}, "no sequence"),
        ({"kind": "zero"}, "needs edit.layer"),
        ({"kind": "add", "layer": "blocks.0", "vector": "short.npy"}, "has 3 values"),
        ({"kind": "patch", "layer": "blocks.0", "source": "nothing"}, "neither a column"),
    ],
)
def test_an_edit_that_does_not_fit_is_refused_before_the_run(record, tmp_path, monkeypatch, edit, message):
    monkeypatch.chdir(tmp_path)
    np.save("short.npy", np.ones(3))
    with pytest.raises(BadInput, match=message):
        record(vit(), X, edit=edit, **TARGET)
    assert [path.name for path in tmp_path.iterdir()] == ["short.npy"]


MODEL = """
import torch
from torch import nn

def build():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(2, 4), nn.Tanh(), nn.Linear(4, 3))
"""


def test_a_sweep_of_edits_is_resumed_and_verified(hookrun_cli, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path])
    (tmp_path / "edited_net.py").write_text(MODEL)
    np.save("x.npy", x := np.linspace(-1, 1, 24, dtype="f4").reshape(12, 2))
    job = ["-m", "model=custom", "model.factory=edited_net.py:build", "dataset.path=x.npy", "hook=none", "target=1"]
    job += ["edit=mean", "edit.layer=0,1", "edit.unit=range(4)", "output=a.h5"]
    assert hookrun_cli(*job, "shards=2", "shard=1").status == 0
    outcome = hookrun_cli(*job, "batch_size=5")
    assert "Going on from unfinished work" in outcome.err and "±" in outcome.out
    model, x = sys.modules.pop("edited_net").build(), torch.from_numpy(x)
    with hookrun.open("a.h5") as results:
        for (layer, unit), rows in results.to_pandas().groupby(["edit.layer", "edit.unit"]):
            mean = output_of(model, str(layer), x).mean(0).expand(12, 4)
            assert_close(rows["target"], hooked(model, x, after={str(layer): put(np.s_[:, unit], mean)})[:, 1])
    assert hookrun_cli("verify", "a.h5", "--trust").status == 0
    monkeypatch.setattr(nn.Tanh, "forward", lambda _, x: x.sin())
    assert hookrun_cli("verify", "a.h5", "--trust").status != 0


def test_a_swept_key_that_no_edit_reads_is_refused(record):
    with pytest.raises(BadInput, match=r"edit\.scale has no effect"):
        record(vit(), X, edit={"kind": "zero", "layer": "blocks.0"}, sweep={"edit.scale": [1, 2]}, **TARGET)


def test_an_edit_of_one_output_leaves_its_sibling_alone_and_so_does_its_estimate(record):
    def both(self, x):
        return (first := self.a(x)), self.b(first)

    two = seeded(lambda: Block(both, a=nn.Linear(4, 4), b=nn.Linear(4, 4)))
    model, x = seeded(lambda: Block(lambda m, x: m.fc(sum(m.two(x))), two=two, fc=nn.Linear(4, 3))), X[:, 0, 0, :4]
    truth = hooked(model, x, after={"two": lambda output: (put(np.s_[:, 0])(output[0]), output[1])})[:, 1]
    edit = {"kind": "zero", "layer": "two", "unit": 0}
    assert_close(record(model, x, edit=edit | {"estimate": True}, **TARGET).samples.target[:], truth)
    assert_close(record(model, x, edit=edit, layers=["two"], target=1).samples.target[:], truth)


def test_the_lens_reads_numbered_layers_of_any_class_as_the_last(record):
    body = seeded(lambda: nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Softplus()))
    model, x = seeded(lambda: nn.Sequential(body, nn.Linear(4, 3))), X[:, 0, 0, :4]
    assert_close(record(model, x, layers=["0.0"], lens=True, **TARGET)["0.0"].lens[:], model[1](body[0](x))[:, 1])


def test_what_an_edit_cannot_do_on_another_branch_has_a_cause(record, tmp_path):
    def flow(self, x):
        return torch.cat([(self.high if each.sum() > 0 else self.low)(each) for each in self.stem(x).split(1)])

    model = seeded(lambda: Block(flow, stem=nn.Identity(), high=nn.Linear(2, 3), low=nn.Linear(2, 3)))
    np.save(own := tmp_path / "x.npy", x := np.array([[1, 2], [-3, 1], [2, 2], [-1, -1]], "f4"))
    np.save(other := tmp_path / "y.npy", np.abs(x) * -2)
    flip = {"kind": "scale", "scale": -1.0, "layer": "stem"}
    for edit in (flip | {"freeze": ["high", "low"]}, {"kind": "patch", "layer": "high", "source": str(other)}):
        assert "edit_incomplete" in record(model, str(own), edit=edit, batch_size=1, **TARGET).rows[0].cause
    edit, keys = {"kind": "zero", "layer": "stem"}, {"layers": ["high"], "hook": "forward", "batch_size": 1}
    assert "never_called" in row(record(model, str(own), edit=edit, **keys), "high", "activation").cause
