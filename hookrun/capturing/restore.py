"""Changes to a model, and to torch, that undo themselves."""

import inspect
import pickle
import random
import sys
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from operator import is_
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from hookrun.capturing.torch_private import set_buffer, version
from hookrun.common.messages import log

_CONTAINERS = (OrderedDict, dict, list, set, deque)
_GENERATORS = (torch.Generator, np.random.RandomState, np.random.Generator, random.Random)
_ATOMS = (bool, int, float, str, type(None))
_DEPTH, _MOST_MEMBERS = 3, 1000  # how far into an attribute, and into how large a container, state is looked for
_SPOT_CHECKED_BYTES = 1 << 20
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


class Contents:
    """What some containers, objects, tensors, arrays and generators hold now. Only what changes is written to."""

    def __init__(self, values: Iterable[object], depth: int) -> None:
        self._seen: set[int] = set()
        self._empty: list[Any] = []
        self._containers: list[tuple[Any, list[Any]]] = []
        self._tensors: list[tuple[Tensor, Tensor, tuple[int, int]]] = []
        self._arrays: list[tuple[Any, Any]] = []
        self._generators: list[tuple[Any, Any]] = []
        for value in values:
            self._add(value, depth)

    def _add(self, value: Any, depth: int) -> None:
        if type(value) in _ATOMS or id(value) in self._seen:
            return
        self._seen.add(id(value))
        members: Iterable[object] = ()
        if isinstance(value, _CONTAINERS):
            members = _members(value)
            self._containers.append((value, members)) if members else self._empty.append(value)
            members = members if len(members) <= 2 * _MOST_MEMBERS else ()
        elif isinstance(value, Tensor):
            if _is_plain(value) and not isinstance(value, nn.Parameter):
                self._tensors.append((value, value.detach().clone(), _stamp(value)))
        elif isinstance(value, np.ndarray):
            if value.flags.writeable and not isinstance(value, np.memmap):
                self._arrays.append((value, value.copy()))
        elif isinstance(value, _GENERATORS) and not isinstance(value, random.SystemRandom):
            self._generators.append((value, _generator_state(value)))
        elif isinstance(value, tuple):
            members = value[:_MOST_MEMBERS]
        elif not callable(value) and not isinstance(value, ModuleType | nn.Module) and depth:
            self._add(getattr(value, "__dict__", None), depth - 1)
        for member in members if depth else ():
            self._add(member, depth - 1)

    def restore(self, thorough: bool = True) -> bool:
        """Returns whether anything had changed. Unless `thorough`, a tensor's own count of writes is trusted."""
        stale: list[tuple[Any, list[Any]]] = [(container, []) for container in filter(None, self._empty)]
        stale += [(each, held) for each, held in self._containers if not _are_same(_members(each), held)]
        for container, held in stale:
            _refill(container, held)
        changed = bool(stale)
        for number, (tensor, values, stamp) in enumerate(self._tensors):
            if (thorough or _stamp(tensor) != stamp) and not _is_same(tensor, values):
                tensor.data, changed = tensor.data.resize_as_(values).copy_(values), True
                self._tensors[number] = tensor, values, _stamp(tensor)
        for array, saved in self._arrays if thorough else ():
            if array.tobytes() != saved.tobytes():
                array[...], changed = saved, True
        return self.restore_generators() or changed

    def generator_states(self) -> list[bytes]:
        return [pickle.dumps(_generator_state(generator)) for generator, _ in self._generators]

    def restore_generators(self) -> bool:
        """Returns whether any had been drawn from."""
        before = self.generator_states()
        for generator, state in self._generators:
            if isinstance(generator, torch.Generator):
                generator.set_state(torch.from_numpy(state))
            elif isinstance(generator, np.random.Generator):
                generator.bit_generator.state = state
            else:
                generator.setstate(state) if isinstance(generator, random.Random) else generator.set_state(state)
        return before != self.generator_states()


class ModelState(Contents):
    """The attributes, buffers and hooks of a model's modules."""

    def __init__(self, model: nn.Module) -> None:
        modules = _ready_modules(model)
        buffers = (buffer for module in modules for buffer in module.buffers(recurse=False))
        super().__init__([*map(vars, modules), *buffers], _DEPTH + 1)


@contextmanager
def preserved(model: nn.Module) -> Iterator[None]:
    """Put back the model's attributes, hooks, mode and buffers, and its parameters' place, type and gradients."""
    modules, state = _ready_modules(model), ModelState(model)
    modes = [(module, module.training) for module in modules]
    parameters = [(p, p.data, p.requires_grad, p.grad) for module in modules for p in module.parameters(False)]
    buffers = [(module, *named) for module in modules for named in module.named_buffers("", False, False)]
    for parameter, *_ in parameters:
        parameter.grad = None  # `Module.to` would convert it in place
    try:
        yield
    finally:
        state.restore()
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
    contents = Contents((value for value in values if isinstance(value, _CONTAINERS)), 1)
    try:
        yield
    finally:
        contents.restore(thorough=False)


@contextmanager
def in_mode(model: nn.Module, training: bool) -> Iterator[None]:
    """Set the mode, for use within `preserved`. A `train` that takes no mode is something else, and is never called."""
    own = {type(module).train for module in model.modules()} - {nn.Module.train}
    with ExitStack() as stack:
        if not all(list(inspect.signature(train).parameters)[1:2] == ["mode"] for train in own):
            for module in model.modules():
                module.training = training
        elif any(module.training != training for module in model.modules()):
            if own:  # which may merge an adapter into the weights
                stack.enter_context(undoing_writes(model))
            model.train(training)
        yield


def _ready_modules(model: nn.Module) -> list[nn.Module]:
    return [module for module in model.modules() if not any(map(nn.parameter.is_lazy, module.parameters(False)))]


def _members(container: Any) -> list[Any]:
    """A dict's keys and then its values."""
    return [*container, *container.values()] if isinstance(container, dict) else [*container]


def _are_same(ours: list[Any], theirs: list[Any]) -> bool:
    return len(ours) == len(theirs) and all(map(is_, ours, theirs))


def _refill(container: Any, members: list[Any]) -> None:
    """Through the built-in type's own methods, since a subclass may refuse to be written to."""
    kind: Any = next(kind for kind in _CONTAINERS if isinstance(container, kind))
    kind.clear(container)
    if isinstance(container, dict):
        for key, value in zip(members, members[len(members) // 2 :], strict=False):
            kind.__setitem__(container, key, value)
    else:
        (kind.update if kind is set else kind.extend)(container, members)


def _generator_state(generator: Any) -> Any:
    if isinstance(generator, torch.Generator):
        return generator.get_state().numpy()
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.getstate() if isinstance(generator, random.Random) else generator.get_state()


def _stamp(tensor: Tensor) -> tuple[int, int]:
    return version(tensor), tensor.data_ptr() if type(tensor) is Tensor else 0


def _is_plain(tensor: Tensor) -> bool:
    special = nn.parameter.is_lazy(tensor) or tensor.is_meta or tensor.is_nested
    return tensor.layout == torch.strided and not special


def _is_same(tensor: Tensor, values: Tensor) -> bool:
    if (tensor.shape, tensor.dtype, tensor.device) != (values.shape, values.dtype, values.device):
        return False
    if tensor.is_quantized:
        return torch.equal(tensor, values)
    return torch.equal(tensor, values) or bool(((tensor == values) | (tensor.isnan() & values.isnan())).all())


class _Backup:
    """A parameter's values, kept on the CPU. On a GPU, where memory is scarce, only checksums of them stay."""

    def __init__(self, name: str, watched: Tensor, is_whole: bool) -> None:
        self._name, self._watched, self._is_whole = name, watched, is_whole
        self._save()

    def _save(self) -> None:
        self._values = self._watched.to("cpu", copy=True)
        self._checksums = None if self._watched.is_cpu else _checksums(self._watched).clone()

    def differs(self, thorough: bool) -> bool:
        if self._checksums is None:
            some = () if thorough or self._watched.nbytes < _SPOT_CHECKED_BYTES else slice(None, None, 61)
            return not _is_same(self._watched[some], self._values[some])
        return not torch.equal(_checksums(self._watched), self._checksums)

    def put_back(self) -> None:
        if self._is_whole:
            self._watched.copy_(self._values)
        else:
            self._save()
            log.warning("The model's forward writes to %s, which is too large to copy, and stays changed.", self._name)


def _checksums(tensor: Tensor) -> Tensor:
    """Its first row, and the sums of its bits along each row and each column. A small tensor is its own."""
    integers = {1: torch.int8, 2: torch.int16}.get(tensor.element_size(), torch.int32)
    bits = tensor.contiguous().view(-1).view(integers)
    if tensor.ndim < 2 or tensor.numel() < 1 << 14:
        return bits
    bits = bits.view(len(tensor), -1)
    return torch.cat([bits[0], *(bits.sum(axis, dtype=integers) for axis in (0, 1))])


@contextmanager
def undoing_writes(model: nn.Module) -> Iterator[Callable[..., bool]]:
    """Takes back what `forward` writes into parameters, as a codebook's running mean or a first-batch scale does.

    That happens at the end, and whenever the function yielded is called. It stands apart from `preserved`, so that
    many dry runs can share one copy of the weights.
    """
    named = [(name, p.data) for name, p in model.named_parameters() if _is_plain(p) and type(p.data) is Tensor]
    kept, room = [], _BACKUP_BYTES
    for name, data in sorted(named, key=lambda entry: entry[1].nbytes):
        room -= data.nbytes
        watched = data if room >= 0 else data[tuple(slice(None, None, size // 64 + 1) for size in data.shape)]
        kept.append(_Backup(name, watched, room >= 0))

    clean_looks = 0

    def undo(thorough: bool = True) -> bool:
        """Unless `thorough`, large weights are spot-checked, once two whole looks have shown no write to any."""
        nonlocal clean_looks
        changed = [backup for backup in kept if backup.differs(thorough or clean_looks < 2)]
        clean_looks = -sys.maxsize if changed else clean_looks + 1
        for backup in changed:
            backup.put_back()
        return bool(changed)

    try:
        yield undo
    finally:
        undo()
