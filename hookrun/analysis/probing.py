"""`hookrun.probe`: how well a linear model reads a label from each layer."""

import math
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple, TypedDict

import numpy as np
from numpy.typing import NDArray

from hookrun.analysis.columns import SampleTable
from hookrun.analysis.features import Features, Rows, Source, Unusable, layer_features, opened
from hookrun.common.conditions import Classes, as_number
from hookrun.common.messages import count, log, some
from hookrun.errors import BadInput
from hookrun.store import RunResults, resolved_keys

FOLDS = 5
FITTED_BYTES = 256 << 20  # of one fold's training features; scikit-learn makes a few copies
_MOST_NUMBERED_CLASSES = 20


class Probe(TypedDict):
    layer: str
    score: float
    error: float
    chance: float


class _Problem(NamedTuple):
    """What is to be predicted, for the samples that have a label."""

    rows: Rows
    labels: NDArray[Any]  # class indices, or floats
    groups: Rows
    folds: list[tuple[Rows, Rows]]  # the places in `rows` to train on, and to test on

    @property
    def has_classes(self) -> bool:
        return self.labels.dtype.kind != "f"

    @property
    def chance(self) -> float:
        """The score of always answering the commonest class, or the mean."""
        return float(np.bincount(self.labels).max() / len(self.labels)) if self.has_classes else 0.0


def probe(
    results: Source,
    label: str = "label",
    group: str | None = None,
    *,
    task: str = "auto",
    layers: str | Sequence[str] | None = None,
    tensor: str | None = None,
    reduce: str = "auto",
) -> list[Probe]:
    """Fit a linear probe to each layer, and score it on held-out samples, in five folds.

    Args:
        results: A results file's path, an open file, or one of its runs.
        label: The column of `samples` to predict.
        group: A column whose equal values stay on one side of each split, as equal samples and a text's windows do.
        task: `classes` (logistic regression, scored by accuracy) or `numbers` (ridge regression, scored by R²).
            By default, text and up to 20 distinct whole numbers are classes.
        layers: Patterns, to keep only the layers that match.
        tensor: Which of each layer's tensors. By default, `activation`.
        reduce: `mean` averages each sample's tensor over its positions, and `none` flattens it. By default it is
            averaged, unless the run had a `reduce` of its own.

    Returns:
        A dict for each layer: its name under `layer`, its `score`, that score's standard `error`, and `chance`.
        The score is NaN for a layer that has none, which is logged with the reason.

    Raises:
        BadInput: The file cannot be read, a column is missing, or the samples are too few to be split.
    """
    if task not in ("auto", "classes", "numbers"):
        raise BadInput(f"--task must be classes or numbers, not {task!r}.")
    problems: dict[object, _Problem] = {}
    probes = []
    with opened(results) as runs:
        for features in layer_features(runs, layers, tensor, reduce):
            samples = features.run.samples
            shared = tuple(samples[name].address for name in ("id", label, group) if name and name in samples)
            key = shared if label in samples else features.run
            if key not in problems:
                problems[key] = _pose(features.run, label, group, task)
            try:
                score, error = _scored(problems[key], _held_out(features, problems[key]))
            except Unusable as reason:
                log.warning("%s has no score: %s.", features.name, reason)
                score = error = math.nan
            probes.append(Probe(layer=features.name, score=score, error=error, chance=problems[key].chance))
    if all(math.isnan(each["score"]) for each in probes):
        raise BadInput("No layer can be probed.")
    return probes


def _pose(run: RunResults, label: str, group: str | None, task: str) -> _Problem:
    columns = SampleTable(run)
    if label == "label" and label not in columns:
        raise BadInput(
            "The samples have no labels. Record a dataset that has some, or choose a column with --label: "
            f"{some(columns, 20)}."
        )
    rows, labels = _labels(columns.named(label, "--label"), label, task)
    if len(rows) < columns.rows:
        log.warning("%s have no %s, and are left out.", count(columns.rows - len(rows), "sample"), label)
    if len(np.unique(labels)) < 2:
        raise BadInput(f"A probe needs samples that differ in {label}, and these do not.")
    ties = [columns["digest"], *([] if group is None else [_group_names(columns, group, rows)])]
    if resolved_keys(run).get("dataset.window") and "document" in columns:  # its windows overlap, and share its label
        ties.append(columns["document"])
    groups = _connected([np.asarray(tie)[rows] for tie in ties])
    problem = _Problem(rows, labels, groups, [])
    if problem.has_classes:
        spread = np.bincount(np.unique([labels, groups], axis=1)[0])  # over how many groups each class lies
        unit = "sample" if group is None else group
        if (spread > 1).sum() < 2:
            raise BadInput(
                f"A probe needs two classes that each have more than one {unit}, to learn from one and be tested on "
                f"another. {label} has {count(len(spread), 'class')} in {count(len(rows), 'sample')}."
            )
        if lone := int((spread == 1).sum()):
            log.warning("%d of %d classes have one %s only, and cannot be predicted.", lone, len(spread), unit)
    elif groups.max() < 2:
        raise BadInput(f"A probe of numbers needs three distinct {'samples' if group is None else 'groups'} or more.")
    problem = problem._replace(folds=_folds(problem))
    what = f"Accuracy on {count(labels.max() + 1, 'class')}" if problem.has_classes else "R² on the numbers"
    log.info("%s of %s, for %s in %d folds.", what, label, count(len(rows), "sample"), len(problem.folds))
    return problem


def _labels(column: Any, name: str, task: str) -> tuple[Rows, NDArray[Any]]:
    """The rows that have a label, and their labels."""
    values = np.asarray(column.indices if isinstance(column, Classes) else column)
    numbers = [as_number(value) for value in values.tolist()]
    if None in numbers:
        if task == "numbers":
            raise BadInput(f"--task numbers does not fit {name}, which holds {values[numbers.index(None)]!r:.60}.")
        rows = np.flatnonzero([bool(value.strip()) for value in values])
        return rows, np.unique(values[rows], return_inverse=True)[1]
    floats = np.array(numbers, np.float64)
    rows = np.flatnonzero(floats >= 0 if isinstance(column, Classes) else np.isfinite(floats))
    distinct, indices = np.unique(floats[rows], return_inverse=True)
    are_few = len(distinct) <= min(_MOST_NUMBERED_CLASSES, len(rows) // 2) and not (distinct % 1).any()
    has_classes = task == "classes" or (task == "auto" and (isinstance(column, Classes) or are_few))
    return rows, indices if has_classes else floats[rows]


def _group_names(columns: SampleTable, group: str, rows: Rows) -> NDArray[Any]:
    column = columns.named(group, "--group")
    values = np.asarray(column.as_names() if isinstance(column, Classes) else column)
    for row in rows[(values[rows] != values[rows]) | (values[rows].astype(object) == "")][:1]:
        raise BadInput(f"The sample {columns['id'][row]!r} has no {group}, so it cannot be kept with its group.")
    return values


def _connected(ties: Sequence[NDArray[Any]]) -> Rows:
    """A group's number for each sample. Those that share a value in any of the `ties` are in one group."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    samples = len(ties[0])
    firsts = [first[places] for _, first, places in (np.unique(tie, True, True) for tie in ties)]
    links = np.tile(np.arange(samples), len(ties)), np.concatenate(firsts)
    graph = coo_array((np.ones(len(links[0]), bool), links), (samples, samples))
    return np.asarray(connected_components(graph, directed=False)[1], np.int64)


def _folds(problem: _Problem) -> list[tuple[Rows, Rows]]:
    from sklearn.model_selection import GroupKFold, StratifiedGroupKFold, StratifiedKFold

    labels, groups = problem.labels, problem.groups
    kind, most = GroupKFold, groups.max() + 1
    if problem.has_classes:
        kind = StratifiedKFold if most == len(labels) else StratifiedGroupKFold
        most = min(most, np.bincount(labels).max())
    with warnings.catch_warnings(action="ignore"):  # of classes with fewer samples than there are folds
        splits = kind(min(FOLDS, int(most)), shuffle=True, random_state=0).split(labels, labels, groups)
        return [(train, test) for train, test in splits if len(test)]


def _held_out(features: Features, problem: _Problem) -> NDArray[Any]:
    """Each sample's label, as predicted by the probe that has not seen it."""
    most = FITTED_BYTES // (8 * max(features.width, 1))
    kept = features.read(problem.rows) if len(problem.rows) <= most else None

    def read(places: Rows) -> NDArray[Any]:
        return features.read(problem.rows[places]) if kept is None else kept[places]

    if most < min(len(problem.rows), 20):
        raise Unusable(f"its {features.width:,} features are too many; use --reduce mean")
    if any(len(train) > most for train, _ in problem.folds):
        log.warning("To fit in memory, each probe of %s learns from %s random samples.", features.name, f"{most:,}")
    predicted = np.empty_like(problem.labels)
    for train, test in problem.folds:
        train = np.sort(np.random.default_rng(0).permutation(train)[:most])
        fitted = _fit(read(train), problem.labels[train], problem.has_classes)
        for block in features.blocks(len(test)):
            predicted[test[block]] = fitted.predict(read(test[block]))
    return predicted


def _fit(features: NDArray[Any], labels: NDArray[Any], has_classes: bool) -> Any:
    """The scaler is part of the probe, and so sees the training samples alone."""
    from sklearn.dummy import DummyClassifier, DummyRegressor
    from sklearn.linear_model import LogisticRegression, RidgeCV
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    if len(np.unique(labels)) < 2:
        return (DummyClassifier() if has_classes else DummyRegressor()).fit(features, labels)
    model = LogisticRegression(max_iter=1000) if has_classes else RidgeCV(np.logspace(-2, 6, 9))
    with warnings.catch_warnings(action="ignore"):  # a fit that stops early is still scored fairly
        return make_pipeline(StandardScaler(), model).fit(features, labels)


def _scored(problem: _Problem, predicted: NDArray[Any]) -> tuple[float, float]:
    """One minus the ratio of two sums, with its standard error over the groups."""
    labels = problem.labels
    if problem.has_classes:
        losses, scales = (predicted != labels).astype(np.float64), np.ones(len(labels))
    else:
        losses, scales = (predicted - labels) ** 2, (labels - labels.mean()) ** 2
    ratio = losses.sum() / scales.sum()
    shares = np.bincount(problem.groups, losses - ratio * scales) / scales.sum()
    return float(1 - ratio), math.sqrt((shares**2).sum() * len(shares) / (len(shares) - 1))
