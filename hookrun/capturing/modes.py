"""The base of every mode that watches or rewrites a model's calls to torch."""

from collections.abc import Callable
from functools import cache
from types import FunctionType
from typing import Any

from torch.nn import functional
from torch.overrides import TorchFunctionMode

Function = Callable[..., Any]


class SeeThroughMode(TorchFunctionMode):
    """A mode that also sees the operations inside `nn.MultiheadAttention`, which torch presents as one call."""

    def handle(self, name: str, function: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is functional.multi_head_attention_forward:
            with self:
                return _without_dispatch(func)(*args, **(kwargs or {}))
        name = getattr(func, "__name__", "")
        return self.handle(func.__self__.__name__ if name == "__get__" else name, func, args, kwargs or {})


@cache
def _without_dispatch(function: FunctionType) -> FunctionType:
    """A copy that runs its own body under a mode. `torch.overrides.redispatch_function` is missing before 2.14."""
    scope = {**function.__globals__, "has_torch_function": lambda _: False}
    copy = FunctionType(function.__code__, scope, function.__name__, function.__defaults__, function.__closure__)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def named_arguments(names: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """A call's arguments by name, given the function's parameters in order."""
    return dict(zip(names.split(), args, strict=False)) | kwargs
