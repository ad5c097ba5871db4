"""The output for attribution maps and their metrics."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from hookrun.attribution import metrics
from hookrun.attribution.cams import has_map_positions
from hookrun.attribution.methods import METHODS, Method, MethodInputs, find_method
from hookrun.capturing.taps import Wanted
from hookrun.common.causes import CAUSES, Finding, skips
from hookrun.common.messages import log
from hookrun.common.patterns import ROOT, as_override
from hookrun.common.records import Column, Findings, Key, gradient_key
from hookrun.common.schema import Config
from hookrun.diagnosis import Diagnosis
from hookrun.errors import BadInput, HookrunError, RunFailed, explain
from hookrun.runner.batch_result import BatchResult
from hookrun.runner.default_layer import last_layer_reaching_target
from hookrun.runner.device import is_out_of_memory
from hookrun.runner.engine import Engine
from hookrun.runner.mapped_input import input_key, input_layer, left_out
from hookrun.runner.model_function import BatchFunction, fresh_weights, with_weights
from hookrun.runner.outputs import (
    Computed,
    Demands,
    Form,
    Output,
    RunRequest,
    all_needs,
    grid_attrs,
    sample_key,
    sound_padding,
)
from hookrun.runner.regridding import on_their_grids
from hookrun.runner.setup import Setup
from hookrun.tensors.axes import GRID, Axes, SampleTensor
from hookrun.tensors.targets import Formula, Unit

_NO_POSITIONS = Finding(
    "no_positions",
    "The layer has no grid or sequence to lay a map on.",
    "Let hookrun choose the layer, or name its axes.",
    skips=True,
)
_DISPLACED = Finding(
    "displaced_map",
    "The model flips, cuts, pads or folds its input ahead of this layer, so the map is in the layer's own frame. "
    "Resized to the input, it is out of place.",
    "Choose another layer, or a method that maps the input, such as saliency.",
)
_NO_CURVES = Finding(
    "no_positions",
    "The map does not lie over the input's positions one for one, so it has no deletion or insertion metric.",
    "Choose a layer that has the input's grid, or a method that maps the input.",
)


@dataclass(frozen=True, kw_only=True)
class Maps(Output):
    """One method's maps at one layer, or of the input, with the metrics that the config asks for."""

    method: Method
    layer: str  # empty for a method that reads no single layer
    variant: int
    form: Form

    @classmethod
    def asked_by(cls, run: RunRequest) -> Iterable[Self]:
        for method in map(find_method, run.config.attribution):
            for layer in run.layers.values() if method.reads == "layer" else [""]:
                yield cls(method=method, layer=layer, variant=run.variant, form=run.form)

    @property
    def kinds(self) -> tuple[str, ...]:
        return (self.method.stored_name,)

    def needs(self, setup: Setup) -> Wanted:
        wanted: dict[str, set[str]] = {self.layer: {"activation", "gradient"}} if self.layer else {}
        if self.method.reads == "attention":
            wanted[ROOT] = {"attention", "attention_gradient"} if self.method.needs_gradient else {"attention"}
        if (self.method.varies_input or _curves(setup.config)) and (layer := input_layer(setup)):
            value, gradient = ("input", "input_gradient") if layer == ROOT else ("activation", "gradient")
            if self.method.varies_input:
                wanted.setdefault(layer, set()).update((value, gradient))
            else:
                wanted.setdefault(layer, set()).add(value)
        return wanted

    def demands(self, config: Config) -> Demands:
        follows_class, swaps_weights = bool(_curves(config)), "randomization" in config.metrics
        return Demands(follows_class, self.method.reruns or follows_class, self.method.hooks_model or swaps_weights)

    def check(self, setup: Setup, diagnosis: Diagnosis) -> Findings:
        if reason := self._objection(setup, diagnosis):
            alternatives = self._alternatives(setup, diagnosis)
            raise BadInput(f"attribution=[{self.method.name}] does not fit: {reason}. {alternatives}")
        source = input_key(setup, diagnosis) if self.method.reads == "input" or _curves(setup.config) else None
        is_classifier = diagnosis.targets[self.variant].readout.logits is not None
        readout = diagnosis.targets[self.variant].readout
        if readout.is_continued and self.method.reruns:
            raise BadInput(f"attribution=[{self.method.name}] takes no answer of several tokens. Use input_x_gradient.")
        if _curves(setup.config) and isinstance(readout.target, Formula | Unit):
            raise BadInput(
                "The deletion and insertion metrics follow one class. Use target=predicted, label or a class."
            )
        if _curves(setup.config) and not (is_classifier and source and not _lacks_positions(diagnosis, source)):
            raise BadInput("The deletion and insertion metrics need a classifier of pictures, volumes or sequences.")
        if source and source.path and self.method.reads == "input":
            log.info("The model has several inputs. The maps are of the first that holds floats: %s.", source.path[1:])
        notes = left_out(setup) if self.method.reads == "input" else []
        return {key: [*found, *notes] for key, (_, found) in self._sources(setup, diagnosis).items()}

    def compute(self, result: BatchResult, engine: Engine) -> Mapping[Key, Computed | Column]:
        work = (self.method, self.layer)  # runs that differ in their form share it
        if work not in result.shared:
            result.shared[work] = self._guarded(result, engine, rehearsal=False)
        return self._computed(result.shared[work], result, engine)

    def rehearse(self, result: BatchResult, engine: Engine) -> tuple[Mapping[Key, Computed | Column], Findings]:
        """Takes one step of the method, and no metric. For a blank map it looks for a better layer."""
        made = self._guarded(result, engine, rehearsal=True)
        faults = {
            key: fault
            for key, rows in made.items()
            if key.group == "layers" and (fault := _fault(rows.tensor.detach().float().cpu().numpy(), ""))
        }
        target, better = engine.diagnosis.targets[self.variant].readout.target, self.layer
        if faults:
            better = engine.setup.once(
                ("better layer", target), partial(last_layer_reaching_target, engine.setup, target)
            )
        advice = {key: [replace(fault, fix=as_override([better]))] for key, fault in faults.items()}
        return self._computed(made, result, engine), {} if better == self.layer else advice

    def _objection(self, setup: Setup, diagnosis: Diagnosis) -> str | None:
        method, outputs = self.method, diagnosis.keys(self.layer, "activation")
        if method.needs_gradient and setup.config.modes.no_grad is True:
            return "it needs gradients, which modes.no_grad=true turns off"
        if method.needs_gradient and not diagnosis.targets[self.variant].readout.exists:
            return "it needs a target, and the output holds no logits (set target=sum, or name a function)"
        if method.varies_input and input_key(setup, diagnosis) is None:
            return "it has neither a float input nor an embedding of its tokens"
        # Where another layer of the pass has positions, this one only gets its row in the report.
        others = (key for key in diagnosis.tensors if key.kind == "activation")
        if method.needs_positions and outputs and all(_lacks_positions(diagnosis, key) for key in others):
            return f"{self.layer} has no grid or sequence to lay a map on (leave layers unset, or set axes=)"
        return (
            _objection_to_attention(setup, diagnosis, self._attention(setup, diagnosis))
            if method.reads == "attention"
            else None
        )

    def _attention(self, setup: Setup, diagnosis: Diagnosis) -> list[Key]:
        """The attention of every layer; of a model with two towers, that of the picture's or of the text's."""
        keys = diagnosis.keys(ROOT, "attention")
        # That of fixed prompts is the same for every sample, and has no axis for them.
        keys = [
            key for key in keys if (facts := diagnosis.tensors[key]).varies or facts.layout.axis is not None
        ] or keys
        on_patches = [key for key in keys if (axes := diagnosis.tensors[key].layout.axes).grid and not axes.follows]
        takes_text = any(not each.is_picture for each in setup.dry.inputs)
        if setup.config.attribution_options.get(self.method.name, {}).get("tower") == "text":
            return [key for key in keys if key not in on_patches]
        return on_patches if on_patches and takes_text else keys

    def _alternatives(self, setup: Setup, diagnosis: Diagnosis) -> str:
        """Found by asking the model for everything that any method needs."""
        layers = list(setup.layers.select(["**", ROOT]).values())
        candidates = [
            replace(self, method=method, layer=layer, variant=0)
            for method in METHODS.values()
            if method is not self.method and not (method.needs_positions and self.method.needs_positions)
            for layer in ([*layers[:3], *layers[-12:]] if method.reads == "layer" else [""])
        ]
        asked = setup.diagnose(all_needs(candidates, setup), [diagnosis.targets[self.variant].readout.target])
        unfit = {each.method for each in candidates if each._objection(setup, asked)}
        fitting = dict.fromkeys(each.method.name for each in candidates if each.method not in unfit)
        return f"These do: {', '.join(fitting)}." if fitting else "No other method does."

    def _sources(self, setup: Setup, diagnosis: Diagnosis) -> dict[Key, tuple[list[Key], list[Finding]]]:
        """Each map, with the tensors that it is made from and the findings that it inherits from them."""
        if not self.layer:
            source = input_key(setup, diagnosis) if self.method.reads == "input" else None
            sources = [source] if source else self._attention(setup, diagnosis)
            key = Key("", 0, self.method.stored_name, "attributions")
            return {key: (sources, self._inherited(diagnosis, sources[0]))}
        maps: dict[Key, tuple[list[Key], list[Finding]]] = {}
        for source in diagnosis.targets[self.variant].findings_at(self.layer, "activation"):
            key, found = source._replace(name=self.method.stored_name), self._inherited(diagnosis, source)
            if key not in maps or (skips(maps[key][1]) and not skips(found)):  # the first output that can serve
                maps[key] = [source], found
        return maps

    def _inherited(self, diagnosis: Diagnosis, source: Key) -> list[Finding]:
        """The reason why the map's gradient is missing, and the warnings that carry over."""
        read = gradient_key(source) if self.method.needs_gradient else source
        found = diagnosis.targets[self.variant].findings.get(read, [])
        inherited = [finding for finding in found if finding.skips or CAUSES[finding.cause].affects_maps]
        if self.method.needs_positions and _lacks_positions(diagnosis, source):
            inherited.append(_NO_POSITIONS)
        elif (layout := diagnosis.layout(source)) and layout.axes.displaced:
            inherited.append(_DISPLACED)
        return inherited

    def _guarded(self, result: BatchResult, engine: Engine, rehearsal: bool) -> dict[Key, SampleTensor]:
        """The maps and their metrics, from fewer copies of the batch at once if memory runs out."""
        while True:
            try:
                with engine.running(result.batch, graph=False):
                    made = self._maps(result, engine, rehearsal)
                    maps = {key: rows for key, rows in made.items() if key.group != "metrics"}
                    return made if rehearsal else made | self._metrics(result, engine, maps)
            except HookrunError:
                raise
            except Exception as error:
                if not (is_out_of_memory(error) and engine.halve_batches(above=len(result.batch))):
                    sample = result.batch.samples[0].id
                    raise RunFailed(
                        f"In the attribution of {sample!r} or its batch, the model raised {explain(error)}."
                    ) from error

    def _maps(self, result: BatchResult, engine: Engine, rehearsal: bool = False) -> dict[Key, SampleTensor]:
        """With the metrics that the method gives of itself, such as a completeness error."""
        method, setup, tensors, made = self.method, engine.setup, result.tensors, {}
        for key, (sources, findings) in self._sources(setup, engine.diagnosis).items():
            is_ruled_out = skips(finding for finding in findings if finding.cause != "never_called")
            needed = [sources[0], gradient_key(sources[0])] if method.needs_gradient else sources[:1]
            if is_ruled_out or not all(each in tensors for each in needed):
                continue
            values = on_their_grids(sources, result, engine)
            if values is None or (method.needs_positions and not has_map_positions(values[0].axes)):
                continue
            given = MethodInputs(
                values=values,
                gradients=[tensors.get(gradient_key(source)) or _zeros(tensors[source]) for source in sources],
                masks=result.batch.masks,
                reads_last_token=not (
                    _is_over_patches(engine.diagnosis, tensors[sources[0]].axes) or setup.model.has_class_token
                ),
                function=partial(_function, result, engine),
                layer=engine.layers[key.layer] if key.layer else None,
                options={
                    **setup.config.attribution_options.get(key.name, {}),
                    **(method.quickest if rehearsal else {}),
                },
            )
            rows = method.make(given)
            made[key] = replace(rows, axes=replace(rows.axes, displaced=values[0].axes.displaced))
            if method.pools and (padded := sound_padding(tensors[sources[0]].axes, result.batch)):
                given.findings.append(replace(padded, fix="Use hirescam, or clips that fill the model's window."))
            if given.findings and not rehearsal:
                result.findings.setdefault(key, []).extend(given.findings)
            made |= {_metric_key(key, name): SampleTensor.plain(value) for name, value in given.metrics.items()}
        return made

    def _metrics(self, result: BatchResult, engine: Engine, maps: dict[Key, SampleTensor]) -> dict[Key, SampleTensor]:
        config, found = engine.setup.config, {}
        for metric in _curves(config) if maps else ():
            function = _function(result, engine)
            for key, rows in maps.items():
                flat = self._relevance(rows)
                if flat is None or flat.ndim - 1 != len(function.axes.index(*GRID, "token")):
                    result.findings.setdefault(key, []).append(_NO_CURVES)
                    continue
                if (metric, flat.shape) not in result.shared:
                    order = metrics.random_map(function, flat)
                    result.shared[metric, flat.shape] = metrics.curve_area(metric, function, function.axes, order)
                found[_metric_key(key, metric)] = metrics.curve_area(metric, function, function.axes, flat)
                found[_metric_key(key, f"{metric}_random")] = result.shared[metric, flat.shape]
        if "randomization" in config.metrics and maps:
            found |= self._randomization(result, engine, maps)
        return {key: SampleTensor.plain(tensor) for key, tensor in found.items()}

    def _randomization(self, result: BatchResult, engine: Engine, maps: dict[Key, SampleTensor]) -> dict[Key, Tensor]:
        """The rank correlation of each map with the same map of an untrained model."""

        def comparable(rows: SampleTensor) -> Tensor:
            flat = self._relevance(rows)
            return rows.tensor if flat is None else flat

        model = engine.layers.model
        weights = engine.setup.once(fresh_weights, partial(fresh_weights, model, engine.seed, engine.placement.dtype))
        # Rewrites hold copies of the real weights.
        untrained = Engine(engine.setup, engine.wanted, engine.diagnosis, replace(engine.strategy, rewrites=None))
        with with_weights(model, weights), untrained:
            if fresh_weights not in result.shared:
                results = untrained.run(
                    (result.batch.stored or result.batch).samples,
                    untrained.strategy,
                    result.predicted,
                    result.edit_taps(None),
                )
                result.shared[fresh_weights] = results[self.variant]
            blind = self._maps(result.shared[fresh_weights], untrained)
        return {
            _metric_key(key, "randomization"): metrics.rank_correlation(
                comparable(rows), comparable(blind[key]), _main_mask(rows)
            )
            for key, rows in maps.items()
            if key in blind
        }

    def _relevance(self, rows: SampleTensor) -> Tensor | None:
        return metrics.by_position(replace(rows, tensor=rows.tensor.abs()) if self.method.unsigned else rows)

    def _computed(self, made: dict[Key, SampleTensor], result: BatchResult, engine: Engine) -> dict[Key, Computed]:
        sizes, dtype = {engine.splitter.input_size(sample) for sample in result.batch.samples}, self.form.dtype
        size = sizes.pop() if len(sizes) == 1 else ()
        inspect = partial(
            _fault, fix="Choose an earlier layer, or another target." if self.layer else "Choose another target."
        )
        return {
            key: Computed(rows, "float32" if dtype == "float16" else dtype)
            if key.group == "metrics"
            else Computed(rows, dtype, grid_attrs(rows) | ({"input_size": size} if size else {}), inspect)
            for key, rows in made.items()
        }


@dataclass(frozen=True, kw_only=True)
class InputSizes(Output):
    """Each sample's size, to which its maps are resized where the samples differ."""

    @classmethod
    def asked_by(cls, run: RunRequest) -> Iterable[Self]:
        return [cls()] if run.config.attribution else []

    def compute(self, result: BatchResult, engine: Engine) -> Mapping[Key, Computed | Column]:
        sizes = np.array([engine.splitter.input_size(sample) for sample in result.batch.samples], np.int64)
        return {sample_key("input_size"): Column(sizes)} if sizes.size else {}


def _curves(config: Config) -> Sequence[str]:
    return [metric for metric in config.metrics if metric in metrics.CURVES]


def _function(result: BatchResult, engine: Engine) -> BatchFunction:
    source = input_key(engine.setup, engine.diagnosis)
    assert source is not None
    return BatchFunction(engine, result, source)


def _lacks_positions(diagnosis: Diagnosis, key: Key) -> bool:
    layout = diagnosis.layout(key)
    return layout is not None and not has_map_positions(layout.axes)


def _objection_to_attention(setup: Setup, diagnosis: Diagnosis, keys: Sequence[Key]) -> str | None:
    layouts = [diagnosis.tensors[key].layout for key in keys]
    sizes = {size for layout in layouts for size in layout.row_shape[-2:]}
    if not layouts:
        return "the model computes no attention that hookrun can follow" + (
            " over text" if diagnosis.keys(ROOT, "attention") else ""
        )
    if len(sizes) > 1 or any(layout.axes.names != ("head", "query", "key") for layout in layouts):
        return "its attention is not over the same tokens in every layer"
    if len({(layout.axes.order, layout.axes.set_aside) for layout in layouts if layout.axes.grid}) > 1:
        return "its tokens are not in the same order in every layer"
    # What a model of text declares is about its text.
    denied = setup.model.has_class_token is False and setup.model.input_spec.takes != "text"
    if _is_over_patches(diagnosis, layouts[0].axes) and (not layouts[0].axes.has_summary or denied):
        return "the model has no class token"
    return None


def _is_over_patches(diagnosis: Diagnosis, axes: Axes) -> bool:
    return bool(diagnosis.model.picture or diagnosis.model.volume) and not axes.follows


def _fault(values: NDArray[Any], fix: str) -> Finding | None:
    flat = values.reshape(len(values), -1)
    lows, highs = flat.min(1), flat.max(1)
    if not (np.isfinite(lows).all() and np.isfinite(highs).all()):
        return Finding("not_finite", "The map holds an infinity or a NaN for at least one sample.", fix)
    if flat.shape[1] > 1 and (lows == highs).any():
        return Finding("constant_map", "The map is the same at every position for at least one sample.", fix)
    return None


def _main_mask(rows: SampleTensor) -> Tensor | None:
    return next(iter(rows.masks.values()), None)


def _metric_key(of_map: Key, metric: str) -> Key:
    return of_map._replace(name=f"{of_map.name}.{metric}", group="metrics")


def _zeros(rows: SampleTensor) -> SampleTensor:
    """The gradient of a tensor that the target does not use, in a shape that broadcasts."""
    return replace(rows, tensor=rows.tensor.new_zeros([1] * rows.tensor.ndim))
