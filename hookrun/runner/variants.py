"""The edits of a pass, run on one batch: several to a forward pass, and with what precedes them replayed."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cache, partial
from itertools import groupby

import torch
from torch import Tensor

from hookrun.capturing.forward import Tap
from hookrun.capturing.replay import ChangedRows, Memory, Replay
from hookrun.capturing.taps import Wanted
from hookrun.common.causes import Finding
from hookrun.common.messages import log
from hookrun.common.records import ALONE, GRADIENT_KINDS, Caution, Key, gradient_key
from hookrun.diagnosis.dry import difference
from hookrun.errors import HookrunError, RunFailed, explain
from hookrun.runner.audit import Audit, Misled
from hookrun.runner.batch_result import BatchResult
from hookrun.runner.edit_plan import EditPlan, may_tile, repairs_with
from hookrun.runner.editing import Editor, Sizes
from hookrun.runner.edits import Edit
from hookrun.runner.engine import Engine
from hookrun.runner.idle_rows import idle_rows
from hookrun.runner.strategy import Strategy
from hookrun.tensors.batch import Sample

_BATCH_BYTES = {"cpu": 24 << 20}  # of the largest replayed tensor, for all the edits that share a forward pass
_DEVICE_BATCH_BYTES, _MOST_COPIES = 48 << 20, 32
_NUDGES = 3.0, -30.0  # a ReLU or a top-k after the edit may hide one sign
_WORTH_TRACING = 32  # edits, which repay the passes that find the idle rows


class Variants:
    """The edited models' results for one batch, made as they are asked for, so that memory holds only a few."""

    def __init__(self, engine: Engine, base: Sequence[BatchResult], plan: EditPlan, strategy: Strategy) -> None:
        strategy = replace(strategy, repairs=repairs_with(strategy.repairs, plan.aliased))
        self._engine, self._base, self._plan, self._strategy = engine, base, plan, strategy
        self._memory = next((tap for tap in base[0].taps if isinstance(tap, Memory)), None)
        self._has_graph = any(kind in GRADIENT_KINDS for kinds in plan.wanted.values() for kind in kinds)
        if self._has_graph:  # an edit of a layer that works in place writes to what autograd has saved
            self._strategy = replace(strategy, repairs=replace(strategy.repairs, copy_saved=True))
        self.editor = Editor(engine, base, self._strategy, plan.sources)
        self._idle: dict[int, Tensor] = {}
        self._is_audited = False
        if self._memory and self._memory.products and not plan.wanted and len(plan.edits) >= _WORTH_TRACING:
            self._idle = idle_rows(engine, base, self._memory, strategy)
        self._alone, self._reaches = cache(self._variants_alone), cache(self._try_reach)
        self._gradients = cache(self._own_gradients)

    @contextmanager
    def serving(self) -> Iterator[None]:
        """The unedited results can ask for further passes within the block, after which no cycle keeps the batch."""
        for result in self._base:
            result.variants = self
        try:
            yield
        finally:
            for result in self._base:
                result.variants = None
            self.editor.close()
            del self._alone, self._reaches, self._gradients

    def results(self, audit: Audit) -> Iterator[tuple[Edit, list[BatchResult]]]:
        checked = audit.edits_to_check(self._plan.edits, self.editor.batch)
        self._is_audited = any(checked.values())
        for _, alike in groupby(self._plan.edits, lambda edit: ({*edit.layers.values()}, edit.estimate)):
            edits = [*alike]
            while edits:
                group = edits[: self._copies(len(edits))]
                outcomes = [self._estimate(edit) for edit in group] if group[0].estimate else self._guarded(group)
                for edit, results in zip(group, outcomes, strict=False):
                    for position in () if edit.estimate else checked.get(edit, ()):
                        reference = self._alone(position)._run([edit], self._predicted(position))[0]
                        audit.check_edit(results, position, reference, self._strategy)
                    if not edit.estimate:
                        self._note_unreached(edit, results)
                    self._note_gap(edit, results)
                    yield edit, results
                edits = edits[len(outcomes) :]

    def through(self, edit: Edit, tensors: dict[Key, Tensor]) -> list[BatchResult]:
        """The results of the edited model, had it these tensors in the place of its own."""
        layers = {key.layer for key in tensors}
        taps = [*self._shortcuts([edit], {}, *layers), *self.editor.taps([edit], [{}], extra=tensors)]
        return self._engine.run_batch(
            self._engine.rebuilt(self.editor.batch), self._strategy, self._base[0].predicted, taps, wanted={}
        )

    def _copies(self, waiting: int) -> int:
        if self._memory is None or not may_tile(self._engine) or self.editor.batch.stored:
            return 1
        budget = _BATCH_BYTES.get(self._engine.placement.device.type, _DEVICE_BATCH_BYTES)
        most = min(max(budget // max(self._memory.largest_bytes, 1), 1), _MOST_COPIES)
        return -(-waiting // -(-waiting // most))  # groups of equal size

    def _guarded(self, edits: Sequence[Edit]) -> list[list[BatchResult]]:
        """The results of at least the first of the edits."""
        try:
            return self._run(edits, self._base[0].predicted)
        except HookrunError:
            raise
        except Exception as error:
            samples = self.editor.batch.samples
            if self._strategy.shortcuts:
                log.info("An edit took an unforeseen path, so this batch goes on without shortcuts.")
                self._memory, self._strategy = None, replace(self._strategy, shortcuts=False)
                return self._guarded(edits[:1])
            if len(samples) > 1 and self._engine.diagnosis.batching.accepts_batch_of_one:
                reason = "An edit changed how the model takes its batch apart, so every sample is run alone."
                raise Misled(Caution(ALONE, reason)) from error
            raise RunFailed(f"On the sample {samples[0].id!r} the edited model raised {explain(error)}.") from error

    def _run(
        self, edits: Sequence[Edit], predicted: Tensor | None, wanted: Wanted | None = None
    ) -> list[list[BatchResult]]:
        batch, copies = self.editor.batch, len(edits)
        wanted, count = self._plan.wanted if wanted is None else wanted, len(batch)
        sizes: list[Sizes] = [{} for _ in edits]
        tiled = self._engine.rebuilt(batch)
        tiled = tiled.select(torch.arange(count).repeat(copies)) if copies > 1 else tiled
        taps = [*self._shortcuts(edits, wanted), *self.editor.taps(edits, sizes)]
        together = self._engine.run_batch(
            tiled, self._strategy, None if predicted is None else predicted.repeat(copies), taps, wanted
        )
        found = []
        for copy, edit in enumerate(edits):
            results = [result.part(slice(copy * count, (copy + 1) * count), batch) for result in together]
            for result in results:
                result.edited, result.classes = {key: size.sqrt() for key, size in sizes[copy].items()}, predicted
                result.edit_taps = partial(self.editor.taps, [edit], [{}])
                result.variants, result.edit = self, edit
            found.append(results)
        return found

    def _shortcuts(self, edits: Sequence[Edit], wanted: Wanted, *others: str) -> list[Tap]:
        if self._memory is None:
            return []
        sites = [(layer, change.tensor) for edit in edits for change in edit.changes for _, layer in change.layers]
        changing = {*others, *(layer for layer, _ in sites)}
        entered = {layer for layer, kind in sites if kind != "activation"}
        entered |= {layer for layer, kinds in wanted.items() if {*kinds} - {"activation"}}
        has_graph = self._has_graph and bool(wanted)
        changing |= {*wanted} if has_graph else set()
        live = {*changing, *wanted, *self._strategy.repairs.exposed}
        replay = Replay(self._memory, self._plan.replayed, len(edits), live, entered, changing)
        # A further change could read an idle row, or move it to where it counts.
        is_single = len(changing) == 1 and all(change.kind != "custom" for edit in edits for change in edit.changes)
        rows = ChangedRows(self._memory, self._idle if is_single else {})
        return [replay] if has_graph or not self._memory.products else [replay, rows]

    def _estimate(self, edit: Edit) -> list[BatchResult]:
        """The unedited target, plus the gradient times the change."""
        results = []
        for base in self._gradients():
            assert base.target is not None
            target = base.target.clone()
            result = BatchResult(base.batch, base.variant, {}, None, target, edit=edit)
            for change in edit.changes:
                keys = (key for _, layer in change.layers for key in change.keys(layer, self._engine.diagnosis))
                for key in (key for key in keys if key in base.tensors):
                    rows, row = base.tensors[key], key._replace(name="edit")
                    after, gradient = (
                        self.editor.changed(change, key, rows, base.batch, None),
                        base.tensors.get(gradient_key(key)),
                    )
                    self.editor.note_gap(edit, change, key)
                    result.edited[row] = self.editor.size(rows.tensor, after).sqrt()
                    if gradient is None or not (gradient.tensor * change.part(rows, base.batch.samples)).any():
                        result.findings[row] = [
                            _unreached(base.batch.samples[0], "no gradient of the target arrives at")
                        ]
                    else:
                        target += ((after - rows.tensor) * gradient.tensor).reshape(len(after), -1).sum(1)
            results.append(result)
        return results

    def _note_gap(self, edit: Edit, results: Sequence[BatchResult]) -> None:
        if gap := self.editor.gaps.pop(edit, None):
            detail = f"In the batch of {self.editor.batch.samples[0].id!r}, {gap}."
            finding = Finding("edit_incomplete", detail, "Choose layers that every sample passes through.")
            for result in results:
                result.findings |= {key: [*result.findings.get(key, ()), finding] for key in result.edited}

    def _own_gradients(self) -> Sequence[BatchResult]:
        """An edit of one output leaves the layer's others alone, even those made from it, and so must its estimate."""
        repairs = self._strategy.repairs
        if not any(
            layer in repairs.several and kind == "activation" for e in self._plan.edits for layer, kind in e.sites()
        ):
            return self._base
        strategy = replace(self._strategy, repairs=replace(repairs, several=frozenset()))
        return self._engine.run_batch(self._engine.rebuilt(self.editor.batch), strategy, self._base[0].predicted)

    def _note_unreached(self, edit: Edit, results: Sequence[BatchResult]) -> None:
        """Where the target stands still, a large change to the same part shows whether it ever could move."""
        for result, base in zip(results, self._base, strict=True):
            if result.target is None or base.target is None:
                continue
            moved = ((result.target - base.target).abs() > 1e-4 * (1 + base.target.abs())).any()
            # A target that moved does not show which of several layers moved it.
            for change in edit.changes if (len(edit.layers) > 1 and self._is_audited) or not moved else ():
                for name, layer in change.layers:
                    keys = [key for key, size in result.edited.items() if key.layer == layer and size.any()]
                    nudge = replace(
                        change, kind="nudge", layers=((name, layer),), source=None, vector=None, factory=None
                    )
                    nudges = (Edit("", (replace(nudge, scale=scale),), edit.frozen) for scale in _NUDGES)
                    if keys and not any(self._reaches(each)[base.variant] for each in nudges):
                        finding = _unreached(base.batch.samples[0], "the target stays as it is under a large change to")
                        result.findings |= {key: [finding] for key in keys}

    def _try_reach(self, nudge: Edit) -> list[bool]:
        """For each target. Two passes of one shape give the same bits, unless the nudge arrives."""
        still = replace(nudge, changes=(replace(nudge.changes[0], scale=0.0),))
        with suppress(Exception):  # what makes the model raise has arrived somewhere
            pairs = zip(*(self._run([each], self._base[0].predicted, {})[0] for each in (nudge, still)), strict=True)
            return [a.target is None or b.target is None or difference(a.target, b.target) > 0 for a, b in pairs]
        return [True] * len(self._base)

    def _variants_alone(self, position: int) -> "Variants":
        """For one sample, with no shortcut."""
        plain = replace(self._strategy, shortcuts=False)
        sample = (self.editor.batch.stored or self.editor.batch).samples[position]
        return Variants(self._engine, self._engine.run([sample], plain, self._predicted(position)), self._plan, plain)

    def _predicted(self, position: int) -> Tensor | None:
        predicted = self._base[0].predicted
        return None if predicted is None else predicted[position, None]


def _unreached(sample: Sample, evidence: str) -> Finding:
    detail = f"In the batch of {sample.id!r}, {evidence} the edited part, so the edit cannot reach it."
    return Finding("edit_unreached", detail, "Choose an earlier layer, other positions, or another target.")
