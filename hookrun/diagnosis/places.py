"""Where in the input each value of a pass comes from, found by taking coordinates through the model's operations.

Sizes cannot tell rows of patches from windows of them, nor where the class token went. A tensor that is made by an
operation with no rule here has no places, and so proves nothing.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.weak import WeakIdKeyDictionary

from hookrun.capturing.forward import METADATA, Function, OperationTap, named_arguments
from hookrun.tensors import trees
from hookrun.tensors.batch import Batch
from hookrun.tensors.inputs import Input, Volume

# For each side of the input, a coordinate from 1 that broadcasts to the tensor. It is 0 for a value from no place.
Places = tuple[Tensor, ...]

_MOVES = {"view", "view_as", "reshape", "reshape_as", "flatten", "unflatten", "squeeze", "unsqueeze", "permute"}
_MOVES |= {"transpose", "swapaxes", "swapdims", "movedim", "moveaxis", "t", "T", "mT", "flip", "roll", "rot90"}
_MOVES |= {"cat", "concat", "concatenate", "stack", "chunk", "split", "split_with_sizes", "tensor_split", "unbind"}
_MOVES |= {"__getitem__", "select", "narrow", "index_select", "gather", "take_along_dim", "scatter", "unfold"}
_MOVES |= {"expand", "expand_as", "repeat", "repeat_interleave", "tile", "pixel_shuffle", "pixel_unshuffle"}
_REDUCTIONS = {"mean", "sum", "amax", "amin", "max", "min", "logsumexp"}
_PRODUCTS = {"matmul", "__matmul__", "mm", "bmm", "addmm", "baddbmm"}
_ALONG_FEATURES = {"linear", "scaled_dot_product_attention", "lstm", "gru", "rnn_tanh", "rnn_relu", "fft_rfft"}
_MOST_COLOURS = 4
_STEERING = {"sort", "argsort", "topk", "argmax", "argmin", "nonzero", "randperm", "multinomial"}


class PlaceTrace(OperationTap):
    """Follows the inputs that were given to `start` through one pass."""

    def __init__(self) -> None:
        super().__init__()
        self._places: Any = WeakIdKeyDictionary()
        self.picked: dict[int, set[int]] = {}  # by the length of a sequence: the tokens that are taken from it alone
        self.is_steered = False  # values may decide which token goes where
        self.mixes_places = False  # a linear layer runs across positions, so a tensor of no place may lie any way round
        self.sizes: set[tuple[int, ...]] = set()  # of the inputs' sides

    def start(self, batch: Batch, sides: Mapping[str, Sequence[int]]) -> None:
        """`sides` are axes of one sample's tensors, by path."""
        for path, given in trees.leaves((batch.args, batch.kwargs)).items():
            if path in sides and isinstance(given, Tensor) and given.ndim > max(sides[path]) + 1:
                self._start(given, [axis + 1 for axis in sides[path]])

    def _start(self, picture: Tensor, sides: Sequence[int]) -> None:
        def steps(side: int) -> Tensor:
            shape = [-1 if axis == side else 1 for axis in range(picture.ndim)]
            return torch.arange(1.0, picture.shape[side] + 1, dtype=torch.float32, device=picture.device).view(shape)

        self._places[picture] = tuple(map(steps, sides))
        self.sizes.add(tuple(picture.shape[side] for side in sides))

    def of(self, tensor: Tensor) -> Places | None:
        places: Places | None = self._places.get(tensor)
        return places

    def handle(self, name: str, function: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result = function(*args, **kwargs)
        self.is_steered |= name in _STEERING
        given = [] if name in METADATA else [each for each in trees.tensors((args, kwargs)) if each in self._places]
        if given and trees.tensors(result):
            with suppress(Exception):  # arguments in a form that no rule foresees
                self._follow(name, function, args, kwargs, given, trees.tensors(result))
        return result

    def _follow(
        self, name: str, function: Function, args: Any, kwargs: dict[str, Any], given: list[Tensor], made: list[Tensor]
    ) -> None:
        if name in ("__getitem__", "select", "narrow") and given[0].ndim == 3:
            self._note_pick(lambda tokens: function(tokens, *args[1:], **kwargs), given[0])
        is_moved = name in _MOVES or name == "pad"
        if is_moved:
            sides = [self._moved(name, function, args, kwargs, side) for side in range(len(self._places[given[0]]))]
            found: list[Places | None] = [*zip(*sides, strict=True)]
        else:
            found = [self._computed(name, args, kwargs, given, made[0])]
        for tensor, places in zip(made, found, strict=False):
            if (
                places
                and (is_moved or tensor.is_floating_point() or tensor.is_complex())
                and (places := _if_varied(places))
            ):
                self._places[tensor] = places

    def _note_pick(self, take: Callable[[Tensor], Tensor], sequence: Tensor) -> None:
        length = sequence.shape[1]
        taken = take(torch.arange(length, device=sequence.device)[:, None].expand(sequence.shape))
        if taken.numel() and taken.min() == taken.max():
            self.picked.setdefault(length, set()).add(int(taken.min()))

    def _moved(self, name: str, function: Function, args: Any, kwargs: dict[str, Any], side: int) -> list[Tensor]:
        """The operation itself, done to one coordinate."""

        def coordinate(tensor: Tensor) -> Tensor:
            if tensor not in self._places and not tensor.is_floating_point():
                return tensor
            own = self._places[tensor][side] if tensor in self._places else torch.zeros((), device=tensor.device)
            whole: Tensor = own.float().expand(tensor.shape)
            return whole.contiguous() if name.startswith("view") else whole

        args, kwargs = trees.map_tensors(coordinate, (args, kwargs))
        if name == "pad":  # whatever it pads with is from no place
            call = named_arguments("input pad", args, kwargs)
            return [functional.pad(call["input"], call["pad"])]
        return trees.tensors(function(*args, **kwargs))

    def _computed(
        self, name: str, args: Any, kwargs: dict[str, Any], given: list[Tensor], made: Tensor
    ) -> Places | None:
        first, call = self.of(trees.tensors((args, kwargs))[0]), named_arguments("input dim", args, kwargs)
        if name in ("embedding", "view_as_real"):
            return first and tuple(each[..., None] for each in first)
        if name == "stft" and first and made.ndim > given[0].ndim:
            axis = given[0].ndim  # of the frames, which come after the frequencies
            frames = (_shortened(each.expand(*each.shape[:-1], given[0].shape[-1]), made.shape[axis]) for each in first)
            return tuple(each.unsqueeze(-2)[(..., *[None] * (made.ndim - axis - 1))] for each in frames)
        if name == "grid_sample" and first and _is_warp(given[0], made):
            whole = (mean_place((each,), [1])[0].expand(len(made), 1, *given[0].shape[2:]) for each in first)
            return tuple(
                functional.grid_sample(each, args[1].float(), "nearest", align_corners=False) for each in whole
            )
        if name in _ALONG_FEATURES:
            places = first and _if_varied(mean_place(first, [-1]))
            self.mixes_places |= bool(first) and not places
            return places
        if name in _PRODUCTS:  # the rows of the one, or else the columns of the other
            rows, columns = (
                self.of(each) and mean_place(self._places[each], [at])
                for each, at in zip(args[-2:], (-1, -2), strict=True)
            )
            places = rows if rows and (not columns or any(each.shape[-2] > 1 for each in rows)) else columns
            return places and tuple(each[(None,) * (made.ndim - each.ndim)] for each in places)
        if name == "einsum":
            return self._contracted(args[0], trees.tensors(args))
        if "conv" in name or "pool" in name or name == "interpolate":
            if made.ndim <= 3 and "1d" not in name:
                return None
            is_strided = "adaptive" not in name and name != "interpolate"
            return first and tuple(_resampled(each, given[0], made, is_strided) for each in first)
        if name in _REDUCTIONS and isinstance(call.get("dim"), int | Sequence):
            dims = [call["dim"]] if isinstance(call["dim"], int) else [*call["dim"]]
            return first and tuple(p if p.ndim == made.ndim else p.squeeze(dims) for p in mean_place(first, dims))
        # Whatever else keeps the shape is taken to keep the places. Of several, the finest count.
        alike = [self._places[each] for each in given if each.shape == made.shape]
        return max(alike, key=lambda places: sum(map(torch.numel, places)), default=None)

    def _contracted(self, equation: str, operands: Sequence[Tensor]) -> Places | None:
        """Those of the first operand whose own axes still tell places apart."""
        spelt, kept = equation.replace(" ", "").split("->")
        found = []
        for letters, operand in zip(spelt.split(","), operands, strict=True):
            if places := self.of(operand):
                places = mean_place(places, [at for at, letter in enumerate(letters) if letter not in kept])
                shared = "".join(letter for letter in kept if letter in letters)
                spread = tuple(slice(None) if letter in letters else None for letter in kept)
                found.append(_if_varied(tuple(torch.einsum(f"{letters}->{shared}", each)[spread] for each in places)))
        return next(filter(None, found), None)


def picture_sides(inputs: Sequence[Input], volume: Volume | None) -> dict[str, Sequence[int]]:
    """The axes of a sample's volume, or else of each of its pictures, by path."""
    pictures = (next(iter(each.axes.items())) for each in inputs if each.is_picture)
    return {volume.path: volume.axes} if volume else {path: [rows, rows + 1] for path, (rows, *_) in pictures}


def mean_place(places: Places, dims: list[int]) -> Places:
    """Over the values that have one. The axes are kept."""
    return tuple(each.sum(dims, True) / each.ne(0).sum(dims, True).clamp(min=1) for each in places) if dims else places


def compact(coordinate: Tensor) -> Tensor:
    """With the length 1 along each axis along which it does not vary."""
    for axis in reversed(range(coordinate.ndim)):
        first, last = coordinate.narrow(axis, 0, 1), coordinate.narrow(axis, -1, 1)
        if not coordinate.stride(axis) or (_is_same(last, first) and _is_same(coordinate, first)):
            coordinate = first
    return coordinate.clone()


def _is_warp(given: Tensor, made: Tensor) -> bool:
    """Of a picture or a whole grid of features, where deformable attention would pick a few points for each query."""
    return given.shape[1] <= _MOST_COLOURS or given.shape == made.shape


def _is_same(ours: Tensor, theirs: Tensor) -> bool:
    return bool((ours - theirs).abs_().max() < 1e-2)


def _if_varied(places: Places) -> Places | None:
    """What is pooled over the whole picture is from no place."""
    places = tuple(map(compact, places))
    return places if any(each.numel() > 1 for each in places) else None


def _resampled(coordinate: Tensor, given: Tensor, made: Tensor, is_strided: bool) -> Tensor:
    """Through a convolution, a pooling or a resizing."""
    [coordinate] = mean_place((coordinate,), [1])
    for axis in range(2, made.ndim):
        before, after = given.shape[axis], made.shape[axis]
        if coordinate.shape[axis] > 1 and after != before:
            lines = coordinate.movedim(axis, -1)
            lines = _shortened(lines, after, is_strided) if after < before else _lengthened(lines, after)
            coordinate = lines.movedim(-1, axis)
    return coordinate


def _shortened(lines: Tensor, length: int, is_strided: bool = False) -> Tensor:
    """The middles of windows that lie a whole stride apart, or else that share the lines evenly."""
    stride = round(lines.shape[-1] / length)
    if is_strided and (window := lines.shape[-1] - (length - 1) * stride) > 0:
        return mean_place((lines.unfold(-1, window, stride),), [-1])[0][..., 0]
    flat = lines.reshape(-1, lines.shape[-1])
    total, share = (functional.adaptive_avg_pool1d(each, length) for each in (flat, flat.ne(0).float()))
    return (total / share.clamp(min=1e-6)).reshape(*lines.shape[:-1], length)


def _lengthened(lines: Tensor, length: int) -> Tensor:
    """The outer cells' middles lie beyond those of the cells that they were made from."""
    before = lines.shape[-1]
    steps = (torch.arange(length, device=lines.device) + 0.5) * before / length - 0.5
    low = steps.floor().long().clamp(0, before - 2)
    first, second = lines[..., low], lines[..., low + 1]
    nearest = lines[..., steps.round().long().clamp(0, before - 1)]
    return torch.where((first > 0) & (second > 0), first.lerp(second, steps - low).clamp(min=0.1), nearest)
