"""How the edits of a pass are run, from trials on the examples: what is replayed, and what is edited in place."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from hookrun.capturing.forward import Tap
from hookrun.capturing.hooks import Stashes, installed_hooks
from hookrun.capturing.repairs import Repairs
from hookrun.capturing.replacing import Replace
from hookrun.capturing.replay import Memory, Replay, TileAxes
from hookrun.capturing.taps import Wanted
from hookrun.common.messages import some
from hookrun.common.records import GRADIENT_KINDS, Key
from hookrun.diagnosis.dry import difference
from hookrun.errors import BadInput
from hookrun.runner.batch_result import BatchResult
from hookrun.runner.edits import Edit
from hookrun.runner.engine import Engine
from hookrun.tensors import trees


@dataclass(frozen=True)
class EditPlan:
    """How the edits of a pass are run."""

    edits: Sequence[Edit] = ()
    wanted: Wanted = field(default_factory=dict)  # what is recorded of the edited model
    sources: Wanted = field(default_factory=dict)  # and of the partners
    means: Sequence[Key] = ()  # the tensors whose mean over the dataset is needed
    replayed: TileAxes = field(default_factory=dict)  # the layers that may be answered from the unedited pass
    touched: frozenset[str] = frozenset()  # the layers that an edit or a lens changes
    aliased: frozenset[str] = frozenset()  # the layers whose output is edited in place, as the model holds it twice

    def base_taps(self, engine: Engine) -> list[Tap]:
        """For the unedited pass of a batch."""
        if not (self.replayed and engine.strategy.shortcuts):
            return []
        # On a GPU, finding the rows that changed would stall the queue for longer than it saves.
        compares_rows = engine.placement.device.type == "cpu" and not engine.strategy.half
        return [Memory({*self.replayed, *self.touched}, keeps_products=compares_rows)]


def plan_aliases(engine: Engine, plan: EditPlan, plain: Sequence[BatchResult]) -> EditPlan:
    """An edit hands on a copy, which must leave the model as it is when it holds the same values."""
    diagnosis, repairs = engine.diagnosis, engine.strategy.repairs
    sites = {site for edit in plan.edits if not edit.estimate for site in edit.sites() if site[1] != "heads"}

    def disturbs(tried: Iterable[tuple[str, str]], aliased: Iterable[str] = (), *taps: Tap) -> bool:
        keys = (key for site in tried for key in diagnosis.keys(*site) if diagnosis.tensors[key].is_float)
        strategy = replace(engine.strategy, repairs=replace(repairs, copy_saved=True))
        copying = Replace(dict.fromkeys(keys, lambda own: own.data.clone()), repairs_with(repairs, aliased))
        [ours, *_] = engine.run(engine.first_samples, strategy, taps=[*taps, copying])
        tensors = (
            (rows.tensor, ours.tensors.get(key, rows).tensor)
            for key, rows in plain[0].tensors.items()
            if key.kind not in GRADIENT_KINDS
        )
        limit = 0.1 if strategy.half else 10 * engine.placement.rounding
        return any(difference(*pair) > limit for pair in (*outcomes(ours, plain[0]), *tensors))

    stashes = Stashes({layer for layer, kind in sites if kind == "activation"})
    if not sites or not disturbs(sites, (), stashes):
        return replace(plan, aliased=frozenset(stashes.layers))
    aliased = frozenset(layer for layer, kind in sites if layer in stashes.layers or disturbs([(layer, kind)]))
    if disturbs(sites, aliased):
        raise BadInput(
            f"The model writes through the tensors of {some(sorted(aliased)) or 'the edited layers'} to others, which "
            "an edit would undo. Edit the output of the layer before."
        )
    return replace(plan, aliased=aliased)


def repairs_with(repairs: Repairs, aliased: Iterable[str]) -> Repairs:
    return replace(repairs, aliased=repairs.aliased.union(aliased))


def plan_replay(engine: Engine, plan: EditPlan) -> EditPlan:
    """Find the layers around the edited ones that are pure, and try replaying them on the examples."""
    batching, model, examples = engine.diagnosis.batching, engine.layers, engine.setup.examples
    is_continued = any(target.readout.is_continued for target in engine.diagnosis.targets)
    if not plan.touched or batching.keeps_state or batching.random or is_continued:
        return plan
    if engine.setup.config.modes.fast_path != "auto" or engine.strategy.repairs.keep_graph:
        return plan
    around = {above for layer in plan.touched for above in model.ancestors(layer)}
    near = {name for name, module in model.by_name.items() if {*model.ancestors(name)[:1]} & around}
    near = {name for name in near if model.name_of(model[name]) == name}
    # The hooks within a replayed layer would not run, and the model may read what they keep.
    hooked = (entry.hook.owner for entry in installed_hooks(model) if entry.hook.scope == "module")
    unfit = {above for layer in hooked for above in model.ancestors(layer)}
    strategy, tiles = replace(engine.strategy, shortcuts=False), may_tile(engine)
    samples = examples[:2] if tiles else engine.first_samples
    with suppress(Exception):  # whatever goes wrong, the edits run without replay
        once, twice = Memory(near | plan.touched), Memory(near | plan.touched)
        [plain, *_] = engine.run(samples, strategy, taps=[once], wanted={})
        [tiled, *_] = engine.run([*samples, *samples], strategy, taps=[twice], wanted={}) if tiles else [plain]
        axes = {k: found for k, found in _tile_axes(once, twice if tiles else once).items() if k not in unfit}
        order = [layer for layer, _ in engine.diagnosis.returned if layer in plan.touched]
        for last in {order[len(order) // 2], order[-1]}:
            replay = Replay(once, axes, 1 + tiles, [last], [last], [last])
            [again, *_] = engine.run([*samples] * (1 + tiles), strategy, tiled.predicted, [replay], wanted={})
            if any(difference(*pair) > engine.placement.rounding for pair in outcomes(again, tiled)):
                return plan
        return replace(plan, replayed=axes)
    return plan


def may_tile(engine: Engine) -> bool:
    batching = engine.diagnosis.batching
    return engine.strategy.batch_limit > 1 and not (batching.coupled or batching.random or batching.may_reorder)


def outcomes(ours: BatchResult, theirs: BatchResult) -> Iterator[tuple[Tensor, Tensor]]:
    for one, other in ((ours.scores, theirs.scores), (ours.target, theirs.target)):
        if one is not None and other is not None:
            yield one, other


def _tile_axes(once: Memory, twice: Memory) -> TileAxes:
    """The layers whose output for two copies of a batch is two copies of their output, with the axis of each tensor."""
    axes: dict[str, dict[str, int | None]] = {}
    unfit = set()
    for (layer, number), kept in once.outputs.items():
        doubled = trees.leaves(twice.outputs[layer, number].output) if (layer, number) in twice.outputs else {}
        for path, tensor in trees.leaves(kept.output).items():
            other = doubled.get(path, torch.empty(0))
            grown = [
                axis for axis, sizes in enumerate(zip(tensor.shape, other.shape, strict=False)) if len({*sizes}) > 1
            ]
            axis = grown[0] if grown else None
            fits = difference(tensor if axis is None else torch.cat([tensor] * 2, axis), other) < 1e-3
            if not fits or axes.setdefault(layer, {}).setdefault(path, axis) != axis:
                unfit.add(layer)
    return {layer: found for layer, found in axes.items() if layer not in unfit}
