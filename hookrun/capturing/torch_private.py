"""All that hookrun uses of torch beyond its public API. tests/test_torch_private.py checks each use.

Where a newer torch has dropped a name, hookrun says so and takes a plainer path, or stops if none is safe.
"""

import functools
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from types import FunctionType, SimpleNamespace
from typing import Any, NoReturn, ParamSpec, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.modules import module as torch_module
from torch.utils import checkpoint

from hookrun.common.messages import log
from hookrun.errors import RunFailed

HookTable = dict[int, Any]
P = ParamSpec("P")
T = TypeVar("T")

NEWEST_TESTED = "2.14"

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
_WAY_OUT = f"hookrun was tested up to torch {NEWEST_TESTED}: install that, or upgrade hookrun."
_onednn: Any = torch.ops.mkldnn


@functools.cache
def _tell(missing: str, consequence: str) -> None:
    log.warning("%s, so %s. %s", _lacks(missing), consequence, _WAY_OUT)


def _lacks(missing: str) -> str:
    return f"torch {torch.__version__} lacks a private name that hookrun uses ({missing})"


def _otherwise(consequence: str, plain: Callable[..., Any] | None) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """Where torch lacks what the function uses, `plain` takes its place after a notice. With None, the run stops."""

    def decorate(function: Callable[P, T]) -> Callable[P, T]:
        @functools.wraps(function)
        def guarded(*args: P.args, **kwargs: P.kwargs) -> T:
            try:
                return function(*args, **kwargs)
            except AttributeError as error:
                missing = error.name or str(error)
            if plain is None:
                raise RunFailed(f"{_lacks(missing)}, so {consequence}. {_WAY_OUT}")
            _tell(missing, consequence)
            result: T = plain(*args, **kwargs)
            return result

        return guarded

    return decorate


def _no_onednn(*_: Any) -> NoReturn:
    raise NotImplementedError  # the rewrite is then left out, as is any that fails


_hooks_unseen = _otherwise("the model's own hooks are not found, and not reported", lambda _: {})
_unpacked = _otherwise("some layers run more slowly", _no_onednn)


@_hooks_unseen
def hook_tables(module: nn.Module | None) -> dict[str, HookTable]:
    """A module's hooks by kind, or for None the global ones."""
    owner, prefix = (torch_module, "_global") if module is None else (module, "")
    tables = {kind: getattr(owner, prefix + name) for kind, name in _MODULE_TABLES.items()}
    if getattr(owner, f"{prefix}_is_full_backward_hook"):
        tables["full_backward"] = tables.pop("backward")
    return tables


@_hooks_unseen
def tensor_hook_tables(tensor: Tensor) -> dict[str, HookTable]:
    """A leaf tensor's hooks by kind."""
    return {"tensor": tensor._backward_hooks or {}, "post_accumulate_grad": tensor._post_accumulate_grad_hooks or {}}


def unwrap_hook(hook: Any) -> tuple[Any, list[Any]]:
    """The function behind partials and torch's own wrapper, and the arguments that they bind."""
    bound: list[Any] = []
    while isinstance(hook, (functools.partial, getattr(torch_module, "_WrappedHook", functools.partial))):
        bound += [*getattr(hook, "args", ()), *getattr(hook, "keywords", {}).values()]
        hook = hook.func if isinstance(hook, functools.partial) else vars(hook)["hook"]
    return hook, bound


@_otherwise("a scripted model may not get its buffers back", setattr)
def set_buffer(module: nn.Module, name: str, buffer: Tensor) -> None:
    """Works on a scripted module too, which keeps its buffers outside its attributes."""
    module._buffers[name] = buffer


@_otherwise("writes in place cannot be seen", None)
def version(tensor: Tensor) -> int:
    """How often a tensor has been written to in place. Inference tensors keep no count."""
    return 0 if tensor.is_inference() else tensor._version


@_otherwise("the report does not tell views from other tensors", lambda _: False)
def is_view(tensor: Tensor) -> bool:
    return tensor._base is not None


@_otherwise("a jagged tensor cannot be recorded", None)
def ragged_axis(jagged: Any) -> int:
    return int(jagged._ragged_idx)


@_otherwise("gradients cannot be forced through a cut", None)
def is_in_autograd_function() -> bool:
    """Whether the `forward` of a `torch.autograd.Function` is running."""
    return not torch.is_inference_mode_enabled() and not torch._C._is_fwd_grad_enabled()


@_otherwise("capture may get no gradients from a checkpointed model", lambda: False)
def is_in_backward() -> bool:
    return bool(torch._C._current_graph_task_id() != -1)


@_otherwise("capture does not work under torch.func", lambda *_: False)
def is_transformed(tensor: Tensor | None = None) -> bool:
    """Whether `torch.func` is at work, or `tensor` is the gradient of a vectorised Jacobian."""
    is_batched = tensor is not None and torch._C._functorch.is_legacy_batchedtensor(tensor)
    return is_batched or torch._C._are_functorch_transforms_active()


def is_overwritten_saved_tensor(error: BaseException) -> bool:
    """Whether a backward pass failed because the model wrote to a tensor that autograd had saved."""
    return "modified by an inplace operation" in str(error)


def is_fused_attention(node: Any) -> bool:
    return bool(node.name().startswith("ScaledDotProduct"))


def leaf_of(node: Any) -> Tensor | None:
    """The leaf whose gradient a node of the autograd graph collects, if it is such a node."""
    return getattr(node, "variable", None)


@_otherwise("the gradients through batch norm cannot be vouched for", None)
def batch_norm_inputs(nodes: Iterable[Any]) -> list[tuple[Any, Tensor]]:
    """The nodes of torch's own batch norm, each with the input that it saved."""
    found = []
    for node in nodes:
        if node.name().startswith("NativeBatchNormBackward"):
            with suppress(RuntimeError):  # the model overwrote its input, which the backward pass will report
                found.append((node, node._saved_input))
    return found


def running_eagerly() -> AbstractContextManager[Any]:
    """Compiled code runs as written. Without Dynamo loaded nothing is compiled, and loading it takes a second."""
    return torch.compiler.set_stance("force_eager") if "torch._dynamo" in sys.modules else nullcontext()


def check_call_slot() -> None:
    if not hasattr(nn.Module, CALL_SLOT):
        _tell(CALL_SLOT, "capture sees calls to the whole model only, and not those to its parts")


@_otherwise("checkpointed layers may give no gradients", nullcontext)
def without_checkpoints() -> AbstractContextManager[Any]:
    """Checkpointed code runs once, plainly. Models import `checkpoint` by name, so what it calls is replaced."""

    def no_recompute(*_: Any, **__: Any) -> Iterator[None]:
        yield

    plain_call = SimpleNamespace(apply=lambda function, _preserve_rng, *args: function(*args))
    stem = "_checkpoint_without_reentrant_generator"  # the exact name varies by release
    generators = [name for name in vars(checkpoint) if name.startswith(stem)] or [stem]
    originals = {name: getattr(checkpoint, name) for name in ("CheckpointFunction", *generators)}

    @contextmanager
    def replacing() -> Iterator[None]:
        vars(checkpoint).update(dict.fromkeys(generators, no_recompute), CheckpointFunction=plain_call)
        try:
            yield
        finally:
            vars(checkpoint).update(originals)

    return replacing()


@_otherwise("capture may fail inside your own activation checkpointing", nullcontext)
def without_saved_tensor_hooks() -> AbstractContextManager[Any]:
    """Steps out of a caller's activation checkpointing, which counts each tensor that autograd saves."""
    top, pop, push = (
        getattr(torch._C._autograd, f"_{action}_saved_tensors_default_hooks") for action in ("top", "pop", "push")
    )

    @contextmanager
    def outside() -> Iterator[None]:
        with ExitStack() as stack:
            while hooks := top(True):
                pop()
                stack.callback(push, *hooks)
            yield

    return outside()


@functools.cache
def without_dispatch(function: FunctionType) -> Callable[..., Any] | None:
    """A copy that runs its own body under a mode. `torch.overrides.redispatch_function` is missing before 2.14."""
    if "has_torch_function" not in function.__code__.co_names:
        _tell("has_torch_function", "nothing inside nn.MultiheadAttention can be recorded")
        return None
    scope = {**function.__globals__, "has_torch_function": lambda _: False}
    copy = FunctionType(function.__code__, scope, function.__name__, function.__defaults__, function.__closure__)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


@_unpacked
def pack_convolution(weight: Tensor, geometry: tuple[Any, ...], input_size: list[int]) -> Any:
    """A weight in oneDNN's own layout. `geometry` is the padding, stride, dilation and groups."""
    return _onednn._reorder_convolution_weight(weight, *geometry, input_size)


@_unpacked
def packed_convolution(
    given: Tensor, packed: Any, bias: Tensor | None, geometry: tuple[Any, ...], activation: tuple[Any, ...]
) -> Any:
    """`activation` is oneDNN's name for it, its scalars and its algorithm."""
    return _onednn._convolution_pointwise(given, packed, bias, *geometry, *activation)


@_unpacked
def pack_linear(weight: Tensor) -> Any:
    return _onednn._reorder_linear_weight(weight.contiguous(), 1024)


@_unpacked
def packed_linear(given: Tensor, packed: Any, bias: Tensor | None, activation: tuple[Any, ...]) -> Any:
    return _onednn._linear_pointwise(given.contiguous(), packed, bias, *activation)
