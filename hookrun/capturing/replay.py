"""Taps that spare a pass the work that cannot differ: what precedes an edit, and logits that nothing reads."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from hookrun.capturing.forward import NOT_REPLAYED, Call, CallName, Calls, Function, OperationTap, Tap, named_arguments
from hookrun.capturing.rewrites import Diverged
from hookrun.capturing.torch_private import version
from hookrun.capturing.values import storage_of
from hookrun.tensors import trees
from hookrun.tensors.axes import last_real
from hookrun.tensors.batch import Arguments

TileAxes = Mapping[str, Mapping[str, int | None]]  # by layer and path: the axis along which copies of a batch lie
_PRODUCTS = {"linear": "input weight bias", "addmm": "bias input weight"}
_WORTH_COMPARING = 1 << 16  # weights of a linear layer
_WORTH_SKIPPING = 0.1  # of the rows, which repays copying the others


@dataclass
class _Kept:
    output: Any
    originals: list[tuple[Tensor, int]]  # with their versions, to see whether the model goes on to write to them
    inner: Counter[str]  # the calls to tapped layers that were made within it
    is_written: bool = True


@dataclass
class Memory(Tap):
    """Keeps the outputs of those of its layers that prove pure, and what went through each large linear layer."""

    at: Collection[str]
    outputs: dict[CallName, _Kept] = field(default_factory=dict)
    products: dict[int, tuple[Tensor, Tensor] | None] = field(default_factory=dict)  # by weight; None if it is reused
    keeps_products: bool = False
    rank = -1

    @contextmanager
    def attached(self, calls: Calls) -> Iterator[None]:
        self._counts, self._open = calls.counts, dict[Call, tuple[Arguments, list[int], Counter[str]]]()
        self.outputs.clear()
        self.products.clear()
        if self.keeps_products:
            with _KeepProducts(self.products):
                yield
        else:
            yield
        for kept in self.outputs.values():
            kept.is_written = any(version(tensor) != before for tensor, before in kept.originals)
            kept.originals = []

    def enter(self, call: Call, given: Arguments) -> Arguments:
        self._open[call] = given, [*map(version, trees.tensors(given))], self._counts.copy()
        return given

    def computed(self, call: Call, output: Any) -> None:
        given, versions, counts = self._open.pop(call)
        inputs, outputs = trees.tensors(given), trees.tensors(output)
        is_pure = [*map(version, inputs)] == versions and not {*map(storage_of, inputs)} & {*map(storage_of, outputs)}
        if is_pure and outputs and _is_plain(output):
            copy = trees.map_tensors(lambda tensor: tensor.detach().clone(), output)
            originals = [(tensor, version(tensor)) for tensor in outputs]
            self.outputs[call.layer, call.number] = _Kept(copy, originals, self._counts - counts)

    @property
    def largest_bytes(self) -> int:
        return max((each.nbytes for kept in self.outputs.values() for each in trees.tensors(kept.output)), default=0)


def _is_plain(output: Any) -> bool:
    if isinstance(output, tuple | list | dict):
        return all(map(_is_plain, output.values() if isinstance(output, dict) else output))
    return output is None or (type(output) is Tensor and output.layout == torch.strided and not output.is_nested)


class Replay(Tap):
    """Answers calls from the memory of the unedited pass, until a layer in `live` has been changed.

    `live` are the layers that are edited or recorded, so that no call which holds one is skipped. Those in `entered`
    must themselves run, and those in `changing` end the replay. The batch is `copies` of the remembered one.
    """

    def __init__(
        self,
        memory: Memory,
        axes: TileAxes,
        copies: int,
        live: Collection[str],
        entered: Collection[str],
        changing: Collection[str],
    ) -> None:
        self.at = {*axes, *live}
        self._memory, self._axes, self._copies = memory, axes, copies
        self._live, self._entered, self._changing = live, entered, changing
        self._lent: list[tuple[Tensor, int]] = []

    @contextmanager
    def attached(self, calls: Calls) -> Iterator[None]:
        self._counts, self._has_ended = calls.counts, False
        yield
        if any(version(tensor) != before for tensor, before in self._lent):
            raise Diverged

    def enter(self, call: Call, given: Arguments) -> Arguments:
        self._has_ended |= call.layer in self._changing and call.layer in self._entered
        return given

    def leave(self, call: Call, output: Any) -> Any:
        self._has_ended |= call.layer in self._changing
        return output

    def replay(self, call: Call) -> Any:
        kept = self._memory.outputs.get((call.layer, call.number))
        if kept is None or self._has_ended or call.layer in self._entered or call.layer not in self._axes:
            return NOT_REPLAYED
        if any(layer in self._live for layer in kept.inner):
            return NOT_REPLAYED
        self._counts.update(kept.inner)

        def tiled(path: str, tensor: Tensor) -> Tensor:
            if self._copies > 1 and (axis := self._axes[call.layer][path]) is not None:
                return torch.cat([tensor] * self._copies, axis)
            if kept.is_written or call.layer in self._live:
                return tensor.clone()
            self._lent.append((tensor, version(tensor)))
            return tensor

        return trees.map_leaves(tiled, kept.output)


def product(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any] | None:
    """The arguments by name, in the function's order, if this is a large linear layer's own operation."""
    if name not in _PRODUCTS or (name == "addmm" and kwargs):
        return None
    call = named_arguments(_PRODUCTS[name], args, kwargs)
    given, weight = call["input"], call["weight"]
    is_plain = type(given) is Tensor and not given.is_nested and given.layout == torch.strided
    is_constant = type(weight) is nn.Parameter and type(call.get("bias")) is not Tensor and weight.ndim == 2
    if not (is_plain and is_constant and weight.numel() >= _WORTH_COMPARING):
        return None
    return {name: call.get(name) for name in _PRODUCTS[name].split()}


class _KeepProducts(OperationTap):
    def __init__(self, products: dict[int, tuple[Tensor, Tensor] | None]) -> None:
        super().__init__()
        self._products = products

    def handle(self, name: str, function: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result = function(*args, **kwargs)
        if call := product(name, args, kwargs):
            given, output = (each.detach().reshape(-1, each.shape[-1]).clone() for each in (call["input"], result))
            self._products[id(call["weight"])] = None if id(call["weight"]) in self._products else (given, output)
        return result


class ChangedRows(OperationTap):
    """Multiplies only the rows that differ from the unedited pass's, bit for bit: none that precede a causal edit.

    `idle` flags, by weight, the rows that nothing reads, which are not multiplied either.
    """

    rank = -1

    def __init__(self, memory: Memory, idle: Mapping[int, Tensor]) -> None:
        super().__init__()
        self._products, self._idle = memory.products, idle

    def handle(self, name: str, function: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        call = product(name, args, kwargs)
        if call is None or (kept := self._products.get(id(call["weight"]))) is None:
            return function(*args, **kwargs)
        given, (before, output) = call["input"], kept
        if given.requires_grad or given.dtype != before.dtype or given.numel() % before.numel():
            return function(*args, **kwargs)
        rows, idle = given.reshape(-1, before.shape[1]), self._idle.get(id(call["weight"]))
        same = _unchanged(rows, before, idle)
        if same.sum() < _WORTH_SKIPPING * len(rows):
            return function(*args, **kwargs)
        skipped, changed = same.nonzero()[:, 0], (~same).nonzero()[:, 0]
        result = output.new_empty(len(rows), output.shape[1]).index_copy_(0, skipped, output[skipped % len(before)])
        if len(changed):
            result.index_copy_(0, changed, function(*(call | {"input": rows.index_select(0, changed)}).values()))
        return result.view(*given.shape[:-1], -1)


def _unchanged(rows: Tensor, before: Tensor, idle: Tensor | None) -> Tensor:
    """Flags for the rows that are idle or as they were. Most that changed show it in their first few values."""
    places = torch.arange(len(rows), device=rows.device) % len(before)
    same = torch.zeros_like(places, dtype=torch.bool) if idle is None else idle[places]
    likely = ((rows[:, :8] == before[places, :8]).all(1) & ~same).nonzero()[:, 0]
    return same.index_put_((likely,), (rows[likely] == before[places[likely]]).all(1))


class Offsets(OperationTap):
    """Adds a tensor of (row, feature) to the results of some linear layers, which are given by weight."""

    rank = -1

    def __init__(self, offsets: Mapping[int, Tensor]) -> None:
        super().__init__()
        self._offsets = offsets

    def handle(self, name: str, function: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result, call = function(*args, **kwargs), product(name, args, kwargs)
        offset = self._offsets.get(id(call["weight"])) if call else None
        return result if offset is None else result + offset.view_as(result)


class LastPosition(Tap):
    """Gives a language model's head only the position that the target reads, which `mask` says."""

    def __init__(self, head: str, mask: Tensor | None) -> None:
        self.at, self._mask = [head], mask

    def enter(self, call: Call, given: Arguments) -> Arguments:
        states, *others = given.args
        if states.ndim != 3 or (self._mask is not None and states.shape[:2] != self._mask.shape):
            raise Diverged
        return Arguments((last_real(states, 1, self._mask)[:, None], *others), given.kwargs)
