"""Each private name of torch's that hookrun relies on still does what it did. A rename must fail here, and loudly."""

import functools
import platform
import re
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint

import hookrun
from hookrun.capturing import torch_private as private
from hookrun.capturing.forward import OperationTap, graph_nodes
from hookrun.capturing.frames import model_place, torch_files
from hookrun.errors import RunFailed


class Names(OperationTap):
    def __init__(self):
        super().__init__()
        self.files = {}

    def handle(self, name, function, args, kwargs):
        self.files[name] = torch_files()
        return function(*args, **kwargs)


def hook(*_):
    pass


def test_no_other_file_reaches_into_torch():
    private_use = re.compile(r"torch\._[^_]|torch\.ops\.|\._(version|base|is_view|buffers|\w*_hooks)\b|Backward\d?\"")
    files = [path for path in Path(hookrun.__file__).parent.rglob("*.py") if private_use.search(_foreign(path))]
    assert [path.name for path in files] == ["torch_private.py"]


def _foreign(path):
    return re.sub(r"self\._\w+", "", path.read_text("utf-8"))


def test_the_names_that_a_mode_sees():
    x = torch.ones(2, 3, 1)
    with Names() as seen:
        with torch.no_grad():
            private.version(x)
        nn.utils.rnn.pack_padded_sequence(x, [2, 3], batch_first=True, enforce_sorted=False)
    assert {private.SET_GRAD_ENABLED, private.VERSION, private.PACK_SEQUENCE} <= seen.files.keys()


def test_the_files_that_reorder_a_packed_batch():
    packed = nn.utils.rnn.pack_sequence([torch.ones(2, 1), torch.ones(3, 1)], enforce_sorted=False)
    with Names() as in_layer:
        nn.GRU(1, 1)(packed)
    with Names() as in_unpacking:
        nn.utils.rnn.pad_packed_sequence(packed)
    assert in_layer.files["index_select"] | in_unpacking.files["index_select"] >= private.RECURRENT_FILES


@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpoints_show_on_the_stack_and_can_be_bypassed(reentrant):
    calls = []

    def step(x):
        calls.append(torch_files())
        return x.sin().sin()

    checkpoint(step, torch.ones(1, requires_grad=True), use_reentrant=reentrant).backward()
    assert len(calls) == 2 and private.CHECKPOINT_FILE in calls[0]
    x = torch.zeros(1, requires_grad=True)
    with private.without_checkpoints():
        output = checkpoint(step, x, use_reentrant=reentrant)
    assert (torch.autograd.grad(output, x)[0].item(), len(calls)) == (1, 3)


def test_compiled_code_shows_on_the_stack_and_runs_eagerly():
    layer, files = nn.Sequential(nn.ReLU()), []
    compiled = torch.compile(layer, backend=lambda *_: pytest.fail("it was compiled"))
    layer[0].register_forward_hook(lambda *_: files.append(torch_files()))
    with private.running_eagerly():
        compiled(torch.ones(1))
    assert private.COMPILE_FILE in files[0]
    assert f"{private.COMPILED_PART}.0" in dict(compiled.named_modules())


def test_a_modules_call_goes_to_its_slot():
    layer = nn.ReLU()
    vars(layer)[private.CALL_SLOT] = lambda _: "intercepted"
    assert layer(torch.ones(1)) == "intercepted"


def test_a_decorator_is_blamed_on_the_function_that_it_wraps():
    class Places(OperationTap):
        def handle(self, name, function, args, kwargs):
            lines.append(model_place()[1])
            return function(*args, **kwargs)

    @torch.no_grad()
    def decorated():
        pass

    lines = []
    # As if it were hookrun's own tap, whose frames are passed over.
    Places.handle.__code__ = Places.handle.__code__.replace(co_filename=private.__file__)
    with Places():
        decorated()
    assert lines[0] == decorated.__wrapped__.__code__.co_firstlineno


def test_the_tables_of_hooks():
    layer = nn.Linear(1, 1)
    for kind in ("forward_pre", "forward", "full_backward_pre", "full_backward"):
        getattr(layer, f"register_{kind}_hook")(hook)
    tables = private.hook_tables(layer)
    assert {kind: [*table.values()] for kind, table in tables.items()} == {
        kind: [hook] for kind in ("forward_pre", "forward", "backward_pre", "full_backward")
    }
    with nn.modules.module.register_module_forward_hook(hook):
        assert [*private.hook_tables(None)["forward"].values()] == [hook]
    layer.weight.register_hook(hook)
    layer.weight.register_post_accumulate_grad_hook(hook)
    assert [[*table.values()] for table in private.tensor_hook_tables(layer.weight).values()] == [[hook], [hook]]
    assert private.unwrap_hook(nn.modules.module._WrappedHook(functools.partial(hook, 1, b=2))) == (hook, [1, 2])


def test_buffers_versions_views_and_ragged_axes():
    layer, x = nn.BatchNorm1d(1), torch.zeros(2)
    private.set_buffer(layer, "running_mean", x)
    assert layer.running_mean is x
    assert (private.version(x), private.version(x.add_(1))) == (0, 1)
    assert (private.is_view(x), private.is_view(x[:1])) == (False, True)
    jagged = torch.nested.nested_tensor([torch.ones(1, 4, 2), torch.ones(3, 4, 2)], layout=torch.jagged)
    assert (private.ragged_axis(jagged), private.ragged_axis(jagged.transpose(1, 2))) == (1, 2)


def test_where_autograd_is():
    states = []

    def note():
        states.append((private.is_in_autograd_function(), private.is_in_backward(), private.is_transformed()))

    class Noting(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            note()
            return x.clone()

        @staticmethod
        def backward(ctx, gradient):
            note()
            return gradient

    note()
    Noting.apply(torch.ones(1, requires_grad=True)).backward()
    torch.func.vmap(lambda x: note() or x)(torch.ones(1))
    assert states == [(False, False, False), (True, False, False), (False, True, False), (False, False, True)]


def test_the_gradient_of_a_vectorised_jacobian_is_told_apart():
    x, seen = torch.ones(2, requires_grad=True), []
    y = x * 2
    y.register_hook(lambda gradient: seen.append(private.is_transformed(gradient)))
    torch.autograd.grad(y * 1, x, torch.eye(2), is_grads_batched=True)
    assert seen == [True]


def test_the_graphs_nodes():
    x = torch.randn(2, 3, 2, 2, requires_grad=True)
    nodes = graph_nodes([nn.BatchNorm2d(3, affine=False).eval()(x)])
    assert [torch.equal(saved, x) for _, saved in private.batch_norm_inputs(nodes)] == [True]
    assert [private.leaf_of(node) is x for node in nodes].count(True) == 1


def test_the_error_for_an_overwritten_saved_tensor():
    with pytest.raises(RuntimeError) as raised:
        torch.ones(1, requires_grad=True).exp().add_(1).backward()
    assert private.is_overwritten_saved_tensor(raised.value)


def test_stepping_out_of_saved_tensor_hooks():
    saved, x = [], torch.ones(1, requires_grad=True)
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda tensor: tensor):
        with private.without_saved_tensor_hooks():
            x.sin()
        assert not saved
        x.sin()
    assert len(saved) == 1


def test_a_tap_sees_inside_multihead_attention():
    x = torch.ones(2, 1, 4)
    with Names() as seen:
        nn.MultiheadAttention(4, 2)(x, x, x)
    assert isinstance(seen, TorchFunctionMode) and {"linear", "softmax"} <= seen.files.keys()


@pytest.mark.skipif(platform.machine() != "x86_64", reason="oneDNN's packed weights are used on x86 only")
def test_onednn():
    torch.manual_seed(0)
    x, weight, bias, relu = torch.randn(2, 3, 8, 8), torch.randn(4, 3, 3, 3), torch.randn(4), ("relu", [], "")
    geometry = ([1, 1], [2, 2], [1, 1], 1)
    packed = private.pack_convolution(weight, geometry, [8, 3, 8, 8])
    ours = private.packed_convolution(x, packed, bias, geometry, relu)
    torch.testing.assert_close(ours, F.conv2d(x, weight, bias, stride=2, padding=1).relu())
    x, weight = x[0, 0], torch.randn(4, 8)
    ours = private.packed_linear(x, private.pack_linear(weight), bias, relu)
    torch.testing.assert_close(ours, F.linear(x, weight, bias).relu())


class Attending(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.attend = nn.Conv2d(3, 8, 3, padding=1), nn.MultiheadAttention(8, 2, batch_first=True)

    def forward(self, x):
        tokens = self.conv(x).relu()[:, :, ::8, ::8].flatten(2).mT
        return self.attend(tokens, tokens, tokens)[0].mean(1)


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (torch._C, "_current_graph_task_id"),
        (torch._C._functorch, "is_legacy_batchedtensor"),
        (torch._C._autograd, "_top_saved_tensors_default_hooks"),
        (torch.utils.checkpoint, "CheckpointFunction"),
        (nn.modules.module, "_global_is_full_backward_hook"),
        (private, "_onednn"),
    ],
)
def test_a_name_that_torch_drops_gets_a_notice_and_the_same_tensors(monkeypatch, caplog, record, owner, name):
    if owner is private and platform.machine() != "x86_64":
        pytest.skip("oneDNN's packed weights are used on x86 only")
    model, x = Attending().eval(), torch.randn(3, 3, 48, 48)
    outputs = []
    with model.attend.register_forward_hook(lambda _, __, out: outputs.append(out[0])):
        [gradient] = torch.autograd.grad(model(x)[:, 0].sum(), outputs)
    private._tell.cache_clear()
    monkeypatch.setattr(owner, name, object()) if owner is private else monkeypatch.delattr(owner, name)
    stored = record(model, x, layers="attend", target=0, device="cpu")["attend"]
    with private.without_checkpoints(), hookrun.capture(model, "attend") as trace:
        model(x), model(x)[:, 0].sum().backward()
    for found in (stored, trace["attend"]):
        torch.testing.assert_close(torch.as_tensor(found["activation.0"][:]), outputs[0])
        torch.testing.assert_close(torch.as_tensor(found["gradient.0"][:]), gradient)
    assert "lacks a private name" in caplog.text


def test_with_no_safe_path_the_run_stops_and_names_the_torch_to_install(monkeypatch):
    monkeypatch.delattr(torch._C, "_is_fwd_grad_enabled")
    with pytest.raises(RunFailed, match=r"_is_fwd_grad_enabled.*tested up to torch 2\."):
        private.is_in_autograd_function()
