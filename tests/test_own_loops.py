"""`hookrun.capture` in loops as people write them. The truth is `retain_grad` on a copy of the model."""

import copy
import io
import random
from functools import partial

import numpy as np
import pytest
import torch
from hook_cases import Block
from references import assert_close, seeded
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence
from torch.utils.checkpoint import checkpoint, checkpoint_sequential

import hookrun
from hookrun.capturing import restore


def draw(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(1))


def small():
    return seeded(lambda: nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 2)))


def tiny_gpt2():
    transformers = pytest.importorskip("transformers")
    settings = transformers.GPT2Config(vocab_size=30, n_embd=8, n_layer=1, n_head=2, eos_token_id=None, bos_token_id=0)
    return seeded(lambda: transformers.GPT2LMHeadModel(settings))


class Flow(nn.Module):
    """A model whose `forward` takes any arguments."""

    def __init__(self, flow, **parts):
        super().__init__()
        self.flow = flow
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, *args, **kwargs):
        return self.flow(self, *args, **kwargs)


def retained(model, layer, step):
    """The layer's first output and its gradient, after `step` on a copy of the model."""
    model, kept = copy.deepcopy(model), []

    def keep(module, args, output):
        kept.append(output[0] if isinstance(output, tuple) else output)
        kept[-1].retain_grad()

    model.get_submodule(layer).register_forward_hook(keep)
    step(model)
    return kept[0].detach(), kept[0].grad


def causes(trace):
    return {cause for row in trace.rows for cause in row.cause.split(",")} - {""}


def running_mean(m, x):
    h = m.a(x)
    m.book.data.mul_(0.9).add_(h.detach().mean(0))
    return m.b(h + m.book)


def first_batch_scale(m, x):
    h = m.a(x)
    if m.fresh:
        m.book.data.div_(h.detach().abs().mean(0))
        m.fresh = False
    return m.b(h * m.book)


def counted(m, x):
    m.calls.add_(1)
    m.table[0] += 1
    return m.b(m.a(x) * m.calls * m.table[0])


STATEFUL = {
    "running mean": running_mean,
    "first batch": first_batch_scale,
    "plain attributes": counted,
    "torch generator": lambda m, x: m.b(m.a(x) + torch.randn(4, generator=m.torch_draws)).tanh(),
    "numpy generators": lambda m, x: m.b(m.a(x) * m.new_draws.normal() * m.old_draws.normal() * m.own_draws.random()),
}


def stateful(flow):
    model = seeded(lambda: Block(flow, a=nn.Linear(3, 4), b=nn.Linear(4, 2)))
    model.book, model.fresh, model.calls, model.table = nn.Parameter(torch.ones(4)), True, torch.zeros(()), np.ones(1)
    model.torch_draws, model.new_draws = torch.Generator().manual_seed(0), np.random.default_rng(0)
    model.old_draws, model.own_draws = np.random.RandomState(0), random.Random(0)
    return model


def outcome_of_a_step(model):
    output = model(draw(5, 3))
    output.sum().backward()
    return [output, *model.parameters(), model.a.weight.grad]


@pytest.mark.parametrize("name", STATEFUL)
def test_the_dry_runs_leave_nothing_in_a_model_that_changes_itself(name):
    untouched, model = outcome_of_a_step(stateful(STATEFUL[name])), stateful(STATEFUL[name])
    with hookrun.capture(model, "a") as trace:
        traced = outcome_of_a_step(model)
    assert all(map(torch.equal, traced, untouched))
    assert "output_moved" not in causes(trace)


@pytest.mark.parametrize("name", STATEFUL)
def test_nor_do_run_and_find_hooks(name, record):
    untouched, model = outcome_of_a_step(stateful(STATEFUL[name])), stateful(STATEFUL[name])
    record(model, draw(4, 3), layers="a")
    hookrun.find_hooks(model, draw(4, 3))
    assert all(map(torch.equal, outcome_of_a_step(model), untouched))


def test_a_write_to_a_parameter_too_large_to_copy_is_told(monkeypatch, caplog):
    monkeypatch.setattr(restore, "_BACKUP_BYTES", 0)
    hookrun.find_hooks(stateful(running_mean), draw(4, 3))
    assert [record.getMessage().split(",")[0] for record in caplog.records] == ["The model's forward writes to book"]


def twice(model):
    loss = model(draw(5, 3)).square().sum()
    loss.backward(retain_graph=True)
    (100 * loss).backward(inputs=list(model.parameters()))


STEPS = {
    "inputs": lambda model: model(draw(5, 3)).square().sum().backward(inputs=list(model.parameters())),
    "both": twice,
    "grad": lambda model: torch.autograd.grad(model(draw(5, 3)).square().sum(), list(model.parameters())),
    "checkpoint": lambda model: checkpoint(model, draw(5, 3), use_reentrant=False).square().sum().backward(),
    "sequential": lambda model: (
        checkpoint_sequential(model, 2, draw(5, 3), use_reentrant=False).square().sum().backward()
    ),
    "reentrant": lambda model: (
        checkpoint(model, draw(5, 3).requires_grad_(), use_reentrant=True).square().sum().backward()
    ),
}


@pytest.mark.parametrize("name", STEPS)
def test_each_way_to_go_backward(name):
    model = small()
    with hookrun.capture(model, "1") as trace:
        STEPS[name](model)
    activation, gradient = retained(small(), "1", STEPS["inputs"])
    assert_close(trace["1"].activation, activation)
    assert_close(trace["1"].gradient, gradient * (101 if name == "both" else 1))


def test_a_gradient_penalty_counts_only_with_its_loss():
    model, x = small(), draw(5, 3).requires_grad_()
    with hookrun.capture(model, "1") as trace:
        output = model(x)
        torch.autograd.grad(output.sum(), x, create_graph=True)
        output.square().sum().backward()
    assert_close(trace["1"].gradient, retained(small(), "1", STEPS["inputs"])[1])


def test_an_attention_map_gets_its_gradient_under_inputs():
    def gradient(**limit):
        with hookrun.capture(model, "self_attn", hook="attention") as trace:
            model(draw(2, 5, 8))[..., 0].sum().backward(**limit)
        return trace["self_attn"].attention_gradient

    model = seeded(lambda: nn.TransformerEncoderLayer(8, 2, 8, dropout=0, batch_first=True))
    assert gradient().any()
    assert_close(gradient(inputs=list(model.parameters())), gradient())


def test_a_missing_gradient_is_not_called_zero():
    flow = lambda m, x: m.b(m.a(x).detach() if m.cut else m.a(x))  # noqa: E731
    model = Flow(flow, a=nn.Linear(3, 4), b=nn.Linear(4, 2), cut=False)
    with hookrun.capture(model, "a") as trace:
        model(draw(5, 3)).sum().backward(inputs=[model.b.weight])
        assert "inputs= left it out" in trace.rows[1].detail
        model.cut = True
        model(draw(5, 3)).sum().backward()
    assert (trace.rows[1].status, trace.rows[1].cause) == ("skipped", "detached")


@pytest.mark.parametrize("wrap", [torch.mean, lambda y: y.mean(0)[:1], lambda y: {"loss": y.sum()}])
def test_a_model_that_returns_its_loss(wrap, record):
    model = Flow(lambda m, x: wrap(m.net(x)), net=small())

    def step(model):
        loss = model(draw(5, 3))
        (loss["loss"] if isinstance(loss, dict) else loss).sum().backward()

    _, gradient = retained(model, "net.1", step)
    with hookrun.capture(model, "net.1") as trace:
        step(model)
    assert_close(trace["net.1"].gradient, gradient)
    assert {row.status for row in record(model, draw(5, 3), layers="net.1", target="sum").rows} == {"fired"}


def test_a_copy_made_in_the_block_is_of_the_model_alone():
    model, saved = nn.Sequential(nn.utils.parametrizations.weight_norm(nn.Linear(3, 4)), nn.LSTM(4, 4)), io.BytesIO()
    with hookrun.capture(model, ["0", "1"]) as trace:
        copies = [copy.deepcopy(model)]
        torch.save(model[1], saved)
        copies[0](draw(2, 3))
        assert causes(trace) == {"never_called"}
        model(draw(2, 3))
    copies.append(torch.load(io.BytesIO(saved.getvalue()), weights_only=False))
    assert trace["0"].activation.shape == (2, 4)
    assert [vars(each).keys() for each in copies] == [vars(model).keys(), vars(model[1]).keys()]


def test_a_lazy_layer_draws_the_weights_that_it_would_have():
    def step(model):
        torch.manual_seed(3)
        model(draw(5, 3)).sum().backward()
        return model[0].weight

    model = nn.Sequential(nn.LazyLinear(4), nn.ReLU(inplace=True))
    with hookrun.capture(model, "0") as trace:
        weight = step(model)
    assert torch.equal(weight, step(nn.Sequential(nn.LazyLinear(4))))
    assert (trace["0"].activation.min() < 0, causes(trace)) == (True, {"overwritten"})


def recurrent(flow):
    return seeded(lambda: Flow(flow, rnn=nn.GRU(3, 5), head=nn.Linear(5, 2)))


@pytest.mark.parametrize(("steps", "samples"), [(7, 4), (4, 4), (3, 1)])
def test_time_major_input_with_a_first_state(steps, samples):
    model = recurrent(lambda m, x, state: m.head(m.rnn(x, state)[0][-1]))
    step = lambda model: model(draw(steps, samples, 3), draw(1, samples, 5)).square().sum().backward()  # noqa: E731
    activation, gradient = retained(model, "rnn", step)
    with hookrun.capture(model, "rnn", sample_axis=1) as trace:
        step(model)
    assert_close(trace["rnn"].activation, activation.transpose(0, 1))
    assert_close(trace["rnn"].gradient, gradient.transpose(0, 1))
    assert {row.samples for row in trace.rows} == {samples}
    assert "samples_coupled" not in causes(trace)


def test_without_sample_axis_the_row_names_it():
    model = recurrent(lambda m, x: m.head(m.rnn(x)[0]))
    with hookrun.capture(model, "head", hook="forward") as trace:
        model(draw(7, 4, 3))
    assert (trace.rows[0].cause, "sample_axis=" in trace.rows[0].fix) == ("samples_coupled", True)


def pack(x, lengths):
    return pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False)


@pytest.mark.parametrize("given", [(draw(4, 6, 3), [3, 6, 2, 5]), (pack(draw(4, 6, 3), [3, 6, 2, 5]),)])
def test_packed_sequences_and_lists_of_lengths(given):
    model = recurrent(lambda m, *given: m.head(m.rnn(pack(*given) if given[1:] else given[0])[1][0]))
    with hookrun.capture(model, ["rnn", "head"], hook="forward") as trace:
        output = model(*given)
    alone = [model.rnn(row[:length])[1] for row, length in zip(draw(4, 6, 3), [3, 6, 2, 5], strict=True)]
    assert_close(trace["rnn"]["activation.1"], torch.stack(alone).detach())
    assert torch.equal(trace["head"].activation, output)


def test_a_causal_mask_as_long_as_the_batch_is_not_cut():
    layer = seeded(lambda: nn.TransformerEncoderLayer(8, 2, 8, dropout=0))
    model = Flow(lambda m, x, mask: m.layer(x.transpose(0, 1), mask).mean(0), layer=layer)
    with hookrun.capture(model, "layer", hook="forward") as trace:
        for samples, steps in ((6, 6), (2, 9)):
            x, mask = draw(samples, steps, 8), nn.Transformer.generate_square_subsequent_mask(steps)
            model(x, mask)
            ours = trace["layer"].activation
            assert_close(ours, copy.deepcopy(layer)(x.transpose(0, 1), mask).transpose(0, 1).detach())


def test_arguments_that_cannot_be_cut_are_said_to_be_unchecked():
    model = Flow(lambda m, x: m.net(x.view(5, 3)), net=small())
    with hookrun.capture(model, "net.0", hook="forward") as trace:
        model(draw(5, 3))
    assert trace["net.0"].activation.shape == (5, 4)
    assert causes(trace) == {"unsplit"}


def test_a_call_that_fails_does_not_spoil_the_next():
    model = nn.Sequential(nn.Linear(3, 4), nn.ReLU(inplace=True))
    with hookrun.capture(model, "0", hook="forward") as trace:
        with pytest.raises(RuntimeError):
            model(draw(5, 2))
        model(draw(5, 3))
    assert causes(trace) == {"overwritten"}


def test_batch_norm_under_autocast_is_coupled_and_not_reordered():
    model = seeded(
        lambda: nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.Flatten(), nn.Linear(288, 2))
    ).train()
    with hookrun.capture(model, "1") as trace, torch.autocast("cpu"):
        model(draw(4, 3, 8, 8) + torch.arange(4.0).view(4, 1, 1, 1)).sum().backward()
    assert causes(trace) == {"samples_coupled"}
    assert model[0].weight.grad is not None


def test_padding_is_read_as_in_a_run(record):
    class Encoder(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.TransformerEncoderLayer(8, 2, 8, batch_first=True)

        def forward(self, x, src_key_padding_mask):
            return self.layer(x, src_key_padding_mask=src_key_padding_mask)[:, 0]

    model, x, padding = seeded(Encoder).eval(), draw(3, 5, 8), torch.arange(5) >= torch.tensor([[5], [2], [4]])
    stored = record(model, {"x": x, "src_key_padding_mask": padding}, layers="layer.linear1", hook="forward")
    with hookrun.capture(model, model.layer.linear1, hook="forward") as trace:
        model(x, padding)
    assert not trace["layer.linear1"].activation[padding].any()
    assert_close(stored["layer.linear1"].activation, trace["layer.linear1"].activation)


def test_a_step_of_generation_has_its_one_token():
    model, ids = tiny_gpt2(), torch.tensor([[1, 2, 3], [4, 5, 6]])
    options = {"attention_mask": torch.ones_like(ids), "max_new_tokens": 3, "do_sample": False, "pad_token_id": 0}
    with hookrun.capture(model, "transformer.ln_f", hook="forward") as trace:
        text = model.generate(ids, **options)
    assert torch.equal(text, model.generate(ids, **options))
    assert_close(trace["transformer.ln_f"].activation, model.transformer(text[:, :-1])[0][:, -1:].detach())


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"reduce": "mean"}, "not reduce. The other keys are for hookrun.run"),
        ({"fastpath": False}, "Did you mean fast_path"),
        ({"sample_axis": "1"}, "sample_axis must be"),
        ({"layers": nn.Tanh()}, "no part of the model"),
    ],
)
def test_bad_arguments(keys, message):
    with pytest.raises(hookrun.BadInput, match=message), hookrun.capture(small(), **{"layers": "0", **keys}):
        pass


def test_generate_still_sees_what_forward_takes():
    model, ids = tiny_gpt2(), torch.tensor([[1, 2, 3, 7], [0, 0, 5, 6]])
    options = {"max_new_tokens": 2, "pad_token_id": 0, "output_logits": True, "return_dict_in_generate": True}
    with hookrun.capture(model, "transformer.h.0", hook="forward"):
        traced = model.generate(ids, attention_mask=ids != 0, **options).logits
    assert all(map(torch.equal, traced, model.generate(ids, attention_mask=ids != 0, **options).logits))


@pytest.mark.parametrize("counts_padding", [True, False])
def test_a_loss_that_counts_the_padding_keeps_its_gradient(counts_padding):
    model, ids = tiny_gpt2(), torch.tensor([[1, 2, 3, 7, 8], [5, 6, 0, 0, 0]])
    labels = ids if counts_padding else ids.masked_fill(ids == 0, -100)
    step = lambda model: model(ids, attention_mask=ids != 0, labels=labels).loss.backward()  # noqa: E731
    _, gradient = retained(model, "transformer.h.0", step)
    with hookrun.capture(model, "transformer.h.0") as trace:
        step(model)
    assert_close(trace["transformer.h.0"].gradient, gradient)
    assert ("padding_counted" in causes(trace)) == counts_padding


def by_length(m, x, lengths):
    order = lengths.argsort(descending=True, stable=True)
    return m.b(m.a(x)[order])[order.argsort()]


def test_a_model_that_sorts_its_batch_is_flagged_though_the_first_lengths_tie():
    model = Flow(by_length, a=nn.Linear(3, 4), b=nn.Linear(4, 2))
    with hookrun.capture(model, ["a", "b"], hook="forward") as trace:
        model(draw(5, 3), torch.tensor([7, 7, 7, 3, 5]))
    assert [row.cause for row in trace.rows] == ["", "unsplit"]


def shuffling(m, x):
    order = torch.randperm(len(x))
    return m.b(m.drop(x)[order])[order.argsort()]


@pytest.mark.parametrize("seed", range(4))
def test_a_run_puts_shuffled_rows_in_order_or_says_that_it_cannot(record, seed):
    record = partial(record, device="cpu")  # whose orders at these seeds are known
    model = Flow(shuffling, drop=nn.Dropout(), b=nn.Linear(3, 2))
    results = record(model, draw(8, 3), layers="b", hook="forward", seed=seed)
    assert_close(results["b"].activation, model.b(draw(8, 3)).detach())
    assert (
        "unsplit"
        in record(model, draw(8, 3), layers="b", hook="forward", seed=seed, modes={"eval": False}).rows[0].cause
    )


@pytest.mark.filterwarnings("ignore:None of the inputs")
@pytest.mark.parametrize("reentrant", [True, False])
def test_a_checkpoint_that_holds_no_layer_asked_for_stays_on(reentrant):
    def step(model):
        model(draw(5, 3)).square().sum().backward()
        return model.block[0].weight.grad is None, model.block[1].running_mean.tolist(), model.head.weight.grad.tolist()

    flow = lambda m, x: m.head(checkpoint(m.block, x, use_reentrant=reentrant))  # noqa: E731
    model = Flow(flow, block=nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4)), head=nn.Linear(4, 2))
    untouched = step(copy.deepcopy(model))
    with hookrun.capture(model, "head") as trace:
        assert step(model) == untouched
    assert trace["head"].gradient.any()


def test_a_compiled_wrapper_around_the_model():
    model = small()
    compiled = torch.compile(model, backend="eager")
    compiled(draw(5, 3))
    with hookrun.capture(model, "1") as trace:
        STEPS["inputs"](compiled)
    assert_close(trace["1"].gradient, retained(small(), "1", STEPS["inputs"])[1])


def test_a_model_that_runs_at_neither_one_sample_nor_three():
    def flow(m, x):
        assert len(x) % 2 == 0
        return m.net(x)

    model = Flow(flow, net=nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Linear(4, 2)))
    step = lambda model: model(draw(8, 3)).square().sum().backward()  # noqa: E731
    _, gradient = retained(model, "net.1", step)
    with hookrun.capture(model, "net.1") as trace:
        step(model)
    assert_close(trace["net.1"].gradient, gradient)
    assert causes(trace) == {"samples_coupled"}


def test_torch_func_and_vectorised_jacobians_work_in_the_block(caplog):
    def jacobians(model):
        vectorised = torch.autograd.functional.jacobian(model, draw(2, 3), vectorize=True)
        return vectorised, torch.func.jacrev(model)(draw(2, 3)), torch.vmap(model)(draw(2, 3))

    model = small()
    with hookrun.capture(model, "1"):
        found = jacobians(model)
    assert all(map(torch.equal, found, jacobians(model)))
    assert caplog.text.count("torch.func") == 1


def test_two_calls_for_one_backward_pass():
    model = small()
    with hookrun.capture(model, "1") as trace:
        model(draw(5, 3)).sum().backward()
        model(draw(5, 3)).sum().backward()
        assert causes(trace) == set()
        (model(draw(5, 3)) - model(2 * draw(5, 3))).sum().backward()
    assert causes(trace) == {"reused"}
    with hookrun.capture(model, "1") as first:
        left = model(draw(5, 3))
    with hookrun.capture(model, "1") as second:
        right = model(draw(5, 3))
    (left - right).sum().backward()
    assert torch.equal(first["1"].gradient, -second["1"].gradient)


def test_the_users_own_hooks_collect_only_the_real_call():
    class Collector:
        def __init__(self):
            self.seen = []

        def __call__(self, module, args, output):
            self.seen.append(output)

    model, plain, by_name, given, collector = small(), [], {"0": []}, [], Collector()
    model[0].register_forward_hook(lambda module, args, output: plain.append(output))
    model[0].register_forward_hook(lambda module, args, output: by_name["0"].append(output))
    model[0].register_forward_pre_hook(partial(lambda into, module, args: into.append(args), given))
    model[0].register_forward_hook(collector)
    with hookrun.capture(model, "2"):
        model(draw(5, 3))
    assert [len(each) for each in (plain, by_name["0"], given, collector.seen)] == [1, 1, 1, 1]


def test_a_gradient_that_the_model_takes_for_itself_is_left_out():
    def flow(m, x):
        output = m.net(x.requires_grad_())
        torch.autograd.grad(output.sum(), x, retain_graph=True)
        return output

    model = Flow(flow, net=small())
    with hookrun.capture(model, "net.1") as trace:
        STEPS["inputs"](model)
    assert_close(trace["net.1"].gradient, retained(small(), "1", STEPS["inputs"])[1])
