"""One forward pass with hooks on: copies of the tensors asked for, and a probe for each gradient."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import wraps
from typing import Any

import torch
from torch import Tensor, nn

from hookrun.capturing.attention import AttentionMap, AttentionTap
from hookrun.capturing.forcing import ForceGradients
from hookrun.capturing.layers import Layers
from hookrun.capturing.modes import Function, SeeThroughMode, named_arguments
from hookrun.capturing.probes import Probe, Unwrapped, Value, unwrap, zero_like
from hookrun.capturing.repairs import Repairs
from hookrun.capturing.state import patched
from hookrun.capturing.strides import guard_batch_norms
from hookrun.common.records import Key
from hookrun.tensors import trees
from hookrun.tensors.batch import Arguments, Batch

Wanted = Mapping[str, Collection[str]]  # the kinds of tensor to take, by layer


@dataclass
class Call:
    """A call to a layer that has not returned yet."""

    layer: str
    index: int
    route: str  # `call`, `forward` (which runs no hooks) or `function` (given the layer's weights)
    stand_ins: list[tuple[Tensor, Tensor, int]] = field(default_factory=list)  # input, its copy, the copy's version
    side_output: Any = None
    maps: list[AttentionMap] = field(default_factory=list)

    def key(self, kind: str, path: str = "") -> Key:
        return Key(self.layer, self.index, kind + path)


class _Done(BaseException):
    """Ends the forward pass after the last layer asked for. Not an `Exception`, which the model might catch."""


class Recorder:
    def __init__(self, layers: Layers, wanted: Wanted, repairs: Repairs) -> None:
        self.layers, self.wanted, self.repairs = layers, wanted, repairs
        self.forcing: ForceGradients | None = None
        self.stop_after: tuple[str, int] | None = None
        self.reset()

    def reset(self) -> None:
        self.values: dict[Key, Value] = {}
        self.probes: dict[Key, Probe] = {}
        self.calls: Counter[str] = Counter()
        self.returned: list[tuple[str, int]] = []  # each layer and call, in the order in which they ended
        self.open: list[Call] = []
        self._entering: str | None = None
        self._real: Tensor | None = None

    def run(self, batch: Batch, *beneath: SeeThroughMode) -> Any:
        """The model's output, or None if the pass was stopped early. The modes `beneath` see each call after ours."""
        with self.attached(*beneath):
            try:
                output = self.layers.entry(*batch.args, **batch.kwargs)
            except _Done:
                return None
        if len(batch) == 1:
            guard_batch_norms(trees.tensors(output))
        return output

    def gradients(self, total: Tensor, keep_graph: bool = False) -> dict[Key, Value]:
        """The gradient of `total` at each probe that it depends on."""
        probes = {key: probe for key, probe in self.probes.items() if key not in self.repairs.unprobed_keys}
        if not probes or not total.requires_grad:
            return {}
        zeros = [probe.zero for probe in probes.values()]
        found = torch.autograd.grad(total, zeros, allow_unused=True, retain_graph=keep_graph)
        pairs = zip(probes.items(), found, strict=True)
        return {key: probe.to_value(gradient) for (key, probe), gradient in pairs if gradient is not None}

    @contextmanager
    def attached(self, *beneath: SeeThroughMode) -> Iterator[None]:
        with ExitStack() as stack:
            self.forcing = stack.enter_context(self.repairs.applied(self.layers))
            for mode in beneath:
                stack.enter_context(mode)
            for layer in self.wanted:
                self._attach(layer, stack)
            if self.repairs.once_nested:
                self._watch_padding(stack)
            attention = any("attention" in kinds or "attention_gradient" in kinds for kinds in self.wanted.values())
            with _FunctionTap(self) if attention or self.repairs.borrowed else nullcontext():
                yield

    def _attach(self, layer: str, stack: ExitStack) -> None:
        def before(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
            arguments = self.enter(layer, "call", args, kwargs)
            self._entering = layer
            return arguments

        module = self.layers[layer]
        # Unbound, as a scripted module refuses the methods, though it runs hooks when Python calls it.
        stack.callback(nn.Module.register_forward_pre_hook(module, before, with_kwargs=True).remove)
        stack.callback(nn.Module.register_forward_hook(module, lambda _, __, out: self.leave(layer, out)).remove)
        if isinstance(module, torch.jit.ScriptModule):
            return
        forward = module.forward

        @wraps(forward)
        def also_when_called_directly(*args: Any, **kwargs: Any) -> Any:
            if self._entering == layer:
                self._entering = None
                return self.on_forward(forward(*args, **kwargs))
            args, kwargs = self.enter(layer, "forward", args, kwargs)
            return self.leave(layer, forward(*args, **kwargs))

        stack.enter_context(patched(module, "forward", also_when_called_directly))

    def _watch_padding(self, stack: ExitStack) -> None:
        def note(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            padding = named_arguments("src mask src_key_padding_mask", args, kwargs).get("src_key_padding_mask")
            self._real = None if padding is None else padding == 0

        for module in self.layers.model.modules():
            if isinstance(module, nn.TransformerEncoder):
                stack.callback(module.register_forward_pre_hook(note, with_kwargs=True).remove)

    def on_forward(self, output: Any) -> Any:
        """Sees a layer's output before any forward hook does."""
        return output

    def wants_probe(self, layer: str, kind: str) -> bool:
        graph = torch.is_grad_enabled() or self.forcing is not None
        return graph and kind in self.wanted[layer] and layer not in self.repairs.unprobed

    def enter(self, layer: str, route: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
        call = Call(layer, self.calls[layer], route)
        self.calls[layer] += 1
        self.open.append(call)
        probed, aliased = self.wants_probe(layer, "input_gradient"), layer in self.repairs.aliased
        # A layer that works in place gets a copy, since autograd may have saved what its probe would overwrite.
        copied = self.wants_probe(layer, "gradient") and layer not in self.repairs.pure and not aliased
        given = Arguments(args, kwargs)
        if not (probed or copied or "input" in self.wanted[layer]):
            return given
        flat = given.flat()
        alone = list(trees.leaves(flat)) == [".0"]

        def each(path: str, leaf: Any) -> Any:
            path = "" if alone else path
            opened = self.take(call.key("input", path), leaf)
            if not opened.takes_probe or not (probed or copied):
                return leaf
            source = opened.data.detach() if aliased else opened.data
            copy = source + self.probe(call.key("input_gradient", path), opened) if probed else source.clone()
            call.stand_ins.append((opened.data, copy, version(copy)))
            return opened.rebuild(copy)

        arguments = given.from_flat(trees.map_leaves(each, flat))
        if not (aliased and probed):
            return arguments
        # The model needs the layer to see the original, so the gradient through it comes from a second call.
        self._entering, call.stand_ins = layer, []
        call.side_output = self.layers[layer].forward(*arguments.args, **arguments.kwargs)
        return given

    def leave(self, layer: str, output: Any) -> Any:
        call = self.open.pop()
        while call.layer != layer:  # the model caught an exception from a layer within this one
            call = self.open.pop()
        written = {id(copy): (given, copy) for given, copy, before in call.stand_ins if version(copy) != before}
        side = trees.leaves(call.side_output)

        def each(path: str, leaf: Any) -> Any:
            opened = self.take(call.key("activation", path), leaf)
            data = opened.data
            if opened.takes_probe and path in side:
                data.add_(side[path] - side[path].detach())
            if opened.takes_probe and self.wants_probe(layer, "gradient"):
                zero = self.probe(call.key("gradient", path), opened)
                data = data.add_(zero) if layer in self.repairs.aliased else data + zero
            if id(opened.data) in written:  # the caller may ignore the result, and read its own tensor
                given, _ = written.pop(id(opened.data))
                data = given.copy_(data)
            return leaf if data is opened.data else opened.rebuild(data)

        output = trees.map_leaves(each, output)
        for given, copy in written.values():
            given.copy_(copy)
        for index, found in enumerate(call.maps):
            path = f".{index}" if len(call.maps) > 1 else ""
            self.values[call.key("attention", path)] = Value(found.probabilities)
            if found.zero is not None and "attention_gradient" in self.wanted[layer]:
                self.probes[call.key("attention_gradient", path)] = Probe(found.zero, Value)
        self.returned.append((layer, call.index))
        if self.stop_after == (layer, call.index):
            raise _Done
        return output

    def take(self, key: Key, leaf: Any) -> Unwrapped:
        opened = unwrap(leaf, self._real if key in self.repairs.once_nested else None)
        if key.kind in self.wanted[key.layer]:
            self.values[key] = opened.copy()
        return opened

    def probe(self, key: Key, opened: Unwrapped) -> Tensor:
        self.probes[key] = Probe(zero_like(opened.data), opened.to_value)
        return self.addend(self.probes[key].zero, opened.data)

    def addend(self, zero: Tensor, upstream: Tensor) -> Tensor:
        """What is added to the model's tensor for the probe `zero`. That tensor is, or comes from, `upstream`."""
        return zero


class _FunctionTap(SeeThroughMode):
    """Records what no module hook can see: attention maps, and a layer's operation done with its weights."""

    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self._recorder = recorder
        self._attention = AttentionTap(self._share, recorder.addend)
        self._lenders = {
            (id(weight), function): layer
            for layer, function in recorder.repairs.borrowed.items()
            if layer in recorder.wanted
            for weight in recorder.layers[layer].parameters()
        }
        self._borrowers = set(recorder.repairs.borrowed.values())

    def handle(self, name: str, function: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        recorder = self._recorder
        if name in self._borrowers:
            given = trees.tensors((args, kwargs))
            layer = next(filter(None, (self._lenders.get((id(tensor), name)) for tensor in given)), None)
            if layer and all(call.layer != layer for call in recorder.open):
                (taken,), _ = recorder.enter(layer, "function", (given[0],), {})
                args, kwargs = trees.map_tensors(lambda t: taken if t is given[0] else t, (args, kwargs))
                return recorder.leave(layer, function(*args, **kwargs))
        calls = self._wanting_attention()
        if not calls:
            return function(*args, **kwargs)
        probe = any(recorder.wants_probe(call.layer, "attention_gradient") for call in calls)
        return self._attention.handle(name, function, args, kwargs, probe)

    def _wanting_attention(self) -> list[Call]:
        wanted = self._recorder.wanted
        return [call for call in self._recorder.open if {"attention", "attention_gradient"} & {*wanted[call.layer]}]

    def _share(self, found: AttentionMap) -> None:
        for call in self._wanting_attention():
            call.maps.append(found)


def version(tensor: Tensor) -> int:
    """How often a tensor has been written to in place. Inference tensors keep no count."""
    return 0 if tensor.is_inference() else tensor._version
