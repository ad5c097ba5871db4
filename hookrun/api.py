"""`hookrun.run`: the command line's run, from Python."""

import os
from collections.abc import Iterable, Mapping
from typing import Any

from torch import nn

from hookrun.capturing.layers import Layers
from hookrun.config import runs_from_keys, sweep_from_keys
from hookrun.config.grid import LAYER_KEYS
from hookrun.errors import BadInput, SkippedUnderStrict
from hookrun.job import run_job
from hookrun.runner.setup import Supplied
from hookrun.store import Results, open_results


def run(model: Any = None, dataset: Any = None, *, sweep: Mapping[str, Any] | None = None, **keys: Any) -> Results:
    """Record a model's tensors over a dataset into a results file. The model is left as it was.

    Args:
        model: An `nn.Module`, a name such as `"resnet18"`, or a dict of the `model` keys, such as
            `{"factory": "my_model.py:build", "checkpoint": "weights.pt"}`. By default, `deit_tiny`.
        dataset: A path, a tensor or an array, a dict of them, a `Dataset`, a `DataLoader`, `"samples"`, `"synthetic"`,
            or a dict of the `dataset` keys. By default, samples that suit the model.
        sweep: What `-m` does: a run for each combination of these keys' values, as in `{"edit.head": range(12)}`.
            Text in place of a list is read as on the command line: `{"layers": "glob(blocks.*)"}`.
        **keys: The command line's other keys (see `hookrun --help`), with groups as dicts: `layers=["layer4"]`,
            `modes={"eval": False}`, `output="a.h5"`. `layers` may also hold the model's own modules, and `target` may
            be a function `fn(output, batch)` that gives one number for each sample.

    Returns:
        The results file, opened as by `hookrun.open`.

    Raises:
        BadInput: A key, the model or the data is wrong, or `output` is another job's file.
        RunFailed: The disk, the memory or the model gave out. Finished work is kept.
        SkippedUnderStrict: A tensor was skipped under `strict=True`. The file is written.
    """
    if not isinstance(sweep, Mapping | None):
        raise BadInput(
            f"sweep must be a dict of keys with their values, such as {{'seed': [0, 1]}}, not {sweep!r:.80}."
        )
    supplied, sweep = Supplied(), dict(sweep or {})
    if isinstance(model, nn.Module):
        if "layers" in keys:
            keys["layers"] = Layers(model).as_patterns(keys["layers"])
        for key in sweep.keys() & LAYER_KEYS:
            if isinstance(sweep[key], Iterable) and not isinstance(sweep[key], str):
                sweep[key] = Layers(model).as_patterns(list(sweep[key]))
        supplied.model, model = model, "custom"
    elif isinstance(model, Mapping) and model.get("factory"):
        keys, model = {f"model.{key}": value for key, value in model.items()} | keys, "custom"
    elif not isinstance(model, str | Mapping | None):
        raise BadInput(
            f"The model must be an nn.Module, a name or a dict of the model keys, not a {type(model).__name__}."
        )
    if callable(keys.get("target")):
        supplied.target = keys.pop("target")
    if isinstance(dataset, os.PathLike) or (isinstance(dataset, str) and dataset not in ("samples", "synthetic")):
        dataset = {"path": dataset}
    elif not isinstance(dataset, str | None) and not _is_config(dataset):
        supplied.dataset, dataset = dataset, None
    for key in sweep:
        if key in ("model", "dataset", "target") and getattr(supplied, key) is not None:
            raise BadInput(f"The {key} is your own object, so sweep cannot choose it. Leave out one of the two.")
    keys = {"model": model, "dataset": dataset, **keys}
    runs = sweep_from_keys(keys, sweep, supplied.model) if sweep else [runs_from_keys(keys)]
    path = run_job(runs, command="", supplied=supplied)
    if path is None:
        raise BadInput("shard= leaves the file to the last shard, so there is none to return. Use the command line.")
    results = open_results(path)
    if skipped := [row for row in results.rows if row.fails_strict and runs[row.run].config.strict]:
        results.close()
        raise SkippedUnderStrict(
            f"strict=True, and {path} lacks {len(skipped)} of the tensors asked for. {skipped[0].why_skipped}"
        )
    return results


def _is_config(dataset: Any) -> bool:
    return isinstance(dataset, Mapping) and not any(hasattr(value, "shape") for value in dataset.values())
