"""One pass over the data, for all the runs that can share it."""

from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from itertools import chain
from typing import Any

import torch

from hookrun.capturing.recorder import Wanted
from hookrun.common.records import Chunk, Findings, Key, PassRecord, RunRecord
from hookrun.common.schema import Run
from hookrun.data import load_samples
from hookrun.errors import RunFailed, UnreadableSample
from hookrun.runner import tuning
from hookrun.runner.bench import Bench, Supplied
from hookrun.runner.choosing import last_layer_reaching_target, make_requests
from hookrun.runner.engine import Engine, Outcome
from hookrun.runner.explaining import Explainer
from hookrun.runner.lanes import LANES, in_lanes
from hookrun.runner.mapping import asked_maps, plan_maps, tensors_for_maps
from hookrun.runner.packing import Packer, map_fault
from hookrun.runner.provenance import digests, provenance, sketch, weights_digest
from hookrun.runner.requests import Request
from hookrun.runner.vetting import vet
from hookrun.tensors.batch import Sample


class Pass:
    """Building one builds the model and opens the data, does the dry runs, and refuses what cannot work."""

    def __init__(self, runs: Sequence[Run], supplied: Supplied) -> None:
        self._config, self._supplied = runs[0].config, supplied
        bench = Bench(self._config, supplied)
        self._bench: Bench | None = bench
        self.samples, self.model_bytes, self.digests = bench.samples, bench.model_bytes, digests(bench)
        with bench.working():
            requests = make_requests(runs, bench)
            findings = self._examine(requests, bench)
            self._packer = Packer(requests, bench, self._diagnosis.classes)
            with bench.engine(self._wanted, self._diagnosis) as engine:
                example = tuning.plain_example(engine, bench)
                self.example_sketch = sketch(example)
                tuned = self._tune(engine, example, bench)
                row_bytes = self._rehearse(engine, example, bench)
        methods = [method for request in requests for method in request.methods]
        self._batch_size = tuning.batch_size(bench, self._diagnosis, sum(row_bytes.values()))
        self._group_size = tuning.group_size(bench, self._diagnosis, methods, self._batch_size)
        self._in_lanes = self._is_rewritten and tuning.suits_lanes(bench, self._diagnosis, methods)
        self.record = PassRecord(
            self._run_records(requests, bench, tuned),
            len(self.samples),
            self.samples.class_names,
            bench.loaded.output_names,
            {key: found for key, found in findings.items() if self._packer.forms(key)},
            row_bytes,
        )

    def _examine(self, requests: Sequence[Request], bench: Bench) -> Findings:
        asked = asked_maps(requests)
        self._wanted = _union([*map(_tensors_wanted, requests), tensors_for_maps(asked, bench)])
        self._diagnosis = bench.diagnose(self._wanted)
        caveats = vet(requests, self._diagnosis, bench)
        maps = plan_maps(asked, self._diagnosis, bench)
        self._explainer = Explainer(maps, self._config)
        return self._diagnosis.findings | maps.findings | caveats

    def _tune(self, engine: Engine, example: Outcome, bench: Bench) -> dict[str, Any]:
        """Returns what the provenance says of it."""
        tuning.set_rewrites(engine, bench, example)
        self._rewrites, self._is_rewritten = engine.rewrites, engine.rewrites is not None
        error = {"half_precision_error": tuning.half_precision_error(engine, example)} if engine.half else {}
        return {"rewrites": engine.rewrites.describe() if engine.rewrites else {}, **error}

    def _rehearse(self, engine: Engine, example: Outcome, bench: Bench) -> dict[Key, int]:
        """Take one example all the way to its columns, which shows their sizes and any map that comes out blank."""
        self._explainer.explain(engine, example, rehearsal=True)
        columns = self._packer.pack(example)().columns
        blank = [k for k, c in columns.items() if k.layer and self._packer.is_map(k) and map_fault(c.values, "")]
        better = last_layer_reaching_target(bench) if blank else None
        if better and better not in {key.layer for key in blank}:
            self._packer.map_fix = f"layers=[{better}]"
        return {key: column.values[:1].nbytes for key, column in columns.items()}

    def _run_records(self, requests: Sequence[Request], bench: Bench, tuned: dict[str, Any]) -> list[RunRecord]:
        shared = provenance(bench) | {
            "weights_sha256": self.digests["weights"],
            "target_sha256": self.digests["target"],
            "supplied": [name for name, value in vars(self._supplied).items() if value is not None],
            "batch_size": self._batch_size,
            "logits": self._diagnosis.readout.logits,
            "repairs": self._diagnosis.repairs.describe(),
            "lanes": LANES if self._in_lanes else 1,
            **tuned,
        }
        depths = {layer: depth for depth, (layer, call) in enumerate(self._diagnosis.returned) if call == 0}

        def outline(request: Request) -> dict[str, Any]:
            own = {name: depths[layer] for name, layer in request.layers.items() if layer in depths}
            return bench.layers.outline(request.layers) | {"depth": own}

        return [request.record(shared | {"outline": outline(request)}) for request in requests]

    def release(self) -> None:
        """Free the model. It is built again if it is needed."""
        self._bench = self._rewrites = None

    def chunks(self, indices: Sequence[int]) -> Generator[Callable[[], Chunk], None, None]:
        """Computes batch by batch. Each function yielded gives a chunk, and may be called on another thread."""
        with self._engine() as engine:
            workers = tuning.workers(self._config)
            with closing(load_samples(self.samples, indices, workers, ahead=2 * self._batch_size)) as loaded:
                groups = self._batches(indices, loaded)
                if self._in_lanes and len(indices) >= LANES * self._group_size and torch.get_num_threads() >= LANES:
                    with closing(in_lanes(engine, lambda *both: list(self._compute(*both)), groups)) as results:
                        yield from chain.from_iterable(results)
                else:
                    for group in groups:
                        yield from self._compute(engine, group)

    def _compute(self, engine: Engine, group: list[Sample] | Chunk) -> Iterator[Callable[[], Chunk]]:
        if isinstance(group, Chunk):
            yield lambda: group
            return
        for outcome in engine.record(group):
            self._explainer.explain(engine, outcome, batch_size=self._batch_size)
            yield self._packer.pack(outcome)

    @contextmanager
    def _engine(self) -> Iterator[Engine]:
        if self._bench is None:
            self._bench = Bench(self._config, self._supplied)
            if weights_digest(self._bench.layers.model) != self.digests["weights"]:
                raise RunFailed("The model's weights changed after the run was planned. Start the command again.")
            self._packer.placement = self._bench.placement
        bench = self._bench
        with bench.working(), bench.engine(self._wanted, self._diagnosis) as engine:
            if self._is_rewritten and self._rewrites is None:
                tuning.set_rewrites(engine, bench, tuning.plain_example(engine, bench))
                self._rewrites = engine.rewrites
            engine.rewrites = self._rewrites
            yield engine

    def _batches(
        self, indices: Sequence[int], loaded: Iterable[Sample | UnreadableSample]
    ) -> Iterator[list[Sample] | Chunk]:
        """Runs of samples that stack, and an empty chunk for each sample that is left out."""
        group: list[Sample] = []
        for position, (index, sample) in enumerate(zip(indices, loaded, strict=True)):
            if isinstance(sample, UnreadableSample):
                if self._config.dataset.on_error == "skip":
                    yield Chunk([], {}, unreadable={index: (sample.sample_id, sample.reason)})
                    continue
                yield from [group] if group else []
                raise sample
            if group and not sample.stacks_with(group[0]):
                yield group
                group = []
            group.append(sample)
            would_strand_last = not self._diagnosis.runs_alone and position == len(indices) - 2
            if len(group) >= self._group_size and not would_strand_last:
                yield group
                group = []
        yield from [group] if group else []


def _tensors_wanted(request: Request) -> Wanted:
    return dict.fromkeys(request.layers.values() if request.tensors else (), request.tensors)


def _union(parts: Iterable[Wanted]) -> Wanted:
    wanted: dict[str, set[str]] = {}
    for part in parts:
        for layer, kinds in part.items():
            wanted.setdefault(layer, set()).update(kinds)
    return wanted
