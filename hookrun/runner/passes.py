"""Carrying out a pass: samples in, chunks for the store out."""

from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from itertools import chain

import torch

from hookrun.common.causes import CAUSES, Finding
from hookrun.common.records import EVERY_ROW, Caution, Chunk, Column, Key
from hookrun.data import load_in_processes, load_samples
from hookrun.errors import HookrunError
from hookrun.runner import fast, pacing
from hookrun.runner.audit import Audit
from hookrun.runner.batch_result import BatchResult
from hookrun.runner.device import is_out_of_memory
from hookrun.runner.editing import dataset_means
from hookrun.runner.engine import Engine
from hookrun.runner.generation import Generation
from hookrun.runner.outputs import Computed, Output
from hookrun.runner.packing import pack
from hookrun.runner.plan import Pass, tagged
from hookrun.runner.replicas import on_replicas
from hookrun.runner.variants import Variants
from hookrun.tensors.batch import Sample

Fetch = Callable[[], Chunk]  # waits for a batch's results to arrive from the device; any thread may call it


def chunks(
    planned: Pass, indices: Sequence[int], caution: Caution, audits: bool = True
) -> Generator[Fetch, None, None]:
    """Compute the samples at `indices`, batch by batch. Raises `Misled` if the audit finds a wrong row."""
    setup, strategy = planned.setup, planned.strategy.with_caution(caution.level, planned.diagnosis)
    if caution.reason:
        yield lambda: Chunk([], {}, {EVERY_ROW: [Finding("recomputed", caution.reason)]})
    with setup.working(), Engine(setup, planned.wanted, planned.diagnosis, strategy) as engine:
        if planned.rewrites and strategy.shortcuts:
            engine.strategy = replace(strategy, rewrites=fast.planned_rewrites(engine, planned.rewrites))
        if missing := [key for key in planned.edits.means if (dataset_means, key) not in setup.derived]:
            setup.derived.update({(dataset_means, key): mean for key, mean in dataset_means(engine, missing).items()})
        audit = Audit(setup, planned.diagnosis, setup.config.audit if audits else "none")
        workers, ahead = pacing.workers(setup.config), 2 * strategy.batch_size
        if processes := 0 if planned.edits.sources or not audits else pacing.processes(setup, len(indices)):
            loading = load_in_processes(setup.samples, [*indices], processes, ahead)
        else:
            loading = load_samples(setup.samples, indices, workers, ahead)
        with closing(loading) as loaded:
            new = setup.config.generate.max_new_tokens
            grouping = planned.grouping.for_generating(new) if new else planned.grouping
            grouped = grouping.groups(indices, loaded, skips=setup.config.dataset.on_error == "skip")
            groups, compute = grouped if new else map(audit.choose, grouped), partial(_compute, planned, audit)
            if 1 < planned.replicas <= min(len(indices) // planned.grouping.size, torch.get_num_threads()):
                with closing(on_replicas(engine, lambda *both: [*compute(*both)], groups)) as results:
                    yield from chain.from_iterable(results)
            else:
                for group in groups:
                    yield from compute(engine, group)
        audited, findings = audit.finish(engine)
    if audited or findings:
        yield lambda: Chunk([], {}, {EVERY_ROW: findings}, audited=audited)


def _compute(planned: Pass, audit: Audit, engine: Engine, group: list[Sample] | Chunk) -> Iterator[Fetch]:
    if isinstance(group, Chunk):
        empty = group
        yield lambda: empty
        return
    if not planned.setup.config.generate.max_new_tokens:
        yield from _record(planned, audit, engine, group)
        return
    for part in Generation(engine, planned.grouping, planned.edits).responded(group):
        yield from _record(planned, audit, engine, audit.choose(part))


def _record(planned: Pass, audit: Audit, engine: Engine, group: list[Sample]) -> Iterator[Fetch]:
    while group:
        results = next(engine.record(group, partial(planned.edits.base_taps, engine)))
        count = len(results[0].batch)
        try:
            fetch = _chunk(planned, audit, engine, results)
        except (RuntimeError, MemoryError) as error:
            if isinstance(error, HookrunError) or not is_out_of_memory(error):
                raise
            engine.strategy = engine.after_running_out(count)
            continue
        finally:
            del results
        yield fetch
        group = group[count:]


def _chunk(planned: Pass, audit: Audit, engine: Engine, results: list[BatchResult]) -> Fetch:
    batch = results[0].batch
    chunk = Chunk([sample.index for sample in batch.samples], {}, audited=audit.check(engine, results))
    if caveats := [caveat for sample in batch.samples for caveat in sample.caveats]:
        chunk.findings[EVERY_ROW] = caveats
    columns: dict[Key, Computed | Column] = {}

    def add(outputs: Iterable[Output], results: Sequence[BatchResult]) -> None:
        for output in outputs:
            result = results[output.variant or 0]
            for key, column in output.compute(result, engine).items():
                columns[stored := tagged(key, output, planned.diagnosis)] = column
                if found := _findings(key, result, results[0]):
                    chunk.findings.setdefault(stored, []).extend(found)

    if not (planned.edits.edits or planned.edits.touched):
        add(planned.outputs, results)
    else:
        variants, by_edit = Variants(engine, results, planned.edits, engine.strategy), planned.outputs_by_edit
        with variants.serving():
            add(by_edit.get(None, ()), results)
            for edit, edited in variants.results(audit):
                add(by_edit[edit], edited)
        chunk.audited = {index: max(error, audit.edit_errors.pop(index, 0)) for index, error in chunk.audited.items()}
    return pack(chunk, columns, engine.placement, batch, planned.setup.config.layout, planned.setup.config.positions)


def _findings(key: Key, result: BatchResult, first: BatchResult) -> list[Finding]:
    """What the run itself showed of a tensor, or of those that a map is made from."""
    if key in result.tensors:
        return [*result.findings.get(key, ()), *first.findings.get(key, ())]
    every = (finding for each in (result, first) for found in each.findings.values() for finding in found)
    inherited = [f for f in every if CAUSES[f.cause].affects_maps] if key.group in ("layers", "attributions") else []
    return [*result.findings.get(key, ()), *inherited]
