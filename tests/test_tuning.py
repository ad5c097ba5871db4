"""What makes a run faster leaves its tensors as they were."""

import platform

import pytest
import timm
import torch
from hook_cases import Block
from PIL import Image
from references import assert_close, assert_close_by_norm, lively, pictures, plain_hook, seeded, vit
from torch import nn

import hookrun
from hookrun.capturing import winograd
from hookrun.runner import fast


@pytest.fixture
def two_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    assert torch.get_num_threads() == 2
    torch.set_num_threads(before)


def test_replicas_give_the_tensors_of_a_plain_hook_in_order(record, two_threads):
    x, source = pictures(13, (64, 64)), {"name": "resnet18", "pretrained": False}
    results, again = (
        record(source, x, layers=["layer1.0.bn1", "layer4"], batch_size=2, device="cpu") for _ in range(2)
    )
    assert results.provenance["lanes"] == 2
    assert results.provenance["rewrites"]["batch_norms_folded"] == 20
    model = seeded(lambda: timm.create_model("resnet18"))
    assert_close(results["layer1.0.bn1"].activation, plain_hook(model, "layer1.0.bn1", x)[0])
    assert_close_by_norm(results["layer4"].gradient, plain_hook(model, "layer4", x)[1])
    assert (results["layer4"].activation[...] == again["layer4"].activation[...]).all()


def network(flow):
    parts = lambda: {"conv": nn.Conv2d(3, 16, 3, padding=1), "norm": nn.BatchNorm2d(16), "out": nn.Identity()}  # noqa: E731
    return lively(
        seeded(lambda: Block(lambda m, x: m.head(m.out(flow(m, x)).mean((2, 3))), **parts(), head=nn.Linear(16, 3)))
    )


def result_used_twice(m, x):
    raw = m.conv(x)
    return m.norm(raw).relu() + raw


@pytest.mark.parametrize(
    ("flow", "layer", "folded", "channels_last"),
    [
        (lambda m, x: m.norm(m.conv(x)).relu(), "out", True, True),
        (lambda m, x: nn.functional.gelu(m.norm(m.conv(x)), approximate="tanh"), "out", True, True),
        (lambda m, x: nn.functional.silu(m.norm(m.conv(x)), inplace=True), "norm", True, True),
        (lambda m, x: m.norm(m.conv(x)).relu(), "conv", False, True),
        (result_used_twice, "out", False, True),
        (lambda m, x: m.norm(m.conv(x)) * m.conv(x.flip(3)), "out", False, True),
        (lambda m, x: m.norm(m.conv(x)).view(len(x), -1).view(-1, 16, 32, 32), "out", True, False),
    ],
)
def test_a_rewrite_is_made_only_where_it_is_unseen(record, flow, layer, folded, channels_last):
    model, x = network(flow), pictures(5)
    results = record(model, x, layers=[layer], device="cpu")
    rewrites = results.provenance["rewrites"]
    assert ("batch_norms_folded" in rewrites, "channels_last" in rewrites) == (folded, channels_last)
    activation, gradient = plain_hook(model, layer, x)
    assert_close(results[layer].activation, activation)
    assert_close_by_norm(results[layer].gradient, gradient)


@pytest.mark.parametrize(("height", "width", "has_bias"), [(7, 7, True), (1, 9, False), (8, 6, True)])
def test_winograds_convolution_is_the_direct_one(height, width, has_bias):
    conv = seeded(lambda: nn.Conv2d(3, 4, 3, padding=1, bias=has_bias)).requires_grad_(False)
    x = pictures(2, (height, width))
    assert_close(winograd.convolve(x, winograd.transformed(conv.weight), conv.bias), conv(x), 1e-5)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="it stands in for oneDNN, which is used on x86 only")
def test_wide_convolutions_go_winograds_way(record, monkeypatch):
    monkeypatch.setattr(fast, "_mkl_is_slow", lambda: False)
    wide = lambda **more: nn.Conv2d(256, 256, 3, padding=1, **more)  # noqa: E731
    layers = lambda: (nn.Conv2d(3, 256, 3, 3), wide(), nn.BatchNorm2d(256), nn.ReLU(), wide(stride=2))  # noqa: E731
    model, x = lively(seeded(lambda: nn.Sequential(*layers()))), pictures(4)
    results = record(model, x, layers="4", hook="forward", device="cpu", audit="none")
    assert results.provenance["rewrites"]["winograd_convolutions"] == 1
    assert_close(results["4"].activation, model(x))


def test_a_path_that_the_plan_did_not_see_ends_the_rewrites(record):
    model = network(lambda m, x: m.norm(m.conv(x)) if len(x) < 4 else m.norm(m.conv(x) + 0))
    assert_close(record(model, pictures(6), layers=["out"])["out"].activation, plain_hook(model, "out", pictures(6))[0])


def test_a_failure_in_a_replica_keeps_the_work_before_it(tmp_path, two_threads, caplog):
    folder = tmp_path / "photos"
    folder.mkdir()
    for number in range(9):
        Image.new("RGB", (40, 40), (number * 20, 0, 0)).save(folder / f"{number}.png")
    (folder / "7.png").write_bytes(b"not a picture")
    source = {"name": "resnet18", "pretrained": False}
    keys = {"layers": ["layer1"], "preprocess": {"size": 64, "resize": 64}, "batch_size": 2, "hook": "forward"}
    keys["device"] = "cpu"
    with pytest.raises(hookrun.BadInput, match=r"7\.png(.|\n)*work so far is kept"):
        hookrun.run(source, folder, output=tmp_path / "out.h5", **keys)

    keys["dataset.on_error"] = "skip"
    with caplog.at_level("INFO", "hookrun"), hookrun.run(source, folder, output=tmp_path / "out.h5", **keys) as resumed:
        assert "7 of 9 samples are done" in caplog.text and resumed.provenance["lanes"] == 2
        with hookrun.run(source, folder, output=tmp_path / "whole.h5", **keys) as whole:
            assert list(resumed.samples.id) == [f"{number}.png" for number in range(9) if number != 7]
            assert_close(resumed["layer1"].activation, whole["layer1"].activation)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="oneDNN's linear layers are used on x86 only")
@pytest.mark.parametrize("slow", [True, False])
def test_linear_layers_go_through_onednn_only_where_mkl_is_slow(record, monkeypatch, slow):
    monkeypatch.setattr(fast, "_mkl_is_slow", lambda: slow)
    model, x = vit((64, 64), embed_dim=48), pictures(3, (64, 64))
    results = record(model, x, layers=["blocks.1"], device="cpu")
    assert ("onednn_linear" in results.provenance["rewrites"]) == slow
    activation, gradient = plain_hook(model, "blocks.1", x)
    assert_close(results["blocks.1"].activation, activation)
    assert_close_by_norm(results["blocks.1"].gradient, gradient)
