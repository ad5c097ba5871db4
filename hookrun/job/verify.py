"""`hookrun verify`: is the file whole, and does its config still give its tensors?"""

from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path

import numpy as np

from hookrun.common.causes import causes_in
from hookrun.common.messages import log, some
from hookrun.common.records import Column, Key, RunIndex, RunRecord
from hookrun.common.schema import Run
from hookrun.common.targets import is_function
from hookrun.common.verdicts import site_name
from hookrun.errors import BadInput
from hookrun.job.fingerprint import changed_samples, stored_positions, stored_samples, with_its_weights
from hookrun.job.progress import progress_bar
from hookrun.job.recheck import reference_chunks, row_gap, summary_differs, tolerance
from hookrun.runner.plan import Pass, make_plan
from hookrun.runner.provenance import versions
from hookrun.runner.setup import Supplied
from hookrun.store import Array, NotStored, Results, RunResults, open_results
from hookrun.store.disk import to_json
from hookrun.store.summaries import Summary, is_summarised

_SAMPLED_ROWS = 8


@dataclass
class Verification:
    checked: str = ""
    differences: list[str] = field(default_factory=list)


def verify(path: Path, compose: Callable[[str], Run], *, everything: bool) -> Verification:
    with open_results(path) as results:
        differences = list(_damage(results))
        try:
            runs = [_as_it_ran(compose(stored.config), stored) for stored in results.runs]
            plan = make_plan(runs, Supplied(), keep_models=True)
        except BadInput as error:
            if differences:
                return Verification(f"Checked the checksums, but recomputed nothing. {error}", differences)
            raise BadInput(f"Every checksum holds, but nothing can be recomputed. {error}") from error
        for _, failure in plan.failures:
            raise failure
        comparisons = [_Comparison(planned, results) for planned in plan.passes]
        for comparison in comparisons:
            differences += comparison.differences(everything, damaged=bool(differences))
    rows, unrepeatable = sum(each.rows for each in comparisons), sum(each.unrepeatable for each in comparisons)
    checked = f"Checked every checksum, the weights and the samples, and recomputed {rows:,} samples' tensors."
    if unrepeatable:
        checked += f" {unrepeatable} tensors depend on their batch or on chance, and were not compared."
    return Verification(checked, list(dict.fromkeys(differences)))


def _damage(results: Results) -> Iterator[str]:
    damaged: dict[str, list[int]] = {}
    for dataset, row in results.damaged_rows():
        damaged.setdefault(dataset, []).append(row)
    for dataset, rows in damaged.items():
        yield f"The file was changed or damaged: {dataset} fails its checksum in row {some(rows, 3)}."


def _as_it_ran(run: Run, stored: RunResults) -> Run:
    config, provenance = run.config, stored.provenance
    stand_ins = {
        "model": ("model.factory=file.py:fn", config.model.factory or config.model.name),
        "dataset": ("dataset.path=", config.dataset.path or config.dataset.factory),
        "target": ("target=file.py:fn", is_function(config.target)),
    }
    for name in provenance.get("supplied", ()):
        if name in stand_ins and not stand_ins[name][1]:
            raise BadInput(f"The {name} was a Python object given to hookrun.run. Name it with {stand_ins[name][0]}.")
    return replace(run, index=stored.index, config=with_its_weights(config, stored))


class _Comparison:
    """One pass, built again, beside the runs that it made."""

    def __init__(self, planned: Pass, results: Results) -> None:
        self._pass, self._config = planned, planned.setup.config
        self._runs = {record.index: results.runs[record.index] for record in planned.record.runs}
        self._index, self._stored = RunIndex(planned.record.runs), results.runs[planned.runs[0].index]
        self._chancy = {
            (stored.index, row.layer, row.kind)
            for stored in self._runs.values()
            for row in stored.rows
            if any(cause.unrepeatable for cause in causes_in(row.cause))
        }
        self.rows, self.unrepeatable = 0, len(self._chancy)

    def differences(self, everything: bool, damaged: bool) -> list[str]:
        found = []
        if self._pass.setup.weights_digest != self._stored.provenance.get("weights_sha256"):
            found.append("The weights differ from those that made the file: their hash is another.")
        changed = dict(changed_samples(self._pass.setup.samples, stored_samples(self._stored)))
        positions = stored_positions(self._stored)
        about_data = list(self._about_data(len(positions), [name for name, _, _ in changed.values()]))
        rows = [row for row, index in enumerate(positions) if index not in changed]
        if not everything and len(rows) > _SAMPLED_ROWS:
            rows = [rows[position] for position in np.linspace(0, len(rows) - 1, _SAMPLED_ROWS).round().astype(int)]
        off = list(self._recompute({positions[row]: row for row in rows}))
        reason = "other weights" if found else "the change to the file" if damaged else self._other_reason()
        found += about_data + [f"{text} The likely reason: {reason}." for text in off[:5]]
        return [*found, f"{len(off) - 5} more tensors differ."] if off[5:] else found

    def _about_data(self, rows: int, changed: list[str]) -> Iterator[str]:
        if (now := len(self._pass.setup.samples)) != (then := rows + len(self._stored.unreadable)):
            yield f"The data differs: it has {now:,} samples, and had {then:,}."
        if changed:
            yield f"The data differs: the sample {some(map(repr, changed), 3)} was changed, moved or removed."

    def _recompute(self, row_of: dict[int, int]) -> Iterator[str]:
        """`row_of` gives the file's row for each position in the dataset that is to be compared."""
        errors: dict[str, list[tuple[int, float, float, float]]] = {}
        counterparts = cache(self._counterparts)
        summaries: dict[Key, Summary] = {}
        with (
            closing(reference_chunks(self._pass, list(row_of))) as computed,
            progress_bar("Verifying", len(row_of)) as bar,
        ):
            for chunk in (fetch() for fetch in computed):
                rows = [row_of[index] for index in chunk.indices]
                for key, column in chunk.columns.items():
                    if is_summarised(key):
                        summaries[key] = Summary.of(column, rows).merged(summaries.get(key))
                        continue
                    limit = tolerance(key, self._config.precision)
                    for label, array in counterparts(key, column.values.dtype.kind == "f"):
                        found = ((row, *_gap(column, place, array, row), limit) for place, row in enumerate(rows))
                        errors.setdefault(label, []).extend(found)
                self.rows += len(chunk.indices)
                bar.update(len(chunk.indices))
        self._pass.setup.release()
        yield from self._summaries_off(summaries)
        for label, gaps in errors.items():
            # A row that is nearly zero is judged by the size of the others, and a metric or a target by 1.
            floor = 1.0 if label.split("/")[2] in ("metrics", "samples") else 0.1 * max(norm for _, _, norm, _ in gaps)
            off = {
                row: gap / max(norm, floor, 1e-300) for row, gap, norm, limit in gaps if gap > limit * max(norm, floor)
            }
            if off:
                size = (
                    "is missing or of another shape"
                    if np.inf in off.values()
                    else f"is off by {max(off.values()):.2g} of its norm"
                )
                yield f"{label} {size}, in row {some(off, 3)}."

    def _summaries_off(self, summaries: dict[Key, Summary]) -> Iterator[str]:
        is_whole = self.rows == len(self._stored.samples.id)
        if summaries and not is_whole:
            log.info("Of the stats, a few samples can test only the maxima. --all recomputes them in full.")
        for key, summary in summaries.items():
            limit = tolerance(key, self._config.precision)
            for name, ours in summary.finished().items():
                for label, array in self._counterparts(key, True, f"/{name}"):
                    if array is None or summary_differs(name, ours, array[:], is_whole, limit):
                        yield f"{label} is not what the samples give."

    def _counterparts(self, key: Key, is_float: bool, part: str = "") -> list[tuple[str, Array | None]]:
        """Where the runs keep this array, once for those that share it. None where one should, and does not."""
        batching = self._pass.diagnosis.batching
        is_result = key.group == "samples" and is_float and not (batching.random or batching.coupled)
        if key.group not in ("layers", "attributions", "metrics") and not is_result:
            return []
        found: dict[int | None, tuple[str, Array | None]] = {}
        for record in self._index.wanting(key):
            stored = self._runs[record.index]
            for site in self._sites(key, record, stored):
                name = f"{site}/{key.name}{part}" if site else key.name
                try:
                    array = stored[site][key.name + part] if key.group == "layers" else getattr(stored, key.group)[name]
                except NotStored:
                    array = None
                is_newer = is_result and array is None  # a column that the file's hookrun did not store
                if not is_newer and (stored.index, site, key.kind) not in self._chancy:
                    label = f"runs/{stored.index}/{key.group}/{name}"
                    found.setdefault(None if array is None else array.address, (label, array))
        return list(found.values())

    def _sites(self, key: Key, record: RunRecord, stored: RunResults) -> list[str]:
        names = [name for name, layer in record.layers.items() if layer == key.layer]
        return [site_name(name, key.call, 1 if name in stored and not key.call else 2) for name in names] or [""]

    def _other_reason(self) -> str:
        then, now = self._stored.provenance, self._pass.record.runs[0].provenance
        for key in ("factory_sha256", "preprocess_factory_sha256", "preprocessing"):
            if to_json(then.get("model", {}).get(key)) != to_json(now["model"].get(key)):
                return "the preprocessing differs" if "preprocess" in key else "the model's own file was edited"
        if then.get("target_sha256") != now["target_sha256"]:
            return "the target function's file was edited"
        before = then.get("versions", {})
        moved = [f"{name} {before[name]} is now {v}" for name, v in versions().items() if before.get(name, v) != v]
        if moved:
            return f"other versions ({', '.join(moved)})"
        if then.get("device") != now["device"]:
            return f"another device ({then.get('device')} then, {now['device']} now)"
        return (
            "the file was edited along with its checksums, or a key was overridden, or the model is not deterministic"
        )


def _gap(column: Column, place: int, array: Array | None, row: int) -> tuple[float, float]:
    """`row_gap` between the sample at `place` in its chunk, and at `row` in the file."""
    if array is None:
        return np.inf, 1.0
    if array.starts is None:
        return row_gap(column.values[place], array[row])
    return row_gap(column.row(place), array[array.starts[row] : array.starts[row + 1]])
