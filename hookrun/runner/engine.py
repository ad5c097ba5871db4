"""The real forward and backward passes, checked against what the dry runs led us to expect."""

import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from operator import attrgetter
from typing import Any, Self

import torch
from torch import Tensor

from hookrun.capturing.forward import ForwardResult, Tap, forward
from hookrun.capturing.layers import Layers
from hookrun.capturing.replay import LastPosition, Memory
from hookrun.capturing.restore import ModelState, contents_kept
from hookrun.capturing.rewrites import Diverged
from hookrun.capturing.tail import LastRows
from hookrun.capturing.taps import PathTrace, Recorder, Wanted
from hookrun.capturing.torch_private import is_overwritten_saved_tensor
from hookrun.capturing.values import Value
from hookrun.common.causes import Finding, skips
from hookrun.common.messages import log
from hookrun.common.records import GRADIENT_KINDS, Key, Noted, by_key
from hookrun.diagnosis import Diagnosis
from hookrun.diagnosis.batching import RANDOM
from hookrun.diagnosis.dry import difference
from hookrun.diagnosis.gradients import SAVED_COPIES
from hookrun.errors import HookrunError, RunFailed, SampleTooSmall, explain
from hookrun.runner.batch_result import BatchResult
from hookrun.runner.device import RangeGuard, is_out_of_memory
from hookrun.runner.setup import Setup
from hookrun.runner.stopping import WholePasses
from hookrun.runner.strategy import Strategy
from hookrun.tensors import positions
from hookrun.tensors.axes import Axes, Layout, SampleTensor
from hookrun.tensors.batch import MAIN, Batch, Sample
from hookrun.tensors.continuations import continued, generated_input
from hookrun.tensors.inputs import collate, stripped
from hookrun.tensors.seeding import generator_states, sample_seed, seeded
from hookrun.tensors.targets import Formula

_MISPLACED = Finding(
    "batch_axis", "In a later batch its rows did not follow their samples, which were then run one at a time."
)
_TOO_SHORT = Finding("padding_counted", "The model does not take a sample without its padding, which was left on.")


class _Unforeseen(Exception):
    """A batch that cannot be split into samples in the way that the dry runs showed."""


class _Aliased(Exception):
    """The model relies on the outputs of these layers not being copies."""


class Engine:
    """Runs batches. Within its `with` block the parameters are frozen, so that the graph starts at the first probe."""

    def __init__(self, setup: Setup, wanted: Wanted, diagnosis: Diagnosis, strategy: Strategy) -> None:
        self.setup, self.wanted, self.diagnosis, self.strategy = setup, wanted, diagnosis, strategy
        self.layers, self.placement, self.seed = setup.layers, setup.placement, setup.config.seed
        self.range_guard = RangeGuard(self.placement.half)
        self.first_samples = setup.examples[: 1 if diagnosis.batching.accepts_batch_of_one else 2]
        findings = [target.findings for target in diagnosis.targets]
        self._expected = [{key for key, found in each.items() if not skips(found)} for each in findings]
        self._withheld = {key for each in findings for key, found in each.items() if _cannot_be_split(found)}
        self._findings: Noted = []
        self._smallest = min(setup.examples, key=_value_count)  # of the samples that the model has run on
        self._stopping = threading.Event()
        self._undo_writes = setup.dry.undo_writes
        self._is_replica = False  # which shares torch's generators with another thread
        self._whole_passes = WholePasses(diagnosis.model.input_shapes)

    def __enter__(self) -> Self:
        repairs = self.strategy.repairs
        can_freeze = repairs.force_grad or not repairs.keep_graph
        self._frozen = [
            p.requires_grad_(False) for p in self.layers.model.parameters() if p.requires_grad and can_freeze
        ]
        self._state = ModelState(self.layers.model)
        return self

    def __exit__(self, *_: object) -> None:
        self._reset()
        for parameter in self._frozen:
            parameter.requires_grad_(True)

    def replica(self, layers: Layers, stopping: threading.Event) -> "Engine":
        """For another thread, with a copy of the model. It gives up once `stopping` is set."""
        replica = Engine(self.setup, self.wanted, self.diagnosis, self.strategy)
        replica.layers, replica._stopping, replica._state = layers, stopping, ModelState(layers.model)
        replica._is_replica, replica._whole_passes = True, self._whole_passes
        return replica

    def first_example(self) -> list[BatchResult]:
        return next(self.record(self.first_samples))

    def record(
        self, samples: Sequence[Sample], taps: Callable[[], Sequence[Tap]] = tuple, wanted: Wanted | None = None
    ) -> Iterator[list[BatchResult]]:
        """The results of each variant, for as few batches as give these samples' tensors right."""
        while samples:
            part = samples[: self.strategy.batch_limit]
            try:
                results = self._run_as_it_can(part, taps(), wanted)
                self._check_order(results, wanted)
            except Exception as error:
                self.strategy = self._after(error, part)
                continue
            for result in results:
                result.findings = by_key(self._findings)
            self._findings, self._smallest = [], min(self._smallest, *part, key=_value_count)
            yield results
            samples = samples[len(part) :]

    def batch(self, samples: Sequence[Sample], strips: bool = True) -> Batch:
        return self.placement.place(collate(samples, self.setup.dry.inputs, strips))

    def rebuilt(self, batch: Batch) -> Batch:
        """With inputs of its own, since the model may write to them."""
        return self.batch((batch.stored or batch).samples, strips=batch.stored is not None)

    def run(
        self,
        samples: Sequence[Sample],
        strategy: Strategy,
        predicted: Tensor | None = None,
        taps: Sequence[Tap] = (),
        wanted: Wanted | None = None,
    ) -> list[BatchResult]:
        """One forward pass, and a backward pass for each target. `predicted` fixes the classes of that target."""
        return self.run_batch(self.batch(samples, strategy.strips), strategy, predicted, taps, wanted)

    def run_batch(
        self,
        batch: Batch,
        strategy: Strategy,
        predicted: Tensor | None = None,
        taps: Sequence[Tap] = (),
        wanted: Wanted | None = None,
    ) -> list[BatchResult]:
        """`wanted` are the tensors to record, where they are fewer than the engine's."""
        wanted = self.wanted if wanted is None else wanted
        results = self._pass(batch, strategy, predicted, taps, wanted)
        if strategy.half and (spoilt := self.range_guard.spoilt(_all_tensors(results))):
            results = self._pass(self.rebuilt(batch), replace(strategy, half=False), predicted, taps, wanted)
            self.range_guard.note_exact(spoilt, _all_tensors(results))
        return results

    def _pass(
        self, batch: Batch, strategy: Strategy, predicted: Tensor | None, taps: Sequence[Tap], wanted: Wanted
    ) -> list[BatchResult]:
        diagnosis, recorder, device = self.diagnosis, Recorder(wanted, strategy.repairs), self.placement.device
        keeps_fast_path = diagnosis.model.has_fast_path and not strategy.repairs.native_attention_off
        is_own = wanted is self.wanted  # and so the pass that the audit and the early stop are about
        trace = [PathTrace()] if diagnosis.batching.data_dependent and is_own and not keeps_fast_path else []
        after = strategy.stop_after if strategy.shortcuts else None
        stop = [self._whole_passes.tap(after, batch, next(iter(trace), None))] if after else []
        tail = [LastRows(strategy.tail, batch.masks[MAIN])] if strategy.shortcuts and strategy.tail else []
        has_graph = diagnosis.needs_graph and any(kind in GRADIENT_KINDS for kinds in wanted.values() for kind in kinds)
        self._reset()
        with self.running(batch, has_graph, strategy.seed_offset):
            before = generator_states(device)
            output, returned = self._forward(batch, strategy, [*tail, *trace, *taps, recorder, *stop])
            drew = not self._is_replica and before != generator_states(device)
            if recorder.aliased:
                raise _Aliased(recorder.aliased)
            if tail and not stop and {call for call in returned if call[0] in wanted} - {*diagnosis.returned}:
                raise Diverged
            if output is not None and strategy.stop_after:
                if stop and returned == diagnosis.returned:
                    self._whole_passes.note(batch, stop[0])
                elif tail:  # a later call was given the zeros
                    raise Diverged
                output = None
            values, results = self._by_sample(recorder.values, batch), []
            if strategy.reads_last:
                values = {key: positions.narrowed(rows, "last", batch.samples) for key, rows in values.items()}
            for variant, facts in enumerate(diagnosis.targets):
                result = BatchResult(batch, variant, dict(values), None, None, drew=drew, taps=taps)
                result.path = frozenset(trace[0].steps) if trace else None
                self._read_out(result, output, recorder, strategy.half, predicted)
                if (
                    isinstance(facts.readout.target, Formula)
                    and facts.readout.is_continued
                    and result.target is not None
                ):
                    self._continue(result, facts.readout.target, strategy, wanted)
                results.append(result)
        return results

    def _forward(self, batch: Batch, strategy: Strategy, taps: Sequence[Tap]) -> ForwardResult:
        # What the memory keeps of a convolution must be its own result, with nothing fused into it.
        repairs, *others = self.taps(batch, strategy, fuses=not any(isinstance(tap, Memory | LastRows) for tap in taps))
        with self.placement.autocast(strategy.half):
            return forward(self.layers, batch, [repairs, *sorted([*others, *taps], key=attrgetter("rank"))])

    def after_running_out(self, tried: int) -> Strategy:
        """The strategy for batches of half the size at which memory ran out. Raises if they cannot be smaller."""
        if tried // 2 < len(self.first_samples):
            raise RunFailed(
                f"Out of memory on {self.placement.device}, at a batch of {tried}. "
                "Ask for fewer layers, or use hook=forward, precision=bfloat16 or a smaller preprocess.size."
            ) from None
        log.warning("Out of memory with %d samples a batch; going on with %d.", tried, tried // 2)
        self.setup.batch_that_fits = tried // 2
        return replace(self.strategy, batch_limit=tried // 2)

    def halve_batches(self, above: int) -> bool:
        """After memory ran out. False if the batches were no larger than `above` anyway."""
        tried = min(self.strategy.batch_size, self.strategy.batch_limit)
        if tried > above:
            self.strategy = replace(self.strategy, batch_limit=tried // 2)
        return tried > above

    def taps(self, batch: Batch, strategy: Strategy, fuses: bool = True) -> list[Tap]:
        """Those that every pass of the batch starts with."""
        taps: list[Tap] = [strategy.repairs]
        if strategy.shortcuts and strategy.rewrites:
            taps.append(strategy.rewrites.tap(strategy.half, fuses and self._is_like_examples(batch)))
        if strategy.shortcuts and strategy.head:
            taps.append(LastPosition(strategy.head, batch.masks[generated_input(self.setup.dry.inputs).name]))
        return taps

    @contextmanager
    def running(self, batch: Batch, graph: bool, seed_offset: int = 0) -> Iterator[None]:
        """The seed and the graph mode for work on a batch, with the model's state as it came."""
        if self._stopping.is_set():
            raise RunFailed("Stopped.")
        if self.diagnosis.batching.keeps_state:
            self._state.restore()
        seed = sample_seed(self.seed + seed_offset, -1 - batch.samples[0].index)  # apart from those of the loading
        graph = graph or self.strategy.repairs.keep_graph
        with seeded(seed, self.placement.device), torch.inference_mode(False), torch.set_grad_enabled(graph):
            yield

    def _reset(self) -> None:
        """Put back what the last batch left in the model. Where the dry runs saw nothing left, a quick look serves."""
        keeps_state = self.diagnosis.batching.keeps_state
        if self._state.restore(thorough=keeps_state) or keeps_state:
            self._undo_writes()

    def _run_as_it_can(
        self, samples: Sequence[Sample], taps: Sequence[Tap], wanted: Wanted | None
    ) -> list[BatchResult]:
        try:
            results = self.run(samples, self.strategy, None, taps, wanted)
        except RuntimeError as error:
            has_padding = len(samples) == 1 and stripped(samples[0], self.setup.dry.inputs) is not samples[0]
            if not has_padding or self.strategy.rewrites or is_out_of_memory(error) or isinstance(error, HookrunError):
                raise
            results = self.run(samples, replace(self.strategy, strips=False), None, taps, wanted)
            self._findings += [(key, _TOO_SHORT) for key in results[0].tensors]
        if results[0].drew and not self.diagnosis.batching.draws:
            self._findings += [(key, RANDOM) for key in results[0].tensors]
        return results

    def _read_out(
        self, result: BatchResult, output: Any, recorder: Recorder, half: bool, predicted: Tensor | None
    ) -> None:
        """Fill in the scores, the target and the gradients."""
        batch, facts, gradients = result.batch, self.diagnosis.targets[result.variant], {}
        if output is not None and facts.readout.exists and (facts.needs_graph or self.diagnosis.stores_target):
            target = facts.readout.values(output, batch, predicted)
            result.target = target.detach()
            if facts.needs_graph:
                more_follow = result.variant + 1 < len(self.diagnosis.targets)
                gradients = self._gradients(recorder, target, facts.failing, half, more_follow)
        expected = {key for key in self._expected[result.variant] if key.kind in recorder.wanted.get(key.layer, ())}
        found = {key for key in (*recorder.values, *gradients) if key.kind in recorder.wanted[key.layer]}
        if self._can_split(batch) and found - self._withheld != expected:
            raise _Unforeseen
        with torch.no_grad():
            scores = None if output is None else facts.readout.scores(output, batch)
        result.scores = None if scores is None else facts.readout.class_logits(scores.detach())
        result.tensors |= self._by_sample(gradients, batch)

    def _gradients(
        self, recorder: Recorder, target: Tensor, failing: frozenset[Key], half: bool, keep_graph: bool = False
    ) -> dict[Key, Value]:
        scale = self.range_guard.gradient_scale(half)
        found = recorder.gradients(target.sum() * scale, recorder.probes.keys() - failing, keep_graph)
        return (
            found
            if scale == 1
            else {key: Value(each.tensor.float() / scale, each.sizes) for key, each in found.items()}
        )

    def _continue(self, result: BatchResult, formula: Formula, strategy: Strategy, wanted: Wanted) -> None:
        """Add the later tokens of each answer to the target, and what they add to the gradients at the prompt."""
        batch, facts = result.batch, self.diagnosis.targets[result.variant]
        for term in (term for term in formula.terms if term.longest > 1):
            answers = [term.classes(sample) for sample in batch.samples]
            longer = continued(self.rebuilt(batch), generated_input(self.setup.dry.inputs), answers)
            recorder = Recorder(wanted, strategy.repairs)
            output, _ = self._forward(longer.batch, replace(strategy, shortcuts=False), [*result.taps, recorder])
            logits = facts.readout.token_logits(output, longer.batch).tensor
            target = term.sign * longer.later_logprob(logits)
            assert result.target is not None
            result.target = result.target + target.detach()
            gradients = self._gradients(recorder, target, facts.failing, strategy.half)
            for key, rows in self._by_sample(gradients, longer.batch).items():
                if (known := result.tensors.get(key)) is not None:
                    total = known.tensor + rows.tensor[tuple(map(slice, known.tensor.shape))]
                    result.tensors[key] = replace(known, tensor=total).without_padding()

    def _after(self, error: Exception, samples: Sequence[Sample]) -> Strategy:
        """The strategy under which another try may go differently. Raises if there is none."""
        strategy, smallest = self.strategy, len(self.first_samples)
        if isinstance(error, HookrunError):
            raise error
        if is_out_of_memory(error):
            return self.after_running_out(len(samples))
        if isinstance(error, _Aliased):
            return replace(
                strategy, repairs=replace(strategy.repairs, aliased=strategy.repairs.aliased | error.args[0])
            )
        if (strategy.rewrites or strategy.head or strategy.tail) and not isinstance(error, _Unforeseen):
            log.info("The model took an unforeseen path, so it runs without rewrites from here on.")
            return replace(strategy, rewrites=None, head=None, tail=frozenset())
        if is_overwritten_saved_tensor(error) and not strategy.repairs.copy_saved:
            self._findings += [
                (key, SAVED_COPIES) for key in set().union(*self._expected) if key.kind in GRADIENT_KINDS
            ]
            return replace(strategy, repairs=replace(strategy.repairs, copy_saved=True))
        if len(samples) > smallest == 1:
            return replace(strategy, batch_limit=1)
        failure = f"On the sample {samples[0].id!r} the model raised {explain(error)}."
        if 0 < _value_count(samples[0]) < _value_count(self._smallest):
            raise SampleTooSmall(f"{failure} {_too_small(samples[0], self._smallest)}") from error
        raise RunFailed(failure) from error

    def _is_like_examples(self, batch: Batch) -> bool:
        return batch.shapes == self.diagnosis.model.input_shapes

    def _can_split(self, batch: Batch) -> bool:
        return len(batch) > 1 and self.diagnosis.batching.accepts_batch_of_one

    def input_size(self, sample: Sample) -> tuple[int, ...]:
        """Of the volume, the video, the picture or the sound, if the model takes one."""
        inputs, volume = self.setup.dry.inputs, self.diagnosis.model.volume
        if volume:
            return volume.size(sample)
        if picture := next((each for each in inputs if each.is_picture), None):
            return picture.picture_size(sample)
        return (int(inputs[0].real(sample).sum()),) if inputs and sample.over_time else ()

    def _by_sample(self, values: dict[Key, Value], batch: Batch) -> dict[Key, SampleTensor]:
        count, same_input = len(batch), self._is_like_examples(batch)
        sizes_now, usual = (self.input_size(sample) for sample in (batch.samples[0], self.setup.dry.examples[0]))
        zoom = [size / other for size, other in zip(sizes_now, usual, strict=True)]
        found = {}
        for key, (tensor, sizes, _) in values.items():
            layout = self.diagnosis.layout(key) or self._unseen_layout(tensor, batch)
            if key in self._withheld:
                continue
            if count > 1 and not layout.holds(tensor, count, exactly=same_input and sizes is None):
                if self._can_split(batch):
                    raise _Unforeseen
            elif tensor.numel():  # an empty tensor means that the sample was routed elsewhere
                found[key] = rows = layout.rows(tensor, count, batch.masks, sizes, zoom).without_padding()
                if len(rows.masks) < len(layout.axes.follow("same", "strided")) and self._can_split(batch):
                    raise _Unforeseen
        return found

    def _unseen_layout(self, tensor: Tensor, batch: Batch) -> Layout:
        """Of a tensor that the dry runs did not meet. The user's names serve where no position can be padding."""
        layout, names = Layout.guess(tensor), tuple(self.setup.config.axes or ())
        if names and all(mask.all() for mask in batch.masks.values()):
            return replace(layout, axes=Axes(names, positions_known=True))
        return layout

    def _check_order(self, results: list[BatchResult], wanted: Wanted | None) -> None:
        """Where values may decide the samples' order, shapes cannot vouch for a batch, so it is run again backwards."""
        batching, first, samples = self.diagnosis.batching, results[0], results[0].batch.samples
        if not batching.may_reorder or len(samples) == 1 or batching.coupled or batching.random:
            return
        with contents_kept(self.setup.dry.hook_variables):
            predicted = None if first.predicted is None else first.predicted.flip(0)
            again = self.run(samples[::-1], self.strategy, predicted, wanted=wanted)[0].tensors
        misplaced = []
        for key, rows in first.tensors.items():
            limit = 0.25 if self.strategy.half else 0.1 if key.kind in GRADIENT_KINDS else 10 * self.placement.rounding
            if key not in again or difference(rows.tensor.flip(0), again[key].tensor) > limit:
                misplaced.append((key, _MISPLACED))
        if misplaced:
            self._findings += misplaced
            raise _Unforeseen


def _value_count(sample: Sample) -> int:
    return sum(tensor.numel() for tensor in sample.inputs)


def _too_small(sample: Sample, smallest: Sample) -> str:
    if "seconds" in sample.facts:
        ours, theirs = (f"{float(each.facts['seconds']):.3g} s" for each in (sample, smallest))
        how = f"At {ours} it is shorter than the clips that ran ({theirs} or more), and may be too short"
    else:
        ours, theirs = (f"{_value_count(each):,}" for each in (sample, smallest))
        how = f"With {ours} values it is smaller than the samples that ran ({theirs} or more), and may be too small"
    return (
        f"{how} for the model. First remove it from the data, or replace it: "
        "dataset.on_error=skip leaves out only what cannot be read."
    )


def _all_tensors(results: Iterable[BatchResult]) -> Iterator[tuple[Key, Tensor]]:
    return ((key, rows.tensor) for result in results for key, rows in result.tensors.items())


def _cannot_be_split(findings: Sequence[Finding]) -> bool:
    return any(finding.skips and finding.cause in ("no_batch_axis", "unsplit") for finding in findings)
