"""A guard against a wrong gradient in torch itself, seen in 2.11 and 2.14.

In a batch of one, a tensor reshaped from tokens is channels-last in memory without being taken for it. If only one
of batch norm's input and gradient is such a tensor, its backward pass on the CPU reads that one in the wrong order.
"""

from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor

from hookrun.capturing.probes import graph_nodes


def guard_batch_norms(outputs: Iterable[Tensor]) -> None:
    """Have each batch norm on the way to `outputs` get its gradient with the strides of its input."""
    for node in graph_nodes(outputs):
        if node.name().startswith("NativeBatchNormBackward"):
            with suppress(RuntimeError):  # the model overwrote its input, which the backward pass will report
                strides = torch.empty_like(node._saved_input, device="meta").stride()
                node.register_prehook(partial(_restride, strides))


def _restride(strides: tuple[int, ...], gradients: tuple[Any, ...]) -> tuple[Any, ...] | None:
    gradient, *others = gradients
    if gradient is None or len(gradient) != 1 or gradient.stride() == strides:
        return None
    return (gradient.new_empty_strided(gradient.shape, strides).copy_(gradient), *others)
