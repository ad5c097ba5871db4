"""`stats`, the further reductions and weight gradients equal NumPy's and autograd's on each sample alone."""

import numpy as np
import pytest
import torch
from torch import nn

import hookrun
from hookrun.store import writer
from hookrun.tensors.projection import project

STATS = ["mean", "std", "max", "active", "top"]
PICTURES = torch.randn(13, 3, 12, 12, generator=torch.Generator().manual_seed(0))
LENGTHS = [5, 2, 6, 3, 1, 6, 4]
MASK = (torch.arange(6) < torch.tensor(LENGTHS)[:, None]).long()
TEXTS = {"input_ids": torch.randint(1, 11, (7, 6), generator=torch.Generator().manual_seed(0)), "attention_mask": MASK}
NET = """
import torch
from torch import nn

def build():
    torch.manual_seed(0)
    relu = nn.ReLU(inplace=True)
    return nn.Sequential(nn.Conv2d(3, 4, 3), relu, nn.Conv2d(4, 5, 3), relu, nn.Flatten(), nn.Linear(320, 3))

def spread(tensor):
    return tensor.amax(1) - tensor.amin(1)

def lengths(tensor, batch):
    return tensor[..., 0] * batch["attention_mask"].sum()

def summed(tensor):
    return tensor.sum()
"""


class Reader(nn.Module):
    """Its `mix` is called twice, its head is tied to its embedding, and `spare` is never used."""

    def __init__(self, first=0.0):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.mix, self.head = nn.Embedding(11, 8), nn.Linear(8, 8), nn.Linear(8, 11, bias=False)
        self.head.weight, self.spare, self.tap, self.first = self.embed.weight, nn.Linear(2, 2), nn.Identity(), first
        self.mix.bias.requires_grad_(False)

    def hidden(self, input_ids):
        x = self.mix(self.mix(self.embed(input_ids)).tanh())
        return self.tap(x + self.first * (torch.arange(x.shape[1], device=x.device) == 0)[:, None])

    def forward(self, input_ids, attention_mask):
        mask = attention_mask[..., None]
        return self.head((self.hidden(input_ids) * mask).sum(1) / mask.sum(1))


def hidden_rows(model):
    return [
        model.hidden(ids[None, :length])[0].detach() for ids, length in zip(TEXTS["input_ids"], LENGTHS, strict=True)
    ]


@pytest.fixture
def net(tmp_path):
    (tmp_path / "my net.py").write_text(NET)
    names = {}
    exec(NET, names)
    return names["build"]()


def assert_summarises(layer, rows, top=9):
    """`rows` has each sample's (position, unit)."""
    rows = [np.asarray(row, np.float64) for row in rows]
    every, stats = np.concatenate(rows), {name: layer[f"stats/{name}"][:] for name in STATS[:4]}
    for name, truth in {"mean": every.mean(0), "std": every.std(0), "max": every.max(0)}.items():
        np.testing.assert_allclose(stats[name], truth, rtol=1e-12, atol=1e-14)
    np.testing.assert_array_equal(stats["active"], (every > 0).mean(0))
    peaks, places = (np.array([pick(row, 0) for row in rows]).T for pick in (np.max, np.argmax))
    order = np.argsort(-peaks, kind="stable")[:, :top]
    np.testing.assert_array_equal(layer["stats/top_sample"], order)
    np.testing.assert_array_equal(layer["stats/top_value"], np.take_along_axis(peaks, order, 1))
    np.testing.assert_array_equal(layer["stats/top_position"], np.take_along_axis(places, order, 1))


def test_stats_equal_numpys_on_the_stored_tensors(record, net, monkeypatch):
    monkeypatch.setattr(writer, "_SEGMENT_SAMPLES", 4)
    monkeypatch.setattr(writer, "_GATHER_BYTES", 1)
    results = record(net, PICTURES, layers=["0", "1", "5"], hook="forward", stats=STATS, batch_size=2)
    assert list(results.layers()) == ["0", "1@0", "1@1", "5"]
    for layer in results.layers().values():
        assert_summarises(layer, [row.reshape(len(row), -1).T for row in layer.activation])


def test_stats_leave_out_padding_and_need_no_stored_tensor(record):
    results = record(Reader(), TEXTS, layers="tap", hook="forward", stats=STATS, stats_top=3, batch_size=4)
    assert_summarises(results["tap"], [results["tap"].activation.row(row) for row in range(7)], top=3)
    alone = record(Reader(), TEXTS, layers=["tap", "spare"], hook="none", stats="std", batch_size=1)
    assert list(alone["tap"]) == ["stats/std"]
    np.testing.assert_allclose(alone["tap"]["stats/std"], results["tap"]["stats/std"], rtol=1e-5)
    assert [(row.status, row.cause) for row in alone.rows] == [("fired", ""), ("skipped", "never_called")]


@pytest.mark.parametrize("keys", [{"hook": "none", "stats": "mean"}, {"hook": "forward", "reduce": "mean"}])
def test_a_position_that_swamps_the_rest_is_named(record, keys):
    [row] = record(Reader(first=100), TEXTS, layers="tap", **keys).rows
    assert (row.cause, row.fix) == ("swamped", "positions=1:")


def test_stats_are_resumed_and_verified(net, hookrun_cli, monkeypatch):
    np.save("x.npy", PICTURES)
    job = ["model=custom", "model.factory=my net.py:build", "dataset.path=x.npy", "layers=2", "output=a.h5"]
    job += ["hook=none", "stats=[mean,max,top]", "shards=2"]
    assert hookrun_cli(*job, "shard=1").status == 0
    assert "Going on from unfinished work" in hookrun_cli(*job[:-1], "batch_size=3").err
    truth = net[:3](PICTURES).detach()
    with hookrun.open("a.h5") as results:
        np.testing.assert_allclose(results["2"]["stats/mean"], truth.mean((0, 2, 3)), atol=1e-6)
        np.testing.assert_array_equal(results["2"]["stats/top_sample"], truth.amax((2, 3)).T.topk(9).indices)
    for flags in ([], ["--all"]):
        assert hookrun_cli("verify", "a.h5", "--trust", *flags).status == 0
        with monkeypatch.context() as patch:
            patch.setattr(nn.ReLU, "forward", lambda _, x: 3 * x.relu())
            assert "layers/2/stats/" in hookrun_cli("verify", "a.h5", "--trust", *flags).out


def test_pool_and_norm(record, net):
    truth = net[0](PICTURES).detach()
    pooled, norm = record(net, PICTURES, layers=["0", "5"], hook="forward", sweep={"reduce": ["pool:4", "norm"]})
    np.testing.assert_allclose(pooled["0"].activation, nn.functional.adaptive_avg_pool2d(truth, 4), atol=1e-6)
    assert pooled["0"].activation.axes[1:] == ("channel", "height", "width") and pooled["5"].activation.shape == (13, 3)
    np.testing.assert_allclose(norm["0"].activation, truth.flatten(1).norm(dim=1), rtol=1e-5)


def test_pool_lays_a_pictures_tokens_on_their_grid(record):
    from timm.models.vision_transformer import VisionTransformer

    model = VisionTransformer(12, 3, num_classes=3, embed_dim=8, depth=1, num_heads=2)
    whole, pooled = record(model, PICTURES[:3], layers="blocks.0", hook="forward", sweep={"reduce": ["none", "pool:2"]})
    truth = whole["blocks.0"].activation[:, 1:].reshape(3, 2, 2, 2, 2, 8).mean((2, 4))
    np.testing.assert_allclose(pooled["blocks.0"].activation, truth, atol=1e-6)


def test_a_projection_keeps_distances_and_follows_its_seed():
    values = torch.randn(6, 300_000, generator=torch.Generator().manual_seed(0)).relu()
    values[:, ::4096] += 30 * torch.arange(6)[:, None]  # outliers that a plain fold would pile up
    projected = project(values, 4096, seed=0)
    np.testing.assert_allclose(torch.pdist(projected), torch.pdist(values), rtol=0.06)
    np.testing.assert_allclose(project(values[:1] - values[1:2], 4096, 0)[0], projected[0] - projected[1], atol=1e-3)
    assert torch.cosine_similarity(projected, project(values, 4096, seed=1)).abs().max() < 0.1


def test_reductions_of_texts_see_no_padding(record, net, tmp_path):
    rows, file = hidden_rows(Reader()), tmp_path / "my net.py"
    ways = ["norm", "project:16", f"{file}:spread", f"{file}:lengths"]
    runs = record(Reader(), TEXTS, layers="tap", hook="forward", batch_size=4, seed=3, sweep={"reduce": ways})
    truths = [
        torch.norm,
        lambda row: project(row.reshape(1, -1), 16, 3)[0],
        lambda row: row.amax(0) - row.amin(0),
        lambda row: row[:, 0] * len(row),
    ]
    for run, truth in zip(runs, truths, strict=True):
        for index, row in enumerate(rows):
            np.testing.assert_allclose(run["tap"].activation.row(index), truth(row), atol=1e-5)


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        ({"reduce": "pool:4"}, "it has no grid"),
        ({"reduce": "pool:0"}, "reduce must be"),
        ({"reduce": "project"}, "reduce must be"),
        ({"reduce": "my net.py:summed"}, "must keep the samples on axis 0"),
        ({"stats": "median"}, "stats must be"),
        ({"hook": "weight_gradient", "modes": {"no_grad": True}}, "needs gradients"),
    ],
)
def test_what_cannot_work_is_refused(record, net, monkeypatch, tmp_path, keys, said):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(hookrun.BadInput, match=said):
        record(Reader(), TEXTS, layers="tap", **keys)


def test_an_edited_or_untrusted_reduction_is_noticed(net, hookrun_cli, tmp_path):
    job = ["model=lstm", "dataset.limit=2", "hook=forward", "reduce=my net.py:spread", "output=a.h5"]
    assert hookrun_cli(*job).status == 0
    assert "reduce=my net.py:spread, which could run code" in hookrun_cli("verify", "a.h5").err
    (tmp_path / "my net.py").write_text(NET.replace("- tensor.amin", "+ tensor.amin"))
    assert "the function of `reduce` differs" in hookrun_cli(*job).err


def test_weight_gradients_of_reused_tied_and_frozen_parameters(record, snapshot):
    model, layers = Reader(), ["embed", "mix", "head", "spare", "tap"]
    before = snapshot(model)
    whole, norm = record(model, TEXTS, layers=layers, hook="weight_gradient", sweep={"reduce": ["none", "norm"]})
    assert snapshot(model) == before
    model.requires_grad_(True)
    for index, length in enumerate(LENGTHS):
        model.zero_grad()
        model(TEXTS["input_ids"][index, None, :length], MASK[index, None, :length]).max().backward()
        for layer, name in (("embed", "weight"), ("mix", "weight"), ("mix", "bias"), ("head", "weight")):
            truth = model.get_parameter(f"{layer}.{name}").grad
            np.testing.assert_allclose(whole[layer][f"weight_gradient.{name}"][index], truth, atol=1e-6)
            assert norm[layer][f"weight_gradient.{name}"][index] == pytest.approx(float(truth.norm()), rel=1e-5)
    skipped = {row.layer: row.cause for row in whole.rows if row.status == "skipped"}
    assert skipped == {"spare": "unused_parameter", "tap": "no_parameters"}


def test_weight_gradients_within_a_batch_that_couples_its_samples(record):
    model, x = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 3)), torch.randn(4, 4)
    results = record(model, x, layers="0", hook="weight_gradient", target=1, modes={"eval": False}, batch_size=4)
    truth = [torch.autograd.grad(model(x)[row, 1], model[0].weight)[0] for row in range(4)]
    np.testing.assert_allclose(results["0"]["weight_gradient.weight"], torch.stack(truth), atol=1e-5)
    assert "samples_coupled" in results.rows[0].cause


def test_previews_are_spread_over_the_dataset(record, tmp_path):
    from PIL import Image

    (tmp_path / "photos").mkdir()
    for number in range(31):
        Image.new("RGB", (12, 12), (8 * number, 0, 0)).save(tmp_path / "photos" / f"{number:02}.png")
    keys = {"layers": "0", "hook": "forward", "preprocess": {"size": 12}, "batch_size": 4}
    previews = record(nn.Sequential(nn.Conv2d(3, 1, 3)), tmp_path / "photos", **keys).run().previews
    assert previews.row[:].tolist() == list(range(0, 31, 2))
    assert previews.image[:, 0, 0, 0].tolist() == list(range(0, 248, 16))
