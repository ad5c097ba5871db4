"""A seeded random projection that needs no matrix, so that it suits tensors of millions of values."""

import math

import numpy as np
import torch
from torch import Tensor

_COPIES = 4  # of each value. With one, two outliers that meet in an output would spoil every distance
_VALUES_AT_ONCE = 1 << 18


def project(values: Tensor, size: int, seed: int) -> Tensor:
    """(sample, any) to (sample, size), keeping inner products in expectation.

    The values are cut into blocks of `size`. Each gets random signs and a random cyclic shift, and all are summed.
    What a value adds depends on the seed and its place alone, so zeros at the end change nothing.
    """
    found, device = values.new_zeros(len(values), size), values.device
    blocks_at_once, steps = max(1, _VALUES_AT_ONCE // size), torch.arange(size, device=device)
    for number, start in enumerate(range(0, values.shape[1], blocks_at_once * size)):
        piece = values[:, start : start + blocks_at_once * size]
        blocks = torch.nn.functional.pad(piece, (0, -piece.shape[1] % size)).reshape(len(values), -1, size)
        used = blocks.shape[1]
        for copy in range(_COPIES):
            generator = np.random.Generator(np.random.PCG64([seed, number, copy]))
            shifts = torch.from_numpy(generator.integers(size, size=blocks_at_once)[:used]).to(device)
            bits = np.unpackbits(
                np.frombuffer(generator.bytes(math.ceil(used * size / 8)), np.uint8), count=used * size
            )
            signs = torch.from_numpy(bits).to(device, values.dtype).reshape(used, size) * 2 - 1
            places = ((steps + shifts[:, None]) % size).expand_as(blocks)
            found += (blocks * signs).gather(2, places).sum(1)
    return found / math.sqrt(_COPIES)
