"""Plain tensors from what layers pass on, which may be nested, packed, sparse, quantised or complex."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence, pad_packed_sequence

from hookrun.capturing.torch_private import ragged_axis


class Value(NamedTuple):
    """A plain tensor. If it was nested or packed, axis 0 is the sample, and `sizes` holds each row's real shape."""

    tensor: Tensor
    sizes: Tensor | None = None
    was_quantized: bool = False

    @property
    def is_float(self) -> bool:
        return self.tensor.is_floating_point() and not self.was_quantized


class Unwrapped(NamedTuple):
    """A tensor of any layout, as plain `data` with the ways back."""

    data: Tensor
    rebuild: Callable[[Tensor], Any]  # what the model expects, around other data
    to_value: Callable[[Tensor], Value]  # for the data, or for its gradient

    @property
    def takes_probe(self) -> bool:
        data = self.data
        return (data.is_floating_point() or data.is_complex()) and data.layout == torch.strided and not data.is_nested

    def copy(self) -> Value:
        data = self.data.detach()
        if data.layout == torch.strided and not data.is_nested:
            data = data.clone(memory_format=torch.contiguous_format)
        return self.to_value(data)


def unwrap(leaf: Tensor | PackedSequence, real: Tensor | None = None) -> Unwrapped:
    """`real` flags the positions (sample, token) that count, where a fast path would have dropped the rest."""
    if isinstance(leaf, PackedSequence):
        _, *order = leaf
        return Unwrapped(leaf.data, lambda data: PackedSequence(data, *order), lambda data: _unpack(data, order))
    if leaf.is_nested and leaf.layout == torch.jagged:
        jagged: Any = leaf
        offsets, lengths, axis = jagged.offsets(), jagged.lengths(), ragged_axis(jagged)

        def nest(data: Tensor) -> Tensor:
            return torch.nested.nested_tensor_from_jagged(data, offsets, lengths, jagged_dim=axis)

        return Unwrapped(leaf.values(), nest, lambda data: pad_rows(nest(data).unbind()))
    if leaf.is_nested:
        return Unwrapped(leaf, _same, lambda data: pad_rows(data.unbind()))
    if real is not None and leaf.shape[:2] == real.shape:
        return Unwrapped(leaf, _same, lambda data: _keep_real(data, real))
    return Unwrapped(leaf, _same, _plain)


def zero_like(data: Tensor) -> Tensor:
    """A leaf that takes no memory, and leaves every bit of `data` as it is when added to it (hence minus zero)."""
    return torch.full((), -0.0, dtype=data.dtype, device=data.device).expand(data.shape).requires_grad_()


def storage_of(tensor: Tensor) -> int:
    """A number that a tensor shares with its views, for as long as they live."""
    is_plain = tensor.layout == torch.strided and not tensor.is_nested and type(tensor) in (Tensor, torch.nn.Parameter)
    return (is_plain and tensor.untyped_storage().data_ptr()) or id(tensor)


def _same(data: Tensor) -> Tensor:
    return data


def _plain(data: Tensor) -> Value:
    if data.is_quantized:
        return Value(data.dequantize(), was_quantized=True)
    if data.layout != torch.strided:
        data = data.to_dense()
    return Value(torch.view_as_real(data.resolve_conj()) if data.is_complex() else data)


def pad_rows(rows: Sequence[Tensor]) -> Value:
    sizes = torch.tensor([row.shape for row in rows])
    padded = rows[0].new_zeros(len(rows), *sizes.amax(0).tolist())
    for index, row in enumerate(rows):
        padded[index][tuple(map(slice, row.shape))] = row
    return Value(padded, sizes)


def _unpack(data: Tensor, order: list[Any]) -> Value:
    padded, lengths = pad_packed_sequence(PackedSequence(data, *order), batch_first=True)
    return Value(padded, _sizes(padded, lengths))


def _keep_real(data: Tensor, real: Tensor) -> Value:
    padding = ~real.reshape(real.shape + (1,) * (data.ndim - 2))
    return Value(data.masked_fill(padding, 0), _sizes(data, real.sum(1)))


def _sizes(padded: Tensor, lengths: Tensor) -> Tensor:
    sizes = lengths.new_tensor(padded.shape[1:]).repeat(len(padded), 1)
    sizes[:, 0] = lengths
    return sizes
