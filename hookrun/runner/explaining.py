"""The attribution maps of a batch, and their metrics."""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from hookrun.attribution import metrics
from hookrun.attribution.cams import has_map_positions
from hookrun.attribution.methods import MethodInputs
from hookrun.common.records import Key, gradient_key
from hookrun.common.schema import Config
from hookrun.errors import HookrunError, RunFailed, explain
from hookrun.runner.engine import Engine, Outcome
from hookrun.runner.mapping import MapPlan
from hookrun.runner.placement import is_out_of_memory
from hookrun.runner.scene import ModelScene, fresh_weights, with_weights
from hookrun.tensors.axes import SampleTensor


class Explainer:
    """Holds no model, so that a pass can free its own."""

    def __init__(self, plan: MapPlan, config: Config) -> None:
        self._plan, self._options, self._metrics = plan, config.attribution_options, config.metrics
        self._fresh: dict[str, Tensor] = {}

    def explain(self, engine: Engine, outcome: Outcome, batch_size: int = 1, rehearsal: bool = False) -> None:
        """Adds the maps and their metrics to `outcome.rows`. A rehearsal takes one step of each, and no metric."""
        if not self._plan.sources:
            return
        try:
            with engine.running(outcome.batch, graph=False):
                found = self._maps(engine, outcome, batch_size, rehearsal)
                outcome.rows |= found | ({} if rehearsal else self._measure(engine, outcome, found, batch_size))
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

    def _scene(self, engine: Engine, outcome: Outcome, batch_size: int) -> ModelScene:
        assert self._plan.input is not None
        return ModelScene(engine, outcome, self._plan.input, batch_size)

    def _maps(
        self, engine: Engine, outcome: Outcome, batch_size: int, rehearsal: bool = False
    ) -> dict[Key, SampleTensor]:
        """Also holds what the methods measure of themselves."""
        rows = outcome.rows
        found: dict[Key, SampleTensor] = {}
        for key, (method, sources) in self._plan.sources.items():
            if sources[0] not in rows or (method.needs_gradient and gradient_key(sources[0]) not in rows):
                continue
            if method.needs_positions and not has_map_positions(rows[sources[0]].axes):
                continue
            evidence = MethodInputs(
                values=[rows[source] for source in sources],
                gradients=[rows.get(gradient_key(source)) or _zeros(rows[source]) for source in sources],
                mask=outcome.batch.mask,
                reads_last_token=self._plan.reads_last_token,
                function=partial(self._scene, engine, outcome, batch_size),
                layer=engine.layers[key.layer] if key.layer else None,
                options={**self._options.get(key.name, {}), **(method.quickest if rehearsal else {})},
            )
            made = method.make(evidence)
            found |= {_metric_key(key, name): SampleTensor.plain(value) for name, value in evidence.metrics.items()}
            found[key] = made
        return found

    def _measure(
        self, engine: Engine, outcome: Outcome, maps: dict[Key, SampleTensor], batch_size: int
    ) -> dict[Key, SampleTensor]:
        maps = {key: rows for key, rows in maps.items() if key in self._plan.sources}
        found: dict[Key, Tensor] = {}
        for metric in self._metrics:
            if metric in metrics.CURVES:
                found |= self._curves(metric, self._scene(engine, outcome, batch_size), maps)
        if "randomization" in self._metrics:
            found |= self._randomization(engine, outcome, maps, batch_size)
        return {key: SampleTensor.plain(tensor) for key, tensor in found.items()}

    def _curves(self, metric: str, function: ModelScene, maps: dict[Key, SampleTensor]) -> dict[Key, Tensor]:
        found: dict[Key, Tensor] = {}
        chance: dict[torch.Size, Tensor] = {}
        for key, rows in maps.items():
            flat = self._relevance(key, rows)
            if flat is not None and flat.ndim - 1 == len(function.axes.index("height", "width", "token")):
                if flat.shape not in chance:
                    chance[flat.shape] = metrics.curve_area(
                        metric, function, function.axes, metrics.random_map(function, flat)
                    )
                found[_metric_key(key, metric)] = metrics.curve_area(metric, function, function.axes, flat)
                found[_metric_key(key, f"{metric}_random")] = chance[flat.shape]
        return found

    def _randomization(
        self, engine: Engine, outcome: Outcome, maps: dict[Key, SampleTensor], batch_size: int
    ) -> dict[Key, Tensor]:
        def comparable(key: Key, rows: SampleTensor) -> Tensor:
            flat = self._relevance(key, rows)
            return rows.tensor if flat is None else flat

        self._fresh = self._fresh or fresh_weights(engine.layers.model, engine.seed, engine.placement.device)
        with with_weights(engine, self._fresh):
            blind = self._maps(engine, engine.once(outcome.batch.samples, outcome.predicted), batch_size)
        return {
            _metric_key(key, "randomization"): metrics.rank_correlation(
                comparable(key, rows), comparable(key, blind[key]), outcome.batch.mask
            )
            for key, rows in maps.items()
            if key in blind
        }

    def _relevance(self, key: Key, rows: SampleTensor) -> Tensor | None:
        method, _ = self._plan.sources[key]
        return metrics.by_position(replace(rows, tensor=rows.tensor.abs()) if method.unsigned else rows)


def _metric_key(of_map: Key, metric: str) -> Key:
    return of_map._replace(name=f"{of_map.name}.{metric}", group="metrics")


def _zeros(rows: SampleTensor) -> SampleTensor:
    """The gradient of a tensor that the target does not use, in a shape that broadcasts."""
    return replace(rows, tensor=rows.tensor.new_zeros([1] * rows.tensor.ndim))
