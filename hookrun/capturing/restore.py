"""Changes to a model, and to torch, that undo themselves."""

import random
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from hookrun.capturing.torch_private import set_buffer
from hookrun.common.messages import log

_CONTAINERS = (dict, list, set, deque)
_BACKUP_BYTES = 512 << 20  # of parameters, the smallest first; the rest are only spot-checked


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
    held = [value for module in modules for value in vars(module).values()]
    parameters = [(p, p.data, p.requires_grad, p.grad) for module in modules for p in module.parameters(False)]
    buffers = [(module, *named) for module in modules for named in module.named_buffers("", False, False)]
    undos = _undos([*map(vars, modules), *held, *_within(held), *(buffer for *_, buffer in buffers)])
    for parameter, *_ in parameters:
        parameter.grad = None  # `Module.to` would convert it in place
    try:
        yield
    finally:
        for undo in undos:
            undo()
        for module, training in modes:
            if module.training != training:
                module.training = training
        for parameter, data, requires_grad, grad in parameters:
            parameter.data, parameter.grad = data, None
            parameter.requires_grad_(requires_grad).grad = grad
        for module, name, buffer in buffers:
            set_buffer(module, name, buffer)


@contextmanager
def contents_kept(values: Iterable[object]) -> Iterator[None]:
    """Put back what those of `values` that are containers hold, and the containers in them."""
    containers = [value for value in values if isinstance(value, _CONTAINERS)]
    undos = _undos([*containers, *_within(containers)])
    try:
        yield
    finally:
        for undo in undos:
            undo()


def _within(values: Iterable[object]) -> Iterator[object]:
    """The containers in containers, as in `features[name].append(output)`."""
    for value in values:
        if isinstance(value, dict | list) and 0 < len(value) <= 1000:
            yield from (x for x in (value.values() if isinstance(value, dict) else value) if isinstance(x, _CONTAINERS))


def _undos(values: Iterable[object]) -> list[Callable[[], object]]:
    return [undo for undo in map(_undo_for, values) if undo]


def _undo_for(value: object) -> Callable[[], object] | None:
    """What takes a mutable attribute back to how it is now."""
    if isinstance(value, _CONTAINERS):
        return partial(_refill, value, value.copy())
    if isinstance(value, Tensor) and _is_plain(value):
        return partial(_rewrite, value, value.detach().clone())
    if isinstance(value, np.ndarray) and value.flags.writeable and not isinstance(value, np.memmap):
        return partial(np.copyto, value, value.copy())
    if isinstance(value, torch.Generator | np.random.RandomState):
        return partial(value.set_state, value.get_state())  # type: ignore[arg-type]
    if isinstance(value, np.random.Generator):
        return partial(setattr, value.bit_generator, "state", value.bit_generator.state)
    if type(value) is random.Random:
        return partial(value.setstate, value.getstate())
    return None


def _refill(container: Any, content: Any) -> None:
    if container or content:
        container.clear()
        container.extend(content) if isinstance(container, list | deque) else container.update(content)


def _rewrite(tensor: Tensor, values: Tensor) -> None:
    if not _is_same(tensor, values):
        tensor.data = tensor.data.resize_as_(values).copy_(values)


def _is_plain(tensor: Tensor) -> bool:
    special = nn.parameter.is_lazy(tensor) or tensor.is_meta or tensor.is_nested
    return tensor.layout == torch.strided and not special


def _is_same(tensor: Tensor, values: Tensor) -> bool:
    if (tensor.shape, tensor.dtype, tensor.device) != (values.shape, values.dtype, values.device):
        return False
    return torch.equal(tensor, values) or bool(((tensor == values) | (tensor.isnan() & values.isnan())).all())


@contextmanager
def undoing_writes(model: nn.Module) -> Iterator[Callable[[], None]]:
    """Takes back what `forward` writes into parameters, as a codebook's running mean or a first-batch scale does.

    That happens at the end, and whenever the function yielded is called. It stands apart from `preserved`, so that
    many dry runs can share one copy of the weights.
    """
    named = [(name, p.data) for name, p in model.named_parameters() if _is_plain(p) and type(p.data) is Tensor]
    kept, room = [], _BACKUP_BYTES
    for name, data in sorted(named, key=lambda entry: entry[1].nbytes):
        room -= data.nbytes
        watched = data if room >= 0 else data[tuple(slice(None, None, size // 64 + 1) for size in data.shape)]
        kept.append((name, watched, watched.clone(), room >= 0))

    def undo() -> None:
        for name, watched, values, is_whole in kept:
            if _is_same(watched, values):
                continue
            if is_whole:
                watched.copy_(values)
            else:
                values.copy_(watched)
                log.warning("The model's forward writes to %s, which is too large to copy, and stays changed.", name)

    try:
        yield undo
    finally:
        undo()
