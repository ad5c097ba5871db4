"""`hookrun report`: one HTML file that needs no network, no dataset and no hookrun."""

import base64
import hashlib
import json
from collections import Counter
from collections.abc import Iterator, Mapping
from importlib import resources
from pathlib import Path
from typing import Any

import jinja2
from markupsafe import Markup

import hookrun
from hookrun.common.messages import RunLabels, count, printable_lines, some
from hookrun.errors import BadInput
from hookrun.report.charts import effect_charts, lens_charts
from hookrun.report.effects import edit_effects, effect_notes, effect_table, estimate_note
from hookrun.report.estimates import Columns
from hookrun.report.maps import sample_count
from hookrun.report.scores import CURVES, map_scores, verdicts
from hookrun.report.sizes import sizes_by_depth
from hookrun.report.terminal import by_cause, untrained_models
from hookrun.report.units import unit_data
from hookrun.report.viewer import target_name, viewer_data
from hookrun.store import Results
from hookrun.store.disk import replacing

_SIGNATURE = b'<meta name="generator" content="hookrun'
_FOR_PROGRAMS = ("job", "outline", "swept")  # of the provenance
_MOST_RUNS = 500
_MOST_CHARACTERS = 4000
_MOST_PROVENANCE_ROWS = 200


def write_page(results: Results, path: Path, *, overwrite: bool = False) -> None:
    """Write the page. An earlier page of hookrun's is replaced; any other file only if `overwrite`."""
    if path.is_dir() or not path.parent.is_dir():
        raise BadInput(f"Cannot write the page to {path}. Give -o the name of a file, in a folder that exists.")
    if path.exists() and path.samefile(results.path):
        raise BadInput(f"{path} is the results file itself. Name another file with -o.")
    with replacing(path) as draft:
        if path.exists() and not overwrite and not _is_page(path):
            raise BadInput(f"{path} exists, and is not a hookrun page. Name another file with -o, or pass --overwrite.")
        draft.write_text(render_page(results), "utf-8")


def _is_page(path: Path) -> bool:
    with path.open("rb") as file:
        return _SIGNATURE in file.read(1024)


def render_page(results: Results) -> str:
    """The page's HTML."""
    runs, label = results.runs[:_MOST_RUNS], RunLabels(results.runs)
    labels = {run.index: label(run) for run in runs}
    assets = resources.files("hookrun.report") / "assets"
    script = (assets / "page.js").read_text("utf-8")
    loader = jinja2.FunctionLoader(lambda name: (assets / name).read_text("utf-8"))
    environment = jinja2.Environment(
        loader=loader, autoescape=True, finalize=_as_text, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters.update(counted=count, some=some)
    shown_by_template = (
        effect_charts,
        effect_notes,
        effect_table,
        estimate_note,
        provenance_table,
        target_name,
        verdicts,
    )
    environment.globals.update({function.__name__: function for function in shown_by_template})
    models = [model if isinstance(model := run.provenance.get("model"), dict) else {} for run in runs]
    series, layers_left_out = sizes_by_depth(runs)
    columns = Columns()
    return environment.get_template("page.html").render(
        version=hookrun.__version__,
        style=Markup((assets / "page.css").read_text("utf-8")),
        script=Markup(script),
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        results=results,
        models=[model.get("name", results.path.name) for model in models],
        untrained=untrained_models(runs),
        runs=runs,
        labels=labels,
        shared=label.shared,
        samples={run.index: sample_count(run) for run in runs},
        outcomes=Counter(row.outcome for row in results.rows),
        outcomes_by_run={run.index: Counter(row.outcome for row in run.rows) for run in runs},
        groups=by_cause(results.rows),
        viewer=viewer_data(runs, labels),
        series=series,
        layers_left_out=layers_left_out,
        scores=map_scores(runs),
        curves=CURVES,
        accuracies={run.index: found for run in runs if (found := columns.accuracy(run))},
        effects=edit_effects(results),
        lenses=lens_charts(results.runs, label),
        units=unit_data(runs, labels),
    )


def _as_text(value: Any) -> Any:
    """Applied to all that the template prints, before it is escaped."""
    if isinstance(value, Markup) or not isinstance(value, str):
        return value
    return printable_lines(value[:_MOST_CHARACTERS]) + "…" * (len(value) > _MOST_CHARACTERS)


def provenance_table(provenance: Mapping[str, Any]) -> list[tuple[str, str]]:
    """Nested provenance as dotted names, each with its value."""
    shown = {name: value for name, value in provenance.items() if name not in _FOR_PROGRAMS}
    return list(_flatten(shown, ""))[:_MOST_PROVENANCE_ROWS]


def _flatten(values: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, str]]:
    for name, value in values.items():
        if isinstance(value, dict) and value and prefix.count(".") < 3:
            yield from _flatten(value, f"{prefix}{name}.")
        elif value not in (None, {}, []):
            yield f"{prefix}{name}", value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
