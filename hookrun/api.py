"""`hookrun.run`: the command line's run, from Python."""

import os
from collections.abc import Mapping
from typing import Any

from torch import nn

from hookrun.capturing.layers import Layers
from hookrun.config import runs_from_keys
from hookrun.errors import BadInput, SkippedUnderStrict
from hookrun.job import run_job
from hookrun.runner.bench import Supplied
from hookrun.store import Results, open_results


def run(model: Any = None, dataset: Any = None, **keys: Any) -> Results:
    """Record a model's tensors over a dataset, and return the results file, opened.

    `model` is a module, a name or a dict of the `model` keys. `dataset` is a path, a tensor, an array, a dict of
    them, a `Dataset`, a `DataLoader`, a kind's name or a dict of the `dataset` keys. `target` may be a function.
    The other keys are the command line's, with groups as dicts. The model is left as it was.
    """
    supplied = Supplied()
    if isinstance(model, nn.Module):
        if "layers" in keys:
            keys["layers"] = Layers(model).as_patterns(keys["layers"])
        supplied.model, model = model, "custom"
    elif not isinstance(model, str | Mapping | None):
        raise BadInput(f"The model must be an nn.Module or a name, not a {type(model).__name__}.")
    if callable(keys.get("target")):
        supplied.target = keys.pop("target")
    if isinstance(dataset, os.PathLike) or (isinstance(dataset, str) and dataset not in ("samples", "synthetic")):
        dataset = {"path": dataset}
    elif not isinstance(dataset, str | None) and not _is_config(dataset):
        supplied.dataset, dataset = dataset, None
    request = runs_from_keys({"model": model, "dataset": dataset, **keys})
    path = run_job([request], command="", supplied=supplied)
    if path is None:
        raise BadInput("shard= leaves the file to the last shard, so there is none to return. Use the command line.")
    results = open_results(path)
    if request.config.strict and (skipped := [row for row in results.rows if row.fails_strict]):
        results.close()
        raise SkippedUnderStrict(
            f"strict=True, and {path} lacks {len(skipped)} of the tensors asked for. {skipped[0].why_skipped}"
        )
    return results


def _is_config(dataset: Any) -> bool:
    return isinstance(dataset, Mapping) and not any(hasattr(value, "shape") for value in dataset.values())
