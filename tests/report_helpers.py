"""Small results files for the report's tests, written through the store with no model."""

from dataclasses import replace
from itertools import product

import numpy as np
from store_helpers import chunk, pass_record, run_record, sample_key, write_file

from hookrun.common.records import Column, Key

GRID = ("height", "width")
LABELS = np.array([0, 1, 1, 0])
UNEDITED, SOURCE = np.array([3.0, 4.0, 2.0, 3.0]), np.array([1.0, 0.0, 1.9, 1.1])
NOISE = np.array([0.1, -0.1, 0.3, -0.3])


def previews(samples):
    pixels = np.random.default_rng(0).integers(0, 256, (samples, 3, 32, 32), np.uint8)
    return {Key("", 0, "image", "previews"): Column(pixels, ("channel", *GRID))}


def edit_sweep(path, swept, effect, estimate=False):
    """`effect(*values)` is each run's mean effect. A negative one also makes the first prediction wrong."""
    runs, findings = [], {}
    columns = {"label": LABELS, "prediction_unedited": LABELS, "target_unedited": UNEDITED, "target_source": SOURCE}
    columns = {sample_key(name): values for name, values in columns.items()}
    for index, values in enumerate(product(*swept.values())):
        keys, tag = dict(zip(swept, values, strict=True)), f"edit-{index}"
        layer = keys.get("edit.layer", "conv")
        overrides = ("edit=patch", *(f"{key}={value}" for key, value in keys.items()))
        provenance = {"job": {"config": {"edit.estimate": estimate, "target": "logit(answer)"}}}
        runs.append(run_record(index, overrides=overrides, provenance=provenance, layers={layer: layer}))
        runs[-1] = replace(runs[-1], kinds=("edit",), variant=tag)
        change = effect(*values)
        columns[Key("", 0, "target", "samples", tag)] = UNEDITED + change + NOISE
        columns[Key("", 0, "prediction", "samples", tag)] = np.array([int(change < 0), 1, 1, 0])
        columns[Key(layer, 0, "edit", "layers", tag)] = np.ones(4)
    return write_file(path, pass_record(4, runs, findings), [chunk(range(4), columns)])


def layer_file(path, columns, *later, samples=None, provenance=None):
    """One run with every layer and kind in `columns`. `later` are further chunks."""
    first = len(getattr(values := next(iter(columns.values())), "values", values))
    layers = {key.layer: key.layer for key in columns if key.layer}
    run = run_record(layers=layers, kinds=tuple({key.kind for key in columns}), provenance=provenance or {})
    return write_file(path, pass_record(samples or first, [run]), [chunk(range(first), columns), *later])


def scored_maps(path):
    """Three maps of one resolution, of which two are alike, and a finer one that does not add up."""
    rng, columns = np.random.default_rng(0), {}
    random = rng.uniform(0.4, 0.6, 3)
    areas = {"gradcam": [0.10, 0.20, 0.15], "hirescam": [0.13, 0.18, 0.16], "layercam": [0.40, 0.51, 0.44]}
    for method, values in areas.items():
        columns[Key("conv", 0, method)] = Column(rng.uniform(size=(3, 7, 7)), GRID)
        columns[Key("conv", 0, f"{method}.deletion", "metrics")] = np.array(values)
        columns[Key("conv", 0, f"{method}.deletion_random", "metrics")] = random
    maps = rng.normal(size=(3, 32, 32))
    maps += ((np.array([12.94, 10.69, 9.28]) - maps.sum((1, 2))) / 1024)[:, None, None]
    columns[Key("", 0, "integrated_gradients", "attributions")] = Column(maps, GRID)
    metrics = {"completeness_error": [2.94, 0.69, -0.72], "deletion": [0.1, 0.3, 0.0], "deletion_random": [0.2] * 3}
    columns |= {Key("", 0, f"integrated_gradients.{name}", "metrics"): np.array(v) for name, v in metrics.items()}
    return layer_file(path, columns | previews(3))
