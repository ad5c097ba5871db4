"""Changes to a model, and to torch, that undo themselves."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn


@contextmanager
def patched(owner: object, name: str, value: Any) -> Iterator[None]:
    """Set an attribute of this very object, past any property or `__setattr__`."""
    attributes, missing = vars(owner), object()
    before = attributes.get(name, missing)
    attributes[name] = value
    try:
        yield
    finally:
        if before is missing:
            attributes.pop(name, None)
        else:
            attributes[name] = before


@contextmanager
def preserved(model: nn.Module) -> Iterator[None]:
    """Put back the model's attributes, hooks, mode and buffers, and its parameters' place, type and gradients."""
    modules = [module for module in model.modules() if not any(map(nn.parameter.is_lazy, module.parameters(False)))]
    modes = [(module, module.training) for module in modules]
    containers = [
        (container, container.copy())
        for module in modules
        for container in (vars(module), *vars(module).values())
        if isinstance(container, dict | list | set)
    ]
    parameters = [(p, p.data, p.requires_grad, p.grad) for module in modules for p in module.parameters(False)]
    buffers = [
        (module, name, buffer, buffer.detach().clone())
        for module in modules
        for name, buffer in module.named_buffers(recurse=False, remove_duplicate=False)
        if buffer.layout == torch.strided and not buffer.is_meta
    ]
    for parameter, *_ in parameters:
        parameter.grad = None  # `Module.to` would convert it in place
    try:
        yield
    finally:
        for container, content in containers:
            if container or content:
                container.clear()
                container.extend(content) if isinstance(container, list) else container.update(content)
        for module, training in modes:
            if module.training != training:
                module.training = training
        for parameter, data, requires_grad, grad in parameters:
            parameter.data, parameter.grad = data, None
            parameter.requires_grad_(requires_grad).grad = grad
        for module, name, buffer, values in buffers:
            module._buffers[name] = buffer
            if not torch.equal(buffer, values):
                buffer.data = buffer.data.resize_as_(values).copy_(values)
