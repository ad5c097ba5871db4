"""Real architectures against plain PyTorch, and the keys that choose what is recorded."""

import numpy as np
import pytest
import timm
import torch
from hook_cases import Block
from PIL import Image
from references import assert_close, assert_close_by_norm, pictures, plain_hook, resnet, row, seeded, swin, vit
from torch import nn
from torch.utils.data import TensorDataset

import hookrun
from hookrun.data.examples import PHOTOGRAPHS


def photographs(model):
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    paths = sorted(path for path in PHOTOGRAPHS.iterdir() if path.suffix in (".jpg", ".png"))
    return torch.stack([transform(Image.open(path).convert("RGB")) for path in paths])


def test_the_command_in_the_readme(hookrun_cli, tmp_path):
    outcome = hookrun_cli("model=deit_tiny", "layers=[blocks.11.attn]")
    [path] = tmp_path.glob("outputs/*/*/results.h5")
    assert outcome.status == 0
    assert "RANDOM WEIGHTS" in outcome.err
    model = seeded(lambda: timm.create_model("deit_tiny_patch16_224.fb_in1k"))
    with hookrun.open(path) as results:
        assert results.provenance["weights"] == "random"
        activation, gradient = plain_hook(model, "blocks.11.attn", photographs(model))
        assert_close(results["blocks.11.attn"].activation, activation)
        assert_close(results["blocks.11.attn"].gradient, gradient)


@pytest.mark.download
def test_pretrained_resnet18_on_photographs(record):
    try:
        results = record({"name": "resnet18.a1_in1k", "pretrained": True}, layers=["bn1", "layer4"])
    except hookrun.HookrunError as error:
        pytest.skip(f"no weights: {error}")
    model = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
    x = photographs(model)
    assert results.samples["prediction"][...].tolist() == model(x).argmax(1).tolist()
    for layer in ("bn1", "layer4"):
        activation, gradient = plain_hook(model, layer, x)
        assert_close(results[layer].activation, activation)
        assert_close_by_norm(results[layer].gradient, gradient)


@pytest.mark.parametrize("fast_path", ["auto", True, False])
def test_resnet_in_float32(record, fast_path):
    model, x = resnet(), pictures(5, (64, 64))
    results = record(model, x, layers=["bn1", "layer2.0.conv1", "layer4"], modes={"fast_path": fast_path})
    for layer in results.layers():
        activation, gradient = plain_hook(model, layer, x)
        assert_close(results[layer].activation, activation)
        assert_close_by_norm(results[layer].gradient, gradient)
    assert results["bn1"].activation[...].min() < 0
    assert row(results, "bn1", "activation").cause == "overwritten"
    assert bool(results.provenance["rewrites"]) == (fast_path == "auto")


def test_resnet_in_float64_against_finite_differences(record):
    model, x = resnet((32, 32)), pictures(2)
    results = record(model, x, layers=["bn1"], precision="float64")
    gradient = results["bn1"].gradient[...]
    model, x = model.double(), x.double()
    assert_close(gradient, plain_hook(model, "bn1", x)[1], 1e-8)
    direction = torch.randn(gradient.shape, generator=torch.Generator().manual_seed(3), dtype=torch.float64)

    def nudged(step):
        with model.bn1.register_forward_hook(lambda _, __, out: out + step * direction), torch.no_grad():
            return model(x).amax(1)

    assert_close((gradient * direction.numpy()).sum((1, 2, 3)), (nudged(1e-7) - nudged(-1e-7)) / 2e-7, 1e-5)


@pytest.mark.parametrize("build", [vit, swin])
def test_batch_size_changes_nothing(record, build):
    model, x = build(), pictures(7)
    first, *others = (record(model, x, layers=["**.attn", "**.qkv"], batch_size=size) for size in (1, 5, 32))
    for other in others:
        assert other.rows == first.rows
        for name, tensors in first.layers().items():
            assert_close(other[name].activation, tensors.activation)
            assert_close(other[name].gradient, tensors.gradient)


def test_a_forward_only_run_stops_after_its_last_layer(record):
    model, calls = vit(), []
    model.head.register_forward_pre_hook(lambda _, args: calls.append(len(args[0])))
    results = record(model, pictures(40), layers=["blocks.0"], hook="forward", batch_size=20)
    assert 20 not in calls
    assert_close(results["blocks.0"].activation, plain_hook(model, "blocks.0", pictures(40))[0])


def test_no_parameter_gets_a_gradient_and_the_graph_starts_at_the_layer(record):
    model, graphs = vit(), []
    model.blocks[0].register_forward_hook(lambda _, __, out: graphs.append((len(out), out.requires_grad)))
    record(model, pictures(10), layers=["blocks.2"], batch_size=10)
    assert graphs[-1] == (10, False)
    assert all(parameter.grad is None for parameter in model.parameters())


def test_inputs_and_their_gradients_match_pytorchs_module_hook(record):
    model, x, seen = vit(), pictures(), {}
    results = record(model, x, layers=["blocks.1.mlp"], hook=["forward_pre", "backward"])
    model.blocks[1].mlp.register_forward_pre_hook(lambda _, args: seen.update(input=args[0]))
    model.blocks[1].mlp.register_full_backward_hook(lambda _, i, o: seen.update(input_gradient=i[0], gradient=o[0]))
    model(x).amax(1).sum().backward()
    assert sorted(row.tensor for row in results.rows) == sorted(seen)
    for kind, tensor in seen.items():
        assert_close(results["blocks.1.mlp"][kind], tensor)


LABELS = torch.tensor([3, 0, 9, 3])


@pytest.mark.parametrize(
    ("target", "reference"),
    [
        ("label", lambda out: out[range(4), LABELS]),
        (7, lambda out: out[:, 7]),
        ("loss", lambda out: nn.functional.cross_entropy(out, LABELS, reduction="none")),
        ("sum", lambda out: out.sum(1)),
        (lambda out, batch: out[:, 1] * (batch["label"] + 1), lambda out: out[:, 1] * (LABELS + 1)),
    ],
)
def test_targets(record, target, reference):
    model, x = vit(), pictures()
    results = record(model, TensorDataset(x, LABELS), layers=["blocks.1"], target=target, batch_size=3)
    assert_close(results["blocks.1"].gradient, plain_hook(model, "blocks.1", x, target=reference)[1])
    assert_close(results.samples["target"], reference(model(x)))


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"target": 10}, "has 0 to 9"),
        ({"target": "label"}, "has no label"),
        ({"target": lambda out, batch: out.sum()}, "one value for each sample"),
        ({"target": lambda out, batch: batch["colour"]}, "the batch has"),
        ({"reduce": "cls", "layers": ["patch_embed"]}, "no class token"),
        ({"layers": ["block.1"]}, "blocks.1"),
    ],
)
def test_bad_input_leaves_no_file(tmp_path, keys, message):
    with pytest.raises(hookrun.BadInput, match=message):
        hookrun.run(vit(), pictures(), output=tmp_path / "new" / "out.h5", **{"layers": ["blocks.1"]} | keys)
    assert not list(tmp_path.iterdir())


def test_a_segmentations_target_sums_the_pixels_of_the_class(record):
    model, x = seeded(lambda: nn.Sequential(nn.Conv2d(3, 4, 3), nn.Tanh(), nn.Conv2d(4, 3, 1))), pictures(size=(9, 9))
    results = record(model, x, layers=["1"], target=2)
    true = plain_hook(model, "1", x, target=lambda out: (out[:, 2] * (out.argmax(1) == 2)).sum((1, 2)))
    assert_close(results["1"].gradient, true[1])


@pytest.mark.parametrize(
    ("build", "layer", "how", "reference"),
    [
        (lambda: resnet((32, 32)), "layer1", "mean", lambda t: t.mean((2, 3))),
        (lambda: resnet((32, 32)), "layer1", "max", lambda t: t.max((2, 3))),
        (swin, "layers.0.blocks.1", "mean", lambda t: t.mean((1, 2))),
        (swin, "layers.0.blocks.1.attn", "mean", lambda t: t.reshape(4, -1, 12).mean(1)),
        (vit, "blocks.1", "mean", lambda t: t[:, 1:].mean(1)),
        (vit, "blocks.1", "cls", lambda t: t[:, 0]),
        (vit, "blocks.1", "last", lambda t: t[:, -1]),
        (lambda: vit(reg_tokens=3), "blocks.1", "max", lambda t: t[:, 4:].max(1)),
        (lambda: vit(embed_dim=16), "blocks.1", "mean", lambda t: t[:, 1:].mean(1)),
        (vit, "head", "mean", lambda t: t),
    ],
)
def test_reductions(record, build, layer, how, reference):
    model, x = build(), pictures()
    results = record(model, x, layers=[layer], reduce=how)
    activation, gradient = plain_hook(model, layer, x)
    assert_close(results[layer].activation, reference(activation))
    assert_close_by_norm(results[layer].gradient, reference(gradient))


class ChannelsLast(nn.Module):
    def forward(self, x):
        return x.permute(0, 2, 3, 1)


def test_a_cube_is_told_apart_by_how_it_follows_the_input(record):
    model = seeded(lambda: nn.Sequential(nn.Conv2d(3, 8, 4, 4), ChannelsLast(), nn.Flatten(), nn.Linear(512, 2)))
    results = record(model, pictures(), layers=["0", "1"], hook="forward", reduce="mean")
    assert_close(results["0"].activation, model[0](pictures()).mean((2, 3)))
    assert_close(results["1"].activation, results["0"].activation)


def test_axes_that_cannot_be_told_are_asked_for(record):
    model = seeded(lambda: nn.Sequential(nn.Linear(5, 42), nn.Unflatten(1, (6, 7)), nn.Flatten(), nn.Linear(42, 2)))
    x = pictures()[:, 0, 0, :5]
    with pytest.raises(hookrun.BadInput, match="axes="):
        record(model, x, layers=["1"], reduce="mean")
    results = record(model, x, layers=["1"], reduce="mean", axes=["feature", "token"])
    assert_close(results["1"].activation, model[:2](x).mean(2))


@pytest.mark.parametrize(
    ("build", "hook", "expected"),
    [
        (vit, "tensor", "blocks.2.norm1"),
        (resnet, "tensor", "layer4"),
        (swin, "tensor", "norm"),
        (vit, "attention", "blocks.2.attn"),
    ],
)
def test_the_default_layer(record, build, hook, expected):
    size = (64, 64) if build is resnet else (32, 32)
    assert list(record(build(), pictures(2, size), hook=hook).layers()) == [expected]


def test_training_mode_is_seeded_and_flagged(record, snapshot):
    model = seeded(lambda: nn.Sequential(nn.Linear(5, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 2)))
    x, before = pictures(9)[:, 0, 0, :5], snapshot(model)
    first, again, other = (
        record(model, x, layers=["*"], modes={"eval": False}, batch_size=4, seed=s) for s in (0, 0, 1)
    )
    assert snapshot(model) == before
    assert row(first, "0", "activation").cause == ""
    assert row(first, "1", "activation").cause == "samples_coupled"
    assert {*row(first, "0", "gradient").cause.split(",")} == {"samples_coupled", "random"}
    assert np.array_equal(first["2"].activation, again["2"].activation)
    assert not np.array_equal(first["2"].activation, other["2"].activation)
    assert_close(first["1"].activation[4:], model.train()[:2](x[4:]))  # the last sample is not left alone


def test_float16_storage_never_hides_an_overflow_or_an_underflow(record):
    model = seeded(lambda: nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3), nn.Linear(3, 2)))
    with torch.no_grad():
        model[1].weight *= 1e7
        model[2].weight *= 1e-8
    x = pictures()[:, :, 0, 0]
    results = record(model, x, layers=["0", "1"], dtype="float16")
    assert results["0"].activation.dtype == np.float16
    for kind, true in zip(("activation", "gradient"), plain_hook(model, "1", x), strict=True):
        assert row(results, "1", kind).cause == "float16_range"
        assert_close(results["1"][kind], true)


@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
def test_half_precision_is_near_and_says_how_near(record, precision):
    model, x = vit(), pictures()
    results = record(model, x, layers=["blocks.1"], precision=precision, target=3)
    activation, gradient = plain_hook(model, "blocks.1", x, target=lambda out: out[:, 3])
    assert_close_by_norm(results["blocks.1"].activation, activation, 0.05)
    assert_close_by_norm(results["blocks.1"].gradient, gradient, 0.05)
    assert 0 < results.provenance["half_precision_error"]["gradients"] < 0.05


def test_float16_gradients_do_not_underflow(record, caplog):
    model = seeded(lambda: nn.Sequential(*(nn.Linear(3, 3) for _ in range(4))))
    with torch.no_grad():
        for layer in model[1:]:
            layer.weight *= 1e-4
    x = pictures()[:, :, 0, 0]
    results = record(model, x, layers=["0"], precision="float16")
    assert_close(results["0"].gradient, plain_hook(model, "0", x)[1])
    assert "float16's range" in caplog.text


def test_strict_keeps_the_file_and_raises(tmp_path):
    with pytest.raises(hookrun.SkippedUnderStrict, match=r"modes\.no_grad=auto"):
        hookrun.run(vit(), pictures(), layers=["norm"], modes={"no_grad": True}, strict=True, output=tmp_path / "a.h5")
    with hookrun.open(tmp_path / "a.h5") as results:
        assert [row.status for row in results.rows] == ["fired", "skipped"]


def test_no_hook_stores_the_predictions_alone(record):
    results = record(vit(), pictures(), hook="none")
    assert (results.rows, results.samples["prediction"][:].tolist()) == ([], vit()(pictures()).argmax(1).tolist())


def test_another_target_function_is_another_job(tmp_path):
    keys = {"layers": ["norm"], "output": tmp_path / "a.h5"}
    for _ in range(2):
        hookrun.run(vit(), pictures(), target=lambda output, _: output[:, 0], **keys).close()
    with pytest.raises(hookrun.BadInput, match="target function has changed"):
        hookrun.run(vit(), pictures(), target=lambda output, _: output[:, 1], **keys)


def headed(finish, outputs=3):
    parts = lambda: {"body": nn.Linear(5, 8), "head": nn.Linear(8, outputs), "decoder": nn.Linear(8, 6)}  # noqa: E731
    return seeded(lambda: Block(lambda m, x: finish(m, m.body(x).tanh()), **parts()))


ROWS = 3 * pictures(6)[:, 0, 0, :5]


@pytest.mark.parametrize(
    "finish",
    [
        lambda m, h: (h, m.head(h)),
        lambda m, h: (m.decoder(h).view(-1, 2, 3), m.head(h)),
        lambda m, h: (h.sum(), m.head(h)),
        lambda m, h: {"features": h, "scores": m.head(h)},
        lambda m, h: (m.head(h), m.decoder(h)),
    ],
)
def test_the_logits_among_several_outputs(record, finish, caplog):
    results = record(headed(finish), ROWS, layers=["body"])
    assert_close(results["body"].gradient, plain_hook(headed(lambda m, h: m.head(h)), "body", ROWS)[1])
    assert "is taken as its logits" in caplog.text


@pytest.mark.parametrize("outputs", [1, 3])
@pytest.mark.parametrize("squashed", [False, True])
def test_the_loss_of_a_binary_head_and_of_probabilities(record, outputs, squashed):
    squash = torch.sigmoid if outputs == 1 else nn.Softmax(1)
    model, labels = headed(lambda m, h: squash(m.head(h)) if squashed else m.head(h), outputs), torch.arange(6) % 2
    results = record(model, TensorDataset(ROWS, labels), layers=["body"], target="loss")
    plain = headed(lambda m, h: m.head(h), outputs)

    def loss(logits):
        if outputs == 1:
            return nn.functional.binary_cross_entropy_with_logits(logits[:, 0], labels.float(), reduction="none")
        return nn.functional.cross_entropy(logits, labels, reduction="none")

    assert_close(results["body"].gradient, plain_hook(plain, "body", ROWS, target=loss)[1])
    predictions = plain(ROWS)[:, 0] > 0 if outputs == 1 else plain(ROWS).argmax(1)
    assert results.samples["prediction"][:].tolist() == predictions.tolist()


def test_frames_folded_into_the_batch_are_reduced_and_mapped_one_by_one(record):
    def flow(m, x):
        return m.head(m.pool(m.conv(torch.cat([x, x.flip(3)]))).unflatten(0, (2, -1)).prod(0))

    pool = nn.Sequential(nn.Tanh(), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    model, x = (
        seeded(lambda: Block(flow, conv=nn.Conv2d(3, 4, 4, 4), pool=pool, head=nn.Linear(4, 2))),
        pictures(3, (8, 8)),
    )
    results = record(model, x, layers=["conv"], attribution=["hirescam"], reduce="mean")
    a, g = (tensor.reshape(2, 3, 4, 2, 2).swapaxes(0, 1) for tensor in plain_hook(model, "conv", x))
    assert_close(results["conv"].activation, a.mean((3, 4)))
    assert_close(results["conv"].hirescam, np.maximum((a * g).sum(2), 0))
    with pytest.raises(hookrun.BadInput, match="no grid or sequence"):
        record(model, x, layers=["pool"], attribution=["gradcam"])


def test_a_class_token_at_the_end_is_not_taken_for_a_prefix(record):
    def flow(m, x):
        tokens = torch.cat([m.conv(x).flatten(2).mT, torch.zeros(len(x), 1, 6)], 1)
        return m.head(m.norm(tokens + torch.arange(17)[:, None]).mean(1))

    model = seeded(lambda: Block(flow, conv=nn.Conv2d(3, 6, 8, 8), norm=nn.Tanh(), head=nn.Linear(6, 2)))
    with pytest.raises(hookrun.BadInput, match="no class token"):  # the model does not read it
        record(model, pictures(), layers=["norm"], reduce="cls")
    patches = plain_hook(model, "norm", pictures())[0][:, :16]
    assert_close(record(model, pictures(), layers=["norm"], reduce="mean")["norm"].activation, patches.mean(1))


class Masked(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)

    def forward(self, x, src_key_padding_mask=None):
        return self.layer(
            x, src_key_padding_mask=x[..., 0] == 0 if src_key_padding_mask is None else src_key_padding_mask
        )


def test_padding_is_left_out_where_the_data_marks_it_and_flagged_where_not(record):
    padding = torch.arange(6) >= torch.tensor([6, 2, 4, 3])[:, None]
    model, x = seeded(Masked), pictures()[:, 0, :6, :4] * ~padding[..., None]
    data, keys = {"x": x, "src_key_padding_mask": padding}, {"layers": ["layer"], "hook": "forward"}
    true = torch.stack([model(row[~pad][None])[0].mean(0) for row, pad in zip(x, padding, strict=True)])
    assert_close(record(model, data, reduce="mean", **keys)["layer"].activation, true)
    assert record(model, data, **keys)["layer"].activation.row(1).shape == (2, 4)
    assert record(model, x, reduce="mean", **keys).rows[0].cause == "padding_counted"


@pytest.mark.parametrize(
    ("marks", "real"),
    [
        (torch.tensor([6, 2, 4, 3]), lambda lengths: torch.arange(6) < lengths[:, None]),
        ((torch.arange(6) < torch.tensor([6, 2, 4, 3])[:, None]).float(), lambda mask: mask),
    ],
)
def test_lengths_and_a_bare_mask_are_read_as_padding(record, marks, real):
    class Pooled(nn.Module):
        def forward(self, x, marks):
            return (self.layer(x) * real(marks)[..., None]).sum(1)

    model = Pooled()
    model.layer = nn.Linear(4, 3)
    results = record(model, (pictures()[:, 0, :6, :4], marks), layers="layer", hook="forward", reduce="mean")
    true = [
        model.layer(row[:length]).mean(0) for row, length in zip(pictures()[:, 0, :6, :4], (6, 2, 4, 3), strict=True)
    ]
    assert results.rows[0].cause == ""
    assert_close(results["layer"].activation, torch.stack(true))


def test_a_ragged_layer_is_reduced_over_its_real_positions(record):
    def flow(m, x):
        return m.layer(x[:, : int((x[..., 0] != 0).sum(1).max().clamp(max=3))]).sum(1)

    x = pictures()[:, 0, :8, :4] * (torch.arange(8) < torch.tensor([3, 1, 2, 3])[:, None])[..., None]
    model = seeded(lambda: Block(flow, layer=nn.Linear(4, 5)))
    results = record(model, x, layers=["layer"], hook="forward", reduce="mean")
    assert_close(results["layer"].activation, torch.stack([model.layer(r[r[:, 0] != 0]).mean(0) for r in x]))
