"""The model as a function of its input, for the methods that run it again at other points."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from hookrun.capturing.forward import forward
from hookrun.capturing.replacing import Replace
from hookrun.capturing.restore import preserved
from hookrun.common.patterns import ROOT
from hookrun.common.records import Key
from hookrun.runner.baselines import make_baseline
from hookrun.runner.batch_result import BatchResult
from hookrun.runner.editing import put_back
from hookrun.runner.engine import Engine
from hookrun.runner.strategy import Strategy
from hookrun.tensors.batch import Batch
from hookrun.tensors.seeding import seeded

_GRADIENT = Key("", 0, "gradient")


class BatchFunction:
    """The `ModelFunction` of a batch. `source` is the model's first float input, or the embeddings of its tokens."""

    def __init__(self, engine: Engine, result: BatchResult, source: Key) -> None:
        self._engine, self._source, self._predicted = engine, source, result.predicted
        self._edit_taps, self._is_edited = result.edit_taps, result.edit is not None
        self._readout, strategy = engine.diagnosis.targets[result.variant].readout, engine.strategy
        self.model, self.batch, self.seed = engine.layers.model, result.batch, engine.seed
        self.point = result.tensors[source].tensor.to(engine.placement.dtype)
        self.axes = result.tensors[source].axes
        at_once = min(strategy.batch_size, strategy.batch_limit)
        self.coupled = bool(engine.diagnosis.batching.coupled)
        self.copies = 1 if self.coupled else max(at_once // len(self.batch), 1)

    def baseline(self, choice: str | float) -> Tensor:
        embedding = None if self._source.layer == ROOT else self._engine.layers[self._source.layer]
        return make_baseline(choice, self, self._engine.setup, embedding)

    def target(self, points: Tensor, owners: Tensor) -> Tensor:
        """Of the model as it is, with no rewrite and in full precision, since captum may hook its layers."""
        strategy = replace(self._engine.strategy, half=False, shortcuts=False)
        parts = zip(points.split(strategy.batch_limit), owners.split(strategy.batch_limit), strict=True)
        return torch.cat([self._readout.values(*self._run(part, whose, strategy)) for part, whose in parts])

    def gradient(self, points: Tensor, owners: Tensor) -> Tensor:
        strategy, guard = self._engine.strategy, self._engine.range_guard
        gradient = self._gradient(points, owners, strategy)
        if strategy.half and (spoilt := guard.spoilt([(_GRADIENT, gradient)])):
            gradient = self._gradient(points, owners, replace(strategy, half=False))
            guard.note_exact(spoilt, [(_GRADIENT, gradient)])
        return gradient

    @torch.no_grad()
    def probability(self, points: Tensor, owners: Tensor) -> Tensor:
        output, batch, predicted = self._run(points, owners, self._engine.strategy)
        scores = self._readout.scores(output, batch)
        chances = self._readout.chances(output, batch)
        assert scores is not None and chances is not None
        return chances.gather(1, self._readout.classes(scores, batch, predicted)[:, None])[:, 0]

    @torch.enable_grad()
    def _gradient(self, points: Tensor, owners: Tensor, strategy: Strategy) -> Tensor:
        leaf, scale = points.detach().requires_grad_(), self._engine.range_guard.gradient_scale(strategy.half)
        total = self._readout.values(*self._run(leaf, owners, strategy)).sum()
        return torch.autograd.grad(total * scale, leaf)[0] / scale

    def _run(self, points: Tensor, owners: Tensor, strategy: Strategy) -> tuple[Any, Batch, Tensor | None]:
        engine, batch = self._engine, self.batch.select(owners)
        strategy = (
            replace(strategy, repairs=replace(strategy.repairs, copy_saved=True)) if self._is_edited else strategy
        )
        given, taps = batch, engine.taps(batch, strategy, *self._edit_taps(owners))
        points = points.clone()  # the model may write to it
        if self._source.layer == ROOT:
            first = next(tensor for tensor in batch.inputs if tensor.is_floating_point() or tensor.is_complex())
            points = torch.view_as_complex(points.contiguous()) if first.is_complex() else points
            points = points.reshape(first.shape) if batch.is_whole else points
            given = batch.map_inputs(lambda tensor: points if tensor is first else tensor)
        else:
            split = partial(engine.diagnosis.tensors[self._source].layout.split, count=len(batch))
            taps.append(Replace({self._source: lambda own: put_back(points, own, split)}, strategy.repairs))
        with engine.running(batch, torch.is_grad_enabled()), engine.placement.autocast(strategy.half):
            output = forward(engine.layers, given, taps).output
        return output, batch, None if self._predicted is None else self._predicted[owners]


def fresh_weights(model: nn.Module, seed: int, dtype: torch.dtype) -> dict[str, Tensor]:
    """The model's parameters and buffers as its layers initialise them; a loose parameter is drawn from N(0, 0.02²).

    They are drawn on the CPU, so that every device gets the same.
    """
    devices = {name: tensor.device for name, tensor in _state(model).items()}
    with preserved(model), seeded(seed + 1), torch.no_grad(), torch.device("cpu"):
        for parameter in model.parameters():
            parameter.data = parameter.data.to("cpu", dtype if parameter.is_floating_point() else None, copy=True)
        for module in model.modules():
            if callable(reset := getattr(module, "reset_parameters", None)) and not list(module.children()):
                reset()
            else:
                for parameter in module.parameters(recurse=False):
                    parameter.normal_(0, 0.02) if parameter.ndim > 1 else None
        return {name: tensor.detach().to(devices[name], copy=True) for name, tensor in _state(model).items()}


@contextmanager
def with_weights(model: nn.Module, weights: dict[str, Tensor]) -> Iterator[None]:
    state = _state(model)
    before = {name: tensor.data for name, tensor in state.items()}
    try:
        for name, tensor in state.items():
            tensor.data = weights[name]
        yield
    finally:
        for name, tensor in state.items():
            tensor.data = before[name]


def _state(model: nn.Module) -> dict[str, Tensor]:
    return dict(model.named_parameters()) | dict(model.named_buffers())
