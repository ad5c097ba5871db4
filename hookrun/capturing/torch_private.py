"""All that hookrun uses of torch beyond its public API. tests/test_torch_private.py checks each use."""

import functools
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from types import FunctionType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as torch_module
from torch.utils import checkpoint

HookTable = dict[int, Any]

# Functions, by the names under which a TorchFunctionMode sees them.
SET_GRAD_ENABLED = "_set_grad_enabled"
PACK_SEQUENCE = "_pack_padded_sequence"
VERSION = "_version"

COMPILED_PART = "_orig_mod"  # what torch.compile's wrapper adds to the names of the layers within
CALL_SLOT = "_compiled_call_impl"  # a module's call goes to this attribute, before any of its hooks
DECORATOR_FRAME = "decorate_context"  # the function within @torch.no_grad() and its kin, whose `func` it wraps

# Files below torch's folder, whose presence on the stack tells how a layer was called.
CHECKPOINT_FILE = "utils/checkpoint.py"
COMPILE_FILE = "_dynamo/eval_frame.py"
RECURRENT_FILES = frozenset({"nn/utils/rnn.py", "nn/modules/rnn.py"})

_MODULE_TABLES = {
    "forward_pre": "_forward_pre_hooks",
    "forward": "_forward_hooks",
    "backward_pre": "_backward_pre_hooks",
    "backward": "_backward_hooks",
}
_onednn: Any = torch.ops.mkldnn


def hook_tables(module: nn.Module | None) -> dict[str, HookTable]:
    """A module's hooks by kind, or for None the global ones."""
    owner, prefix = (torch_module, "_global") if module is None else (module, "")
    tables = {kind: getattr(owner, prefix + name) for kind, name in _MODULE_TABLES.items()}
    if getattr(owner, f"{prefix}_is_full_backward_hook"):
        tables["full_backward"] = tables.pop("backward")
    return tables


def tensor_hook_tables(tensor: Tensor) -> dict[str, HookTable]:
    """A leaf tensor's hooks by kind."""
    return {"tensor": tensor._backward_hooks or {}, "post_accumulate_grad": tensor._post_accumulate_grad_hooks or {}}


def unwrap_hook(hook: Any) -> tuple[Any, list[Any]]:
    """The function behind partials and torch's own wrapper, and the arguments that they bind."""
    bound: list[Any] = []
    while isinstance(hook, functools.partial | torch_module._WrappedHook):
        bound += [*getattr(hook, "args", ()), *getattr(hook, "keywords", {}).values()]
        hook = hook.func if isinstance(hook, functools.partial) else hook.hook
    return hook, bound


def set_buffer(module: nn.Module, name: str, buffer: Tensor) -> None:
    """Works on a scripted module too, which keeps its buffers outside its attributes."""
    module._buffers[name] = buffer


def version(tensor: Tensor) -> int:
    """How often a tensor has been written to in place. Inference tensors keep no count."""
    return 0 if tensor.is_inference() else tensor._version


def is_view(tensor: Tensor) -> bool:
    return tensor._base is not None


def ragged_axis(jagged: Any) -> int:
    return int(jagged._ragged_idx)


def is_in_autograd_function() -> bool:
    """Whether the `forward` of a `torch.autograd.Function` is running."""
    return not torch.is_inference_mode_enabled() and not torch._C._is_fwd_grad_enabled()


def is_in_backward() -> bool:
    return bool(torch._C._current_graph_task_id() != -1)


def is_transformed(tensor: Tensor | None = None) -> bool:
    """Whether `torch.func` is at work, or `tensor` is the gradient of a vectorised Jacobian."""
    is_batched = tensor is not None and torch._C._functorch.is_legacy_batchedtensor(tensor)
    return is_batched or torch._C._are_functorch_transforms_active()


def is_overwritten_saved_tensor(error: BaseException) -> bool:
    """Whether a backward pass failed because the model wrote to a tensor that autograd had saved."""
    return "modified by an inplace operation" in str(error)


def leaf_of(node: Any) -> Tensor | None:
    """The leaf whose gradient a node of the autograd graph collects, if it is such a node."""
    return getattr(node, "variable", None)


def batch_norm_inputs(nodes: Iterable[Any]) -> Iterator[tuple[Any, Tensor]]:
    """The nodes of torch's own batch norm, each with the input that it saved."""
    for node in nodes:
        if node.name().startswith("NativeBatchNormBackward"):
            with suppress(RuntimeError):  # the model overwrote its input, which the backward pass will report
                yield node, node._saved_input


def running_eagerly() -> AbstractContextManager[Any]:
    """Compiled code runs as written. Without Dynamo loaded nothing is compiled, and loading it takes a second."""
    return torch.compiler.set_stance("force_eager") if "torch._dynamo" in sys.modules else nullcontext()


@contextmanager
def without_checkpoints() -> Iterator[None]:
    """Checkpointed code runs once, plainly. Models import `checkpoint` by name, so what it calls is replaced."""

    def no_recompute(*_: Any, **__: Any) -> Iterator[None]:
        yield

    plain_call = SimpleNamespace(apply=lambda function, _preserve_rng, *args: function(*args))
    # The exact name varies by release.
    generators = [name for name in vars(checkpoint) if name.startswith("_checkpoint_without_reentrant_generator")]
    originals = {name: vars(checkpoint)[name] for name in ("CheckpointFunction", *generators)}
    vars(checkpoint).update(dict.fromkeys(generators, no_recompute), CheckpointFunction=plain_call)
    try:
        yield
    finally:
        vars(checkpoint).update(originals)


@contextmanager
def without_saved_tensor_hooks() -> Iterator[None]:
    """Steps out of a caller's activation checkpointing, which counts each tensor that autograd saves."""
    autograd: Any = torch._C._autograd
    with ExitStack() as stack:
        while hooks := autograd._top_saved_tensors_default_hooks(True):
            autograd._pop_saved_tensors_default_hooks()
            stack.callback(autograd._push_saved_tensors_default_hooks, *hooks)
        yield


@functools.cache
def without_dispatch(function: FunctionType) -> Callable[..., Any]:
    """A copy that runs its own body under a mode. `torch.overrides.redispatch_function` is missing before 2.14."""
    scope = {**function.__globals__, "has_torch_function": lambda _: False}
    copy = FunctionType(function.__code__, scope, function.__name__, function.__defaults__, function.__closure__)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def pack_convolution(weight: Tensor, geometry: tuple[Any, ...], input_size: list[int]) -> Any:
    """A weight in oneDNN's own layout. `geometry` is the padding, stride, dilation and groups."""
    return _onednn._reorder_convolution_weight(weight, *geometry, input_size)


def packed_convolution(
    given: Tensor, packed: Any, bias: Tensor | None, geometry: tuple[Any, ...], activation: tuple[Any, ...]
) -> Any:
    """`activation` is oneDNN's name for it, its scalars and its algorithm."""
    return _onednn._convolution_pointwise(given, packed, bias, *geometry, *activation)


def pack_linear(weight: Tensor) -> Any:
    return _onednn._reorder_linear_weight(weight.contiguous(), 1024)


def packed_linear(given: Tensor, packed: Any, bias: Tensor | None, activation: tuple[Any, ...]) -> Any:
    return _onednn._linear_pointwise(given.contiguous(), packed, bias, *activation)
