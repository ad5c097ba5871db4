"""Winograd's F(4x4, 3x3), which convolves with a quarter of the multiplications (Lavin and Gray, 2016).

Its error is about 1e-6 by norm, twice that of a direct convolution in float32.
"""

from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

_SIDE, _PATCH = 4, 6  # of a tile of the result, and of the part of the input that it is made from
_POINTS = (0, 2 / 3, -2 / 3, 3 / 2, -3 / 2)  # and infinity. These round less than the usual 0, ±1 and ±2
_FEWEST_CHANNELS = 256  # with fewer, moving the tiles about costs more than is saved
FEWEST_TILES = 24  # with fewer, so does reading the larger weight


def suits(weight: Tensor, geometry: tuple[Any, ...]) -> bool:
    """`geometry` is the padding, stride, dilation and groups."""
    is_wide = min(weight.shape[:2]) >= _FEWEST_CHANNELS
    return is_wide and weight.shape[2:] == (3, 3) and geometry == ([1, 1], [1, 1], [1, 1], 1)


def tiles(given: Tensor) -> int:
    return len(given) * -(-given.shape[2] // _SIDE) * -(-given.shape[3] // _SIDE)


def transformed(weight: Tensor) -> Tensor:
    """(point, input channel, output channel)."""
    taps = weight.permute(2, 3, 1, 0)
    return (_transforms()[1] @ taps.flatten(0, 1).flatten(1)).view(-1, *taps.shape[2:])


def convolve(given: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """With a weight that is `transformed`. The result is channels-last."""
    count, channels, height, width = given.shape
    to_points, _, to_tile = _transforms()
    padded = functional.pad(given.permute(0, 2, 3, 1), (0, 0, 1, 1 + -width % _SIDE, 1, 1 + -height % _SIDE))
    patches = padded.unfold(1, _PATCH, _SIDE).unfold(2, _PATCH, _SIDE).permute(4, 5, 0, 1, 2, 3)
    rows, columns = patches.shape[3:5]
    products = (to_points @ patches.reshape(_PATCH**2, -1)).view(_PATCH**2, -1, channels) @ weight
    made = (to_tile @ products.flatten(1)).view(_SIDE, _SIDE, count, rows, columns, -1).permute(2, 3, 0, 4, 1, 5)
    result = made.reshape(count, rows * _SIDE, columns * _SIDE, -1)[:, :height, :width].permute(0, 3, 1, 2)
    result = result if bias is None else result + bias[:, None, None]
    return result.contiguous(memory_format=torch.channels_last)


@cache
def _transforms() -> tuple[Tensor, ...]:
    """Of a flat patch, a flat kernel and the products: Toom-Cook's evaluations and interpolation, along both axes."""

    def evaluation(terms: int) -> Tensor:
        at_points = [[point**power for power in range(terms)] for point in _POINTS]
        return torch.tensor([*at_points, [0] * (terms - 1) + [1]], dtype=torch.float64, device="cpu")

    along_one = evaluation(_PATCH).inverse().T.contiguous(), evaluation(3), evaluation(_SIDE).T.contiguous()
    return tuple(torch.kron(matrix, matrix).float() for matrix in along_one)
