"""Attribution in a pass: what the methods need recorded, whether they fit the model, and their maps."""

import inspect
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from hookrun.attribution import from_captum, metrics
from hookrun.attribution.cams import CAMS, LAYER_METHODS, has_map_positions, layer_map
from hookrun.attribution.flows import ATTENTION_METHODS, attention_map
from hookrun.attribution.inputs import INPUT_METHODS, ONE_PASS_METHODS, integrated_gradients, one_pass_map, smoothgrad
from hookrun.axes import Axes, Rows
from hookrun.capturing.recorder import Wanted
from hookrun.diagnosis import Diagnosis
from hookrun.errors import BadInput, HookrunError, RunFailed, explain
from hookrun.messages import did_you_mean, log
from hookrun.patterns import ROOT
from hookrun.records import Finding, Findings, Key, gradient_key
from hookrun.runner.bench import Bench
from hookrun.runner.engine import Engine, Outcome, is_out_of_memory
from hookrun.runner.requests import Request
from hookrun.runner.scene import ModelScene, fresh_weights, token_embedding, with_weights

_CONFIGURABLE: dict[str, Any] = {"smoothgrad": smoothgrad, "integrated_gradients": integrated_gradients}
_CAVEATS = ("samples_coupled", "random", "foreign_hook", "detached", "no_grad", "output_moved")
_NO_POSITIONS = Finding(
    "no_positions",
    "The layer has no grid or sequence to lay a map on.",
    "Let hookrun choose the layer, or name its axes.",
    True,
)


def stored_name(method: str) -> str:
    return method.removeprefix(from_captum.PREFIX)


class Explainer:
    """Holds no model, so that a pass can free its own."""

    def __init__(self, requests: Sequence[Request], bench: Bench) -> None:
        self._options: dict[str, dict[str, Any]] = bench.config.attribution_options
        self._metrics: list[str] = bench.config.metrics
        self._asked: dict[str, list[str]] = {}  # each method's layers; [""] for one that belongs to no layer
        for request in requests:
            for method in request.run.config.attribution:
                layers = list(request.layers.values()) if self.is_per_layer(method) else [""]
                self._asked[method] = list(dict.fromkeys(self._asked.get(method, []) + layers))
        self._check_options()
        self._input_layer = self._find_input_layer(bench)
        self._sources: dict[Key, tuple[str, Key]] = {}  # each map's method, and the tensor that it is made from
        self._input: Key | None = None
        self._attention: list[Key] = []
        self._reads_last_token = False
        self._fresh: dict[str, Tensor] = {}
        self.wanted = self._needs(self._asked)
        curves = any(metric in metrics.CURVES for metric in self._metrics)
        self.reruns = any(curves or method in _CONFIGURABLE or _is_captum(method) for method in self._asked)

    @staticmethod
    def is_per_layer(method: str) -> bool:
        return from_captum.takes_layer(stored_name(method)) if _is_captum(method) else method in LAYER_METHODS

    def _check_options(self) -> None:
        for method, options in self._options.items():
            known = list(inspect.signature(_CONFIGURABLE[method]).parameters)[1:] if method in _CONFIGURABLE else []
            for name, value in options.items() if method in LAYER_METHODS + INPUT_METHODS + ATTENTION_METHODS else ():
                key = f"attribution_options.{method}.{name}"
                if name not in known:
                    raise BadInput(
                        f"{key} is no option; {method} has {', '.join(known) or 'none'}.{did_you_mean(name, known)}"
                    )
                if not isinstance(value, int | float if name == "noise" else int) or value <= 0:
                    raise BadInput(f"{key} must be a positive {'number' if name == 'noise' else 'whole number'}.")

    def _find_input_layer(self, bench: Bench) -> str | None:
        if any(tensor.is_floating_point() for tensor in bench.dry.examples[0].inputs):
            return ROOT
        return bench.layers.name_of(token_embedding(bench.layers.model))

    def _needs(self, asked: dict[str, list[str]]) -> Wanted:
        wanted: dict[str, set[str]] = {}
        at_input = ("input", "input_gradient") if self._input_layer == ROOT else ("activation", "gradient")
        for method, layers in asked.items():
            if method in ATTENTION_METHODS:
                wanted.setdefault(ROOT, set()).update(["attention"] + ["attention_gradient"] * (method != "rollout"))
            for layer in filter(None, layers):
                wanted.setdefault(layer, set()).update(("activation", "gradient"))
            curves = any(metric in metrics.CURVES for metric in self._metrics)
            if self._input_layer and (method in INPUT_METHODS or _is_captum(method) or curves):
                only_values = method not in INPUT_METHODS and not _is_captum(method)
                wanted.setdefault(self._input_layer, set()).update(at_input[: 2 - only_values])
        return wanted

    def fit(self, diagnosis: Diagnosis, bench: Bench) -> Findings:
        """The findings about each map. Raises if a method has no meaning for this model."""
        self._locate(diagnosis, bench)
        for method, layers in self._asked.items():
            if reason := self._misfit(method, layers, diagnosis, bench):
                raise BadInput(f"attribution=[{method}] does not fit: {reason}. {self._alternatives(bench, method)}")
        if any(metric in metrics.CURVES for metric in self._metrics) and self._asked:
            layout = diagnosis.layouts.get(self._input) if self._input else None
            if diagnosis.readout.logits is None or layout is None or not has_map_positions(layout.axes):
                raise BadInput("The deletion and insertion metrics need a classifier of pictures or sequences.")
            diagnosis.stop_after = None  # they follow the predicted class
        if self._input and self._input.path and any(method in INPUT_METHODS for method in self._asked):
            log.info(
                "The model has several inputs. The maps are of the first that holds floats: %s.", self._input.path[1:]
            )
        findings: Findings = {}
        for method, layers in self._asked.items():
            for layer in layers:
                findings |= self._plan(method, layer, diagnosis)
        return findings

    def _locate(self, diagnosis: Diagnosis, bench: Bench) -> None:
        kind = "input" if self._input_layer == ROOT else "activation"
        at_input = [k for k in diagnosis.layouts if k.layer == self._input_layer and k.kind == kind]
        self._input = next((key for key in at_input if key in diagnosis.floats), None)
        self._attention = [key for key in diagnosis.layouts if key.layer == ROOT and key.kind == "attention"]
        self._reads_last_token = diagnosis.picture is None and not bench.subject.has_class_token

    def _misfit(self, method: str, layers: list[str], diagnosis: Diagnosis, bench: Bench) -> str | None:
        if method != "rollout" and bench.config.modes.no_grad is True:
            return "it needs gradients, which modes.no_grad=true turns off"
        if method != "rollout" and not diagnosis.readout.exists:
            return "it needs a target, and the output holds no logits (set target=sum, or name a function)"
        if method in ATTENTION_METHODS:
            layouts = [diagnosis.layouts[key] for key in self._attention]
            sizes = {size for layout in layouts for size in layout.row_shape[-2:]}
            if not layouts:
                return "the model computes no attention"
            if len(sizes) > 1 or any("window" in layout.axes.names for layout in layouts):
                return "its attention is not over the same tokens in every layer"
            if diagnosis.picture and (not layouts[0].axes.prefix or bench.subject.has_class_token is False):
                return "the model has no class token"
        elif method in CAMS:
            seen = [
                layout for key, layout in diagnosis.layouts.items() if key.layer in layers and key.kind == "activation"
            ]
            if seen and not any(has_map_positions(layout.axes) for layout in seen):
                return f"{layers[0]} has no grid or sequence to lay a map on (leave layers unset, or set axes=)"
        elif method not in LAYER_METHODS and self._input is None:
            return "it has neither a float input nor an embedding of its tokens"
        return None

    def _alternatives(self, bench: Bench, refused: str) -> str:
        """Found by asking the model for everything that any method needs."""
        layers = list(bench.layers.select(["**", ROOT]).values())
        layers = [*layers[:3], *layers[-12:]]
        asked = dict.fromkeys(LAYER_METHODS, layers) | {m: [""] for m in INPUT_METHODS + ATTENTION_METHODS}
        diagnosis = bench.diagnose(self._needs(asked))
        self._locate(diagnosis, bench)
        fitting = [method for method, layers in asked.items() if not self._misfit(method, layers, diagnosis, bench)]
        fitting = [method for method in fitting if method != refused and not (refused in CAMS and method in CAMS)]
        return f"These do: {', '.join(fitting)}." if fitting else "No other method does."

    def _plan(self, method: str, layer: str, diagnosis: Diagnosis) -> Findings:
        """A map inherits the reason why its gradient is missing, and the warnings that carry over."""
        name, findings = stored_name(method), {}
        if not layer:
            sources = self._attention if method in ATTENTION_METHODS else [self._input] if self._input else []
            candidates = {0: sources[:1]}
        else:
            candidates = {}
            for key in (k for k in diagnosis.findings if k.layer == layer and k.kind == "activation"):
                candidates.setdefault(key.call, []).append(key)
        for call, keys in candidates.items():
            at = Key(layer, call, name, "layers" if layer else "attributions")
            options = [(key, self._inherited(method, key, diagnosis)) for key in keys]
            source, findings[at] = min(options, key=lambda option: any(finding.skips for finding in option[1]))
            if not any(finding.skips and finding.cause != "never_called" for finding in findings[at]):
                self._sources[at] = method, source
        return findings

    def _inherited(self, method: str, key: Key, diagnosis: Diagnosis) -> list[Finding]:
        found = diagnosis.findings.get(key if method == "rollout" else gradient_key(key), [])
        found = [finding for finding in found if finding.skips or finding.cause in _CAVEATS]
        if method in CAMS and key in diagnosis.layouts and not has_map_positions(diagnosis.layouts[key].axes):
            return [*found, _NO_POSITIONS]
        return found

    def explain(self, engine: Engine, outcome: Outcome, batch_size: int = 1, rehearsal: bool = False) -> None:
        """Adds the maps and their metrics to `outcome.rows`. A rehearsal takes one step of each, and no metric."""
        if not self._sources:
            return
        try:
            with engine.running(outcome.batch, graph=False):
                found = self._maps(engine, outcome, batch_size, rehearsal)
                maps = {key: rows for key, rows in found.items() if key.group != "metrics"}
                outcome.rows |= found | ({} if rehearsal else self._measure(engine, outcome, maps, batch_size))
        except HookrunError:
            raise
        except Exception as error:
            if is_out_of_memory(error) and (tried := min(batch_size, engine.limit)) > len(outcome.batch):
                engine.limit = tried // 2  # and so fewer copies of the batch at once
                return self.explain(engine, outcome, batch_size, rehearsal)
            sample = outcome.batch.samples[0].id
            raise RunFailed(
                f"In the attribution of {sample!r} or its batch, the model raised {explain(error)}."
            ) from error

    def _maps(self, engine: Engine, outcome: Outcome, batch_size: int, rehearsal: bool = False) -> dict[Key, Rows]:
        rows, mask, found = outcome.rows, outcome.batch.mask, {}
        for key, (method, source) in self._sources.items():
            if source not in rows or (method != "rollout" and gradient_key(source) not in rows):
                continue
            if method in ATTENTION_METHODS:
                maps = [rows[at] for at in self._attention]
                gradients = [rows.get(gradient_key(at)) or _zeros(rows[at]) for at in self._attention]
                found[key] = attention_map(method, maps, gradients, mask, self._reads_last_token)
            elif method in LAYER_METHODS:
                if method not in CAMS or has_map_positions(rows[source].axes):
                    found[key] = layer_map(method, rows[source], rows[gradient_key(source)], mask)
            elif method in ONE_PASS_METHODS:
                tensor = one_pass_map(method, rows[source].tensor, rows[gradient_key(source)].tensor)
                found[key] = replace(rows[source], tensor=tensor)
            else:
                found |= self._by_rerunning(key, method, rows[source], engine, outcome, batch_size, rehearsal)
        return found

    def _by_rerunning(
        self, key: Key, method: str, like: Rows, engine: Engine, outcome: Outcome, batch_size: int, rehearsal: bool
    ) -> dict[Key, Rows]:
        assert self._input is not None
        scene, found = ModelScene(engine, outcome, self._input, batch_size), {}
        options = dict(self._options.get(key.name, {}))
        if method == "integrated_gradients":
            tensor, error = integrated_gradients(scene, **options | ({"steps": 1} if rehearsal else {}))
            found[Key("", 0, f"{method}.completeness_error", "metrics")] = Rows.plain(error)
        elif method == "smoothgrad":
            tensor = smoothgrad(scene, **options | ({"samples": 1} if rehearsal else {}))
        else:
            layer = engine.layers[key.layer] if key.layer else None
            tensor = from_captum.captum_map(key.name, options, scene, engine.layers.model, layer)
        axes = like.axes if len(like.axes.names) == tensor.ndim - 1 else Axes(("",) * (tensor.ndim - 1))
        return found | {key: Rows(tensor, axes).without_padding(outcome.batch.mask)}

    def _measure(self, engine: Engine, outcome: Outcome, maps: dict[Key, Rows], batch_size: int) -> dict[Key, Rows]:
        relevance = {key: flat for key, rows in maps.items() if (flat := _relevance(key, rows)) is not None}
        found: dict[Key, Tensor] = {}

        def name(key: Key, metric: str) -> Key:
            return key._replace(name=f"{key.name}.{metric}", group="metrics")

        for metric in (metric for metric in self._metrics if metric in metrics.CURVES):
            assert self._input is not None
            scene, axes = ModelScene(engine, outcome, self._input, batch_size), outcome.rows[self._input].axes
            chance: dict[torch.Size, Tensor] = {}
            for key, flat in relevance.items():
                if flat.ndim - 1 == len(axes.index("height", "width", "token")):
                    if flat.shape not in chance:
                        chance[flat.shape] = metrics.curve_area(metric, scene, axes, metrics.random_map(scene, flat))
                    found[name(key, metric)] = metrics.curve_area(metric, scene, axes, flat)
                    found[name(key, f"{metric}_random")] = chance[flat.shape]
        if "randomization" in self._metrics:
            self._fresh = self._fresh or fresh_weights(engine.layers.model, engine.seed, engine.placement.device)
            with with_weights(engine, self._fresh):
                blind = self._maps(engine, engine.once(outcome.batch.samples, outcome.predicted), batch_size)
            for key in maps.keys() & blind.keys():
                ours, theirs = (_flat_or_whole(key, rows) for rows in (maps[key], blind[key]))
                found[name(key, "randomization")] = metrics.rank_correlation(ours, theirs, outcome.batch.mask)
        return {key: Rows.plain(tensor) for key, tensor in found.items()}


def _relevance(key: Key, rows: Rows) -> Tensor | None:
    """A gradient counts by its size: its sign says which way to move the input, not whether that matters."""
    return metrics.by_position(replace(rows, tensor=rows.tensor.abs()) if key.name == "smoothgrad" else rows)


def _flat_or_whole(key: Key, rows: Rows) -> Tensor:
    flat = _relevance(key, rows)
    return rows.tensor if flat is None else flat


def _is_captum(method: str) -> bool:
    return method.startswith(from_captum.PREFIX)


def _zeros(rows: Rows) -> Rows:
    return replace(rows, tensor=torch.zeros_like(rows.tensor[:, :1, :1, :1]))
