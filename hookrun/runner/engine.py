"""The real forward and backward passes, checked against what the dry runs led us to expect."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch
from torch import Tensor

from hookrun.capturing.layers import Layers
from hookrun.capturing.modes import SeeThroughMode
from hookrun.capturing.probes import Value
from hookrun.capturing.recorder import Recorder, Wanted
from hookrun.capturing.rewrites import Rewrites
from hookrun.common.causes import Finding
from hookrun.common.messages import log
from hookrun.common.records import GRADIENT_KINDS, Findings, Key
from hookrun.diagnosis import Diagnosis
from hookrun.diagnosis.dry import difference
from hookrun.diagnosis.gradients import SAVED_COPIES
from hookrun.errors import HookrunError, RunFailed, explain
from hookrun.runner.float16 import RangeGuard
from hookrun.runner.placement import Placement, is_out_of_memory
from hookrun.tensors.axes import Layout, SampleTensor
from hookrun.tensors.batch import Batch, Sample, collate
from hookrun.tensors.seeding import sample_seed, seeded

_MISPLACED = Finding(
    "batch_axis", "In a later batch its rows did not follow their samples, which were then run one at a time."
)


@dataclass
class Outcome:
    batch: Batch
    rows: dict[Key, SampleTensor]
    scores: Tensor | None  # (sample, class)
    target: Tensor | None
    findings: Findings = field(default_factory=dict)

    @property
    def predicted(self) -> Tensor | None:
        return None if self.scores is None else self.scores.argmax(1)


class _Unforeseen(Exception):
    """A batch that cannot be split into samples in the way that the dry runs showed."""


class Engine:
    def __init__(self, layers: Layers, wanted: Wanted, diagnosis: Diagnosis, placement: Placement, seed: int) -> None:
        self.layers, self.wanted, self.diagnosis, self.placement, self.seed = layers, wanted, diagnosis, placement, seed
        self.limit = 1 if diagnosis.alone else 1 << 30  # the largest batch that is known to work
        self.rewrites: Rewrites | None = None
        self.half = placement.half is not None
        self.range = RangeGuard(placement.half)
        self._withheld = {key for key, found in diagnosis.findings.items() if _cannot_be_split(found)}
        self._expected = {key for key, found in diagnosis.findings.items() if not any(f.skips for f in found)}
        self._findings: Findings = {}
        self._stopping = threading.Event()

    def twin(self, layers: Layers, stopping: threading.Event) -> "Engine":
        """For another thread, with a copy of the model. It gives up once `stopping` is set."""
        twin = Engine(layers, self.wanted, self.diagnosis, self.placement, self.seed)
        twin.rewrites, twin._stopping = self.rewrites, stopping
        return twin

    def record(self, samples: Sequence[Sample]) -> Iterator[Outcome]:
        """The tensors of these samples, from as few batches as give them right."""
        while samples:
            part = samples[: self.limit]
            try:
                outcome = self.once(part)
                self._cross_check(outcome)
            except Exception as error:
                self._recover(error, part)
                continue
            outcome.findings, self._findings = self._findings, {}
            yield outcome
            samples = samples[len(part) :]

    def _recover(self, error: Exception, samples: Sequence[Sample]) -> None:
        """Change what will make another try go differently, or else raise."""
        repairs, smallest = self.diagnosis.repairs, 1 if self.diagnosis.runs_alone else 2
        if isinstance(error, HookrunError):
            raise error
        if is_out_of_memory(error):
            if len(samples) // 2 < smallest:
                raise RunFailed(
                    f"Out of memory on {self.placement.device}, at a batch of {len(samples)}. "
                    "Ask for fewer layers, or use hook=forward, precision=bfloat16 or a smaller preprocess.size."
                ) from None
            self.limit = len(samples) // 2
            log.warning("Out of memory with %d samples a batch; going on with %d.", len(samples), self.limit)
        elif self.rewrites is not None and not isinstance(error, _Unforeseen):
            self.rewrites = None
            log.info("The model took an unforeseen path, so it runs without rewrites from here on.")
        elif "modified by an inplace operation" in str(error) and not repairs.copy_saved:
            repairs.copy_saved = True
            self._note(SAVED_COPIES, [key for key in self._expected if key.kind in GRADIENT_KINDS])
        elif len(samples) > 1 and self.diagnosis.runs_alone:
            self.limit = 1
        else:
            raise RunFailed(f"On the sample {samples[0].id!r} the model raised {explain(error)}.") from error

    def _note(self, finding: Finding, keys: Sequence[Key]) -> None:
        for key in keys:
            self._findings.setdefault(key, []).append(finding)

    def once(
        self, samples: Sequence[Sample], predicted: Tensor | None = None, beneath: SeeThroughMode | None = None
    ) -> Outcome:
        """One batch. `predicted` fixes the classes that `target=predicted` is about."""

        def compute(half: bool) -> tuple[Outcome, dict[Key, Tensor]]:
            outcome = self._pass(self.placement.place(collate(samples)), predicted, half, beneath)
            return outcome, {key: rows.tensor for key, rows in outcome.rows.items()}

        return self.range.keep(compute, self.half)

    def _pass(self, batch: Batch, predicted: Tensor | None, half: bool, beneath: SeeThroughMode | None) -> Outcome:
        diagnosis, readout = self.diagnosis, self.diagnosis.readout
        recorder = Recorder(self.layers, self.wanted, diagnosis.repairs)
        recorder.stop_after = diagnosis.stop_after
        same_input = self._is_like_examples(batch)
        if not same_input and len(recorder.wanted) < len(diagnosis.returned):
            recorder.stop_after = None  # a layer that is called again and again may be called more for this size
        with self.running(batch, diagnosis.needs_graph):
            with self.placement.autocast(half):
                output = recorder.run(batch, *([beneath] if beneath else self.modes(batch, half)))
            scores = readout.scores(output, batch) if output is not None else None
            target = readout.values(output, batch, predicted) if diagnosis.needs_graph else None
            values = dict(recorder.values)
            if target is not None:
                scale = self.range.gradient_scale(half)
                for key, (gradient, sizes) in recorder.gradients(target.sum() * scale).items():
                    values[key] = Value(gradient.float() / scale if scale != 1 else gradient, sizes)
        values = {key: value for key, value in values.items() if key not in self._withheld}
        rows = self._split(values, batch, same_input)
        return Outcome(
            batch,
            rows,
            None if scores is None else readout.class_logits(scores.detach()),
            None if target is None else target.detach(),
        )

    @contextmanager
    def running(self, batch: Batch, graph: bool) -> Iterator[None]:
        if self._stopping.is_set():
            raise RunFailed("Stopped.")
        seed = sample_seed(self.seed, -1 - batch.samples[0].index)  # apart from the seeds of the samples' loading
        graph = graph or self.diagnosis.repairs.keep_graph
        with seeded(seed, self.placement.device), torch.inference_mode(False), torch.set_grad_enabled(graph):
            yield

    @contextmanager
    def in_full_precision(self) -> Iterator[None]:
        half, self.half = self.half, False
        try:
            yield
        finally:
            self.half = half

    def modes(self, batch: Batch, half: bool) -> list[SeeThroughMode]:
        return [self.rewrites.mode(half, self._is_like_examples(batch))] if self.rewrites else []

    def _is_like_examples(self, batch: Batch) -> bool:
        return [tensor.shape[1:] for tensor in batch.inputs] == self.diagnosis.input_shapes

    def _split(self, values: dict[Key, Value], batch: Batch, same_input: bool) -> dict[Key, SampleTensor]:
        count, can_go_alone = len(batch), len(batch) > 1 and self.diagnosis.runs_alone
        if can_go_alone and values.keys() != self._expected:
            raise _Unforeseen
        picture, zoom = batch.samples[0].picture_size(), (1.0, 1.0)
        if picture and self.diagnosis.picture:
            zoom = (picture[0] / self.diagnosis.picture[0], picture[1] / self.diagnosis.picture[1])
        found = {}
        for key, (tensor, sizes) in values.items():
            layout = self.diagnosis.layout(key) or Layout.guess(tensor)
            if count > 1 and not layout.holds(tensor, count, exactly=same_input and sizes is None):
                if can_go_alone:
                    raise _Unforeseen
            elif tensor.numel():  # an empty tensor means that the sample was routed elsewhere
                found[key] = layout.rows(tensor, count, batch.mask, sizes, zoom)
        return found

    def _cross_check(self, outcome: Outcome) -> None:
        """Where values steer the model, shapes cannot vouch for a batch, so some of it is run again in other company.

        That is all of it backwards if the model may reorder its samples, and otherwise one sample alone.
        """
        diagnosis, samples = self.diagnosis, outcome.batch.samples
        if not diagnosis.data_dependent or len(samples) == 1 or diagnosis.coupled or diagnosis.random:
            return
        positions = list(reversed(range(len(samples))))[: None if diagnosis.may_reorder else 1]
        predicted = None if outcome.predicted is None else outcome.predicted[positions]
        again, misplaced = self.once([samples[position] for position in positions], predicted).rows, []
        for key, rows in outcome.rows.items():
            theirs = again[key].tensor if key in again else torch.empty(0)
            ours = rows.tensor[positions][tuple(map(slice, theirs.shape))] if key in again else rows.tensor
            tolerance = 0.25 if self.half else 0.1 if key.kind in GRADIENT_KINDS else 10 * self.placement.rounding
            misplaced += [key] * (difference(ours, theirs) > tolerance)
        if misplaced:
            self._note(_MISPLACED, misplaced)
            raise _Unforeseen


def _cannot_be_split(findings: list[Finding]) -> bool:
    return any(finding.skips and finding.cause == "no_batch_axis" for finding in findings)
