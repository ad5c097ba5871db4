"""Whether each probe gets its gradient, and what stands in the way if not."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hookrun.capturing.forcing import Cut
from hookrun.capturing.hooks import Hook, TensorHooks, installed_hooks, lifted
from hookrun.capturing.layers import Layers
from hookrun.capturing.modes import SeeThroughMode
from hookrun.capturing.probes import Unwrapped, Value
from hookrun.capturing.recorder import Recorder, Wanted
from hookrun.capturing.repairs import Repairs
from hookrun.common.causes import Finding
from hookrun.common.records import Key
from hookrun.diagnosis.dry import DryRuns, ModelRaised, culprits, difference
from hookrun.diagnosis.watch import Watch
from hookrun.errors import explain
from hookrun.tensors import trees
from hookrun.tensors.batch import Arguments, Sample
from hookrun.tensors.targets import Readout

SAVED_COPIES = Finding("backward_fails", "The model edits a tensor that its backward needs; copies were saved instead.")
_UNUSED = Finding(
    "unused_output",
    "The target does not depend on it, so its gradient is zero and a tensor hook gets None.",
    "Nothing is lost. To get a gradient here, choose a target that uses this tensor.",
    skips=True,
)


class _Probing(Recorder):
    """Also notes where a plain tensor hook would sit on a layer that returns its input, and can nudge outputs."""

    def __init__(self, layers: Layers, wanted: Wanted, repairs: Repairs, nudged: Collection[Key] = ()) -> None:
        super().__init__(layers, wanted, repairs)
        self.plain_edges: dict[Key, Any] = {}
        self._nudged = nudged
        self._given: dict[tuple[str, int], list[Tensor]] = {}

    def enter(self, layer: str, route: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
        self._given[layer, self.calls[layer]] = trees.tensors((args, kwargs))
        return super().enter(layer, route, args, kwargs)

    def probe(self, key: Key, opened: Unwrapped) -> Tensor:
        data, given = opened.data, self._given[key.layer, key.call]
        if key.kind == "gradient" and data.requires_grad and any(data is tensor for tensor in given):
            self.plain_edges[key] = torch.autograd.graph.get_gradient_edge(data)
        zero = super().probe(key, opened)
        return zero + 1e-3 * data.detach().abs() if key in self._nudged else zero


class _Trial(NamedTuple):
    recorder: _Probing
    output: Any
    values: Tensor  # the target's

    def gradients(self) -> dict[Key, Value]:
        return self.recorder.gradients(self.values.sum(), keep_graph=True)


class GradientCheck:
    """Tries the probes on `samples`, and adds what they need to `repairs`."""

    def __init__(
        self, dry: DryRuns, samples: Sequence[Sample], wanted: Wanted, repairs: Repairs, readout: Readout, frozen: bool
    ) -> None:
        self.dry, self.samples, self.wanted, self.repairs, self.readout = dry, samples, wanted, repairs, readout
        self._frozen = frozen
        self._tensor_hooks = TensorHooks(dry.layers)  # some are added only to a tensor that requires a gradient
        self.moved = 0.0  # how far the probes change the model's output, beyond rounding

    def findings(self, keys: Sequence[Key], seen: Watch) -> Iterator[tuple[Key, Finding]]:
        """`keys` are the gradients of the float tensors that these samples give."""
        self._watching = [] if seen.uses_multihead else [self._tensor_hooks]  # a mode would close torch's fast path
        reference = self.dry.run(Recorder(self.dry.layers, {}, self.repairs), self.samples)
        try:
            gradients, failed, found = self._measure(reference)
        except ModelRaised:
            refused = self._get_forward_going(reference)
            yield from ((key, refused[key.layer]) for key in keys if key.layer in refused)
            gradients, failed, found = self._measure(reference)
        yield from found
        if self.repairs.copy_saved:
            yield from ((key, SAVED_COPIES) for key in gradients)
        keys = [key for key in keys if key.layer not in self.repairs.unprobed and key not in failed]
        missing = [key for key in keys if key not in gradients]
        cuts = self._cuts() if missing or seen.may_cut else {}
        yield from ((key, self._cut_finding(cuts[key], key in gradients)) for key in keys if key in cuts)
        yield from self._unreached([key for key in missing if key not in cuts])
        yield from self._foreign_hooks(gradients, seen.added + self._tensor_hooks.added)

    @contextmanager
    def _trial(
        self, only: Collection[str] | None = None, *modes: SeeThroughMode, nudged: Collection[Key] = (), **changes: Any
    ) -> Iterator[_Trial]:
        repairs = replace(self.repairs, **changes)
        wanted = {layer: kinds for layer, kinds in self.wanted.items() if only is None or layer in only}
        with self.dry.session(graph=True, frozen=self._frozen or repairs.force_grad):
            recorder, batch = _Probing(self.dry.layers, wanted, repairs, nudged), self.dry.batch(self.samples)
            output = recorder.run(batch, *modes)
            yield _Trial(recorder, output, self.readout.values(output, batch))

    def _fault(self, only: Collection[str] | None, reference: Any, **changes: Any) -> BaseException | float:
        """What the forward pass raises with probes on these layers, or else how far they move the output."""
        try:
            with self._trial(only, **changes) as trial:
                return self.dry.moved(trial.output, reference, self.samples)
        except ModelRaised as raised:
            return raised.__cause__ or raised

    def _get_forward_going(self, reference: Any) -> dict[str, Finding]:
        """The forward pass raises once it has a graph. Returns the layers that must go without a probe."""
        if not isinstance(self._fault(None, reference, detach_escapes=True), BaseException):
            self.repairs.detach_escapes = True
            return {}
        self._frozen = True
        layers = list(self.wanted)
        refused = {}
        for layer in culprits(layers, lambda some: isinstance(self._fault(some, reference), BaseException)) or layers:
            error = self._fault([layer], reference)
            reason = explain(error) if isinstance(error, BaseException) else "an error"
            detail = f"With a graph from this layer on, the model raises {reason}."
            refused[layer] = Finding("backward_fails", detail, "hook=forward", skips=True)
        self.repairs.unprobed |= refused.keys()
        return refused

    def _measure(self, reference: Any) -> tuple[dict[Key, Value], set[Key], list[tuple[Key, Finding]]]:
        """The gradients, the keys for which backward raises, and what was found on the way."""
        with self._trial(None, *self._watching) as trial:
            self.moved = self.dry.moved(trial.output, reference, self.samples)
            if self.moved and (aliased := self._aliased(reference)):
                self.repairs.aliased |= aliased
            else:
                try:
                    gradients = trial.gradients()
                    return gradients, set(), list(self._shared_inputs(trial, gradients))
                except torch.OutOfMemoryError:
                    raise
                except RuntimeError as error:
                    if self.repairs.copy_saved or "inplace operation" not in str(error):
                        return self._one_by_one(trial)
                    self.repairs.copy_saved = True
        return self._measure(reference)

    def _aliased(self, reference: Any) -> set[str]:
        """The layers at which handing on a copy changes the model's output."""
        layers = [layer for layer in self.wanted if layer not in self.repairs.aliased]
        if self._fault([], reference):
            return set()
        suspects = culprits(layers, lambda some: bool(self._fault(some, reference)))
        return {s for s in suspects if not self._fault([s], reference, aliased=self.repairs.aliased | {s})}

    def _one_by_one(self, trial: _Trial) -> tuple[dict[Key, Value], set[Key], list[tuple[Key, Finding]]]:
        """Backward raises part of the way down, and the probes above that point still get their gradients."""
        probes, errors = trial.recorder.probes, {}

        def raises(keys: Sequence[Key]) -> bool:
            trial.recorder.probes = {key: probes[key] for key in keys}
            try:
                trial.gradients()
            except RuntimeError as error:
                errors[keys[0]] = explain(error)
                return True
            return False

        found = [
            (key, Finding("backward_fails", f"The model's backward raises {errors[key]}.", "hook=forward", skips=True))
            for key in culprits(list(probes), raises)
        ]
        failed = {key for key, _ in found}
        self.repairs.unprobed_keys |= failed
        trial.recorder.probes = {key: probe for key, probe in probes.items() if key not in failed}
        return trial.gradients(), failed, found

    def _shared_inputs(self, trial: _Trial, gradients: dict[Key, Value]) -> Iterator[tuple[Key, Finding]]:
        recorder = trial.recorder
        edges = {
            k: e for k, e in recorder.plain_edges.items() if k in gradients and k.layer not in self.repairs.aliased
        }
        if not edges:
            return
        plain = torch.autograd.grad(trial.values.sum(), list(edges.values()), allow_unused=True, retain_graph=True)
        for key, gradient in zip(edges, plain, strict=True):
            ours = gradients[key].tensor
            if gradient is not None and difference(recorder.probes[key].to_value(gradient).tensor, ours) > 1e-6:
                detail = "It returns its input, which is also used elsewhere; a tensor hook gets both gradients summed."
                yield key, Finding("returns_input", detail)

    def _cuts(self) -> dict[Key, Cut]:
        """Run with every cut bridged, and see which of the bridges each probe's gradient has to cross."""
        try:
            with self._trial(force_grad=True, keep_graph=False) as trial:
                forcing = trial.recorder.forcing
                assert forcing is not None
                escapes = {cut for cut in forcing.cuts.values() if cut.escapes}
                mattering = {cut for cut in escapes if self._escape_matters(cut, trial.values.detach())}
                crossed = forcing.crossings(trial.values.sum(), mattering)
        except ModelRaised:
            return {}
        return {key: crossed[id(p.zero)] for key, p in trial.recorder.probes.items() if id(p.zero) in crossed}

    def _escape_matters(self, cut: Cut, values: Tensor) -> bool:
        try:
            with self._trial(force_grad=True, nudged_line=cut.line) as trial:
                return difference(trial.values.detach(), values) > 0
        except ModelRaised:
            return True

    def _cut_finding(self, cut: Cut, arrives: bool) -> Finding:
        evidence = f"{cut.how} at {cut.line}"
        fix = "Write that step with torch operations." if cut.escapes else "modes.force_grad=true"
        if not arrives:
            return Finding(cut.cause, f"The way to the target is cut by {evidence}.", fix, skips=True)
        if self.repairs.force_grad and not cut.escapes:
            return Finding(cut.cause, f"The gradient was taken through {evidence}.")
        return Finding(cut.cause, f"One of its ways to the target is cut by {evidence}, and is left out.", fix)

    def _unreached(self, keys: list[Key]) -> Iterator[tuple[Key, Finding]]:
        """No cut explains these. They count as unused only if changing them leaves the target as it is."""
        if not keys:
            return
        with self._trial() as trial:
            values, probed = trial.values.detach(), trial.recorder.probes.keys()

        def matters(nudged: Sequence[Key]) -> bool:
            try:
                with self._trial(nudged=nudged) as trial:
                    return difference(trial.values.detach(), values) > 0
            except ModelRaised:
                return True

        used = culprits([key for key in keys if key in probed], matters)
        for key in keys:
            if key in used:
                detail = "The target depends on it through a step that has no gradient, such as argmax or detach()."
                yield key, Finding("detached", detail, "hook=forward", skips=True)
            else:
                yield key, _UNUSED

    def _foreign_hooks(self, gradients: dict[Key, Value], made: list[Hook]) -> Iterator[tuple[Key, Finding]]:
        """Lift the model's own backward hooks, and see which gradients change."""
        installed = [e for e in installed_hooks(self.dry.layers) if "backward" in e.hook.kind]
        hooks = list(dict.fromkeys([entry.hook for entry in installed] + [h for h in made if h.kind == "tensor"]))

        def changed_without(some: Sequence[Hook]) -> list[Key]:
            with ExitStack() as stack:
                for entry in installed:
                    if entry.hook in some:
                        stack.enter_context(lifted(entry))
                trial = stack.enter_context(self._trial(None, TensorHooks(self.dry.layers, some.__contains__)))
                without = trial.gradients()
            shared = gradients.keys() & without.keys()
            return [k for k in shared if difference(without[k].tensor, gradients[k].tensor) > 100 * self.dry.rounding]

        for hook in culprits(hooks if gradients else [], lambda some: bool(changed_without(some))):
            finding = Finding("foreign_hook", f"The hook {hook} changes the gradient on its way here.")
            yield from ((key, finding) for key in changed_without([hook]))
