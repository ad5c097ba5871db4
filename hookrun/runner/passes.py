"""One pass over the data, for all the runs that can share it."""

from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from itertools import chain
from typing import Any

import torch

from hookrun.batch import Sample
from hookrun.capturing.recorder import Wanted
from hookrun.data import load_samples
from hookrun.errors import BadInput, RunFailed, UnreadableSample
from hookrun.messages import log
from hookrun.models import build_model
from hookrun.records import Chunk, Finding, Findings, Key, PassRecord, RunRecord
from hookrun.reductions import REDUCED_KINDS, objection
from hookrun.runner import tuning
from hookrun.runner.bench import Bench, Supplied
from hookrun.runner.choosing import last_attention_layer, last_layer_reaching_target
from hookrun.runner.engine import Engine, Outcome
from hookrun.runner.explaining import Explainer, stored_name
from hookrun.runner.lanes import LANES, in_lanes
from hookrun.runner.packing import Packer, map_fault
from hookrun.runner.provenance import provenance, sketch, weights_digest
from hookrun.runner.requests import Request, group_runs, hook_kinds
from hookrun.schema import Config, Run
from hookrun.sites import Layers
from hookrun.targets import BadLabel
from hookrun.usercode import source_digest

__all__ = ["Pass", "Supplied", "group_runs", "layer_names"]


_PADDING_COUNTED = Finding(
    "padding_counted",
    "The model masks some positions, but the data does not say which, so the reduction counts them all.",
    "Give the data an attention_mask that the model takes, or use reduce=none.",
)


def layer_names(config: Config, pattern: str) -> list[str]:
    return list(Layers(build_model(config).module).select([pattern]))


class Pass:
    """Building one builds the model and opens the data, does the dry runs, and refuses what cannot work."""

    def __init__(self, runs: Sequence[Run], supplied: Supplied) -> None:
        self._config, self._supplied = runs[0].config, supplied
        bench = Bench(self._config, supplied)
        self._bench: Bench | None = bench
        self.samples = bench.samples
        self.weights_digest = weights_digest(bench.layers.model)
        self.target_digest = source_digest(target) if ":" in (target := str(bench.config.target)) else None
        self.code_digest = [bench.subject.provenance.get(f"{key}_sha256") for key in ("factory", "preprocess_factory")]
        self.model_bytes = bench.model_bytes
        with bench.working():
            self._defaults: dict[bool, str] = {}
            self._requests = [self._request(run, bench) for run in runs]
            self._explainer = Explainer(self._requests, bench)
            self._wanted = _union([*map(_tensors_wanted, self._requests), self._explainer.wanted])
            self._diagnosis = bench.diagnose(self._wanted)
            caveats = self._check_reductions(bench)
            self._check_labels()
            self._mention_attention()
            self._mention_logits()
            findings = self._diagnosis.findings | self._explainer.fit(self._diagnosis, bench) | caveats
            self._packer = Packer(
                self._requests, bench.placement, bench.subject.picture, self.samples.labels is not None
            )
            with bench.engine(self._wanted, self._diagnosis) as engine:
                example = tuning.plain_example(engine, bench)
                self.example_sketch = sketch(example)
                engine.rewrites = self._rewrites = tuning.choose_rewrites(engine, bench, example)
                self._tuned: dict[str, Any] = {"rewrites": self._rewrites.describe() if self._rewrites else {}}
                if engine.half:
                    self._tuned["half_precision_error"] = tuning.half_precision_error(engine, example)
                row_bytes = self._rehearse(engine, example, bench)
        self.batch_size = tuning.batch_size(bench, self._diagnosis, sum(row_bytes.values()))
        # A method that runs each sample many times fills its batches with that one, and so saves its work often.
        one_by_one = self._explainer.reruns and self._config.batch_size == "auto" and not self._diagnosis.coupled
        self._group_size = 1 if one_by_one and self._diagnosis.runs_alone else self.batch_size
        methods = [method for run in runs for method in run.config.attribution]
        self._in_lanes = self._rewrites is not None and tuning.suits_lanes(bench, self._diagnosis, methods)
        self.record = self._describe(bench, findings, row_bytes)

    def _request(self, run: Run, bench: Bench) -> Request:
        config = run.config
        tensors, patterns = hook_kinds(config), config.layers
        if not patterns and (tensors or any(map(Explainer.is_per_layer, config.attribution))):
            attention = "attention" in tensors
            if attention not in self._defaults:
                self._defaults[attention] = (last_attention_layer if attention else last_layer_reaching_target)(bench)
                log.info("No layers were named, so hookrun chose layers=[%s].", self._defaults[attention])
            patterns = [self._defaults[attention]]
        return Request(run, bench.layers.select(patterns), tensors, tuple(map(stored_name, config.attribution)))

    def _check_reductions(self, bench: Bench) -> Findings:
        """Refuses what cannot be reduced, and warns of what may have padding in it."""
        caveats: Findings = {}
        for request in (request for request in self._requests if request.form.reduce != "none"):
            names = {layer: name for name, layer in request.layers.items()}
            for key in self._diagnosis.findings:
                layout = self._diagnosis.layout(key) if key.kind in REDUCED_KINDS and request.wants(key) else None
                if layout and (reason := objection(request.form.reduce, layout.axes, bench.subject.has_class_token)):
                    shape = ", ".join(["sample", *map(str, layout.row_shape)])
                    raise BadInput(
                        f"reduce={request.form.reduce} does not fit the {key.name} of {names[key.layer]}, "
                        f"whose shape is ({shape}): {reason}."
                    )
                unmasked = self._diagnosis.masks and bench.dry.examples[0].mask is None and request.form.reduce != "cls"
                sized = any(finding.cause in ("nested_tensor", "ragged") for finding in self._diagnosis.findings[key])
                if layout and layout.axes.index("token") and unmasked and not sized and not self._diagnosis.picture:
                    caveats[key._replace(variant=str(request.form))] = [_PADDING_COUNTED]
        return caveats

    def _check_labels(self) -> None:
        classes, target = self._diagnosis.classes, self._config.target
        if target in ("label", "loss") and self._diagnosis.needs_graph and classes:
            for index, label in enumerate(self.samples.labels if self.samples.labels is not None else ()):
                if label is None or not 0 <= label < classes:
                    raise BadLabel(index, label, classes, target)

    def _mention_logits(self) -> None:
        path = self._diagnosis.readout.logits
        if path and self._diagnosis.outputs > 1 and path != ".logits":
            log.warning(
                "The model returns several tensors; output[%s] is taken as its logits. target= can name a function.",
                path[1:],
            )

    def _mention_attention(self) -> None:
        if any("attention" in request.tensors or request.methods for request in self._requests):
            return
        for key, layout in self._diagnosis.layouts.items():
            if key.layer in self._diagnosis.attends and key.kind == "activation":
                shape = ", ".join(["sample", *map(str, layout.row_shape)])
                log.info(
                    "The output of %s is (%s), not its attention map; hook=attention stores that.", key.layer, shape
                )
                return

    def _rehearse(self, engine: Engine, example: Outcome, bench: Bench) -> dict[Key, int]:
        """Take one example all the way to its columns, which shows their sizes and any map that comes out blank."""
        self._explainer.explain(engine, example, rehearsal=True)
        columns = self._packer.pack(example)().columns
        blank = [k for k, c in columns.items() if k.layer and self._packer.is_map(k) and map_fault(c.values, "")]
        better = (self._defaults.get(False) or last_layer_reaching_target(bench)) if blank else None
        if better and better not in {key.layer for key in blank}:
            self._packer.map_fix = f"layers=[{better}]"
        return {key: column.values[:1].nbytes for key, column in columns.items()}

    def _describe(self, bench: Bench, findings: Findings, row_bytes: dict[Key, int]) -> PassRecord:
        shared = provenance(bench) | {
            "weights_sha256": self.weights_digest,
            "target_sha256": self.target_digest,
            "supplied": [name for name, value in vars(self._supplied).items() if value is not None],
            "batch_size": self.batch_size,
            "logits": self._diagnosis.readout.logits,
            "repairs": self._diagnosis.repairs.describe(),
            "lanes": LANES if self._in_lanes else 1,
            **self._tuned,
        }
        runs = [
            RunRecord(
                request.run.index,
                request.run.overrides,
                request.run.yaml,
                shared | {"layers": list(request.layers)},
                request.layers,
                request.tensors + request.methods,
                str(request.form),
                request.form.compression,
            )
            for request in self._requests
        ]
        findings = {key: found for key, found in findings.items() if self._packer.forms(key)}
        subject = bench.subject
        return PassRecord(runs, len(self.samples), self.samples.class_names, subject.output_names, findings, row_bytes)

    def release(self) -> None:
        """Free the model. It is built again if it is needed."""
        self._bench = self._rewrites = None

    def chunks(self, indices: Sequence[int]) -> Generator[Callable[[], Chunk], None, None]:
        """Computes batch by batch. Each function yielded gives a chunk, and may be called on another thread."""
        with self._engine() as engine:
            workers = tuning.workers(self._config)
            with closing(load_samples(self.samples, indices, workers, ahead=2 * self.batch_size)) as loaded:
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
            self._explainer.explain(engine, outcome, batch_size=self.batch_size)
            yield self._packer.pack(outcome)

    @contextmanager
    def _engine(self) -> Iterator[Engine]:
        if self._bench is None:
            self._bench = Bench(self._config, self._supplied)
            if weights_digest(self._bench.layers.model) != self.weights_digest:
                raise RunFailed("The model's weights changed after the run was planned. Start the command again.")
            self._packer.placement = self._bench.placement
        bench = self._bench
        with bench.working(), bench.engine(self._wanted, self._diagnosis) as engine:
            if self._tuned["rewrites"] and self._rewrites is None:
                self._rewrites = tuning.choose_rewrites(engine, bench, tuning.plain_example(engine, bench))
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
