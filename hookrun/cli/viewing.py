"""The commands that read a results file. They import neither torch nor Hydra, and run nothing that it names."""

import json
import re
import shlex
from argparse import Namespace
from pathlib import Path
from typing import Any

from hookrun.common.messages import printable, printable_lines
from hookrun.errors import BadInput
from hookrun.report.terminal import contents_lines, report_lines, stored_arrays
from hookrun.store import Results, open_results


def show(arguments: Namespace) -> int:
    """`hookrun show`: print a file's report and contents, or its config."""
    with open_results(arguments.file) as results:
        if arguments.run is not None:
            _keep_run(results, arguments.run)
        if arguments.config:
            print(_configs(results), end="")
        elif arguments.json:
            print(json.dumps(_as_json(results), indent=2))
        else:
            print(*report_lines(results, everything=arguments.all), sep="\n")
            print(*contents_lines(results, everything=arguments.all), sep="\n")
    return 0


def report(arguments: Namespace) -> int:
    """`hookrun report`: write a file's HTML page."""
    from hookrun.analysis.writing import FIGURES, TABLES, VOLUMES
    from hookrun.report.page import write_page

    if (arguments.output or "").lower().endswith((*FIGURES, *TABLES, *VOLUMES, ".jpg", ".jpeg")):
        command = shlex.join(
            ["hookrun", "export", arguments.file, "-o", re.sub(r"(?i)\.jpe?g$", ".png", arguments.output)]
        )
        raise BadInput(f"`hookrun report` writes HTML. For a figure or a table, type:\n  {command}")
    with open_results(arguments.file) as results:
        page = Path(arguments.output).expanduser() if arguments.output else results.path.with_suffix(".html")
        write_page(results, page, overwrite=arguments.overwrite)
    print(printable(page))
    return 0


def _keep_run(results: Results, index: int) -> None:
    runs = [run for run in results.runs if run.index == index]
    if not runs:
        raise BadInput(f"{results.path} has runs 0 to {len(results.runs) - 1}, and no run {index}.")
    results.runs, results.rows = runs, runs[0].rows


def _configs(results: Results) -> str:
    note = f"# Run 0 of {len(results.runs)}. --run N prints another.\n" if len(results.runs) > 1 else ""
    return note + printable_lines(results.runs[0].config)


def _as_json(results: Results) -> dict[str, Any]:
    runs = [
        {
            "run": run.index,
            "overrides": run.overrides,
            "provenance": run.provenance,
            "datasets": {
                path: {"shape": array.shape, "dtype": array.dtype.name, "axes": array.axes}
                for path, array in stored_arrays(run)
            },
        }
        for run in results.runs
    ]
    return {"file": str(results.path), "report": results.report, "runs": runs}
