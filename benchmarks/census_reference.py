"""The census's truth: what plain PyTorch gives for each sample alone. Nothing here imports hookrun."""

import math
import random
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge
from torch.overrides import TorchFunctionMode

REDUCED_LAYERS, OTHER_LAYERS = 8, 8


class LeftOut(Exception):
    """The family is not examined, for this reason."""


class Layout(NamedTuple):
    """Where the positions lie in a layer's tensor for one sample, once its batch axis is gone."""

    axes: tuple[int, ...]
    prefix: int = 0  # a picture's class and register tokens, which mean and max leave out
    class_token: bool | None = False  # None where that is a matter of opinion, and so is not checked
    sequence: bool | None = False  # whether there is a last position; None likewise
    batch_axis: int = 0
    real: tuple[int, ...] | None = None  # each sample's real positions, where even a sample alone has padding
    patches: bool = False  # its tokens fill a square
    order: tuple[int, ...] = ()  # the patch at each cell of that square, unless they come row by row

    def applies(self, how: str) -> bool | None:
        has_grid = len(self.axes) == 2 or self.patches
        norm = self.real is None or None  # the padding that a model adds is part of its tensor
        return {"cls": self.class_token, "last": self.sequence, "pool:2": has_grid, "norm": norm}.get(how, True)

    def row(self, tensor: Tensor, sample: int) -> Tensor:
        row = tensor.squeeze(self.batch_axis)
        return row if self.real is None else row.narrow(self.axes[0], 0, self.real[sample])

    def reduce(self, row: Tensor, how: str) -> Tensor:
        first = self.axes[0]
        if how in ("cls", "last"):
            return row.select(first, 0 if how == "cls" else -1)
        if how == "norm":
            return row.norm()
        row = row.narrow(first, self.prefix, row.shape[first] - self.prefix)
        if how == "pool:2":
            row = row.index_select(first, torch.tensor(self.order)) if self.order else row
            grid = row.unflatten(first, (math.isqrt(row.shape[first]), -1)) if self.patches else row
            pooled = nn.functional.adaptive_avg_pool2d(grid.movedim((first, first + 1), (1, 2)), 2)
            return pooled.movedim((1, 2), (first, first + 1))
        return row.mean(self.axes) if how == "mean" else row.amax(self.axes)


def convolution_layout(name: str, module: nn.Module, shape: torch.Size) -> Layout | None:
    """(channel, height, width), unless it is of windows, of a pooled picture, or mixes the heads of attention."""
    is_grid = isinstance(module, nn.Conv2d) and len(shape) == 4 and shape[0] == 1 and shape[2] == shape[3] > 1
    return Layout((1, 2)) if is_grid and "talking_head" not in name else None


def patch_layout(tokens: int, class_token: bool) -> Layout:
    """(token, feature) of a square picture: what exceeds a square number of tokens stands ahead of the patches."""
    prefix = tokens - math.isqrt(tokens) ** 2
    return Layout((0,), prefix, class_token=class_token and prefix > 0, sequence=None, patches=True)


@dataclass
class Subject:
    """A model with its data, and what is known of both."""

    model: nn.Module
    data: Any  # padded arrays, as hookrun gets them
    alone: list[Any]  # each sample as a batch of one with no padding: a tensor, or keywords
    score: Callable[[Any], Tensor]  # the target, from the output for a sample alone
    layout: Callable[[str, nn.Module, list[torch.Size]], Layout | None]  # from a layer's shape for each sample
    target: Any = "predicted"  # the same target, as hookrun is told it
    own_padding: tuple[tuple[int, ...], ...] = ()  # real lengths, where even a sample alone has padding
    gradient_tolerance: float = 2e-3
    true_warnings: frozenset[str] = frozenset()  # causes that hold for this model, and so are no false alarm

    def call(self, sample: Any) -> Any:
        return self.model(**sample) if isinstance(sample, Mapping) else self.model(sample.clone())


@dataclass
class Truth:
    """One layer's first tensor, for each sample alone."""

    path: str  # of that tensor in the layer's output, such as `.0`
    layout: Layout | None
    activation: list[Tensor] = field(default_factory=list)
    gradient: list[Tensor] = field(default_factory=list)


def leaves(value: Any, path: str = "") -> dict[str, Tensor]:
    if isinstance(value, Tensor):
        return {path: value}
    items = value.items() if isinstance(value, Mapping) else enumerate(value) if isinstance(value, tuple | list) else ()
    return {at: leaf for key, item in items for at, leaf in leaves(item, f"{path}.{key}").items()}


class PlainBatchNorm(TorchFunctionMode):
    """Batch norm by its formula: torch's CPU kernel gives a wrong gradient for some strides in a batch of one."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        return (self.formula if function is nn.functional.batch_norm else function)(*args, **(kwargs or {}))

    @staticmethod
    def formula(x, mean, variance, weight=None, bias=None, training=False, momentum=0.1, eps=1e-5):
        if training:  # as in weight standardisation
            return nn.functional.batch_norm(x, mean, variance, weight, bias, training, momentum, eps)
        x = (x.movedim(1, -1) - mean) * (variance + eps).rsqrt()
        return (x if weight is None else x * weight + bias).movedim(-1, 1).contiguous()


def survey(subject: Subject) -> dict[str, Truth]:
    """The layers that run once for each sample and return something with a gradient, in the order of the pass."""
    calls: dict[str, list[tuple[str, torch.Size] | None]] = {}

    def note(name, module, args, kwargs, output):
        path, leaf = next(iter(leaves(output).items()), ("", None))
        handed_on = path and any(leaf is given for given in leaves((args, kwargs)).values())
        usable = leaf is not None and leaf.requires_grad and leaf.numel() > 1 and not handed_on
        calls.setdefault(name, []).append((path, leaf.shape) if usable else None)

    samples = subject.alone if isinstance(subject.alone[0], Mapping) else subject.alone[:1]
    modules = {name: module for name, module in subject.model.named_modules() if name}
    with ExitStack() as hooks:
        for name, module in modules.items():
            hooks.enter_context(module.register_forward_hook(partial(note, name), with_kwargs=True))
        for count, sample in enumerate(samples, 1):
            subject.call(sample)
            modules = {name: module for name, module in modules.items() if len(calls.get(name, ())) == count}
    return {
        name: Truth(seen[0][0], subject.layout(name, modules[name], [shape for _, shape in seen]))
        for name, seen in calls.items()
        if name in modules and all(seen)
    }


def spread(names: list[str], count: int, chance: random.Random) -> list[str]:
    """One from each of `count` equal stretches."""
    stretches = (names[len(names) * i // count : len(names) * (i + 1) // count] for i in range(count))
    return [chance.choice(stretch) for stretch in stretches if stretch]


def choose(layers: dict[str, Truth], seed: str) -> dict[str, Truth]:
    """Layers of known layout, among them one of each kind of layout, and a few of any layout."""
    chance = random.Random(seed)
    kinds = {name: truth.layout._replace(real=None) for name, truth in layers.items() if truth.layout}
    chosen = spread(list(kinds), REDUCED_LAYERS, chance)
    for kind in dict.fromkeys(kinds.values()):
        if kind not in [kinds[name] for name in chosen]:
            chosen.append(chance.choice([name for name in kinds if kinds[name] == kind]))
    chosen += spread([name for name in layers if name not in kinds], OTHER_LAYERS, chance)
    return {name: truth for name, truth in layers.items() if name in chosen}


def reference(subject: Subject, seed: str) -> tuple[dict[str, Truth], list[Tensor]]:
    """The chosen layers' tensors, and each sample's target."""
    truths, targets, edges = choose(survey(subject), seed), [], {}

    def keep(name, module, args, output):
        # A lone tensor is replaced by its clone, so that its gradient is that of this use alone. One of several
        # stays, since its siblings may be made from it. The edge outlasts a later edit in place.
        output = output.clone() if isinstance(output, Tensor) else output
        leaf = leaves(output)[truths[name].path]
        truths[name].activation.append(leaf.detach().clone())
        edges[name] = get_gradient_edge(leaf)
        return output

    with ExitStack() as stack:
        stack.enter_context(PlainBatchNorm())
        for name in truths:
            stack.enter_context(subject.model.get_submodule(name).register_forward_hook(partial(keep, name)))
        for sample in subject.alone:
            target = subject.score(subject.call(sample))
            targets.append(target.detach())
            gradients = torch.autograd.grad(target, [edges[name] for name in truths], allow_unused=True)
            for truth, gradient in zip(truths.values(), gradients, strict=True):
                truth.gradient.append(torch.zeros_like(truth.activation[-1]) if gradient is None else gradient)
    untouched = subject.score(subject.call(subject.alone[0]))
    assert torch.allclose(targets[0], untouched, rtol=1e-3, atol=1e-3), "The reference's hooks change the target."
    tensors = [*targets, *(tensor for truth in truths.values() for tensor in truth.activation + truth.gradient)]
    assert all(tensor.isfinite().all() for tensor in tensors), "The reference is not finite."
    assert any(truth.layout for truth in truths.values()), "No layer has a known layout."
    assert any(truth.gradient[0].any() for truth in truths.values()), "The target depends on no chosen layer."
    return truths, targets
