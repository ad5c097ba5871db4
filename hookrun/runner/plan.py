"""The plan of a job: which runs share a pass, and what each pass will do. All that cannot work is refused here."""

import hashlib
import json
import os
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from hookrun.attribution.methods import find_method
from hookrun.capturing.rewrites import RewriteOptions
from hookrun.capturing.taps import Wanted
from hookrun.common.messages import RunLabels, log, some
from hookrun.common.records import Chunk, Column, Findings, Key, PassRecord, RunRecord
from hookrun.common.schema import EDITS, PER_RUN, Config, EditConfig, Run, as_values, names_function
from hookrun.common.targets import is_function
from hookrun.common.usercode import source_digest
from hookrun.diagnosis import Diagnosis
from hookrun.errors import BadInput, HookrunError, RunFailed
from hookrun.runner import fast, pacing, replicas, sequences, sizes, stats, weight_gradients  # noqa: F401  (some only add their outputs)
from hookrun.runner.batch_result import BatchResult
from hookrun.runner.default_layer import last_attention_layer, last_layer_reaching_target
from hookrun.runner.edit_outputs import plan_edits
from hookrun.runner.edit_plan import EditPlan, plan_aliases, plan_replay
from hookrun.runner.edits import Edit, Edits
from hookrun.runner.engine import Engine
from hookrun.runner.generation import Generation
from hookrun.runner.grouping import Grouping
from hookrun.runner.maps import Maps
from hookrun.runner.outputs import Computed, Demands, LayerTensors, Output, RunRequest, all_needs
from hookrun.runner.packing import pack
from hookrun.runner.partners import Partners
from hookrun.runner.provenance import provenance, sketch
from hookrun.runner.setup import Setup, Supplied
from hookrun.runner.strategy import Strategy
from hookrun.runner.targets import Targets
from hookrun.store.summaries import is_summarised
from hookrun.tensors.targets import Target

_MODEL_BUDGET = 2 << 30  # bytes of models that wait in memory for their turn; the others are built again
Failure = tuple[Sequence[Run], HookrunError]


@dataclass(frozen=True)
class Pass:
    """One model's way through the data. Its variants each have a target and share a forward pass for each edit."""

    runs: Sequence[Run]
    setup: Setup
    outputs: Sequence[Output]
    wanted: Wanted
    diagnosis: Diagnosis
    strategy: Strategy  # but for the rewrites, which hold copies of the weights
    rewrites: RewriteOptions | None
    grouping: Grouping  # which samples are recorded together
    replicas: int
    record: PassRecord  # what the store is told
    edits: EditPlan
    sketches: Sequence[list[float]]  # of the first example's tensors, for each run

    @property
    def name(self) -> str:
        indices = [run.index for run in self.runs]
        return f"{indices[0]}-{zlib.crc32(str(indices).encode()):08x}"

    @cached_property
    def outputs_by_edit(self) -> dict[Edit | None, list[Output]]:
        """Under None, those of the unedited model."""
        found: dict[Edit | None, list[Output]] = {}
        for output in self.outputs:
            found.setdefault(output.edit if output.edit and output.edit.changes else None, []).append(output)
        return found

    @property
    def samples(self) -> int:
        return self.record.samples

    @property
    def sample_bytes(self) -> int:
        return sum(
            size for key, size in self.record.row_bytes.items() if key.group != "previews" and not is_summarised(key)
        )


@dataclass(frozen=True)
class Plan:
    runs: Sequence[Run]
    passes: Sequence[Pass]
    failures: Sequence[Failure]  # of the passes that could not be planned


def make_plan(runs: Sequence[Run], supplied: Supplied, keep_models: bool) -> Plan:
    """Raises BadInput for any run's fault. A pass that fails for another reason does not hold up the rest."""
    passes: list[Pass] = []
    failures: list[Failure] = []
    groups, held = _group(runs), 0
    _refuse_idle_keys(runs)
    for group in groups:
        try:
            planned = plan_pass(group, supplied)
        except RunFailed as error:
            failures.append((group, error.with_traceback(None)))
            continue
        except BadInput as error:
            if len(groups) == 1:
                raise
            raise BadInput(f"{name_runs(group, runs)}: {error}") from error
        if keep_models and (not passes or held + planned.setup.model_bytes <= _MODEL_BUDGET):
            held += planned.setup.model_bytes
        else:
            planned.setup.release()
        passes.append(planned)
    return Plan(runs, passes, failures)


def name_runs(runs: Sequence[Run], among: Sequence[Run]) -> str:
    """Such as `Run 2 (seed=1)`, with the overrides that tell these runs from the others."""
    label = RunLabels(among)(*runs)
    name = f"{'Runs' if len(runs) > 1 else 'Run'} {some((run.index for run in runs), 6)}"
    return f"{name} ({label})" if label else name


def plan_pass(runs: Sequence[Run], supplied: Supplied) -> Pass:
    """Build the model, open the data, do the dry runs, and rehearse the first example."""
    setup = Setup(runs[0].config, supplied)
    shared = provenance(setup)  # before the model is moved or cast
    with setup.working():
        targets, requests = _requests(runs, setup)
        asked = [*map(_outputs, requests)]
        outputs = list(dict.fromkeys(output for each in asked for output in each))
        wanted = all_needs(outputs, setup)
        stores_target = any(_stores_target(run, setup) for run in runs)
        diagnosis = setup.diagnose(wanted, targets, stores_target)
        findings = {output: output.check(setup, diagnosis) for output in outputs}
        edits = plan_edits(outputs, setup, diagnosis)
        _give_notices(outputs, diagnosis)

        demands = Demands(*map(any, zip(*(output.demands(setup.config) for output in outputs), strict=True)))
        may_stop = not diagnosis.needs_graph and not demands.whole_pass and not stores_target
        strategy = replace(Strategy.plain(diagnosis), stop_after=diagnosis.stop_after if may_stop else None)
        with Engine(setup, wanted, diagnosis, strategy) as engine:
            last_token = fast.LastToken(engine)
            if last_token.only_head_follows():
                engine.strategy = strategy = replace(strategy, stop_after=None)
            example = engine.first_example()
            rewrites, head = fast.choose_rewrites(engine, example), last_token.head()
            tail = last_token.tail() if may_stop and _stores_last_only(outputs, setup) else frozenset()
            edits = plan_replay(engine, plan_aliases(engine, edits, example))
            shared |= _describe_speed(engine, example, rewrites)
            columns, rehearsed = _rehearse(outputs, example, engine)
            if setup.config.generate.max_new_tokens:
                Generation(engine, Grouping(1), edits).rehearse()
        is_tunable = rewrites is not None or (setup.examples[0].padding and fast.may_rewrite(setup, diagnosis))
        replicates = is_tunable and not demands.one_thread and replicas.suits_replicas(setup, diagnosis)

    row_bytes, example_bytes = sizes.row_bytes(setup, columns), sum(c.values[:1].nbytes for c in columns.values())
    batch_size = pacing.batch_size(setup, diagnosis, example_bytes)
    # Filling the batches with copies of one sample saves its work often.
    batching, is_free = diagnosis.batching, setup.config.batch_size == "auto"
    one_by_one = demands.reruns and is_free and batching.accepts_batch_of_one and not batching.coupled
    lanes = replicas.REPLICAS if replicates else 1
    grouping = Grouping(1) if one_by_one else pacing.grouping(setup, diagnosis, batch_size, example_bytes, wanted)
    shared |= {"batch_tokens": grouping.tokens} if grouping.tokens else {}
    shared |= {"batch_size": batch_size, "repairs": diagnosis.repairs.describe(), "lanes": lanes}
    shared |= {"head": head} if head else {}
    shared |= {"stopped_after": strategy.stop_after[0]} if strategy.stop_after else {}
    shared |= {"last_position_only": len(tail)} if tail else {}
    strategy = replace(strategy, reads_last=bool(tail), tail=tail)
    shared |= {"replayed": len(edits.replayed)} if edits.touched else {}
    shared |= {"device": setup.placement.describe()}
    records = [_run_record(*each, setup, diagnosis, shared) for each in zip(runs, requests, asked, strict=True)]
    known = {
        tagged(key, output, diagnosis): [*found, *rehearsed[output].get(key, ())]
        for output in outputs
        for key, found in findings[output].items()
    }
    sketches = list(map(sketch, example))
    return Pass(
        runs,
        setup,
        outputs,
        wanted,
        diagnosis,
        replace(strategy, batch_size=batch_size, head=head, half=setup.placement.half is not None),
        rewrites,
        grouping,
        lanes,
        PassRecord(records, len(setup.samples), setup.samples.class_names, setup.model.output_names, known, row_bytes),
        edits,
        [sketches[request.variant] for request in requests],
    )


def tagged(key: Key, output: Output, diagnosis: Diagnosis) -> Key:
    """The key under which the store keeps what an output calls `key`."""
    tags = _tags(output.form, output.variant, diagnosis)
    return key._replace(variant=f"{tags} {output.edit.tag}".strip() if output.edit else tags)


def _tags(form: object, variant: int | None, diagnosis: Diagnosis) -> str:
    is_one_of_several = variant is not None and len(diagnosis.targets) > 1
    return f"{form or ''} {f'variant-{variant}' if is_one_of_several else ''}".strip()


def _group(runs: Sequence[Run]) -> list[list[Run]]:
    groups: dict[str, list[Run]] = {}
    for run in runs:
        shared = {key: value for key, value in as_values(run.config).items() if key not in PER_RUN}
        if run.config.generate.max_new_tokens:  # each edit leads to other responses, and so to other samples
            shared["edit"] = as_values(run.config)["edit"]
        groups.setdefault(json.dumps(shared, sort_keys=True, default=str), []).append(run)
    return list(groups.values())


def _requests(runs: Sequence[Run], setup: Setup) -> tuple[list[Target], list[RunRequest]]:
    """The pass's targets, and each run with its layers."""
    variants: dict[Target, int] = {}
    defaults: dict[object, str] = {}
    requests, targets, edits = [], Targets(setup), Edits(setup.layers)
    has_edits = any(run.config.edit.kind != "none" for run in runs)
    for config in (run.config for run in runs):
        target, patterns = targets.of(config), config.layers
        needs_layers = config.tensors or config.stats or config.takes_weight_gradients or config.lens
        if not patterns and (needs_layers or any(find_method(name).reads == "layer" for name in config.attribution)):
            choose = last_attention_layer if "attention" in config.tensors else last_layer_reaching_target
            question = choose, int if isinstance(target, int) else target  # every class is reached by the same layers
            if question not in defaults:
                defaults[question] = choose(setup, target)
                log.info("No layers were named, so hookrun chose layers=[%s].", defaults[question])
            patterns = [defaults[question]]
        variant, edit = variants.setdefault(target, len(variants)), edits.of(config.edit) if has_edits else None
        requests.append(RunRequest(config, setup.layers.select(patterns), variant, edit))
    return list(variants), requests


def _outputs(request: RunRequest) -> list[Output]:
    asked = (output for kind in Output.__subclasses__() for output in kind.asked_by(request))
    return [replace(each, edit=request.edit) if each.is_of_model and not each.edit else each for each in asked]


def _stores_last_only(outputs: Sequence[Output], setup: Setup) -> bool:
    reading = (output for output in outputs if output.needs(setup))
    return setup.config.positions == "all" and all(isinstance(o, LayerTensors) and o.reduce == "last" for o in reading)


def _stores_target(run: Run, setup: Setup) -> bool:
    """Where the user typed one, or an edit or the lens is measured by it."""
    config = run.config
    if config.edit.kind != "none" or config.lens:
        return True
    if config.target in ("label", "loss") and setup.examples[0].label is None and not setup.examples[0].tokens:
        return False  # it matters only to a gradient, which will say that the labels are missing
    is_typed = any(override.lstrip("+").startswith("target=") for override in run.overrides)
    return is_typed or config.target != "predicted" or setup.supplied.target is not None


def _refuse_idle_keys(runs: Sequence[Run]) -> None:
    """A key of `edit` that no run's kind of edit reads would be ignored in silence."""
    kinds, usual = {run.config.edit.kind for run in runs}, EditConfig()
    readers = {"source": {"patch"}, "vector": {"add"}, "scale": {"add", "scale"}, "factory": {"custom"}}
    for name, value in (item for run in runs for item in vars(run.config.edit).items()):
        needed = readers.get(name, {*EDITS[1:]})
        if name != "kind" and value not in (getattr(usual, name), []) and not kinds & needed:
            raise BadInput(f"edit.{name} has no effect without edit={' or '.join(k for k in EDITS if k in needed)}.")


def _give_notices(outputs: Sequence[Output], diagnosis: Diagnosis) -> None:
    """What a user may expect to be otherwise."""
    knows_maps = any(isinstance(o, Maps) or (isinstance(o, LayerTensors) and o.kind == "attention") for o in outputs)
    attending = [key for key in diagnosis.tensors if key.layer in diagnosis.model.attends and key.kind == "activation"]
    if attending and not knows_maps:
        layer, shape = attending[0].layer, diagnosis.tensors[attending[0]].layout.describe()
        log.info("The output of %s is %s, not its attention map; hook=attention stores that.", layer, shape)
    for path in {target.readout.logits for target in diagnosis.targets}:
        if path and path != ".logits" and diagnosis.model.outputs > 1:
            log.warning(
                "The model returns several tensors; output[%s] is taken as its logits. target= can name a function.",
                path[1:],
            )


def _describe_speed(engine: Engine, example: list[BatchResult], options: RewriteOptions | None) -> dict[str, Any]:
    """What the provenance says of the rewrites, and of half precision's error."""
    rewrites = fast.planned_rewrites(engine, options) if options else None
    described: dict[str, Any] = {"rewrites": rewrites.describe() if rewrites else {}}
    if engine.placement.half:
        strategy = replace(engine.strategy, half=True, rewrites=rewrites)
        errors = fast.distances(engine.run(engine.first_samples, strategy, example[0].predicted), example)
        gradients = f" and gradients by {errors['gradients']:.1%}" if engine.diagnosis.needs_graph else ""
        log.info("On the first sample, half precision moves activations by %s%s.", f"{errors['values']:.1%}", gradients)
        described["half_precision_error"] = errors
    return described


def _rehearse(
    outputs: Sequence[Output], example: list[BatchResult], engine: Engine
) -> tuple[dict[Key, Column], dict[Output, Findings]]:
    """Take the first example all the way to its columns. Returns those, and what was found."""
    columns: dict[Key, Computed | Column] = {}
    findings = {}
    for output in outputs:
        computed, findings[output] = output.rehearse(example[output.variant or 0], engine)
        for key in computed:
            if key.group in ("layers", "attributions") and key.kind not in output.kinds:
                raise TypeError(f"{type(output).__name__} stores {key.name}, which is not among its kinds")
        columns |= {tagged(key, output, engine.diagnosis): column for key, column in computed.items()}
    return pack(Chunk([], {}), columns, engine.placement, example[0].batch, "padded")().columns, findings


def _run_record(
    run: Run, request: RunRequest, outputs: Sequence[Output], setup: Setup, diagnosis: Diagnosis, shared: dict[str, Any]
) -> RunRecord:
    layers, target = request.layers, str(run.config.target)
    depths = {layer: depth for depth, (layer, call) in enumerate(diagnosis.returned) if call == 0}
    own = {
        "target_sha256": source_digest(target) if is_function(target) else None,
        "edit_sha256": _edit_digests(request.edit, setup),
        "attribution_sha256": _attribution_digests(run.config),
        "reduce_sha256": source_digest(run.config.reduce) if names_function(run.config.reduce) else None,
        "logits": diagnosis.targets[request.variant].readout.logits,
        "classes": diagnosis.targets[request.variant].classes,
        "outline": setup.layers.outline(layers)
        | {"depth": {n: depths[at] for n, at in layers.items() if at in depths}},
        "layers": list(layers),
    }
    kinds = tuple(dict.fromkeys(kind for output in outputs for kind in output.kinds))
    edited = sorted({output.edit.tag for output in outputs if output.edit})
    tags = " ".join([_tags(request.form, request.variant, diagnosis), *edited])
    layers = layers | (request.edit.layers if request.edit else {})
    return RunRecord(run.index, run.overrides, run.yaml, shared | own, layers, kinds, tags, run.config.compression)


def _attribution_digests(config: Config) -> dict[str, str | None]:
    """Of the user's attribution functions, and of the files that options name, such as baselines."""
    options = (value for options in config.attribution_options.values() for value in options.values())
    files = [Path(value).expanduser() for value in options if isinstance(value, str)]
    digests = {file.name: hashlib.sha256(file.read_bytes()).hexdigest() for file in files if os.path.isfile(file)}
    return {name.rpartition(":")[2]: source_digest(name) for name in config.attribution if ":" in name} | digests


def _edit_digests(edit: Edit | None, setup: Setup) -> list[str]:
    """Of the functions, vectors and second datasets that an edit reads."""
    digests = []
    for change in edit.changes if edit else ():
        if change.kind == "custom":
            digests.append(source_digest(str(change.factory)))
        elif change.kind == "add":
            digests.append(hashlib.sha256(Path(str(change.vector)).read_bytes()).hexdigest())
        elif change.source:
            digests.append(Partners.of(setup, change.source).digest())
    return [*filter(None, digests)]
