"""What a model does in one pass, operation by operation."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate
from operator import mul
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_hook

from hookrun.capturing import torch_private
from hookrun.capturing.forcing import COPIES, DETACHES, ESCAPES, READS
from hookrun.capturing.forward import Calls, Function, OperationTap, named_arguments
from hookrun.capturing.frames import model_line, running_modules, torch_files
from hookrun.capturing.hooks import TensorHooks
from hookrun.capturing.layers import Weights
from hookrun.capturing.repairs import Repairs
from hookrun.common.patterns import ROOT
from hookrun.diagnosis.dry import DryRuns, difference
from hookrun.diagnosis.logits import Heads
from hookrun.tensors import trees
from hookrun.tensors.batch import Sample

_FUSED = ("attention", "attn", "flash", "fmha")
_SELECTS = ("nonzero", "argwhere", "masked_select", "unique", "unique_consecutive", "nms", "repeat_interleave")
_REVERSING = ("flip", "fliplr", "flipud", "gather", "take_along_dim", "index_select")
_SORTS = ("sort", "argsort", "topk")


class Use(NamedTuple):
    """A function that was given a layer's weights outside any call to the layer."""

    function: str
    line: str
    user: str  # the layer that was running
    own_operation: bool


class SizeTrace(OperationTap):
    """Notes the operations that change the length of an axis."""

    def __init__(self) -> None:
        super().__init__()
        self.grids: set[tuple[int, ...]] = set()  # the heights and widths that convolutions and poolings make
        self.volumes: set[tuple[int, ...]] = set()  # the same, with a depth
        self.first_convolved: tuple[int, ...] = ()  # the channels and the sides of what is convolved first
        self.joins: set[tuple[int, ...]] = set()  # the lengths of the token sequences that the model concatenates
        self.padded: set[tuple[int, int]] = set()  # the length before and after something was added at the end
        self.trimmed: set[tuple[int, int]] = (
            set()
        )  # what is kept of a convolution's result, from its start, and of what
        self._lengthened: set[tuple[int, ...]] = set()  # the shapes of the results that are longer than their input
        self.strides: list[int] = []  # by what factor each convolution or pooling shortened an axis

    def handle(self, name: str, function: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result = function(*args, **kwargs)
        self.note(name, args, kwargs, result)
        return result

    def note(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> None:
        if not isinstance(result, Tensor) or result.is_nested:
            return
        if "conv" in name or "pool" in name or name in ("interpolate", "unfold", "stft"):
            if result.ndim == 4 and name not in ("unfold", "stft"):
                self.grids.add(tuple(result.shape[2:]))
            if result.ndim == 5 and name not in ("unfold", "stft"):
                self.volumes.add(tuple(result.shape[2:]))
            given = trees.tensors((args, kwargs))[0]
            if name in ("conv2d", "conv3d") and not self.first_convolved:
                self.first_convolved = tuple(given.shape[-1 - int(name[4]) :])
            if "conv" in name and result.shape[-1] > given.shape[-1]:
                self._lengthened.add(tuple(result.shape))
            if given.ndim and result.ndim and result.shape[-1]:
                self.strides.append(max(round(given.shape[-1] / result.shape[-1]), 1))
        elif name in ("cat", "concat", "concatenate"):
            call = named_arguments("tensors dim", args, kwargs)
            lengths = tuple(part.shape[call.get("dim", 0)] for part in call["tensors"] if part.ndim == result.ndim)
            if result.ndim == 3:
                self.joins.add(lengths)
            if len(lengths) == 2 and call["tensors"][1].numel() and _is_uniform(call["tensors"][1], call.get("dim", 0)):
                self.padded.add((lengths[0], sum(lengths)))
        elif name in ("__getitem__", "narrow") and tuple(args[0].shape) in self._lengthened:  # as a causal one does
            if result.shape[:-1] == args[0].shape[:-1] and result.data_ptr() == args[0].data_ptr():
                self.trimmed.add((result.shape[-1], args[0].shape[-1]))
        elif name == "pad":
            call = named_arguments("input pad", args, kwargs)
            sides = zip(reversed(call["input"].shape), call["pad"][::2], call["pad"][1::2], strict=False)
            self.padded |= {(size, size + after) for size, before, after in sides if after > 0 == before}

    def total_strides(self) -> set[int]:
        return set(accumulate(self.strides, mul))


def _is_uniform(tensor: Tensor, dim: int) -> bool:
    return tensor.layout == torch.strided and bool((tensor == tensor.narrow(dim, 0, 1)).all())


class OpTrace(TensorHooks):
    """The tap that notes, from each operation of one pass, what the later checks need to know."""

    def __init__(self, dry: DryRuns, count: int, lenders: Collection[str] = ()) -> None:
        super().__init__(dry.layers)
        self._dry, self._count = dry, count
        self._weights = Weights(dry.layers, lenders)
        self.called: dict[int, nn.Module] = {}  # by id, in the order in which they last returned
        self.fused: dict[str, str] = {}  # the layers that call a fused kernel, and the line
        self.uses: dict[str, list[Use]] = {}
        self.sizes = SizeTrace()
        self.uses_multihead = False
        self.may_cut = False
        self.reads = 0  # how often a value reaches Python, where it may steer the control flow
        self.reads_numbers = False  # and not only whether a test holds
        self.after_reads: set[int] = set()  # the modules that return after the last of them, by id
        self.selects = False  # values decide a shape or an order
        self.shuffle_line: str | None = None  # where it first puts a tensor's rows in another order
        self.after_shuffle: set[int] = set()  # the modules that return after that, by id
        self.may_reverse = False  # it flips floats or token ids, or picks them by an index
        self.heads = Heads()
        self.masks = False  # it treats some positions as padding
        self.largest_bytes = 0
        self.output: Any = None

    @contextmanager
    def attached(self, calls: Calls) -> Iterator[None]:
        with self._weights.watched(), self:
            yield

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
        by_index = name == "__getitem__" and len(given) > 1 and given[0].ndim > 1 and not by_mask
        self.may_reverse |= (name in _REVERSING or by_index) and given[0].dtype != torch.bool
        self.reads += max(given[0].numel(), 1) if name in ESCAPES else name in READS
        if name in READS:
            self.reads_numbers |= type(result) is not bool
            self.after_reads.clear()
        if isinstance(result, Tensor) and not result.is_nested:
            if result.layout == torch.strided and not torch_private.is_view(result):
                self.largest_bytes = max(self.largest_bytes, result.nbytes)
            if self._weights.owners(given):
                self._note_use(name, given, result)
        self.heads.note(name, given, result)
        self.sizes.note(name, args, kwargs, result)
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
        for layer in self._weights.owners(given):
            if not self._weights.is_being_made:
                own = layer not in self._weights.owners(given[:1]) and self._gives(layer, given[0], result)
                self.uses.setdefault(layer, []).append(Use(name, model_line(), self._running(), own))

    def _gives(self, layer: str, argument: Tensor, result: Tensor) -> bool:
        try:
            ours = self._dry.layers[layer].forward(argument.clone())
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
        ops.after_reads.add(id(module))
        if ops.shuffle_line:
            ops.after_shuffle.add(id(module))

    with register_module_forward_hook(note):
        ops.output = dry.run(samples, repairs, ops, graph=graph).output
    return ops
