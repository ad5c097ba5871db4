"""A guard against a wrong gradient in torch itself, seen in 2.11 and 2.14.

In a batch of one, a tensor reshaped from tokens is channels-last in memory without being taken for it. If only one
of batch norm's input and gradient is such a tensor, its backward pass on the CPU reads that one in the wrong order.
"""

from collections.abc import Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor


def guard_batch_norms(outputs: Iterable[Tensor]) -> None:
    """Have each batch norm on the way to `outputs` get its gradient with the strides of its input."""
    pending, seen = [output.grad_fn for output in outputs], set()
    while pending:
        node: Any = pending.pop()
        if node is not None and node not in seen:
            seen.add(node)
            pending += [following for following, _ in node.next_functions]
            if node.name().startswith("NativeBatchNormBackward"):
                try:
                    strides = torch.empty_like(node._saved_input, device="meta").stride()
                except RuntimeError:  # the model overwrote it, which the backward pass will report
                    continue
                node.register_prehook(partial(_restride, strides))


def _restride(strides: tuple[int, ...], gradients: tuple[Any, ...]) -> tuple[Any, ...] | None:
    gradient, *others = gradients
    if gradient is None or len(gradient) != 1 or gradient.stride() == strides:
        return None
    return (gradient.new_empty_strided(gradient.shape, strides).copy_(gradient), *others)
