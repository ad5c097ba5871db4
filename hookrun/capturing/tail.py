"""After the last operation that mixes positions, a pass that keeps only the last position needs no other.

In the last block of a transformer, that spares three quarters of the arithmetic.
"""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor

from hookrun.capturing.forward import Call, CallName, Calls, Function, OperationTap
from hookrun.capturing.replay import product

_MIXING = ("attention", "softmax", "matmul", "bmm", "einsum", "conv", "cumsum", "fft")


class FindTail(OperationTap):
    """Proposes the weights of the linear layers that run only after the last mixing ahead of one call's end."""

    def __init__(self, end: CallName) -> None:
        super().__init__()
        self.at, self._end, self._has_ended = end[:1], end, False
        self._early: set[int] = set()
        self._seen: set[int] = set()
        self.weights: frozenset[str] = frozenset()
        self.mixes_later = False

    @contextmanager
    def attached(self, calls: Calls) -> Iterator[None]:
        with self:
            yield
        late = self._seen - self._early
        self.weights = frozenset(name for name, each in calls.model.model.named_parameters() if id(each) in late)

    def leave(self, call: Call, output: Any) -> Any:
        self._has_ended |= (call.layer, call.number) == self._end
        return output

    def handle(self, name: str, function: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if call := product(name, args, kwargs):
            self._seen.add(id(call["weight"]))
        elif any(word in name for word in _MIXING):
            self.mixes_later |= self._has_ended
            self._early |= set() if self._has_ended else self._seen
        return function(*args, **kwargs)


class LastRows(OperationTap):
    """Multiplies with `weights` only at each sample's last real position, and gives zeros at the others."""

    def __init__(self, weights: Collection[str], mask: Tensor) -> None:
        super().__init__()
        self._names, self._shape = weights, mask.shape
        places = mask.flatten().cumsum(0).view(mask.shape)
        self._rows = ((places == places[:, -1:]) & mask).flatten().nonzero()[:, 0]

    def attached(self, calls: Calls) -> Any:
        self._weights = {id(calls.model.model.get_parameter(name)) for name in self._names}
        return self

    def handle(self, name: str, function: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        call = product(name, args, kwargs)
        if call is None or id(call["weight"]) not in self._weights:
            return function(*args, **kwargs)
        given, count = call["input"], self._shape.numel()
        if given.shape[:-1] not in (self._shape, (count,)):
            return function(*args, **kwargs)
        last = function(*(call | {"input": given.reshape(count, -1)[self._rows]}).values())
        return last.new_zeros(count, last.shape[1]).index_copy_(0, self._rows, last).view(*given.shape[:-1], -1)
