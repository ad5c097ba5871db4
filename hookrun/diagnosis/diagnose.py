"""The dry runs in order: does the model run, does each layer fire, where are the samples, does a gradient arrive."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import product
from typing import Any

import torch
from torch import Tensor

from hookrun.capturing.probes import Value
from hookrun.capturing.recorder import Recorder, Wanted
from hookrun.capturing.repairs import Repairs
from hookrun.common.causes import Finding
from hookrun.common.records import GRADIENT_KINDS, Findings, Key, gradient_key, value_key, value_kind
from hookrun.diagnosis.arrangement import TARGET, Arranged, Arrangement, output_key
from hookrun.diagnosis.dry import DryRuns, ModelRaised
from hookrun.diagnosis.gradients import GradientCheck
from hookrun.diagnosis.listing import list_findings
from hookrun.diagnosis.meanings import Geometry
from hookrun.diagnosis.question import Diagnosis, Question
from hookrun.diagnosis.silence import Silence
from hookrun.diagnosis.watch import Watch, watch
from hookrun.diagnosis.witness import Witness
from hookrun.tensors import trees
from hookrun.tensors.batch import Sample
from hookrun.tensors.targets import Readout

GRAPH_OFF = Finding("no_grad", "modes.no_grad=true turns the graph off.", "modes.no_grad=auto", skips=True)
_NOT_FLOAT = Finding("not_float", "Integers and booleans have no gradient.", "hook=forward", skips=True)
_NO_TARGET = Finding("no_target", "The model's output holds no logits to take the target from.", "target=sum", True)
_NESTED = Finding("nested_tensor", "It is a nested or packed tensor, and is stored padded with zeros.")
_NESTED_GRADIENT = Finding(
    "nested_tensor", "The fast path's nested tensors have no gradient.", "modes.fast_path=auto", True
)


def diagnose(dry: DryRuns, question: Question) -> Diagnosis:
    """Raises `ModelRaised` if the model does not run on the examples at all."""
    return _Examination(dry, question).conclude()


class _Examination:
    def __init__(self, dry: DryRuns, question: Question) -> None:
        self.dry, self.question, self.modes = dry, question, question.modes
        self.values_wanted = {layer: {*map(value_kind, kinds)} for layer, kinds in question.wanted.items()}
        asks_gradient = any(kind in GRADIENT_KINDS for kinds in question.wanted.values() for kind in kinds)
        self.differentiates = asks_gradient and self.modes.no_grad is not True
        self.graph = self.differentiates or self.modes.no_grad is False  # as a plain hook's script would run
        self.repairs = Repairs()
        self.found: Findings = {}
        self.samples: list[Sample] = dry.examples[:2]

    def note(self, found: Iterable[tuple[Key, Finding]]) -> None:
        for key, finding in found:
            self.found.setdefault(key, []).append(finding)

    def conclude(self) -> Diagnosis:
        as_it_came, seen = self._get_model_going()
        witness, by_layer = self._get_layers_firing(as_it_came, seen)
        readout = seen.heads.readout(seen.output, self.question, self.dry.layers.model)
        function = readout.values if callable(readout.target) and self.differentiates else None
        arrangement = Arrangement(self.dry, self.values_wanted, self.repairs, seen, self._geometry(seen), function)
        diagnosis, values = self._find_the_samples(arrangement, readout, seen)
        diagnosis.returned = witness.returned
        self._note_shuffle(diagnosis, seen)
        self._check_gradients(diagnosis, values, witness, seen)
        diagnosis.findings = list_findings(self.question.wanted, values, self.found, by_layer, diagnosis.attends)
        same_calls = all(order == witness.returned for order in arrangement.returned)
        all_fire = len({layer for layer, _ in witness.returned}) == len(self.question.wanted)
        if witness.returned and same_calls and all_fire and not seen.data_dependent and not diagnosis.needs_graph:
            diagnosis.stop_after = witness.returned[-1]
        return diagnosis

    def _find_the_samples(
        self, arrangement: Arrangement, readout: Readout, seen: Watch
    ) -> tuple[Diagnosis, dict[Key, Value]]:
        """Where they lie in each tensor, and whether they can share a batch. Also returns an example of each tensor."""
        values = arrangement.values()
        arranged = {key: arrangement.arrange(key, value) for key, value in values.items()}
        readout.layouts = {key.path: a.layout for key, a in arranged.items() if key.kind == "output" and not key.layer}
        differentiates = self.differentiates and readout.exists
        outputs = self._outputs_needed(readout, arranged, values) if differentiates else []
        taken = {key: each for key, each in arranged.items() if key.layer}
        for key, each in taken.items():
            self.note((at, finding) for at in (key, gradient_key(key)) for finding in each.findings)
            spread = [f for output in outputs for f in output.findings if f.cause in ("samples_coupled", "random")]
            self.note((gradient_key(key), finding) for finding in spread)
        deciding = [*taken.values(), *outputs]
        alone = not arrangement.runs_batched or any(each.alone for each in deciding)
        if alone and arrangement.runs_alone:  # a model that loops over its batch makes calls that no sample has
            taken = {key: each for key, each in taken.items() if arrangement.seen_alone(key)}
        diagnosis = Diagnosis(
            self.repairs,
            readout,
            layouts={key: each.layout for key, each in taken.items()},
            alone=alone and arrangement.runs_alone,
            runs_alone=arrangement.runs_alone,
            coupled=any(each.has("samples_coupled") for each in deciding),
            random=any(each.has("random") for each in deciding),
            data_dependent=seen.data_dependent,
            may_reorder=not alone and self._may_reorder(seen),
            outputs=len(trees.leaves(seen.output)),
            masks=seen.masks or any(map(_is_flags, self.dry.examples[0].inputs[1:])),
            attends=list(seen.fused),
            picture=self.dry.examples[0].picture_size(),
            input_shapes=[tensor.shape for tensor in self.dry.examples[0].inputs],
            floats={key for key in taken if values[key].tensor.is_floating_point()},
            unsteady={key for key, each in taken.items() if not each.steady},
            only_alone={at for key, each in taken.items() if each.reordered for at in (key, gradient_key(key))},
            largest_bytes=seen.largest_bytes // len(self.samples),
        )
        if not diagnosis.alone and (logits := arranged.get(output_key(readout.logits or ""))) and logits.alone:
            readout.logits = None  # predictions are an extra here, and not worth running the samples alone for
        diagnosis.classes = self._count_classes(readout, seen.output, diagnosis.alone)
        return diagnosis, {key: values[key] for key in taken}

    def _note_shuffle(self, diagnosis: Diagnosis, seen: Watch) -> None:
        """A run finds misplaced rows by running the samples again, unless their values then differ anyway."""
        detail = f"The model reorders its batch at {seen.shuffle_line}, so these rows may be in its order, not yours."
        layers = [layer for layer in self.question.wanted if id(self.dry.layers[layer]) in seen.after_shuffle]
        diagnosis.shuffled = dict.fromkeys(layers, Finding("unsplit", detail))
        if (diagnosis.coupled or diagnosis.random) and not diagnosis.alone:
            keys = [key for key in diagnosis.layouts if key.layer in diagnosis.shuffled]
            self.note((at, diagnosis.shuffled[key.layer]) for key in keys for at in (key, gradient_key(key)))

    def _count_classes(self, readout: Readout, output: Any, alone: bool) -> int | None:
        samples = self.samples[:1] if alone else self.samples
        if readout.logits is not None and len(samples) < len(self.samples):
            output = self.dry.run(Recorder(self.dry.layers, {}, self.repairs), samples)
        scores = readout.scores(output, self.dry.batch(samples))
        return None if scores is None else readout.class_logits(scores).shape[1]

    def _get_model_going(self) -> tuple[Any, Watch]:
        """Find a batch size and a graph mode in which the model runs with no hook on it."""
        usual, failures = self.graph, []
        for graph, count in product([usual] if self.modes.no_grad is True else [usual, not usual], (2, 1)):
            self.graph, self.samples = graph, self.dry.examples[:count]
            try:
                as_it_came = self.dry.run(Recorder(self.dry.layers, {}, self.repairs), self.samples, graph=graph)
                break
            except ModelRaised as raised:
                failures.append(raised)
        else:
            raise failures[0]
        self.repairs.keep_graph = self.graph and (self.modes.no_grad is False or not usual)
        if self.graph and not self.repairs.keep_graph:
            try:
                self.dry.run(
                    Recorder(self.dry.layers, {}, self.repairs), self.samples[: 1 + self.dry.layers.model.training]
                )
            except ModelRaised:  # as when it adds a tensor hook, or takes a gradient of its own
                self.repairs.keep_graph = True
        seen = watch(self.dry, self.samples, self.repairs, graph=self.graph)
        return trees.map_tensors(Tensor.detach, as_it_came), seen

    def _witness(self, wanted: Wanted) -> tuple[Witness, list[tuple[Key, Finding]], Any]:
        witness = Witness(self.dry.layers, wanted, self.repairs)
        with self.dry.session(self.graph):
            output = witness.run(self.dry.batch(self.samples))
            return witness, list(witness.findings()), output

    def _get_layers_firing(self, as_it_came: Any, seen: Watch) -> tuple[Witness, dict[str, Finding]]:
        repairs, fast_path = self.repairs, self.modes.fast_path
        # Watching for attention turns torch's fast path off, and would hide what a plain hook meets on it.
        plain = {layer: kinds - {"attention"} for layer, kinds in self.values_wanted.items()}
        plain = plain if seen.uses_multihead else self.values_wanted
        witness, found, output = self._witness(plain)
        nested = {key: sighting for key, sighting in witness.sightings().items() if sighting.nested}
        silent = [layer for layer in self.values_wanted if not witness.calls[layer]]
        before = repairs.describe()
        by_layer = Silence(self.dry, self.samples, repairs, fast_path).explain(silent, seen)
        from_fast_path = {key for key, sighting in nested.items() if _on_fast_path(sighting.data)}
        trainable = self.graph and any(p.requires_grad for p in self.dry.layers.model.parameters())
        if fast_path is True:
            # Freezing the parameters would open torch's fast path, which the model as it came does not take.
            repairs.keep_graph |= seen.uses_multihead and trainable
        else:
            repairs.native_attention_off |= fast_path is False or bool(from_fast_path)
            repairs.fused_kernels_off = fast_path is False
        repairs.once_nested = from_fast_path
        if repairs.describe() != before or plain != self.values_wanted:
            witness, found, output = self._witness(self.values_wanted)
        self._note_move(witness.values, self.dry.moved(output, as_it_came, self.samples))
        repairs.native_attention_off |= fast_path is not True and seen.uses_multihead and trainable
        repairs.checkpoints_off = self.differentiates
        repairs.pure = witness.calls.keys() - {layer for (layer, _), v in witness.visits.items() if v.wrote_input}
        self.note(found)
        self.note((at, _NESTED) for key in nested for at in (key, gradient_key(key)))
        self.note(witness.unfaithful())
        return witness, by_layer

    def _may_reorder(self, seen: Watch) -> bool:
        """That takes a value from each sample. A look at the batch as a whole, such as `mask.all()`, cannot do it."""
        if seen.selects or not seen.reads:
            return seen.selects
        return watch(self.dry, self.dry.examples, self.repairs, graph=self.graph).reads != seen.reads

    def _note_move(self, keys: Iterable[Key], distance: float) -> None:
        if distance:
            detail = f"Recording it moves the model's output by {distance:.1e} of its norm, which is beyond rounding."
            finding = Finding("output_moved", detail, "modes.fast_path=true")
            self.note((at, finding) for key in keys for at in (value_key(key), gradient_key(value_key(key))))

    def _geometry(self, seen: Watch) -> Geometry:
        example = self.dry.examples[0]
        prefixes = [getattr(module, "num_prefix_tokens", None) for module in self.dry.layers.model.modules()]
        prefix = next((count for count in prefixes if isinstance(count, int)), None)
        length = None if example.mask is None else len(example.mask)
        return Geometry(example.picture_size(), length, seen.grids, prefix, self.question.axes, seen.joins)

    def _outputs_needed(
        self, readout: Readout, arranged: dict[Key, Arranged], values: dict[Key, Value]
    ) -> list[Arranged]:
        if callable(readout.target):
            return [arranged[TARGET]]
        if readout.target != "sum":
            return [arranged[output_key(readout.logits or "")]]
        floats = [key for key in arranged if not key.layer and values[key].tensor.is_floating_point()]
        return [replace(arranged[key], alone=arranged[key].alone or values[key].sizes is not None) for key in floats]

    def _check_gradients(self, diagnosis: Diagnosis, values: dict[Key, Value], witness: Witness, seen: Watch) -> None:
        keys, sightings = [], witness.sightings()
        for key, value in values.items():
            gradient = gradient_key(key)
            if gradient.kind not in self.question.wanted[key.layer]:
                continue
            if self.modes.no_grad is True:
                self.note([(gradient, GRAPH_OFF)])
            elif not value.tensor.is_floating_point():
                self.note([(gradient, _NOT_FLOAT)])
            elif not diagnosis.readout.exists:
                self.note([(gradient, _NO_TARGET)])
            elif key in sightings and _on_fast_path(sightings[key].data):
                self.note([(gradient, _NESTED_GRADIENT)])
            else:
                keys.append(gradient)
        # A layer that the examples never reached may yet fire, and would then want its gradient.
        silent = any(not witness.calls[layer] for layer in self.question.wanted) and seen.data_dependent
        diagnosis.needs_graph = self.differentiates and diagnosis.readout.exists and (bool(keys) or silent)
        self.repairs.force_grad = self.modes.force_grad and diagnosis.needs_graph
        wanted = {layer: {*kinds} & {*GRADIENT_KINDS} for layer, kinds in self.question.wanted.items()}
        for samples, present in self._groups(diagnosis, keys):
            check = GradientCheck(self.dry, samples, wanted, self.repairs, diagnosis.readout, frozen=not self.graph)
            self.note(list(check.findings(present, seen)))
            self._note_move(present, check.moved)

    def _groups(self, diagnosis: Diagnosis, keys: list[Key]) -> Iterator[tuple[list[Sample], list[Key]]]:
        """Examples that between them reach every key, each with the keys that it is the first to reach."""
        if keys and not diagnosis.alone:
            yield self.dry.examples[: 1 if diagnosis.runs_alone and not diagnosis.coupled else 2], keys
            return
        for example in self.dry.examples if keys else ():
            recorder = Recorder(self.dry.layers, self.values_wanted, self.repairs)
            self.dry.run(recorder, [example])
            reached = {key for key, value in recorder.values.items() if value.tensor.numel()}
            if present := [key for key in keys if value_key(key) in reached]:
                yield [example], present
            if not (keys := [key for key in keys if value_key(key) not in reached]):
                return


def _is_flags(tensor: Tensor) -> bool:
    return tensor.ndim == 1 and len(tensor) > 1 and bool(((tensor == 0) | (tensor == 1)).all())


def _on_fast_path(tensor: Tensor) -> bool:
    return tensor.is_nested and tensor.layout == torch.strided
