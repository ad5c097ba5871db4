"""The user's own attribution function, named as `file.py:fn`."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from hookrun.attribution.inputs import ModelFunction, each_alone
from hookrun.errors import BadInput, HookrunError, explain


def reads_layer(function: Callable[..., Any]) -> bool:
    """`fn(activation, gradient)` maps a layer. Any other is `fn(score, x)`, and maps the input."""
    return list(inspect.signature(function).parameters)[:1] == ["activation"]


def input_map(name: str, function: Callable[..., Any], model: ModelFunction, options: dict[str, Any]) -> Tensor:
    """The function's `score` takes `x`, or several copies of it one after another."""

    def call(x: Tensor, owners: Tensor) -> Tensor:
        def score(points: Tensor) -> Tensor:
            return model.target(points, owners.repeat(len(points))[: len(points)])

        return own_map(name, function, score, x, options)

    return each_alone(model, call)


def own_map(name: str, function: Callable[..., Any], first: Any, second: Tensor, options: dict[str, Any]) -> Tensor:
    """Call the function, and check that it gives a map for each sample."""
    usage = "It is called as fn(score, x), or, if its parameters are so named, as fn(activation, gradient)."
    try:
        with torch.enable_grad():
            found = function(first, second, **options)
    except (HookrunError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        raise BadInput(f"attribution=[{name}] raised {explain(error)}. {usage}") from error
    if not isinstance(found, Tensor) or not found.is_floating_point() or found.shape[:1] != second.shape[:1]:
        got = f"{found.dtype} of shape {tuple(found.shape)}" if isinstance(found, Tensor) else type(found).__name__
        raise BadInput(f"attribution=[{name}] returned {got}. It must return a float tensor with the sample first.")
    return found.detach()
