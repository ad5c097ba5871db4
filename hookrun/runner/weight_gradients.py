"""The output for `hook=weight_gradient`: each sample's own gradient of a layer's parameters.

Autograd gives it, from a pass of that sample alone. So it counts every use of a parameter: each call to a reused layer,
and whatever else a tied weight does.
"""

from collections.abc import Generator, Iterable, Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor, nn

from hookrun.capturing.forward import forward
from hookrun.capturing.taps import Wanted
from hookrun.common.causes import CAUSES, Finding
from hookrun.common.records import Column, Findings, Key
from hookrun.common.schema import WEIGHT_GRADIENT, Config
from hookrun.diagnosis import Diagnosis
from hookrun.errors import BadInput, HookrunError, RunFailed, explain
from hookrun.runner.batch_result import BatchResult
from hookrun.runner.device import is_out_of_memory
from hookrun.runner.engine import Engine
from hookrun.runner.outputs import Computed, Demands, Form, Output, RunRequest
from hookrun.runner.reducing import reduced, stacked
from hookrun.runner.setup import Setup
from hookrun.tensors.axes import SampleTensor
from hookrun.tensors.reductions import takes_whole_tensors

_NO_PARAMETERS = Finding("no_parameters", "The layer has no parameters.", "Choose a layer that has some.", skips=True)
_NOT_FLOAT = Finding("not_float", "The parameter holds no floats, so it has no gradient.", skips=True)
_UNUSED = Finding(
    "unused_parameter",
    "No gradient reaches the parameter: the target does not depend on it, or the model cuts the way to it.",
    "If the model cuts it with no_grad() or detach(), modes.force_grad=true goes through.",
    skips=True,
)


@dataclass(frozen=True, kw_only=True)
class WeightGradients(Output):
    """Those of all of a run's layers, which share each sample's backward pass."""

    layers: tuple[str, ...]
    variant: int
    form: Form

    @classmethod
    def asked_by(cls, run: RunRequest) -> Iterable[Self]:
        if run.config.takes_weight_gradients:
            layers = tuple(dict.fromkeys(run.layers.values()))
            yield cls(layers=layers, variant=run.variant, form=run.form)

    @property
    def kinds(self) -> tuple[str, ...]:
        return (WEIGHT_GRADIENT,)

    def needs(self, setup: Setup) -> Wanted:
        """The dry runs for the layers' own gradients find the target, and the repairs that a backward pass needs."""
        return dict.fromkeys(self.layers, ("gradient",))

    def demands(self, config: Config) -> Demands:
        return Demands(whole_pass=True, one_thread=True)

    def check(self, setup: Setup, diagnosis: Diagnosis) -> Findings:
        facts = diagnosis.targets[self.variant]
        if not facts.readout.exists:
            raise BadInput(
                "hook=weight_gradient needs a target, and the output holds no logits. "
                "Set target=sum, or name a function."
            )
        if facts.readout.is_continued:
            raise BadInput("hook=weight_gradient takes no answer of several tokens. Use target=loss on the whole text.")
        findings: Findings = {}
        for layer in self.layers:
            known = [finding for found in facts.findings_at(layer, "gradient").values() for finding in found]
            inherited = [finding for finding in known if CAUSES[finding.cause].affects_maps]
            parameters = _parameters(setup.layers[layer], layer)
            for key, parameter in parameters.items():
                is_explained = any(finding.skips for finding in inherited)
                findings[key] = [*inherited, *([] if is_explained else [_UNUSED])]
                if not parameter.is_floating_point():
                    findings[key] = [_NOT_FLOAT]
            if not parameters:
                findings[Key(layer, 0, WEIGHT_GRADIENT)] = [_NO_PARAMETERS]
        return findings

    def compute(self, result: BatchResult, engine: Engine) -> Mapping[Key, Computed | Column]:
        parameters = {
            key: parameter
            for layer in self.layers
            for key, parameter in _parameters(engine.layers[layer], layer).items()
            if parameter.is_floating_point()
        }
        how = self.form.reduce if takes_whole_tensors(self.form.reduce) else "none"
        rows: dict[Key, list[Tensor]] = {key: [] for key in parameters}
        # Where values steer the model, a sample that is routed past a parameter has a gradient of zero.
        reached = set(parameters) if engine.diagnosis.batching.data_dependent else set()
        with closing(self._guarded(result, engine, list(parameters.values()))) as by_sample:
            for place, gradients in enumerate(by_sample):
                for (key, parameter), gradient in zip(parameters.items(), gradients, strict=True):
                    reached |= set() if gradient is None else {key}
                    dense = torch.zeros_like(parameter) if gradient is None else gradient.to_dense()
                    dense = engine.layers.at_home(dense.to(engine.placement.dtype))
                    one = SampleTensor.plain(dense[None], *[""] * dense.ndim)
                    rows[key].append(reduced(one, how, result.batch.samples[place : place + 1], engine).tensor[0])
        return {key: Computed(stacked(rows[key], how), self.form.dtype) for key in rows if key in reached}

    def _guarded(
        self, result: BatchResult, engine: Engine, parameters: list[nn.Parameter]
    ) -> Generator[tuple[Tensor | None, ...], None, None]:
        try:
            yield from self._by_sample(result, engine, parameters) if parameters else ()
        except HookrunError:
            raise
        except Exception as error:
            fix = " Ask for fewer layers." if is_out_of_memory(error) else ""
            raise RunFailed(
                f"In the weight gradients of {result.batch.samples[0].id!r} or its batch, "
                f"the model raised {explain(error)}.{fix}"
            ) from error

    def _by_sample(
        self, result: BatchResult, engine: Engine, parameters: list[nn.Parameter]
    ) -> Iterator[tuple[Tensor | None, ...]]:
        """A batch whose samples are coupled, or that draws random numbers, is run again as it was."""
        batching, readout = engine.diagnosis.batching, engine.diagnosis.targets[self.variant].readout
        samples, strategy = result.batch.samples, replace(engine.strategy, shortcuts=False)  # which copy the weights
        stays_whole = (
            len(samples) == 1 or result.edit or batching.coupled or batching.random or not batching.accepts_batch_of_one
        )
        for part in [slice(None)] if stays_whole else [slice(place, place + 1) for place in range(len(samples))]:
            batch = engine.batch(samples[part], strips=not stays_whole or result.batch.stored is not None)
            predicted = None if result.predicted is None else result.predicted[part]
            with _trainable(parameters, engine.placement.dtype), engine.running(batch, graph=True):
                edits = result.edit_taps(torch.arange(len(samples))[part])
                output = forward(engine.layers, batch, engine.taps(batch, strategy, *edits)).output
                targets = readout.values(output, batch, predicted).unbind()
                for place, target in enumerate(targets, 1):
                    if not target.requires_grad:
                        yield (None,) * len(parameters)
                        continue
                    yield torch.autograd.grad(target, parameters, retain_graph=place < len(targets), allow_unused=True)


def _parameters(module: nn.Module, layer: str) -> dict[Key, nn.Parameter]:
    return {Key(layer, 0, f"{WEIGHT_GRADIENT}.{name}"): parameter for name, parameter in module.named_parameters()}


@contextmanager
def _trainable(parameters: Iterable[nn.Parameter], dtype: torch.dtype) -> Iterator[None]:
    """And in `dtype`: a weight that is kept in 16 bits would get its gradient in 16 bits too."""
    before = [(parameter, parameter.data, parameter.requires_grad) for parameter in parameters]
    try:
        for parameter, data, _ in before:
            parameter.requires_grad_(True).data = data.to(dtype)
        yield
    finally:
        for parameter, data, requires_grad in before:
            parameter.requires_grad_(requires_grad).data = data
