"""Carrying out a pass: samples in, chunks for the store out."""

from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from itertools import chain

import torch

from hookrun.common.records import Chunk, Column, Key
from hookrun.data import load_samples
from hookrun.errors import UnreadableSample
from hookrun.runner import fast
from hookrun.runner.engine import Engine
from hookrun.runner.outputs import Computed
from hookrun.runner.packing import pack
from hookrun.runner.plan import Pass, tagged
from hookrun.tensors.batch import Sample

Fetch = Callable[[], Chunk]  # waits for a batch's results to arrive from the device; any thread may call it


def chunks(planned: Pass, indices: Sequence[int]) -> Generator[Fetch, None, None]:
    """Compute the samples at `indices`, batch by batch."""
    setup, strategy = planned.setup, planned.strategy
    with setup.working(), Engine(setup, planned.wanted, planned.diagnosis, strategy) as engine:
        if planned.rewrites:
            engine.strategy = replace(strategy, rewrites=fast.planned_rewrites(engine, planned.rewrites))
        workers, ahead = fast.workers(setup.config), 2 * strategy.batch_size
        with closing(load_samples(setup.samples, indices, workers, ahead)) as loaded:
            groups = _groups(planned, indices, loaded)
            if 1 < planned.replicas <= min(len(indices) // planned.group_size, torch.get_num_threads()):
                with closing(fast.on_replicas(engine, lambda *both: [*_compute(planned, *both)], groups)) as results:
                    yield from chain.from_iterable(results)
            else:
                for group in groups:
                    yield from _compute(planned, engine, group)


def _compute(planned: Pass, engine: Engine, group: list[Sample] | Chunk) -> Iterator[Fetch]:
    if isinstance(group, Chunk):
        yield lambda: group
        return
    for results in engine.record(group):
        chunk = Chunk([sample.index for sample in results[0].batch.samples], {})
        columns: dict[Key, Computed | Column] = {}
        for output in planned.outputs:
            result = results[output.variant or 0]
            for key, column in output.compute(result, engine).items():
                columns[stored := tagged(key, output, planned.diagnosis)] = column
                if found := result.findings.get(key):
                    chunk.findings[stored] = list(found)
        yield pack(chunk, columns, engine.placement)


def _groups(
    planned: Pass, indices: Sequence[int], loaded: Iterable[Sample | UnreadableSample]
) -> Iterator[list[Sample] | Chunk]:
    """Runs of samples that stack, and an empty chunk for each sample that is left out."""
    group: list[Sample] = []
    for position, (index, sample) in enumerate(zip(indices, loaded, strict=True)):
        if isinstance(sample, UnreadableSample):
            if planned.setup.config.dataset.on_error == "skip":
                yield Chunk([], {}, unreadable={index: (sample.sample_id, sample.reason)})
                continue
            yield from [group] if group else []
            raise sample
        if group and not sample.stacks_with(group[0]):
            yield group
            group = []
        group.append(sample)
        would_strand_last = not planned.diagnosis.batching.accepts_batch_of_one and position == len(indices) - 2
        if len(group) >= planned.group_size and not would_strand_last:
            yield group
            group = []
    yield from [group] if group else []
