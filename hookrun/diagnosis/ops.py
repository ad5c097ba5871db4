"""What a model does in one pass, operation by operation."""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_hook

from hookrun.capturing import torch_private
from hookrun.capturing.forcing import COPIES, DETACHES, ESCAPES
from hookrun.capturing.forward import Function, named_arguments
from hookrun.capturing.frames import model_line, running_modules, torch_files
from hookrun.capturing.hooks import TensorHooks
from hookrun.capturing.repairs import Repairs
from hookrun.common.patterns import ROOT
from hookrun.diagnosis.dry import DryRuns, difference
from hookrun.diagnosis.logits import Heads
from hookrun.tensors import trees
from hookrun.tensors.batch import Sample

_FUSED = ("attention", "attn", "flash", "fmha")
_READS = (*ESCAPES, "__bool__", "__int__", "__index__", "__contains__", "equal", "allclose", "is_nonzero")
_SELECTS = ("nonzero", "argwhere", "masked_select", "unique", "unique_consecutive", "nms", "repeat_interleave")
_SORTS = ("sort", "argsort", "topk")


class Use(NamedTuple):
    """A function that was given a layer's weights outside any call to the layer."""

    function: str
    line: str
    user: str  # the layer that was running
    own_operation: bool


class OpTrace(TensorHooks):
    """The tap that notes, from each operation of one pass, what the later checks need to know."""

    def __init__(self, dry: DryRuns, count: int, lenders: Collection[str] = ()) -> None:
        super().__init__(dry.layers)
        self._dry, self._count = dry, count
        self._lenders = [(layer, {id(p) for p in dry.layers[layer].parameters()}) for layer in lenders]
        self._lent = set().union(*(weights for _, weights in self._lenders))
        self.called: dict[int, nn.Module] = {}  # by id, in the order in which they last returned
        self.fused: dict[str, str] = {}  # the layers that call a fused kernel, and the line
        self.uses: dict[str, list[Use]] = {}
        self.grids: set[tuple[int, ...]] = set()  # the heights and widths that convolutions and poolings make
        self.uses_multihead = False
        self.may_cut = False
        self.reads = 0  # how often a value reaches Python, where it may steer the control flow
        self.selects = False  # values decide a shape or an order
        self.shuffle_line: str | None = None  # where it first puts a tensor's rows in another order
        self.after_shuffle: set[int] = set()  # the modules that return after that, by id
        self.heads = Heads()
        self.masks = False  # it treats some positions as padding
        self.joins: set[tuple[int, ...]] = set()  # the lengths of the token sequences that it concatenates
        self.largest_bytes = 0
        self.output: Any = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is nn.functional.multi_head_attention_forward:
            self.uses_multihead = True
            self.masks |= (kwargs or {}).get("key_padding_mask") is not None
        return super().__torch_function__(func, types, args, kwargs)

    def handle(self, name: str, function: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result = super().handle(name, function, args, kwargs)
        given = trees.tensors((args, kwargs))
        if any(word in name for word in _FUSED):
            self.fused.setdefault(self._running(), model_line())
        cuts = name in DETACHES + ESCAPES or (name in COPIES and bool(given)) or name == torch_private.SET_GRAD_ENABLED
        self.may_cut |= cuts or torch.is_inference_mode_enabled()
        by_mask = name == "__getitem__" and any(index.dtype == torch.bool for index in given[1:])
        selects = name in _SELECTS and (name != "repeat_interleave" or len(given) > 1)
        sorts = name in _SORTS and given[0].numel() == self._count
        self.selects |= by_mask or selects or sorts or (name == "where" and len(args) == 1)
        if self.shuffle_line is None and self._shuffles(name, given, result):
            self.shuffle_line, self.selects = model_line(), True
        self.reads += max(given[0].numel(), 1) if name in ESCAPES else name in _READS
        if isinstance(result, Tensor) and not result.is_nested:
            if result.layout == torch.strided and not torch_private.is_view(result):
                self.largest_bytes = max(self.largest_bytes, result.nbytes)
            if result.ndim == 4 and ("conv" in name or "pool" in name or name == "interpolate"):
                self.grids.add(tuple(result.shape[2:]))
            if name in ("cat", "concat", "concatenate") and result.ndim == 3:
                axis = named_arguments("tensors dim", args, kwargs).get("dim", 0)
                self.joins.add(tuple(part.shape[axis] for part in given if part.ndim == 3))
            if any(id(tensor) in self._lent for tensor in given):
                self._note_use(name, given, result)
        self.heads.note(name, given, result)
        self.masks |= name == torch_private.PACK_SEQUENCE or self._compares_with_lengths(name, given, result)
        return result

    @property
    def data_dependent(self) -> bool:
        return self.selects or self.reads > 0

    def _shuffles(self, name: str, given: list[Tensor], result: Any) -> bool:
        """As in `x[order]`. Packing does it too, but torch's own code always undoes that."""
        if name not in ("__getitem__", "index_select") or len(given) != 2 or self._count == 1 or result.is_nested:
            return False
        source, order = given
        is_order = order.shape == (self._count,) and order.dtype == torch.int64
        return is_order and source.ndim > 1 and result.shape == source.shape and not _is_called_by_torchs_rnn()

    def _compares_with_lengths(self, name: str, given: list[Tensor], result: Any) -> bool:
        """As in `torch.arange(steps) < lengths[:, None]`."""
        if name.strip("_") not in ("lt", "le", "gt", "ge") or len(given) != 2 or result.numel() <= self._count:
            return False
        return any(tensor.numel() == self._count and not tensor.is_floating_point() for tensor in given)

    def _running(self) -> str:
        return next(filter(None, map(self._dry.layers.name_of, running_modules())), ROOT)

    def _note_use(self, name: str, given: list[Tensor], result: Tensor) -> None:
        for layer, weights in self._lenders:
            if any(id(tensor) in weights for tensor in given):
                own = id(given[0]) not in weights and self._gives(self._dry.layers[layer], given[0], result)
                self.uses.setdefault(layer, []).append(Use(name, model_line(), self._running(), own))

    def _gives(self, module: nn.Module, argument: Tensor, result: Tensor) -> bool:
        try:
            ours = module.forward(argument.clone())
        except Exception:
            return False
        return isinstance(ours, Tensor) and difference(ours.detach(), result.detach()) <= self._dry.rounding


def _is_called_by_torchs_rnn() -> bool:
    return bool(torch_files() & torch_private.RECURRENT_FILES)


class PlainRun(NamedTuple):
    """A pass of the model as it came, with no hook on it."""

    samples: list[Sample]
    graph: bool
    repairs: Repairs  # which say only whether it needs its graph
    output: Any
    ops: OpTrace


def trace_ops(
    dry: DryRuns, samples: Sequence[Sample], repairs: Repairs, lenders: Collection[str] = (), graph: bool = False
) -> OpTrace:
    """Run the model under an `OpTrace`, which also notes what is done with the weights of `lenders`."""
    ops = OpTrace(dry, len(samples), lenders)

    def note(module: nn.Module, *_: Any) -> None:
        ops.called.pop(id(module), None)
        ops.called[id(module)] = module
        if ops.shuffle_line:
            ops.after_shuffle.add(id(module))

    with register_module_forward_hook(note):
        ops.output = dry.run(samples, repairs, ops, graph=graph).output
    return ops
