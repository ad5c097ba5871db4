"""The taps that copy a layer's tensors, collect their gradients, and note the path through the model."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from hookrun.capturing.attention import AttentionMap, AttentionTap, HeadsTap
from hookrun.capturing.forcing import READS
from hookrun.capturing.forward import (
    METADATA,
    Call,
    Calls,
    Function,
    OperationTap,
    Tap,
    named_arguments,
)
from hookrun.capturing.frames import model_place
from hookrun.capturing.repairs import Repairs
from hookrun.capturing.torch_private import version
from hookrun.capturing.values import Unwrapped, Value, storage_of, unwrap, zero_like
from hookrun.common.records import Key, gradient_key
from hookrun.tensors import trees
from hookrun.tensors.batch import Arguments

Wanted = Mapping[str, Collection[str]]  # the kinds of tensor to take, by layer
_ATTENTION, _HEADS = frozenset({"attention", "attention_gradient"}), frozenset({"heads", "heads_gradient"})


def as_wanted(sites: Iterable[tuple[str, str]]) -> Wanted:
    """From pairs of a layer and a kind of tensor."""
    wanted: dict[str, set[str]] = {}
    for layer, kind in sites:
        wanted.setdefault(layer, set()).add(kind)
    return wanted


class Probe(NamedTuple):
    """A zero that was added to a tensor, and whose gradient is therefore that tensor's."""

    zero: Tensor
    to_value: Callable[[Tensor], Value]
    edge: Any = None  # where the whole gradient arrives, if some may come by way of the layer's other outputs


class _StandIn(NamedTuple):
    """A copy that a layer was given in place of its input."""

    given: Tensor
    copy: Tensor
    version: int


class _StaleReads(OperationTap):
    """Notices where the model writes to a probed copy and reads the original, or the other way round."""

    def __init__(self) -> None:
        super().__init__()
        self.layers: set[str] = set()
        self._twins: dict[int, list[tuple[str, Tensor, int]]] = {}  # by storage: the other tensor, and its version

    def pair(self, layer: str, original: Tensor, copy: Tensor) -> None:
        for one, other in ((original, copy), (copy, original)):
            self._twins.setdefault(storage_of(one), []).append((layer, other, version(other)))

    def handle(self, name: str, function: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._twins and name not in METADATA and name not in ("untyped_storage", "is_inference"):
            self.finished((args, kwargs))
        if name.endswith("_") and args and isinstance(args[0], Tensor):
            # A view whose base got its graph from a probe passes for a leaf, and refuses writes, until this is read.
            _ = args[0].grad_fn
        return function(*args, **kwargs)

    def finished(self, output: Any) -> None:
        for tensor in trees.tensors(output) if self._twins else ():
            twins = self._twins.get(storage_of(tensor), ())
            self.layers.update(layer for layer, twin, before in twins if version(twin) != before)


class Recorder(Tap):
    """Copies the tensors that are wanted, and adds a probe for each gradient. It serves one pass.

    `addend(zero, tensor)` is what is added for the probe `zero`, to `tensor` or to something computed from it.
    `inspect_map` is shown each attention map when its layer returns.
    """

    def __init__(
        self,
        wanted: Wanted,
        repairs: Repairs,
        addend: Callable[[Tensor, Tensor], Tensor] = lambda zero, _: zero,
        inspect_map: Callable[[Key, AttentionMap], object] = lambda *_: None,
    ) -> None:
        self.at = self.wanted = wanted
        self._repairs, self._addend, self._inspect_map = repairs, addend, inspect_map
        self.values: dict[Key, Value] = {}
        self.probes: dict[Key, Probe] = {}
        self._stand_ins: dict[Call, list[_StandIn]] = {}
        self._side_outputs: dict[Call, Any] = {}
        self._maps: dict[Call, list[AttentionMap]] = {}
        self._encoder_mask: Tensor | None = None
        self._heads: Counter[Call] = Counter()
        self._stale = _StaleReads()
        self._thawed: dict[Call, list[Tensor]] = {}

    @property
    def aliased(self) -> set[str]:
        """The layers at which handing on a copy changed the pass, which must be run again with `Repairs.aliased`."""
        return self._stale.layers

    def gradients(
        self, total: Tensor, keys: Collection[Key] | None = None, keep_graph: bool = False
    ) -> dict[Key, Value]:
        """The gradient of `total` at each probe that it depends on, or at those among `keys`."""
        probes = {key: probe for key, probe in self.probes.items() if keys is None or key in keys}
        if not probes or not total.requires_grad:
            return {}
        places = [probe.zero if probe.edge is None else probe.edge for probe in probes.values()]
        found = torch.autograd.grad(total, places, allow_unused=True, retain_graph=keep_graph)
        pairs = zip(probes.items(), found, strict=True)
        return {
            key: probe.to_value(self._at_home(gradient)) for (key, probe), gradient in pairs if gradient is not None
        }

    @contextmanager
    def attached(self, calls: Calls) -> Iterator[None]:
        self._calls, self._at_home = calls, calls.model.at_home
        with ExitStack() as stack:
            for module in calls.model.model.modules() if self._repairs.once_nested else ():
                if isinstance(module, nn.TransformerEncoder):
                    stack.callback(module.register_forward_pre_hook(self._note_mask, with_kwargs=True).remove)
            if any(_ATTENTION.intersection(kinds) for kinds in self.wanted.values()):
                stack.enter_context(AttentionTap(self._attention_wanted, self._add_map, self._addend))
            if any(_HEADS.intersection(kinds) for kinds in self.wanted.values()):
                stack.enter_context(HeadsTap(lambda: bool(self._open_for(_HEADS)), self._keep_heads))
            if any("gradient" in self.wanted.get(layer, ()) for layer in self._repairs.sharing):
                stack.enter_context(self._stale)
            try:
                yield
            finally:
                for call in [*self._thawed]:
                    self._freeze(call)
                del self._calls  # or the cycle would keep the batch's tensors until the garbage collector runs

    def enter(self, call: Call, given: Arguments) -> Arguments:
        layer, stand_ins = call.layer, []
        probed, aliased = self._wants_probe(layer, "input_gradient"), layer in self._repairs.aliased
        # A layer that works in place gets a copy, since autograd may have saved what its probe would overwrite.
        copied = self._wants_probe(layer, "gradient") and layer not in self._repairs.pure and not aliased
        # The way from one output to another shows only in a graph of the layer's own steps.
        whole = self._wants_probe(layer, "gradient") and layer in self._repairs.several and not aliased
        if whole:
            frozen = (p for p in self._calls.model[layer].parameters() if p.is_floating_point() and not p.requires_grad)
            self._thawed[call], copied = [parameter.requires_grad_() for parameter in frozen], True
        if not (probed or copied or "input" in self.wanted[layer]):
            return given

        def each(key: Key, leaf: Any) -> Any:
            plain = self._copy(key, leaf)
            if not plain.takes_probe or not (probed or copied):
                return leaf
            source = plain.data.detach() if aliased else plain.data
            if probed:
                copy = source + self._probe(key, plain)
            else:
                copy = source + zero_like(source) if whole and not source.requires_grad else source.clone()
            stand_ins.append(_StandIn(plain.data, copy, version(copy)))
            return plain.rebuild(copy)

        arguments = call.map_inputs(each, given)
        if aliased and probed:  # the layer must see the original, so the gradient through it comes from a second call
            self._side_outputs[call] = self._calls.call_aside(layer, arguments)
            return given
        self._stand_ins[call] = stand_ins
        return arguments

    def leave(self, call: Call, output: Any) -> Any:
        written = {id(each.copy): each for each in self._stand_ins.pop(call, ()) if version(each.copy) != each.version}
        side = trees.leaves(self._side_outputs.pop(call, None))
        whole = self._freeze(call)

        def each(key: Key, leaf: Any) -> Any:
            plain = self._copy(key, leaf)
            data = plain.data
            if plain.takes_probe and key.path in side:
                data.add_(side[key.path] - side[key.path].detach())
            if plain.takes_probe and self._wants_probe(call.layer, "gradient"):
                edge = torch.autograd.graph.get_gradient_edge(data) if whole and data.grad_fn is not None else None
                zero = self._probe(key, plain, edge if data is leaf else None)
                data = data.add_(zero) if call.layer in self._repairs.aliased else data + zero
                if call.layer in self._repairs.sharing and data is not plain.data and id(plain.data) not in written:
                    self._stale.pair(call.layer, plain.data, data)
            if id(plain.data) in written:  # the caller may ignore the result, and read its own tensor
                data = written.pop(id(plain.data)).given.copy_(data)
            return leaf if data is plain.data else plain.rebuild(data)

        output = call.map_outputs(each, output)
        for stand_in in written.values():
            stand_in.given.copy_(stand_in.copy)
        maps = self._maps.pop(call, [])
        for index, found in enumerate(maps):
            self._keep_map(call.key(f"attention.{index}" if len(maps) > 1 else "attention"), found)
        return output

    def finished(self, output: Any) -> None:
        self._stale.finished(output)

    def _freeze(self, call: Call) -> bool:
        """Returns whether the call was given a graph of its own steps."""
        thawed = self._thawed.pop(call, None)
        for parameter in thawed or ():
            parameter.requires_grad_(False)
        return thawed is not None

    def _wants_probe(self, layer: str, kind: str) -> bool:
        graph = torch.is_grad_enabled() or self._repairs.force_grad
        return graph and kind in self.wanted[layer] and layer not in self._repairs.unprobed

    def _copy(self, key: Key, leaf: Any) -> Unwrapped:
        plain = unwrap(leaf, self._encoder_mask if key in self._repairs.once_nested else None)
        if key.kind in self.wanted[key.layer]:
            value = plain.copy()
            self.values[key] = value._replace(tensor=self._at_home(value.tensor))
        return plain

    def _probe(self, key: Key, plain: Unwrapped, edge: Any = None) -> Tensor:
        probe = self.probes[gradient_key(key)] = Probe(zero_like(plain.data), plain.to_value, edge)
        return self._addend(probe.zero, plain.data)

    def _note_mask(self, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        padding = named_arguments("src mask src_key_padding_mask", args, kwargs).get("src_key_padding_mask")
        self._encoder_mask = None if padding is None else padding == 0

    def _open_for(self, kinds: frozenset[str]) -> list[Call]:
        return [call for call in self._calls.open if kinds.intersection(self.wanted.get(call.layer, ()))]

    def _keep_heads(self, heads: Tensor) -> Tensor:
        for call in self._open_for(_HEADS):
            number, self._heads[call] = self._heads[call], self._heads[call] + 1
            plain = self._copy(key := call.key(f"heads.{number}" if number else "heads"), heads)
            heads = heads + self._probe(key, plain) if self._wants_probe(call.layer, "heads_gradient") else heads
        return heads

    def _attention_wanted(self) -> tuple[bool, bool]:
        calls = self._open_for(_ATTENTION)
        return bool(calls), any(self._wants_probe(call.layer, "attention_gradient") for call in calls)

    def _add_map(self, found: AttentionMap) -> None:
        for call in self._open_for(_ATTENTION):
            self._maps.setdefault(call, []).append(found)

    def _keep_map(self, key: Key, found: AttentionMap) -> None:
        self.values[key] = Value(self._at_home(found.probabilities))
        self._inspect_map(key, found)
        if found.zero is not None and "attention_gradient" in self.wanted[key.layer]:
            self.probes[gradient_key(key)] = Probe(found.zero, Value)


class PathTrace(OperationTap):
    """Notes which operations each line of the model calls, and which way each of its tests of a tensor goes."""

    def __init__(self) -> None:
        super().__init__()
        self.steps: set[tuple[object, ...]] = set()
        self.reads: list[object] = []  # the outcome of each test; any other value that reaches Python equals no other

    def handle(self, name: str, function: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result = function(*args, **kwargs)
        if name not in METADATA:
            self.steps.add((*model_place(), name, result if type(result) is bool else None))
        if name in READS:
            self.reads.append(result if type(result) is bool else object())
        return result
