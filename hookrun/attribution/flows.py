"""Maps from the attention of every layer. P is (sample, head, query, key), first layer first."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from hookrun.attribution.cams import on_grid, on_tokens
from hookrun.tensors.axes import SampleTensor, first_real, last_real


def rollout(start: Tensor, maps: Sequence[Tensor]) -> Tensor:
    """`start` times the product of (mean over heads of P + I), rows normalised. Abnar and Zuidema, 2020."""
    for p in reversed(maps):
        step = p.to(start.dtype).mean(1) + torch.eye(p.shape[-1], dtype=start.dtype, device=p.device)
        start = start @ (step / step.sum(-1, keepdim=True))
    return start


def attention_relevance(start: Tensor, maps: Sequence[Tensor], gradients: Sequence[Tensor]) -> Tensor:
    """`start` times R, where R = I and each layer adds mean(relu(∇P·P)) @ R. Chefer, Gur and Wolf, ICCV 2021."""
    for p, gradient in zip(reversed(maps), reversed(gradients), strict=True):
        start = start + start @ (gradient.to(start.dtype) * p).relu().mean(1)
    return start


def attention_map(
    flow: Callable[[Tensor, Sequence[Tensor]], Tensor], maps: Sequence[SampleTensor], last: bool
) -> SampleTensor:
    """The row of the class token, or with `last` that of the last real token. Only that row is ever computed."""
    axes, first = maps[0].axes, maps[0].tensor
    tokens = torch.eye(first.shape[-1], dtype=torch.promote_types(first.dtype, torch.float32), device=first.device)
    tokens = tokens.expand(len(first), -1, -1)
    real = maps[0].real_along(first.ndim - 1)
    last = last or not (axes.grid or first.triu(1).any())  # under a causal mask, the first token sees only itself
    leading = tokens[:, axes.class_at] if axes.class_at else first_real(tokens, 1, real)
    row = flow((last_real(tokens, 1, real) if last else leading)[:, None], [rows.tensor for rows in maps])
    return on_grid(axes.patches(row[:, 0], 1), axes) if axes.grid else on_tokens(row[:, 0], maps[0], first.ndim - 1)
