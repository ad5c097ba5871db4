"""`hookrun.capture`: the same probes and the same diagnosis, around the user's own calls to the model."""

import copy
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from hookrun import trees
from hookrun.batch import Batch, Sample
from hookrun.capturing.recorder import Recorder, Wanted
from hookrun.capturing.repairs import Repairs
from hookrun.capturing.state import patched
from hookrun.capturing.substitution import intercepted
from hookrun.config import runs_from_keys
from hookrun.diagnosis import Diagnosis, DryRuns, Question, diagnose
from hookrun.diagnosis.dry import ModelRaised
from hookrun.diagnosis.examples import EXAMPLES, fill_examples
from hookrun.errors import BadInput
from hookrun.patterns import ROOT
from hookrun.schema import Modes
from hookrun.sites import Layers
from hookrun.targets import Readout
from hookrun.trace import Take, Trace


@contextmanager
def capture(
    model: nn.Module, layers: str | Sequence[str], hook: str | Sequence[str] = "tensor", **modes: Any
) -> Iterator[Trace]:
    """Record layers in your own loop. The trace holds the latest forward pass, and the gradients of your `backward()`.

    `modes` are `fast_path` and `force_grad`, as keywords or as `modes={...}`; the model's mode and the graph are yours.
    """
    if not isinstance(model, nn.Module):
        raise BadInput(f"hookrun.capture takes an nn.Module, not a {type(model).__name__}.")
    modes = {**modes.pop("modes", {}), **modes}
    if owned := modes.keys() & {"eval", "no_grad"}:
        raise BadInput(f"In your own loop {min(owned)} is yours to set: call model.eval(), or use torch.no_grad().")
    config = runs_from_keys({"layers": layers, "hook": hook, "modes": modes}).config
    if not config.layers:
        raise BadInput("hookrun.capture needs at least one layer.")
    everything = Layers(model)
    trace = Trace(everything.select(config.layers), config.tensors)
    session = _Session(everything, trace, config.modes)
    session.listen()
    try:
        yield trace
    finally:
        session.stop()


class _Session:
    """Steps in at the outermost call that can reach a layer asked for: the model, a `forward_*` method, or a part."""

    def __init__(self, layers: Layers, trace: Trace, modes: Modes) -> None:
        self._layers, self._trace, self._modes = layers, trace, modes
        self._diagnoses: dict[tuple[Any, ...], Diagnosis] = {}
        self._patches = ExitStack()
        self.stop = self._patches.close

    def listen(self) -> None:
        model, layers = self._layers.model, self._layers
        owners = {owner for layer in self._trace.layers.values() for owner in (layer, *layers.ancestors(layer))}
        for owner in owners:
            module = model if owner == ROOT else layers[owner]
            self._patches.enter_context(intercepted(module, partial(self._call, owner, module)))
        for name, _ in inspect.getmembers_static(type(model), inspect.isfunction):
            if name.startswith("forward") and not isinstance(model, torch.jit.ScriptModule):
                self._patches.enter_context(patched(model, name, partial(self._call, ROOT, getattr(model, name))))

    def _call(self, owner: str, entry: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self.stop()
        try:
            layers = copy.copy(self._layers)
            layers.entry = entry
            reachable = [name for name in self._trace.layers.values() if owner in (name, *layers.ancestors(name))]
            wanted = dict.fromkeys(reachable, self._trace.kinds)
            batch = _as_batch(args, kwargs)
            situation = (entry, layers.model.training, torch.is_grad_enabled(), *trees.leaves((args, kwargs)))
            if situation not in self._diagnoses:
                self._diagnoses[situation] = self._diagnose(layers, wanted, batch)
            diagnosis = self._diagnoses[situation]
            recorder = Recorder(layers, wanted, diagnosis.repairs)
            output = recorder.run(batch)
            self._trace.add(Take(recorder, diagnosis, len(batch), batch.mask, output))
            return output
        finally:
            self.listen()

    def _diagnose(self, layers: Layers, wanted: Wanted, batch: Batch) -> Diagnosis:
        modes = replace(self._modes, eval=not layers.model.training, no_grad=not torch.is_grad_enabled() or "auto")
        if batch.inputs:
            device = batch.inputs[0].device
            half = torch.is_autocast_enabled(device.type) or any(
                p.element_size() < 4 for p in layers.model.parameters()
            )
            examples, place = fill_examples(list(batch.samples[:EXAMPLES])), partial(_refill, batch)
            try:
                dry = DryRuns(layers, examples, place, device, rounding=1e-2 if half else 1e-4)
                return diagnose(dry, Question(wanted, modes, "predicted", sum_if_no_logits=True))
            except ModelRaised:
                pass  # its arguments do not split into samples along their first axis
        return Diagnosis(Repairs(checkpoints_off=True), Readout("sum"), examined=False)


def _batched(args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> dict[str, Tensor]:
    """The tensors whose first axis is as long as that of the first tensor."""
    found = {
        path: t
        for path, t in trees.leaves((args, kwargs)).items()
        if isinstance(t, Tensor) and t.ndim and not t.is_nested
    }
    count = next(map(len, found.values()), 0)
    return {path: tensor for path, tensor in found.items() if len(tensor) == count}


def _as_batch(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Batch:
    batched = list(_batched(args, kwargs).values())
    mask = kwargs.get("attention_mask")
    mask = mask.bool() if isinstance(mask, Tensor) and mask.ndim == 2 else None
    samples = [
        Sample(row, str(row), tuple(t[row].detach() for t in batched), mask=None if mask is None else mask[row])
        for row in range(len(batched[0]) if batched else 1)
    ]
    return Batch(samples, args, kwargs, None, mask)


def _refill(original: Batch, stacked: Batch) -> Batch:
    """The user's arguments around other samples. The rest is copied, since the model may write to it, as to a cache."""
    given = (original.args, original.kwargs)
    replacements = dict(zip(_batched(*given), stacked.args, strict=True))
    fresh = trees.map_leaves(lambda path, leaf: replacements.get(path, leaf), given)
    args, kwargs = copy.deepcopy(fresh, {id(tensor): tensor.detach().clone() for tensor in trees.tensors(fresh)})
    return replace(stacked, args=args, kwargs=kwargs)
