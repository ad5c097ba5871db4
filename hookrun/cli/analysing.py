"""The commands that take a results file to a finding. Only a figure's pictures need torch and Hydra."""

import json
import math
import sys
from argparse import Namespace
from collections.abc import Iterator, Sequence
from contextlib import redirect_stdout
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from hookrun.analysis import comparing, figure, plots, probing
from hookrun.analysis.columns import SampleTable
from hookrun.analysis.exporting import Choice, export_table
from hookrun.analysis.volumes import export_volumes
from hookrun.analysis.writing import FIGURES, TABLES, VOLUMES, check_free, suffix_of
from hookrun.common.conditions import Condition
from hookrun.common.messages import log, printable, table, wrap
from hookrun.errors import BadInput, HookrunError
from hookrun.store import Results, RunResults, open_results

_MOST_COLUMNS = 4  # of a comparison that is printed whole


def compare(arguments: Namespace) -> int:
    """`hookrun compare`."""
    files = [arguments.file, arguments.other or arguments.file]
    output = _output(arguments, (*FIGURES, *TABLES), *files)
    with open_results(arguments.file) as results:
        found = comparing.compare(
            _source(results, arguments), arguments.other, arguments.method, reduce=arguments.reduce or "none",
            layers=arguments.layers, tensor=arguments.tensor,
        )  # fmt: skip
    if output:
        plots.write_comparison(found, output, [Path(file).name for file in files])
    _print(found, _comparison_lines(found, is_with_itself=not arguments.other), output, arguments)
    return 0


def probe(arguments: Namespace) -> int:
    """`hookrun probe`."""
    output = _output(arguments, (*FIGURES, *TABLES), arguments.file)
    with open_results(arguments.file) as results:
        found = probing.probe(
            _source(results, arguments), arguments.label, arguments.group, task=arguments.task,
            layers=arguments.layers, tensor=arguments.tensor, reduce=arguments.reduce or "auto",
        )  # fmt: skip
    if output:
        plots.write_probes(found, output, arguments.label)
    body = [(each["layer"], _interval(each["score"], each["error"]), f"{each['chance']:.3f}") for each in found]
    measure = "accuracy" if found[0]["chance"] else "R²"
    _print(found, table(("layer", f"{measure} (95% interval)", "chance"), body), output, arguments)
    return 0


def export(arguments: Namespace) -> int:
    """`hookrun export`."""
    if arguments.top is not None and arguments.top < 1:
        raise BadInput(f"--top must be 1 or more, not {arguments.top}.")
    where = None if arguments.where is None else Condition(arguments.where, "--where")
    choice = Choice(where, arguments.top, arguments.by, arguments.lowest)
    output = _output(arguments, (*FIGURES, *TABLES, *VOLUMES), arguments.file)
    assert output is not None
    suffix, written = suffix_of(output, (*FIGURES, *TABLES, *VOLUMES)), [output]
    with open_results(arguments.file) as results:
        runs = results.runs if arguments.run is None else [results.run(arguments.run)]
        if suffix in TABLES:
            if arguments.layers or arguments.tensor:
                raise BadInput("--layers and --tensor choose maps, and a table holds none. Remove them.")
            export_table(results, runs, choice, output)
        elif suffix in VOLUMES:
            if runs[1:]:
                raise BadInput(f"{results.path} has {len(runs)} runs. Choose one with --run N.")
            rows = choice.some_rows(SampleTable(runs[0]))
            written = export_volumes(runs[0], rows, output, arguments.overwrite, arguments.layers, arguments.tensor)
        else:
            rows = choice.some_rows(SampleTable(runs[0]))
            if choice.top and len(rows) > figure.MOST_SAMPLES:
                raise BadInput(f"A figure holds at most {figure.MOST_SAMPLES} samples. Lower --top.")
            if not choice.top and len(rows) > figure.USUAL_SAMPLES:
                log.info("The first %d of %d samples are drawn. --top N draws others.", figure.USUAL_SAMPLES, len(rows))
                rows = rows[: figure.USUAL_SAMPLES]
            pictures = partial(_read_pictures, trust=arguments.trust)
            figure.export_figure(runs, rows, output, pictures, arguments.layers, arguments.tensor)
    print(*map(printable, written), sep="\n")
    return 0


def _read_pictures(stored: RunResults, rows: Sequence[int], trust: bool) -> figure.Pictures:
    from hookrun.config import run_from_yaml
    from hookrun.config.stored import refuse_foreign_code

    for name in {"model", "dataset"}.intersection(stored.provenance.get("supplied", ())):
        raise BadInput(f"The {name} was a Python object given to hookrun.run.")
    config = replace(
        run_from_yaml(stored.config, (), trust=trust).config, target="predicted", reduce="none", attribution=[]
    )
    if not trust:
        refuse_foreign_code(config)
    from hookrun.job.pictures import read_pictures

    try:
        with redirect_stdout(sys.stderr):
            return read_pictures(config, stored, rows)
    except HookrunError as error:  # the maps can be drawn whatever the reason
        raise BadInput(str(error)) from error


def _source(results: Results, arguments: Namespace) -> Results | RunResults:
    return results if arguments.run is None else results.run(arguments.run)


def _output(arguments: Namespace, suffixes: Sequence[str], *read: str) -> Path | None:
    if arguments.output is None:
        return None
    path = Path(arguments.output).expanduser()
    suffix_of(path, suffixes)
    if path.resolve() in (Path(file).expanduser().resolve() for file in read):
        raise BadInput(f"{path} is one of the files that are read. Name another with -o.")
    check_free(path, arguments.overwrite)
    return path


def _print(found: Any, lines: Iterator[str], output: Path | None, arguments: Namespace) -> None:
    if arguments.json:
        print(json.dumps(_plain(found), indent=2))
    else:
        print(*lines, *([printable(output)] if output else []), sep="\n")


def _plain(value: Any) -> Any:
    """JSON has no NaN."""
    if isinstance(value, dict):
        return {name: _plain(item) for name, item in value.items()}
    if isinstance(value, list | np.ndarray):
        return [_plain(item) for item in value]
    return None if isinstance(value, float) and math.isnan(value) else value


def _interval(value: float, error: float) -> str:
    return "none" if math.isnan(value) else f"{value:.3f} ± {plots.INTERVAL * error:.3f}"


def _comparison_lines(found: comparing.Comparison, is_with_itself: bool) -> Iterator[str]:
    rows, columns, values, errors = found["rows"], found["columns"], found["values"], found["errors"]
    yield from wrap(f"{plots.MEASURES[found['method']]} on {found['samples']:,} samples, with 95% intervals")
    if len(columns) <= _MOST_COLUMNS:
        body = [(name, *map(_interval, values[row], errors[row])) for row, name in enumerate(rows)]
        is_short = max(map(len, columns)) <= len(_interval(0, 0))
        yield from table(("layer", *(map(printable, columns) if is_short else "ABCD"[: len(columns)])), body)
        yield from (
            () if is_short else (f"{mark}: {printable(name)}" for mark, name in zip("ABCD", columns, strict=False))
        )
        return
    others = np.where(np.isnan(values) | (is_with_itself and np.eye(len(rows), len(columns)) > 0), -np.inf, values)
    nearest = [
        (
            rows[row],
            columns[column] if others[row, column] > -np.inf else "",
            _interval(values[row, column], errors[row, column]),
        )
        for row, column in enumerate(others.argmax(1))
    ]
    yield from table(("layer", "is most like", found["method"]), nearest)
    yield "--json, -o pairs.csv and -o pairs.png give every pair."
