"""The report's rows grouped by cause, and a results file or a model's layers as lines for the terminal."""

import sys
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

from hookrun.common.messages import RunLabels, count, printable, some, table, wrap
from hookrun.common.verdicts import ReportRow
from hookrun.report.effects import edit_effects, effect_lines
from hookrun.report.estimates import Columns
from hookrun.store import Array, Results, RunResults

MOST_ROWS = 40
_MOST_RUNS = 12
_MOST_FIXES = 3
_FIRED_NOTES = {"repaired": "repaired", "warning": "with a warning"}
_OUTCOMES = ("skipped", "partial", "warning", "repaired", "fired")


@dataclass
class CauseGroup:
    """The rows that share an outcome and a cause."""

    outcome: str
    cause: str
    rows: list[ReportRow] = field(default_factory=list)

    @property
    def fixes(self) -> dict[str, list[ReportRow]]:
        fixes: dict[str, list[ReportRow]] = {}
        for row in self.rows:
            if row.fix:
                fixes.setdefault(row.fix, []).append(row)
        return fixes


def by_cause(rows: Iterable[ReportRow]) -> list[CauseGroup]:
    """The gravest outcomes first, and among them the commonest causes."""
    groups: dict[tuple[str, str], CauseGroup] = {}
    for row in rows:
        key = (row.outcome, row.cause)
        groups.setdefault(key, CauseGroup(*key)).rows.append(row)
    rank = {name: place for place, name in enumerate(_OUTCOMES)}
    return sorted(groups.values(), key=lambda group: (rank.get(group.outcome, -1), -len(group.rows)))


def untrained_models(runs: Iterable[RunResults]) -> list[str]:
    """The names of the models that had random weights."""
    models = (run.provenance.get("model") for run in runs)
    return [str(model.get("name")) for model in models if isinstance(model, dict) and model.get("weights") == "random"]


def report_lines(results: Results, *, everything: bool = False) -> Iterator[str]:
    """What fired and what did not, then the accuracy or the effects. Short of `everything`, a long one is summed up."""
    rows, sweep = results.rows, len(results.runs) > 1
    if sweep:
        label = RunLabels(results.runs)
        labels = [(run.index, label(run)) for run in results.runs]
        yield from table(("run", "overrides"), labels if everything else labels[:_MOST_RUNS])
        if not everything and len(labels) > _MOST_RUNS:
            yield f"... and {count(len(labels) - _MOST_RUNS, 'more run')}"
        yield ""
    groups = by_cause(rows)
    if len(rows) > MOST_ROWS and not everything:
        yield from table(
            ("status", "rows", "layers", "cause"),
            (
                (group.rows[0].status, len(group.rows), len({row.layer for row in group.rows}), _causes(group.cause))
                for group in groups
            ),
        )
        yield "Summed up by cause; `hookrun show --all FILE` lists every row."
    elif rows:
        start = 0 if sweep else 1
        cells = ((row.run, row.layer or "-", row.tensor, row.status, _causes(row.cause))[start:] for row in rows)
        yield from table(("run", "layer", "tensor", "status", "cause")[start:], cells)
    for group in groups:
        if group.cause:
            yield from _explain(group, sweep, everything)
    if results.runs and (unreadable := results.runs[0].unreadable):
        yield ""
        names = some(name for name, _ in unreadable.values())
        yield from wrap(f"Left out, as unreadable: {count(len(unreadable), 'sample')} ({names}).")
    yield ""
    if untrained := untrained_models(results.runs):
        yield from wrap(f"RANDOM WEIGHTS in {some(untrained)}: the values say nothing about a trained model.")
    yield from wrap(_totals(rows))
    if effects := edit_effects(results):
        yield ""
        yield from effect_lines(effects, everything=everything)
    else:
        yield from _accuracy_lines(results.runs if everything else results.runs[:MOST_ROWS], len(results.runs))


def _accuracy_lines(runs: Sequence[RunResults], total: int) -> Iterator[str]:
    columns = Columns()
    by_accuracy: dict[str, list[int]] = {}
    for run in runs:
        if accuracy := columns.accuracy(run):
            by_accuracy.setdefault(accuracy.in_words, []).append(run.index)
        elif "label" in run.samples and "stopped_after" in run.provenance:
            words = "unknown, as the pass stops after the last layer asked for (target=predicted runs it to the end)"
            by_accuracy.setdefault(words, []).append(run.index)
    for words, indices in by_accuracy.items():
        which = "" if len(indices) == total else f" of run{'s' * (len(indices) > 1)} {some(indices, 6)}"
        yield from wrap(f"Accuracy{which}: {words}.")


def _causes(cause: str) -> str:
    return cause.replace(",", ", ")


def _totals(rows: Sequence[ReportRow]) -> str:
    statuses, outcomes = Counter(row.status for row in rows), Counter(row.outcome for row in rows)
    notes = [f"{outcomes[name]:,} {words}" for name, words in _FIRED_NOTES.items() if outcomes[name]]
    parts = [f"{statuses['fired']:,} fired" + (f" ({', '.join(notes)})" if notes else "")]
    if statuses["partial"]:
        parts.append(f"{statuses['partial']:,} partial")
    return f"{count(len(rows), 'tensor')}: {', '.join(parts)}, {statuses['skipped']:,} skipped."


def _explain(group: CauseGroup, sweep: bool, everything: bool) -> Iterator[str]:
    rows = group.rows
    where = some(row.tensor for row in rows)
    if layers := some(row.layer for row in rows if row.layer):
        where += f" of {layers}"
    if sweep:
        runs = {row.run: None for row in rows}
        where += f", in run{'s' * (len(runs) > 1)} {some(runs, 6)}"
    yield ""
    yield from wrap(f"{group.outcome.upper()} {_causes(group.cause)}: {where}", "", "    ")
    details = {row.detail: row for row in reversed(rows)}
    for row in reversed(details.values()) if everything else rows[:1]:
        yield from wrap(f"{row.layer or row.tensor}: {row.detail}" if len(details) > 1 else row.detail, "  ")
    fixes = list(group.fixes.items())
    for fix, fixed in fixes if everything else fixes[:_MOST_FIXES]:
        if len(fixes) > 1:
            yield from wrap(f"for {some((row.layer or row.tensor for row in fixed), 2)}:", "  ")
        # Overrides stay on one line, to be copied; only a sentence is wrapped.
        yield from wrap(fix, "  fix: ") if fix.endswith(".") else [f"  fix: {printable(fix)}"]
    if len(fixes) > _MOST_FIXES and not everything:
        yield f"  ... and {len(fixes) - _MOST_FIXES:,} more: `hookrun show --all FILE` lists them."


def stored_arrays(run: RunResults) -> Iterator[tuple[str, Array]]:
    """Each array of a run, by its path below the run."""
    groups = {"samples": run.samples, **{f"layers/{name}": layer for name, layer in run.layers().items()}}
    for path, group in {**groups, "attributions": run.attributions, "metrics": run.metrics}.items():
        for name, array in group.items():
            yield f"{path}/{name}", array


def contents_lines(results: Results, *, everything: bool = False) -> Iterator[str]:
    """A table of each run's arrays."""
    room = sys.maxsize if everything else MOST_ROWS
    for run in results.runs:
        arrays = list(islice(stored_arrays(run), room))
        yield ""
        yield from table((f"runs/{run.index}/", "type", "axes"), (_describe(*entry) for entry in arrays))
        room -= len(arrays)
        if not room:
            yield "... `hookrun show --all FILE` lists every dataset."
            return


def _describe(path: str, array: Array) -> tuple[str, str, str]:
    axes = " ".join(f"{axis}={size}" for axis, size in zip(array.axes, array.shape, strict=True))
    return path, "text" if array.dtype.kind in "OSU" else array.dtype.name, axes


def layers_lines(layers: Sequence[Mapping[str, Any]]) -> Iterator[str]:
    """What `hookrun layers` prints."""

    def shape(layer: Mapping[str, Any]) -> str:
        return "-" if layer["shape"] is None else "x".join(map(str, layer["shape"])) or "scalar"

    def verdict(layer: Mapping[str, Any]) -> str:
        return f"{layer['plain_hook']}: {_causes(layer['cause'])}".removesuffix(": ")

    cells = ((layer["layer"], layer["type"], shape(layer), verdict(layer)) for layer in layers)
    yield from table(("layer", "type", "output", "plain hook"), cells)
    rows = [
        ReportRow(0, layer["layer"], "output", layer["status"], layer["cause"], 0, 0, 0, layer["detail"], layer["fix"])
        for layer in layers
    ]
    # An output that the target does not use loses nothing but a gradient of zero.
    rows = [row._replace(status="fired") if row.status == "skipped" and not row.fails_strict else row for row in rows]
    for group in by_cause(rows):
        if group.cause:
            yield from _explain(group, sweep=False, everything=False)
    failing = [row for row, layer in zip(rows, layers, strict=True) if layer["plain_hook"] != "works"]
    repaired = sum(row.status != "skipped" for row in failing)
    yield ""
    yield from wrap(
        f"{count(len(layers), 'layer')}: a plain hook fails on {len(failing):,}"
        + (f", and hookrun records {repaired:,} of those." if failing else ".")
    )


def hooks_lines(hooks: Sequence[Mapping[str, Any]]) -> Iterator[str]:
    """What `hookrun hooks` prints."""
    if not hooks:
        yield "The model has no hooks."
        return
    cells = (
        (hook["kind"], hook["scope"], hook["owner"] or "-", f"{hook['function']} {_place(hook)}") for hook in hooks
    )
    yield from table(("kind", "scope", "on", "function"), cells)


def _place(hook: Mapping[str, Any]) -> str:
    return f"{hook['file']}:{hook['line']}" if hook["file"] else ""
