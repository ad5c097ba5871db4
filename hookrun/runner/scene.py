"""The model as a function of its input, for the methods that run it again at other points."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from hookrun.capturing.recorder import Recorder
from hookrun.capturing.state import preserved
from hookrun.capturing.substitution import substituted
from hookrun.common.patterns import ROOT
from hookrun.common.records import Key
from hookrun.runner.engine import Engine, Outcome
from hookrun.tensors.batch import Batch
from hookrun.tensors.seeding import seeded

_GRADIENT = Key("", 0, "gradient")


class ModelScene:
    """A `ModelFunction`. `source` is the model's first float input, or the embeddings of its tokens."""

    def __init__(self, engine: Engine, outcome: Outcome, source: Key, batch_size: int) -> None:
        self._engine, self._source, self._predicted = engine, source, outcome.predicted
        self.model, self.batch, self.seed = engine.layers.model, outcome.batch, engine.seed
        self.point = outcome.rows[source].tensor.to(engine.placement.dtype)
        self.axes = outcome.rows[source].axes
        self.copies = 1 if engine.diagnosis.coupled else max(min(batch_size, engine.limit) // len(self.batch), 1)

    def target(self, points: Tensor, owners: Tensor) -> Tensor:
        """Of the model as it is, with no rewrite and in full precision, since captum may hook its layers."""
        limit, readout = self._engine.limit, self._engine.diagnosis.readout
        found = []
        for part, whose in zip(points.split(limit), owners.split(limit), strict=True):
            output, batch, predicted = self._run(part, whose, half=False, rewritten=False)
            found.append(readout.values(output, batch, predicted))
        return torch.cat(found)

    def gradient(self, points: Tensor, owners: Tensor) -> Tensor:
        def compute(half: bool) -> tuple[Tensor, dict[Key, Tensor]]:
            leaf, scale = points.detach().requires_grad_(), self._engine.range.gradient_scale(half)
            with torch.enable_grad():
                total = self._engine.diagnosis.readout.values(*self._run(leaf, owners, half)).sum()
                gradient = torch.autograd.grad(total * scale, leaf)[0] / scale
            return gradient, {_GRADIENT: gradient}

        return self._engine.range.keep(compute, self._engine.half)

    @torch.no_grad()
    def probability(self, points: Tensor, owners: Tensor) -> Tensor:
        readout = self._engine.diagnosis.readout
        output, batch, predicted = self._run(points, owners, self._engine.half)
        scores = readout.scores(output, batch)
        assert scores is not None
        chances = readout.class_logits(scores).softmax(1)
        return chances.gather(1, readout.classes(scores, batch, predicted)[:, None])[:, 0]

    def _run(
        self, points: Tensor, owners: Tensor, half: bool, rewritten: bool = True
    ) -> tuple[Any, Batch, Tensor | None]:
        engine, batch = self._engine, self.batch.select(owners)
        recorder = Recorder(engine.layers, {}, engine.diagnosis.repairs)
        with engine.running(batch, torch.is_grad_enabled()), engine.placement.autocast(half):
            modes = engine.modes(batch, half) if rewritten else []
            points = points.clone()  # the model may write to it
            if self._source.layer == ROOT:
                first = next(tensor for tensor in batch.inputs if tensor.is_floating_point())
                output = recorder.run(batch.map_inputs(lambda tensor: points if tensor is first else tensor), *modes)
            else:
                with substituted(engine.layers[self._source.layer], points):
                    output = recorder.run(batch, *modes)
        return output, batch, None if self._predicted is None else self._predicted[owners]


def token_embedding(model: nn.Module) -> nn.Module | None:
    """The table that the model says its tokens are looked up in, or else its first."""
    try:
        declared = model.get_input_embeddings()  # type: ignore[operator]
    except (AttributeError, NotImplementedError):
        declared = None
    return declared or next((module for module in model.modules() if isinstance(module, nn.Embedding)), None)


def fresh_weights(model: nn.Module, seed: int, device: torch.device) -> dict[str, Tensor]:
    """The model's parameters and buffers as its layers initialise them; a loose parameter is drawn from N(0, 0.02²)."""
    with preserved(model), seeded(seed + 1, device), torch.no_grad():
        for parameter in model.parameters():
            parameter.data = parameter.data.clone()
        for module in model.modules():
            if callable(reset := getattr(module, "reset_parameters", None)) and not list(module.children()):
                reset()
            else:
                for parameter in module.parameters(recurse=False):
                    parameter.normal_(0, 0.02) if parameter.ndim > 1 else None
        return {name: tensor.detach().clone() for name, tensor in _state(model).items()}


@contextmanager
def with_weights(engine: Engine, weights: dict[str, Tensor]) -> Iterator[None]:
    state = _state(engine.layers.model)
    before, rewrites = {name: tensor.data for name, tensor in state.items()}, engine.rewrites
    try:
        engine.rewrites = None  # they hold copies of the real weights
        for name, tensor in state.items():
            tensor.data = weights[name]
        yield
    finally:
        engine.rewrites = rewrites
        for name, tensor in state.items():
            tensor.data = before[name]


def _state(model: nn.Module) -> dict[str, Tensor]:
    return dict(model.named_parameters()) | dict(model.named_buffers())
