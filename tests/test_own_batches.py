"""Batches that the user's `collate_fn` makes, and tensors inside plain objects, against autograd on each alone."""

from types import SimpleNamespace

import pytest
import torch
from captum import attr
from torch import nn
from torch.utils.data import DataLoader


def assert_close(stored, true):
    torch.testing.assert_close(torch.as_tensor(stored), true.detach(), rtol=1e-4, atol=1e-6)


def join(graphs):
    starts = torch.tensor([0, *(len(x) for x, *_ in graphs)]).cumsum(0)
    return SimpleNamespace(
        x=torch.cat([x for x, *_ in graphs]),
        edges=torch.cat([edges + start for (_, edges, _), start in zip(graphs, starts, strict=False)], 1),
        owner=torch.cat([torch.full((len(x),), number) for number, (x, *_) in enumerate(graphs)]),
        y=torch.tensor([y for *_, y in graphs]),
    )


class OfParts(nn.Module):
    def __init__(self):
        super().__init__()
        self.node, self.head = nn.Linear(4, 8), nn.Linear(8, 3)

    def forward(self, x, edges, owner):
        return self.after(self.node(x), edges, owner)

    def after(self, h, edges, owner):
        h = h.index_add(0, edges[1], h[edges[0]]).tanh()
        return self.head(h.new_zeros(int(owner.max()) + 1, 8).index_add(0, owner, h))


class OfObject(OfParts):
    def forward(self, graph):
        graph.x = self.node(graph.x)
        return self.after(graph.x, graph.edges, graph.owner)


@pytest.mark.parametrize(
    ("kind", "collate", "sizes"),
    [
        (OfObject, join, (5, 1, 7, 5)),
        (OfParts, join, (1, 4, 3)),
        (OfParts, lambda graphs: vars(join(graphs)), (3, 1, 2)),
    ],
)
def test_graphs(record, kind, collate, sizes):
    model, graphs = kind(), [(torch.randn(n, 4), torch.randint(n, (2, 2 * n)), n % 3) for n in sizes]
    keys = {"attribution": "integrated_gradients", "attribution_options": {"integrated_gradients": {"steps": 3}}}
    results = record(model, DataLoader(graphs, 2, collate_fn=collate), layers="node", target="label", **keys)
    for row, (x, edges, y) in enumerate(graphs):
        h, owner = model.node(x), torch.zeros(len(x), dtype=torch.long)
        assert_close(results["node"].activation.row(row), h)
        assert_close(results["node"].gradient.row(row), torch.autograd.grad(model.after(h, edges, owner)[0, y], h)[0])
        alone = attr.IntegratedGradients(lambda x, *rest: model.after(model.node(x[0]), edges, owner))  # noqa: B023
        true = alone.attribute(x[None], target=y, n_steps=3, internal_batch_size=1)[0]
        assert_close(results.attributions["integrated_gradients"].row(row), true)


class OfList(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(1, 2, 3)

    def forward(self, pictures):
        assert isinstance(pictures, list)
        return torch.cat([self.conv(picture[None]).mean((2, 3)) for picture in pictures])


def test_a_list_of_pictures(record):
    model, items = OfList(), [(torch.randn(1, 5 + n, 6), torch.tensor(n % 2)) for n in range(3)]
    loader = DataLoader(items, 2, collate_fn=lambda items: tuple(map(list, zip(*items, strict=True))))
    results = record(model, loader, layers="conv")
    assert results.samples["label"][:].tolist() == [0, 1, 0]
    for row, (picture, _) in enumerate(items):
        assert_close(results["conv"].activation.row(row), model.conv(picture))


def test_a_batch_with_time_first(record):
    model, series = nn.GRU(3, 4), [torch.randn(n, 3) for n in (5, 2, 4)]
    results = record(
        model, DataLoader(series, 2, collate_fn=nn.utils.rnn.pad_sequence), layers="@model", hook="forward"
    )
    for row, steps in enumerate(series):
        assert_close(results["@model"]["activation.0"].row(row), model(steps)[0])


def test_tensors_inside_a_plain_object(record):
    class Sparse(nn.Linear):
        def forward(self, cloud):
            made = SimpleNamespace(features=super().forward(cloud.features), source=self)
            made.itself = made
            return made

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv, self.head = Sparse(4, 4), nn.Linear(4, 3)

        def forward(self, x):
            return self.head(self.conv(SimpleNamespace(features=x)).features.tanh().mean(1))

    model, x = Net(), torch.randn(5, 6, 4)
    a, layer = model.conv(SimpleNamespace(features=x)).features, record(model, x, layers="conv")["conv"]
    assert set(layer) == {"activation", "gradient", "activation.features", "gradient.features"}
    assert_close(layer.activation[:], a)
    assert_close(layer.gradient[:], torch.autograd.grad(model.head(a.tanh().mean(1)).amax(1).sum(), a)[0])
