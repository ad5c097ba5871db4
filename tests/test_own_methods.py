"""captum's wrappers, neuron methods and baselines, and the user's own functions, against captum and autograd."""

import numpy as np
import pytest
import torch
from captum import attr
from torch import nn

import hookrun


@pytest.fixture
def model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv2d(3, 4, 3), nn.Tanh(), nn.Conv2d(4, 3, 3), nn.Flatten(), nn.Linear(48, 3)).eval()


X = torch.randn(3, 3, 8, 8, generator=torch.Generator().manual_seed(1))


def assert_close(stored, true):
    torch.testing.assert_close(torch.from_numpy(stored[:]), true.detach().float(), rtol=1e-4, atol=1e-5)


def test_noise_tunnel(model, record):
    options = {"attribution_method": "IntegratedGradients", "n_steps": 3, "nt_samples": 2, "nt_type": "smoothgrad_sq"}

    def maps(stdevs, **keys):
        keys["attribution_options"] = {"NoiseTunnel": options | {"stdevs": stdevs}}
        return record(model, X, attribution="captum.NoiseTunnel", hook="none", **keys).attributions["NoiseTunnel"]

    assert_close(maps(0.0), attr.IntegratedGradients(model).attribute(X, target=model(X).argmax(1), n_steps=3) ** 2)
    noisy = maps(0.5, batch_size=1)
    assert_close(maps(0.5, batch_size=3), torch.from_numpy(noisy[:]))
    assert not np.allclose(noisy[:], maps(0.0)[:], atol=1e-4)


def test_neuron_methods_map_the_input(model, record):
    names = ["NeuronGradient", "NeuronIntegratedGradients", "NeuronConductance"]
    keys = {"attribution_options": {name: {"neuron_selector": [1, 2, 3]} for name in names}, "hook": "none"}
    layer = record(model, X, layers="1", attribution=[f"captum.{name}" for name in names], **keys)["1"]
    for name in names:
        target = {"target": model(X).argmax(1)} if name == "NeuronConductance" else {}
        true = getattr(attr, name)(model, model[1]).attribute(X.clone().requires_grad_(), (1, 2, 3), **target)
        assert_close(layer[name], true)


@pytest.mark.parametrize("form", ["tensor", "file", "by channel"])
def test_a_tensor_as_baseline(model, record, tmp_path, form):
    baseline = torch.rand((3, 1, 1) if form == "by channel" else (3, 8, 8))
    np.save(tmp_path / "baseline.npy", baseline)
    options = {
        "IntegratedGradients": {"n_steps": 3, "baselines": tmp_path / "baseline.npy" if form == "file" else baseline}
    }
    results = record(model, X, attribution="captum.IntegratedGradients", attribution_options=options, hook="none")
    true = attr.IntegratedGradients(model).attribute(X, baseline.expand_as(X), model(X).argmax(1), n_steps=3)
    assert_close(results.attributions["IntegratedGradients"], true)


METHODS = """
import torch

def scaled(score, x, by=1):
    return by * torch.autograd.grad(score(torch.cat([x, 2 * x])).sum(), x)[0]

def strongest(activation, gradient):
    return (activation * gradient).amax(1)

def nothing(score, x):
    pass
"""


def test_functions_of_the_user_s(model, tmp_path, hookrun_cli):
    (file := tmp_path / "own_methods.py").write_text(METHODS)
    keys = {"layers": "1", "hook": "none", "target": 1, "output": "a.h5", "attribution_options": {"scaled": {"by": 3}}}
    keys["attribution"] = [f"{file}:scaled", f"{file}:strongest"]
    a = model[:2](x := X.clone().requires_grad_())
    with hookrun.run(model, X, **keys) as results:
        [gradient] = torch.autograd.grad(model(x)[:, 1].sum() + model(2 * x)[:, 1].sum(), x)
        assert_close(results.attributions["scaled"], 3 * gradient)
        assert_close(results["1"]["strongest"], (a * torch.autograd.grad(model[2:](a)[:, 1].sum(), a)[0]).amax(1))
        assert results["1"]["strongest"].axes == ("sample", "height", "width")
    file.write_text(METHODS.replace("amax", "amin"))
    with pytest.raises(hookrun.BadInput, match="attribution function"):
        hookrun.run(model, X, **keys)
    with pytest.raises(hookrun.BadInput, match="returned NoneType"):
        hookrun.run(model, X, attribution=f"{file}:nothing", hook="none", output="b.h5")
    assert hookrun_cli("model=lstm", "layers=lstm", f"attribution=[{file}:strongest]", "output=c.h5").status == 0
    assert "--trust" in hookrun_cli("verify", "c.h5").err


def test_a_complex_input(record):
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.mix, self.head = nn.Linear(5, 5, dtype=torch.cfloat), nn.Linear(5, 3)

        def forward(self, z):
            return self.head(self.mix(z).abs())

    model, z = Net(), torch.randn(4, 5, dtype=torch.cfloat)
    maps = record(model, z, attribution=["saliency", "integrated_gradients"], hook="none").attributions
    parts, classes = torch.view_as_real(z).clone().requires_grad_(), model(z).argmax(1)

    def of_parts(parts):
        return model(torch.view_as_complex(parts))

    assert_close(maps["saliency"], attr.Saliency(of_parts).attribute(parts, classes))
    assert_close(maps["integrated_gradients"], attr.IntegratedGradients(of_parts).attribute(parts, target=classes))
