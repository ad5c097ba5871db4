"""The commands that compose a config. Each checks it before anything slow is imported."""

import json
import re
import shlex
import sys
from argparse import Namespace
from contextlib import redirect_stdout
from typing import TextIO

from hookrun.common.messages import count, printable, printable_lines, wrap
from hookrun.common.schema import Run
from hookrun.config.composer import Composer
from hookrun.config.grid import Grid, config_text, print_info
from hookrun.config.launching import job_settings, launch_job
from hookrun.config.sources import find_root_config
from hookrun.config.stored import StoredConfigs, refuse_foreign_code
from hookrun.errors import SkippedUnderStrict
from hookrun.runner.machine import tune_process


def run(arguments: Namespace) -> int:
    """`hookrun` and `hookrun -m`: compute the results file, and print its report."""
    composer = _composer(arguments)
    grid = Grid(composer, arguments.overrides, arguments.multirun)
    if arguments.info:
        print_info(composer, grid.first_settings, arguments.info)
        return 0
    runs = grid.unexpanded_runs()
    if arguments.cfg:
        print(printable_lines(config_text(runs, grid.hydra_config(), arguments.cfg, arguments.package)), end="")
        return 0
    with job_settings(grid.hydra_config()), _prints_to_stderr():
        tune_process()
        runs = grid.with_globs_expanded(runs)
        path = launch_job(runs, grid.hydra_config(), _resuming_command(arguments.argv, runs[0]))
    if path is None:
        print(f"Shard {runs[0].config.shard} is done. The last shard to finish writes the file.")
        return 0

    from hookrun.report.terminal import report_lines
    from hookrun.store import open_results

    with open_results(path) as results:
        print(*report_lines(results), f"Results: {printable(path)}", sep="\n")
        strict = {run.index for run in runs if run.config.strict}
        if failures := sum(row.fails_strict and row.run in strict for row in results.rows):
            raise SkippedUnderStrict(f"strict=true, and the file lacks {count(failures, 'tensor')}.")
    return 0


def survey(arguments: Namespace) -> int:
    """`hookrun layers` and `hookrun hooks`."""
    grid = Grid(_composer(arguments), arguments.overrides, multirun=False, can_sweep=False)
    [run] = grid.unexpanded_runs()
    with job_settings(grid.hydra_config()), _prints_to_stderr():
        tune_process()
        from hookrun.report.terminal import hooks_lines, layers_lines
        from hookrun.runner.survey import survey_hooks, survey_layers

        is_layers = arguments.command == "layers"
        look, as_lines = (survey_layers, layers_lines) if is_layers else (survey_hooks, hooks_lines)
        found = look(run)
    print(json.dumps(found, indent=2) if arguments.json else "\n".join(as_lines(found)))
    return 0


def verify(arguments: Namespace) -> int:
    """`hookrun verify`: recompute rows of a file, and print the differences."""
    from hookrun.store import open_results

    compose = StoredConfigs(arguments.overrides, trust=arguments.trust).run

    def runnable(stored: str) -> Run:
        run = compose(stored)
        if not arguments.trust:
            refuse_foreign_code(run.config)
        return run

    with open_results(arguments.file) as results:
        compose(results.runs[0].config)  # a wrong file or key is refused before torch loads
        path = results.path
    tune_process()
    from hookrun.job.verify import verify as verify_file

    with _prints_to_stderr():
        verification = verify_file(path, runnable, everything=arguments.all)
    print(*wrap(verification.checked), sep="\n")
    for difference in verification.differences:
        print(*wrap(difference, "DIFFERS: ", "  "), sep="\n")
    print(f"{count(len(verification.differences), 'difference')}." if verification.differences else "No differences.")
    return 1 if verification.differences else 0


def _composer(arguments: Namespace) -> Composer:
    return Composer(find_root_config(arguments.config_name, arguments.folders), arguments.folders)


def _prints_to_stderr() -> redirect_stdout[TextIO]:
    """Standard output is for results, also when the user's model prints."""
    return redirect_stdout(sys.stderr)


def _resuming_command(argv: list[str], run: Run) -> str:
    """The command as typed, but with an interpolated output resolved: a rerun might resolve it to another file."""
    pinned = (f"output={run.config.output}" if re.match(r"\+*output=(null$|.*\$\{)", word) else word for word in argv)
    return shlex.join(["hookrun", *pinned])
