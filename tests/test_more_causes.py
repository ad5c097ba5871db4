"""Ways to fail that hook_cases.py does not show, and what only turns up after the dry runs."""

import numpy as np
import pytest
import torch
from hook_cases import Block, Net, call_layer, inputs, linear, split_heads
from hook_truth import truth
from references import assert_close, plain_hook, row, seeded, vit
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import hookrun


def assert_true(results, build, x, layer="layer", kinds=("activation", "gradient")):
    [[pair, *_]] = truth(build, layer, x)
    for kind, true in zip(("activation", "gradient"), pair, strict=True):
        if kind in kinds:
            np.testing.assert_allclose(results[layer][kind][...].reshape(len(x), -1), true, rtol=1e-4, atol=1e-5)


def net(flow, **parts):
    return lambda: seeded(lambda: Net(flow, **{name: make() for name, make in {"layer": linear, **parts}.items()}))


def sorted_by_value(m, h):
    order = h[:, 0, 0].argsort()
    return m.layer(h[order])[order.argsort()]


def edits_saved_tensor(m, h):
    out = m.layer(h).sigmoid()
    out *= 2
    return out


def logs_through_numpy(m, h):
    out = m.layer(h)
    out.numpy().mean()
    return out


def needs_a_graph(m, h):
    h.register_hook(lambda gradient: None)
    return m.layer(h)


def takes_one_sample(m, h):
    return m.layer(h.view(1, 4, 6))


def squeezes(m, h):
    return m.layer(h.squeeze()).reshape(h.shape)


@pytest.mark.parametrize(
    ("flow", "cause"),
    [
        (sorted_by_value, "batch_axis"),
        (edits_saved_tensor, "backward_fails"),
        (takes_one_sample, ""),
        (squeezes, ""),
    ],
)
def test_repaired(record, flow, cause):
    results = record(net(flow)(), inputs(7), layers=["layer"], batch_size=3)
    assert (row(results, "layer", "gradient").status, row(results, "layer", "gradient").cause) == ("fired", cause)
    assert_true(results, net(flow), inputs(7))


@pytest.mark.parametrize("hook", ["tensor", "forward"])
@pytest.mark.parametrize("flow", [logs_through_numpy, needs_a_graph])
def test_a_model_that_runs_only_with_a_graph_or_only_without(record, flow, hook):
    results = record(net(flow)(), inputs(), layers=["layer"], hook=hook)
    assert {(row.status, row.cause) for row in results.rows} == {("fired", "")}
    assert_true(results, net(call_layer), inputs(), kinds=[row.tensor for row in results.rows])


def test_a_packed_sequence_is_padded_in_the_samples_order(record):
    def lengths(h):
        return 2 + (h[:, 0, 0] > 0) + (h[:, 1, 0] > 0)

    def flow(m, h):
        packed = pack_padded_sequence(h, lengths(h), batch_first=True, enforce_sorted=False)
        return pad_packed_sequence(m.layer(packed)[0], batch_first=True, total_length=4)[0]

    model = net(flow, layer=lambda: nn.GRU(6, 6, batch_first=True))()
    results = record(model, inputs(8), layers=["layer"])
    h = model.stem(inputs(8)).flatten(2).mT
    real = (torch.arange(4) < lengths(h)[:, None])[..., None]
    dense = (model.layer(h)[0] * real).detach().requires_grad_()
    model.head(dense.flatten(1).tanh()).amax(1).sum().backward()
    assert "nested_tensor" in row(results, "layer", "activation.0").cause
    assert_close(results["layer"].activation, dense)
    assert_close(results["layer"].gradient, dense.grad * real)
    assert results["layer"]["activation.0_shape"][:, 0].tolist() == lengths(h).tolist()


def test_one_of_two_ways_is_cut(record):
    def flow(m, h):
        out = m.layer(h)
        return out + out.sin().detach()

    results = record(net(flow)(), inputs(), layers=["layer"])
    gradient = row(results, "layer", "gradient")
    assert (gradient.status, gradient.cause) == ("fired", "detached")
    assert f"{__file__}:{flow.__code__.co_firstlineno + 2}" in gradient.detail
    assert_close(results["layer"].gradient, plain_hook(net(flow)(), "layer", inputs())[1])
    assert_true(record(net(flow)(), inputs(), layers=["layer"], modes={"force_grad": True}), net(flow), inputs())


def test_a_detach_that_only_feeds_a_statistic_is_no_cause_and_is_undone(record, snapshot):
    def flow(m, h):
        out = m.layer(h)
        with torch.no_grad():
            m.norm.running_mean.add_(out.detach().mean())
        m.last = out.mean().item()
        return out

    model = net(flow, norm=lambda: nn.BatchNorm1d(1))()
    before = snapshot(model)
    for force in (False, True):
        assert {row.cause for row in record(model, inputs(), layers=["layer"], modes={"force_grad": force}).rows} == {
            ""
        }
    assert snapshot(model) == before


class NoBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.sin()


def test_a_backward_that_raises_spares_the_layers_above_it(record):
    build = net(lambda m, h: m.layer(NoBackward.apply(m.below(h))), below=linear)
    results = record(build(), inputs(), layers=["below", "layer"])
    assert [(row.status, row.cause) for row in results.rows[:2]] == [("fired", ""), ("skipped", "backward_fails")]
    assert_true(results, build, inputs())


@pytest.mark.parametrize("kind", ["tensor", "module"])
def test_a_foreign_hook_on_the_way_of_the_gradient_is_named(record, kind):
    def halve(*arguments):
        return arguments[0] / 2 if kind == "tensor" else (arguments[1][0] / 2,)

    def flow(m, h):
        out = m.middle(m.layer(h))
        if kind == "tensor" and out.requires_grad:
            out.register_hook(halve)
        return m.above(out)

    model = net(flow, middle=linear, above=linear)()
    if kind == "module":
        model.middle.register_full_backward_hook(halve)
    model.above.register_forward_hook(lambda *_: None)
    results = record(model, inputs(), layers=["layer", "above"])
    assert [row.cause for row in results.rows] == ["", "foreign_hook", "", ""]
    assert "halve" in row(results, "layer", "gradient").detail
    assert_close(results["layer"].gradient, plain_hook(model, "layer", inputs())[1])


def test_a_fused_kernel_with_no_other_branch_names_the_attention_hook(record):
    attend = lambda m, h: F.scaled_dot_product_attention(*split_heads(m.qkv(h)))  # noqa: E731
    build = net(call_layer, layer=lambda: Block(attend, qkv=nn.Linear(6, 18), drop=nn.Dropout(), gated=False))
    skipped = row(record(build(), inputs(), layers=["layer.drop"]), "layer.drop", "activation")
    assert (skipped.status, skipped.cause, skipped.fix) == (
        "skipped",
        "fused_attention",
        "layers=[layer] hook=attention",
    )
    assert record(build(), inputs(), layers=["layer"], hook="attention")["layer"].attention.shape == (5, 2, 4, 4)


def test_a_switch_that_changes_the_result_is_not_a_repair(record):
    def attend(m, h):
        q, k, v = split_heads(m.qkv(h))
        return F.scaled_dot_product_attention(q, k, v) if m.fused_attn else m.drop((q @ k.mT).sigmoid()) @ v

    build = net(call_layer, layer=lambda: Block(attend, qkv=nn.Linear(6, 18), drop=nn.Dropout(), fused_attn=True))
    assert {row.status for row in record(build(), inputs(), layers=["layer.drop"]).rows} == {"skipped"}


def test_a_repair_that_moves_the_output_says_so(record):
    def flow(m, h):
        return m.layer(h, src_key_padding_mask=(torch.arange(4) > 1).expand(len(h), 4))  # the padding is then used

    encoder = lambda: nn.TransformerEncoder(nn.TransformerEncoderLayer(6, 2, 8, batch_first=True), 1)  # noqa: E731
    model = net(flow, layer=encoder)()
    moved = record(model, inputs(), layers=["layer.layers.0"], hook="forward").rows[0]
    assert "output_moved" in moved.cause
    as_it_came = record(model, inputs(), layers=["layer.layers.0"], hook="forward", modes={"fast_path": True}).rows[0]
    assert (moved.fix, as_it_came.cause) == ("modes.fast_path=true", "nested_tensor")


def test_the_gradient_through_a_layer_that_returns_a_view_the_model_writes_to(record):
    def flow(m, h):
        m.layer(h).mul_(3)
        return h

    build = net(flow, layer=lambda: Block(lambda m, h: h[:, :2]))
    results = record(build(), inputs(), layers=["layer"], hook="full_backward")
    assert_true(results, build, inputs(), kinds=["gradient"])
    assert_close(results["layer"].input_gradient, np.pad(results["layer"].gradient, [(0, 0), (0, 2), (0, 0)]))


@pytest.mark.parametrize(
    "build",
    [
        lambda: vit(num_classes=0),
        lambda: nn.Sequential(
            *list(vit().children())[:1], nn.LayerNorm(24), nn.AdaptiveAvgPool2d((1, 24)), nn.Flatten()
        ),
    ],
)
def test_an_embedding_is_not_logits(record, build):
    x = torch.cat([inputs().repeat(1, 1, 4, 4)])
    assert [row.cause for row in record(build(), x, layers=["type:Conv2d"]).rows] == ["", "no_target"]


def test_a_value_that_is_not_finite_is_flagged(record):
    x = inputs(6)
    x[4, 0, 0, 0] = torch.nan
    assert row(record(net(call_layer)(), x, layers=["layer"]), "layer", "activation").cause == "not_finite"


def test_a_model_that_keeps_state_starts_each_batch_as_it_came(record):
    def flow(m, h):
        m.passes += 1
        return m.layer(h * m.passes)

    results = record(net(flow, passes=int)(), inputs(), layers=["layer"], batch_size=2)
    assert results.rows[0].cause == "stateful"
    assert_true(results, net(call_layer), inputs())


def late(x):
    """Nine samples, of which only the seventh is unlike those that the dry runs see."""
    x = x.clamp(-2, 2)
    x[6] *= 50
    return x


def is_odd(h):
    return h.flatten(1).abs().amax(1) > 10


def late_routing(m, h):
    odd = is_odd(h).nonzero()[:, 0]
    return h.index_add(0, odd, m.layer(h[odd]) / 50) / (1 + 49 * is_odd(h)[:, None, None]) if len(odd) else h


def late_order(m, h):
    order = torch.tensor(sorted(range(len(h)), key=lambda index: not is_odd(h)[index]))
    return m.layer(h[order] / 50)[order.argsort()]


def late_size(m, h):
    return (
        torch.stack([row + m.layer(row[: 2 + int(odd)] / 50).sum() for row, odd in zip(h, is_odd(h), strict=True)]) / 50
    )


@pytest.mark.parametrize("hook", ["tensor", "forward"])
@pytest.mark.parametrize(
    ("flow", "cause"), [(late_routing, "data_dependent"), (late_order, "batch_axis"), (late_size, "ragged")]
)
def test_what_the_dry_runs_did_not_foresee(record, flow, cause, hook):
    x = late(inputs(9))
    results = record(net(flow)(), x, layers=["layer"], hook=hook, batch_size=4)
    assert all(cause in row.cause for row in results.rows), results.rows
    assert_true(results, net(flow), x, kinds=[row.tensor for row in results.rows])


def test_a_late_extra_call_is_not_lost_to_the_early_stop(record):
    def flow(m, h):
        return m.layer(m.layer(h)) if is_odd(h).any() else m.layer(h)

    results = record(net(flow)(), late(inputs(9)), layers=["layer"], hook="forward", batch_size=4)
    assert [(row.layer, row.status, row.samples_fired) for row in results.rows] == [
        ("layer@0", "fired", 9),
        ("layer@1", "partial", 1),
    ]


def test_a_model_that_raises_names_the_sample_and_is_left_as_it_was(tmp_path, snapshot):
    def flow(m, h):
        if is_odd(h).any():
            raise ArithmeticError("too large")
        return m.layer(h)

    model = net(flow)().train()
    before = snapshot(model)
    with pytest.raises(hookrun.RunFailed, match=r"sample '6'.*too large"):
        hookrun.run(model, late(inputs(9)), layers=["**"], precision="float64", output=tmp_path / "out.h5")
    assert snapshot(model) == before
    assert not (tmp_path / "out.h5").exists()


def test_out_of_memory_halves_the_batch(record, caplog):
    def flow(m, h):
        if len(h) > 5:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return m.layer(h)

    results = record(net(flow)(), inputs(20), layers=["layer"], batch_size=16)
    assert "going on with 4" in caplog.text
    assert_true(results, net(call_layer), inputs(20))


def frame_by_frame(m, h):
    return torch.stack(m.layer(torch.cat(h.unbind(1))).chunk(4), 1)


def learnt_queries(m, h):
    queries = m.layer(m.stem.bias.expand(4, len(h), 6).flatten(0, 1) + torch.arange(6))
    return h * queries.unflatten(0, (4, -1)).transpose(0, 1)


@pytest.mark.parametrize("flow", [frame_by_frame, learnt_queries])
def test_rows_that_look_alike_do_not_hide_their_order(record, flow):
    x = torch.cat([torch.zeros(7, 3, 8, 8), inputs()])
    assert_true(record(net(flow)(), x, layers=["layer"]), net(flow), x)


@pytest.mark.parametrize("tokens_after", [False, True])
@pytest.mark.parametrize("before", ["plain", "tokens", "channels_last"])
def test_batch_norm_beside_tokens_in_a_batch_of_one(record, before, tokens_after):
    def flow(m, h):
        grid = m.layer(h).transpose(1, 2).reshape(-1, 6, 2, 2)
        if before != "tokens":
            grid = grid.clone(memory_format=torch.contiguous_format if before == "plain" else torch.channels_last)
        grid = m.norm(grid)
        return m.mix(grid.flatten(2).transpose(1, 2)) if tokens_after else grid.contiguous()

    def norm():
        module = nn.BatchNorm2d(6)
        module.weight.data = torch.arange(1.0, 7.0) / 4
        return module

    build = net(flow, norm=norm, mix=linear)
    assert_true(record(build(), inputs(3), layers=["layer"], batch_size=1), build, inputs(3))


def test_a_saved_tensor_that_only_later_samples_overwrite(record):
    def flow(m, x):
        gate = m.layer(x).sigmoid()
        return m.head(gate.mul_(2) if x.shape[1] == 3 else gate * 2).sum(1)

    model = seeded(lambda: Block(flow, layer=nn.Linear(4, 4), head=nn.Linear(4, 3)))
    samples = [torch.randn(8 if index < 6 else 3, 4) for index in range(8)]
    results = record(model, samples, layers=["layer"], target=0)
    assert "backward_fails" in row(results, "layer", "gradient").cause
    assert "copy_saved" not in results.provenance["repairs"]  # which the dry runs would have set
    for index, x in enumerate(samples):
        gate = model.layer(x).sigmoid()
        assert_close(results["layer"].gradient.row(index), 2 * model.head.weight[0] * gate * (1 - gate))
