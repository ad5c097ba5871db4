"""Attention maps and each head's result, from the calls that an unmodified model makes."""

import math
from collections.abc import Callable
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.nn import functional

from hookrun.capturing.forward import Function, OperationTap, named_arguments
from hookrun.capturing.values import zero_like
from hookrun.tensors import trees

Found = TypeVar("Found")
PRODUCTS = ("matmul", "__matmul__", "__rmatmul__", "bmm", "baddbmm", "einsum")
_FUSED_PARAMETERS = "query key value attn_mask dropout_p is_causal scale enable_gqa"


class AttentionMap(NamedTuple):
    probabilities: Tensor
    zero: Tensor | None  # its probe
    kernel: tuple[Tensor, Tensor] | None = None  # the values and the result of the fused kernel that it stands for

    def reproduces_kernel(self) -> bool:
        if self.kernel is None:
            return True
        values, output = self.kernel
        error = (self.probabilities.to(values.dtype) @ values - output).float().norm()
        return not bool(error > output.float().norm() * max(1e-3, 8 * torch.finfo(output.dtype).eps))


class _FollowsSoftmax(OperationTap, Generic[Found]):
    """Tracks each softmax through dropout, casts and reshapes, until a product confirms that it weights values."""

    def __init__(self) -> None:
        super().__init__()
        self._unconfirmed: dict[int, tuple[Tensor, Found]] = {}

    def _may_be_map(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> bool:
        """A softmax over the last axis, or some of its keys, as where the others are sinks that weight nothing."""
        if name == "__getitem__" and id(args[0]) in self._unconfirmed:
            return bool(result.shape[:-1] == args[0].shape[:-1] and result.numel() < args[0].numel())
        is_softmax = name == "softmax" and result.ndim >= 3
        return is_softmax and named_arguments("input dim", args, kwargs).get("dim") in (-1, result.ndim - 1)

    def _confirmed(self, name: str, given: list[Tensor], result: Any) -> list[tuple[Tensor, Found]]:
        tracked = [self._unconfirmed[id(tensor)] for tensor in given if id(tensor) in self._unconfirmed]
        for tensor, candidate in tracked:
            if name in PRODUCTS:
                self._unconfirmed = {at: held for at, held in self._unconfirmed.items() if held[1] is not candidate}
            elif isinstance(result, Tensor) and result.numel() >= tensor.numel():
                self._unconfirmed[id(result)] = result, candidate
        return tracked if name in PRODUCTS else []


class HeadsTap(_FollowsSoftmax[torch.Size]):
    """Hands each head's own result, (..., head, query, feature), to `change`, wherever `wanted()` says so."""

    def __init__(self, wanted: Callable[[], bool], change: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self._wanted, self._change = wanted, change

    def handle(self, name: str, function: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result = function(*args, **kwargs)
        if not self._wanted():
            return result
        if name == "scaled_dot_product_attention" and not result.is_nested:
            return self._change(result)
        if self._may_be_map(name, args, kwargs, result):
            self._unconfirmed[id(result)] = result, result.shape
        elif self._unconfirmed:
            given = trees.tensors((args, kwargs))
            for weights, shape in self._confirmed(name, given, result)[:1]:
                order = _as_the_map(name, args, given, weights, result)
                heads = result.permute(order)
                if heads.shape[-2] == shape[-2] and heads.numel() == math.prod(shape[:-1]) * heads.shape[-1]:
                    changed = self._change(heads.reshape(*shape[:-1], -1)).reshape(heads.shape)
                    return changed.permute([order.index(axis) for axis in range(len(order))]).contiguous()
        return result


def _as_the_map(name: str, args: tuple[Any, ...], given: list[Tensor], weights: Tensor, result: Tensor) -> list[int]:
    """The order of a product's axes that has the map's first, and the features last."""
    order, place = [*range(result.ndim)], next(at for at, tensor in enumerate(given) if tensor is weights)
    if name == "einsum" and isinstance(args[0], str) and "." not in args[0] and "->" in args[0]:
        operands, made = args[0].replace(" ", "").split("->")
        shared = [made.index(letter) for letter in operands.split(",")[place] if letter in made]
        return [*shared, *(axis for axis in order if axis not in shared)]
    is_on_the_right = (place == len(given) - 1) != (name == "__rmatmul__")
    return [*order[:-2], order[-1], order[-2]] if is_on_the_right and name != "einsum" else order


class AttentionTap(_FollowsSoftmax[AttentionMap]):
    """Finds maps in fused kernels, and in each softmax whose result goes on to weight other values.

    `wanted()` says whether a map is wanted at this point of the pass, and whether its gradient is.
    """

    def __init__(
        self,
        wanted: Callable[[], tuple[bool, bool]],
        found: Callable[[AttentionMap], None],
        addend: Callable[[Tensor, Tensor], Tensor],
    ) -> None:
        super().__init__()
        self._wanted, self._found, self._addend = wanted, found, addend

    def handle(self, name: str, function: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        is_wanted, probe = self._wanted()
        if not is_wanted:
            return function(*args, **kwargs)
        if name == "scaled_dot_product_attention":
            return self._beside_kernel(function, named_arguments(_FUSED_PARAMETERS, args, kwargs), probe)
        result = function(*args, **kwargs)
        if self._may_be_map(name, args, kwargs, result):
            zero = zero_like(result) if probe else None
            candidate = AttentionMap(result.detach().clone(), zero)
            result = result if zero is None else result + self._addend(zero, result)
            self._unconfirmed[id(result)] = result, candidate
        elif self._unconfirmed:
            given = trees.tensors((args, kwargs))
            mixed = {id(self._unconfirmed[id(each)][1]) for each in given if id(each) in self._unconfirmed}
            if len(mixed) > 1 and name not in PRODUCTS:  # neither of two softmaxes is the map that is made of both
                self._unconfirmed.pop(id(result), None)
                return result
            for _, candidate in self._confirmed(name, given, result):
                self._found(candidate)
        return result

    def _beside_kernel(self, kernel: Function, call: dict[str, Any], probe: bool) -> Tensor:
        query, key, value = call["query"], call["key"], call["value"]
        if query.is_nested:
            nested: Tensor = kernel(**call)
            return nested
        if call.get("enable_gqa"):
            key, value = (part.repeat_interleave(query.size(-3) // part.size(-3), -3) for part in (key, value))
        if call.get("dropout_p"):  # the kernel does not tell what it dropped, so the steps are spelt out
            weights = _probabilities(query, key, call)
            zero = zero_like(weights) if probe else None
            self._found(AttentionMap(weights.detach().clone(), zero))
            weights = weights if zero is None else weights + self._addend(zero, weights)
            return functional.dropout(weights, call["dropout_p"]).matmul(value)
        output: Tensor = kernel(**call)
        with torch.no_grad():
            weights = _probabilities(query, key, call)
        zero = zero_like(weights) if probe else None
        values = value.detach()
        self._found(AttentionMap(weights, zero, (values, output.detach())))
        # The term is zero, and its gradient is that of the map: d output @ value transposed.
        return output if zero is None else output + (self._addend(zero, query) @ values).to(output.dtype)


def _probabilities(query: Tensor, key: Tensor, call: dict[str, Any]) -> Tensor:
    scale = call.get("scale")
    scores = (query * (1 / math.sqrt(query.size(-1)) if scale is None else scale)) @ key.mT
    mask = call.get("attn_mask")
    if call.get("is_causal"):
        later = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).triu(1)
        scores = scores.masked_fill(later, -math.inf)
    if mask is None:
        return scores.softmax(-1)
    scores = scores.masked_fill(~mask, -math.inf) if mask.dtype == torch.bool else scores + mask
    sees_nothing = scores.isneginf().all(-1, keepdim=True)  # the kernel gives such a query zeros, not NaN
    return scores.masked_fill(sees_nothing, 0).softmax(-1).masked_fill(sees_nothing, 0)
