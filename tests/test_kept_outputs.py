"""Outputs that go on by a second way: a hook, an attribute or another stream. The truth is written without hooks."""

import pytest
import torch
from hook_cases import Block
from references import assert_close, pictures, row, seeded
from torch import nn

import hookrun


def finish(model, kept, returned):
    return model.head(torch.cat([kept.square().mean((2, 3)), model.after(returned).mean((2, 3))], 1))


def keep_in_attribute(layer, x):
    layer.kept = layer.conv(x).tanh()
    return layer.kept


def network(way):
    """`layer` gives tanh(conv(x)), which the head gets both as it is returned and as it was kept."""
    kept = {}

    def keep(module, given, output):
        kept["output"] = output * 1 if way == "hook that computes" else output

    def flow(m, x):
        if way == "hook added at the first call" and not getattr(m, "is_hooked", False):
            m.is_hooked = bool(m.layer.register_forward_hook(keep))
        returned = m.layer(x)
        return finish(m, m.layer.kept if way == "attribute" else kept["output"], returned)

    def parts():
        within = keep_in_attribute if way == "attribute" else lambda m, x: m.tanh(m.conv(x))
        layer = Block(within, conv=nn.Conv2d(3, 4, 4, 4), tanh=nn.Tanh())
        return {"layer": layer, "after": nn.Conv2d(4, 4, 3), "head": nn.Linear(8, 3)}

    model = seeded(lambda: Block(flow, **parts()))
    if way in ("hook", "hook that computes", "hook within"):
        (model.layer.tanh if way == "hook within" else model.layer).register_forward_hook(keep)
    return model


@pytest.mark.parametrize(
    "way", ["hook", "hook that computes", "hook added at the first call", "hook within", "attribute"]
)
def test_gradients_and_edits_reach_a_kept_output(record, way):
    model, x = network(way), pictures(5)
    output = model.layer.conv(x).tanh()
    [gradient] = torch.autograd.grad(finish(model, output, output)[:, 1].sum(), output)
    results = record(model, x, layers="layer", target=1, batch_size=2, strict=True)
    assert_close(results["layer"].gradient, gradient)
    assert "recomputed" not in row(results, "layer", "gradient").cause
    zeroed = output.index_fill(1, torch.tensor(3), 0)
    edited = record(model, x, hook="none", target=1, edit={"kind": "zero", "layer": "layer", "unit": 3}, batch_size=2)
    assert_close(edited.samples["target"], finish(model, zeroed, zeroed)[:, 1])
    assert "recomputed" not in row(edited, "layer", "edit").cause
    with hookrun.capture(model, "layer") as trace:
        model(x)[:, 1].sum().backward()
    assert_close(trace["layer"].gradient, gradient)


@pytest.mark.parametrize("called_before", [False, True])
def test_hidden_states_that_transformers_collects(record, called_before):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "image_size": 32, "patch_size": 8}
    config = transformers.ViTConfig(num_hidden_layers=3, initializer_range=0.3, **sizes)

    def flow(m, x):
        return m.head(m.picked(m.vit(x, output_hidden_states=True).hidden_states[2]).mean(1))

    model = seeded(lambda: Block(flow, vit=transformers.ViTModel(config), picked=nn.Identity(), head=nn.Linear(8, 3)))
    [(name, blocks)] = [named for named in model.named_modules() if isinstance(named[1], nn.ModuleList)]
    x = pictures(5)
    states = blocks[1](blocks[0](model.vit.embeddings(x)))
    [gradient] = torch.autograd.grad(model.head(states.mean(1))[:, 1].sum(), states)
    if called_before:
        model(x)
    results = record(model, x, layers=["picked", f"{name}.1"], target=1, batch_size=2, strict=True)
    assert_close(results["picked"].activation, states)
    assert_close(results[f"{name}.1"].gradient, gradient)


def test_the_lens_reads_both_streams_of_a_block(record):
    def flow(m, x, depth=2):
        streams = x, torch.zeros_like(x)
        for block in m.blocks[:depth]:
            streams = block(*streams)
        return m.head(sum(streams))

    def block():
        return Block(lambda m, hidden, rest: (m.mix(hidden + rest).tanh(), hidden + rest), mix=nn.Linear(6, 6))

    model = seeded(lambda: Block(flow, blocks=nn.ModuleList([block(), block()]), head=nn.Linear(6, 3)))
    x = pictures(4).flatten(1)[:, :6]
    results = record(model, x, layers="blocks.0", hook="none", target=1, lens=True)
    assert_close(results["blocks.0"]["lens"], flow(model, x, depth=1)[:, 1])
