"""What needs a GPU, real or simulated. The truth is plain torch, or a run on the CPU. The models are tiny, for CI."""

import copy
import gc
import sys
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
import torch
from hook_cases import CASES, inputs
from references import assert_close, assert_close_by_norm
from torch import nn

import hookrun
from hookrun.errors import BadInput, RunFailed
from hookrun.runner import device, machine, passes

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU, or ./test --simulated-gpu")
two_gpus = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")

# A case for each way of getting at a tensor. With a GPU, test_hook_cases.py runs them all on it.
HOOK_CASES = ("fused_dropout", "attention_out_proj", "routed_expert", "checkpoint_reentrant", "cut_by_detach")
MB = 1 << 20
X = torch.randn(6, 4, generator=torch.Generator().manual_seed(0))


class Net(nn.Module):
    def __init__(self, function=lambda net, x: net.b(net.a(x).tanh())):
        super().__init__()
        torch.manual_seed(0)
        self.function, self.a, self.b = function, nn.Linear(4, 4), nn.Linear(4, 3)

    def forward(self, x):
        return self.function(self, x)


class Moving(nn.Linear):
    """Takes its input to its own device, as a layer under a `device_map` does."""

    def forward(self, x):
        return super().forward(x.to(self.weight.device)).tanh()


def assert_is_the_plain_nets(tensors):
    net = Net()
    activation = net.a(X)
    assert_close(tensors.activation[:], activation)
    assert_close(tensors.gradient[:], torch.autograd.grad(net.b(activation.tanh())[:, 0].sum(), activation)[0])


def assert_same_files(ours, theirs, tolerance=1e-4):
    def arrays(path):
        found = {}
        with pytest.importorskip("h5py").File(path) as file:
            file["runs"].visititems(
                lambda name, item: found.update({name: item[()]}) if getattr(item, "dtype", None) == "f4" else None
            )
        return found

    def verdicts(results):
        return [(row.layer, row.tensor, row.status, row.cause) for row in results.rows]

    assert verdicts(ours) == verdicts(theirs)
    ours, theirs = arrays(ours.path), arrays(theirs.path)
    assert ours.keys() == theirs.keys()
    for name, values in theirs.items():
        np.testing.assert_allclose(ours[name], values, atol=tolerance * np.abs(values).max() + 1e-7, err_msg=name)


@contextmanager
def room_for(size):
    """The GPU has this many bytes free."""
    gc.collect()
    torch.cuda.empty_cache()
    simulated = sys.modules.get("simulated_gpu")
    if simulated is None:
        pytest.skip("only a simulated GPU's memory can be set")
    limit = simulated.memory_limit
    before, limit.value = limit.value, limit.value - torch.cuda.mem_get_info()[0] + size
    try:
        yield
    finally:
        limit.value = before


@pytest.mark.parametrize("name", HOOK_CASES)
def test_a_hook_case_gives_what_the_cpu_gives(record, name):
    case = CASES[name]
    cpu, gpu = (record(case.build(), inputs(), layers=[case.layer], hook=case.hook, device=d) for d in ("cpu", "cuda"))
    assert_same_files(gpu, cpu)


def test_maps_and_metrics_give_what_the_cpu_gives_and_the_model_comes_back(record, snapshot):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Tanh(), nn.Flatten(), nn.Linear(64, 3))
    keys = {"layers": "2", "attribution": ["gradcam", "saliency"], "metrics": ["randomization"], "batch_size": 2}
    x, before = torch.randn(5, 3, 6, 6), snapshot(model)
    cpu, gpu = (record(model, x, device=d, **keys) for d in ("cpu", "cuda"))
    assert snapshot(model) == before
    assert_same_files(gpu, cpu, 1e-3)


@pytest.mark.parametrize("keys", [{"precision": "float16"}, {"precision": "bfloat16", "dtype": "float16"}])
def test_half_precision(record, keys):
    exact, half = (record(Net(), X, layers="a", device=d, target=0, **k) for d, k in (("cpu", {}), ("cuda", keys)))
    assert_close_by_norm(half["a"].gradient, exact["a"].gradient, 0.05)


def test_a_recurrent_model_has_gradients_in_eval_mode(record):
    model = Net(lambda net, x: net.b(net.gru(net.a(x)[:, None])[0][:, 0]))
    model.gru = nn.GRU(4, 4, batch_first=True)
    assert_same_files(*(record(model, X, layers="a", device=d) for d in ("cuda", "cpu")))


def test_a_model_may_set_cudnns_flags(record):
    def function(net, x):
        with torch.backends.cudnn.flags(enabled=False):
            return net.b(net.a(x).tanh())

    assert_is_the_plain_nets(record(Net(function), X, layers="a", target=0, device="cuda")["a"])


def test_a_model_that_works_only_on_the_cpu_runs_there(record, caplog):
    ones = torch.ones(4)
    model = Net(lambda net, x: net.b(net.a(x * ones).tanh()))
    results = record(model, X, layers="a", target=0)
    assert_is_the_plain_nets(results["a"])
    assert (results.provenance["device"], "It runs on the CPU" in caplog.text) == ("cpu", True)
    with pytest.raises(BadInput, match=r"works on the CPU.*device=cpu"):
        record(model, X, layers="a", device="cuda")
    with pytest.raises(BadInput, match="does not take"):
        record(Net(), X[:, :3], layers="a")


@two_gpus
@pytest.mark.parametrize(("first", "second"), [(1, 1), (0, 1), (1, 0)])
def test_a_model_stays_where_it_lies(record, first, second):
    model = Net(lambda net, x: net.b(net.a(x).tanh().to(second)))
    model.a.to(first), model.b.to(second)
    results = record(model, X, layers=["a", "b"], target=0, attribution="saliency")
    assert_is_the_plain_nets(results["a"])
    assert {f"cuda:{first}", f"cuda:{second}"} == {word for word in results.provenance["device"].split() if ":" in word}


@two_gpus
@pytest.mark.parametrize(
    "edit",
    [
        {"edit": "mean", "edit.unit": [1, 2], "lens": True},
        {"edit": "patch", "edit.source": "other.npy", "sweep": {"edit.unit": [0, 1]}},
        {"edit": "add", "edit.vector": "vector.npy", "edit.estimate": True, "hook": "none"},
    ],
)
def test_an_edit_on_a_second_gpu_gives_what_the_cpu_gives(record, tmp_path, monkeypatch, edit):
    monkeypatch.chdir(tmp_path)
    for name, values in (("x", X), ("other", X.flip(0)), ("vector", X[0])):
        np.save(name, values.numpy())
    on_cpu, split = (nn.Sequential(nn.Linear(4, 4), *(Moving(4, 4) for _ in range(2))) for _ in range(2))
    split.load_state_dict(on_cpu.state_dict())
    split.to(1)[0].to(0)
    keys = {"layers": "1", "edit.layer": "1", "hook": "forward", "target": 0, **edit}
    assert_same_files(record(split, "x.npy", **keys), record(on_cpu, "x.npy", device="cpu", **keys))


@two_gpus
def test_data_parallel(record):
    model = nn.DataParallel(Net().cuda()).eval()
    for where in ("auto", "cpu"):
        assert_is_the_plain_nets(record(model, X, layers="module.a", target=0, device=where)["module.a"])
    with hookrun.capture(model, "module.a") as trace:
        model(X.cuda())[:, 0].sum().backward()
    assert_close(trace["module.a"].activation.cpu(), Net().a(X))
    assert len(model.device_ids) > 1


def test_the_gpu_as_the_default_device(record):
    model = Net(lambda net, x: net.b(net.a(x * torch.ones(4)).tanh())).cuda()
    with torch.device("cuda"):
        results = record(model, X, layers="a", target=0, attribution="smoothgrad")
    assert_is_the_plain_nets(results["a"])


@two_gpus
def test_a_factory_that_builds_on_the_gpu_is_seeded_and_gets_its_shards_own(record, tmp_path, monkeypatch):
    Path(file := tmp_path / "on_gpu.py").write_text(
        "import torch\nbuild = lambda: torch.nn.Linear(4, 3, device='cuda')"
    )
    first = record({"factory": f"{file}:build"}, X, layers="@model", hook="forward")
    monkeypatch.setattr(machine, "_share", (1, 2))
    second = record({"factory": f"{file}:build"}, X, layers="@model", hook="forward")
    assert first.provenance["weights_sha256"] == second.provenance["weights_sha256"]
    assert [results.provenance["device"][:6] for results in (first, second)] == ["cuda:0", "cuda:1"]


def test_a_draw_on_the_gpu_is_seen_whatever_it_gives(record):
    model = Net(lambda net, x: net.b(net.a(x) * (torch.rand(len(x), 1, device=x.device) > 1e-9)))
    assert record(model, X, layers="b", hook="forward").rows[0].cause == "random"


def test_what_a_model_writes_to_its_weights_is_taken_back(record):
    model = nn.Sequential(nn.Linear(4, 1 << 12)).cuda()
    model.register_forward_hook(lambda *_: (model[0].weight.data[7, 2].neg_(), None)[1])
    before = model[0].weight.clone()
    record(model, X, layers="0", hook="forward")
    assert torch.equal(model[0].weight, before)


def test_capture_allows_for_tf32_where_it_is_on():
    convolution, gpu = nn.Conv1d(1, 1, 1), torch.device("cuda")
    has_tf32 = torch.cuda.get_device_capability() >= (8, 0)
    assert (device.uses_tf32(convolution, gpu), device.uses_tf32(Net(), gpu)) == (has_tf32, False)
    with device.exact_cuda(False):
        assert not device.uses_tf32(convolution, gpu)


def wide(dtype):
    """16 MB in bfloat16."""
    torch.manual_seed(0)
    layers = [nn.Linear(4, 512), *(nn.Linear(512, 512) for _ in range(32)), nn.Linear(512, 3)]
    for layer in layers:
        nn.init.normal_(layer.weight, std=512**-0.5)
    return nn.Sequential(*layers).bfloat16().to(dtype)


@pytest.mark.parametrize(("dtype", "lies_on"), [(torch.bfloat16, "cuda"), (torch.float32, "cpu")])
def test_a_model_that_fits_in_16_bits_fits_and_gives_float32s_values(record, dtype, lies_on):
    model = wide(dtype)
    exact = copy.deepcopy(model).float()
    activation = exact[0](X)
    [gradient] = torch.autograd.grad(exact[1:](activation)[:, 0].sum(), activation)
    with room_for(26 * MB):
        model.to(lies_on)
        reserved = torch.cuda.memory_reserved()
        results = record(model, X, layers="0", target=0)
        assert torch.cuda.memory_reserved() <= reserved
    assert results.provenance["device"].startswith("cuda")
    assert_close(results["0"].gradient[:], gradient)
    assert {parameter.dtype for parameter in model.parameters()} == {dtype}


def test_summaries_and_a_narrow_models_weight_gradients_are_the_cpus(record):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 1 << 12), nn.Tanh(), nn.Linear(1 << 12, 4)).bfloat16()
    keys = {"layers": "0", "hook": ["forward", "weight_gradient"], "stats": ["mean", "std", "max", "top"]}
    assert_same_files(*(record(model, X, device=d, batch_size=4, stats_top=2, **keys) for d in ("cuda", "cpu")))


def test_a_narrow_model_that_writes_to_its_weights_gets_a_wide_copy(record):
    model = nn.Sequential(nn.Linear(4, 1 << 12, bias=False)).bfloat16()
    truth = X @ model[0].weight.float().clamp(min=0).T
    model.register_forward_pre_hook(lambda *_: (model[0].weight.data.clamp_(min=0), None)[1])
    assert_close(record(model, X, layers="0", hook="forward")["0"].activation[:], truth)


def test_a_model_that_does_not_fit_gets_one_message(record, tmp_path):
    Path(file := tmp_path / "large.py").write_text(
        "import torch\nbuild = lambda: torch.nn.Linear(4, 1 << 20, device=0)"
    )
    for model in (nn.Linear(4, 1 << 20), {"factory": f"{file}:build"}):
        with room_for(4 * MB), pytest.raises(RunFailed, match=r"Out of memory.*another device="):
            record(model, X, layers="@model")


def test_a_batch_too_large_to_pack_is_halved_and_the_provenance_says_so(record, monkeypatch):
    def pack(chunk, *arguments):
        if len(chunk.indices) > 2:
            torch.empty(1 << 50, device="cuda")
        return real(chunk, *arguments)

    real = passes.pack
    monkeypatch.setattr(passes, "pack", pack)
    results = record(Net(), X, layers="a", target=0, batch_size=4)
    assert_is_the_plain_nets(results["a"])
    assert results.provenance["batch_size"] == 2
