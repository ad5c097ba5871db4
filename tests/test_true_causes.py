"""Targets that mean what was asked, causes that are true, and a model that comes to no harm."""

import shlex
from collections import OrderedDict

import pytest
import torch
import transformers
from hook_cases import Block
from references import assert_close, pictures, plain_hook, row, seeded
from torch import nn
from torch.nn import functional as F

import hookrun

X = pictures(5)[:, 0, 0, :4]


def net(flow, **parts):
    return seeded(lambda: Block(flow, **{"body": nn.Linear(4, 4), "head": nn.Linear(4, 3), **parts}))


@pytest.mark.parametrize(
    "finish",
    [
        lambda m, h: F.normalize(m.head(h), dim=1),
        lambda m, h: m.head(h) / m.head(h).norm(dim=1, keepdim=True),
        lambda m, h: {"image_embeds": m.head(h)},
        lambda m, h: {"pred_boxes": m.body(h)},
        lambda m, h: [{"boxes": m.body(h), "scores": m.head(h)}],
        lambda m, h: m.body(torch.stack([h, -h], 1)).sigmoid(),
    ],
)
def test_embeddings_and_boxes_are_not_logits(record, finish):
    results = record(net(lambda m, x: finish(m, m.first(x)), first=nn.Linear(4, 4)), X, layers="first")
    assert row(results, "first", "gradient").cause == "no_target" and "prediction" not in results.samples


def test_a_denoisers_output_is_not_logits(record):
    model = seeded(lambda: nn.Sequential(nn.Conv2d(3, 4, 3, padding=1), nn.Conv2d(4, 3, 1)))
    assert row(record(model, pictures(), layers="0"), "0", "gradient").cause == "no_target"


def test_negative_distances_are_logits(record):
    model = net(lambda m, x: -(m.norm(m.body(x))[:, None] - m.head.weight).square().sum(2), norm=nn.LayerNorm(4))
    assert_close(record(model, X, layers="body")["body"].gradient, plain_hook(model, "body", X)[1])


@pytest.mark.parametrize("target", ["predicted", 0, 1])
def test_a_segmenter_with_one_logit_scores_its_foreground(record, target):
    model, x = seeded(lambda: nn.Sequential(nn.Conv2d(3, 4, 3, padding=1), nn.Tanh(), nn.Conv2d(4, 1, 1))), pictures()
    model[2].bias.data -= model(x).quantile(0.9).item()
    assert_close(record(model, x, layers="0", target=target).samples["target"], model(x).relu().sum((1, 2, 3)))


def test_the_default_layer_depends_on_the_input(record):
    def flow(m, x):
        return m.conv(x).tanh().mean((2, 3)) @ m.classes(m.templates.weight.reshape(3, 3, 32, 32)).mean((2, 3)).T

    parts = {"conv": nn.Conv2d(3, 4, 8, 8), "classes": nn.Conv2d(3, 4, 8, 8), "templates": nn.Embedding(3, 3072)}
    assert list(record(seeded(lambda: Block(flow, **parts)), pictures(), attribution="gradcam").layers()) == ["conv"]


@pytest.mark.parametrize("share", [0, 0.1])
@pytest.mark.parametrize("frozen", [False, True])
def test_an_output_that_feeds_its_sibling_gets_its_whole_gradient(record, share, frozen):
    def route(m, x):
        logits = m.score(x)
        return logits, logits.softmax(1)

    def flow(m, x):
        logits, weights = m.router(x)
        return m.head(weights * x + share * logits if share else weights * x)

    model = net(flow, router=Block(route, score=nn.Linear(4, 4))).requires_grad_(not frozen)
    true = plain_hook(model, "router.score", X)[1]
    assert_close(record(model, X, layers="router")["router"]["gradient.0"], true)
    with hookrun.capture(model, "router") as trace:
        model(X).amax(1).sum().backward()
    assert_close(trace["router"]["gradient.0"], true)
    assert all((parameter.grad is None) == frozen for parameter in model.router.parameters())


@pytest.mark.parametrize(
    ("step", "layer"),
    [
        (lambda m, h: m.quantise(h).dequantize(), "body"),
        (lambda m, h: m.quantise(h).dequantize(), "quantise"),
        (lambda m, h: F.one_hot(h.argmax(1), 4).float(), "body"),
    ],
)
def test_a_tensor_that_the_target_depends_on_is_never_called_unused(record, step, layer):
    quantise = Block(lambda _, h: torch.quantize_per_tensor(h, 0.1, 128, torch.quint8))
    gradient = row(
        record(net(lambda m, x: m.head(step(m, m.body(x))), quantise=quantise), X, layers=layer), layer, "gradient"
    )
    assert gradient.fails_strict and gradient.cause in ("detached", "not_float", "backward_fails")


def test_detr_has_logits_and_no_false_cut(record):
    backbone = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[4, 8], depths=[1, 1], out_features=["stage2"])
    sizes = {"encoder_ffn_dim": 8, "decoder_ffn_dim": 8, "encoder_attention_heads": 2, "decoder_attention_heads": 2}
    config = transformers.DetrConfig(
        backbone_config=backbone, d_model=16, encoder_layers=1, decoder_layers=1, num_queries=5, num_labels=3, **sizes
    )
    model, x = seeded(lambda: transformers.DetrForObjectDetection(config)), pictures(2)
    results = record(model, {"pixel_values": x}, layers=["model.backbone.**", "model.input_projection"])
    assert not [row for row in results.rows if "detached" in row.cause]
    true = plain_hook(model, "model.input_projection", x, target=lambda out: out.logits[..., :-1].amax((1, 2)))
    assert_close(results["model.input_projection"].gradient, true[1])


@pytest.mark.parametrize("norm", [nn.utils.parametrizations.weight_norm, nn.utils.parametrizations.spectral_norm])
def test_a_parametrised_weight_that_the_parent_uses_is_recorded(record, norm):
    def flow(m, x):
        return F.conv1d(x, m.conv.weight, m.conv.bias).mean(2)

    model, x = seeded(lambda: Block(flow, conv=norm(nn.Conv1d(3, 2, 3)))), pictures()[:, :, 0]
    results = record(model, x, layers="conv", hook="forward")
    assert (results.rows[0].status, results.rows[0].cause) == ("fired", "weights_used_directly")
    assert_close(results["conv"].activation, model.conv(x))


def test_capture_says_when_it_dropped_calls():
    model = net(lambda m, x: m.head(m.body(x)))
    with hookrun.capture(model, "body", hook="forward") as trace:
        model(X), model(X), model(X)
        assert (trace.rows[0].cause, "last of 3" in trace.rows[0].detail) == ("calls_dropped", True)
        model(X)
        assert trace.rows[0].cause == ""


def test_settings_that_refuse_to_be_written_to_are_left_alone(record):
    class Settings(OrderedDict):
        def update(self, *_, **__):
            raise TypeError("read-only")

    model = net(lambda m, x: m.head(m.body(x)), settings=Settings(width=4))
    assert_close(record(model, X, layers="body")["body"].activation, model.body(X))
    assert dict(model.settings) == {"width": 4}


@pytest.mark.parametrize("nested", [False, True])
def test_a_train_method_that_starts_a_job_is_never_called(record, nested):
    class Detector(nn.Sequential):
        def train(self, trainer=None, **options):
            raise AssertionError("a training job")

    detector = Detector(nn.Linear(4, 8), nn.Dropout(), nn.Linear(8, 3))
    results = record(nn.Sequential(detector) if nested else detector, X, layers="type:Dropout")
    assert_close(next(iter(results.layers().values())).activation, detector[0](X))
    assert detector[1].training


def test_a_train_method_that_merges_weights_is_undone(record, snapshot):
    class Merging(nn.Linear):
        def train(self, mode=True):
            self.weight.data += 1 if self.training and not mode else 0
            return super().train(mode)

    model = nn.Sequential(Merging(4, 3))
    before, results = snapshot(model), record(model, X, layers="0")
    assert snapshot(model) == before
    assert_close(results["0"].activation, model.eval()(X))


def test_names_that_look_escaped_stay_apart(record):
    model = seeded(lambda: nn.Sequential(OrderedDict({"a/b": nn.Linear(4, 4), "a%2Fb": nn.Linear(4, 3)})))
    results = record(model, X, layers="*")
    assert_close(results["a/b"].activation, model[0](X))
    assert_close(results["a%2Fb"].activation, model(X))


def test_a_fix_can_be_pasted_whatever_the_layers_are_called(hookrun_cli, tmp_path):
    (tmp_path / "odd.py").write_text(
        "from torch import nn\n"
        "class Odd(nn.Module):\n"
        "    def __init__(self):\n"
        "        super().__init__()\n"
        "        self.parts = nn.ModuleDict({'a (b)': nn.Linear(4, 4), 'c$d,e': nn.Linear(4, 3)})\n"
        "    def forward(self, x):\n"
        "        return self.parts['c$d,e'](self.parts['a (b)'](x))\n"
    )
    command = ["model=custom", "model.factory=odd.py:Odd", "dataset=synthetic", "dataset.shape=[4]", "dataset.limit=2"]
    assert hookrun_cli(*command, "layers=parts", "output=a.h5").status == 0
    with hookrun.open("a.h5") as results:
        assert hookrun_cli(*command, *shlex.split(results.rows[0].fix), "output=b.h5").status == 0
    with hookrun.open("b.h5") as results:
        assert list(results.layers()) == ["parts.a (b)", "parts.c$d,e"]


def test_an_input_that_is_handed_on_beside_its_result_says_so(record):
    def flow(self, x):
        bias = self.first(x)
        return self.last(self.layer(x + bias, bias)[0])

    model = Block(
        flow, layer=Block(lambda _, x, bias: (x * 2 + bias * 3, bias)), first=nn.Linear(2, 2), last=nn.Linear(2, 3)
    )
    results = record(model, torch.tensor([[1.0, 2], [3, 5], [0, -1]]), layers=["layer"], target=0)
    assert "returns_input" in row(results, "layer", "gradient.1").cause
    assert_close(results["layer"]["gradient.1"][:], 3 * model.last.weight[0].expand(3, 2))
