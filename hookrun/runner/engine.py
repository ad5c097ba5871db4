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
from hookrun.common.causes import Finding
from hookrun.common.messages import log
from hookrun.common.records import GRADIENT_KINDS, Key, Noted, by_key
from hookrun.diagnosis import Diagnosis
from hookrun.diagnosis.batching import RANDOM
from hookrun.diagnosis.dry import difference
from hookrun.diagnosis.gradients import SAVED_COPIES
from hookrun.errors import HookrunError, RunFailed
from hookrun.runner.batch_result import BatchResult
from hookrun.runner.device import RangeGuard, is_out_of_memory
from hookrun.runner.failures import sample_failure, value_count
from hookrun.runner.setup import Setup
from hookrun.runner.splitting import Splitter, Unforeseen
from hookrun.runner.stopping import WholePasses
from hookrun.runner.strategy import Strategy
from hookrun.tensors import positions
from hookrun.tensors.batch import MAIN, Batch, Sample
from hookrun.tensors.continuations import continued, generated_input
from hookrun.tensors.inputs import collate, stripped
from hookrun.tensors.seeding import generator_states, sample_seed, seeded
from hookrun.tensors.targets import Formula

_MISPLACED = Finding(
    "batch_axis", "In a later batch its rows did not follow their samples, which were then run one at a time."
)
_TOO_SHORT = Finding("padding_counted", "The model does not take a sample without its padding, which was left on.")


class _Aliased(Exception):
    """The model relies on the outputs of these layers not being copies."""


class Engine:
    """Runs batches. Within its `with` block the parameters are frozen, so that the graph starts at the first probe."""

    def __init__(self, setup: Setup, wanted: Wanted, diagnosis: Diagnosis, strategy: Strategy) -> None:
        self.setup, self.wanted, self.diagnosis, self.strategy = setup, wanted, diagnosis, strategy
        self.layers, self.placement, self.seed = setup.layers, setup.placement, setup.config.seed
        self.range_guard = RangeGuard(self.placement.half)
        self.first_samples = setup.examples[: 1 if diagnosis.batching.accepts_batch_of_one else 2]
        self.splitter = Splitter(setup, diagnosis)
        self._findings: Noted = []
        self._smallest = min(setup.examples, key=value_count)  # of the samples that the model has run on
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
            self._findings, self._smallest = [], min(self._smallest, *part, key=value_count)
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
            is_foreseen = tuple(call for call in returned if call[0] in wanted) == diagnosis.returned
            if tail and output is not None and not is_foreseen:  # a later call was given the zeros
                raise Diverged
            if stop and output is not None and is_foreseen:
                self._whole_passes.note(batch, stop[0])
            output = None if strategy.stop_after else output
            values, results = self.splitter.rows(recorder.values, batch), []
            if strategy.reads_last:
                values = {key: positions.narrowed(rows, "last", batch.samples) for key, rows in values.items()}
            for variant, facts in enumerate(diagnosis.targets):
                result = BatchResult(batch, variant, dict(values), None, None, drew=drew, taps=taps)
                result.path = frozenset(trace[0].steps) if trace else None
                self._read_out(result, output, recorder, strategy.half, predicted)
                target = facts.readout.target
                if isinstance(target, Formula) and target.is_continued and result.target is not None:
                    self._continue(result, target, strategy, wanted)
                results.append(result)
        return results

    def _forward(self, batch: Batch, strategy: Strategy, taps: Sequence[Tap]) -> ForwardResult:
        # What the memory keeps of a convolution must be its own result, with nothing fused into it.
        fuses = not any(isinstance(tap, Memory | LastRows) for tap in taps)
        with self.placement.autocast(strategy.half):
            return forward(self.layers, batch, self.taps(batch, strategy, *taps, fuses=fuses))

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

    def taps(self, batch: Batch, strategy: Strategy, *others: Tap, fuses: bool = True) -> list[Tap]:
        """The repairs, the shortcuts and `others`, in the order in which a pass takes them."""
        shortcuts: list[Tap] = []
        if strategy.shortcuts and strategy.rewrites:
            shortcuts.append(strategy.rewrites.tap(strategy.half, fuses and self.splitter.is_like_examples(batch)))
        if strategy.shortcuts and strategy.head:
            shortcuts.append(LastPosition(strategy.head, batch.masks[generated_input(self.setup.dry.inputs).name]))
        return [strategy.repairs, *sorted([*shortcuts, *others], key=attrgetter("rank"))]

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
        self.splitter.require_foreseen([*recorder.values, *gradients], recorder.wanted, batch, result.variant)
        with torch.no_grad():
            scores, chances = facts.readout.scores(output, batch), facts.readout.chances(output, batch)
            if scores is not None and chances is not None:
                result.scores = facts.readout.class_logits(scores.detach())
                result.confidence = chances.gather(1, result.scores.argmax(1, keepdim=True))[:, 0]
        result.tensors |= self.splitter.rows(gradients, batch)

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
            for key, rows in self.splitter.rows(gradients, longer.batch).items():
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
        if (strategy.rewrites or strategy.head or strategy.tail) and not isinstance(error, Unforeseen):
            log.info("The model took an unforeseen path, so it runs without rewrites from here on.")
            return replace(strategy, rewrites=None, head=None, tail=frozenset())
        if is_overwritten_saved_tensor(error) and not strategy.repairs.copy_saved:
            self._findings += [
                (key, SAVED_COPIES) for key in set().union(*self.splitter.expected) if key.kind in GRADIENT_KINDS
            ]
            return replace(strategy, repairs=replace(strategy.repairs, copy_saved=True))
        if len(samples) > smallest == 1:
            return replace(strategy, batch_limit=1)
        raise sample_failure(error, samples[0], self._smallest) from error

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
            raise Unforeseen


def _all_tensors(results: Iterable[BatchResult]) -> Iterator[tuple[Key, Tensor]]:
    return ((key, rows.tensor) for result in results for key, rows in result.tensors.items())
