"""Float32 arithmetic on weights that are kept in 16 bits, so that a model needs no more memory than it came with."""

from collections.abc import Iterable
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from hookrun.capturing.torch_private import version
from hookrun.capturing.values import storage_of
from hookrun.tensors import trees

# The gradient at their input needs the weight alone.
_PRODUCTS = ("linear", "matmul", "__matmul__", "mm", "addmm", "conv1d", "conv2d", "conv3d", "conv_transpose2d")
_VIEWS = ("T", "mT", "H", "mH", "real")
_READ_NO_VALUE = ("dim", "size", "numel", "stride", "untyped_storage", "data_ptr", "requires_grad_", "register_hook")


class WritesWeights(Exception):
    """The model may write to a weight, which a passing copy would lose."""


class Widening(TorchFunctionMode):
    """Hands each operation a copy of its narrow weights in `dtype`. The model sees what it would after `.to(dtype)`."""

    def __init__(self, weights: Iterable[Tensor], dtype: torch.dtype) -> None:
        super().__init__()
        self._weights, self._dtype = {id(weight): weight for weight in weights}, dtype

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        narrow = [t for t in trees.tensors((args, kwargs)) if id(t) in self._weights and t.dtype != self._dtype]
        if not narrow or name in _READ_NO_VALUE or name.startswith("is_"):
            return func(*args, **kwargs)
        if name in ("__get__", "__set__") and (attribute := func.__self__.__name__) not in _VIEWS:
            if attribute == "data":
                raise WritesWeights("it uses a weight's .data")
            return self._dtype if attribute == "dtype" else func(*args, **kwargs)
        if name in _PRODUCTS and torch.is_autocast_enabled(narrow[0].device.type):  # which would narrow it again
            return func(*args, **kwargs)
        wide = {id(weight): weight.to(self._dtype) for weight in narrow}
        before = [version(copy) for copy in wide.values()]
        args, kwargs = trees.map_tensors(lambda tensor: wide.get(id(tensor), tensor), (args, kwargs))
        with self._saving_originals(wide) if name in _PRODUCTS else nullcontext():
            result = func(*args, **kwargs)
        if before != [version(copy) for copy in wide.values()]:
            raise WritesWeights(f"{name} writes to a weight")
        return result

    def _saving_originals(self, wide: dict[int, Tensor]) -> torch.autograd.graph.saved_tensors_hooks:
        """Or else the graph would hold a wide copy of every weight until the backward pass."""
        originals, dtype = {storage_of(copy): self._weights[key].detach() for key, copy in wide.items()}, self._dtype

        def pack(saved: Tensor) -> Any:
            original = originals.get(storage_of(saved))
            geometry = None if original is None else (saved.shape, saved.stride(), saved.storage_offset())
            return saved.detach() if original is None else original, geometry

        def unpack(packed: Any) -> Tensor:
            tensor, geometry = packed
            result: Tensor = tensor if geometry is None else tensor.to(dtype).as_strided(*geometry)
            return result

        return torch.autograd.graph.saved_tensors_hooks(pack, unpack)
