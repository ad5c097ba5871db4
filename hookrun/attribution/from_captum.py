"""captum's methods, named as `captum.ClassName`."""

import inspect
import warnings
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from hookrun.attribution.inputs import ModelFunction, each_alone
from hookrun.common.messages import did_you_mean
from hookrun.common.textfiles import existing_path
from hookrun.errors import BadInput, HookrunError, explain, optional
from hookrun.tensors.files import load_tensor_file

PREFIX = "captum."
_TENSOR_OPTIONS = ("baselines", "feature_mask")
_WRAPPED = "attribution_method"  # the option by which NoiseTunnel is told its method


def find_class(name: str) -> Any:
    attr = optional("captum.attr", f"attribution=[{PREFIX}{name}]")
    known = {n: c for n, c in vars(attr).items() if isinstance(c, type) and issubclass(c, attr.Attribution)}
    if name not in known:
        raise BadInput(f"captum has no method {name!r}.{did_you_mean(name, known)}")
    return known[name]


def takes_layer(kind: Any) -> bool:
    return "layer" in inspect.signature(kind).parameters


def maps_layer(kind: Any) -> bool:
    """Whether its map is of the layer. A neuron method's is of the input, and so is guided Grad-CAM's."""
    return issubclass(kind, find_class("LayerAttribution"))


class _Target(nn.Module):
    """Some methods hook a model's layers, so captum is given a module that contains it."""

    def __init__(self, function: ModelFunction) -> None:
        super().__init__()
        self.function, self.model = function, function.model

    def forward(self, points: Tensor, owners: Tensor) -> Tensor:
        return self.function.target(points, owners)[:, None]


def captum_map(kind: Any, options: dict[str, Any], function: ModelFunction, layer: nn.Module | None) -> Tensor:
    """Each option goes to the constructor if that names it, and otherwise to `attribute`."""
    point, name = function.point, kind.__name__
    options = {key: _argument(f"attribution_options.{name}.{key}", value, point) for key, value in options.items()}
    wraps = _WRAPPED in inspect.signature(kind).parameters
    inner = find_class(str(options.pop(_WRAPPED, "Saliency")).removeprefix(PREFIX)) if wraps else kind
    if wraps and takes_layer(inner):
        raise BadInput(f"attribution_options.{name}.{_WRAPPED} must be a method of the input, and not of a layer.")
    settings = {key: options.pop(key) for key in [*options] if key in inspect.signature(inner).parameters}
    if "target" in inspect.signature(inner.attribute).parameters:
        options["target"] = 0

    def attribute(points: Tensor, owners: Tensor) -> Tensor:
        method = inner(_Target(function), *([layer] if layer is not None else []), **settings)
        found = (kind(method) if wraps else method).attribute(points, additional_forward_args=(owners,), **options)
        while isinstance(found, tuple | list):
            found = found[0]
        return torch.detach(found)

    try:
        with warnings.catch_warnings(action="ignore"), torch.enable_grad():
            return each_alone(function, attribute)
    except (HookrunError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        raise BadInput(
            f"{PREFIX}{name} raised {explain(error)}. Its arguments go in attribution_options.{name}."
        ) from error


def _argument(key: str, value: Any, point: Tensor) -> Any:
    """A tensor, from a number, nested lists or a file, with an axis of samples first. Other lists become tuples."""
    if not key.endswith(_TENSOR_OPTIONS) or value is None:
        return tuple(value) if isinstance(value, list) else value
    try:
        if isinstance(value, str):
            path = existing_path(value, key)
            value = np.load(path) if path.suffix == ".npy" else load_tensor_file(path)
        tensor = torch.as_tensor(value, dtype=point.dtype if key.endswith("baselines") else torch.long)
        count = len(tensor) if tensor.ndim == point.ndim else 1
        return tensor.expand(count, *point.shape[1:]).to(point.device).contiguous()
    except BadInput:
        raise
    except (OSError, ValueError, TypeError, RuntimeError, EOFError) as error:
        raise BadInput(
            f"{key} must be a number, or a tensor that broadcasts to a sample's {tuple(point.shape[1:])}: "
            f"a list, or a .npy or .pt file. It raised {explain(error)}."
        ) from error
