"""The grid of a picture's tokens, where its size is one that the dry runs' grid does not scale to."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from hookrun.capturing.forward import forward
from hookrun.capturing.taps import Recorder, as_wanted
from hookrun.common.records import Key
from hookrun.diagnosis.arranging import regridded
from hookrun.diagnosis.places import PlaceTrace, picture_sides
from hookrun.runner.batch_result import BatchResult
from hookrun.runner.engine import Engine
from hookrun.tensors.axes import Axes, SampleTensor


def on_their_grids(keys: Sequence[Key], result: BatchResult, engine: Engine) -> list[SampleTensor] | None:
    """The batch's tensors. None if one had a grid in the dry runs, and has none that can be found now."""
    layouts = {key: layout for key in keys if (layout := engine.diagnosis.layout(key))}
    lost = tuple(key for key, layout in layouts.items() if layout.axes.grid and not result.tensors[key].axes.grid)
    question = _find_grids, lost, result.batch.shapes
    found = engine.setup.once(question, partial(_find_grids, lost, result, engine)) if lost else {}
    if len(found) < len(lost):
        return None
    return [replace(result.tensors[key], axes=found.get(key, result.tensors[key].axes)) for key in keys]


def _find_grids(keys: Sequence[Key], result: BatchResult, engine: Engine) -> dict[Key, Axes]:
    """From one more pass, which takes the pixels' coordinates along."""
    batch, repairs, trace = engine.rebuilt(result.batch), engine.strategy.repairs, PlaceTrace()
    recorder = Recorder(as_wanted((key.layer, key.kind) for key in keys), repairs)
    trace.start(batch, picture_sides(engine.setup.dry.inputs, engine.diagnosis.model.volume))
    with engine.running(batch, graph=False):
        forward(engine.layers, batch, [repairs, trace, recorder])
    found = {}
    for key in recorder.values.keys() & keys:
        tensor, layout = recorder.values[key].tensor, engine.diagnosis.tensors[key].layout
        places = tuple(layout.split(each.expand(tensor.shape), len(batch))[0] for each in trace.of(tensor) or ())
        if places and (axes := regridded(layout.axes, places[0].shape, places, trace)):
            found[key] = axes
    return found
