"""Any of captum's methods, named as `captum.ClassName`."""

import inspect
import warnings
from typing import Any

import torch
from torch import Tensor, nn

from hookrun.attribution.inputs import ModelFunction
from hookrun.common.messages import did_you_mean
from hookrun.errors import BadInput, HookrunError, explain

PREFIX = "captum."
_CONSTRUCTOR_OPTIONS = ("multiply_by_inputs", "eps")


def find_class(name: str) -> Any:
    try:
        from captum import attr
    except ImportError:
        raise BadInput(f"attribution=[{PREFIX}{name}] needs captum: pip install captum") from None
    known = {n: c for n, c in vars(attr).items() if isinstance(c, type) and issubclass(c, attr.Attribution)}
    if name not in known:
        raise BadInput(f"captum has no method {name!r}.{did_you_mean(name, known)}")
    return known[name]


def takes_layer(kind: Any) -> bool:
    return "layer" in inspect.signature(kind).parameters


class _Target(nn.Module):
    """Some methods hook a model's layers, so captum is given a module that contains it."""

    def __init__(self, function: ModelFunction) -> None:
        super().__init__()
        self.function, self.model = function, function.model

    def forward(self, points: Tensor, owners: Tensor) -> Tensor:
        return self.function.target(points, owners)[:, None]


def captum_map(kind: Any, options: dict[str, Any], function: ModelFunction, layer: nn.Module | None) -> Tensor:
    """Lists among the options become tuples, which captum expects."""
    options = {key: tuple(value) if isinstance(value, list) else value for key, value in options.items()}
    settings = {key: options.pop(key) for key in _CONSTRUCTOR_OPTIONS if key in options}
    point = function.point.detach().clone().requires_grad_()
    if isinstance(options.get("baselines"), int | float):
        options["baselines"] = torch.full_like(point[:1], options["baselines"])
    owners = torch.arange(len(point), device=point.device)
    try:
        with warnings.catch_warnings(action="ignore"), torch.enable_grad():
            method = kind(_Target(function), *([layer] if layer is not None else []), **settings)
            found = method.attribute(point, target=0, additional_forward_args=(owners,), **options)
    except (HookrunError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        name = kind.__name__
        raise BadInput(
            f"{PREFIX}{name} raised {explain(error)}. Its arguments go in attribution_options.{name}."
        ) from error
    while isinstance(found, tuple | list):
        found = found[0]
    tensor: Tensor = found.detach()
    return tensor
