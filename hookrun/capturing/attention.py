"""Attention maps, from the calls that an unmodified model makes."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from hookrun.capturing.forward import Function, OperationTap, named_arguments
from hookrun.capturing.values import zero_like
from hookrun.tensors import trees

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


class AttentionTap(OperationTap):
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
        self._unconfirmed: dict[int, tuple[Tensor, AttentionMap]] = {}

    def handle(self, name: str, function: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        is_wanted, probe = self._wanted()
        if not is_wanted:
            return function(*args, **kwargs)
        if name == "scaled_dot_product_attention":
            return self._beside_kernel(function, named_arguments(_FUSED_PARAMETERS, args, kwargs), probe)
        result = function(*args, **kwargs)
        if name == "softmax" and result.ndim >= 3:
            if named_arguments("input dim", args, kwargs).get("dim") in (-1, result.ndim - 1):
                zero = zero_like(result) if probe else None
                candidate = AttentionMap(result.detach().clone(), zero)
                result = result if zero is None else result + self._addend(zero, result)
                self._unconfirmed[id(result)] = result, candidate
        elif self._unconfirmed:
            self._follow(name, trees.tensors((args, kwargs)), result)
        return result

    def _follow(self, name: str, given: list[Tensor], result: Any) -> None:
        """Track a softmax through dropout, casts and reshapes, until a product confirms it."""
        for tensor, candidate in [self._unconfirmed[id(t)] for t in given if id(t) in self._unconfirmed]:
            if name in PRODUCTS:
                self._unconfirmed = {at: held for at, held in self._unconfirmed.items() if held[1] is not candidate}
                self._found(candidate)
            elif isinstance(result, Tensor) and result.numel() >= tensor.numel():
                self._unconfirmed[id(result)] = result, candidate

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
