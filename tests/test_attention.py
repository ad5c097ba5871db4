"""`hook=attention` against attention written out by hand."""

import math

import pytest
import torch
import torchvision
from hook_cases import Block
from references import assert_close, lively, pictures, plain_hook, row, seeded, swin, vit
from torch import nn
from torch.nn import functional as F


def unfused(model):
    for module in model.modules():
        if hasattr(module, "fused_attn"):
            module.fused_attn = False
    return model


def test_timm_vit(record):
    model, x = vit(), pictures()
    results = record(model, x, layers=["blocks.1.attn", "blocks.1", "@model"], hook="attention")
    probabilities, gradient = plain_hook(unfused(model), "blocks.1.attn.attn_drop", x)
    for layer, path in (("blocks.1.attn", ""), ("blocks.1", ""), ("@model", ".1")):
        assert_close(results[layer][f"attention{path}"], probabilities)
        assert_close(results[layer][f"attention_gradient{path}"], gradient)
    assert results["blocks.1"].attention.axes == ("sample", "head", "query", "key")


def test_only_the_block_asked_for_loses_its_fused_kernel(record):
    model, x = vit(), pictures()
    results = record(model, x, layers=["blocks.1.attn.attn_drop"])
    assert results.provenance["repairs"]["switches"] == ["blocks.1.attn.fused_attn=False"]
    assert len(record(model, x, layers=["norm"], modes={"fast_path": False}).provenance["repairs"]["switches"]) == 3
    skipped = record(model, x, layers=["blocks.1.attn.attn_drop"], modes={"fast_path": True}).rows[0]
    assert (skipped.status, skipped.cause, skipped.fix) == ("skipped", "fused_attention", "modes.fast_path=auto")
    probabilities, gradient = plain_hook(unfused(model), "blocks.1.attn.attn_drop", x)
    assert_close(results["blocks.1.attn.attn_drop"].activation, probabilities)
    assert_close(results["blocks.1.attn.attn_drop"].gradient, gradient)


def test_timm_swin_has_a_window_axis(record):
    model, x, layer = swin(), pictures(), "layers.0.blocks.1.attn"
    results = record(model, x, layers=[layer], hook="attention")
    probabilities, gradient = plain_hook(unfused(model), f"{layer}.attn_drop", x)
    assert_close(results[layer].attention, probabilities.reshape(4, 16, 2, 16, 16))
    assert_close(results[layer].attention_gradient, gradient.reshape(4, 16, 2, 16, 16))


def test_torchvision_swin(record, monkeypatch):
    options = {"patch_size": [2, 2], "embed_dim": 12, "depths": [2], "num_heads": [2], "window_size": [4, 4]}
    model = lively(seeded(lambda: torchvision.models.SwinTransformer(**options, num_classes=5)))
    results = record(model, pictures(), layers=["features.1.1.attn"], hook="attention")
    maps, softmax = [], F.softmax
    monkeypatch.setattr(F, "softmax", lambda *args, **kwargs: maps.append(softmax(*args, **kwargs)) or maps[-1])
    [gradient] = torch.autograd.grad(model(pictures()).amax(1).sum(), maps[1:])
    assert_close(results["features.1.1.attn"].attention, maps[1].unflatten(0, (4, 16)))
    assert_close(results["features.1.1.attn"].attention_gradient, gradient.unflatten(0, (4, 16)))


@pytest.mark.parametrize("no_grad", ["auto", True])
def test_torchvision_vit(record, no_grad):
    model = lively(seeded(lambda: torchvision.models.VisionTransformer(32, 8, 2, 2, 16, 32, num_classes=5)))
    block = "encoder.layers.encoder_layer_1"
    results = record(
        model, pictures(), layers=[f"{block}.self_attention"], hook="attention", modes={"no_grad": no_grad}
    )
    tokens = torch.from_numpy(plain_hook(model, f"{block}.ln_1", pictures())[0])
    _, true = model.get_submodule(block).self_attention(tokens, tokens, tokens, average_attn_weights=False)
    assert_close(results[f"{block}.self_attention"].attention, true)
    assert len(results.rows) == (1 if no_grad is True else 2)


@pytest.mark.parametrize("batch_first", [True, False])
@pytest.mark.parametrize("need_weights", [True, False])
def test_multihead_attention(record, batch_first, need_weights):
    def attend(m, x, **options):
        x = x if batch_first else x.transpose(0, 1)
        return m.attn(x, x, x, **options)

    def flow(m, x):
        return m.head(attend(m, x, need_weights=need_weights)[0].sum(int(batch_first)))

    model = seeded(lambda: Block(flow, attn=nn.MultiheadAttention(8, 2, batch_first=batch_first), head=nn.Linear(8, 3)))
    x = pictures()[:, 0, :5, :8]
    results = record(model, x, layers=["attn"], hook="attention")
    assert_close(results["attn"].attention, attend(model, x, average_attn_weights=False)[1])
    assert {row.cause for row in results.rows} == {""}


BAND = torch.ones(5, 5, dtype=torch.bool).tril(1)
BLIND_FIRST_QUERY = BAND & (torch.arange(5) > 0)[:, None]


@pytest.mark.parametrize(
    ("options", "bias", "key_heads"),
    [
        ({"is_causal": True}, torch.full((5, 5), -math.inf).triu(1), 4),
        ({"attn_mask": BAND}, BAND.float().log(), 4),
        ({"attn_mask": BLIND_FIRST_QUERY}, BLIND_FIRST_QUERY.float().log(), 4),
        (
            {"attn_mask": torch.arange(25.0).reshape(5, 5).sin(), "scale": 0.9},
            torch.arange(25.0).reshape(5, 5).sin(),
            4,
        ),
        ({"enable_gqa": True}, torch.zeros(5, 5), 2),
    ],
)
def test_any_call_to_the_fused_kernel(record, options, bias, key_heads):
    def parts(m, x):
        q, k, v = m.qkv(x).unflatten(2, (3, 4, 3)).permute(2, 0, 3, 1, 4)
        return q, k[:, :key_heads], v[:, :key_heads]

    attn = seeded(
        lambda: Block(lambda m, x: F.scaled_dot_product_attention(*parts(m, x), **options), qkv=nn.Linear(8, 36))
    )
    model = seeded(lambda: nn.Sequential(attn, nn.Flatten(), nn.Tanh(), nn.Linear(60, 3)))
    x = pictures()[:, 0, :5, :8]
    results = record(model, x, layers=["0"], hook="attention")
    q, k, v = parts(attn, x)
    k, v = (part[:, torch.arange(4) * key_heads // 4] for part in (k, v))
    true = (q @ k.mT * options.get("scale", 3**-0.5) + bias).softmax(-1).nan_to_num(0).detach().requires_grad_()
    model[1:](true @ v).amax(1).sum().backward()
    assert_close(results["0"].attention, true)
    assert_close(results["0"].attention_gradient, true.grad)
    assert {row.cause for row in results.rows} == {""}


def test_a_softmax_that_weights_nothing_is_not_attention(record):
    model = seeded(
        lambda: nn.Sequential(nn.Sequential(nn.Linear(8, 5), nn.Softmax(-1)), nn.Flatten(), nn.Linear(25, 2))
    )
    results = record(model, pictures()[:, 0, :5, :8], layers=["0"], hook="attention")
    assert (row(results, "0", "attention").status, row(results, "0", "attention").cause) == ("skipped", "no_tensor")


def test_a_layer_without_a_map_is_pointed_to_the_nearest_that_has_one(record):
    results = record(vit(), pictures(), layers="blocks.*.mlp", hook="attention")
    fixes = {row.layer: row.fix for row in results.rows}
    assert fixes == {f"blocks.{number}.mlp": f"layers=[blocks.{number}.attn]" for number in range(3)}


def test_under_dropout_the_map_is_taken_before_it_and_its_gradient_passes_through_it(record):
    def attend(m, x):
        return F.scaled_dot_product_attention(x, x, torch.eye(5).expand(len(x), 3, 5, 5), dropout_p=0.5)

    model = seeded(lambda: Block(lambda m, x: m.head(m.attn(x).flatten(1)), attn=Block(attend), head=nn.Linear(75, 3)))
    x = torch.randn(4, 3, 5, 3, generator=torch.Generator().manual_seed(0))
    results = record(model, x, layers=["attn"], hook=["attention", "tensor"])
    probabilities, layer = (x @ x.mT / math.sqrt(3)).softmax(-1), results["attn"]
    # The values are the identity, so the layer's output shows which weights were kept, and doubled.
    kept = layer.activation[...] != 0
    assert 0.3 < kept.mean() < 0.7 and "random" in row(results, "attn", "attention_gradient").cause
    assert_close(layer.attention, probabilities)
    assert_close(layer.activation, 2 * kept * probabilities.numpy())
    assert_close(layer.attention_gradient, 2 * kept * layer.gradient[...])
