"""The `with` block: it waits for a call to the model, and has the diagnosis made and the call recorded."""

import copy
import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial, update_wrapper
from typing import Any

import torch
from torch import Tensor, nn

from hookrun.capturing.layers import Layers
from hookrun.capturing.repairs import Repairs
from hookrun.capturing.restore import patched
from hookrun.capturing.taps import Wanted
from hookrun.capturing.torch_private import (
    CALL_SLOT,
    check_call_slot,
    is_in_backward,
    is_transformed,
    without_saved_tensor_hooks,
)
from hookrun.common.messages import did_you_mean, log
from hookrun.common.patterns import ROOT
from hookrun.common.schema import Modes
from hookrun.config import runs_from_keys
from hookrun.diagnosis import Diagnosis, DiagnosisRequest, diagnose
from hookrun.diagnosis.dry import ModelRaised
from hookrun.diagnosis.facts import TargetFacts
from hookrun.errors import BadInput
from hookrun.live.call import CapturedCall
from hookrun.live.splitting import as_batch, dry_runs
from hookrun.live.trace import Trace
from hookrun.tensors import trees
from hookrun.tensors.batch import Arguments
from hookrun.tensors.targets import Readout

_MODES = ("fast_path", "force_grad")


@contextmanager
def capture(
    model: nn.Module,
    layers: str | nn.Module | Sequence[str | nn.Module],
    hook: str | Sequence[str] = "tensor",
    *,
    sample_axis: int = 0,
    **modes: Any,
) -> Iterator[Trace]:
    """Record layers in your own loop. The trace holds the latest forward pass, and the gradients of your `backward()`.

    Args:
        model: The module that you call within the block. Its mode and its graph are yours to set.
        layers: A name, a pattern or a module of the model, or a list of them.
        hook: What to take at each layer, as on the command line.
        sample_axis: Where the samples lie in the first tensor that you give the model: 1 if it is time-major.
        **modes: `fast_path` and `force_grad`, as keywords or as `modes={...}`.

    Yields:
        The trace: `trace["layer4"].activation`, `.gradient` and `trace.report`. It stays readable after the block.
    """
    if not isinstance(model, nn.Module):
        raise BadInput(f"hookrun.capture takes an nn.Module, not a {type(model).__name__}.")
    if type(sample_axis) is not int or sample_axis < 0:
        raise BadInput(f"sample_axis must be a whole number, 0 or more, not {sample_axis!r}.")
    modes = {**modes.pop("modes", {}), **modes}
    _check_modes(modes)
    everything = Layers(model)
    config = runs_from_keys({"layers": everything.as_patterns(layers), "hook": hook, "modes": modes}).config
    if not config.layers:
        raise BadInput("hookrun.capture needs at least one layer.")
    if config.takes_weight_gradients:
        raise BadInput("hook=weight_gradient runs each sample alone, which hookrun.capture cannot. Use hookrun.run.")
    trace = Trace(everything.select(config.layers), config.tensors)
    check_call_slot()
    if any(len(wrapper.device_ids) > 1 for wrapper in everything.data_parallel):
        log.warning("Within hookrun.capture, nn.DataParallel runs the whole batch on its first GPU.")
    session = _Session(everything, trace, config.modes, sample_axis)
    try:
        session.listen()
        with torch.compiler.set_stance("force_eager"):  # compiled code would go around the session, or try to trace it
            yield trace
    finally:
        session.stop()


def _check_modes(modes: dict[str, Any]) -> None:
    for name in sorted(modes.keys() - _MODES):
        if name in ("eval", "no_grad"):
            raise BadInput(f"In your own loop {name} is yours to set: call model.eval(), or use torch.no_grad().")
        known = ("hook", "sample_axis", *_MODES)
        hint = did_you_mean(name, known, 1) or " The other keys are for hookrun.run."
        raise BadInput(f"hookrun.capture takes {', '.join(known)}, and not {name}.{hint}")


class _Session:
    """Steps in at the outermost call that can reach a layer asked for: the model, a `forward_*` method, or a part."""

    def __init__(self, layers: Layers, trace: Trace, modes: Modes, sample_axis: int) -> None:
        self._layers, self._trace, self._modes, self._sample_axis = layers, trace, modes, sample_axis
        self._diagnoses: dict[tuple[Any, ...], Diagnosis] = {}
        self._calls: dict[str, CapturedCall] = {}
        self._has_warned = False
        self._patches = ExitStack()
        self.stop = self._patches.close
        self._reachable: dict[str, list[str]] = {}  # by module, the layers asked for that it is or contains
        for layer in trace.layers.values():
            for owner in (layer, *layers.ancestors(layer)):
                self._reachable.setdefault(owner, []).append(layer)
        self._forward_methods = _forward_methods(layers.model)

    def listen(self) -> None:
        model, layers, enter = self._layers.model, self._layers, self._patches.enter_context
        for owner in self._reachable:
            module = model if owner == ROOT else layers[owner]
            enter(patched(module, CALL_SLOT, partial(self._aside, self._call, owner, module)))
            # A copy or a pickle made within the block is of the model alone.
            enter(patched(module, "__deepcopy__", partial(self._aside, copy.deepcopy, module)))
            enter(patched(module, "__reduce_ex__", partial(self._aside, module.__reduce_ex__)))
        for name in self._forward_methods:
            method = getattr(model, name)  # whose signature must show: `generate` chooses its arguments by it
            enter(patched(model, name, update_wrapper(partial(self._aside, self._call, ROOT, method), method)))

    def _aside(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Calls `function` with the session's patches off."""
        self.stop()
        try:
            return function(*args, **kwargs)
        finally:
            self.listen()

    def _call(self, owner: str, entry: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if is_transformed():
            if not self._has_warned:
                log.warning("Calls under torch.func (vmap, grad, jacrev, ...) are not recorded by hookrun.capture.")
            self._has_warned = True
            return entry(*args, **kwargs)
        layers = copy.copy(self._layers)
        layers.entry = entry
        wanted, given = dict.fromkeys(self._reachable[owner], self._trace.kinds), Arguments(args, kwargs)
        situation, examine = _situation(layers, given), partial(self._diagnose, layers, wanted, given)
        diagnosis = self._diagnoses.get(situation)
        # A lazy layer must draw its weights in the user's own call, so the dry runs then come after it.
        if diagnosis is None and not any(map(nn.parameter.is_lazy, layers.model.parameters())):
            diagnosis = examine()
        call = CapturedCall(layers, wanted, diagnosis.repairs if diagnosis else Repairs(checkpoints_off=True))
        output = call.run(as_batch(entry, given, self._sample_axis))
        self._diagnoses[situation] = call.diagnosis = diagnosis or examine()
        self._keep(call)
        return output

    def _diagnose(self, layers: Layers, wanted: Wanted, given: Arguments) -> Diagnosis:
        modes = replace(self._modes, eval=not layers.model.training, no_grad=not torch.is_grad_enabled() or "auto")
        try:
            with without_saved_tensor_hooks(), dry_runs(layers, given, self._sample_axis) as dry:
                diagnosis = diagnose(dry, DiagnosisRequest(wanted, modes, ["predicted"], sum_if_no_logits=True))
            bypasses = diagnosis.repairs.checkpoints_off and _reaches_into_checkpoints(diagnosis)
            # The user's backward pass goes on above the probes, and may need a tensor that one was added to in place.
            copies = diagnosis.repairs.copy_saved or bool(diagnosis.repairs.aliased)
            return replace(diagnosis, repairs=replace(diagnosis.repairs, checkpoints_off=bypasses, copy_saved=copies))
        except ModelRaised:
            return Diagnosis(Repairs(checkpoints_off=True), (TargetFacts(Readout("sum")),), examined=False)
        finally:
            torch.clear_autocast_cache()  # it would hand the user's call weights that were cast with no graph

    def _keep(self, call: CapturedCall) -> None:
        for layer in call.wanted:
            if (earlier := self._calls.get(layer)) is not None:
                # `forward_head` after `forward_features` must not wipe out the layers that only the first one runs.
                went_elsewhere = layer not in call.called and earlier.layers.entry != call.layers.entry
                # Checkpointing calls the model again in the backward pass; the gradients go to the first graph made.
                if went_elsewhere or (is_in_backward() and earlier.recorder.probes):
                    continue
                earlier.successor = call
                if not is_in_backward():
                    call.count_dropped(layer, earlier)
            self._calls[layer] = call
            self._trace.hold(layer, partial(call.read, layer))


def _forward_methods(model: nn.Module) -> list[str]:
    if isinstance(model, torch.jit.ScriptModule):
        return []
    methods = inspect.getmembers_static(type(model), inspect.isfunction)
    return [name for name, _ in methods if name.startswith("forward")]


def _reaches_into_checkpoints(diagnosis: Diagnosis) -> bool:
    """If not, they can stay on: the user's `backward`, unlike a run's `autograd.grad`, goes through either kind."""
    inside = any(
        key.kind.startswith("attention") or any(finding.cause == "checkpointed" for finding in found)
        for key, found in diagnosis.targets[0].findings.items()
    )
    return inside or bool(diagnosis.repairs.describe().keys() - {"checkpoints_off"})


def _situation(layers: Layers, given: Arguments) -> tuple[Any, ...]:
    """What two calls must have in common to share a diagnosis."""
    model, tensors = layers.model, trees.tensors(given)
    return (
        layers.entry,
        torch.is_grad_enabled(),
        bool(tensors) and torch.is_autocast_enabled(tensors[0].device.type),
        tuple(module.training for module in model.modules()),
        tuple(parameter.requires_grad for parameter in model.parameters()),
        tuple((path, leaf.ndim if isinstance(leaf, Tensor) else None) for path, leaf in trees.leaves(given).items()),
        tuple(flag for flag in (*enumerate(given.args), *given.kwargs.items()) if isinstance(flag[1], bool)),
    )
