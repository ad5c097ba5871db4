"""Devices and cores. The tests at the end need a GPU."""

import pytest
import torch
from references import assert_close, assert_close_by_norm, pictures, resnet, vit

from hookrun.config import runs_from_keys
from hookrun.errors import BadInput
from hookrun.runner import device, machine
from hookrun.tensors.batch import Sample
from hookrun.tensors.inputs import collate

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


@pytest.fixture
def gpus(monkeypatch):
    def pretend(count, mps=False):
        monkeypatch.setattr(torch.cuda, "is_available", lambda: count > 0)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: count)
        monkeypatch.setattr(torch.backends.mps, "is_available", lambda: mps)

    return pretend


def test_cuda_without_a_gpu_is_bad_input(gpus, hookrun_cli, tmp_path):
    gpus(0)
    outcome = hookrun_cli("model=lstm", "device=cuda")
    assert (outcome.status, "device=cpu" in outcome.err, list(tmp_path.iterdir())) == (2, True, [])


def test_the_choice_of_device(gpus, monkeypatch):
    gpus(2)
    assert device.choose_device("auto", "float32") == torch.device("cuda:0")
    with pytest.raises(BadInput, match="cuda:0 to cuda:1"):
        device.choose_device("cuda:2", "float32")
    monkeypatch.setattr(machine, "_share", (3, 4))
    assert device.choose_device("cuda", "float32") == torch.device("cuda:1")
    gpus(0, mps=True)
    assert [device.choose_device("auto", precision).type for precision in ("float32", "float64")] == ["mps", "cpu"]
    with pytest.raises(BadInput, match="no float64"):
        device.choose_device("mps", "float64")


def test_a_batch_and_the_model_go_to_the_device_and_the_model_comes_back():
    where = device.Placement(runs_from_keys({"device": "cpu", "precision": "float64"}).config)
    where.device = torch.device("meta")
    sample = Sample(0, "a", (torch.ones(2),), {"ids": torch.ones(2, dtype=torch.int64)}, 1, torch.ones(2))
    batch = where.place(collate([sample]))
    found = [(tensor.device.type, tensor.dtype) for tensor in (*batch.inputs, batch.labels, batch.mask)]
    assert found == [("meta", torch.float64), ("meta", torch.int64), ("meta", torch.int64), ("meta", torch.bool)]
    model = torch.nn.BatchNorm1d(2)
    weight = model.weight
    with where.holding(model):
        assert (model.weight.device.type, model.running_var.dtype, model.training) == ("meta", torch.float64, False)
    assert model.weight is weight
    assert (weight.tolist(), model.running_var.tolist(), model.training) == ([1, 1], [1, 1], True)


@pytest.mark.parametrize("tf32", [False, True])
def test_cuda_switches_are_set_and_put_back(tf32):
    def switches():
        backends = torch.backends
        precisions = {backends.cuda.matmul.fp32_precision, backends.cudnn.conv.fp32_precision}
        return precisions, backends.cudnn.deterministic, torch.are_deterministic_algorithms_enabled()

    before = switches()
    with device.exact_cuda(tf32):
        assert switches() == ({"tf32" if tf32 else "ieee"}, True, True)
    assert switches() == before


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({"cpu.max": "250000 100000\n"}, 3),
        ({"cpu.max": "max 100000\n"}, 64),
        ({"cpu/cpu.cfs_quota_us": "400000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 4),
        ({"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, 64),
    ],
)
def test_a_containers_cpu_limit(tmp_path, monkeypatch, files, cores):
    monkeypatch.setattr(machine, "visible_cores", lambda: 64)
    monkeypatch.setattr(machine, "_share", (0, 1))
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    assert machine.usable_cores(tmp_path) == cores


@needs_gpu
@pytest.mark.parametrize(("build", "layers"), [(lambda: resnet((32, 32)), ["bn1", "layer2"]), (vit, ["blocks.*.attn"])])
@pytest.mark.parametrize("keys", [{}, {"reduce": "mean"}, {"attribution": ["gradcam", "saliency"]}])
def test_a_gpu_gives_what_the_cpu_gives(record, snapshot, build, layers, keys):
    model, x = build(), pictures(70)
    before = snapshot(model)
    cpu, gpu, again = (record(model, x, layers=layers, device=d, batch_size=8, **keys) for d in ("cpu", "cuda", "cuda"))
    assert snapshot(model) == before
    for name, tensors in cpu.layers().items():
        assert_close(gpu[name].activation, tensors.activation)
        assert_close_by_norm(gpu[name].gradient, tensors.gradient)
        assert (gpu[name].gradient[...] == again[name].gradient[...]).all()


@needs_gpu
@pytest.mark.parametrize("keys", [{"precision": "float16"}, {"precision": "bfloat16"}, {"dtype": "float16"}])
def test_half_precision_on_a_gpu(record, keys):
    exact, half = (record(vit(), pictures(), layers=["blocks.1"], device="cuda", target=0, **k) for k in ({}, keys))
    assert_close_by_norm(half["blocks.1"].gradient, exact["blocks.1"].gradient, 0.05)


@needs_gpu
def test_an_lstm_has_gradients_in_eval_mode_on_a_gpu(record):
    cpu, gpu = (record("lstm", layers=["@model"], hook="full_backward", device=device) for device in ("cpu", "cuda"))
    assert_close_by_norm(gpu["@model"].input_gradient, cpu["@model"].input_gradient)
