"""Whether each probe gets its gradient, and what stands in the way if not."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hookrun.capturing.forcing import Cut, ForceGradients
from hookrun.capturing.forward import Call, Tap, forward
from hookrun.capturing.hooks import Hook, Stashes, TensorHooks, installed_hooks, lifted
from hookrun.capturing.repairs import Repairs
from hookrun.capturing.replacing import Replace
from hookrun.capturing.taps import Recorder, Wanted
from hookrun.capturing.torch_private import is_overwritten_saved_tensor
from hookrun.capturing.values import Unwrapped, Value
from hookrun.common.causes import Finding
from hookrun.common.records import GRADIENT_KINDS, Key, Noted, value_key, value_kind
from hookrun.diagnosis.dry import DryRuns, ModelRaised, culprits, difference, output_moved
from hookrun.diagnosis.facts import Batching
from hookrun.diagnosis.ops import OpTrace, PlainRun
from hookrun.errors import explain
from hookrun.tensors import trees
from hookrun.tensors.batch import Arguments, Sample
from hookrun.tensors.seeding import wobble
from hookrun.tensors.targets import Readout

SAVED_COPIES = Finding("backward_fails", "The model edits a tensor that its backward needs; copies were saved instead.")
_UNUSED = Finding(
    "unused_output",
    "The target does not depend on it, so its gradient is zero and a tensor hook gets None.",
    "Nothing is lost. To get a gradient here, choose a target that uses this tensor.",
    skips=True,
)
_NO_PROBE = Finding(
    "no_grad",
    "The target depends on it, but it is made with the graph off, or in a layout that has no gradient.",
    "modes.force_grad=true",
    skips=True,
)
_HANDED_ON = Finding(
    "returns_input",
    "It hands its input on. The gradient is that of its uses from this layer on; a tensor hook adds any earlier ones.",
)


class GradientFacts(NamedTuple):
    repairs: Repairs
    findings: Noted
    needs_graph: bool = True
    failing: frozenset[Key] = frozenset()  # the gradients that the backward pass raises on the way to


def check_gradients(
    dry: DryRuns,
    plain: PlainRun,
    wanted: Wanted,
    repairs: Repairs,
    readouts: Sequence[Readout],
    batching: Batching,
    keys: list[Key],
) -> GradientFacts:
    """Try the probes for `keys`, which are gradients of float tensors. `readouts` all read the same outputs."""
    findings: Noted = []
    failing: set[Key] = set()
    for samples, present in _reaching(dry, wanted, repairs, batching, keys):
        check = _GradientCheck(dry, samples, wanted, repairs, readouts, frozen=not plain.graph)
        findings += check.findings(present, plain.ops)
        findings += output_moved(present, check.moved)
        repairs, failing = check.repairs, failing | check.failing
    return GradientFacts(repairs, findings, True, frozenset(failing))


def _reaching(
    dry: DryRuns, wanted: Wanted, repairs: Repairs, batching: Batching, keys: list[Key]
) -> Iterator[tuple[list[Sample], list[Key]]]:
    """Examples that between them reach every key, each with the keys that it is the first to reach."""
    if keys and not batching.needs_batch_of_one:
        yield dry.examples[: 1 if batching.accepts_batch_of_one and not batching.coupled else 2], keys
        return
    for example in dry.examples:
        if not keys:
            return
        recorder = Recorder({layer: {*map(value_kind, kinds)} for layer, kinds in wanted.items()}, repairs)
        dry.run([example], replace(repairs, force_grad=False), recorder)
        reached = {key for key, value in recorder.values.items() if value.tensor.numel()}
        if present := [key for key in keys if value_key(key) in reached]:
            yield [example], present
        keys = [key for key in keys if value_key(key) not in reached]


class _ReturnedInputs(Tap):
    """Notes where a plain tensor hook would sit on a layer that returns its input."""

    def __init__(self, wanted: Wanted) -> None:
        self.at = wanted
        self.edges: dict[Key, Any] = {}
        self._given: dict[Call, list[Tensor]] = {}

    def enter(self, call: Call, given: Arguments) -> Arguments:
        self._given[call] = trees.tensors(given)
        return given

    def leave(self, call: Call, output: Any) -> Any:
        given = self._given.pop(call)
        for path, leaf in trees.leaves(output).items():
            if any(leaf is tensor for tensor in given) and leaf.requires_grad:
                self.edges[call.key(f"gradient{path}")] = torch.autograd.graph.get_gradient_edge(leaf)
        return output


class _HandedOn(Tap):
    """Notes the outputs that are inputs. It comes after the recorder, which gives some layers copies of those."""

    def __init__(self, layers: Collection[str]) -> None:
        self.at, self.keys, self._given = layers, list[Key](), dict[Call, list[Tensor]]()

    def enter(self, call: Call, given: Arguments) -> Arguments:
        self._given[call] = trees.tensors(given)
        return given

    def computed(self, call: Call, output: Any) -> None:
        given = {*map(id, self._given[call])}
        self.keys += [call.key(f"gradient{at}") for at, leaf in trees.leaves(output).items() if id(leaf) in given]


class _Trial(NamedTuple):
    """A forward pass with probes on."""

    recorder: Recorder
    plain_edges: dict[Key, Any]
    handed_on: list[Key]  # by layers of several outputs
    output: Any
    values: Tensor  # the target's

    def gradients(self, keys: Collection[Key]) -> dict[Key, Value]:
        return self.recorder.gradients(self.values.sum(), keys, keep_graph=True)


class _GradientCheck:
    """Tries the probes on some samples. `repairs` grows by what they need."""

    def __init__(
        self,
        dry: DryRuns,
        samples: Sequence[Sample],
        wanted: Wanted,
        repairs: Repairs,
        readouts: Sequence[Readout],
        frozen: bool,
    ) -> None:
        self.dry, self.samples, self.repairs = dry, samples, repairs
        self.wanted = {layer: {*kinds} & {*GRADIENT_KINDS} for layer, kinds in wanted.items()}
        self.failing: set[Key] = set()
        self.moved = 0.0  # how far the probes change the model's output, beyond rounding
        self._readouts, self._frozen = readouts, frozen
        self._tensor_hooks = TensorHooks(dry.layers)  # some are added only to a tensor that requires a gradient

    def findings(self, keys: Sequence[Key], ops: OpTrace) -> Iterator[tuple[Key, Finding]]:
        """`keys` are the gradients of the float tensors that these samples give."""
        watching = [] if ops.uses_multihead else [self._tensor_hooks]  # which would close torch's fast path
        is_repaired = self.repairs.keep_graph or self.repairs.describe().keys() - {"checkpoints_off"}
        reference = (
            self.dry.run(self.samples, self.repairs).output if is_repaired else self.dry.as_it_came(self.samples)
        )
        try:
            gradients, found = self._measure(reference, watching)
        except ModelRaised:
            self._get_forward_going(reference)
            gradients, found = self._measure(reference, watching)
        unprobed = self.repairs.unprobed
        yield from ((key, unprobed[key.layer]) for key in keys if key.layer in unprobed)
        yield from found
        if self.repairs.copy_saved:
            yield from ((key, SAVED_COPIES) for key in gradients)
        keys = [key for key in keys if key.layer not in unprobed and key not in self.failing]
        missing = [key for key in keys if key not in gradients]
        cuts = self._cuts() if missing or ops.may_cut else {}
        yield from ((key, self._cut_finding(cuts[key], key in gradients)) for key in keys if key in cuts)
        yield from self._unreached([key for key in missing if key not in cuts])
        yield from self._foreign_hooks(gradients, ops.added + self._tensor_hooks.added)

    @contextmanager
    def _trial(
        self, only: Collection[str] | None = None, *taps: Tap, forcing: ForceGradients | None = None, **changes: Any
    ) -> Iterator[_Trial]:
        """With probes on `only` those layers, and `changes` to the repairs. `forcing` bridges every cut."""
        repairs = replace(self.repairs, **changes)
        wanted = {layer: kinds for layer, kinds in self.wanted.items() if only is None or layer in only}
        recorder, returned = (
            Recorder(wanted, replace(repairs, force_grad=True) if forcing else repairs),
            _ReturnedInputs(wanted),
        )
        first = [replace(repairs, force_grad=False, detach_escapes=False), forcing] if forcing else [repairs]
        with self.dry.session(graph=True, frozen=self._frozen or repairs.force_grad or forcing is not None):
            batch = self.dry.batch(self.samples)
            handing = _HandedOn(wanted.keys() & repairs.several)
            output = forward(self.dry.layers, batch, [*first, *taps, returned, recorder, handing]).output
            # Unequal weights, since the targets' plain sum may be constant, as that of all probabilities is.
            values = [readout.values(output, batch) / number for number, readout in enumerate(self._readouts, 1)]
            yield _Trial(recorder, returned.edges, handing.keys, output, torch.stack(values).sum(0))

    def _fault(self, only: Collection[str] | None, reference: Any, **changes: Any) -> BaseException | float:
        """What the forward pass raises with probes on these layers, or else how far they move the output."""
        try:
            with self._trial(only, **changes) as trial:
                return self.dry.moved(trial.output, reference, self.samples)
        except ModelRaised as raised:
            return raised.__cause__ or raised

    def _get_forward_going(self, reference: Any) -> None:
        """The forward pass raises once it has a graph. Repair that, or else leave the layers to blame unprobed."""
        if not isinstance(self._fault(None, reference, detach_escapes=True), BaseException):
            self.repairs = replace(self.repairs, detach_escapes=True)
            return
        self._frozen = True
        layers, unprobed = list(self.wanted), dict(self.repairs.unprobed)
        for layer in culprits(layers, lambda some: isinstance(self._fault(some, reference), BaseException)) or layers:
            error = self._fault([layer], reference)
            reason = explain(error) if isinstance(error, BaseException) else "an error"
            detail = f"With a graph from this layer on, the model raises {reason}."
            unprobed[layer] = Finding("backward_fails", detail, "hook=forward", skips=True)
        self.repairs = replace(self.repairs, unprobed=unprobed)

    def _measure(self, reference: Any, watching: Sequence[Tap]) -> tuple[dict[Key, Value], Noted]:
        """The gradients, and what was found on the way. It goes round again after each repair."""
        stashes = Stashes({layer for layer, kinds in self.wanted.items() if "gradient" in kinds} - self.repairs.aliased)
        with self._trial(None, *watching, stashes) as trial:
            self.moved = self.dry.moved(trial.output, reference, self.samples)
            if aliased := trial.recorder.aliased or stashes.layers or (self.moved and self._aliased(reference)):
                self.repairs = replace(self.repairs, aliased=self.repairs.aliased | aliased)
            else:
                try:
                    gradients = trial.gradients(trial.recorder.probes)
                    return gradients, list(self._shared_inputs(trial, gradients))
                except torch.OutOfMemoryError:
                    raise
                except RuntimeError as error:
                    if self.repairs.copy_saved or not is_overwritten_saved_tensor(error):
                        return self._one_by_one(trial)
                    self.repairs = replace(self.repairs, copy_saved=True)
        return self._measure(reference, watching)

    def _aliased(self, reference: Any) -> set[str]:
        """The layers at which handing on a copy changes the model's output."""
        layers = [layer for layer in self.wanted if layer not in self.repairs.aliased]
        if self._fault([], reference):
            return set()
        suspects = culprits(layers, lambda some: bool(self._fault(some, reference)))
        return {s for s in suspects if not self._fault([s], reference, aliased=self.repairs.aliased | {s})}

    def _one_by_one(self, trial: _Trial) -> tuple[dict[Key, Value], Noted]:
        """Backward raises part of the way down, and the probes above that point still get their gradients."""
        errors = {}

        def raises(keys: Sequence[Key]) -> bool:
            try:
                trial.gradients(set(keys))
            except RuntimeError as error:
                errors[keys[0]] = explain(error)
                return True
            return False

        found = [
            (key, Finding("backward_fails", f"The model's backward raises {errors[key]}.", "hook=forward", skips=True))
            for key in culprits(list(trial.recorder.probes), raises)
        ]
        self.failing = {key for key, _ in found}
        return trial.gradients(trial.recorder.probes.keys() - self.failing), found

    def _shared_inputs(self, trial: _Trial, gradients: dict[Key, Value]) -> Iterator[tuple[Key, Finding]]:
        recorder = trial.recorder
        edges = {k: e for k, e in trial.plain_edges.items() if k in gradients and k.layer not in self.repairs.aliased}
        yield from ((key, _HANDED_ON) for key in trial.handed_on if key in gradients and key not in edges)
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
        forcing = ForceGradients(self.dry.layers.model)
        try:
            with self._trial(forcing=forcing) as trial:
                escapes = {cut for cut in forcing.cuts.values() if cut.escapes}
                mattering = {cut for cut in escapes if self._escape_matters(cut, trial.values.detach())}
                crossed = forcing.crossings(trial.values.sum(), mattering)
        except ModelRaised:
            return {}
        return {key: crossed[id(p.zero)] for key, p in trial.recorder.probes.items() if id(p.zero) in crossed}

    def _escape_matters(self, cut: Cut, values: Tensor) -> bool:
        try:
            with self._trial(forcing=ForceGradients(self.dry.layers.model, cut.line)) as trial:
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
            for scale in (1e-3, 3.0, -30.0):
                changes = dict.fromkeys(map(value_key, nudged), partial(_nudge, scale))
                with suppress(ModelRaised), self._trial(None, Replace(changes, self.repairs)) as trial:
                    if difference(trial.values.detach(), values) > 0:
                        return True
            return False

        used = culprits([key for key in keys if key.kind in ("gradient", "input_gradient")], matters)
        for key in keys:
            if key in used and key not in probed:
                yield key, _NO_PROBE
            elif key in used:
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
                without = trial.gradients(gradients)
            shared = gradients.keys() & without.keys()
            return [k for k in shared if difference(without[k].tensor, gradients[k].tensor) > 100 * self.dry.rounding]

        for hook in culprits(hooks if gradients else [], lambda some: bool(changed_without(some))):
            finding = Finding("foreign_hook", f"The hook {hook} changes the gradient on its way here.")
            yield from ((key, finding) for key in changed_without([hook]))


def _nudge(scale: float, plain: Unwrapped) -> Tensor:
    """Unevenly, and at its largest by more than any rounding, threshold or argmax after it can hide."""
    tensor = plain.data
    return tensor + (scale * wobble(tensor) * (1 + tensor.detach().abs().nan_to_num(0, 0, 0).mean())).to(tensor.dtype)
