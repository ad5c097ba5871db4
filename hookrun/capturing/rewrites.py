"""Faster ways to compute the same convolutions, linear layers and activations, between the tensors that are recorded.

Nothing in the model is changed: a tap answers its calls from prepared copies of the weights.
"""

import math
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from hookrun.capturing import winograd
from hookrun.capturing.forward import METADATA, Calls, Function, OperationTap, named_arguments
from hookrun.capturing.frames import running_modules
from hookrun.capturing.restore import patched
from hookrun.capturing.torch_private import is_view, pack_convolution, pack_linear, packed_convolution, packed_linear
from hookrun.tensors import trees

_PARAMETERS = {
    "conv2d": "input weight bias stride padding dilation groups",
    "linear": "input weight bias",
    "addmm": "bias input weight",  # a linear layer with its weight transposed, as GPT-2 has them
    "batch_norm": "input running_mean running_var weight bias training momentum eps",
}
_ACTIVATIONS = {"relu": "relu", "relu_": "relu", "gelu": "gelu", "silu": "swish"}  # to oneDNN's names
_GELU_SLOPE = math.sqrt(8 / math.pi)


class Diverged(Exception):
    """The model did not do next what it did when the rewrites were planned."""


@dataclass
class _Layer:
    """A weight, and the operations that are the only users of its result, one after another."""

    weight: Tensor
    bias: Tensor | None
    transposed: bool = False
    is_tiled: bool = False  # it has been convolved in Winograd's way
    followers: list[tuple[str, dict[str, Any]]] = field(default_factory=list)
    prepared: dict[Any, Any] = field(default_factory=dict)

    def effective(self, folded: bool) -> tuple[Tensor, Tensor | None]:
        """The weight and bias, with the batch norm after them worked in if `folded`."""
        if folded not in self.prepared:
            weight, bias = self.weight.detach(), None if self.bias is None else self.bias.detach()
            if folded:
                norm = self.followers[0][1]
                statistics = (norm["running_mean"], norm["running_var"], norm.get("eps", 1e-5))
                fused = nn.utils.fuse_conv_bn_weights(weight, bias, *statistics, norm.get("weight"), norm.get("bias"))
                weight, bias = (part.detach() for part in fused)
            self.prepared[folded] = weight, bias
        weight, bias = self.prepared[folded]
        return weight, bias

    def cached(self, key: Any, make: Function, *args: Any) -> Any:
        if key not in self.prepared:
            self.prepared[key] = make(*args)
        return self.prepared[key]


class RewriteOptions(NamedTuple):
    channels_last: bool = False
    onednn_convolutions: bool = False  # with weights packed once, and the activation after them fused in
    onednn_linear: bool = False
    winograd: bool = False  # in the place of oneDNN, for the convolutions that it suits


@dataclass
class Rewrites:
    """The rewrites of one model."""

    options: RewriteOptions
    layers: dict[int, _Layer] = field(default_factory=dict)  # by the id of the weight; empty until a pass has planned
    gelus: set[str] = field(default_factory=set)  # the layers that spell out GELU's formula, operation by operation
    fewest_tiles: int = winograd.FEWEST_TILES

    def planner(self) -> OperationTap:
        return _Planner(self.layers, self.gelus)

    def keep_operations_apart(self) -> None:
        for layer in self.layers.values():
            layer.followers.clear()

    def tap(self, half: bool, as_planned: bool) -> OperationTap:
        """On an input of another size the model may take other steps, so each operation then stays on its own."""
        return _Rewriter(self, half, as_planned)

    def describe(self) -> dict[str, Any]:
        convolutions = [layer for layer in self.layers.values() if layer.weight.ndim == 4]
        folded = sum(name == "batch_norm" for layer in convolutions for name, _ in layer.followers)
        changes = {
            "channels_last": self.options.channels_last and len(convolutions),
            "batch_norms_folded": folded,
            "onednn_convolutions": self.options.onednn_convolutions and len(convolutions),
            "onednn_linear": self.options.onednn_linear and len(self.layers) - len(convolutions),
            "winograd_convolutions": sum(layer.is_tiled for layer in convolutions),
            "gelus_fused": len(self.gelus),
        }
        return {name: count for name, count in changes.items() if count}


class _Planner(OperationTap):
    """Follows each result to its users. The recorder's copies count as users, so nothing recorded is rewritten away."""

    def __init__(self, layers: dict[int, _Layer], gelus: set[str]) -> None:
        super().__init__()
        self._layers, self._gelus = layers, gelus
        self._with_tanh: dict[nn.Module, Tensor] = {}
        self._results: dict[int, tuple[Tensor, _Layer, int]] = {}  # with how many followers led to it
        self._closed: set[int] = set()

    @contextmanager
    def attached(self, calls: Calls) -> Iterator[None]:
        with self:
            yield
        found = (module for module, result in self._with_tanh.items() if _is_gelu(module, result))
        self._gelus.update(filter(None, map(calls.model.name_of, found)))

    def handle(self, name: str, function: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result = function(*args, **kwargs)
        if name in METADATA:
            return result
        if name == "tanh" and (module := next(running_modules(), None)) is not None:
            self._with_tanh[module] = result
        call = named_arguments(_PARAMETERS.get(name, "input"), args, kwargs)
        for tensor in trees.tensors((args, kwargs)):
            if id(tensor) in self._results:
                _, layer, depth = self._results[id(tensor)]
                first_use = depth == len(layer.followers) and id(layer) not in self._closed
                if first_use and tensor is call.get("input") and _can_follow(layer, name, call):
                    layer.followers.append((name, {key: value for key, value in call.items() if key != "input"}))
                    self._results[id(result)] = result, layer, depth + 1
                else:
                    del layer.followers[depth:]
                    self._closed.add(id(layer))
        if _is_product(name, args, kwargs) and _is_rewritable(call):
            key = id(call["weight"])
            if key in self._layers:  # a shared weight has other followers at each call
                self._layers[key].followers.clear()
                self._closed.add(id(self._layers[key]))
            else:
                self._layers[key] = _Layer(call["weight"], call.get("bias"), name == "addmm")
                self._results[id(result)] = result, self._layers[key], 0
        return result


def _tanh_gelu(given: Tensor) -> Tensor:
    """On a CPU by way of a sigmoid, which is the same function and takes less than half of the time of torch's tanh."""
    if given.requires_grad or not given.is_cpu or given.dtype != torch.float32:
        return functional.gelu(given, approximate="tanh")
    factor = torch.addcmul(given.new_full((), _GELU_SLOPE), given, given, value=0.044715 * _GELU_SLOPE)
    return factor.mul_(given).sigmoid_().mul_(given)


def _is_gelu(module: nn.Module, like: Tensor) -> bool:
    """Whether a layer with no state gives GELU's values, from the smallest to the largest."""
    if [*module.children(), *module.parameters(), *module.buffers()]:
        return False
    trial = torch.linspace(-9, 9, like.numel(), device=like.device).sinh().reshape(like.shape)
    try:
        return torch.allclose(module.forward(trial.clone()), _tanh_gelu(trial), rtol=1e-5, atol=1e-6)
    except Exception:  # it takes other arguments
        return False


def _is_product(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    return name in ("conv2d", "linear") or (name == "addmm" and len(args) == 3 and not kwargs and args[0].ndim == 1)


def _is_rewritable(call: dict[str, Any]) -> bool:
    given, weight = call["input"], call["weight"]
    constant = all(_is_constant(part) for part in (weight, call.get("bias")))
    plain = type(given) is Tensor and not given.is_nested and given.layout == torch.strided and given.numel() > 0
    return constant and plain and (given.ndim == 4 if weight.ndim == 4 else weight.ndim == 2 <= given.ndim)


def _is_constant(part: Tensor | None) -> bool:
    return part is None or (type(part) is nn.Parameter and not part.requires_grad and part.dtype == torch.float32)


def _can_follow(layer: _Layer, name: str, call: dict[str, Any]) -> bool:
    if name == "batch_norm":
        fixed = not call.get("training") and _is_constant(call.get("weight")) and _is_constant(call.get("bias"))
        fixed &= not any(is_view(call[name]) for name in ("running_mean", "running_var") if call[name] is not None)
        return fixed and layer.weight.ndim == 4 and not layer.followers
    return name in _ACTIVATIONS and all(earlier == "batch_norm" for earlier, _ in layer.followers)


class _Ahead(NamedTuple):
    result: Tensor | None  # which already holds the operations to come; None once the first of them has been called
    followers: list[tuple[str, dict[str, Any]]]
    watch: Any  # a weak reference to the stand-in


class _Rewriter(OperationTap):
    """Hands the model a stand-in for each result that it skips, and gives up at any use but the planned one."""

    def __init__(self, rewrites: Rewrites, half: bool, as_planned: bool) -> None:
        super().__init__()
        self._rewrites, self._half, self._as_planned = rewrites, half, as_planned
        self._ahead: dict[int, _Ahead] = {}  # by the id of each stand-in that the model still holds

    @contextmanager
    def attached(self, calls: Calls) -> Iterator[None]:
        with ExitStack() as stack, self:
            for name in self._rewrites.gelus:
                stack.enter_context(patched(calls.model[name], "forward", _fused(calls.model[name].forward)))
            yield

    def handle(self, name: str, function: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._ahead and name not in METADATA:
            for tensor in trees.tensors((args, kwargs)):
                if id(tensor) in self._ahead:
                    return self._pass_on(tensor, name, named_arguments(_PARAMETERS.get(name, "input"), args, kwargs))
        if _is_product(name, args, kwargs):
            call = named_arguments(_PARAMETERS[name], args, kwargs)
            layer = self._rewrites.layers.get(id(call["weight"]))
            is_known = layer is not None and layer.bias is call.get("bias") and layer.transposed == (name == "addmm")
            if layer is not None and is_known and _is_rewritable(call):
                return self._compute(layer, call)
        return function(*args, **kwargs)

    def finished(self, output: Any) -> None:
        if any(id(tensor) in self._ahead for tensor in trees.tensors(output)):
            raise Diverged

    def _stand_in(self, result: Tensor, followers: list[tuple[str, dict[str, Any]]]) -> Tensor:
        if not followers:
            return result
        stand_in: Tensor = result.detach()
        ahead = self._ahead
        key = id(stand_in)
        ahead[key] = _Ahead(result, followers, weakref.ref(stand_in, lambda _: ahead.pop(key, None)))
        return stand_in

    def _pass_on(self, stand_in: Tensor, name: str, call: dict[str, Any]) -> Any:
        result, followers, watch = self._ahead[id(stand_in)]
        expected, planned = followers[0]
        if (
            result is None
            or name != expected
            or call.pop("input", None) is not stand_in
            or not _is_alike(call, planned)
        ):
            raise Diverged
        if name.endswith("_") or call.get("inplace"):  # the stand-in shares the result's memory, and is now right
            del self._ahead[id(stand_in)]
            return stand_in
        self._ahead[id(stand_in)] = _Ahead(None, [(expected, planned)], watch)
        return self._stand_in(result, followers[1:])

    def _compute(self, layer: _Layer, call: dict[str, Any]) -> Tensor:
        given: Tensor = call["input"]
        is_convolution, graph = layer.weight.ndim == 4, given.requires_grad and torch.is_grad_enabled()
        options, followers = self._rewrites.options, layer.followers if self._as_planned else []
        onednn = not self._half and given.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
        if is_convolution:
            onednn &= options.onednn_convolutions and not graph and not isinstance(call.get("padding"), str)
        else:
            onednn &= options.onednn_linear
        by_tiles = is_convolution and onednn and options.winograd and self._suits_winograd(layer, call)
        fuses = onednn and not graph and not by_tiles
        followers = [(name, more) for name, more in followers if name == "batch_norm" or fuses]
        folded = any(name == "batch_norm" for name, _ in followers)
        fused: tuple[Any, ...] = ("none", [], "")
        if followers and (name := followers[-1][0]) in _ACTIVATIONS:
            fused = (_ACTIVATIONS[name], [], followers[-1][1].get("approximate", "none") if name == "gelu" else "")
        if by_tiles:
            weight, bias = layer.effective(folded)
            layer.is_tiled = True
            result = winograd.convolve(given, layer.cached(("tiled", folded), winograd.transformed, weight), bias)
        elif is_convolution:
            result = self._convolve(layer, call, folded, fused if onednn else None)
        elif onednn:
            result = _linear(layer, given, fused, graph)
        else:
            result = torch.addmm(call["bias"], given, layer.weight) if layer.transposed else functional.linear(**call)
        return self._stand_in(result, followers)

    def _suits_winograd(self, layer: _Layer, call: dict[str, Any]) -> bool:
        is_many = winograd.tiles(call["input"]) >= self._rewrites.fewest_tiles
        return is_many and winograd.suits(layer.weight, _geometry(call))

    def _convolve(self, layer: _Layer, call: dict[str, Any], folded: bool, fused: tuple[Any, ...] | None) -> Tensor:
        weight, bias = layer.effective(folded)
        given = call["input"]
        if self._rewrites.options.channels_last:
            given = given.contiguous(memory_format=torch.channels_last)
        if fused is None:
            if self._rewrites.options.channels_last:
                weight = layer.cached(("last", folded), lambda: weight.contiguous(memory_format=torch.channels_last))
            call.update(input=given, weight=weight, bias=bias)
            return functional.conv2d(**call)
        # Packed for a fixed batch size, so that the results do not depend on which batch came first.
        size, geometry = [8, *given.shape[1:]], _geometry(call)
        packed = layer.cached(("packed", folded), pack_convolution, weight, geometry, size)
        result: Tensor = packed_convolution(given, packed, bias, geometry, fused)
        return result


def _geometry(call: dict[str, Any]) -> tuple[Any, ...]:
    """A convolution's padding, stride, dilation and groups."""
    steps = [_pair(call.get(name, default)) for name, default in (("padding", 0), ("stride", 1), ("dilation", 1))]
    return (*steps, call.get("groups", 1))


def _fused(own: Function) -> Function:
    return lambda *args, **kwargs: _tanh_gelu(*args) if len(args) == 1 and not kwargs else own(*args, **kwargs)


def _is_alike(ours: dict[str, Any], theirs: dict[str, Any]) -> bool:
    pairs = ((value, theirs[name]) for name, value in ours.items())
    return ours.keys() == theirs.keys() and all(a is b or (not isinstance(a, Tensor) and a == b) for a, b in pairs)


def _pair(value: Any) -> list[int]:
    values = [value] if isinstance(value, int) else list(value)
    return values * (2 // len(values))


def _linear(layer: _Layer, given: Tensor, fused: tuple[Any, ...], graph: bool) -> Tensor:
    flat = given.reshape(-1, given.shape[-1])
    result: Tensor = _Linear.apply(flat, layer) if graph else _product(flat, layer, fused)
    return result.view(*given.shape[:-1], -1)


def _product(flat: Tensor, layer: _Layer, fused: tuple[Any, ...] = ("none", [], ""), transposed: bool = False) -> Any:
    weight, bias = layer.effective(False)
    packed = layer.cached(("packed", transposed), pack_linear, weight.T if transposed != layer.transposed else weight)
    return packed_linear(flat, packed, None if transposed else bias, fused)


class _Linear(torch.autograd.Function):
    """The weights are constants, so the backward pass is one product and nothing needs saving."""

    @staticmethod
    def forward(ctx: Any, flat: Tensor, layer: _Layer) -> Any:
        ctx.layer = layer
        return _product(flat, layer)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        return _product(gradients[0], ctx.layer, transposed=True), None
