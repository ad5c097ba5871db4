"""Each method against captum, grad-cam, NumPy, and values worked out on paper."""

import numpy as np
import pytest
import tiny_hf
import torch
from captum import attr
from hook_cases import Block
from references import assert_close, assert_close_by_norm, pictures, plain_hook, resnet, row, seeded, swin, vit
from torch import nn

import hookrun
from hookrun.attribution import cams, flows, metrics
from hookrun.attribution.methods import METHODS
from hookrun.common import schema

STEPS = {"integrated_gradients": {"steps": 6}}
MIDDLE_LAYERS = [(lambda: resnet((32, 32)), "layer2"), (lambda: vit((32, 48)), "blocks.1.norm1")]


def test_cams_on_paper():
    a = torch.tensor([[[1.0, 2.0], [3.0, -1.0]]], dtype=torch.float64)
    g = torch.tensor([[[2.0, 0.0], [-1.0, -3.0]]], dtype=torch.float64)
    real = torch.ones(1, 1, 2)
    assert cams.gradcam(a, g, real).tolist() == [[0, 4]]  # weights 1 and -2
    assert cams.hirescam(a, g, real).tolist() == [[0, 3]]
    assert cams.layercam(a, g, real).tolist() == [[2, 0]]
    assert_close(cams.gradcam_pp(a, g, real), [[0.25, 0.5]], 1e-6)  # alpha = 4 / (8 + 3 * 8), and w = 2 alpha


def test_attention_methods_on_paper():
    first, second = torch.tensor([[[[0.0, 1.0], [0.5, 0.5]]]]), torch.tensor([[[[0.5, 0.5], [1.0, 0.0]]]])
    start = torch.tensor([[[1.0, 0.0]]])
    assert flows.rollout(start, [first, second]).tolist() == [[[0.4375, 0.5625]]]  # (.75, .25) by (.5 .5; .25 .75)
    gradients = [torch.ones(1, 1, 2, 2), torch.tensor([[[[-2.0, 2.0], [0.0, 0.0]]]])]
    assert flows.attention_relevance(start, [first, second], gradients).tolist() == [[[1.5, 2.5]]]


def test_rank_correlation_on_paper():
    ours, theirs = torch.tensor([[1.0, 2.0, 3.0, 40.0], [0.0, 0.0, 1.0, 2.0]]), torch.tensor([[1.0, 3.0, 2.0, 4.0]] * 2)
    assert_close(metrics.rank_correlation(ours, theirs, None), [0.8, 3 / 22.5**0.5], 1e-6)


def as_grid(tensor):
    """A token layer's tensor as (sample, channel, 4, 6); a convolution's as it is."""
    return tensor if tensor.ndim == 4 else tensor[:, 1:].reshape(len(tensor), 4, 6, -1).transpose(0, 3, 1, 2)


@pytest.mark.parametrize("precision", ["float64", "float32"])
@pytest.mark.parametrize(("build", "layer"), MIDDLE_LAYERS)
def test_against_captum(record, build, layer, precision):
    model = build()
    x = pictures(2, (32, 32) if layer == "layer2" else (32, 48))
    methods = ["gradcam", "grad_x_activation", "saliency", "input_x_gradient", "integrated_gradients"]
    keys = {"attribution": methods, "attribution_options": STEPS, "precision": precision, "hook": "none"}
    results = record(model, x, layers=[layer], **keys)
    model, x = model.double(), x.double().requires_grad_()
    classes, module = model(x).argmax(1), model.get_submodule(layer)
    integrated, error = attr.IntegratedGradients(model).attribute(
        x, target=classes, n_steps=6, return_convergence_delta=True
    )
    if layer == "layer2":
        cam = attr.LayerGradCam(model, module).attribute(x, classes, relu_attributions=True)[:, 0]
    else:
        a, g = map(as_grid, plain_hook(model, layer, x))
        cam = np.maximum((g.mean((2, 3), keepdims=True) * a).sum(1), 0)
    pairs = [
        (results[layer].gradcam, cam),
        (results[layer].grad_x_activation, attr.LayerGradientXActivation(model, module).attribute(x, classes)),
        (results.attributions["saliency"], attr.Saliency(model).attribute(x, classes)),
        (results.attributions["input_x_gradient"], attr.InputXGradient(model).attribute(x, classes)),
        (results.attributions["integrated_gradients"], integrated),
    ]
    for ours, theirs in pairs:
        assert_close(ours, theirs, 1e-6) if precision == "float64" else assert_close_by_norm(ours, theirs)
    if precision == "float64":
        np.testing.assert_allclose(
            results.metrics["integrated_gradients.completeness_error"], error.detach(), atol=1e-5
        )
    assert sorted(row.tensor for row in results.rows) == sorted(methods)


@pytest.mark.parametrize("precision", ["float64", "float32"])
@pytest.mark.parametrize(("build", "layer"), MIDDLE_LAYERS)
def test_against_grad_cam(record, build, layer, precision):
    import pytorch_grad_cam as peer

    model, x = build(), pictures(2, (32, 32) if layer == "layer2" else (32, 48))
    peers = {
        "gradcam": peer.GradCAM,
        "gradcam_pp": peer.GradCAMPlusPlus,
        "hirescam": peer.HiResCAM,
        "layercam": peer.LayerCAM,
    }
    results = record(model, x, layers=[layer], attribution=list(peers), precision=precision)
    a, g = map(as_grid, plain_hook(model.double(), layer, x.double()))
    for method, kind in peers.items():
        with kind(model, [model.get_submodule(layer)]) as theirs:
            true = np.maximum(theirs.get_cam_image(x, None, None, a, g, False), 0)
        ours = results[layer][method]
        assert_close(ours, true, 1e-6) if precision == "float64" else assert_close_by_norm(ours, true)


def test_attention_methods_against_numpy(record):
    model, x = vit((32, 48), reg_tokens=1), pictures(3, (32, 48))
    results = record(model, x, attribution=["rollout", "attention_relevance"], hook="none", precision="float64")
    for block in model.double().blocks:
        block.attn.fused_attn = False
    rollout = relevance = np.eye(26)
    for index in range(3):
        p, gradient = plain_hook(model, f"blocks.{index}.attn.attn_drop", x.double())
        step = p.mean(1) + np.eye(26)
        rollout = step / step.sum(-1, keepdims=True) @ rollout
        relevance = relevance + np.maximum(gradient * p, 0).mean(1) @ relevance
    assert_close(results.attributions["rollout"], rollout[:, 0, 2:].reshape(3, 4, 6), 1e-6)
    assert_close(results.attributions["attention_relevance"], relevance[:, 0, 2:].reshape(3, 4, 6), 1e-6)


def test_swin_is_channels_last_and_has_no_rollout(record):
    results = record(swin(), pictures(), layers=["layers.0"], attribution=["hirescam"])
    a, g = plain_hook(swin(), "layers.0", pictures())
    assert_close(results["layers.0"].hirescam, np.maximum((a * g).sum(-1), 0))
    with pytest.raises(hookrun.BadInput, match=r"same tokens.*These do: gradcam,"):
        record(swin(), pictures(), attribution=["rollout"], hook="none")


def test_a_siamese_backbone_has_a_map_for_each_call(record):
    def flow(m, x):
        return m.head(torch.cat([m.backbone(x), m.backbone(x.flip(3))], 1).flatten(1))

    model = seeded(lambda: Block(flow, backbone=nn.Conv2d(3, 2, 8, 8), head=nn.Linear(64, 3)))
    results = record(model, pictures(), layers=["backbone"], attribution=["hirescam"])
    for call in ("backbone@0", "backbone@1"):
        a, g = results[call].activation[...], results[call].gradient[...]
        assert_close(results[call].hirescam, np.maximum((a * g).sum(1), 0))


def test_a_blank_map_names_a_layer_that_works(record):
    blank = row(
        record(vit(), pictures(), layers=["blocks.2.attn"], attribution=["gradcam"]), "blocks.2.attn", "gradcam"
    )
    assert (blank.cause, blank.fix) == ("constant_map", "layers=[blocks.2.norm1]")
    assert (
        record(vit(), pictures(), layers=["blocks.2.norm1"], attribution=["gradcam"])["blocks.2.norm1"]
        .gradcam[...]
        .any()
    )


def test_text_is_attributed_at_its_embeddings_whatever_the_padding(record, tmp_path):
    import transformers

    folder, lines = tiny_hf.save_bert(tmp_path / "bert"), ["the cat sat on a mat .", "dogs ran", "a cat ran ."]
    (tmp_path / "lines.txt").write_text("\n".join(lines))
    methods = ["integrated_gradients", "gradcam", "rollout", "attention_relevance", "smoothgrad", "saliency"]
    keys = {"attribution": methods, "attribution_options": STEPS | {"smoothgrad": {"samples": 3}}, "hook": "none"}
    keys |= {"layers": ["bert.encoder.layer.0"], "metrics": ["deletion", "insertion"]}
    source = {"_target_": "hookrun.models.from_hf.build", "name": str(folder)}
    together, alone = (record(source, tmp_path / "lines.txt", batch_size=size, **keys) for size in (3, 1))
    for name, array in alone.attributions.items():
        assert_close(together.attributions[name], array)
    for name, array in alone.metrics.items():
        np.testing.assert_allclose(together.metrics[name], array, atol=1e-4)
    assert_close(together["bert.encoder.layer.0"].gradcam, alone["bert.encoder.layer.0"].gradcam)
    model = transformers.BertForSequenceClassification.from_pretrained(folder).eval()
    ids = transformers.AutoTokenizer.from_pretrained(folder)(lines[1], return_tensors="pt").input_ids
    embeddings = model.get_input_embeddings()(ids)
    true = attr.IntegratedGradients(lambda e: model(inputs_embeds=e).logits).attribute(
        embeddings, target=model(ids).logits.argmax(1), n_steps=6
    )
    assert_close(together.attributions["integrated_gradients"][1, : ids.shape[1]], true[0])


class Corner(nn.Module):
    """Class 0 is the brightness of the top right quarter, read by a class token that attends there."""

    def __init__(self):
        super().__init__()
        self.patches = nn.Conv2d(3, 2, 4, 4, bias=False)
        nn.init.constant_(self.patches.weight, 1 / 48)
        self.norm, self.head = nn.Identity(), nn.Linear(2, 2, bias=False)
        self.head.weight.data = torch.tensor([[1.0, 1.0], [0.0, 0.0]])
        inside = torch.zeros(4, 4, dtype=torch.bool)
        inside[:2, 2:] = True
        self.register_buffer("seen", torch.cat([torch.tensor([False]), inside.flatten()]).expand(17, 17).clone())

    def forward(self, x):
        tokens = self.patches(x).flatten(2).mT
        tokens = self.norm(torch.cat([torch.zeros_like(tokens[:, :1]), tokens], 1))[:, None]
        return self.head(nn.functional.scaled_dot_product_attention(0 * tokens, tokens, tokens, self.seen)[:, 0, 0])


def test_every_method_finds_the_region_that_the_model_looks_at(record):
    x = 0.2 + 0.05 * pictures(3, (16, 16)).tanh()
    x[:, :, :8, 8:] += 1
    methods = [name for name in METHODS if name != "integrated_gradients"]
    methods += ["integrated_gradients", "captum.Occlusion"]
    options = {"Occlusion": {"sliding_window_shapes": [3, 4, 4], "strides": [3, 4, 4]}}
    results = record(
        Corner(),
        x,
        layers=["patches"],
        hook="none",
        attribution=methods,
        attribution_options=options,
        metrics=["deletion", "insertion"],
    )
    maps = dict(results["patches"]) | dict(results.attributions)
    assert len(maps) == len(methods)
    for method, array in maps.items():
        flat = array[...].sum(1) if array.ndim == 4 else array[...]
        half = flat.shape[1] // 2
        inside, outside = (
            flat[:, :half, half:],
            np.concatenate([flat[:, half:, :half], flat[:, half:, half:], flat[:, :half, :half]], 1),
        )
        assert inside.min() > outside.max(), method
    deletion, chance = (results.metrics[f"patches/gradcam.{name}"][...] for name in ("deletion", "deletion_random"))
    assert (deletion < chance).all()


def test_deletion_and_insertion_on_paper(record):
    """One token of twenty matters, and moves first: the class has probability 3/4 with it, and 1/2 without."""
    model = nn.Sequential(nn.Linear(1, 1, bias=False), nn.Flatten(), nn.Linear(20, 2, bias=False))
    model[0].weight.data.fill_(1)
    model[2].weight.data.zero_()[0, 7] = np.log(3)
    x = torch.ones(3, 20, 1)
    results = record(
        model, x, attribution=["saliency"], metrics=["deletion", "insertion"], hook="none", axes=["token", "feature"]
    )
    assert_close(results.metrics["saliency.deletion"], [0.5 + 0.25 / 40] * 3, 1e-6)
    assert_close(results.metrics["saliency.insertion"], [0.75 - 0.25 / 40] * 3, 1e-6)


def test_randomization_compares_with_fresh_weights_and_leaves_the_real_ones(record, snapshot):
    model = vit()
    before = snapshot(model)
    results = record(
        model,
        pictures(6),
        layers=["blocks.1"],
        attribution=["saliency", "hirescam"],
        metrics=["randomization"],
        batch_size=2,
    )
    assert snapshot(model) == before
    assert np.abs(results.metrics["saliency.randomization"][...]).max() < 0.9
    assert_close(results["blocks.1"].gradient, plain_hook(model, "blocks.1", pictures(6))[1])


def test_smoothgrad_is_the_mean_gradient_under_noise_that_follows_the_sample(record):
    model = Block(lambda m, x: x.pow(3).flatten(1).sum(1, keepdim=True))  # the mean gradient is 3 (x² + sigma²)
    x = pictures(4, (2, 2))
    keys = {"attribution": ["smoothgrad"], "attribution_options": {"smoothgrad": {"samples": 2000}}, "hook": "none"}
    first, again, other = (
        record(model, x, batch_size=size, seed=seed, **keys).attributions["smoothgrad"][...]
        for size, seed in ((256, 0), (100, 0), (256, 1))
    )
    sigma = 0.15 * (x.amax((1, 2, 3), keepdim=True) - x.amin((1, 2, 3), keepdim=True))
    assert_close_by_norm(first, 3 * (x**2 + sigma**2), 0.03)
    assert_close(again, first, 1e-5)
    assert np.abs(other - first).max() > 1e-2


def test_any_captum_method(record):
    model, x = resnet((32, 32)), pictures(2)
    keys = {"attribution": ["captum.GuidedBackprop", "captum.LayerConductance"], "layers": ["layer2"], "hook": "none"}
    results = record(model, x, attribution_options={"LayerConductance": {"n_steps": 3}}, **keys)
    classes = model(x).argmax(1)
    true = attr.LayerConductance(model, model.layer2).attribute(x, target=classes, n_steps=3)
    assert_close_by_norm(results["layer2"]["LayerConductance"], true)
    with pytest.warns(UserWarning):
        assert_close_by_norm(results.attributions["GuidedBackprop"], attr.GuidedBackprop(model).attribute(x, classes))


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"attribution": ["gradcam"], "layers": ["head"]}, "no grid or sequence"),
        ({"attribution": ["saliency"], "modes": {"no_grad": True}}, "These do: rollout."),
        ({"attribution": ["captum.Ocslusion"]}, "Did you mean Occlusion"),
        ({"attribution": ["captum.Occlusion"]}, "attribution_options.Occlusion"),
        ({"attribution": ["smoothgrad"], "attribution_options": {"smoothgrad": {"sample": 3}}}, "Did you mean samples"),
    ],
)
def test_a_method_that_does_not_fit_is_refused_before_the_run(tmp_path, keys, message):
    with pytest.raises(hookrun.BadInput, match=message):
        hookrun.run(vit(), pictures(), hook="none", output=tmp_path / "out.h5", **keys)
    assert not list(tmp_path.iterdir())


def test_the_config_accepts_the_methods_that_there_are():
    assert list(schema.METHODS) == list(METHODS)
