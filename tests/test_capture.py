"""`hookrun.capture` and `hookrun.find_hooks`, in the user's own code."""

import copy
from functools import partial

import numpy as np
import pytest
import torch
from hook_cases import CASES, inputs
from references import assert_close, pictures, plain_hook, resnet, vit
from torch import nn

import hookrun
from hookrun.models import puzzles

NEEDS_SAMPLES_ALONE = ("data_dependent", "no_batch_axis", "ragged", "samples_coupled", "random")


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if case.cause != "no_target"])
def test_same_values_and_causes_as_a_run(name, record):
    case = CASES[name]
    model, results = case.build(), record(case.build(), inputs(), layers=[case.layer], hook=case.hook)
    with hookrun.capture(model, case.layer, hook=case.hook) as trace:
        model(inputs()).amax(1).sum().backward()
    assert [(row.layer, row.tensor, row.cause) for row in trace.rows] == [
        (r.layer, r.tensor, r.cause) for r in results.rows
    ]
    for row in results.rows if case.cause not in NEEDS_SAMPLES_ALONE else ():
        if row.status == "fired":
            np.testing.assert_allclose(
                trace[row.layer][row.tensor], results[row.layer][row.tensor], rtol=1e-4, atol=1e-5
            )
        else:
            with pytest.raises(KeyError, match=row.cause):
                trace[row.layer][row.tensor]


@pytest.mark.parametrize(
    ("build", "layers", "hook"),
    [
        (partial(resnet, (32, 32)), ["bn1", "act1", "layer2.*"], "tensor"),
        (partial(vit, drop_rate=0.2, proj_drop_rate=0.2), ["blocks.*.attn"], ["tensor", "attention"]),
    ],
)
def test_training_is_bit_for_bit_as_it_would_have_been(build, layers, hook):
    def train(model):
        torch.manual_seed(0)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        for step in range(3):
            optimizer.zero_grad()
            model(pictures(seed=step)).logsumexp(1).mean().backward()
            optimizer.step()
        return [*model.state_dict().values(), *(parameter.grad for parameter in model.parameters())]

    model = build().train()
    untouched = train(copy.deepcopy(model))
    with hookrun.capture(model, layers, hook=hook) as trace:
        traced = train(model)
    assert all(map(torch.equal, traced, untouched))
    assert {row["status"] for row in trace.report} == {"fired"}


def test_the_trace_holds_the_latest_pass_and_waits_for_backward():
    model = vit()
    with hookrun.capture(model, ["blocks.*.attn"]) as trace:
        with pytest.raises(KeyError, match="never_called"):
            trace["blocks.0.attn"].activation  # noqa: B018
        model(pictures(seed=5))
        loss = model(pictures(3)).amax(1).sum()
        with pytest.raises(KeyError, match="backward"):
            trace["blocks.1.attn"].gradient  # noqa: B018
    loss.backward()
    assert list(trace) == ["blocks.0.attn", "blocks.1.attn", "blocks.2.attn"]
    assert_close(trace["blocks.1.attn"].gradient, plain_hook(model, "blocks.1.attn", pictures(3))[1])


@pytest.mark.parametrize("graph_off", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize(
    "call",
    [
        lambda model, x: model.forward_head(model.forward_features(x)),
        lambda model, x: model.forward(x),
        lambda model, x: model.blocks(model._pos_embed(model.patch_embed(x))),
    ],
)
def test_calls_that_go_around_the_model(call, graph_off):
    model, layer = vit(), "blocks.1.attn.attn_drop"
    with hookrun.capture(model, layer) as trace, graph_off():
        call(model, pictures())
    assert [(row.status, row.cause) for row in trace.rows] == [("fired", "fused_attention"), ("skipped", "no_grad")]
    model.blocks[1].attn.fused_attn = False
    assert_close(trace[layer].activation, plain_hook(model, layer, pictures())[0])


def test_nothing_is_left_after_an_exception(snapshot):
    model = vit()
    before = snapshot(model)
    with pytest.raises(AssertionError), hookrun.capture(model, "**", hook=["tensor", "attention"]):
        model(pictures())
        model(pictures(size=(8, 8)))
    assert snapshot(model) == before


def test_find_hooks(snapshot):
    model = puzzles.Hooked()
    model.head.register_full_backward_hook(partial(print, end=""))
    with nn.modules.module.register_module_forward_pre_hook(lambda *_: None):
        before = snapshot(model)
        static, everything = hookrun.find_hooks(model), hookrun.find_hooks(model, pictures())
        assert snapshot(model) == before
    assert [hook[:4] for hook in everything] == [
        ("forward_pre", "global", "every module", "test_find_hooks.<locals>.<lambda>"),
        ("forward", "module", "features", "_double"),
        ("full_backward", "module", "head", "print"),
        ("tensor", "parameter", "head.weight", "_clip"),
        ("tensor", "tensor", "@model", "_reverse"),
    ]
    assert static == everything[:-1]
    with open(everything[-1].file) as source:
        lines = source.readlines()
    assert "pooled.register_hook(_reverse)" in lines[everything[-1].line - 1]
    assert lines[everything[1].line - 1].startswith("def _double")
