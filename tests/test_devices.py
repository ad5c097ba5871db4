"""Devices and cores, without a GPU. test_gpu.py has the rest."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from hookrun.capturing.forward import forward
from hookrun.capturing.layers import Layers
from hookrun.config import runs_from_keys
from hookrun.errors import BadInput
from hookrun.runner import device, machine
from hookrun.tensors.batch import Sample
from hookrun.tensors.inputs import collate

NO_SIMULATION = "the simulated GPUs need Linux, a C compiler and the CUDA build of torch"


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
    with where.holding(Layers(model), device.Way(where.device, moves=True)):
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
        assert torch.backends.cudnn.allow_tf32 == torch.backends.cuda.matmul.allow_tf32 == tf32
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


def test_fused_attention_alone_is_strict_in_its_backward_pass():
    class Net(torch.nn.Module):
        def forward(self, x):
            inner = torch.nn.functional.scaled_dot_product_attention(x, x, x)
            inner.grad_fn.register_hook(lambda *_: modes.append(torch.get_deterministic_debug_mode()))
            x.register_hook(lambda _: modes.append(torch.get_deterministic_debug_mode()))
            return inner.sum()

    x, modes = torch.randn(2, 2, 4, 8, requires_grad=True), []
    with device.exact_cuda(False):
        forward(Layers(Net()), collate([Sample(row, str(row), (x[row],)) for row in range(2)])).output.backward()
    assert modes == [2, 1]  # raise, and then only warn


@pytest.mark.skipif(torch.cuda.is_available(), reason="they run in this process")
@pytest.mark.skipif(not (torch.version.cuda and shutil.which("cc") and sys.platform == "linux"), reason=NO_SIMULATION)
def test_the_gpu_tests_on_simulated_gpus():
    command = [sys.executable, "-m", "pytest", "-q", "-p", "simulated_gpu", Path(__file__).with_name("test_gpu.py")]
    done = subprocess.run(command, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0 and " passed" in done.stdout, done.stdout + done.stderr
