"""The one forward pass, and the taps through which everything observes or changes it."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import partial, wraps
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from hookrun.capturing import torch_private
from hookrun.capturing.layers import Layers, Weights
from hookrun.capturing.restore import patched
from hookrun.common.records import Key
from hookrun.tensors import trees
from hookrun.tensors.batch import Arguments, Batch

Function = Callable[..., Any]
# What a tap on operations is also shown, though it reads no value.
METADATA = (
    "dim",
    "ndim",
    "shape",
    "size",
    "dtype",
    "device",
    "requires_grad",
    "is_nested",
    "layout",
    torch_private.VERSION,
)
NOT_REPLAYED = object()
CallName = tuple[str, int]  # a layer, and which of its calls in a pass


class Call(NamedTuple):
    """One call to a layer."""

    layer: str
    number: int
    route: str  # `call`, `forward` (which runs no hooks) or `function` (given the layer's weights)

    def key(self, name: str) -> Key:
        return Key(self.layer, self.number, name)

    def map_inputs(self, change: Callable[[Key, Any], Any], given: Arguments) -> Arguments:
        """The arguments, with each tensor replaced by `change(key, tensor)`."""
        flat = given.flat()
        is_lone = list(trees.leaves(flat)) == [".0"]
        changed = trees.map_leaves(lambda path, leaf: change(self.key("input" + ("" if is_lone else path)), leaf), flat)
        return given.from_flat(changed)

    def map_outputs(self, change: Callable[[Key, Any], Any], output: Any) -> Any:
        """The output, with each tensor replaced by `change(key, tensor)`."""
        return trees.map_leaves(lambda path, leaf: change(self.key(f"activation{path}"), leaf), output)


class Tap:
    """Something done during one forward pass. Taps are told of each call to the layers in `at`, in their order."""

    at: Collection[str] = ()
    rank = 0  # an engine puts taps of a lower rank first, nearer to torch, and those of a higher one last

    def attached(self, calls: "Calls") -> AbstractContextManager[Any]:
        """A context around the whole pass."""
        return nullcontext()

    def enter(self, call: Call, given: Arguments) -> Arguments:
        """Returns the arguments that the layer gets."""
        return given

    def replay(self, call: Call) -> Any:
        """Returns the layer's output, if the layer need not run."""
        return NOT_REPLAYED

    def computed(self, call: Call, output: Any) -> None:
        """Sees a layer's output before the model's own forward hooks do."""

    def leave(self, call: Call, output: Any) -> Any:
        """Returns the output that the model goes on with."""
        return output

    def finished(self, output: Any) -> None:
        """Sees the model's output, unless the pass was stopped."""


class OperationTap(Tap, TorchFunctionMode):
    """A tap that sees each call to torch, before the taps ahead of it do, and also inside `nn.MultiheadAttention`."""

    def attached(self, calls: "Calls") -> AbstractContextManager[Any]:
        return self

    def handle(self, name: str, function: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Returns the operation's result."""
        raise NotImplementedError

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # torch presents this function as one call.
        if func is nn.functional.multi_head_attention_forward and (body := torch_private.without_dispatch(func)):
            with self:
                return body(*args, **(kwargs or {}))
        name = getattr(func, "__name__", "")
        return self.handle(func.__self__.__name__ if name == "__get__" else name, func, args, kwargs or {})


class StopPass(BaseException):
    """A tap raises this to end the pass. It is not an `Exception`, which the model might catch."""


class ForwardResult(NamedTuple):
    output: Any  # None if a tap stopped the pass
    returned: tuple[CallName, ...]  # the calls to tapped layers, in the order in which they ended

    @property
    def layers_called(self) -> set[str]:
        return {layer for layer, _ in self.returned}


def forward(model: Layers, batch: Batch, taps: Sequence[Tap] = ()) -> ForwardResult:
    """Run the model on a batch with the taps on. They are all taken off again, however the pass ends."""
    if batch.is_whole and len(batch) > 1:
        raise ValueError("samples that a collate_fn made cannot share a batch")
    calls = Calls(model, taps, batch.exposed)
    with ExitStack() as stack:
        for context in model.contexts:
            stack.enter_context(context)
        for wrapper in model.data_parallel:
            _keep_on_one_device(wrapper, stack)
        calls.attach(stack)
        try:
            output = model.entry(*batch.args, **batch.kwargs)
            for tap in taps:
                tap.finished(output)
        except StopPass:
            output = None
    if model.home is not None:
        output = trees.map_tensors(model.at_home, output)
    if torch.is_deterministic_algorithms_warn_only_enabled():
        _make_attention_deterministic(trees.tensors(output))
    if len(batch) == 1:
        _guard_batch_norms(trees.tensors(output))
    return ForwardResult(output, tuple(calls.returned))


class Calls:
    """Finds each call to a tapped layer, by whichever route it comes, and takes it through the taps."""

    def __init__(self, model: Layers, taps: Sequence[Tap], outputs: dict[str, Any] | None = None) -> None:
        self.model, self._outputs = model, {} if outputs is None else outputs
        self.exposed: Collection[str] = ()  # the layers whose outputs are kept there, once every tap has had them
        self.open: list[Call] = []  # those that have not returned yet, outermost first
        self.returned: list[CallName] = []
        self.borrowed: Mapping[str, str] = {}  # a layer, and the function that does its work with its weights
        self.observed: Collection[str] = ()  # the layers whose own forward hooks are to see what the taps hand on
        self._taps = taps
        self._taps_at: dict[str, list[Tap]] = {}
        for tap in taps:
            for layer in tap.at:
                self._taps_at.setdefault(layer, []).append(tap)
        self.counts: Counter[str] = Counter()
        self._announced: str | None = None  # the layer whose forward is next, and needs no call of its own

    def attach(self, stack: ExitStack) -> None:
        for tap in self._taps:
            stack.enter_context(tap.attached(self))
        for layer in self._taps_at:
            self._attach_to(layer, stack)
        if borrowed := {layer: name for layer, name in self.borrowed.items() if layer in self._taps_at}:
            weights = Weights(self.model, borrowed)
            stack.enter_context(weights.watched())
            stack.enter_context(_BorrowedCalls(self, borrowed, weights))

    def enter(self, layer: str, route: str, given: Arguments) -> Arguments:
        call = Call(layer, self.counts[layer], route)
        self.counts[layer] += 1
        self.open.append(call)
        for tap in self._taps_at[layer]:
            given = tap.enter(call, given)
        return given

    def leave(self, layer: str, output: Any) -> Any:
        call = self.open.pop()
        while call.layer != layer:  # the model caught an exception from a layer within this one
            call = self.open.pop()
        self.returned.append((layer, call.number))
        for tap in self._taps_at[layer]:
            output = tap.leave(call, output)
        if layer in self.exposed:
            self._outputs[layer] = trees.map_tensors(Tensor.clone, output)
        return output

    def call_aside(self, layer: str, given: Arguments) -> Any:
        """Runs a layer's forward once more, which does not count as a call."""
        self._announced = layer
        return self.model[layer].forward(*given.args, **given.kwargs)

    def _attach_to(self, layer: str, stack: ExitStack) -> None:
        def before(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
            given = self.enter(layer, "call", Arguments(args, kwargs))
            self._announced = layer
            return given

        def after(_: nn.Module, __: Any, output: Any) -> Any:
            return self.leave(layer, output)

        module = self.model[layer]
        # Unbound, as a scripted module refuses the methods, though it runs hooks when Python calls it.
        stack.callback(nn.Module.register_forward_pre_hook(module, before, with_kwargs=True).remove)
        stack.callback(nn.Module.register_forward_hook(module, after, prepend=layer in self.observed).remove)
        if isinstance(module, torch.jit.ScriptModule):
            return
        own_forward = module.forward

        @wraps(own_forward)
        def also_when_called_directly(*args: Any, **kwargs: Any) -> Any:
            if self._announced != layer:
                args, kwargs = self.enter(layer, "forward", Arguments(args, kwargs))
                return self.leave(layer, own_forward(*args, **kwargs))
            self._announced, call = None, self.open[-1]
            for tap in self._taps_at[layer]:
                if (output := tap.replay(call)) is not NOT_REPLAYED:
                    return output
            output = own_forward(*args, **kwargs)
            for tap in self._taps_at[layer]:
                tap.computed(call, output)
            return output

        stack.enter_context(patched(module, "forward", also_when_called_directly))


class _BorrowedCalls(OperationTap):
    """Takes a function that does a layer's operation with the layer's weights for a call to that layer."""

    def __init__(self, calls: Calls, borrowed: Mapping[str, str], weights: Weights) -> None:
        super().__init__()
        self._calls, self._borrowed, self._weights, self._functions = calls, borrowed, weights, {*borrowed.values()}

    def handle(self, name: str, function: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        given = trees.tensors((args, kwargs)) if name in self._functions else []
        layer = next((layer for layer in self._weights.owners(given) if self._borrowed[layer] == name), None)
        if layer is None or any(call.layer == layer for call in self._calls.open):
            return function(*args, **kwargs)
        (taken,), _ = self._calls.enter(layer, "function", Arguments((given[0],), {}))
        args, kwargs = trees.map_tensors(lambda tensor: taken if tensor is given[0] else tensor, (args, kwargs))
        return self._calls.leave(layer, function(*args, **kwargs))


def named_arguments(names: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """A call's arguments by name, given the function's parameters in order."""
    return dict(zip(names.split(), args, strict=False)) | kwargs


def graph_nodes(outputs: Iterable[Tensor]) -> set[Any]:
    """Every node of the autograd graph that led to `outputs`."""
    pending, seen = [output.grad_fn for output in outputs], set()
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            pending += [following for following, _ in node.next_functions]
    return seen


def _keep_on_one_device(wrapper: nn.DataParallel[Any], stack: ExitStack) -> None:
    """DataParallel would call copies of each layer, on parts of the batch and in no order."""
    if wrapper.device_ids:
        device = next(chain(wrapper.parameters(), wrapper.buffers()), torch.empty(0, device="cpu")).device
        stack.enter_context(patched(wrapper, "device_ids", [] if device.index is None else [device.index]))
        stack.enter_context(patched(wrapper, "src_device_obj", device))
        if device.index is not None and wrapper.output_device != wrapper.device_ids[0]:
            gather = partial(trees.map_tensors, lambda tensor: tensor.to(wrapper.output_device))
            stack.enter_context(wrapper.register_forward_hook(lambda _, __, output: gather(output)))


def _make_attention_deterministic(outputs: Iterable[Tensor]) -> None:
    """Fused attention takes its deterministic backward pass only while torch is strict, which other layers fail."""
    for node in filter(torch_private.is_fused_attention, graph_nodes(outputs)):
        node.register_prehook(lambda _: torch.set_deterministic_debug_mode("error"))
        node.register_hook(lambda *_: torch.set_deterministic_debug_mode("warn"))


def _guard_batch_norms(outputs: Iterable[Tensor]) -> None:
    """Have each batch norm on the way to `outputs` get its gradient with the strides of its input.

    In a batch of one, a tensor reshaped from tokens is channels-last in memory without being taken for it. If only one
    of batch norm's input and gradient is such a tensor, torch 2.11 and 2.14 read it in the wrong order on the CPU.
    """
    for node, given in torch_private.batch_norm_inputs(graph_nodes(outputs)):
        node.register_prehook(partial(_restride, torch.empty_like(given, device="meta").stride()))


def _restride(strides: tuple[int, ...], gradients: tuple[Any, ...]) -> tuple[Any, ...] | None:
    gradient, *others = gradients
    if gradient is None or len(gradient) != 1 or gradient.stride() == strides:
        return None
    return (gradient.new_empty_strided(gradient.shape, strides).copy_(gradient), *others)
