"""Gradients through a model's own `no_grad()` and `detach()`, with a note of each cut that was crossed."""

from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from hookrun.capturing import torch_private
from hookrun.capturing.forward import Function, OperationTap
from hookrun.capturing.frames import model_line
from hookrun.capturing.values import storage_of
from hookrun.tensors import trees
from hookrun.tensors.seeding import wobble

DETACHES = ("detach", "detach_", "data")
ESCAPES = ("numpy", "__array__", "tolist", "item", "__float__")
READS = (*ESCAPES, "__bool__", "__int__", "__index__", "__contains__", "equal", "allclose", "is_nonzero")
COPIES = ("tensor", "new_tensor")
_AUGMENTED = ("__iadd__", "__isub__", "__imul__", "__itruediv__", "__ipow__")


class Cut(NamedTuple):
    """A place where the model takes a tensor out of the graph."""

    cause: str
    how: str
    line: str
    escapes: bool = False  # the values leave torch, where no gradient can follow


class DetachEscapes(OperationTap):
    """Lets a model hand NumPy a tensor that requires a gradient only because of a probe."""

    def handle(self, name: str, function: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return function(args[0].detach(), *args[1:], **kwargs) if name in ESCAPES else function(*args, **kwargs)


class ForceGradients(OperationTap):
    """Keeps in the graph whatever depends on a probe. The parameters must be frozen."""

    def __init__(self, model: nn.Module, nudged_line: str | None = None) -> None:
        super().__init__()
        self.cuts: dict[Any, Cut] = {}  # by the graph node that bridges the cut, or that the values left from
        self.nudged_line = nudged_line  # the values that escape here are changed, to see if they matter
        self._state = {storage_of(tensor) for tensor in chain(model.parameters(), model.buffers())}
        self._graph_off_line: str | None = None

    def handle(self, name: str, function: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if name == torch_private.SET_GRAD_ENABLED:
            self._graph_off_line = None if args[0] else self._graph_off_line or model_line()
            return function(*args, **kwargs)
        inference = torch.is_inference_mode_enabled()
        if torch_private.is_in_autograd_function():  # which has a backward of its own
            return function(*args, **kwargs)
        live = [tensor for tensor in trees.tensors((args, kwargs)) if tensor.requires_grad]
        if live and name in ESCAPES:
            return function(self._escape(name, args[0]), *args[1:], **kwargs)
        if live and self._writes_state(name, args):
            with torch.no_grad():
                return function(*args, **kwargs)
        cut = None
        if live and name in DETACHES + COPIES and args[-1] is live[-1]:
            cut = Cut("detached", ".data" if name == "data" else f"{name}()", model_line())
        elif live and not torch.is_grad_enabled():
            cut = Cut("no_grad", "inference_mode()" if inference else "no_grad()", self._graph_off_line or model_line())
        if cut is None and not inference:
            return function(*args, **kwargs)
        with torch.inference_mode(False), torch.enable_grad():
            if cut and cut.cause == "detached":
                result = live[-1].view_as(live[-1]) if name in DETACHES else live[-1].clone()
            else:
                result = function(*args, **kwargs)
            given = {tensor.grad_fn for tensor in live} if not _in_place(name) else set()
            for tensor in trees.tensors(args[0] if name == "__setitem__" else result) if cut else ():
                if cut and tensor.grad_fn is not None and tensor.grad_fn not in given:
                    self.cuts[tensor.grad_fn] = cut
        return result

    def _escape(self, name: str, tensor: Tensor) -> Tensor:
        cut = Cut("detached", "NumPy" if name in ESCAPES[:2] else f"{name.strip('_')}()", model_line(), escapes=True)
        with torch.inference_mode(False), torch.enable_grad():
            self.cuts[tensor.view_as(tensor).grad_fn] = cut
        if cut.line != self.nudged_line:
            return tensor.detach()
        return tensor.detach() * (1 + 0.05 * wobble(tensor)).to(tensor.dtype)

    def _writes_state(self, name: str, args: tuple[Any, ...]) -> bool:
        """A running statistic must not join the graph, which would then outlive the batch."""
        return _in_place(name) and isinstance(args[0], Tensor) and storage_of(args[0]) in self._state

    def crossings(self, total: Tensor, escapes: set[Cut]) -> dict[int, Cut]:
        """By the `id` of each leaf: a cut on one of its ways to `total`, or one of `escapes` that it flows into."""
        pending: list[tuple[Any, Cut | None]] = [(node, cut) for node, cut in self.cuts.items() if cut in escapes]
        pending.insert(0, (total.grad_fn, None))
        seen, crossed = set(), {}
        while pending:
            node, cut = pending.pop()
            if node is None or (node, cut is None) in seen:
                continue
            seen.add((node, cut is None))
            cut = cut if cut and cut.escapes else self.cuts.get(node, cut)
            if cut and (leaf := torch_private.leaf_of(node)) is not None:
                crossed[id(leaf)] = cut
            pending += [(following, cut) for following, _ in node.next_functions]
        return crossed


def _in_place(name: str) -> bool:
    return name == "__setitem__" or (name.endswith("_") and not name.endswith("__")) or name in _AUGMENTED
